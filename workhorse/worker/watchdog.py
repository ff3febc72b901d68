"""The thread that stops jobs at their timeout, gives up those that go on, and suspends them during an outage.

It never waits for the database, since it must act above all when that does not answer.
"""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.liveness.heartbeat import TRUSTED_FOR, Heartbeat
from workhorse.core.poller import Poller
from workhorse.db.dialects import lock_waits
from workhorse.db.other_connections import end_transaction
from workhorse.model.attempts import Failure
from workhorse.model.errors import ClaimLost, JobTimeout
from workhorse.model.times import SECOND
from workhorse.runners.programs.guard import GRACE
from workhorse.stacks.frames import Snapshot
from workhorse.stacks.records import Sample

log = logging.getLogger("workhorse.worker")

TICK = 0.1  # Seconds

_MOST_FRAMES = 15
# Seconds. A job that is given up has its own transaction ended first, and its other connections this much later.
_HEAD_START = 0.5


class Watchdog:
    """Stops jobs at their timeout, and suspends them while the worker is out of touch.

    A worker that cannot reach the database cannot tell an outage from a broken network of its own. In the second case
    another worker takes its jobs over. So it suspends what could then overlap, until it has compared its claims again.
    """

    def __init__(self, poller: Poller, heartbeat: Heartbeat, context: Context) -> None:
        self._poller = poller
        self._heartbeat = heartbeat
        self._context = context
        self._proved_at = self._out_of_touch_at = 0.0
        self._ticks_without_proof = 0

    def look(self) -> None:
        self._context.crash_record.tick()
        now, is_out_of_touch = time.monotonic(), self._is_out_of_touch()
        if is_out_of_touch:
            self._out_of_touch_at = now
        for attempt in list(self._poller.running.values()):
            timeout = attempt.claim.timeout
            if attempt.stopper.suspended_at is not None:
                if self._poller.claims_compared_at > self._out_of_touch_at + TICK and not is_out_of_touch:
                    attempt.stopper.resume()
            elif timeout and now - attempt.began_at - attempt.stopper.suspended_for > timeout / SECOND:
                attempt.stopper.stop(JobTimeout(f"the job ran past its timeout of {timeout / SECOND:g} s"))
            elif is_out_of_touch and not (attempt.outcome or attempt.stopper.reason) and self._could_overlap(attempt):
                log.warning(
                    "job %s %s is suspended until the worker reaches the database again", attempt.id, attempt.name
                )
                attempt.stopper.suspended_at = now

    def _could_overlap(self, attempt: Attempt) -> bool:
        """Whether another worker, having taken the job for lost, could start it again or start one beside it."""
        claim = attempt.claim
        exclusive, schedule = claim.exclusive, self._context.registry.schedules.get(claim.schedule or "")
        if schedule and not schedule.runs_alone:
            exclusive.remove("schedule")
        return bool(exclusive) or claim.has_retries_left

    def _is_out_of_touch(self) -> bool:
        heartbeat, settings = self._heartbeat, self._context.settings
        if heartbeat.proved_at != self._proved_at:
            self._proved_at, self._ticks_without_proof = heartbeat.proved_at, 0
        self._ticks_without_proof += 1
        # This counts ticks, not time. A process that was stopped, or held up by the GIL, has missed its heartbeats
        # but kept its presence lock. It must get the chance to beat before its jobs are suspended.
        has_tried = heartbeat.is_failing or self._ticks_without_proof * TICK > settings.dead_after * TRUSTED_FOR
        return heartbeat.could_be_replaced and has_tried and not heartbeat.keeps_its_jobs


