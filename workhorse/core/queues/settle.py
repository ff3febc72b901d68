"""The one place where a named queue's jobs get and lose their turn.

Only jobs that may start now are *ready*, so a claim never looks at a backlog and needs no lock on the queue.

The invariant: after a queue is settled, its ready jobs are the first of its due ones, as many as it has free slots
(but at most MOST_READY, and what its rate allows). A job has a slot while it is ready or held, and in an ordered queue
also after it has failed.

`_plan` compares the queue's front with that, and lists the changes. They are made in the order of `_CHANGES`, in which
a slot is always freed before it is given, since a unique index refuses two jobs in a serial queue's only slot.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from sqlalchemy import bindparam, select, union_all, update

from workhorse.core import transitions
from workhorse.core.expressions import indexed_phase, is_shared, job, most, still_in
from workhorse.core.queues import nudges
from workhorse.core.turns import ReadyJob
from workhorse.core.upkeep import Timer, Upkeep
from workhorse.db.connection import Connection, Statement, batches
from workhorse.db.dialects.base import Dialect
from workhorse.limits import budgets
from workhorse.limits.rates import Limit
from workhorse.model.attempts import Claim
from workhorse.model.queues import MOST_READY, JobInLine, QueueRule, QueueSettings, holders, next_in_line
from workhorse.model.states import HELD, PARKED, READY, WAITING
from workhorse.model.times import SECOND
from workhorse.tables.schema import (
    LOCK_COUNT,
    by_queue,
    by_slot,
    meta,
    queue_locks,
    queue_overrides,
    queue_pauses,
    queue_rules,
)

settings_version = select(meta.c.amount).where(meta.c.name == "queue_settings")

_QUEUES_PER_READ = 16
# The worker that has set a rate's timer polls for it on time. The others poll this much later, so that they do not
# all compete for the queue.
_LEFT_TO_ITS_SETTER = SECOND // 25
_CHANGES: dict[str, Statement] = {
    "park": transitions.park,
    "take slot": transitions.take_slot_away,
    **{slot: (transitions.make_ready, slot) for slot in ("kept", "serial", "wide")},
}


@dataclass
class Settled:
    busy: set[str] = field(default_factory=set)  # Someone else was at work on these queues, so they are not settled.
    # The busy queues in which an application's transaction has locked a shared job. They may stay busy for long.
    kept_waiting: set[str] = field(default_factory=set)
    ready: list[ReadyJob] = field(default_factory=list)  # All ready jobs of the settled queues, in order.
    made_ready: set[int] = field(default_factory=set)
    # For queues with a rate: the seconds until the first may start more jobs, and those that wait for such a time.
    again_in: float = math.inf
    throttled: set[str] = field(default_factory=set)


def lock_id(queue: str) -> int:
    return zlib.crc32(queue.encode()) % LOCK_COUNT


def _lock_queues(sql: Dialect) -> Any:
    return select(queue_locks).where(sql.among(queue_locks.c.id, "ids")).with_for_update(skip_locked=True)


def _front(sql: Dialect, count: int) -> Any:
    """The jobs that have a slot, and the first parked ones, of `count` queues."""
    place = select(
        job.priority,
        job.id,
        job.phase,
        job.slot,
        job.has_failed,
        job.queue,
        job.lane,
        job.claim,
        is_shared().label("is_shared"),
    )
    lines = (
        sql.using(place, by_queue)
        .where(indexed_phase(PARKED), job.queue == bindparam(f"queue_{n}"))
        .order_by(job.priority, job.id)
        .limit(most(f"most_{n}"))
        for n in range(count)
    )
    return union_all(
        sql.using(place, by_slot).where(sql.among(job.slot_queue, "queues")), *map(sql.union_member, lines)
    )


def _lock_waiting(sql: Dialect) -> Any:
    waiting = select(job.id, job.phase).where(sql.among(job.id, "ids"), still_in(*WAITING))
    return waiting.with_for_update(skip_locked=True)


def load_settings(conn: Connection) -> QueueSettings:
    rule = queue_rules.c
    rules = select(rule.pattern, rule.concurrency, rule.is_ordered, rule.max_wait, rule.rate, rule.burst)
    overrides = select(queue_overrides.c.queue, queue_overrides.c.changes)
    return QueueSettings(
        {
            pattern: QueueRule(limit, bool(ordered), wait and wait / SECOND, rate, burst)
            for pattern, limit, ordered, wait, rate, burst in conn.execute(rules).all()
        },
        frozenset(conn.execute(select(queue_pauses.c.queue)).scalars()),
        {queue: msgspec.json.decode(changes) for queue, changes in conn.execute(overrides).all()},
    )


def announce_change(conn: Connection, queues: Collection[str] | None) -> None:
    """Makes all workers load the queues' settings again. Call it before changing them, in the same transaction.

    It takes the locks of these queues, or with None of all, so that nobody goes on settling one by the old settings.
    """
    conn.execute(update(meta).where(meta.c.name == "queue_settings").values(amount=meta.c.amount + 1))
    stamp = update(queue_locks).values(settings_version=conn.scalar(settings_version))
    if queues is None:
        conn.execute(stamp)
    for batch in batches(sorted({lock_id(queue) for queue in queues or ()})):
        conn.execute(stamp.where(queue_locks.c.id.in_(batch)))


class Settler:
    """Keeps the queues' settings between transactions. The lock rows say when they have changed."""

    def __init__(self) -> None:
        self.forget_settings()
        self._own_wake_at = 0  # The last time at which this worker has set a rate's timer to run out.

    def forget_settings(self) -> None:
        self._version = -1
        self._watches_starts = False  # Whether any queue must be settled when its jobs start, as one with a rate must.
        self._settings = QueueSettings({}, frozenset())

    def timer(self, first_wake_at: int) -> Timer:
        """The timer for the first time at which a queue's rate allows more starts."""
        is_anothers = first_wake_at > self._own_wake_at
        return Timer(first_wake_at, _wake_queues, leeway=_LEFT_TO_ITS_SETTER if is_anothers else 0)

    def settle(self, conn: Connection, queues: Collection[str], awake: Collection[str] = ()) -> Settled:
        """Settles the queues that nobody else is settling, and never waits for one.

        `awake` are those of the queues whose rate's timer has run out.
        """
        locked = self._lock(conn, queues)
        settled, changes = Settled(set(queues).difference(locked)), defaultdict[str, list[JobInLine]](list)
        fronts = self._read_fronts(conn, locked)
        limits = self._rate_limits(locked) if self._watches_starts else {}
        spending = budgets.load(conn, limits, fronts) if limits else {}
        ready: list[JobInLine] = []
        for queue in sorted({*fronts, *spending}):
            ready += self._plan(queue, fronts[queue], changes, spending.get(queue))
        self._apply(conn, changes, settled)
        if spending or awake:
            if (first := budgets.save(conn, spending)) and first.wake_at:
                settled.again_in, self._own_wake_at = (first.wake_at - first.now) / SECOND, first.wake_at
            settled.throttled = {queue for queue, one in spending.items() if one.is_throttled and one.wake_at}
            # A queue whose rate was removed still has its budget, whose timer would otherwise run out at every poll.
            budgets.forget(conn, set(locked).intersection(awake) - limits.keys())
        settled.ready = [
            ReadyJob(*one[:2], one.lane, one.queue, None) for one in ready if one.queue not in settled.busy
        ]
        return settled

    def owed_after(self, claims: Sequence[Claim], settled: Settled | None) -> list[str]:
        """The queues that need settling because these jobs have started, given what the same exchange has settled."""
        queues = {one.queue for one in claims if one.queue is not None}
        if settled:
            # A queue that has used up its rate can start nothing now, and is settled when its timer runs out.
            queues -= settled.throttled
        if self._version < 0:  # It has not read the rules yet, so any of the queues may need it.
            return list(queues)
        return [
            queue for queue in queues if self._watches_starts and self._settings.rule(queue).is_settled_after_starts
        ]

    def is_unordered(self, queue: str, version: int) -> bool:
        """Returns False also if it has not read that version of the settings yet."""
        return self._version >= max(version, 0) and not self._settings.rule(queue).ordered

    def _rate_limits(self, queues: Sequence[str]) -> dict[str, Limit]:
        rules = {queue: self._settings.rule(queue) for queue in queues}
        return {queue: Limit.of(rule.rate, rule.burst) for queue, rule in rules.items() if rule.rate}

    def _lock(self, conn: Connection, queues: Collection[str]) -> list[str]:
        """Returns the queues whose locks it got. It reloads the settings if a lock's row shows a newer version."""
        ids = {queue: lock_id(queue) for queue in queues}
        versions: dict[int, int] = {}
        for batch in batches(list(set(ids.values()))):
            versions.update(conn.rows(_lock_queues, ids=batch))
        if max(versions.values(), default=-1) > self._version:
            version = conn.scalar(settings_version)
            self._settings, self._version = load_settings(conn), version
            self._watches_starts = self._settings.any_settled_after_starts
        return [queue for queue, id in ids.items() if id in versions]

    def _read_fronts(self, conn: Connection, queues: Sequence[str]) -> dict[str, dict[int, JobInLine]]:
        fronts: dict[str, dict[int, JobInLine]] = defaultdict(dict)
        for batch in batches(queues, _QUEUES_PER_READ):
            values: dict[str, Any] = {"queues": batch}
            for n, queue in enumerate(batch):
                values[f"queue_{n}"] = queue
                values[f"most_{n}"] = min(self._settings.rule(queue).concurrency, MOST_READY)
            for place in map(JobInLine._make, conn.rows((_front, len(batch)), **values)):
                fronts[place.queue][place.id] = place
        return fronts

    def _plan(
        self,
        queue: str,
        front: dict[int, JobInLine],
        changes: dict[str, list[JobInLine]],
        budget: budgets.Budget | None,
    ) -> list[JobInLine]:
        """Adds to `changes`, and returns the jobs that are to be ready."""
        places, rule = list(front.values()), self._settings.rule(queue)
        holding = {place.id for place in holders(rule, places)}
        line = next_in_line(rule, queue in self._settings.paused, places)
        line = budget.admit(line, places) if budget else line
        chosen, kind_of_slot = {place.id for place in line}, "serial" if rule.concurrency == 1 else "wide"
        for place in places:
            if place.phase in HELD or (place.phase == READY and place.id in chosen):
                continue
            if place.phase == READY:
                changes["park"].append(place)
            if place.slot is not None and place.id not in holding:
                changes["take slot"].append(place)
            if place.id in chosen:
                changes["kept" if place.id in holding else kind_of_slot].append(place)
        return line

    def _apply(self, conn: Connection, changes: dict[str, list[JobInLine]], settled: Settled) -> None:
        locked: list[JobInLine] = []
        shared = [one for places in changes.values() for one in places if one.is_shared and one.phase in WAITING]
        for batch in batches([*changes.get("park", ()), *shared]):
            # A ready job that cannot be locked is being claimed. Whether it starts is not known yet.
            # A shared one is being changed by an enqueue, in a transaction of the application that may last.
            free = dict(conn.rows(_lock_waiting, ids=[place.id for place in batch]))
            locked += (place for place in batch if free.get(place.id) != place.phase)
        settled.busy.update(place.queue for place in locked)
        settled.kept_waiting.update(place.queue for place in locked if place.is_shared)
        left = {one.id for one in locked}
        # A job that could not be changed may fill its queue: it stays ready, or has a serial queue's only slot from
        # before a retry. No other job of that queue is made ready now.
        occupied = {one.queue for one in locked if one.phase == READY or one.slot == 0}
        for change, statement in _CHANGES.items():
            gives_a_turn = change not in ("park", "take slot")
            places = [place for place in changes.get(change, ()) if place.id not in left]
            for batch in batches([place for place in places if not (gives_a_turn and place.queue in occupied)]):
                ids = [place.id for place in batch]
                if conn.run(statement, ids=ids) < len(ids):  # One was cancelled or has expired meanwhile.
                    settled.busy.update(place.queue for place in batch)
                if gives_a_turn:
                    settled.made_ready.update(ids)


def _wake_queues(conn: Connection, now: int, upkeep: Upkeep) -> None:
    upkeep.awake.update(budgets.awake(conn, now))


def settle_or_nudge(conn: Connection, queues: Collection[str]) -> None:
    """Settles queues that were changed outside a worker's exchange, and nudges those that another is settling."""
    nudges.add(conn, Settler().settle(conn, queues).busy)


def apply_settings(conn: Connection, queues: Collection[str]) -> None:
    """Like `settle_or_nudge`, for queues whose settings have changed. One that has lost its rate loses its budget."""
    nudges.add(conn, Settler().settle(conn, queues, awake=queues).busy)
