"""An `AsyncSession` over a job's own session, so that both are one transaction with one set of rules.

It needs no async driver: each call to the database waits in a thread, as it does for `session` in an async job.
"""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from workhorse.db.database import Database
from workhorse.transactions import session_factories
from workhorse.transactions.job_abort import interrupt
from workhorse.transactions.job_connection import Waiting

_KEY = "workhorse_async_session"
_MOST_AHEAD = 256  # Rows


def async_form(session: Session, database: Database, factory: object, waiting: Waiting) -> AsyncSession:
    """Returns the same AsyncSession each time for one session."""
    if _KEY not in vars(session):
        fit_cursor = partial(_fit_cursor, database, waiting.blocking)

        def watch(connection: Connection) -> None:
            if not event.contains(connection, "after_cursor_execute", fit_cursor):
                event.listen(connection, "after_cursor_execute", fit_cursor)

        event.listen(session, "after_begin", lambda _session, _transaction, connection: watch(connection))
        bind = session.bind or database.engine
        if isinstance(bind, Connection):
            watch(bind)
        elif session.in_transaction():
            watch(session.connection(bind_arguments={"bind": bind}))
        kind = _for_jobs(session_factories.async_class(factory) or AsyncSession)
        made = kind(bind=_async_bind(bind), sync_session_class=lambda **_: session)
        made.sync_session_class, vars(session)[_KEY] = type(session), made
    return vars(session)[_KEY]  # type: ignore[no-any-return]


@cache
def _for_jobs(kind: Any) -> Any:
    async def connection(self: AsyncSession, *args: Any, **kwargs: Any) -> Any:
        return _async_bind(await self.run_sync(lambda session: session.connection(*args, **kwargs)))

    return type(kind.__name__, (kind,), {"connection": connection})


def _async_bind(bind: Engine | Connection) -> AsyncEngine | AsyncConnection:
    engine = _AsyncEngine(bind.engine)
    return AsyncConnection(engine, bind) if isinstance(bind, Connection) else engine


class _AsyncEngine(AsyncEngine):
    def __init__(self, sync_engine: Engine) -> None:
        # SQLAlchemy's `__init__` is skipped, since it refuses a driver that is not async.
        self.sync_engine = sync_engine


def _fit_cursor(database: Database, blocking: Any, connection: Connection, cursor: Any, *details: Any) -> None:
    """Listens to `after_cursor_execute`, whose `details` are the statement, its parameters and its context."""
    if context := details[2]:
        options, raw = context.execution_options, connection.connection.dbapi_connection
        is_lazy = not database.sql.buffers_results or options.get("stream_results") or options.get("yield_per")
        wait = partial(blocking, abort=partial(interrupt, database, raw)) if is_lazy else lambda call: call()
        context.cursor = _Cursor(cursor.inner if isinstance(cursor, _Cursor) else cursor, wait)


class _Cursor:
    """Fetches rows through `wait`, and many at a time, since each fetch may go to the database."""

    def __init__(self, inner: Any, wait: Callable[[Callable[[], Any]], Any]) -> None:
        self.inner, self._wait = inner, wait
        self._rows: deque[Any] = deque()
        self._ahead = 1
        self._is_whole = False

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.inner.arraysize if size is None else size
        if len(self._rows) < size and not self._is_whole:
            self._rows += self._wait(partial(self.inner.fetchmany, max(size - len(self._rows), self._ahead)))
            self._ahead = min(2 * self._ahead, _MOST_AHEAD)
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        self._read_the_rest()
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        if self._is_whole or not self.inner.description:
            self.inner.close()
        else:
            self._wait(self.inner.close)

    async def _async_soft_close(self) -> None:
        """SQLAlchemy awaits this before it hands out a result that is read without `await`."""
        await greenlet_spawn(self._read_the_rest)

    def _read_the_rest(self) -> None:
        if not self._is_whole and self.inner.description:
            self._rows += self._wait(self.inner.fetchall)
        self._is_whole = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
