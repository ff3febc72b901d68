"""Enqueueing inside the application's own transaction."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import sqlalchemy
from sqlalchemy import select
from sqlalchemy.util import await_only

from workhorse.db.connection import Connection
from workhorse.host import private_names
from workhorse.model.errors import InvalidInput
from workhorse.model.records import Enqueued
from workhorse.store.jobs.enqueue import NewJob
from workhorse.store.migrations import check
from workhorse.store.schema import meta
from workhorse.store.store import Store
from workhorse.transactions import nested_callers
from workhorse.transactions.after_commit import after_commit
from workhorse.transactions.foreign import ForeignTransactions

T = TypeVar("T")


def enqueue_within(
    store: Store, session: Any, new: NewJob, argument_list: Sequence[str], announce: Callable[[], None]
) -> list[Enqueued]:
    is_single = session is store.foreign and len(argument_list) == 1
    if not (receipts := _in_one_message(store, new, argument_list[0]) if is_single else []):
        with borrowed(store, session) as (conn, outside):
            receipts = new.insert(conn, argument_list, outside=outside)
    announce_at_commit(store, session, announce if new.seems_due() and receipts[0].created else None)
    return receipts


def _in_one_message(store: Store, new: NewJob, arguments: str) -> list[Enqueued]:
    """Sends a job and its nudge together in a foreign transaction. Returns nothing if that cannot be done."""
    sql, options = store.sql, new.options
    commits = not sql.combines_updates  # The message then is a transaction of its own.
    if not sql.has_insert_both or new.has_key or options.queue is None or options.delay:
        return []
    if commits and store.foreign.is_open:
        return []
    with store.foreign.borrow(writes=False) as conn:
        try:
            return [new.insert_with_nudge(conn, arguments)] if conn.direct else []
        except store.errors:
            if commits:
                sql.end(conn, "ROLLBACK")
            raise


@contextlib.contextmanager
def borrowed(store: Store, session: Any) -> Iterator[tuple[Connection, Store | None]]:
    """Like `borrow`, also for foreign transactions."""
    if session is store.foreign:
        with session.borrow() as conn:
            yield conn, store
    else:
        yield borrow(store, session)


def borrow(store: Store, session: Any) -> tuple[Connection, Store | None]:
    """Returns the session's connection, and the store if the latest commits can be read beside it."""
    session = unwrapped(session)
    connection = session if isinstance(session, sqlalchemy.Connection) else _connection_of(session, store)
    conn = store.borrow(connection)
    if (url := connection.engine.url) not in store.other_urls:
        if not _is_same_database(store, conn):
            raise InvalidInput(f"session= is connected to {url.database}, but the jobs live in {store}")
        store.other_urls.add(url)
    outside: Store | None = store
    if not store.is_checked and store.sql.holds_write_lock(connection.connection.driver_connection):
        # Our own connection would wait for the caller's lock. Tables made here go if the caller rolls back.
        outside = None if check.create_missing(conn) or not store.read(check.tables_are_ready) else store
    elif not store.is_checked:
        _aside(conn, lambda: store.check(create=True))
    if store.sql.single_writer and connection.in_nested_transaction():
        nested_callers.keep_savepoints_open(connection)
    if outside and connection.dialect.is_async:
        outside = cast(Store, _ReadsAside(store))
    return conn, outside


def announce_at_commit(store: Store, session: Any, announce: Callable[[], None] | None) -> None:
    calls = [announce] if announce else []
    if store.sql.single_writer:  # Without its checkpoints, SQLite's log would grow and each commit be slower.
        calls.append(store.sql.after_write)
    if session is store.foreign:
        for call in calls:
            session.after_commit(call)
    elif calls:
        after_commit(unscoped(session), *calls)


def _is_same_database(store: Store, conn: Connection) -> bool:
    """Compares the URLs. Where those differ, as behind an alias or a pooler, it compares when the tables were made."""
    connection = conn.sqlalchemy
    if store.is_at(connection.engine.url):
        return True
    if store.sql.single_writer or connection.dialect.name.replace("mariadb", "mysql") not in store.sql.driver:
        return False
    made_at = select(meta.c.holder).where(meta.c.name == "version")
    _aside(conn, store.check)
    ours = _aside(conn, lambda: store.read(lambda own: own.scalar(made_at)))
    return store.sql.has_table(connection, meta.name) and conn.scalar(made_at) == ours


def _aside(conn: Connection, call: Callable[[], T]) -> T:
    """Makes a call on Workhorse's own connections, which must not stop the loop of a caller with an async driver."""
    return await_only(asyncio.to_thread(call)) if conn.sqlalchemy.dialect.is_async else call()


class _ReadsAside:
    """Stands for the store where an enqueue with an async driver reads the latest commits."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return await_only(asyncio.to_thread(self._store.read, work, *args, **kwargs))


def unscoped(session: Any) -> Any:
    """Returns the current session of a `scoped_session`, and anything else as it is."""
    return session() if hasattr(session, "session_factory") else session


def unwrapped(session: Any) -> Any:
    """Like `unscoped`, but refuses what synchronous code cannot enqueue in."""
    if hasattr(session, "run_sync"):
        raise InvalidInput("an async session needs `await job.options(session=...).enqueue_async(...)`")
    session = unscoped(session)
    if not isinstance(session, sqlalchemy.Connection | ForeignTransactions) and not hasattr(session, "get_bind"):
        raise InvalidInput(f"session= takes a Session, scoped_session or Connection, not {type(session).__name__}")
    return session


def _connection_of(session: Any, store: Store) -> sqlalchemy.Connection:
    # A session with only `binds=` has no default connection.
    binds = [bind for bind in private_names.binds_of(session).values() if store.is_at(bind.engine.url)]
    return session.connection(bind_arguments={"bind": binds[0]} if binds else None)  # type: ignore[no-any-return]
