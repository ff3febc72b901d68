"""Transactions that another library keeps, as Django does.

An application that has these enqueues in them, and an `atomic` job runs in one that commits with its success.
"""

import contextlib
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from workhorse.core.enqueue import NewJob
from workhorse.db import forks
from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.errors import InvalidInput
from workhorse.model.records import Enqueued
from workhorse.tables.store import Store
from workhorse.transactions.destinations import BorrowedTransaction
from workhorse.transactions.early_commits import EarlyCommits
from workhorse.transactions.job_abort import Abort, Gate
from workhorse.transactions.job_transaction import write_success
from workhorse.transactions.transaction import T, Transaction


class ForeignTransactions(BorrowedTransaction):
    """Stands for the calling thread's current transaction. `as_transaction` returns one that stays on one thread's."""

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        if len(argument_list) == 1 and (receipts := self._in_one_message(new, argument_list[0])):
            self.wake_at_commit(is_due=new.seems_due())
            return receipts
        return super().insert(new, argument_list)

    def _in_one_message(self, new: NewJob, arguments: str) -> list[Enqueued]:
        """Sends a job and its nudge together. Returns nothing if that cannot be done."""
        sql, options = self.store.sql, new.options
        # On MariaDB the message commits by itself, so it cannot be used inside an open transaction.
        commits = not sql.combines_updates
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


_BETWEEN_TRIES = 0.002  # Seconds


class ForeignJobTransaction(Transaction):
    def __init__(self, foreign: ForeignTransactions, raise_if_cancelled: Callable[[], None], *, label: str) -> None:
        self._database, self._raise_if_cancelled, self._label = foreign.store, raise_if_cancelled, label
        self._foreign = foreign
        self._exits = contextlib.ExitStack()
        self._gate = Gate(lambda: None)
        self._changing = threading.Lock()
        self._raw: Any = None  # It is set while the transaction is open.
        self._mark: str | None = None
        self._abort: Abort | None = None
        self._is_nested = False  # It is a savepoint in a test's transaction.
        self._has_committed = self._is_closed = False

    @property
    def has_committed(self) -> bool:
        return self._has_committed

    def open_session(self) -> NoReturn:
        raise InvalidInput("an atomic job has no session: its transaction is that of the ORM")

    def call(self, function: Callable[[], T]) -> T:
        return function() if self._is_closed else self._foreign.call(function)

    def holds_write_lock(self) -> bool:
        return self._database.sql.holds_write_lock(self._raw)

    def abort(self) -> None:
        with self._changing:
            self._gate.is_aborted = True
            if self._raw is not None and self._abort is None:
                self._abort = Abort(self._database, self._raw, self._gate, (), self._mark)

    def begin(self) -> None:
        foreign, sql, self._is_nested = self._foreign, self._database.sql, self._foreign.is_open
        self._exits.enter_context(foreign.atomic())
        self._exits.callback(self._let_go)
        # This is registered before the job's own `on_commit` calls. One of those may raise, and we must still know that
        # the commit has happened.
        foreign.after_commit(self._note_commit)
        with foreign.borrow(writes=False) as conn, self._changing:
            self._gate.refuse_if_aborted()
            self._raw, self._mark = conn.raw, sql.mark_session(conn.sqlalchemy.connection, self._label)
        self._early_commits = EarlyCommits(sql, conn.raw, way_out="atomic=False")
        forks.keep_from_children(sql.socket_of(conn.raw))
        if sql.single_writer and not self._is_nested:
            # On SQLite, the transaction that `atomic()` has begun is ended here, and `_may_send` begins it again at the
            # job's first write. Begun any earlier, it would either block all other writers, or read a snapshot that is
            # too old to write from.
            conn.raw.rollback()
        self._exits.enter_context(foreign.around_statements(self._guard))

    @contextlib.contextmanager
    def _guard(self, statement: str) -> Iterator[None]:
        is_suspect = self._early_commits.screen(statement)
        with self._gate:
            self._raise_if_committed_early()
            while not self._may_send(statement):
                self._gate.refuse_if_aborted()
                self._raise_if_cancelled()
                time.sleep(_BETWEEN_TRIES)
            if is_suspect:
                self._early_commits.watch(statement)
            yield

    def _raise_if_committed_early(self) -> None:
        self._early_commits.ask()
        self._early_commits.raise_if_seen()

    def _may_send(self, statement: str) -> bool:
        """Takes SQLite's write lock if the statement needs it. Returns False while another holds it."""
        sql = self._database.sql
        try:
            sql.begin_if_write(self._raw, statement, lambda: None)
        except self._database.errors as error:
            if not sql.is_contention(error) or sql.has_stale_snapshot(error):
                raise
            return False
        return True

    def commit_with_success(self, claim: Claim, result: str | None = None) -> None:
        with self._foreign.borrow() as conn, self._gate:
            self._raise_if_committed_early()
            if commit := write_success(conn, claim, result, may_commit=not self._is_nested):
                commit()
        self._exits.close()
        self._has_committed = True
        self._database.sql.after_write()

    def close(self) -> None:
        self._is_closed = True
        self._exits.__exit__(Exception, Exception(), None)  # An error is what makes `atomic()` roll back.

    def _note_commit(self) -> None:
        self._has_committed = True

    def _let_go(self) -> None:
        """From here on no abort touches the connection, which may soon serve another job."""
        with self._changing:
            raw, self._raw = self._raw, None
        if self._abort:
            self._abort.wait()
        if raw is not None:
            self._database.sql.transaction_is_over(raw)
