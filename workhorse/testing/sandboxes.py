"""The sandbox, as a test sees it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy import Connection

from workhorse.app import Workhorse
from workhorse.core import job_queries
from workhorse.handles import definition_of
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.model.text import checked_number
from workhorse.model.times import Duration, optional_seconds
from workhorse.testing.clock import on_the_tests_clock
from workhorse.testing.open_sandbox import OpenSandbox
from workhorse.testing.runs import MOST_ATTEMPTS
from workhorse.testing.stores import BorrowedStore, fresh_store

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection


def sandbox(app: Workhorse, connection: "Connection | AsyncConnection | None" = None) -> "Sandbox":
    """Gives the app a fresh database for a `with` block, or keeps its jobs in the transaction of `connection`."""
    if not isinstance(app, Workhorse):
        raise InvalidInput(f"sandbox takes a Workhorse, not {type(app).__name__}")
    if hasattr(connection, "in_atomic_block"):  # It is Django's, whose app finds the test's transaction by itself.
        connection = None
    if connection is not None and not isinstance(getattr(connection, "sync_connection", connection), Connection):
        raise InvalidInput(f"sandbox takes an open Connection or AsyncConnection, not {type(connection).__name__}")
    return Sandbox(app, connection)


class Sandbox:
    """Jobs wait here until the test runs them, or until somebody waits for their result."""

    def __init__(self, app: Workhorse, connection: Any) -> None:
        self._app, self._connection = app, connection
        self._exits = contextlib.ExitStack()
        self._opened: OpenSandbox | None = None

    def __enter__(self) -> Self:
        if hasattr(self._connection, "run_sync"):
            raise InvalidInput("an AsyncConnection needs `async with sandbox(app, connection)`")
        return self._open(self._connection)

    def __exit__(self, *_: object) -> None:
        self._opened = None
        self._exits.close()

    async def __aenter__(self) -> Self:
        if hasattr(self._connection, "run_sync"):
            await self._connection.run_sync(self._open)
            return self
        return self._open(self._connection)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _open(self, connection: Connection | None) -> Self:
        if self._opened:
            raise Refused("this sandbox is open already")
        with contextlib.ExitStack() as exits:
            store = exits.enter_context(fresh_store()) if connection is None else BorrowedStore(connection)
            opened = exits.enter_context(contextlib.closing(OpenSandbox(store)))
            context = exits.enter_context(self._app.diverted_to(opened))
            exits.enter_context(on_the_tests_clock(opened.store))
            opened.begin(context)
            self._opened, self._exits = opened, exits.pop_all()
        return self

    @property
    def _inside(self) -> OpenSandbox:
        if self._opened is None:
            raise Refused("the sandbox is not open: use it as `with sandbox(app) as jobs:`")
        return self._opened

    def enqueued(self, job: str | Callable[..., Any] | None = None) -> list[Job]:
        """Returns the jobs that wait, in the order in which they were enqueued: all, or those of one kind."""
        store, name = self._inside.store, None if job is None else definition_of(job, self._app.registry).name
        found = store.read(job_queries.page, JobFilter(states=("waiting",)), 2**31 - 1, None)
        ids = [one.id for one in found if name in (None, one.name)]
        return sorted(store.read(job_queries.get, ids, whole=True), key=lambda one: one.id)

    async def enqueued_async(self, job: str | Callable[..., Any] | None = None) -> list[Job]:
        """Like `enqueued`, for a sandbox on an AsyncConnection."""
        return await asyncio.to_thread(self.enqueued, job)

    def run(self, *, within: Duration = 0, limit: int = MOST_ATTEMPTS) -> list[Job]:
        """Runs the jobs that are due, and those that become due within so long, in this thread and with no waiting.

        Returns the jobs that ran, as they are now. A job's final failure ends the run with its own exception.
        """
        return self._inside.in_this_thread(self._inside.run, *_bounds(within, limit))

    async def run_async(self, *, within: Duration = 0, limit: int = MOST_ATTEMPTS) -> list[Job]:
        """Like `run`, but async jobs and hooks run on the caller's loop, and other jobs in a thread."""
        return await self._inside.on_this_loop(self._inside.run, *_bounds(within, limit))


def _bounds(within: Duration, limit: int) -> tuple[float, int]:
    return optional_seconds(within, "within") or 0, checked_number(limit, "limit", 1, 2**31 - 1)
