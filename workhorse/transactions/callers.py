"""Borrows the connection of a caller's Session, so that jobs can be written in its transaction."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import sqlalchemy
from sqlalchemy import event, select
from sqlalchemy.util import await_only

from workhorse.db.connection import Connection
from workhorse.host import private_names
from workhorse.model.errors import InvalidInput
from workhorse.tables.schema import meta
from workhorse.tables.store import Store, create_missing, tables_are_ready
from workhorse.transactions.threads import OwnThread

T = TypeVar("T")


def borrow(store: Store, session: Any) -> tuple[Connection, Store | None]:
    """Returns the session's connection, and the store if the latest commits can be read beside it."""
    connection = session if isinstance(session, sqlalchemy.Connection) else _connection_of(session, store)
    conn = store.borrow(connection)
    if (url := connection.engine.url) not in store.other_urls:
        if not _is_same_database(store, conn):
            raise InvalidInput(f"session= is connected to {url.database}, but the jobs live in {store}")
        store.other_urls.add(url)
    outside: Store | None = store
    if not store.is_checked and store.sql.holds_write_lock(connection.connection.driver_connection):
        # The caller holds SQLite's write lock, so making the tables on our own connection would wait for ever. They are
        # made in the caller's transaction instead. The store is not marked as checked, since a rollback would drop them
        # again.
        outside = None if create_missing(conn) or not store.read(tables_are_ready) else store
    elif not store.is_checked:
        _aside(conn, lambda: store.check(create=True))
    if store.sql.single_writer and connection.in_nested_transaction():
        keep_savepoints_open(connection)
    if outside and connection.dialect.is_async:
        outside = cast(Store, _StoreAside(store))
    return conn, outside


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
    return await_only(OwnThread().call(call)) if conn.sqlalchemy.dialect.is_async else call()


class _StoreAside:
    """Stands for the store where an enqueue with an async driver needs one of Workhorse's own connections."""

    def __init__(self, store: Store) -> None:
        self._store, self._thread = store, OwnThread()

    def read(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return await_only(self._thread.call(lambda: self._store.read(work, *args, **kwargs)))

    def write(self, work: Callable[..., T], /, *args: Any) -> T:
        return await_only(self._thread.call(lambda: self._store.write(work, *args)))


def _connection_of(session: Any, store: Store) -> sqlalchemy.Connection:
    # A session that was made with only `binds=` has no default connection, so we pick the bind that leads to the jobs'
    # database.
    binds = [bind for bind in private_names.binds_of(session).values() if store.is_at(bind.engine.url)]
    return session.connection(bind_arguments={"bind": binds[0]} if binds else None)  # type: ignore[no-any-return]


_LATER_SAVEPOINTS = "workhorse_later_savepoints"


def keep_savepoints_open(connection: sqlalchemy.Connection) -> None:
    """Keeps the savepoints that are open now from being released until the transaction ends.

    Python's sqlite3 sends no BEGIN before a SAVEPOINT. Under `begin_nested()` the savepoint then is the transaction,
    and its RELEASE would commit the job. One that is never released does no harm: the caller's commit ends it.
    """
    if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
        return  # The application sends its own BEGIN, or wants none.
    state = vars(connection)
    if _LATER_SAVEPOINTS not in state:
        event.listen(connection, "before_cursor_execute", _skip_release, retval=True)
        event.listen(connection, "commit", _on_end)
        event.listen(connection, "rollback", _on_end)
    if state.get(_LATER_SAVEPOINTS) is None:
        state[_LATER_SAVEPOINTS] = set()


def _skip_release(
    connection: sqlalchemy.Connection, _cursor: object, sql: str, values: Any, *_: object
) -> tuple[str, Any]:
    later = vars(connection)[_LATER_SAVEPOINTS]
    if later is not None and sql.startswith("SAVEPOINT "):
        later.add(f"RELEASE {sql}")
    elif later is not None and sql.startswith("RELEASE SAVEPOINT ") and sql not in later:
        return f"-- {sql}", values
    return sql, values


def _on_end(connection: sqlalchemy.Connection) -> None:
    vars(connection)[_LATER_SAVEPOINTS] = None
