"""Notices when a worker should give way to a fresh one."""

import contextlib
from collections.abc import Callable

import psutil

from workhorse.core.attempt.context import Context
from workhorse.model.errors import DatabaseError


class Health:
    """Calls `retire` when the worker uses too much memory, or SQLite's files were deleted or replaced.

    Make it while a connection is open, so that those files exist.
    """

    def __init__(self, context: Context, retire: Callable[..., None]) -> None:
        self._context, self._retire = context, retire
        self._files = context.store.sql.files()
        self.memory_mb = 0

    def check(self) -> None:
        context = self._context
        lost = [path for path, file in context.store.sql.files().items() if file != self._files[path]]
        if lost and not context.stopping.is_set():
            # Connecting again would not do. All connections of a process share SQLite's view of the old files, and
            # the ids in a new database mean other jobs.
            error = DatabaseError(
                f"deleted or replaced while in use: {', '.join(lost)}. The latest changes may be lost. "
                "Restart every process that uses the database"
            )
            context.callbacks.engine_error(error)
            self._retire("files", str(error), is_fault=True)
        with contextlib.suppress(OSError):  # A worker that is out of file descriptors must still beat.
            self.memory_mb = psutil.Process().memory_info().rss >> 20
        if self.memory_mb > (context.settings.max_worker_memory_mb or self.memory_mb):
            self._retire("memory", f"it uses {self.memory_mb} MB, over max_worker_memory_mb")
