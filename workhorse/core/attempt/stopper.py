"""How an attempt is told to stop or to wait. The watchdog and others call this from their own threads."""

import asyncio
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from workhorse.core.attempt import portal
from workhorse.model.attempts import Failure
from workhorse.model.errors import JobCancelled

SUSPENDED_NAP = 0.05  # Seconds between the looks of a suspended job at whether it may go on.


class Stopper:
    # Most attempts never change these. As class attributes, they cost nothing when a stopper is made.
    reason: JobCancelled | None = None
    stopped_at = 0.0
    interrupt: Callable[[], object] | None = None  # It ends a coroutine, a command or a child.
    suspended_at: float | None = None  # It is set while the job must wait, because its worker is out of touch.
    suspended_for = 0.0  # These seconds do not count towards the timeout.
    lost_at: float | None = None  # When the worker learned that the job was reset or recovered.
    given_up_with: Failure | None = None  # It is set once the job has had its time to stop. See worker/watchdog.py.

    def stop(self, reason: JobCancelled) -> None:
        """Asks the job to stop. If it was asked before, the first reason stays."""
        if self.reason is None:
            self.stopped_at, self.reason = time.monotonic(), reason
            if interrupt := self.interrupt:
                interrupt()

    def on_stop(self, interrupt: Callable[[], object]) -> None:
        self.interrupt = interrupt
        if self.reason is not None:
            interrupt()

    def raise_if_stopped(self) -> None:
        while self.is_suspended and not portal.is_inside():
            # Python cannot pause a thread from outside, so a suspended job waits when it calls this. An async job must
            # not sleep here, as that would stop the loop. It is paused at its next `await`.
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


class Stoppable:
    """A block of an asyncio task that is cancelled when the attempt is stopped.

    It then raises the reason, such as `JobTimeout`. What the task awaits after the block, such as the rest of a hook,
    is not cut short.
    """

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper
        self._task: Any = asyncio.current_task()
        self._has_cancelled = False

    def __enter__(self) -> None:
        self._stopper.on_stop(self._interrupt)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        task, self._task, self._stopper.interrupt = self._task, None, None
        if self._has_cancelled and (reason := self._stopper.reason):
            task.uncancel()
            if isinstance(error, asyncio.CancelledError):
                raise reason.with_traceback(traceback) from None

    def _interrupt(self) -> None:
        if task := self._task:
            task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._has_cancelled:
            self._has_cancelled = self._task.cancel()
