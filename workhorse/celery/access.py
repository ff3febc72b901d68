"""How Celery's calls reach the database. They come from the application's code, which may be in a transaction."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from workhorse.app import Workhorse
from workhorse.core import job_queries
from workhorse.db.connection import Connection
from workhorse.ops.link import Link
from workhorse.transactions.foreign import ForeignTransactions

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Access:
    def __init__(self, app: Workhorse) -> None:
        self._app = app

    @property
    def link(self) -> Link:
        return self._app._connect()

    @property
    def is_sandbox(self) -> bool:
        return self._app._sandbox is not None

    @property
    def is_in_transaction(self) -> bool:
        return self._open_transaction is not None

    @property
    def _open_transaction(self) -> ForeignTransactions | None:
        foreign = self.link.foreign
        return foreign if foreign and foreign.is_open else None

    def read(self, work: Callable[[Connection, *Ts], T], *args: *Ts) -> T:
        """Reads the latest commits, whatever the caller's snapshot is."""
        store = self.link.store
        store.check(create=True)
        return store.read(lambda conn: work(conn, *args))

    def write(self, work: Callable[[Connection, *Ts], T], *args: *Ts, in_transaction: bool = False) -> T:
        """Commits at once, so that others see a task's progress.

        But it joins the caller's transaction with `in_transaction`, and on SQLite, where that holds the only lock.
        """
        store, foreign = self.link.store, self._open_transaction
        if foreign and (in_transaction or store.sql.single_writer):
            return foreign.write(lambda conn: work(conn, *args))
        store.check(create=True)
        return store.write(work, *args)

    def is_uncommitted(self, task_id: str) -> bool:
        """Whether the task's job exists only in the caller's transaction."""
        if (foreign := self._open_transaction) is None:
            return False
        with foreign.borrow(writes=False) as conn:
            id = job_queries.id_of(conn, task_id)
        return id is not None and id > (self.read(job_queries.id_of, task_id) or 0)
