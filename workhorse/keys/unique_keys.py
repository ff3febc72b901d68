"""Unique keys. A key is taken while the job that last took it is unfinished, or the one that handed it over to that."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import Table, bindparam, delete, insert, select, update

from workhorse.core.expressions import job, number
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Enqueued
from workhorse.model.states import FINISHED, state_of
from workhorse.tables.schema import jobs, unique_keys

key = unique_keys.c


class Holding(NamedTuple):
    """Who has a key."""

    taker: int | None = None  # The id under the key.
    twin: Enqueued | None = None  # The unfinished job that holds it.
    time_left: int | None = None  # Until the twin's deadline, if it waits and has one.

    @property
    def is_overdue(self) -> bool:
        return self.time_left is not None and self.time_left <= 0


def _twin_columns(sql: Dialect) -> list[Any]:
    return [job.name, job.queue, job.priority, job.phase, (job.deadline - sql.now).label("time_left")]


def _last_taker(sql: Dialect) -> Any:
    columns = select(key.job_id, *_twin_columns(sql), job.waits_for)
    return columns.select_from(unique_keys.outerjoin(jobs, job.id == key.job_id)).where(key.name == bindparam("wanted"))


def _predecessor(sql: Dialect) -> Any:
    return select(job.id, *_twin_columns(sql)).where(job.id == number("ahead"))


def holding(conn: Connection, name: str) -> Holding:
    for *taker, ahead in conn.rows(_last_taker, wanted=name):
        found = _holding(taker[0], *taker)
        # A successor may be cancelled, or expire, while its predecessor runs.
        for row in conn.rows(_predecessor, ahead=ahead) if ahead and (found.is_overdue or not found.twin) else ():
            earlier = _holding(taker[0], *row)
            if earlier.twin and not (earlier.is_overdue and found.twin):
                return earlier
        return found
    return Holding()


def _holding(
    taker: int, id: int, name: str, queue: str | None, priority: int, phase: str | None, time_left: int | None
) -> Holding:
    if phase is None or phase in FINISHED:
        return Holding(taker)
    return Holding(taker, Enqueued(id, name, queue, priority, state_of(phase), False), time_left)


def last_taker(conn: Connection, name: str) -> tuple[int | None, Enqueued | None]:
    """Returns the id under the key, and the twin, if an enqueue can be dropped for it with nothing to write."""
    found = holding(conn, name)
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
    row = {"name": bindparam("wanted"), "job_id": number("taker")}
    change = update(unique_keys).where(key.name == row["name"]).values(job_id=row["job_id"])
    # A single writer may have skipped `lock`, so its row may be missing.
    return sql.upsert(unique_keys, [row]) if sql.single_writer else sql.past_snapshot(change)


def take(conn: Connection, name: str, job_id: int) -> None:
    conn.run(_take, wanted=name, taker=job_id)


def release(conn: Connection, deleted: Iterable[tuple[str | None, int, int | None]]) -> None:
    """Frees the keys of deleted jobs, except those that someone is taking over.

    Each job is given by its key, its id and its `waits_for`. A successor's key goes back to its unfinished predecessor,
    since only the successor's row told of that one.
    """
    taken = {}
    for name, id, ahead in sorted(one for one in deleted if one[0] is not None):
        if ahead and any(_holding(id, *row).twin for row in conn.rows(_predecessor, ahead=ahead)):
            conn.execute(update(unique_keys).where(key.name == name, key.job_id == id).values(job_id=ahead))
        else:
            taken[id] = name
    if not taken:
        return
    theirs = select(key.name).where(key.name.in_(set(taken.values())), key.job_id.in_(taken))
    if names := conn.execute(theirs.with_for_update(skip_locked=True)).scalars().all():
        conn.execute(delete(unique_keys).where(key.name.in_(names)))
