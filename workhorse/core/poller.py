"""The one thread that trades outcomes for new jobs. Each round of its loop makes at most one exchange.

Other threads reach it through its inbox: with an attempt that has ended, a new profile, or None for a wake-up.
"""

import enum
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, takewhile

from workhorse.core import finish
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.claim import Claimer, Room
from workhorse.core.exchange import Exchange, Reply
from workhorse.core.inbox import Inbox
from workhorse.core.liveness.heartbeat import Heartbeat
from workhorse.core.liveness.worker_rows import Profile
from workhorse.core.periodic import Periodic
from workhorse.core.reporter import Reporter
from workhorse.db.database import Contention
from workhorse.model.attempts import Claim
from workhorse.model.settings import MAX_THREADS
from workhorse.model.text import MAX_SUMMARY, storable
from workhorse.runners.command import CommandRunner
from workhorse.runners.dispatch import Runners
from workhorse.schedules.scheduler import Scheduler

log = logging.getLogger("workhorse.worker")

# `_gather` delays an exchange so that more outcomes share its cost. Beyond this many, waiting would save little.
_ENOUGH_OUTCOMES = 100
_MOST_COMPARED = 1_000  # `_gather` looks at no more running jobs, so that it stays cheap beside 10,000 of them.
_BUSY = 0.5  # Of a core
# Seconds
_SHORTEST_PAUSE = 0.002
_SHORTEST_GATHERING, _LONGEST_GATHERING = 0.004, 0.02
_ANNOUNCE_EVERY = 0.05
_TIME_TO_NOTICE = 1.0  # A thread whose job was taken away gets this long to end, and then counts as abandoned.
_STANDSTILL = 0.5  # After this long without an outcome, or in one job, an ended job may have left a lock behind.
_RELEASE_EVERY = 3.0  # Leftovers are freed no more often, since that collects garbage over the whole heap.


class Slots:
    """Works out how many more jobs a worker can take, and of which kinds."""

    NO_ROOM = Room(0)

    def __init__(self, context: Context, profile: Profile) -> None:
        jobs = context.registry.jobs
        # Without a `pool_size`, each command gets a slot that is kept for it, so that other jobs cannot hold it up.
        self._kept = profile.job_names.difference(jobs) if context.settings.pool_size is None else frozenset()
        self.for_any_job = max(profile.pool_size - len(self._kept), 1)
        self._async = frozenset(name for name in profile.job_names if name in jobs and jobs[name].is_async)

    def room(self, running: Mapping[tuple[int, int], Attempt], finished: int, runners: Runners) -> Room:
        """Returns what the next exchange may claim. It writes `finished` outcomes, whose slots count as free."""
        busy, kept = len(running) - finished, self._kept
        if kept:
            kept = kept.difference(attempt.name for attempt in running.values() if attempt.outcome is None)
        free = max(self.for_any_job - busy + len(self._kept) - len(kept), 0)
        if self.for_any_job <= MAX_THREADS:
            return Room(free, kept)
        free_threads = MAX_THREADS - runners.threads_among(busy)
        return Room(min(free, free_threads), kept) if free_threads > 0 else Room(free, kept, only=self._async)


class State(enum.Enum):
    """What the last exchange found. In every state, the next one comes at `_poll_at` at the latest."""

    BACKLOG = enum.auto()  # It got all the jobs that it asked for. A free slot is reason enough for the next.
    CAUGHT_UP = enum.auto()  # It got fewer. The next waits for an outcome or a notification.
    IDLE = enum.auto()  # The same, and a poll has shown that nothing is due, so a drain may end.
    FAILING = enum.auto()  # It raised. The next waits for the end of the pause, even if outcomes or notifications come.


