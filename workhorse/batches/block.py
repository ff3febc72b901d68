"""The block in which the jobs of a batch are enqueued."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, Self, TypeVar

from workhorse.batches import batch_rows
from workhorse.batches.records import Call
from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.options import JobOptions
from workhorse.model.records import Enqueued
from workhorse.tables.schema import MEMBER_OPEN
from workhorse.tables.store import Store
from workhorse.transactions.destinations import Destination, SharedTransaction

T = TypeVar("T")

filling: ContextVar["BatchBlock | None"] = ContextVar("workhorse_batch", default=None)


class NewBatch(NamedTuple):
    then: Call | None
    description: str | None
    goes_on: bool  # A failed member does not hold it.

    @classmethod
    def of(cls, then: Call | None, description: str | None, on_failure: str) -> "NewBatch":
        """Checks what `app.batch()` was given."""
        if not isinstance(then, Call | None):
            raise InvalidInput(f"then takes a call, as in then=summarise.call(7), not {then!r:.60}")
        if then and (then.options.unique_key is not None or then.options.debounce_key is not None):
            raise InvalidInput("then runs exactly once, so it takes no unique_key or debounce_key")
        if on_failure not in ("hold", "continue"):
            raise InvalidInput(f'on_failure must be "hold" or "continue", not {on_failure!r:.60}')
        description = JobOptions().updated({"description": description}).description
        return cls(then, description, on_failure == "continue")


class BatchBlock:
    """What `app.batch()` and `current_job().batch` return. Use it with `with` or `async with`.

    All that is enqueued inside joins the batch, in one transaction.
    """

    def __init__(self, batch: NewBatch | int, find_destination: Callable[[], Destination]) -> None:
        # `batch` is a new one, or the id of one that gets more members. The block's transaction is in the destination
        # that `find_destination` returns when the block begins.
        self._batch, self._find_destination = batch, find_destination
        self._id = batch if isinstance(batch, int) else None
        self._members: list[list[int]] = []  # The ids of each enqueue.
        self._one_at_a_time = threading.Lock()
        self._transaction: SharedTransaction | None = None  # It is set while the block is open.
        self._is_used = self._has_members = self._is_abandoned = False

    @property
    def id(self) -> int:
        """The batch's number. A new batch has one from the start of its block."""
        if self._id is None:
            raise Refused("a batch gets its id when its `with` block begins")
        return self._id

    def __repr__(self) -> str:
        return f"<batch {self._id}>"

    def __enter__(self) -> Self:
        transaction = self._prepare()
        transaction.refuse_if_async()
        self._begin(transaction)
        self._token = filling.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        filling.reset(self._token)
        self._end(keeps=error is None)

    async def __aenter__(self) -> Self:
        transaction = self._prepare()
        try:
            await transaction.call_async(partial(self._begin, transaction))
        except BaseException:
            # After a cancel the thread goes on, and may yet get its locks. It then sees this, and ends the block.
            self._is_abandoned = True
            if self._transaction:
                await transaction.call_async(partial(self._end, keeps=False))
            raise
        self._token = filling.set(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        filling.reset(self._token)
        await self._open_transaction().call_async(partial(self._end, keeps=error is None))

    def is_open_in(self, store: Store) -> bool:
        transaction = self._transaction
        return transaction is not None and transaction.store is store

    def destination(self, given: Destination, *, as_member: bool) -> Destination:
        """Returns where an enqueue goes that would have gone to `given`, had it been made outside the block."""
        transaction = into = self._open_transaction()
        if given.store is not transaction.store:
            raise InvalidInput("the job belongs to another application than its batch: keep it out with batch=None")
        if given.session is not None and given.session is not transaction.session:
            into = given.as_transaction()
            if not into.is_same_as(transaction):
                raise InvalidInput("a batch is one transaction: give session= to app.batch(), and no other to its jobs")
        return _InBlock(into, partial(self._insert, into, as_member))

    def _insert(
        self, into: SharedTransaction, as_member: bool, new: NewJob, argument_list: Sequence[str]
    ) -> list[Enqueued]:
        if as_member and new.options.debounce_key is not None:
            why = "it could merge into a job outside the batch"
            raise InvalidInput(f"a member takes no debounce_key, since {why}: keep it out with batch=None")
        with into.holding(self._one_at_a_time):
            self._open_transaction()
            if as_member:
                new = _Members(new, self)
                self._members.append(new.ids)
            receipts = into.insert(new, argument_list)
            self._has_members |= as_member and receipts[0].created
            return receipts

    def _open_transaction(self) -> SharedTransaction:
        if transaction := self._transaction:
            return transaction
        if self._is_used:
            raise Refused(f"the block of batch {self._id} has ended: let it wait for the task or thread that enqueues")
        raise Refused("batch= takes a block that is open, as in `with app.batch() as batch:`")

    def _prepare(self) -> SharedTransaction:
        if self._is_used:
            raise Refused(f"the block of batch {self._id} has ended. A member adds more in `with current_job().batch:`")
        if (outer := filling.get()) and outer._transaction:
            raise Refused("batches cannot be nested: a job belongs to one. A member may make a batch of its own")
        self._is_used = True
        return self._find_destination().as_transaction()

    def _begin(self, transaction: SharedTransaction) -> None:
        transaction.begin_block()
        try:
            if isinstance(self._batch, NewBatch):
                transaction.insert_batch(partial(self._insert_row, self._batch))
            else:
                transaction.read(partial(batch_rows.refuse_if_over, id=self.id))
        except BaseException:
            transaction.undo_block(self._take_back)
            raise
        self._transaction = transaction
        if self._is_abandoned:
            self._end(keeps=False)

    def _insert_row(self, new: NewBatch, conn: Connection, id: int | None) -> int:
        self._id = batch_rows.begin(conn, new.then, new.description, goes_on=new.goes_on, id=id)
        return self._id

    def _end(self, *, keeps: bool) -> None:
        if (transaction := self._transaction) is None:
            return
        with transaction.holding(self._one_at_a_time):
            self._transaction, is_kept = None, False
            try:
                if keeps:
                    self._keep(transaction)
                    is_kept = True
            finally:
                if not is_kept:
                    transaction.undo_block(self._take_back)

    def _keep(self, transaction: SharedTransaction) -> None:
        if isinstance(self._batch, NewBatch):
            if not transaction.write(lambda conn: batch_rows.close(conn, self.id, is_empty=not self._has_members)):
                raise Refused("the batch's transaction was rolled back inside its block")
        elif transaction.commits_with_block:
            # This commit does not check the running member's claim, and an operator may have ended that member.
            transaction.read(partial(batch_rows.refuse_if_over, id=self.id, locks=True))
        transaction.keep_block()

    def _take_back(self, conn: Connection) -> None:
        if self._id is not None:
            members = [id for ids in self._members for id in ids]
            batch_rows.take_back(conn, self._id, members, is_new=isinstance(self._batch, NewBatch))


class _InBlock(Destination):
    def __init__(self, into: SharedTransaction, insert: Callable[[NewJob, Sequence[str]], list[Enqueued]]) -> None:
        super().__init__(into.store, into.announce)
        self._into, self._insert = into, insert

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        return self._insert(new, argument_list)

    async def call_async(self, function: Callable[[], T]) -> T:
        return await self._into.call_async(function)

    def refuse_if_async(self) -> None:
        self._into.refuse_if_async()

    def as_transaction(self) -> SharedTransaction:
        return self._into


class _Members(NewJob):
    """The jobs of one enqueue in a block.

    A job's transaction writes them again after a rollback, and on SQLite they and their batch may then get other ids.
    So they ask for the batch's id each time that they are written, and note their own.
    """

    def __init__(self, new: NewJob, block: BatchBlock) -> None:
        self._new, self._block = new.changed(batch_id=block.id, member_status=MEMBER_OPEN), block
        super().__init__(new.name, self._new.options, new.public_ids)
        self.ids: list[int] = []

    def insert(
        self,
        conn: Connection,
        argument_list: Sequence[str],
        *,
        outside: Database | None = None,
        ids: Sequence[int] | None = None,
    ) -> list[Enqueued]:
        if self._new.options.batch_id != self._block.id:
            self._new = self._new.changed(batch_id=self._block.id)
        receipts = self._new.insert(conn, argument_list, outside=outside, ids=ids)
        self.ids[:] = [one.id for one in receipts if one.created]
        return receipts
