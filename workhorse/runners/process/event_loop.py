"""A child's event loop. It runs in the main thread, for as long as that waits for an async job or hook."""

import asyncio
import contextlib
from queue import SimpleQueue
from typing import Any

from workhorse.core.attempt.job_loop import JobLoop


class MainLoop(JobLoop):
    def __init__(self) -> None:
        super().__init__()
        self.borrow(asyncio.new_event_loop())

    def inbox(self) -> SimpleQueue[Any]:
        return _Inbox(self.get())


class _Inbox(SimpleQueue[Any]):
    """Runs the loop while it waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(item)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        while self.empty():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # A task that exits must not end the child.
                self._loop.run_forever()
        return super().get()