class Overruns:
    """Gives up the jobs that go on after their timeout or cancel, and then calls `on_overrun`.

    Python cannot kill a thread. What can be taken from it is its transaction, and so its locks. The thread itself ends
    only with its process, so a worker that has a supervisor then leaves as soon as its other jobs have finished. The
    job stays started until another worker takes it back, which keeps its queue from moving while the thread may run.
    """

    def __init__(self, context: Context, poller: Poller, on_overrun: Callable[[], None]) -> None:
        self._context, self._poller, self._on_overrun = context, poller, on_overrun
        self._loop_asked_at = math.inf
        self._has_overrun = False

    def given_up(self) -> tuple[tuple[int, int, Failure], ...]:
        """The id, claim number and failure of each job that was given up and still runs."""
        attempts = list(self._poller.running.values()) if self._has_overrun else ()
        running = (one for one in attempts if one.outcome is None)
        return tuple((*one.claim.key, failure) for one in running if (failure := one.stopper.given_up_with))

    def look(self) -> None:
        long_ago = time.monotonic() - GRACE
        stopped = (one for one in list(self._poller.running.values()) if one.stopper.reason is not None)
        if overdue := [one for one in stopped if one.stopper.stopped_at < long_ago and _can_be_given_up(one)]:
            snapshot, self._has_overrun = Snapshot(), True
            for attempt in overdue:
                self._give_up(attempt, snapshot.sample(attempt))
            self._on_overrun()
        if self._has_overrun:
            self._ask_loop()

    def cannot_finish(self, attempt: Attempt) -> bool:
        """Whether a worker would wait in vain for this attempt: it was given up, or one that was is in its way."""
        if not self._has_overrun:
            return False
        if attempt.outcome:
            return self._is_write_lock_stuck() and bool(self.given_up())
        return bool(attempt.stopper.given_up_with) or (self._is_loop_blocked and _is_on_the_loop(attempt))

    def _give_up(self, attempt: Attempt, sample: Sample) -> None:
        kind, frames = type(attempt.stopper.reason).__name__, sample.frames[-_MOST_FRAMES:]
        message = f"{kind}: {attempt.stopper.reason}, and did not stop within {GRACE:g} s"
        stack = "".join(
            f'  File "{one.file}", line {one.line}, in {one.function}\n    {one.source}\n' for one in frames
        )
        attempt.give_up(Failure(kind, message, f"Where it was (most recent call last):\n{stack}{message}\n"))
        log.error("job %s %s does not stop, so its transaction is ended", attempt.id, attempt.name)
        with contextlib.suppress(RuntimeError):  # The system may grant no more threads.
            threading.Thread(target=self._end_others, args=(attempt,), name="workhorse-abort", daemon=True).start()

    def _end_others(self, attempt: Attempt) -> None:
        """Ends the transactions on the connections that the job has from any of SQLAlchemy's pools, or from Django."""
        time.sleep(_HEAD_START)
        for taken in attempt.connections:
            if (pooled := taken()) is not None and (raw := pooled.dbapi_connection) is not None:
                pooled.invalidate(soft=True)  # Its pool must not lend it again.
                end_transaction(self._context.store, raw)
        for find in attempt.foreign_connections:
            if attempt.outcome is None and (foreign := find()) is not None:
                end_transaction(self._context.store, foreign)

    def _ask_loop(self) -> None:
        """Sends the loop a callback, to learn whether it still runs.

        An async job that hangs in a synchronous call blocks the loop, and with it every other async job.
        """

        def answer() -> None:
            self._loop_asked_at = math.inf

        attempts = list(self._poller.running.values())
        if not any(one.stopper.given_up_with and one.coroutine for one in attempts):
            answer()
        elif self._loop_asked_at == math.inf:
            self._loop_asked_at = time.monotonic()
            self._context.loop.get().call_soon_threadsafe(answer)

    @property
    def _is_loop_blocked(self) -> bool:
        return time.monotonic() - self._loop_asked_at > GRACE

    def _is_write_lock_stuck(self) -> bool:
        """A job may hold SQLite's write lock on a connection that is unknown here. No outcome can be written then."""
        sql = self._context.store.sql
        with contextlib.suppress(OSError):
            if sql.single_writer and self._poller.error and time.monotonic() - self._poller.polled_at > GRACE:
                return lock_waits.writing_process(sql) == os.getpid()
        return False


def _can_be_given_up(attempt: Attempt) -> bool:
    """A job in another process is killed instead, and a lost one has had its transaction ended already."""
    stopper = attempt.stopper
    return not (attempt.outcome or attempt.runs_apart or stopper.given_up_with or isinstance(stopper.reason, ClaimLost))


def _is_on_the_loop(attempt: Attempt) -> bool:
    return not attempt.runs_apart and bool(attempt.coroutine or (attempt.definition and attempt.definition.is_async))
