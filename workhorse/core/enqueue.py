"""Inserting jobs. This runs in users' transactions, so it locks no row that a worker would wait for."""

import contextlib
import itertools
import operator
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, bindparam, case, func, insert, literal_column, select
from sqlalchemy.exc import DBAPIError

from workhorse.core.expressions import job, number
from workhorse.core.queues import nudges
from workhorse.db.connection import Connection
from workhorse.db.database import Database, Duplicate
from workhorse.db.dialects.base import Dialect
from workhorse.db.group_commit import WriteAlone
from workhorse.keys import deadlines, debouncing, unique_keys
from workhorse.keys.unique_keys import Holding
from workhorse.model.options import JobOptions
from workhorse.model.public_ids import new as new_public_id
from workhorse.model.records import Enqueued
from workhorse.model.states import LATER, PARKED, READY
from workhorse.model.times import SECOND
from workhorse.tables.schema import RUN_OPEN, const, jobs

# These keep one statement well under MySQL's packet limit, even with every character escaped twice.
_CHARACTERS_PER_INSERT = 400_000
_ROWS_PER_INSERT = 5_000
# Threads that enqueue at the same time share a commit. Within one group, each different name or set of options needs
# its own INSERT and round trip. So on a server, jobs are spread over this many groups, which commit in parallel.
_GROUPS_AT_ONCE = 4


def lane(name: str, queue: str | None) -> str:
    """Returns the column `lane`: the job's name, behind + with a queue and - without."""
    return ("-" if queue is None else "+") + name


def _columns(sql: Dialect, given: tuple[str, ...]) -> dict[str, ColumnElement[Any]]:
    """Returns the value of each column. Only the options that are set appear in the statement."""
    row: dict[str, ColumnElement[Any]] = {
        name: bindparam(f"new_{name}", type_=job[name].type) for name in given if name not in ("delay", "expires_after")
    }
    phase, priority = const(PARKED if "queue" in given else READY), row.get("priority", const(0))
    row |= {"created_at": sql.now, "phase": phase, "sort_key": priority}
    if "delay" in given:
        row["perform_at"] = sql.now + number("new_delay")
    if "waits_for" in given:  # It stays *later* until the timer for due jobs finds that its twin has finished.
        row |= {"phase": const(LATER), "sort_key": row.get("perform_at", sql.now)}
    elif "perform_at" in row:
        is_due = row["perform_at"] <= sql.now
        row["phase"] = case((is_due, phase), else_=const(LATER))
        row["sort_key"] = case((is_due, priority), else_=row["perform_at"])
    row.setdefault("perform_at", sql.now)
    if "expires_after" in given:
        row.setdefault("expires_at", row["perform_at"] + number("new_expires_after"))
    if "expires_at" in row:
        row["deadline"] = row["expires_at"]
    if "schedule" in given:
        row["run_status"] = const(RUN_OPEN)
    return row


def _insert_one(sql: Dialect, given: tuple[str, ...], with_new_key: bool = False) -> Any:
    row = insert(jobs).values(**_columns(sql, given), arguments=bindparam("new_arguments", type_=job.arguments.type))
    return sql.insert_both(row.inline(), unique_keys.insert_new) if with_new_key else row


def _insert_with_nudge(sql: Dialect, given: tuple[str, ...]) -> Any:
    return sql.insert_both(_insert_one(sql, given).inline(), lambda _: nudges.insert_one(sql))


def _insert_many(sql: Dialect, given: tuple[str, ...], width: int) -> Any:
    """One INSERT for many jobs, which are sent as a single list of texts.

    Each text holds one job's arguments. If the jobs have public ids, its first `width` characters are the id.
    """
    listed: ColumnElement[str] = literal_column("value")
    row = {**_columns(sql, given), "arguments": listed}
    if width:
        row["public_id"] = func.substr(listed, const(1), const(width))
        row["arguments"] = func.substr(listed, const(width + 1))
    rows = select(*(value.label(f"c_{name}") for name, value in row.items()))
    return insert(jobs).from_select(list(row), rows.select_from(sql.each("argument_list"))).returning(job.id)  # type: ignore[arg-type]


