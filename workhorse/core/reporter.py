"""Tells the log and the application's callbacks what became of attempts, and what failed in the worker itself."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.attempt.log_records import quoted_secrets
from workhorse.core.finish import REFUSED, RETRYING, Verdicts
from workhorse.core.liveness.losses import error_of
from workhorse.core.liveness.recovery import Recovered
from workhorse.db.database import Contention
from workhorse.host import log_tap
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.errors import CommandFailed, DatabaseError, JobCancelled
from workhorse.model.states import CANCELLED, FAILED, SNOOZED, SUCCEEDED, WAITS_AGAIN

log = logging.getLogger("workhorse.worker")
jobs_log = logging.getLogger("workhorse.jobs")

OnEnded = Callable[[Sequence[Attempt], Verdicts], None]

_LINE = "job %s %s %s (%.3f s)%s"
_WORDS = {
    SUCCEEDED: (logging.INFO, "succeeded"),
    FAILED: (logging.ERROR, "failed"),
    RETRYING: (logging.WARNING, "failed, and will be retried"),
    SNOOZED: (logging.INFO, "will go on later"),
    CANCELLED: (logging.WARNING, "was cancelled"),
    REFUSED: (logging.WARNING, "was reset or recovered meanwhile, so its result was dropped"),
    WAITS_AGAIN: (logging.WARNING, "was put back for another worker"),
}


class Reporter:
    """`on_ended` hears of attempts as `ended` does. A worker gives it what counts them and what mails their output."""

    def __init__(self, callbacks: Callbacks, on_ended: Sequence[OnEnded] = ()) -> None:
        self._callbacks = callbacks
        self._on_ended = on_ended
        self._lock = threading.Lock()
        self._failing: set[str] = set()
        self._outage_began: float | None = None
        self._outage_ended = float("-inf")

    def ended(self, attempts: Sequence[Attempt], verdicts: Verdicts) -> None:
        """Reports attempts, once the database has said what became of them. A success has no verdict."""
        if not attempts:
            return
        for tell in self._on_ended:
            tell(attempts, verdicts)
        if not verdicts and not jobs_log.isEnabledFor(logging.INFO):
            return
        if not verdicts and log_tap.write_infos and log_tap.is_unobserved(jobs_log):
            # Only our own handler reads these lines, so they go straight to it. A `LogRecord` for each would cost
            # about as much as a quick job does.
            log_tap.write_infos(
                [_LINE % (one.claim.id, one.claim.name, "succeeded", one.duration, "") for one in attempts]
            )
            return
        for attempt in attempts:
            verdict = verdicts.get(attempt.claim.key, SUCCEEDED)
            _log(attempt, verdict)
            if verdict in (FAILED, RETRYING) and attempt.has_failed and attempt.outcome and attempt.error is not None:
                self._callbacks.attempt_failed(attempt.outcome, attempt.error, will_retry=verdict == RETRYING)

    def expired(self, job_ids: Sequence[int]) -> None:
        for job_id in job_ids:
            jobs_log.warning("job %s expired: it was not started in time", job_id, extra={"job_id": job_id})
        self._callbacks.expired(job_ids)

    def recovered(self, recovered: Recovered) -> None:
        log.warning("%s", recovered.note)
        for outcome, will_retry in recovered.lost:
            assert outcome.failure
            self._callbacks.attempt_failed(outcome, error_of(outcome.failure), will_retry=will_retry)

    def part_failed(self, part: str, error: Exception) -> None:
        """Reports an error of the worker's own. An outage is reported once, however many threads meet it."""
        if isinstance(error, Contention):
            return log.debug("%s waits: %s", part, error)
        with self._lock:
            is_news = part not in self._failing
            self._failing.add(part)
            if isinstance(error, DatabaseError):
                # A thread that was stuck in the outage may learn of it only after its end.
                is_news = self._outage_began is None and time.monotonic() - self._outage_ended > 1
                self._outage_began = time.monotonic() if is_news else self._outage_began
        if not is_news:
            return
        if isinstance(error, DatabaseError):
            log.error("the database is not available, and the worker keeps trying: %s", error)
        else:
            log.error("the worker's %s failed, and will try again", part, exc_info=error)
        self._callbacks.engine_error(error)

    def part_worked(self, part: str) -> None:
        if part in self._failing:
            with self._lock:
                self._failing.discard(part)
                if not self._failing and self._outage_began is not None:
                    self._outage_ended = time.monotonic()
                    log.warning("the database is back after %.0f s", self._outage_ended - self._outage_began)
                    self._outage_began = None


def _log(attempt: Attempt, verdict: str) -> None:
    level, words = _WORDS[verdict]
    if jobs_log.isEnabledFor(level):
        claim, duration = attempt.claim, attempt.duration
        failure = attempt.outcome.failure if attempt.outcome and verdict != SUCCEEDED else None
        fields = {"job_id": claim.id, "job_name": claim.name, "queue": claim.queue, "attempt": claim.attempt}
        fields |= {"duration": round(duration, 6), "outcome": verdict}
        cause = f": {failure.message}" if failure else ""
        error = attempt.error if verdict in (FAILED, RETRYING) else None
        if claim.name.startswith(COMMAND_PREFIX) and isinstance(error, CommandFailed | JobCancelled):
            error = None  # The traceback would have only Workhorse's own frames.
        token = quoted_secrets.set(attempt.secrets if error else None)
        try:
            jobs_log.log(level, _LINE, claim.id, claim.name, words, duration, cause, extra=fields, exc_info=error)
        finally:
            quoted_secrets.reset(token)
