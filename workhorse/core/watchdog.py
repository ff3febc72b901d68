"""Stops jobs at their timeout, and suspends them while the worker is out of touch. It never waits for the database.

A worker that cannot reach the database cannot tell an outage from a broken network of its own. In the second case
another worker takes its jobs over. So it suspends what could then overlap, until it has compared its claims again.
"""

import logging
import time

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.liveness.heartbeat import TRUSTED_FOR, Heartbeat
from workhorse.core.poller import Poller
from workhorse.model.errors import JobTimeout
from workhorse.model.times import SECOND

log = logging.getLogger("workhorse.worker")

TICK = 0.1  # Seconds


class Watchdog:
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
        # This counts ticks, not time: a process that was stopped, or held up by the GIL, has kept its lock.
        has_tried = heartbeat.is_failing or self._ticks_without_proof * TICK > settings.dead_after * TRUSTED_FOR
        return heartbeat.could_be_replaced and has_tried and not heartbeat.keeps_its_jobs
