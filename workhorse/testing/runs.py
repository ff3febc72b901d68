"""A worker without threads: it makes the same exchanges, for one job at a time, and skips the waits between them."""

import math
from asyncio import CancelledError
from collections.abc import Callable, Iterator

from workhorse.core import job_queries
from workhorse.core.attempt import job_logs, portal
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.attempt.context import Context
from workhorse.core.claim import Claimer, Room
from workhorse.core.exchange import Exchange
from workhorse.core.reporter import Reporter
from workhorse.model.attempts import Claim
from workhorse.model.errors import Refused, WorkhorseError
from workhorse.model.filters import JobFilter
from workhorse.model.queues import Served
from workhorse.model.states import FAILED
from workhorse.model.times import SECOND
from workhorse.schedules.scheduler import Scheduler
from workhorse.testing import time_travel
from workhorse.testing.attempts import Performer
from workhorse.worker.declarations import Declarations

MOST_ATTEMPTS = 1_000
_LABEL = "sandbox"


class _CallbacksAtOnce(Callbacks):
    def _later(self, call: Callable[[], object]) -> None:
        call()


class Runs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._version: int | None = None
        context.label, context.callbacks = _LABEL, _CallbacksAtOnce(context.store, context.registry)
        self._reporter = Reporter(context.callbacks)
        self.failures: dict[int, BaseException] = {}  # The final ones that the test has not heard of, by job id.

    def declare(self) -> None:
        """Writes the application's schedules and queue rules, unless they are as they were."""
        context, registry = self._context, self._context.registry
        if self._version == registry.version:
            return
        declarations = Declarations(context, rewrite=True)
        if registry.schedules:
            declarations.write_schedules()
        if registry.queue_rules:
            declarations.write_rules()
        claimer = Claimer(0, _LABEL, set(registry.jobs), Served(), registry.fits)
        self._exchange = Exchange(context.store, claimer, context.settings.retry_delay)
        self._exchange.closer.spacing = 0  # No real time passes here, so each poll must look.
        self._version = registry.version

    def attempts(self, performer: Performer, within: float | None, limit: int) -> Iterator[Attempt]:
        """Runs one attempt for each that it yields, while so many seconds pass. None lets any time pass.

        `limit` bounds the attempts beyond one for each job that waits at the start.
        """
        store, left = self._context.store, math.inf if within is None else round(within * SECOND)
        allowed = limit + store.read(job_queries.count, JobFilter(states=("waiting",)), None)
        while True:
            if claim := portal.blocking(self._claim):
                self._check(claim, performer, limit if (allowed := allowed - 1) < 0 else None)
                with job_logs.kept():
                    attempt = self._perform(performer, claim)
                yield attempt
                continue
            pause = self._until_next_timer()
            if pause is None or (pause and not left):
                return
            store.write(time_travel.skip, step := int(min(pause, left)))
            left -= step

    def _until_next_timer(self) -> int | None:
        """Returns the microseconds until a job becomes due or expires, or a snoozed queue goes on."""
        outlook = self._context.store.read(self._exchange.lookout.look)
        return min((max(timer.at - outlook.now, 0) for timer in outlook.timers), default=None)

    def _claim(self) -> Claim | None:
        self.declare()
        while True:
            reply = self._exchange.run([], Room(1), is_poll=True)
            self._reporter.expired(reply.expired)
            if reply.claims or not (reply.may_have_more or reply.poll_in == 0):
                return next(iter(reply.claims), None)

    def _check(self, claim: Claim, performer: Performer, passed_limit: int | None) -> None:
        """Raises, and lets the job wait again, if it must not run now."""
        try:
            if passed_limit is not None:
                advice = "shorten within= if it snoozes or enqueues itself for ever, or else raise limit="
                raise Refused(f"{claim.name} is due after {passed_limit:,} retries and new jobs in one run: {advice}")
            performer.check(claim)
        except WorkhorseError:
            self._context.store.write(time_travel.put_back, claim)
            raise

    def _perform(self, performer: Performer, claim: Claim) -> Attempt:
        attempt = performer.perform(claim)
        portal.blocking(lambda: self._record(attempt))
        # A worker takes these for a failure like any other. Here they are Ctrl-C, or a verdict such as pytest.fail.
        if attempt.error is not None and not isinstance(attempt.error, Exception | SystemExit | CancelledError):
            self.failures.pop(claim.id, None)
            raise attempt.error
        return attempt

    def _record(self, attempt: Attempt) -> None:
        outcome, context = attempt.outcome, self._context
        assert outcome
        verdicts = self._exchange.run([outcome], Room(0)).verdicts
        self._reporter.ended([attempt], verdicts)
        if attempt.claim.occurrence is not None:
            Scheduler(context, frozenset(), _LABEL).tally()
        if verdicts.get(attempt.claim.key) == FAILED and attempt.error is not None:
            self.failures[attempt.id] = attempt.error
