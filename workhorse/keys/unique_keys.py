"""Unique keys. For each job name, a key is held by the job that last took it, or by the one that handed it over.

Jobs of all names share the key's one row, since that is the row which version 0.2 reads and locks. Its `job_id` is
the latest taker. `other_ids` lists earlier takers of other names, and is null unless several names have held the key
at once.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Table, bindparam, delete, insert, select, update

from workhorse.core.expressions import job, number
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Enqueued
from workhorse.model.states import FINISHED, state_of
from workhorse.tables.schema import const, jobs, unique_keys

key = unique_keys.c


class Holding(NamedTuple):
    """How a key stands for one job name."""

    taker: int | None = None  # The row's `job_id`, whatever that job's name is.
    twin: Enqueued | None = None  # The unfinished job of this name that holds the key.
    time_left: int | None = None  # Until the twin's deadline, if it waits and has one.
    others: tuple[int, ...] = ()  # The takers of other names, which the row must keep when this name takes the key.
    beside: int | None = None  # The latest of those that is unfinished.

    @property
    def is_overdue(self) -> bool:
        return self.time_left is not None and self.time_left <= 0


class _Taker(NamedTuple):
    id: int
    name: str
    queue: str | None
    priority: int
    phase: str | None  # None if the job has been deleted.
    time_left: int | None
    waits_for: int | None
    public_id: str | None

    @property
    def is_unfinished(self) -> bool:
        return self.phase is not None and self.phase not in FINISHED


def _taker_columns(sql: Dialect) -> list[Any]:
    time_left = (job.deadline - sql.now).label("time_left")
    return [job.name, job.queue, job.priority, job.phase, time_left, job.waits_for, job.public_id]


def _last_taker(sql: Dialect) -> Any:
    columns = select(key.job_id, *_taker_columns(sql), key.other_ids)
    return columns.select_from(unique_keys.outerjoin(jobs, job.id == key.job_id)).where(key.name == bindparam("wanted"))


def _by_id(sql: Dialect) -> Any:
    return select(job.id, *_taker_columns(sql)).where(sql.among(job.id, "ids"))


def _read(conn: Connection, ids: Iterable[int | None]) -> list[_Taker]:
    """Returns those of the jobs that exist, the latest first."""
    wanted = sorted(set(filter(None, ids)))
    return sorted(map(_Taker._make, conn.rows(_by_id, ids=wanted)), reverse=True) if wanted else []


def ids_in(others: str | None) -> list[int]:
    return [int(id) for id in (others or "").split()]


def _as_text(others: Sequence[int]) -> str | None:
    return " ".join(map(str, others)) or None


def holding(conn: Connection, job_name: str, unique_key: str) -> Holding:
    for *columns, text in conn.rows(_last_taker, wanted=unique_key):
        last, listed = _Taker(*columns), ids_in(text)
        takers = [last, *_read(conn, listed)]
        # A successor may be cancelled, or expire, while the job that handed it the key still runs.
        involved = [*takers, *_read(conn, (one.waits_for for one in takers))]
        unfinished = [one for one in involved if one.is_unfinished]
        displaced = [last.id] if last.is_unfinished or last.waits_for else []
        own = {one.id for one in takers if one.name == job_name}
        others = tuple(id for id in dict.fromkeys(displaced + listed) if id not in own)
        beside = next((one.id for one in unfinished if one.name != job_name), None)
        twins = [
            Holding(last.id, _receipt(one), one.time_left, others, beside) for one in unfinished if one.name == job_name
        ]
        return min(twins, key=lambda one: one.is_overdue, default=Holding(last.id, others=others, beside=beside))
    return Holding()


def _receipt(twin: _Taker) -> Enqueued:
    return Enqueued(twin.id, twin.name, twin.queue, twin.priority, state_of(str(twin.phase)), False, twin.public_id)


def last_taker(conn: Connection, job_name: str, unique_key: str) -> tuple[int | None, Enqueued | None]:
    """Returns the id under the key, and the twin, if an enqueue can be dropped for it with nothing to write."""
    found = holding(conn, job_name, unique_key)
    return found.taker, found.twin if found.time_left is None else None


def _create(sql: Dialect, table: Table) -> Any:
    return sql.past_snapshot(sql.insert_if_absent(table).values(name=bindparam("wanted")))


def _lock(sql: Dialect, table: Table) -> Any:
    return sql.past_snapshot(select(table).where(table.c.name == bindparam("wanted")).with_for_update())


def lock_row(conn: Connection, table: Table, name: str) -> Any:
    """Waits for any twin's transaction to end, and returns the key's row, which it makes if need be."""
    while True:
        conn.run((_create, table), wanted=name)
        for row in conn.rows((_lock, table), wanted=name):  # Clean-up may have removed the row in between.
            return row


def lock(conn: Connection, name: str) -> int | None:
    """Returns the id that is under the key now."""
    return lock_row(conn, unique_keys, name)[1]  # type: ignore[no-any-return]


def insert_new(job_id: Any) -> Any:
    """Returns the INSERT of a key that has no row. It fails if a twin comes first."""
    return insert(unique_keys).inline().values(name=bindparam("wanted"), job_id=job_id)


def _take(sql: Dialect) -> Any:
    values = {"job_id": number("taker"), "other_ids": bindparam("kept", type_=key.other_ids.type)}
    changed = sql.past_snapshot(update(unique_keys).where(key.name == bindparam("wanted")).values(values))
    # SQLite may have skipped `lock`, so its row may be missing.
    return sql.upsert(unique_keys, [{"name": bindparam("wanted"), **values}]) if sql.single_writer else changed


def _point_beside(sql: Dialect) -> Any:
    has_no_predecessor = job.waits_for.is_(None) | job.runs_beside.is_not(None)
    taker = update(jobs).where(job.id == number("taker"), has_no_predecessor)
    return sql.past_snapshot(taker.values(waits_for=number("beside"), runs_beside=const(1)))


def take(conn: Connection, unique_key: str, job_id: int, before: Holding) -> None:
    """Gives the key to a job. `before` is how the key stood for that job's name once it was locked."""
    conn.run(_take, wanted=unique_key, taker=job_id, kept=_as_text(before.others))
    if before.beside:
        # Version 0.2 looks only at the latest taker and at the job in its `waits_for`. Naming the other name's holder
        # there keeps 0.2 from taking the key once this job has finished. `runs_beside` tells us not to wait for it.
        conn.run(_point_beside, taker=job_id, beside=before.beside)


