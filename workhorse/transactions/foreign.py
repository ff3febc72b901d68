"""Transactions that another library keeps, as Django does. An application that has these enqueues in them."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.model.records import Enqueued
from workhorse.tables.store import Store
from workhorse.transactions.destinations import BorrowedTransaction
from workhorse.transactions.transaction import Transaction

T = TypeVar("T")


class ForeignTransactions(BorrowedTransaction):
    """It means the current transaction of the calling thread. What `as_transaction` returns means that of a block."""

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        if len(argument_list) == 1 and (receipts := self._in_one_message(new, argument_list[0])):
            self.wake_at_commit(is_due=new.seems_due())
            return receipts
        return super().insert(new, argument_list)

    def _in_one_message(self, new: NewJob, arguments: str) -> list[Enqueued]:
        """Sends a job and its nudge together. Returns nothing if that cannot be done."""
        sql, options = self.store.sql, new.options
        commits = not sql.combines_updates  # The message then is a transaction of its own.
        if not sql.has_insert_both or new.has_key or options.queue is None or options.delay:
            return []
        if commits and self.is_open:
            return []
        with self.borrow(writes=False) as conn:
            try:
                return [new.insert_with_nudge(conn, arguments)] if conn.direct else []
            except self.store.errors:
                if commits:
                    sql.end(conn, "ROLLBACK")
                raise

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[tuple[Connection, Store | None]]:
        with self.borrow() as conn:
            yield conn, self.store

    def gives_way_to(self, jobs_own: Transaction | None) -> bool:
        return jobs_own is not None and not self.is_open

    # --- The library's part

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether a transaction is open."""

    @abstractmethod
    def borrow(self, *, writes: bool = True) -> AbstractContextManager[Connection]:
        """Lends the library's connection, and raises its kinds of error. With `writes`, all is one transaction."""

    @abstractmethod
    def atomic(self) -> AbstractContextManager[object]:
        """Returns a transaction, or a savepoint in the open one."""

    @abstractmethod
    def around_statements(self, guard: Callable[[str], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        """Within this block, the library sends each statement inside `guard(statement)`."""

    @abstractmethod
    def call(self, function: Callable[[], T]) -> T:
        """Makes the call in the thread that has the running job's connection."""