class Poller:
    def __init__(self, context: Context, heartbeat: Heartbeat, reporter: Reporter, on_poll: Callable[[], None]) -> None:
        me, settings = heartbeat.me, context.settings
        self._context, self._heartbeat, self._reporter, self._on_poll = context, heartbeat, reporter, on_poll
        self._inbox: Inbox[Attempt | Profile | None] = Inbox()
        self._runners = Runners(CommandRunner(context, lambda: heartbeat.descriptor), self._inbox.put)
        self.claimer = Claimer(me.id, me.label, me.profile.job_names, me.profile.queues, context.registry.fits)
        self.scheduler = Scheduler(context, frozenset(me.profile.schedules), me.label)
        self._slots = Slots(context, me.profile)
        self._exchange = Exchange(context.store, self.claimer, settings.retry_delay)
        self._firing = Periodic("scheduler", self._fire, settings.polling_interval)
        self._audit = Periodic("audit", self._compare_claims, settings.dead_after / 10)
        self._announcing = Periodic("announcing", self._announce, math.inf, first_in=math.inf)
        self._after_exchange = (
            self._announcing,
            self._audit,
            Periodic("release", self._release_leftovers, _STANDSTILL),
        )
        # By job id and claim number, from the claim until the database has the outcome.
        self.running: dict[tuple[int, int], Attempt] = {}
        self._finished: list[Attempt] = []
        self._state, self._poll_at, self._pause = State.CAUGHT_UP, 0.0, _SHORTEST_PAUSE
        self._exchange_took = self._ended_at = self._released_at = self._announced_at = self.claims_compared_at = 0.0
        self.polled_at = time.monotonic()
        self.error: str | None = None

    def wake(self, new_profile: Profile | None = None) -> None:
        """Makes it look for jobs, by a new profile if one is given. Safe in any thread, and in a signal handler."""
        self._inbox.put(new_profile)

    def abandoned(self) -> tuple[int, ...]:
        """The jobs that were taken from this worker, and whose threads go on regardless."""
        return tuple(attempt.id for attempt in list(self.running.values()) if _is_abandoned(attempt))

    def run(self, may_leave_when_idle: Callable[[], bool] | None, may_leave_behind: Callable[[Attempt], bool]) -> None:
        """Works until the worker stops and every outcome is written.

        With `may_leave_when_idle`, as in a drain, it also ends once nothing is due and that function agrees. It does
        not wait for the attempts that `may_leave_behind` accepts.
        """
        may_leave = False
        while True:
            self._firing.run_if_due(self._reporter)
            self._trade()
            for task in self._after_exchange:
                task.run_if_due(self._reporter)
            if all(_is_abandoned(attempt) or may_leave_behind(attempt) for attempt in self.running.values()):
                is_idle = self._state is State.IDLE and self.scheduler.is_caught_up
                if self._context.stopping.is_set() or (is_idle and may_leave):
                    break
                if is_idle and may_leave_when_idle and may_leave_when_idle():
                    # It polls once more before it leaves, since taking back a dead worker's jobs may have made others
                    # ready since the last poll.
                    may_leave, self._poll_at = True, 0.0
            self._wait()
        if self._announcing.due_at < math.inf:
            self._announce()
        self._runners.close()

    def _trade(self) -> None:
        """Makes an exchange if a poll is due, an outcome waits, or a job may be ready for a free slot."""
        began_at = time.monotonic()
        is_poll = began_at >= self._poll_at
        if self._state is State.FAILING and not is_poll:
            return
        may_claim = not self._context.stopping.is_set() and self._heartbeat.is_trusted
        room = self._slots.room(self.running, len(self._finished), self._runners) if may_claim else Slots.NO_ROOM
        may_find_jobs = self._state is State.BACKLOG or self.claimer.is_woken
        if not (is_poll or self._finished or (may_find_jobs and room.count) or (self.claimer.is_woken and room.kept)):
            return
        try:
            outcomes = [attempt.outcome for attempt in self._finished if attempt.outcome]
            reply = self._exchange.run(outcomes, room, is_poll=is_poll)
            self._exchange_took = time.monotonic() - began_at
            self._accept(reply)
        except Exception as error:
            self._back_off(error)

    def _accept(self, reply: Reply) -> None:
        """Reports the ended jobs, starts the claimed ones, and sets the time of the next poll."""
        finished, self._finished = self._finished, []
        has_run_ended = bool(reply.expired)
        for attempt in finished:
            claim = attempt.claim
            del self.running[claim.id, claim.number]
            has_run_ended |= claim.occurrence is not None
        # The new jobs start last, since one may crash the worker. The ended jobs would then go unreported, and a
        # supervisor that has not heard of a poll would take the crash for a failed boot.
        if reply.has_polled:
            self._on_poll()
        self._reporter.ended(finished, reply.verdicts)
        self._reporter.expired(reply.expired)
        self._start(reply.claims)
        self._reporter.part_worked("poller")
        if has_run_ended:  # A schedule's run has ended, and its next one may have been waiting for that.
            self._firing.due_at, self.scheduler.is_caught_up = 0.0, False
        now = self.polled_at = time.monotonic()
        self.error, self._pause = None, _SHORTEST_PAUSE
        self._state = State.IDLE if reply.is_idle else State.BACKLOG if reply.may_have_more else State.CAUGHT_UP
        if reply.has_polled:
            self._poll_at = now + self._context.settings.polling_interval
        self._poll_at = min(self._poll_at, now + reply.poll_in)
        if reply.left_ready:
            self._announcing.due_at = min(self._announcing.due_at, self._announced_at + _ANNOUNCE_EVERY)

    def _announce(self) -> None:
        """Wakes other workers for the jobs that this one has made ready.

        Each wake-up makes every worker poll, so `_accept` allows only one in `_ANNOUNCE_EVERY`.
        """
        self._context.hub.announce()
        self._announced_at = time.monotonic()

    def _back_off(self, error: Exception) -> None:
        """Pauses after a failed exchange. Its outcomes stay in `_finished`, for the next.

        The commit may have gone through with only its reply lost, so `_compare_claims` runs next.
        """
        self._reporter.part_failed("poller", error)
        self._state, self.error = State.FAILING, storable(str(error) or type(error).__name__, MAX_SUMMARY)
        longest = self._context.settings.dead_after / 10
        self._pause = _SHORTEST_PAUSE if isinstance(error, Contention) else min(self._pause * 4, longest)
        self._poll_at, self._audit.due_at = time.monotonic() + self._pause, 0.0

    def _start(self, claims: Sequence[Claim]) -> None:
        if claims:
            context, now, running = self._context, time.monotonic(), self.running
            attempts = [Attempt(claim, context, now) for claim in claims]
            for attempt in attempts:
                running[attempt.claim.id, attempt.claim.number] = attempt
            self._runners.start(attempts, len(running))

    def _wait(self) -> None:
        """Waits for the inbox or the next timed task. With a backlog and a free slot, it goes on at once."""
        has_room = self._state is State.BACKLOG and len(self.running) < self._slots.for_any_job
        if has_room and self._heartbeat.is_trusted and not self._context.stopping.is_set():
            self._collect(until=0)
            return
        self._collect(min(self._poll_at, self._firing.due_at, *[task.due_at for task in self._after_exchange]))
        if self._state is State.BACKLOG and 0 < len(self._finished) < len(self.running):
            self._gather()

    def _gather(self) -> None:
        """Gives the jobs that began together a moment to end, since ten outcomes cost much the same as one.

        It waits longer while they keep the core busy, as further jobs would then get no more work done.
        """
        window = min(max(2 * self._exchange_took, _SHORTEST_GATHERING), _LONGEST_GATHERING)
        began_at, since, used = self._finished[0].began_at, time.monotonic(), time.process_time()
        latest_first = takewhile(lambda one: one.began_at >= began_at - window, reversed(self.running.values()))
        together = sum(one.began_at <= began_at + window for one in islice(latest_first, _MOST_COMPARED))
        until = since + window
        while (missing := min(together, _ENOUGH_OUTCOMES) - len(self._finished)) > 0:
            self._collect(until, missing)
            if (now := time.monotonic()) >= until:
                if now >= since + _LONGEST_GATHERING or time.process_time() - used < _BUSY * (now - since):
                    break
                until = min(now + window, since + _LONGEST_GATHERING)

    def _collect(self, until: float, count: int = 1) -> None:
        """Waits for so many items, and takes all that are in the inbox."""
        if not (items := self._inbox.take(count, until)):
            return
        for item in items:
            if isinstance(item, Attempt):
                self._finished.append(item)
            else:
                self.claimer.is_woken = True
                if item:
                    self.claimer.learn(item.job_names)
                    self.scheduler.keys, self._slots = frozenset(item.schedules), Slots(self._context, item)
                    self._firing.due_at = 0.0
        if self._finished:
            self._ended_at = time.monotonic()

    def _fire(self) -> float | None:
        """Enqueues the runs of schedules that are due. Returns the seconds until it should be called again."""
        if self._context.stopping.is_set():
            return None
        made_jobs, pause = self.scheduler.fire()
        if made_jobs:
            self._poll_at = 0.0
        return pause

    def _compare_claims(self) -> None:
        """Compares the jobs that run here with those that the database says this worker holds.

        It stops a job that was reset or recovered, and starts one that was claimed by an exchange whose reply was lost.
        """
        store = self._context.store
        began_at, owned = time.monotonic(), store.read(self.claimer.owned)
        missing = [one.claim for key, one in self.running.items() if key not in owned and one.stopper.lost_at is None]
        # A job that has just committed its own success is no longer held either, but must not be stopped. `verify`
        # leaves those out.
        for key in store.read(finish.verify, missing) if missing else ():
            self.running[key].lose_claim()
        self.claims_compared_at = began_at
        if strays := sorted(owned - self.running.keys()):
            log.warning("running %s claimed jobs whose confirmation was lost", len(strays))
            self._start(store.read(self.claimer.load, strays))

    def _release_leftovers(self) -> None:
        """Frees what ended jobs have left behind, once work stands still.

        Even a job that succeeded may have left a transaction open, whose locks are the reason for the standstill.
        """
        now = time.monotonic()
        is_allowed = self._state is State.FAILING or now > self._released_at + _RELEASE_EVERY
        oldest = next((attempt.began_at for attempt in self.running.values()), self._ended_at)
        if is_allowed and self._ended_at > self._released_at and now - oldest > _STANDSTILL:
            self._runners.release_leftovers(len(self.running) - len(self._finished))
            self._released_at = now


def _is_abandoned(attempt: Attempt) -> bool:
    """Whether its job was taken away, and its thread runs on regardless. A process or a coroutine can be ended."""
    if attempt.stopper.lost_at is None or attempt.outcome or attempt.stopper.interrupt:
        return False
    return time.monotonic() - attempt.stopper.lost_at > _TIME_TO_NOTICE
