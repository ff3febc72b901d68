"""What the passing of time does to waiting jobs: they become due, or expire.

These are the core's own two timers, "due" and "deadline". They skip a row that is locked, and never wait for it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import select

from workhorse.core import transitions
from workhorse.core.expressions import indexed_phase, is_shared, job, most, number, predecessor, still_in
from workhorse.core.upkeep import Upkeep
from workhorse.db.connection import BATCH, Connection, Statement, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.states import LATER, WAITING
from workhorse.tables.schema import by_deadline, by_phase, const

_ALL = 2**31 - 1

# Jobs that this transaction has locked, by id: each with its queue and the twin that it waits for.
_Locked = dict[int, tuple[str | None, int | None]]
# Jobs that another transaction has locked, by id. Each has the queue that must not be settled without it, if any.
# No queue waits for a shared job, since an application may keep that locked for long.
_Left = dict[int, str | None]
_HoldBack = Callable[[Connection, Mapping[int, int]], Collection[int]]


def _in_order(sql: Dialect, timer: str, *columns: Any) -> Any:
    if timer == "due":
        return sql.using(select(*columns), by_phase).where(indexed_phase(LATER)).order_by(job.sort_key, job.id)
    return sql.using(select(*columns), by_deadline).where(job.deadline.is_not(None)).order_by(job.deadline)


def _moment(timer: str) -> Any:
    return job.sort_key if timer == "due" else job.deadline


def first(sql: Dialect, timer: str) -> Any:
    """The earliest time of any job's `timer`, which is "due" or "deadline"."""
    return _in_order(sql, timer, _moment(timer)).limit(1)


def _passed(sql: Dialect, timer: str, are_shared: bool | None) -> Any:
    rows = _in_order(sql, timer, job.id, job.queue, is_shared().label("is_shared"))
    rows = rows if are_shared is None else rows.where(is_shared() == const(int(are_shared)))
    return rows.where(_moment(timer) <= number("moment")).limit(most())


def _lock(sql: Dialect, timer: str) -> Any:
    unchanged = still_in(LATER) if timer == "due" else still_in(*WAITING)
    # Adding 0 keeps the planner off the time's index, so that it finds the rows by their ids.
    passed = _moment(timer) + const(0) <= number("moment")
    return (
        select(job.id, job.queue, predecessor())
        .where(sql.among(job.id, "ids"), unchanged, passed)
        .with_for_update(skip_locked=True)
    )


def _lock_first_shared(sql: Dialect, timer: str) -> Any:
    rows = _passed(sql, timer, True).with_only_columns(job.id, job.queue, predecessor())
    return rows.with_for_update(skip_locked=True)


def expire(conn: Connection, now: int, upkeep: Upkeep) -> None:
    """Expires up to BATCH of the jobs whose deadline has passed."""
    locked, left = _lock_passed(conn, "deadline", now, upkeep)
    _move(conn, transitions.expire, locked, left, upkeep)
    upkeep.expired += locked


def promote(conn: Connection, now: int, upkeep: Upkeep, *, hold_back: _HoldBack) -> None:
    """Puts up to BATCH jobs whose time has come in line. `hold_back` names those whose twin is unfinished."""
    locked, left = _lock_passed(conn, "due", now, upkeep)
    for id in hold_back(conn, {id: twin for id, (_, twin) in locked.items() if twin}):
        del locked[id]
    _move(conn, transitions.become_due, locked, left, upkeep)
    upkeep.made_ready.update(id for id, (queue, _) in locked.items() if queue is None)
    upkeep.incomplete, upkeep.are_all_incomplete = set(filter(None, left.values())), upkeep.is_flood


def _move(conn: Connection, transition: Statement, locked: _Locked, left: _Left, upkeep: Upkeep) -> None:
    for ids in batches(list(locked)):
        conn.run(transition, ids=ids)
    upkeep.changed.update(queue for queue, _ in locked.values() if queue)
    upkeep.is_contended |= bool(left)
    # Only another poll reads when this timer runs out next, so one should follow at once. But if others had locked all
    # of its jobs, an immediate poll would only find them locked again.
    upkeep.has_more |= bool(locked) or not left


def _lock_passed(conn: Connection, timer: str, now: int, upkeep: Upkeep) -> tuple[_Locked, _Left]:
    """Locks up to BATCH of the jobs whose `timer` has run out."""
    found, locked = _read_and_lock(conn, timer, now, None)
    left = {id: None if shared else queue for id, queue, shared in found if id not in locked}
    is_full = len(found) == BATCH
    if is_full and any(shared and id in left for id, _, shared in found):
        # An application's transaction may hold any number of shared jobs, and they must not hide those behind them.
        found, locked = _read_and_lock(conn, timer, now, False)
        left |= {id: queue for id, queue, _ in found if id not in locked}
        free = _first_free_shared(conn, timer, now)
        locked, is_full = locked | free, max(len(found), len(free)) >= BATCH
    upkeep.is_flood |= is_full
    return locked, left


def _read_and_lock(conn: Connection, timer: str, now: int, are_shared: bool | None) -> tuple[Sequence[Any], _Locked]:
    found = conn.rows((_passed, timer, are_shared), moment=now, most=BATCH)
    return found, _by_id(conn.rows((_lock, timer), ids=[row[0] for row in found], moment=now) if found else ())


def _first_free_shared(conn: Connection, timer: str, now: int) -> _Locked:
    if conn.sql.claims_by != "reading":
        return _by_id(conn.rows((_lock_first_shared, timer), moment=now, most=BATCH))
    locked: _Locked = {}  # Oracle cannot limit a locking read.
    for part in batches(conn.rows((_passed, timer, True), moment=now, most=_ALL)):
        if len(locked) < BATCH:
            locked |= _by_id(conn.rows((_lock, timer), ids=[row[0] for row in part], moment=now))
    return locked


def _by_id(rows: Sequence[Any]) -> _Locked:
    return {id: (queue, twin) for id, queue, twin in rows}
