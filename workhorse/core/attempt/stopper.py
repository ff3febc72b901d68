"""How an attempt is told to stop or to wait. The watchdog and others call this from their own threads."""

import time
from collections.abc import Callable

from workhorse.core.attempt import portal
from workhorse.model.attempts import Failure
from workhorse.model.errors import JobCancelled

SUSPENDED_NAP = 0.05  # Seconds between the looks of a suspended job at whether it may go on.


class Stopper:
    # Most attempts never change these, so they start as class attributes.
    reason: JobCancelled | None = None
    stopped_at = 0.0
    interrupt: Callable[[], object] | None = None  # It is set while a coroutine, a command or a child runs.
    suspended_at: float | None = None
    suspended_for = 0.0  # These seconds do not count towards the timeout.
    lost_at: float | None = None  # When the worker learned that the job was reset or recovered.
    given_up_with: Failure | None = None  # It is set once the job has had its time to stop. See overruns.py.

    def stop(self, reason: JobCancelled) -> None:
        """Only the first reason counts."""
        if self.reason is None:
            self.stopped_at, self.reason = time.monotonic(), reason
            if interrupt := self.interrupt:
                interrupt()

    def on_stop(self, interrupt: Callable[[], object]) -> None:
        self.interrupt = interrupt
        if self.reason is not None:
            interrupt()

    def raise_if_stopped(self) -> None:
        while self.is_suspended and not portal.is_inside():  # A thread can be suspended nowhere else.
            time.sleep(SUSPENDED_NAP)
        if self.reason is not None:
            raise self.reason

    def raise_if_cut_off(self) -> None:
        """A job that was only asked to stop may still commit. One that was lost or given up may not."""
        if self.lost_at is not None or self.given_up_with:
            self.raise_if_stopped()

    @property
    def is_suspended(self) -> bool:
        return self.suspended_at is not None and self.reason is None

    def resume(self) -> None:
        if self.suspended_at is not None and self.reason is None:
            self.suspended_for += time.monotonic() - self.suspended_at
            self.suspended_at = None
