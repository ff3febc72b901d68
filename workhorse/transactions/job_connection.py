"""A job's connection: a stand-in for the driver's, on which a commit only marks a point to roll back to.

So no `commit()` in a job, at any level, can end its transaction early.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol, Self, TypeVar, cast

from sqlalchemy import Connection

from workhorse.db.database import Contention, Database
from workhorse.db.dialects.user_transactions import plain_label
from workhorse.host import private_names
from workhorse.model.errors import InvalidInput
from workhorse.transactions.acquire import acquire
from workhorse.transactions.early_commits import EarlyCommits, starts_with
from workhorse.transactions.job_abort import Abort, Gate, interrupt

T = TypeVar("T")

_SAVEPOINT = "workhorse_commit"


class Waiting(Protocol):
    """What a connection needs of its job: a way to wait that suits a thread or a coroutine, and when to give up."""

    def blocking(self, call: Callable[[], T], abort: Callable[[], None] | None = None) -> T: ...

    def refuse_if_left_behind(self) -> None: ...

    def raise_if_cancelled(self) -> None: ...


class Observer(Protocol):
    """Hears what the job does with its transaction. `JobEnqueues` is one."""

    def committed(self) -> None: ...

    def rolled_back(self, *, wholly: bool) -> None: ...

    def about_to_write(self) -> None: ...


class JobConnection:
    def __init__(self, database: Database, waiting: Waiting, label: str) -> None:
        self._database, self._label = database, plain_label(label)
        self._engine, self._sql, self._waiting = database.engine, database.sql, waiting
        self._pooled: Any = waiting.blocking(lambda: acquire(database, waiting.raise_if_cancelled))
        self._raw: Any = self._pooled.dbapi_connection
        # Cursors with unread rows, which must be read before the next write; see `_detach_cursors`.
        self._cursors: weakref.WeakSet[JobCursor] = weakref.WeakSet()
        self._early_commits = EarlyCommits(self._sql, self._raw, way_out="transaction=False")
        self.gate = Gate(waiting.refuse_if_left_behind)
        self._mark: str | None = None
        self._abort: Abort | None = None
        self._deciding = threading.Lock()  # An abort must not reach a connection that is back in the pool.
        self._is_closing = False
        self._has_savepoint = self._wants_savepoint = self.has_committed = False
        self._sees_every_statement = True
        self.real_commit: Callable[[], None] | None = None  # If set, it replaces the driver's commit.
        self.observer: Observer | None = None
        self.has_begun = False
        self.is_ending = False  # From now on, commit and rollback are real.
        self.undone_by: Exception | None = None
        self.connection = self.wrapped()
        if not self._sql.single_writer and self._engine.dialect.detect_autocommit_setting(cast(Any, self._raw)):
            self.connection.close()
            raise InvalidInput("the Engine is in AUTOCOMMIT mode: give Workhorse its URL, or use transaction=False")

    def wrapped(self, *, with_hooks: bool = True) -> Connection:
        # It must not reconnect: a connection that replaced a lost one would be outside the transaction.
        stand_in: Any = self
        return _Connection(self._engine, stand_in, _has_events=None if with_hooks else False, _allow_revalidate=False)

    @property
    def can_write_at_once(self) -> bool:
        """This is False while a write would first have to take SQLite's lock, which shuts out all other writers."""
        return not self._sql.single_writer or self._sql.holds_write_lock(self._raw)

    @property
    def is_open(self) -> bool:
        return not self.connection.closed

    def patiently(self, call: Callable[[], T]) -> T:
        """Repeats the call until it gets SQLite's write lock, since contention is not the job's fault."""
        while True:
            try:
                return self._waiting.blocking(call)
            except Exception as error:
                if not isinstance(error, Contention) and not self._sql.is_contention(error):
                    raise
            self._waiting.raise_if_cancelled()
            self.gate.refuse_if_aborted()

    def prepare_for(self, statement: str) -> None:
        """Begins the transaction if this statement needs it, and sets the savepoint that a `commit` asked for."""
        self._look_for_early_commit()
        self._early_commits.raise_if_seen()
        if not self.can_write_at_once:
            self.patiently(lambda: self._sql.begin_if_write(self._raw, statement, self._detach_cursors))
        elif not self.has_begun and not self._sql.single_writer:
            self._mark = self._waiting.blocking(lambda: self._sql.mark_session(self._pooled, self._label), self._cut)
        elif self._sql.streams_one_result:
            self._detach_cursors()
        self.has_begun = self.can_write_at_once
        if self._wants_savepoint:
            if self._has_savepoint and self._sql.nests_savepoints:
                self._command(f"RELEASE SAVEPOINT {_SAVEPOINT}")
            self._wants_savepoint, self._has_savepoint = False, True
            self._command(f"SAVEPOINT {_SAVEPOINT}")
        if self.observer and self.has_begun:
            self.observer.about_to_write()

    def _look_for_early_commit(self) -> None:
        if self._early_commits.suspect is not None:
            if self._sql.streams_one_result:
                self._detach_cursors()
            self._waiting.blocking(self._early_commits.ask, self._cut)

    def _detach_cursors(self) -> None:
        """Reads open results to their end. SQLite cannot write from their old snapshot, and MySQL would drop them."""
        for cursor in list(self._cursors or ()):
            self._waiting.blocking(cursor.detach, self._cut)

    def run(self, cursor: "JobCursor", statement: Any, send: Callable[[Any], T]) -> T | None:
        """Sends one of the job's statements, by calling `send` with its labelled form."""
        sql, text = self._sql, statement.decode(errors="replace") if isinstance(statement, bytes) else str(statement)
        is_suspect = self._early_commits.screen(text)
        if sql.single_writer and starts_with(("BEGIN",)).match(text):
            return None  # The application's begin hook sends this, but we begin at the first write.
        with self.gate:
            self.prepare_for(text)
            if is_suspect:
                self._waiting.blocking(lambda: self._early_commits.watch(text), self._cut)
            try:
                result = self._waiting.blocking(lambda: send(sql.labelled(statement, self._label)), self._cut)
            except Exception as error:
                if self.has_begun and sql.has_rolled_back(self._raw, error):
                    self.undone_by = error  # A job that swallows this must not succeed with half its writes.
                    self._early_commits.suspect = None
                raise
            if (sql.single_writer or (sql.streams_one_result and cursor.is_special)) and cursor.description:
                self._cursors.add(cursor)
            if self.observer and starts_with(("ROLLBACK",)).match(text):
                self.observer.rolled_back(wholly=False)
            if is_suspect and not cursor.description:
                # If the statement has returned rows, the check waits for the next statement. Sending it now would
                # discard a procedure's further results.
                self._look_for_early_commit()
                self._early_commits.raise_if_seen()
        return result

    def allow_unseen_statements(self, sender: str) -> None:
        """Prepares for statements that the job sends straight through the driver, such as COPY.

        A `commit` normally sets its savepoint just before the next statement. We would not see that statement coming
        any more, so from now on it sets the savepoint at once.
        """
        with self.gate:
            self._sees_every_statement = False
            self.prepare_for("SELECT")
            self._waiting.blocking(lambda: self._early_commits.watch(f"a use of the driver's {sender}"), self._cut)

    def take_over(self) -> None:
        """Shuts out the job's tasks and threads once its code has ended, and drops their unread results."""
        self.gate.shut()
        for cursor in list(self._cursors or ()):  # Even an empty WeakSet is slow to walk.
            cursor.close()

    def abort(self) -> None:
        with self._deciding:
            if not (self._abort or self._is_closing or self.has_committed):
                self.gate.is_aborted = True
                self._abort = Abort(self._database, self._raw, self.gate, self._cursors, self._mark)

    def begin_closing(self) -> None:
        """Makes later aborts do nothing. If there has been one, it throws the connection away."""
        with self._deciding:
            self._is_closing = True
        if self._abort:
            self._abort.wait()
        if self._abort and self.is_open:
            self.connection.invalidate()
        elif self.is_open:
            self._sql.unmark_session(self._raw)

    def _cut(self) -> None:
        """Ends a statement after a cancel. A server would run on with it, and keep the job's locks meanwhile."""
        interrupt(self._database, self._raw)
        with self._deciding:
            if self._sql.can_end_sessions and not (self._abort or self._is_closing):
                self._abort = Abort(self._database, self._raw, self.gate, self._cursors, self._mark)

    def ended(self) -> None:
        self.has_begun, self.undone_by, self._early_commits.suspect = False, None, None
        self._sql.transaction_is_over(self._raw)

    def _command(self, sql: str) -> None:
        cursor = self._raw.cursor()
        self._waiting.blocking(lambda: cursor.execute(sql), self._cut)
        cursor.close()

    # --- SQLAlchemy calls these, as it would on the driver's connection.

    def cursor(self, *args: Any, **kwargs: Any) -> "JobCursor":
        return JobCursor(self._raw.cursor(*args, **kwargs), self, is_special=bool(args or kwargs))

    def commit(self) -> None:
        with self.gate:
            if self.is_ending:
                commit, self.real_commit = self.real_commit or self._raw.commit, None
                commit()
                self.has_committed = True
                self.ended()
                return
            self._wants_savepoint = self.can_write_at_once
            if self.observer:
                self.observer.committed()
            if not self._sees_every_statement:
                self.prepare_for("SELECT")

    def rollback(self) -> None:
        with self.gate:
            if not self.is_ending:
                self._look_for_early_commit()
            wholly = (
                self.is_ending or self._early_commits.was_seen or not (self._has_savepoint or self._wants_savepoint)
            )
            if wholly:
                self._waiting.blocking(self._raw.rollback, self._cut)
                self.ended()
            elif not self._wants_savepoint:
                self._command(f"ROLLBACK TO SAVEPOINT {_SAVEPOINT}")
            if self.observer:
                self.observer.rolled_back(wholly=wholly)

    def invalidate(self, error: BaseException | None = None) -> None:
        """Throws the connection away.

        On SQLite it closes the cursors and rolls back first, since a closed connection would keep the write lock for as
        long as one of its cursors lives.
        """
        if self._sql.single_writer:
            for cursor in list(self._cursors):
                cursor.close()
            with contextlib.suppress(*self._database.errors):
                self._raw.rollback()
            self._sql.transaction_is_over(self._raw)
        self._pooled.invalidate(error)

    def close(self) -> None:
        private_names.give_back(self._pooled, is_reset=self.has_committed and not self.has_begun)

    def __getattr__(self, name: str) -> Any:
        if name in ("driver_connection", "execute", "executescript"):
            self.allow_unseen_statements(name)
        return getattr(self._pooled, name)


