"""The transaction of an `atomic` job: a foreign one, which commits with the job's success or not at all."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from workhorse.db import forks
from workhorse.db.database import Database
from workhorse.model.attempts import Claim
from workhorse.transactions.early_commits import EarlyCommits
from workhorse.transactions.foreign import ForeignTransactions
from workhorse.transactions.job_abort import Abort
from workhorse.transactions.job_gate import Gate
from workhorse.transactions.job_transaction import write_success

_BETWEEN_TRIES = 0.002  # Seconds


class ForeignJobTransaction:
    def __init__(self, database: Database, raise_if_cancelled: Callable[[], None], *, label: str) -> None:
        self._database, self._raise_if_cancelled, self._label = database, raise_if_cancelled, label
        self._foreign: ForeignTransactions = database.foreign
        self._exits = contextlib.ExitStack()
        self._gate = Gate(lambda: None)
        self._changing = threading.Lock()
        self._raw: Any = None  # It is set while the transaction is open.
        self._mark: str | None = None
        self._abort: Abort | None = None
        self._is_nested = False  # It is a savepoint in a test's transaction.
        self.has_committed = False

    def run(self, work: Callable[[], str | None], claim: Claim) -> None:
        """Calls `work`, which returns the job's result, and commits what it wrote together with the success."""
        try:
            self._foreign.call(self._begin)
            self._foreign.call(partial(self._commit, claim, work()))
        except BaseException as error:
            self._foreign.call(partial(self._exits.__exit__, type(error), error, error.__traceback__))
            raise

    def holds_write_lock(self) -> bool:
        return self._database.sql.holds_write_lock(self._raw)

    def abort(self) -> None:
        """Rolls back and frees the locks, whatever the job is doing. Any thread may call this."""
        with self._changing:
            self._gate.is_aborted = True
            if self._raw is not None and self._abort is None:
                self._abort = Abort(self._database, self._raw, self._gate, (), self._mark)

    def _begin(self) -> None:
        foreign, sql, self._is_nested = self._foreign, self._database.sql, self._foreign.is_open
        self._exits.enter_context(foreign.atomic())
        self._exits.callback(self._let_go)
        foreign.after_commit(self._note_commit)  # It comes before the job's own calls, which may raise.
        with foreign.borrow(writes=False) as conn, self._changing:
            self._gate.refuse_if_aborted()
            self._raw, self._mark = conn.raw, sql.mark_session(conn.sqlalchemy.connection, self._label)
        self._early_commits = EarlyCommits(sql, conn.raw, way_out="atomic=False")
        forks.keep_from_children(sql.socket_of(conn.raw))
        if sql.single_writer and not self._is_nested:
            # It begins at its first write. Before that it would block all writers, or read a snapshot that goes stale.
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

    def _commit(self, claim: Claim, result: str | None) -> None:
        with self._foreign.borrow() as conn, self._gate:
            self._raise_if_committed_early()
            if commit := write_success(conn, claim, result, may_commit=not self._is_nested):
                commit()
        self._exits.close()
        self.has_committed = True
        self._database.sql.after_write()

    def _note_commit(self) -> None:
        self.has_committed = True

    def _let_go(self) -> None:
        """From here on no abort touches the connection, which may soon serve another job."""
        with self._changing:
            raw, self._raw = self._raw, None
        if self._abort:
            self._abort.wait()
        if raw is not None:
            self._database.sql.transaction_is_over(raw)
