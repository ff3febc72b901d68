"""Where an enqueue goes: into a commit of its own, or into a transaction that somebody has open.

`Link.destination` chooses one for each enqueue and each batch.

    OwnCommit            the default: the jobs commit at once
    InSession            the caller's `session=`
    InJob                the transaction of the running job
    ForeignTransactions  that of another ORM, as under Django
    OwnTransaction       one that a batch's block has opened, for want of any of the three above
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from threading import Lock
from typing import Any, Protocol, TypeVar

import sqlalchemy
from sqlalchemy import exc
from sqlalchemy.util.concurrency import in_greenlet

from workhorse.core import enqueue
from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.records import Enqueued
from workhorse.tables.store import Store
from workhorse.transactions import callers, threads
from workhorse.transactions.after_commit import after_commit
from workhorse.transactions.transaction import Transaction

T = TypeVar("T")


class Destination(ABC):
    session: Any = None  # The synchronous Session or Connection that it writes in, if there is one.

    def __init__(self, store: Store, announce: Callable[[], None]) -> None:
        self.store, self.announce = store, announce

    @abstractmethod
    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]: ...

    def change(self, work: Callable[[Connection], T]) -> T:
        """Writes something other than jobs. `work` must do no harm when it is repeated."""
        return self.as_transaction().write(work)

    @abstractmethod
    async def call_async(self, function: Callable[[], T]) -> T:
        """Calls a function that uses this destination, without blocking the event loop."""

    def refuse_if_async(self) -> None:  # noqa: B027
        """Raises if it can be used only through `call_async`."""

    def gives_way_to(self, jobs_own: Transaction | None) -> bool:
        """Whether a running job's transaction takes its place. That is None while the job has not begun one."""
        return False

    @abstractmethod
    def as_transaction(self) -> "SharedTransaction":
        """Returns the destination of a batch's block, whose writes must commit together."""


class SharedTransaction(Destination):
    """A transaction that takes several enqueues, and the rows of their batch."""

    commits_with_block = False  # Otherwise its owner commits it, some time later.

    def as_transaction(self) -> "SharedTransaction":
        return self

    @abstractmethod
    def write(self, work: Callable[[Connection], T]) -> T:
        """Calls `work` in this transaction. It must be safe to repeat, as a job's rollback has it called again."""

    def change(self, work: Callable[[Connection], T]) -> T:
        return self.write(work)

    def read(self, work: Callable[[Connection], T]) -> T:
        return self.write(work)

    def insert_batch(self, insert: Callable[[Connection, int | None], int]) -> None:
        """Inserts a batch's row by calling `insert`, which returns the row's id.

        After a rollback it may be called again. It is then given the earlier id to reuse, or None if the database may
        have given that to another row.
        """
        self.write(lambda conn: insert(conn, None))

    def is_same_as(self, other: "SharedTransaction") -> bool:
        return self.session is other.session

    def holding(self, lock: Lock) -> AbstractContextManager[object]:
        return lock

    def begin_block(self) -> None:
        """Called as a batch's `with` block begins. Unless it raises, `keep_block` or `undo_block` follows."""

    def keep_block(self) -> None:
        """Called when the block ends without an error. If this raises, `undo_block` follows."""

    def undo_block(self, take_back: Callable[[Connection], None]) -> None:
        """Called when the block fails.

        The transaction's owner may catch the error and commit anyway, so `take_back` deletes what the block has
        written.
        """
        with contextlib.suppress(exc.SQLAlchemyError, WorkhorseError):  # A broken transaction commits nothing anyway.
            self.write(take_back)


class BorrowedTransaction(SharedTransaction):
    """One on a connection of the application's, which lends it for our statements."""

    @abstractmethod
    def borrowed(self) -> AbstractContextManager[tuple[Connection, Store | None]]:
        """Lends the connection, and the store if the latest commits can be read beside it."""

    @abstractmethod
    def after_commit(self, call: Callable[[], None]) -> None:
        """Makes the call once the transaction has committed."""

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        with self.borrowed() as (conn, outside):
            receipts = new.insert(conn, argument_list, outside=outside)
        self.wake_at_commit(is_due=new.seems_due() and receipts[0].created)
        return receipts

    def write(self, work: Callable[[Connection], T]) -> T:
        with self.borrowed() as (conn, _):
            result = work(conn)
        self.wake_at_commit(is_due=True)
        return result

    def wake_at_commit(self, *, is_due: bool) -> None:
        if is_due:
            self.after_commit(self.announce)
        if self.store.sql.single_writer:  # Without its checkpoints, SQLite's log would grow and each commit be slower.
            self.after_commit(self.store.sql.after_write)


