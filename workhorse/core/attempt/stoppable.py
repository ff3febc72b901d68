"""Turns a job's timeout or cancel into the cancel of a task, and back."""

import asyncio
from types import TracebackType
from typing import Any

from workhorse.core.attempt.attempt import Attempt


class Stoppable:
    """A block that is cancelled when the attempt is stopped. It then raises the reason, such as `JobTimeout`.

    What the task awaits after the block, such as the rest of a hook, is not cut short.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._task: Any = asyncio.current_task()
        self._has_cancelled = False

    def __enter__(self) -> None:
        self._attempt.stopper.on_stop(self._interrupt)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        task, self._task, self._attempt.stopper.interrupt = self._task, None, None
        if self._has_cancelled and (reason := self._attempt.stopper.reason):
            task.uncancel()
            if isinstance(error, asyncio.CancelledError):
                raise reason.with_traceback(traceback) from None

    def _interrupt(self) -> None:
        if task := self._task:
            task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._has_cancelled:
            self._has_cancelled = self._task.cancel()
