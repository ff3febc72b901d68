"""Enqueues whose `session=` leads to the application's own database, and not to the sandbox's.

Nothing is written in that session. The jobs enter the sandbox when it commits, and never if it rolls back.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from sqlalchemy import Connection, event

from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection as OurConnection
from workhorse.model.records import Enqueued
from workhorse.tables.schema import jobs
from workhorse.tables.store import Store
from workhorse.transactions.destinations import InSession

T = TypeVar("T")


class _Entry(NamedTuple):
    new: NewJob
    argument_list: Sequence[str]
    receipts: list[Enqueued]


class _Trial(Exception):
    """Raised to roll back an insert that was made only to learn what the enqueue would return."""


class Follower:
    """Follows the transactions of one Session or Connection."""

    def __init__(self, store: Store, session: Any, announce: Callable[[], None]) -> None:
        self._store, self._session, self._announce = store, session, announce
        self._entries: list[_Entry | Callable[[OurConnection], object]] = []
        self._savepoints: list[int] = []  # How many entries there were at each.
        self._is_released = False
        self._listeners: dict[str, Callable[..., None]] = (
            {
                "savepoint": self._begin_nested,
                "release_savepoint": lambda *_: self._end_nested(keep=True),
                "rollback_savepoint": lambda *_: self._end_nested(keep=False),
                "commit": self._commit,
                "rollback": self._forget,
            }
            if isinstance(session, Connection)
            else {
                "after_transaction_create": self._session_began,
                "after_commit": self._session_committed,
                "after_transaction_end": self._session_ended,
            }
        )
        for name, listener in self._listeners.items():
            event.listen(session, name, listener)

    def close(self) -> None:
        for name, listener in self._listeners.items():
            event.remove(self._session, name, listener)

    def enqueue(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        if not self._session.in_transaction():
            self._session.begin()
        for entry in self._entries if new.options.unique_key is not None else ():
            if isinstance(entry, _Entry) and (entry.new.name, entry.new.options.unique_key) == (
                new.name,
                new.options.unique_key,
            ):
                return [msgspec.structs.replace(entry.receipts[0], created=False)]
        receipts = self._receipts(new, argument_list)
        if receipts[0].created:
            self._entries.append(_Entry(new, argument_list, receipts))
        return receipts

    def change(self, work: Callable[[OurConnection], T]) -> T:
        if not self._session.in_transaction():
            self._session.begin()
        result = self._try_out(work)
        self._entries.append(work)
        return result

    def _receipts(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        """Returns the twin, or receipts with ids that no other job gets."""
        store, receipts = self._store, self._try_out(lambda conn: new.insert(conn, argument_list))
        if store.sql.single_writer and receipts[0].created:  # Only SQLite takes the ids back with the rollback.
            return [new.receipt(id) for id in store.write(reserve_ids, len(argument_list))]
        return receipts

    def _try_out(self, work: Callable[[OurConnection], T]) -> T:
        results = []

        def try_out(conn: OurConnection) -> None:
            results.append(work(conn))
            raise _Trial

        with contextlib.suppress(_Trial):
            self._store.write(try_out)
        return results[-1]

    def _commit(self, *_: object) -> None:
        def insert(conn: OurConnection) -> None:
            for entry in self._entries:
                if isinstance(entry, _Entry):
                    entry.new.insert(conn, entry.argument_list, ids=[receipt.id for receipt in entry.receipts])
                else:
                    entry(conn)

        if self._entries:
            self._store.write(insert)
            self._announce()
        self._forget()

    def _forget(self, *_: object) -> None:
        self._entries, self._savepoints = [], []

    def _begin_nested(self, *_: object) -> None:
        self._savepoints.append(len(self._entries))

    def _end_nested(self, *, keep: bool) -> None:
        count = self._savepoints.pop() if self._savepoints else 0  # It may be older than the first enqueue.
        if not keep:
            del self._entries[count:]

    def _session_began(self, _session: object, transaction: Any) -> None:
        if transaction.nested:
            self._begin_nested()

    def _session_committed(self, session: Any) -> None:
        self._is_released = session.in_nested_transaction()
        if not self._is_released:
            self._commit()

    def _session_ended(self, _session: object, transaction: Any) -> None:
        if transaction.nested:
            self._end_nested(keep=self._is_released)
        elif transaction.parent is None:
            self._forget()
        self._is_released = False


class InOtherSession(InSession):
    def __init__(
        self, store: Store, announce: Callable[[], None], session: Any, followers: dict[object, Follower]
    ) -> None:
        super().__init__(store, announce, session)
        self._followers = followers

    def insert(self, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
        return self._follower().enqueue(new, argument_list)

    def change(self, work: Callable[[OurConnection], T]) -> T:
        return self._follower().change(work)

    def _follower(self) -> Follower:
        if self.session not in self._followers:
            self._followers[self.session] = Follower(self.store, self.session, self.announce)
        return self._followers[self.session]


def reserve_ids(conn: OurConnection, count: int) -> range:
    # SQLite counts a table's ids only from its first row on.
    conn.command(
        f"INSERT INTO sqlite_sequence SELECT '{jobs.name}', 0"
        f" WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = '{jobs.name}')"
    )
    return conn.sql.reserve_ids(conn, jobs, count)
