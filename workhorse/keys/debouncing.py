"""Debounce keys. An enqueue merges into the key's waiting job, or else makes one that waits for the running one.

Enqueues of one key take turns on its row. One that merges also holds the job's row until it commits, so the job cannot
start before it would see the change. Workers step over such a row, and never touch the key's.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, select, update

from workhorse.core.expressions import job, number, still_in
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import Dialect
from workhorse.keys import deadlines, unique_keys
from workhorse.model.options import JobOptions
from workhorse.model.records import Enqueued
from workhorse.model.states import FINISHED, WAITING
from workhorse.tables.schema import debounce_keys, jobs

key = debounce_keys.c


class LockedKey(NamedTuple):
    """The row of a key that this transaction has locked."""

    name: str
    latest: int | None
    ahead: int | None


def row_name(job_name: str, debounce_key: str) -> str:
    return hashlib.sha256(f"{job_name}\0{debounce_key}".encode()).hexdigest()


def lock(conn: Connection, job_name: str, debounce_key: str) -> LockedKey:
    return LockedKey(*unique_keys.lock_row(conn, debounce_keys, row_name(job_name, debounce_key)))


def _read(sql: Dialect) -> Any:
    return select(job.id, job.phase, job.name, job.queue, job.priority, job.public_id).where(sql.among(job.id, "ids"))


def _jobs_of(conn: Connection, ids: Collection[int | None]) -> dict[int, Any]:
    wanted = list(filter(None, ids))
    return {id: rest for id, *rest in conn.rows(_read, ids=wanted)} if wanted else {}


def _replace(sql: Dialect, times: tuple[str, ...]) -> Any:
    values = [(name, bindparam(f"new_{name}", type_=job[name].type)) for name in ("arguments", "meta")]
    twin = update(jobs).where(job.id == number("twin"), still_in(*WAITING))
    return sql.past_snapshot(twin.ordered_values(*values, *deadlines.lasting(sql, times)))


def merge(
    conn: Connection, held: LockedKey, arguments: str, fresh: JobOptions, outside: Database | None
) -> tuple[Enqueued | None, int | None]:
    """Returns the twin that has taken the arguments, or else the id of the job that a new one must wait for."""

    def latest_commits() -> dict[int, Any]:
        is_behind = outside and not conn.sql.sees_latest_commits(conn)
        # A job that only this connection sees was inserted by this very transaction.
        return _jobs_of(conn, held[1:]) | (outside.read(_jobs_of, held[1:]) if outside and is_behind else {})

    found = latest_commits()
    twin = _latest_unfinished(held[1:], found)
    if twin and found[twin][0] in WAITING:
        times = deadlines.times_of(fresh)
        if conn.run((_replace, tuple(times)), twin=twin, new_arguments=arguments, new_meta=fresh.meta, **times):
            _, name, queue, priority, public_id = found[twin]
            return Enqueued(twin, name, queue, priority, created=False, public_id=public_id), None
        twin = _latest_unfinished(held[1:], latest_commits())  # It has just started, or was cancelled.
    return None, twin


def _latest_unfinished(ids: Sequence[int | None], found: dict[int, Any]) -> int | None:
    return next((id for id in ids if id in found and found[id][0] not in FINISHED), None)


def _take(sql: Dialect) -> Any:
    values = {"job_id": number("taker"), "ahead_id": number("ahead")}
    return sql.past_snapshot(update(debounce_keys).where(key.name == bindparam("wanted")).values(values))


def take(conn: Connection, held: LockedKey, job_id: int, ahead: int | None) -> None:
    conn.run(_take, wanted=held.name, taker=job_id, ahead=ahead)


def holder(conn: Connection, job_name: str, debounce_key: str) -> int | None:
    """Returns the latest unfinished job of the key. It takes no lock."""
    query = select(key.job_id, key.ahead_id).where(key.name == row_name(job_name, debounce_key))
    ids = tuple(conn.execute(query).first() or ())
    return _latest_unfinished(ids, _jobs_of(conn, ids))


def retake(conn: Connection, job_id: int, job_name: str, debounce_key: str, *, behind: int | None = None) -> int | None:
    """Gives the key to a job that waits again. If another job of the key is unfinished, it returns that instead.

    The job `behind` is not in the way, since this one waits for it.
    """
    held = lock(conn, job_name, debounce_key)
    if (twin := _latest_unfinished(held[1:], _jobs_of(conn, held[1:]))) not in (None, behind):
        return twin
    take(conn, held, job_id, twin)
    return None


def give_up(conn: Connection, job_id: int, job_name: str, debounce_key: str) -> None:
    """Takes the key from a job that gets another name, so that no enqueue of the old name merges into it."""
    held = lock(conn, job_name, debounce_key)
    if others := [id for id in _jobs_of(conn, held[1:]) if id != job_id]:
        take(conn, held, others[0], None)
    else:
        conn.execute(delete(debounce_keys).where(key.name == held.name))


def forget(conn: Connection, names: Sequence[str]) -> None:
    """Removes the keys whose jobs are all deleted, except those that someone is taking over."""
    rows = conn.execute(select(debounce_keys).where(key.name.in_(names)).with_for_update(skip_locked=True)).all()
    left = _jobs_of(conn, {row.job_id for row in rows}) | _jobs_of(conn, {row.ahead_id for row in rows})
    for row in rows:
        if left.keys().isdisjoint(row[1:]):  # For a list, MySQL may scan, and wait for an application's key.
            conn.execute(delete(debounce_keys).where(key.name == row.name))
