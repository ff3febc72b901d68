"""The threads in which async code waits for the database.

None of them is the event loop's default executor. Calls that wait for a lock would fill it, and the holder of the lock
might need it in order to go on, if only to look up a host name.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from workhorse.db import forks

T = TypeVar("T")


class OwnThread:
    """For the calls of one transaction, which may hold locks and so must never wait for a free thread.

    They are made in order, even if their task is cancelled. The thread ends when nothing refers to this object.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "workhorse-transaction")

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._executor.submit(copy_context().run, function)))


class _SharedThreads(forks.ForkAware):
    """For calls that commit before they return."""

    def __init__(self) -> None:
        self.after_fork_in_child()
        forks.watch(self)

    def after_fork_in_child(self) -> None:
        self._executor = ThreadPoolExecutor(thread_name_prefix="workhorse-enqueue")

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(copy_context().run, function))


shared = _SharedThreads()
