"""The jobs and batches that a job enqueues. They commit with its success.

An enqueue that names the job's session as `session=` is undone by that session's rollback. Any other is written
again after a rollback.

On SQLite a write locks out all other writers, so enqueues are held in memory until the job's first write or its end.
One with a unique or debounce key is written at once, since only the write lock can keep a twin out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Table, select

from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import Dialect
from workhorse.keys import deadlines, unique_keys
from workhorse.model.records import Enqueued
from workhorse.tables.schema import batches, jobs
from workhorse.transactions.job_connection import JobConnection

T = TypeVar("T")


@dataclass
class _Entry:
    """A write that can be made again."""

    write: Callable[["_Entry"], object]  # It notes the rows that it has made in `ids`, and uses those ids again.
    goes_with_rollback: bool
    table: Table = jobs
    # The rows that it has inserted. An entry that only changes rows has none, so we cannot check whether a rollback has
    # undone it, and it is repeated after every one.
    ids: Sequence[int] | None = None
    is_reserved: bool = False


def _exists(sql: Dialect, table: Table) -> Any:
    return select(table.c.id).where(sql.among(table.c.id, "ids"))


class JobEnqueues:
    def __init__(self, database: Database, connection: JobConnection) -> None:
        self._database, self._connection = database, connection
        self.conn = database.borrow(connection.wrapped(with_hooks=False))
        self._unwritten: list[_Entry] = []
        self._written: list[_Entry] = []
        self._in_doubt = False  # A rollback to a savepoint may have undone some of the written jobs.
        self.any_due = False
        connection.observer = self

    def add(self, new: NewJob, argument_list: Sequence[str], *, goes_with_rollback: bool) -> list[Enqueued]:
        database, connection, key = self._database, self._connection, new.options.unique_key
        self.any_due |= new.seems_due()
        write = partial(self._write_jobs, new, argument_list)
        if connection.can_write_at_once:
            return write(_Entry(write, goes_with_rollback))
        twin = None if key is None else database.read(unique_keys.last_taker, new.name, key)[1]
        if twin and twin.id != new.options.waits_for:
            return [twin]
        ids = connection.patiently(lambda: database.write(database.sql.reserve_ids, jobs, len(argument_list)))
        entry = _Entry(write, goes_with_rollback, ids=ids, is_reserved=True)
        if new.has_key:
            self._prepare_to_write()
            return write(entry)
        self._unwritten.append(entry)
        return new.receipts(ids)

    def _write_jobs(self, new: NewJob, argument_list: Sequence[str], entry: _Entry) -> list[Enqueued]:
        receipts = new.insert(self.conn, argument_list, outside=self._database, ids=entry.ids)
        may_change_twin = new.options.debounce_key is not None or deadlines.times_of(new.options)
        has_merged = may_change_twin and not receipts[0].created and receipts[0].state == "waiting"
        if receipts[0].created or has_merged:
            entry.ids = None if has_merged else [one.id for one in receipts]
            self._keep(entry)
        return receipts

    def add_batch(self, insert: Callable[[Connection, int | None], int], *, goes_with_rollback: bool) -> None:
        def write(entry: _Entry) -> None:
            entry.ids = [insert(self.conn, entry.ids[0] if entry.ids else None)]
            self._keep(entry)

        self._prepare_to_write()
        write(_Entry(write, goes_with_rollback, batches))

    def add_change(self, change: Callable[[Connection], T], *, goes_with_rollback: bool) -> T:
        def write(entry: _Entry) -> T:
            try:
                self._prepare_to_write()
                return change(self.conn)
            finally:
                # The entry is kept even if the write has failed, as it does in a broken transaction. It is then made
                # again after the job's rollback.
                self._keep(entry)

        self.any_due = True
        return write(_Entry(write, goes_with_rollback))

    def _prepare_to_write(self) -> None:
        """Takes SQLite's write lock, and writes all that comes earlier."""
        with self._connection.gate:
            self._connection.prepare_for("INSERT")

    def _keep(self, entry: _Entry) -> None:
        if not entry.goes_with_rollback:
            self._written.append(entry)

    def committed(self) -> None:
        for entry in self._unwritten:
            entry.goes_with_rollback = False

    def rolled_back(self, *, wholly: bool) -> None:
        self._unwritten = [entry for entry in self._unwritten if not entry.goes_with_rollback]
        self._in_doubt = not wholly
        if wholly:
            for entry in self._written:
                if self._database.sql.single_writer and not entry.is_reserved:
                    entry.ids = None  # SQLite takes the ids back too, and may give them to others.
            self._unwritten[:0], self._written = self._written, []

    def about_to_write(self) -> None:
        """Writes the jobs that have waited for the write lock, and all that a rollback has undone."""
        entries, self._unwritten = self._unwritten, []
        if self._in_doubt:
            self._in_doubt, doubtful, self._written = False, self._written, []
            for entry in reversed(doubtful):
                is_there = entry.ids and self.conn.rows((_exists, entry.table), ids=entry.ids[:1])
                (self._written if is_there else entries).insert(0, entry)
        for entry in entries:
            entry.write(entry)
