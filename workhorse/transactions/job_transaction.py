"""The transaction behind `current_job().session`: it commits with the job's success, or not at all.

`InJob` makes it the destination of what the job enqueues.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from threading import Lock
from typing import TYPE_CHECKING, Any, Protocol, cast

from sqlalchemy import Engine
from sqlalchemy.exc import InvalidRequestError

from workhorse.core import finish
from workhorse.core.enqueue import NewJob
from workhorse.core.queues import nudges
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.model.attempts import Claim
from workhorse.model.errors import ClaimLost
from workhorse.model.records import Enqueued
from workhorse.results import result_rows
from workhorse.transactions.destinations import Destination, SharedTransaction
from workhorse.transactions.job_connection import JobConnection, Waiting
from workhorse.transactions.job_enqueues import JobEnqueues
from workhorse.transactions.session_factories import new_session
from workhorse.transactions.transaction import T, Transaction

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def _insist(is_owner: bool) -> None:
    if not is_owner:
        raise ClaimLost("the job was reset or recovered while it ran; its transaction was rolled back")


def write_success(conn: Connection, claim: Claim, result: str | None, *, may_commit: bool) -> Callable[[], None] | None:
    """Writes the job's end in its own transaction. If the last write can carry the commit, it returns that call."""
    if result is not None:
        result_rows.write(conn, [(claim, result)])
    if claim.queue is not None:
        # The job's queue now has a free slot. This transaction's snapshot may be too old to settle it correctly, so a
        # nudge leaves that to a worker's next poll.
        nudges.add(conn, [claim.queue], claim.priority)
    if may_commit and conn.direct and conn.sql.commits_with_update:
        return lambda: _insist(finish.succeed_and_commit(conn, claim))
    _insist(finish.succeed_alone(conn, claim))
    return None


class JobTransaction(Transaction):
    def __init__(
        self, database: Database, session_factory: Callable[..., "Session"] | None, waiting: Waiting, *, label: str = ""
    ) -> None:
        """`label` names the job's connection, where the server can show a name."""
        self._database = database
        self._session_factory = session_factory
        self._stand_in = JobConnection(database, waiting, label)
        self._enqueues: JobEnqueues | None = None
        self._uses_other_database = False
        self._waiting = waiting

    @property
    def has_due_jobs(self) -> bool:
        return self._enqueues is not None and self._enqueues.any_due

    @property
    def has_committed(self) -> bool:
        return self._stand_in.has_committed

    @property
    def takes_enqueues(self) -> bool:
        return not self.has_committed

    def holds_write_lock(self) -> bool:
        return self._database.sql.single_writer and not self.has_committed and self._stand_in.can_write_at_once

    def open_session(self) -> "Session":
        if self.session is None:
            from sqlalchemy.orm import Session

            factory = self._session_factory
            self.session = self._from_factory(factory) if factory else Session(self._stand_in.connection)
        return self.session

    def _from_factory(self, factory: Callable[..., "Session"]) -> "Session":
        database, connection = self._database, self._stand_in.connection
        session: Any = new_session(factory, database, bind=connection)
        chosen_bind = session.get_bind

        def get_bind(*args: Any, **kwargs: Any) -> Any:
            """Returns our connection where `binds=` or Flask-SQLAlchemy would choose another to the same database."""
            bind = chosen_bind(*args, **kwargs)
            is_ours = bind is database.engine or (isinstance(bind, Engine) and database.is_at(bind.url))
            self._uses_other_database |= not is_ours and bind is not connection
            return connection if is_ours else bind

        session.get_bind = get_bind
        return session  # type: ignore[no-any-return]

    def enqueues(self, in_session: bool) -> JobEnqueues:
        self._stand_in.gate.refuse_if_aborted()
        if in_session:
            # This makes the session begin. Until it has, its `rollback` would not reach our connection, and so would
            # not undo the enqueue.
            self.open_session().connection(bind_arguments={"bind": self._stand_in.connection})
        self._enqueues = self._enqueues or JobEnqueues(self._database, self._stand_in)
        return self._enqueues

    def enqueue(self, new: NewJob, argument_list: Sequence[str], *, in_session: bool) -> list[Enqueued]:
        receipts = self.enqueues(in_session).add(new, argument_list, goes_with_rollback=in_session)
        self.enqueued += sum(receipt.created for receipt in receipts)
        return receipts

    def call(self, function: Callable[[], T]) -> T:
        return self._waiting.blocking(function)

    def take_over(self) -> None:
        self._stand_in.take_over()

    def abort(self) -> None:
        self._stand_in.abort()

    def commit_with_success(self, claim: Claim, result: str | None = None) -> None:
        stand_in, session = self._stand_in, self.session
        if session:
            session.flush()
        if stand_in.undone_by:
            raise stand_in.undone_by
        with stand_in.gate:
            self._write_success(claim, result)
        stand_in.is_ending = True
        try:
            if session:  # The commit goes through the session, so that its after_commit hooks run.
                session.commit()
        except InvalidRequestError as error:
            if "transaction is inactive" not in str(error):
                raise
        if stand_in.has_begun:
            stand_in.commit()
        self._database.sql.after_write()

    def _write_success(self, claim: Claim, result: str | None) -> None:
        stand_in = self._stand_in
        stand_in.prepare_for("UPDATE")
        conn = self._database.borrow(stand_in.connection, past_its_hooks=True)
        # If the session also writes to another database, that may commit before ours. So the success is written now and
        # not with the commit, and a lost claim is found before either commits.
        stand_in.real_commit = write_success(conn, claim, result, may_commit=not self._uses_other_database)

    def close(self) -> None:
        stand_in = self._stand_in
        stand_in.is_ending, stand_in.observer, stand_in.real_commit = True, None, None
        try:
            stand_in.begin_closing()
            if self.session:
                self.session.close()
            if stand_in.has_begun and stand_in.is_open:
                stand_in.rollback()
        finally:
            stand_in.connection.close()
            stand_in.ended()
            del stand_in.connection  # They refer to each other, which would leave them to the cycle collector.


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
