"""The running job's own transaction, as the destination of what the job enqueues."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from threading import Lock
from typing import Protocol, TypeVar, cast

from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.model.records import Enqueued
from workhorse.transactions.destinations import Destination, SharedTransaction
from workhorse.transactions.job_transaction import JobTransaction
from workhorse.transactions.transaction import Transaction

T = TypeVar("T")


class RunningJob(Protocol):
    def own_transaction(self) -> AbstractContextManager[Transaction]: ...

    def holding(self, lock: Lock) -> AbstractContextManager[object]: ...


class InJob(SharedTransaction):
    """What is written here outlives a rollback of the job's session, unless that was given as `session=`."""

    def __init__(self, job: RunningJob, instead_of: Destination) -> None:
        super().__init__(instead_of.store, instead_of.announce)
        self._job, self.session = job, instead_of.session
        self._in_session = self.session is not None

    def _transaction(self) -> AbstractContextManager[JobTransaction]:
        return cast(AbstractContextManager[JobTransaction], self._job.own_transaction())

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        with self._transaction() as transaction:
            return transaction.enqueue(new, argument_list, in_session=self._in_session)

    def insert_batch(self, insert: Callable[[Connection, int | None], int]) -> None:
        with self._transaction() as transaction:
            transaction.enqueues(self._in_session).add_batch(insert, goes_with_rollback=self._in_session)

    def write(self, work: Callable[[Connection], T]) -> T:
        with self._transaction() as transaction:
            return transaction.enqueues(self._in_session).add_change(work, goes_with_rollback=self._in_session)

    def read(self, work: Callable[[Connection], T]) -> T:
        with self._transaction() as transaction:
            return work(transaction.enqueues(self._in_session).conn)

    def is_same_as(self, other: SharedTransaction) -> bool:
        return isinstance(other, InJob) and other._job is self._job

    def holding(self, lock: Lock) -> AbstractContextManager[object]:
        return self._job.holding(lock)

    async def call_async(self, function: Callable[[], T]) -> T:
        return function()  # A job's own connection lets the loop go on while it waits.