class _Connection(Connection):
    def execution_options(self, **options: Any) -> Connection:
        # MySQL's drivers commit in order to change the level.
        level, stand_in = options.get("isolation_level"), cast(JobConnection, self.connection)
        if level and (stand_in.has_begun or level.upper() == "AUTOCOMMIT"):
            raise InvalidInput(f"a change to {level} would commit the job's transaction early: use transaction=False")
        return super().execution_options(**options)


_OTHER_SENDERS = ("callfunc", "callproc", "copy", "copy_expert", "copy_from", "executescript", "stream")


class JobCursor:
    """A cursor of a job's connection. It lets the connection see each statement first."""

    _rest: Iterator[Any] | None = None  # Once the result has been read into memory, the rows come from here.

    def __init__(self, cursor: Any, connection: JobConnection, *, is_special: bool) -> None:
        """A cursor `is_special` if it is not of the driver's default kind, which is how a result is streamed."""
        vars(self).update(_cursor=cursor, _connection=connection, is_special=is_special)

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._connection.run(self, statement, lambda labelled: self._cursor.execute(labelled, *args, **kwargs))
        vars(self)["_rest"] = None
        return result

    def executemany(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        # It gets no label: the MySQL drivers join the rows into one INSERT only if it has no comment.
        return self._connection.run(self, statement, lambda _: self._cursor.executemany(statement, *args, **kwargs))

    def detach(self) -> None:
        """Reads the rest of the result into memory, so that another statement can be sent."""
        if self._rest is None:
            vars(self)["_rest"] = iter(self._cursor.fetchall())

    def fetchone(self) -> Any:
        with self._connection.gate:
            return self._cursor.fetchone() if self._rest is None else next(self._rest, None)

    def fetchmany(self, size: int | None = None) -> Any:
        size = self._cursor.arraysize if size is None else size
        with self._connection.gate:
            return self._cursor.fetchmany(size) if self._rest is None else list(islice(self._rest, size))

    def fetchall(self) -> Any:
        with self._connection.gate:
            return self._cursor.fetchall() if self._rest is None else list(self._rest)

    def close(self) -> None:
        vars(self)["_rest"] = iter(())
        with contextlib.suppress(Exception):  # On a broken connection, the next statement will say so.
            self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        if name in _OTHER_SENDERS:
            self._connection.allow_unseen_statements(name)
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