class JobAround(Protocol):
    """What an enqueue that commits by itself needs of the job in which it is made."""

    def check_separate_enqueue(self, store: Store) -> None: ...

    def blocking(self, call: Callable[[], T]) -> T: ...


class OwnCommit(Destination):
    def __init__(self, store: Store, announce: Callable[[], None], job: JobAround | None) -> None:
        self.store, self.announce, self._job = store, announce, job

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        store, job = self.store, self._job
        if job:
            job.check_separate_enqueue(store)
        store.check(create=True)
        commit = partial(enqueue.commit, store, new, argument_list)
        # The insert may wait for a lock that another async job holds. `blocking` keeps the loop running meanwhile, so
        # that the other job can finish.
        receipts = job.blocking(commit) if job else commit()
        if new.seems_due() and receipts[0].created:
            self.announce()
        return receipts

    def change(self, work: Callable[[Connection], T]) -> T:
        store, job = self.store, self._job
        if job:
            job.check_separate_enqueue(store)
        store.check(create=True)
        return job.blocking(partial(store.write, work)) if job else store.write(work)

    async def call_async(self, function: Callable[[], T]) -> T:
        # In a job, `to_thread` uses the job's own threads.
        return await (asyncio.to_thread(function) if self._job else threads.shared.call(function))

    def gives_way_to(self, jobs_own: Transaction | None) -> bool:
        return True

    def as_transaction(self) -> SharedTransaction:
        if self._job:
            self._job.check_separate_enqueue(self.store)
        return OwnTransaction(self.store, self.announce)


class InSession(BorrowedTransaction):
    _async_session: Any = None

    def __init__(self, store: Store, announce: Callable[[], None], session: Any) -> None:
        super().__init__(store, announce)
        if hasattr(session, "session_factory"):  # It is scoped, so the calling thread or task has one of its own.
            session = session()
        self.session = session
        if hasattr(session, "run_sync"):
            self._async_session = session
            self.session = getattr(session, "sync_session", None) or session.sync_connection
        if not isinstance(self.session, sqlalchemy.Connection) and not hasattr(self.session, "get_bind"):
            raise InvalidInput(f"session= takes a Session, scoped_session or Connection, not {type(session).__name__}")

    def borrowed(self) -> AbstractContextManager[tuple[Connection, Store | None]]:
        return contextlib.nullcontext(callers.borrow(self.store, self.session))

    def after_commit(self, call: Callable[[], None]) -> None:
        after_commit(self.session, call)

    @cached_property
    def _thread(self) -> threads.OwnThread:
        return threads.OwnThread()

    @cached_property
    def _turn(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def call_async(self, function: Callable[[], T]) -> T:
        if self._async_session is None:
            return await self._thread.call(function)
        async with self._turn:
            # Several tasks in a batch's block may enqueue at once, but an async session allows only one call at a time.
            return await self._async_session.run_sync(lambda _: function())  # type: ignore[no-any-return]

    def refuse_if_async(self) -> None:
        if self._async_session is not None and not in_greenlet():
            # In SQLAlchemy's greenlet, as within `run_sync` or an event's hook, synchronous calls do work.
            raise InvalidInput(
                "an async session needs `await job.options(session=...).enqueue_async(...)`"
                " and `async with app.batch(session=...)`, on its own event loop"
            )

    def gives_way_to(self, jobs_own: Transaction | None) -> bool:
        return jobs_own is not None and self.session is jobs_own.session


class OwnTransaction(InSession):
    """The transaction that a batch's block opens when it is in no other.

    It stays open while the application's code runs. So it uses the application's pool, since the engine's own
    connections must not sit idle in a transaction.
    """

    commits_with_block = True

    def __init__(self, store: Store, announce: Callable[[], None]) -> None:
        self.store, self.announce = store, announce

    def begin_block(self) -> None:
        self.store.check(create=True)
        with self._with_our_errors():
            self.session = self.store.engine.connect()
            self.session.begin()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[tuple[Connection, Store | None]]:
        with self._with_our_errors():
            yield callers.borrow(self.store, self.session)

    def keep_block(self) -> None:
        with self._with_our_errors():
            self.session.commit()
            self.session.close()

    def undo_block(self, take_back: Callable[[Connection], None]) -> None:
        with contextlib.suppress(exc.SQLAlchemyError):  # It must not hide the error that ended the block.
            self.session.close()

    @contextlib.contextmanager
    def _with_our_errors(self) -> Iterator[None]:
        errors: tuple[type[Exception], ...] = (exc.SQLAlchemyError, *self.store.errors)
        try:
            yield
        except errors as error:
            raise self.store.translated(error) from None
