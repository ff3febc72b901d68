"""What the passing of time does to waiting jobs: they become due, or expire."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import case, exists, select

from workhorse.db.connection import BATCH, Connection
from workhorse.db.connection import batches as in_parts
from workhorse.db.dialects.base import Dialect
from workhorse.model.states import LATER, WAITING
from workhorse.store.jobs import endings, transitions
from workhorse.store.jobs.expressions import indexed_phase, is_shared, job, most, number, still_in
from workhorse.store.queues import budgets
from workhorse.store.schema import RUNNING, batches, by_deadline, by_phase, const, meta, nudges

_ALL = 2**31 - 1

# Jobs that this transaction has locked, by id: each with its queue and the twin that it waits for.
_Locked = dict[int, tuple[str | None, int | None]]


class Outlook(NamedTuple):
    now: int
    next_due: int | None
    next_deadline: int | None
    nudged: int
    settings_version: int
    next_budget: int | None
    running_batch: int | None  # The id of any.
    next_hold_end: int | None = None  # The exchange fills this in.

    @property
    def passed(self) -> list[str]:
        """The timers that have run out, in the order in which to see to them."""
        timers = {"hold": self.next_hold_end, "deadline": self.next_deadline, "due": self.next_due}
        timers["budget"] = self.next_budget
        return [timer for timer, moment in timers.items() if moment is not None and moment <= self.now]

    @property
    def next_timer(self) -> int | None:
        return min(
            filter(None, (self.next_due, self.next_deadline, self.next_hold_end, self.next_budget)), default=None
        )

    @property
    def has_work(self) -> bool:
        return bool(self.nudged or self.passed)


class Step(NamedTuple):
    moved: dict[int, str | None]  # Id and queue.
    left: dict[int, str | None]  # In the batch, but someone else has them locked. Each with the queue that must wait,
    # which is none for a shared job: its queue goes on without it.
    is_full: bool  # There may be more than one batch.
    successors: dict[int, int]  # Jobs that still wait for a twin, by the twin's id.


def _in_order(sql: Dialect, timer: str, *columns: Any) -> Any:
    if timer == "due":
        return sql.using(select(*columns), by_phase).where(indexed_phase(LATER)).order_by(job.sort_key, job.id)
    return sql.using(select(*columns), by_deadline).where(job.deadline.is_not(None)).order_by(job.deadline)


def _moment(timer: str) -> Any:
    return job.sort_key if timer == "due" else job.deadline


def _outlook(sql: Dialect) -> Any:
    earliest = (_in_order(sql, timer, _moment(timer)).limit(1).scalar_subquery() for timer in ("due", "deadline"))
    is_nudged = case((exists(select(const(1)).select_from(nudges)), const(1)), else_=const(0))
    version = select(meta.c.amount).where(meta.c.name == const("queue_settings")).scalar_subquery()
    running = select(batches.c.id).where(batches.c.stage == const(RUNNING)).order_by(batches.c.stage, batches.c.id)
    return select(
        sql.now,
        *earliest,
        is_nudged,
        version,
        budgets.first_wake().scalar_subquery(),
        running.limit(1).scalar_subquery(),
    )


def outlook(conn: Connection) -> Outlook:
    return Outlook(*conn.rows(_outlook)[0])


def _passed(sql: Dialect, timer: str, are_shared: bool | None) -> Any:
    rows = _in_order(sql, timer, job.id, job.queue, is_shared().label("is_shared"))
    rows = rows if are_shared is None else rows.where(is_shared() == const(int(are_shared)))
    return rows.where(_moment(timer) <= number("moment")).limit(most())


def _lock(sql: Dialect, timer: str) -> Any:
    unchanged = still_in(LATER) if timer == "due" else still_in(*WAITING)
    passed = _moment(timer) + const(0) <= number("moment")
    return (
        select(job.id, job.queue, job.waits_for)
        .where(sql.among(job.id, "ids"), unchanged, passed)
        .with_for_update(skip_locked=True)
    )


def _lock_first_shared(sql: Dialect, timer: str) -> Any:
    rows = _passed(sql, timer, True).with_only_columns(job.id, job.queue, job.waits_for)
    return rows.with_for_update(skip_locked=True)


def step(conn: Connection, timer: str, now: int) -> Step:
    """Moves one batch of the jobs whose `timer`, "due" or "deadline", has run out."""
    found, locked = _read_and_lock(conn, timer, now, None)
    left = {id: None if shared else queue for id, queue, shared in found if id not in locked}
    is_full = len(found) == BATCH
    if is_full and any(shared and id in left for id, _, shared in found):
        # An application's transaction may hold any number of shared jobs, and they must not hide those behind them.
        found, locked = _read_and_lock(conn, timer, now, False)
        left |= {id: queue for id, queue, _ in found if id not in locked}
        free = _first_free_shared(conn, timer, now)
        locked, is_full = locked | free, max(len(found), len(free)) >= BATCH
    ahead = {id: twin for id, (_, twin) in locked.items() if twin and timer == "due"}
    unfinished = endings.unfinished(conn, list(set(ahead.values())))
    held_back = {id: twin for id, twin in ahead.items() if twin in unfinished}
    moved = {id: queue for id, (queue, _) in locked.items() if id not in held_back}
    for ids in in_parts(list(held_back)):
        conn.run(transitions.look_again, ids=ids)
    for ids in in_parts(list(moved)):
        conn.run(transitions.become_due if timer == "due" else transitions.expire, ids=ids)
    return Step(moved, left, is_full, {twin: id for id, twin in held_back.items()})


def _read_and_lock(conn: Connection, timer: str, now: int, are_shared: bool | None) -> tuple[Sequence[Any], _Locked]:
    found = conn.rows((_passed, timer, are_shared), moment=now, most=BATCH)
    return found, _by_id(conn.rows((_lock, timer), ids=[row[0] for row in found], moment=now) if found else ())


def _first_free_shared(conn: Connection, timer: str, now: int) -> _Locked:
    if conn.sql.claims_by != "reading":
        return _by_id(conn.rows((_lock_first_shared, timer), moment=now, most=BATCH))
    locked: _Locked = {}  # This database cannot limit a locking read.
    for part in in_parts(conn.rows((_passed, timer, True), moment=now, most=_ALL)):
        if len(locked) < BATCH:
            locked |= _by_id(conn.rows((_lock, timer), ids=[row[0] for row in part], moment=now))
    return locked


def _by_id(rows: Sequence[Any]) -> _Locked:
    return {id: (queue, twin) for id, queue, twin in rows}


def _lock_later(sql: Dialect) -> Any:
    return select(job.id).where(sql.among(job.id, "ids"), still_in(LATER)).with_for_update(skip_locked=True)


def look_now(conn: Connection, successors: list[int]) -> None:
    """Brings the next look at these jobs forward, since their twins have just ended an attempt."""
    for part in in_parts(successors):
        if ids := [id for (id,) in conn.rows(_lock_later, ids=part)]:
            conn.run(transitions.look_now, ids=ids)
