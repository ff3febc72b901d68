"""Django's transactions, as Workhorse takes part in them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import OperationalError, connections, transaction
from sqlalchemy.exc import DBAPIError

from workhorse.core.attempt import portal
from workhorse.db.connection import Connection
from workhorse.model.errors import DatabaseError
from workhorse.tables.store import Store
from workhorse.transactions.foreign import ForeignTransactions

T = TypeVar("T")

_ADOPTED, _OPEN_BLOCKS = "workhorse_connection", "workhorse_blocks"
_BETWEEN_TRIES = 0.005  # Seconds


def in_orm_thread(function: Callable[[], T]) -> T:
    """Makes the call where the running job's ORM calls go: for an async job, that is a thread of its own."""
    return portal.wait_for(sync_to_async(function)()) if portal.is_inside() else function()


class DjangoTransactions(ForeignTransactions):
    def __init__(self, store: Store, announce: Callable[[], None], alias: str) -> None:
        super().__init__(store, announce)
        self._alias = alias

    @property
    def _connection(self) -> Any:
        return connections[self._alias]

    @property
    def is_open(self) -> bool:
        return _is_open(self._connection)

    def as_transaction(self) -> "_Block":
        return _Block(self.store, self.announce, self._alias)

    @contextlib.contextmanager
    def borrow(self, *, writes: bool = True) -> Iterator[Connection]:
        connection = self._connection
        connection.cursor().close()  # This connects, and refuses an event loop or a test without databases.
        connection.validate_no_broken_transaction()
        try:
            with connection.wrap_database_errors, _with_drivers_errors():
                self.store.check()
                conn = self._adopted(connection)
                with self._together(connection, conn) if writes else contextlib.nullcontext():
                    yield conn
        except BaseException as error:
            vars(connection).pop(_ADOPTED, None)
            if isinstance(error, DatabaseError):  # It comes from one of Workhorse's own connections.
                raise OperationalError(str(error).replace("workhorse db upgrade", "manage.py migrate")) from None
            raise

    def _adopted(self, connection: Any) -> Connection:
        store, conn = vars(connection).get(_ADOPTED, (None, None))
        if store is not self.store or conn.raw is not connection.connection:
            conn = self.store.adopt(connection.connection)
            vars(connection)[_ADOPTED] = self.store, conn
        return conn  # type: ignore[no-any-return]

    def _together(self, connection: Any, conn: Connection) -> AbstractContextManager[object]:
        if not _is_open(connection):
            return _own_transaction(conn)
        # On SQLite, the savepoint is what makes an atomic job's transaction begin.
        return transaction.atomic(self._alias, savepoint=conn.sql.single_writer)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """On SQLite it begins without the write lock, which a job waits for at its first write and with no limit."""
        connection = self._connection
        with contextlib.ExitStack() as block:
            if connection.vendor == "sqlite":
                connection.ensure_connection()
                usual, connection.transaction_mode = connection.transaction_mode, "DEFERRED"
                try:
                    block.enter_context(transaction.atomic(self._alias))
                finally:
                    connection.transaction_mode = usual
            else:
                block.enter_context(transaction.atomic(self._alias))
            yield

    def after_commit(self, call: Callable[[], None]) -> None:
        connection = self._connection
        # Django has no such call for a transaction that is managed by hand. Workers then find the job by polling.
        if connection.in_atomic_block or connection.get_autocommit():
            connection.on_commit(call)

    def around_statements(self, guard: Callable[[str], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        connection = self._connection

        def wrapper(execute: Callable[..., T], statement: Any, *rest: Any) -> T:
            with connection.wrap_database_errors, guard(str(statement)):
                return execute(statement, *rest)

        return connection.execute_wrapper(wrapper)  # type: ignore[no-any-return]

    def call(self, function: Callable[[], T]) -> T:
        return in_orm_thread(function)

    async def call_async(self, function: Callable[[], T]) -> T:
        return await sync_to_async(function)()


class _Block(DjangoTransactions):
    """The `atomic()` of a batch's block. It keeps to the connection that it began on, whichever thread enqueues."""

    _began_on: Any = None

    @property
    def _connection(self) -> Any:
        return self._began_on

    async def call_async(self, function: Callable[[], T]) -> T:
        """Tasks share Django's connection, so their blocks take turns. Otherwise one could roll the other back."""

        def in_its_turn() -> list[T]:
            must_wait = self._began_on is None and vars(connections[self._alias]).get(_OPEN_BLOCKS)
            return [] if must_wait else [function()]

        while not (results := await super().call_async(in_its_turn)):
            await asyncio.sleep(_BETWEEN_TRIES)
        return results[0]

    def begin_block(self) -> None:
        self._began_on, self._exits = connections[self._alias], contextlib.ExitStack()
        self.commits_with_block = not self.is_open
        self._exits.enter_context(transaction.atomic(self._alias))
        self._began_on.inc_thread_sharing()
        self._exits.callback(self._began_on.dec_thread_sharing)
        blocks = vars(self._began_on).setdefault(_OPEN_BLOCKS, [])
        blocks.append(self)
        self._exits.callback(blocks.remove, self)

    def keep_block(self) -> None:
        self._exits.close()

    def undo_block(self, take_back: Callable[[Connection], None]) -> None:
        self._exits.__exit__(Exception, Exception(), None)  # An error is what makes `atomic()` roll back.

    @contextlib.contextmanager
    def _together(self, connection: Any, conn: Connection) -> Iterator[None]:
        try:
            yield
        except BaseException:
            connection.needs_rollback = True  # Half of an `enqueue_many` must not commit.
            raise


class StoreInOpenBlock:
    """Stands for a SQLite store within `atomic()`. The store's own connections would wait for that block's lock."""

    def __init__(self, transactions: ForeignTransactions) -> None:
        self._transactions = transactions

    def read(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self._transactions.borrow(writes=False) as conn:
            return work(conn, *args, **kwargs)

    def write(self, work: Callable[..., T], /, *args: Any, **_: object) -> T:
        with self._transactions.borrow() as conn:
            return work(conn, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transactions.store, name)

    def __str__(self) -> str:
        return str(self._transactions.store)


def _is_open(connection: Any) -> bool:
    autocommit = connection.settings_dict["AUTOCOMMIT"] if connection.connection is None else connection.autocommit
    return bool(connection.in_atomic_block or not autocommit)


@contextlib.contextmanager
def _own_transaction(conn: Connection) -> Iterator[None]:
    """Takes fewer round trips than `atomic()`, and on SQLite waits for the write lock before it reads."""
    sql = conn.sql
    try:
        sql.begin(conn)
        yield
        sql.end(conn, "COMMIT")
    except BaseException:
        with contextlib.suppress(Exception):  # The connection may be broken, or the transaction over.
            sql.end(conn, "ROLLBACK")
        raise
    finally:
        sql.transaction_is_over(conn.raw)


@contextlib.contextmanager
def _with_drivers_errors() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise error.orig or error from None