def release(conn: Connection, deleted: Iterable[tuple[str | None, int, int | None]]) -> None:
    """Frees the keys of deleted jobs, except those that someone is taking over.

    Each job is given by its key, its id and its `waits_for`. A successor's key goes back to its unfinished predecessor,
    since only the successor's row told of that one.
    """
    keyed = [(name, id, ahead) for name, id, ahead in deleted if name is not None]
    unfinished = {one.id for one in _read(conn, (ahead for *_, ahead in keyed)) if one.is_unfinished}
    heirs = {id: ahead if ahead in unfinished else None for _, id, ahead in keyed}
    handed_back = {name for name, id, _ in keyed if heirs[id]}
    rows = _lock_rows(conn, handed_back, heirs, wait=True)
    rows += _lock_rows(conn, {name for name, *_ in keyed} - handed_back, heirs, wait=False)
    freed = []
    for name, taker, others in rows:
        if left := list(dict.fromkeys(filter(None, (heirs.get(id, id) for id in (taker, *ids_in(others)))))):
            conn.run(_take, wanted=name, taker=left[0], kept=_as_text(left[1:]))
        else:
            freed.append(name)
    if freed:
        conn.execute(delete(unique_keys).where(key.name.in_(freed)))


def _lock_rows(conn: Connection, names: Collection[str], ids: Collection[int], *, wait: bool) -> list[Any]:
    """Locks the rows of those keys that may name one of the jobs."""
    if not names:
        return []
    query = select(unique_keys).where(key.name.in_(names), key.job_id.in_(ids) | key.other_ids.is_not(None))
    return list(conn.execute(query.order_by(key.name).with_for_update(skip_locked=not wait)))
