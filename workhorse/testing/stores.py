"""Where a sandbox keeps its jobs: in a new SQLite file, or inside the test's own transaction."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import sqlalchemy
from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util.concurrency import greenlet_spawn, in_greenlet

from workhorse.core.attempt import portal
from workhorse.db.connection import Connection, Statements
from workhorse.db.dialects.base import Dialect
from workhorse.model.errors import InvalidInput, SchemaError
from workhorse.tables import plan
from workhorse.tables.store import Store, tables_are_ready


@contextlib.contextmanager
def fresh_store() -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="workhorse-sandbox-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "jobs.db")
        path.write_bytes(_empty_database())
        with contextlib.closing(Store(URL.create("sqlite", database=str(path)))) as store:
            store.is_checked = True
            yield store


@functools.cache
def _empty_database() -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(plan.script(Store("sqlite:///never-opened.db").sql, None))
        return database.serialize()


T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_names = (f"workhorse_sandbox_{number}" for number in itertools.count())


class BorrowedStore(Store):
    """It works on the test's connection. Each transaction of Workhorse's or of a job's becomes a savepoint."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        url = connection.engine.url
        # Only the dialect reads this URL, and it would refuse a database in memory.
        super().__init__("sqlite:///sandbox" if connection.dialect.name == "sqlite" else url)
        self.connection, self.other_urls = connection, {url}
        _keep_to_plain_statements(self.sql)
        self._shared = shared = _Shared(connection)
        self.engine = Engine(NullPool(lambda: _Nested(shared)), connection.dialect, url)
        self.statements = Statements(self.sql, self.engine)
        self.errors = DBAPIError, connection.dialect.loaded_dbapi.Error
        self._is_direct = False
        self._one_at_a_time = threading.RLock()
        self._begin()
        self.write(self._add_tables)
        self.is_checked = True

    def _begin(self) -> None:
        connection, shared = self.connection, self._shared
        if not connection.in_transaction():
            connection.begin()
        if self.sql.single_writer:
            # Python's sqlite3 begins only before a write, and without that the release of a savepoint would commit.
            if not shared.driver.in_transaction:
                connection.exec_driver_sql("BEGIN")
        elif connection.dialect.detect_autocommit_setting(shared.raw):
            raise InvalidInput("the connection is in AUTOCOMMIT mode, so the test could not roll its jobs back")

    def _add_tables(self, conn: Connection) -> None:
        if not tables_are_ready(conn):
            if conn.sqlalchemy.dialect.name not in ("sqlite", "postgresql"):
                why = "creating them would commit the test's transaction"
                raise SchemaError(f"{self} lacks Workhorse's tables, and {why}: call app.migrate() before it")
            for statement in plan.pending(conn):
                conn.command(statement)

    def read(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def run() -> T:
            self._shared.refuse_to_block_the_loop()
            try:
                with self._one_at_a_time, self.engine.begin() as connection:
                    return work(self.borrow(connection), *args, **kwargs)
            except self.errors as error:
                raise self.translated(error) from None

        return portal.blocking(run)

    def write(self, work: Callable[[Connection, *Ts], T], /, *args: *Ts, patience: float = 0, atomic: bool = True) -> T:
        return self.read(work, *args)

    def is_at(self, url: str | URL) -> bool:
        return url == self.connection.engine.url or super().is_at(url)

    def distrust_connections(self) -> None:
        """Does nothing: the only connection is the test's, which must not be replaced."""

    def after_fork_in_child(self) -> None:
        self._start_afresh()


def _keep_to_plain_statements(sql: Dialect) -> None:
    """Keeps the dialect from beginning, naming, committing or cutting the connection, which belongs to the test."""
    answers = {"was_closed": False, "holds_write_lock": sql.single_writer, "mark_transaction": None, "has_lasted": True}
    for name in ("mark_session", "unmark_session", "cut", "socket_of", "after_write", "unfitness", *answers):
        setattr(sql, name, functools.partial(lambda answer, *_: answer, answers.get(name)))
    sql.commits_with_update = sql.can_end_sessions = False


class _Shared:
    """The test's connection, as its driver has it."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self.raw: Any = connection.connection.dbapi_connection
        self.driver: Any = connection.connection.driver_connection
        self.savepoints: list[str] = []
        self.release = () if connection.dialect.name == "oracle" else ("RELEASE",)  # Oracle has no such statement.
        self._loop = asyncio.get_running_loop() if connection.dialect.is_async else None

    def call(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls a method of the driver's. That of an async driver must run on the test's loop."""
        if self._loop is None or in_greenlet():
            return method(*args, **kwargs)
        if portal.is_inside():
            return portal.wait_for(greenlet_spawn(method, *args, **kwargs))
        self.refuse_to_block_the_loop()
        # With a job's context variables, the task would be held back as one of that job's.
        call = greenlet_spawn(method, *args, **kwargs)
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, call, self._loop).result()

    def refuse_to_block_the_loop(self) -> None:
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop and not in_greenlet():
                advice = "use the method that ends in _async, or asyncio.to_thread"
                raise InvalidInput(f"this call would block the loop that the sandbox's AsyncConnection needs: {advice}")

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        cursor = self.call(self.raw.cursor, *args, **kwargs)
        return _CursorOnLoop(cursor, self) if self._loop else cursor

    def send(self, statement: str) -> None:
        with contextlib.closing(self.cursor()) as cursor:
            cursor.execute(statement)


class _CursorOnLoop:
    def __init__(self, cursor: Any, shared: _Shared) -> None:
        self._cursor, self._shared = cursor, shared

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return functools.partial(self._shared.call, found) if name.startswith(("execute", "close")) else found


class _Nested:
    """It looks like a connection of the driver's, and its transaction is a savepoint."""

    def __init__(self, shared: _Shared) -> None:
        self._shared, self._name = shared, next(_names)

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if self._name not in self._shared.savepoints:
            self._shared.send(f"SAVEPOINT {self._name}")
            self._shared.savepoints.append(self._name)
        return self._shared.cursor(*args, **kwargs)

    def commit(self) -> None:
        self._end(*self._shared.release)

    def rollback(self) -> None:
        self._end("ROLLBACK TO", *self._shared.release)

    close = terminate = rollback

    def _end(self, *verbs: str) -> None:
        savepoints = self._shared.savepoints
        if self._name in savepoints:
            for verb in verbs:
                self._shared.send(f"{verb} SAVEPOINT {self._name}")
            del savepoints[savepoints.index(self._name) :]  # The later ones end with it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared.raw, name)
