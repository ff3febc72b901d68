"""The store in the database that Django's test runner makes."""

import functools
from collections.abc import Callable
from typing import Any

from django.db.backends.base.creation import BaseDatabaseCreation
from sqlalchemy import Engine, NullPool, create_engine, delete

from workhorse.db.connection import Connection
from workhorse.db.lent import lent
from workhorse.tables import schema
from workhorse.tables.store import Store
from workhorse.testing.stores import BorrowedStore


class StoreOnDjangosConnection(BorrowedStore):
    """For what no other connection can see: a database in memory, or a `TestCase`'s transaction."""

    def __init__(self, connection: Any, beside: Store | None = None) -> None:
        """`beside` is the store with connections of its own, if there can be one."""
        connection.ensure_connection()
        if beside:
            beside.check()
        super().__init__(lent(connection.connection, beside.statements.engine if beside else _any_sqlite()))

    def _begin(self) -> None:
        """Django begins the test's transaction. Without one, SQLite takes a savepoint for a transaction."""


@functools.cache
def _any_sqlite() -> Engine:
    engine = create_engine("sqlite://", poolclass=NullPool)
    engine.connect().close()  # A dialect learns the database's version from its first connection.
    return engine


def empty_tables(conn: Connection) -> None:
    """Deletes all rows but the fixed ones."""
    for table in schema.meta.metadata.tables.values():
        if table not in (schema.meta, schema.queue_locks):
            conn.execute(delete(table))


@functools.cache
def before_it_is_dropped(close: Callable[[], None]) -> None:
    """A server refuses to drop a database that has connections, and Django has no signal for that moment."""
    destroy = BaseDatabaseCreation.destroy_test_db

    @functools.wraps(destroy)
    def close_and_destroy(*args: Any, **kwargs: Any) -> Any:
        close()
        return destroy(*args, **kwargs)

    BaseDatabaseCreation.destroy_test_db = close_and_destroy