class NewJob:
    """A job's name and options, ready to be inserted with any arguments.

    `public_ids` has one id for each job that will be inserted. They must all have the same length, since `_insert_many`
    cuts them off the arguments by position.
    """

    def __init__(self, name: str, options: JobOptions, public_ids: Sequence[str] = ()) -> None:
        self.name = name
        self.options = options
        self.public_ids = public_ids
        self.has_key = options.unique_key is not None or options.debounce_key is not None
        given = {"name": name, "lane": lane(name, options.queue), **msgspec.to_builtins(options)}
        given.pop("is_public", None)
        if public_ids:
            given["public_id"] = public_ids[0]
        self._given = tuple(given)
        self._values = {f"new_{name}": value for name, value in given.items()}
        self._statement = (_insert_one, self._given)

    def seems_due(self) -> bool:
        """Returns whether the job is due by this host's clock, which is good enough for waking a worker."""
        options = self.options
        return not options.delay and (options.perform_at is None or options.perform_at <= time.time() * SECOND)

    def with_public_ids(self, count: int) -> "NewJob":
        """Returns a copy with new public ids for `count` jobs, or itself if it needs none.

        The ids are chosen before the insert, so that they stay the same if a rollback makes us insert the jobs again.
        """
        if self.public_ids or not self.options.is_public:
            return self
        return NewJob(self.name, self.options, [new_public_id() for _ in range(count)])

    def receipt(self, id: int) -> Enqueued:
        public_id = self.public_ids[0] if self.public_ids else None
        return Enqueued(id, self.name, self.options.queue, self.options.priority, "waiting", True, public_id)

    def receipts(self, ids: Sequence[int]) -> list[Enqueued]:
        name, queue, priority = self.name, self.options.queue, self.options.priority
        pairs = itertools.zip_longest(ids, self.public_ids)
        return [Enqueued(id, name, queue, priority, "waiting", True, public_id) for id, public_id in pairs]

    def insert_plain(self, conn: Connection, arguments: str) -> int:
        return conn.insert(self._statement, {**self._values, "new_arguments": arguments})

    def insert_with_nudge(self, conn: Connection, arguments: str) -> Enqueued:
        """Inserts a job that has a queue and no key, in one message. It needs `has_insert_both`."""
        values = {**self._values, "urgency": self.options.priority, "of_queue": self.options.queue}
        return self.receipt(conn.only_value((_insert_with_nudge, self._given), **values, new_arguments=arguments))

    def insert_under_new_key(self, conn: Connection, arguments: str) -> Enqueued | None:
        """A shortcut for a unique key that has no row yet: the job and its key commit in one message.

        Returns the twin instead, if there is one. Returns None if the shortcut does not apply; then call `insert`.
        """
        key = str(self.options.unique_key)
        taker, twin = unique_keys.last_taker(conn, self.name, key)
        if taker is not None or not conn.direct:
            return twin
        statement = (_insert_one, self._given, True)
        return self.receipt(conn.only_value(statement, **self._values, new_arguments=arguments, wanted=key))

    def insert(
        self,
        conn: Connection,
        argument_list: Sequence[str],
        *,
        outside: Database | None = None,
        ids: Sequence[int] | None = None,
    ) -> list[Enqueued]:
        """Inserts a job for each of the arguments, under `ids` if those were reserved.

        A caller's connection may have an old snapshot, in which a twin is missing. So it comes with `outside`, our
        own way to the database, through which the latest commits are read.
        """
        options = self.options
        if options.is_public and not self.public_ids:
            return self.with_public_ids(len(argument_list)).insert(conn, argument_list, outside=outside, ids=ids)
        if options.unique_key is not None:
            return [self._take_key(conn, options.unique_key, argument_list[0], outside, ids)]
        if options.debounce_key is not None:
            return [self._debounce(conn, options.debounce_key, argument_list[0], outside, ids)]
        return self._insert_rows(conn, argument_list, ids)

    def changed(self, **changes: Any) -> "NewJob":
        """Returns a copy with these fields of its options replaced."""
        return NewJob(self.name, msgspec.structs.replace(self.options, **changes), self.public_ids)

    def _take_key(
        self, conn: Connection, key: str, arguments: str, outside: Database | None, ids: Sequence[int] | None
    ) -> Enqueued:
        found = self._lock_key(conn, key, outside)
        if found.twin and not found.is_overdue:
            return found.twin
        # A twin past its deadline is about to expire, so it cannot stand in for this job. But a worker may have
        # claimed it at the last instant, so this job waits until it has ended.
        (receipt,) = (self.changed(waits_for=found.twin.id) if found.twin else self)._insert_rows(
            conn, [arguments], ids
        )
        unique_keys.take(conn, key, receipt.id, found)
        return receipt

    def _debounce(
        self, conn: Connection, key: str, arguments: str, outside: Database | None, ids: Sequence[int] | None
    ) -> Enqueued:
        held = debouncing.lock(conn, self.name, key)
        twin, ahead = debouncing.merge(conn, held, arguments, self.options, outside)
        if twin:
            return twin
        (receipt,) = (self.changed(waits_for=ahead) if ahead else self)._insert_rows(conn, [arguments], ids)
        debouncing.take(conn, held, receipt.id, ahead)
        return receipt

    def _insert_rows(self, conn: Connection, argument_list: Sequence[str], ids: Sequence[int] | None) -> list[Enqueued]:
        options = self.options
        if ids is not None:
            for id, values in zip(ids, self._values_of_each(argument_list), strict=True):
                conn.run((_insert_one, (*self._given, "id")), **values, new_id=id)
        elif len(argument_list) == 1:
            ids = [self.insert_plain(conn, argument_list[0])]
        elif conn.sql.each("argument_list") is None:
            ids = [conn.insert(self._statement, values) for values in self._values_of_each(argument_list)]
        else:
            ids = self._insert_listed(conn, argument_list)
        if options.queue is not None and not options.delay:
            nudges.add(conn, [options.queue], options.priority)
        return self.receipts(ids)

    def _values_of_each(self, argument_list: Sequence[str]) -> Iterator[dict[str, Any]]:
        for arguments, public_id in itertools.zip_longest(argument_list, self.public_ids):
            yield {**self._values, "new_arguments": arguments} | ({"new_public_id": public_id} if public_id else {})

    def _insert_listed(self, conn: Connection, argument_list: Sequence[str]) -> list[int]:
        values = dict(self._values)
        if width := len(values.pop("new_public_id", "")):
            argument_list = list(map(operator.add, self.public_ids, argument_list))
        statement = (_insert_many, self._given, width)
        parts = (conn.rows(statement, **values, argument_list=chunk) for chunk in _chunks(argument_list))
        return sorted([id for rows in parts for (id,) in rows])

    def _lock_key(self, conn: Connection, key: str, outside: Database | None) -> Holding:
        """Returns who holds the key. With no twin or an overdue one, the key is ours until the transaction ends."""
        if outside and conn.sql.sees_latest_commits(conn):
            # A second connection is not needed then. Behind a pooler such as PgBouncer it would be a danger: jobs
            # that each hold one connection and wait for another can use the pool up, and wait for ever.
            outside = None
        may_be_too_old = outside is not None and conn.sql.refuses_rows_newer_than_snapshot

        def look(through: Database | None) -> Holding:
            """Reads who holds the key. A waiting twin's deadline is moved, so that it lasts as this job would."""
            read = partial(unique_keys.holding, job_name=self.name, unique_key=key)
            found = through.read(read) if through else read(conn)
            if found.twin is None or found.twin.id == self.options.waits_for:
                return found._replace(twin=None, time_left=None)
            if found.time_left is None:
                return found
            # The deadline that we read may be out of date, since our own transaction may have moved it already. So the
            # UPDATE's result decides whether the twin is still in time.
            extend = partial(deadlines.extend, twin=found.twin.id, fresh=self.options)
            lasts = through.write(extend) if through and may_be_too_old else extend(conn)
            return found._replace(time_left=None if lasts else 0)

        found = look(outside)
        if found.twin and not found.is_overdue:
            return found
        if outside is None and conn.sql.holds_write_lock(conn.raw):  # On SQLite, nobody else can write now.
            return found
        try:
            with conn.sqlalchemy.begin_nested() if may_be_too_old else contextlib.nullcontext():
                taker = unique_keys.lock(conn, key)
        except DBAPIError as error:
            if may_be_too_old and conn.sql.is_contention(error.orig or error):
                found = look(outside)
                if found.twin and not found.is_overdue:
                    return found
            raise
        if taker is None:
            return Holding()
        found = look(outside)
        # If `outside` names another holder than the locked row, our own uncommitted transaction has taken the key.
        # Only our own connection can see that job.
        return found if found.taker == taker else look(None)


