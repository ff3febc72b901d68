"""What queues with a rate may start. Only whoever settles a queue writes its row.

Ready is not started: a ready job may wait for a worker through an outage. So the row lists the jobs that were let
through, and each counts against what is allowed until a later settling finds it started, and charges that start.
A row exists only until its budget is full again, so an idle queue costs nothing.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, insert, select, update

from workhorse.core.expressions import job, most, number
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.limits.rates import Limit
from workhorse.model.queues import JobInLine
from workhorse.model.states import READY, STARTED
from workhorse.model.times import from_micros
from workhorse.tables import rows
from workhorse.tables.schema import queue_budgets

budget = queue_budgets.c

_SHORTEST_SLEEP = 25_000  # Microseconds. A fast queue is not settled for each start, but for several at a time.


@dataclass
class Budget:
    limit: Limit
    now: int
    next_at: int = 0
    is_throttled: bool = False
    is_stored: bool = False
    let_through: dict[int, int] = field(default_factory=dict)  # Job ids, each with its claim number at that time.
    wake_at: int | None = None

    def charge(self, front: dict[int, JobInLine], latest: Mapping[int, tuple[int, int | None]]) -> None:
        """Pays for the jobs that have started. `latest` has their claim numbers and starts, read after the `front`."""
        starts = []
        for id, claim in self.let_through.items():
            now_claim, locked_at = latest.get(id, (None, None))
            if now_claim != claim:
                starts.append(locked_at or self.now)
                if id in front and front[id].phase == READY:
                    front[id] = front[id]._replace(phase=STARTED)
        next_at = self.limit.charge(self.next_at, starts)
        self.next_at = self.limit.saved_up(next_at, self.now, is_behind=self.is_throttled)

    def admit(self, line: Sequence[JobInLine], places: Sequence[JobInLine]) -> list[JobInLine]:
        """Returns those of the line that may be ready."""
        allowed = self.limit.allowed(self.next_at, self.now)
        admitted, self.is_throttled = list(line[:allowed]), len(line) > allowed
        # A ready job that is about to be parked may still be claimed before that, so it is listed too.
        self.let_through = {one.id: one.claim for one in (*admitted, *(one for one in places if one.phase == READY))}
        has_saved_all = self.limit.saved_up(self.next_at, self.now + 1, is_behind=True) > self.next_at
        if self.is_throttled and not has_saved_all:
            self.wake_at = max(self.next_at + allowed * self.limit.interval, self.now + _SHORTEST_SLEEP)
        elif not self.let_through:
            self.wake_at = self.limit.full_at(self.next_at)
        return admitted


def _read(sql: Dialect) -> Any:
    columns = select(budget.queue, budget.next_at, budget.is_throttled, budget.let_through, budget.spacing)
    return columns.where(sql.among(budget.queue, "queues"))


def _starts(sql: Dialect) -> Any:
    return select(job.id, job.claim, job.locked_at).where(sql.among(job.id, "ids"))


def load(
    conn: Connection, limits: Mapping[str, Limit], fronts: Mapping[str, dict[int, JobInLine]]
) -> dict[str, Budget]:
    """Returns the queues' budgets, with all starts until now paid for."""
    now = rows.now(conn)
    budgets = {queue: Budget(limit, now) for queue, limit in limits.items()}
    for batch in batches(list(limits)):
        for queue, next_at, is_throttled, let_through, spacing in conn.rows(_read, queues=batch):
            jobs, limit = msgspec.json.decode(let_through, type=dict[int, int]), limits[queue]
            # It counts again from the last start, since the rate may have changed or the clock gone back.
            next_at = min(next_at - spacing, now) + limit.interval
            budgets[queue] = Budget(limit, now, next_at, bool(is_throttled), True, jobs)
    ids = [id for one in budgets.values() for id in one.let_through]
    latest = {id: (claim, at) for batch in batches(ids) for id, claim, at in conn.rows(_starts, ids=batch)}
    for queue, one in budgets.items():
        one.charge(fronts.get(queue, {}), latest)
    return budgets


def _write(sql: Dialect, is_stored: bool) -> Any:
    values = {column.name: bindparam(f"new_{column.name}", type_=column.type) for column in budget}
    if not is_stored:
        return insert(queue_budgets).inline().values(values)
    return update(queue_budgets).where(budget.queue == values.pop("queue")).values(values)


def save(conn: Connection, budgets: Mapping[str, Budget]) -> Budget | None:
    """Returns the budget of the queue that is the first to need settling again."""
    full = {queue for queue, one in budgets.items() if one.wake_at is not None and one.wake_at <= one.now}
    forget(conn, [queue for queue in full if budgets[queue].is_stored])
    kept = {queue: one for queue, one in budgets.items() if queue not in full}
    for queue, one in kept.items():
        values = {"queue": queue, "next_at": one.next_at, "spacing": one.limit.interval, "wake_at": one.wake_at}
        values |= {"is_throttled": int(one.is_throttled), "let_through": msgspec.json.encode(one.let_through).decode()}
        conn.run((_write, one.is_stored), **{f"new_{name}": value for name, value in values.items()})
    return min((one for one in kept.values() if one.wake_at), key=lambda one: one.wake_at or 0, default=None)


def _delete(sql: Dialect) -> Any:
    return delete(queue_budgets).where(sql.among(budget.queue, "queues"))


def forget(conn: Connection, queues: Collection[str]) -> None:
    for batch in batches(sorted(queues)):
        conn.run(_delete, queues=batch)


def first_wake() -> Any:
    return select(budget.wake_at).where(budget.wake_at.is_not(None)).order_by(budget.wake_at).limit(1)


def _awake(sql: Dialect) -> Any:
    return select(budget.queue).where(budget.wake_at <= number("moment")).order_by(budget.wake_at).limit(most())


def awake(conn: Connection, now: int) -> list[str]:
    """The queues whose budget has grown enough to be settled again."""
    return [queue for (queue,) in conn.rows(_awake, moment=now, most=BATCH)]


def throttled(conn: Connection, queues: Sequence[str]) -> set[str]:
    """Those of the queues in which a job waits for nothing but the rate."""
    waiting = select(budget.queue).where(budget.is_throttled == 1, budget.wake_at.is_not(None))
    return {
        queue for batch in batches(queues) for queue in conn.execute(waiting.where(budget.queue.in_(batch))).scalars()
    }


def next_starts(conn: Connection, queues: Sequence[str]) -> dict[str, datetime]:
    """Returns from when each queue's rate allows a start. A queue whose budget is full may be missing."""
    queries = (select(budget.queue, budget.next_at).where(budget.queue.in_(batch)) for batch in batches(queues))
    return {queue: from_micros(next_at) for query in queries for queue, next_at in conn.execute(query)}