class NewJobsWithMeta(NewJob):
    """The jobs of one `enqueue_many`, to which the hooks have given different `meta`."""

    def __init__(
        self, name: str, options: JobOptions, metas: Sequence[str | None], public_ids: Sequence[str] = ()
    ) -> None:
        super().__init__(name, options, public_ids)
        self._metas = metas

    def changed(self, **changes: Any) -> NewJob:
        return NewJobsWithMeta(
            self.name, msgspec.structs.replace(self.options, **changes), self._metas, self.public_ids
        )

    def insert(
        self,
        conn: Connection,
        argument_list: Sequence[str],
        *,
        outside: Database | None = None,
        ids: Sequence[int] | None = None,
    ) -> list[Enqueued]:
        receipts: list[Enqueued] = []
        for meta, alike in itertools.groupby(self._metas):
            part = slice(len(receipts), len(receipts) + len(list(alike)))
            new = NewJob(self.name, msgspec.structs.replace(self.options, meta=meta), self.public_ids[part])
            receipts += new.insert(conn, argument_list[part], outside=outside, ids=ids and ids[part])
        return receipts


def _chunks(argument_list: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, arguments in enumerate(argument_list, 1):
        size += len(arguments)
        if size > _CHARACTERS_PER_INSERT or end - start == _ROWS_PER_INSERT or end == len(argument_list):
            yield argument_list[start:end]
            start, size = end, 0


def commit(database: Database, new: NewJob, argument_list: Sequence[str]) -> list[Enqueued]:
    """Inserts the jobs in a transaction of our own, which single jobs share with those of other threads."""
    sql, options = database.sql, new.options
    if len(argument_list) == 1 and not new.has_key:
        call = new, argument_list[0]
        if not sql.has_each:
            return _commit_group(database, [call])
        kind = 0 if sql.single_writer else hash((new.name, options)) % _GROUPS_AT_ONCE
        return [database.group_commit.submit(kind, call, partial(_commit_group, database))]
    if options.unique_key is not None and options.queue is None and not options.waits_for and sql.has_insert_both:
        with contextlib.suppress(Duplicate):  # Another enqueue has taken the key since it was read.
            if receipt := database.write(new.insert_under_new_key, argument_list[0], atomic=False):
                return [receipt]
    return database.write(new.insert, argument_list)


def _commit_group(database: Database, calls: list[tuple[NewJob, str]]) -> list[Enqueued]:
    new, arguments = calls[0]
    if len(calls) == 1 and new.options.queue is None:
        # A single statement is atomic by itself, which saves the round trips of BEGIN and COMMIT.
        return [new.receipt(database.write(new.insert_plain, arguments, atomic=False))]
    has_one_statement = database.sql.combines_updates and database.url.get_driver_name() in database.sql.direct_drivers
    if len(calls) == 1 and has_one_statement and not new.options.delay:
        # The job and its queue's nudge fit in one statement here, so this needs no BEGIN and COMMIT either.
        return [database.write(new.insert_with_nudge, arguments, atomic=False)]
    return database.write(_insert_group, calls)


def _likeness(call: tuple[NewJob, str]) -> object:
    """Returns what the jobs of one INSERT must have in common."""
    new = call[0]
    return new.name, new.options, len(new.public_ids[0]) if new.public_ids else 0


def _insert_group(conn: Connection, calls: list[tuple[NewJob, str]]) -> list[Enqueued]:
    receipts = []
    try:
        for _, alike in itertools.groupby(calls, _likeness):
            news, argument_list = zip(*alike, strict=True)
            new = news[0]
            if new.public_ids and len(news) > 1:
                new = NewJob(new.name, new.options, [one.public_ids[0] for one in news])
            receipts += new.insert(conn, argument_list)
    except Exception as error:
        if len(calls) == 1 or conn.sql.is_contention(getattr(error, "orig", error)):
            raise
        raise WriteAlone from error
    return receipts
