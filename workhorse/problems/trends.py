"""How fast jobs fall due and are done, and so whether a backlog shrinks.

It is judged from samples of the latest jobs. Each sample is a bounded stretch of an index, so the cost does not grow
with the table.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from workhorse.core.expressions import indexed_phase, job, most
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.options import NO_QUEUE
from workhorse.model.states import FAILED, HELD, PARKED, READY, SUCCEEDED
from workhorse.model.times import SECOND, to_micros
from workhorse.tables.schema import by_phase, by_queue

SAMPLE = 2_000

# Jobs must leave this much faster than they come, or chance would decide whether a steady backlog shrinks.
SHRINKS_FROM = 1.05
# So many jobs must have ended for their rate to be trusted.
_ENOUGH = 10


class JobTimes(NamedTuple):
    """When a job fell due, was taken and ended, in microseconds."""

    queue: str | None
    perform_at: int
    locked_at: int | None
    finished_at: int | None
    name: str
    attempt: int


def _latest(sql: Dialect, phase: str, has_queue: bool) -> Any:
    query = select(*(job[name] for name in JobTimes._fields)).where(indexed_phase(phase)).limit(most())
    if has_queue:
        query = query.where(job.queue == bindparam("queue")).order_by(job.priority.desc(), job.id.desc())
        return sql.using(query, by_queue)
    return sql.using(query.order_by(job.sort_key.desc(), job.id.desc()), by_phase)


def latest(conn: Connection, phase: str, queue: str | None = None) -> list[JobTimes]:
    """Returns the last jobs of a phase, in one queue or among all jobs."""
    named = {"queue": queue} if queue else {}
    return list(map(JobTimes._make, conn.rows((_latest, phase, bool(queue)), most=SAMPLE, **named)))


def _ends(sql: Dialect, phase: str, is_back: bool) -> Any:
    order = (job.sort_key.desc(), job.id.desc()) if is_back else (job.sort_key, job.id)
    line = sql.using(select(job.queue, job.perform_at), by_phase).where(indexed_phase(phase)).order_by(*order)
    queue, perform_at = line.limit(most()).subquery().c
    return select(queue, func.min(perform_at)).group_by(queue)


def longest_waits(conn: Connection) -> dict[str | None, int]:
    """Returns, by queue, when the oldest job fell due among those at the two ends of all lines."""
    ends = ((_ends, phase, is_back) for phase in (READY, PARKED) for is_back in (False, True))
    found = [row for statement in ends for row in conn.rows(statement, most=SAMPLE)]
    return dict(sorted(found, key=lambda row: -row[1]))


class Rates(NamedTuple):
    """Jobs a second."""

    arriving: float
    leaving: float


class _Sample(NamedTuple):
    jobs: list[JobTimes]
    due_from: int  # The sample lacks the jobs that fell due before this.
    ended_from: int  # It also lacks those that ended before this.


class Meter:
    """Measures rates at one moment. What all queues share is read once."""

    def __init__(self, conn: Connection, now: datetime) -> None:
        self._now = to_micros(now)
        self.latest = cache(partial(latest, conn))

    def rates(self, queue: str | None, window: float, changed_at: datetime | None) -> Rates:
        """Returns the rates of the last `window` seconds, in one queue or with None in all.

        `changed_at` is when more room was last made, after which jobs may leave faster than before.
        """
        start = self._now - round(window * SECOND)
        ended = [self._sample(phase, queue, start) for phase in (SUCCEEDED, FAILED)]
        running = [one for phase in HELD for one in self._sample(phase, queue, start).jobs]
        waiting = [self._sample(phase, queue, start) for phase in (READY, PARKED)]
        arriving = self._arriving(waiting, [*ended, _Sample(running, 0, 0)], start)
        start = max(start, *(sample.ended_from for sample in ended))
        done = [one for sample in ended for one in sample.jobs]
        return Rates(arriving, self._leaving(done, running, start, to_micros(changed_at) if changed_at else 0))

    def _arriving(self, waiting: Sequence[_Sample], others: Sequence[_Sample], start: int) -> float:
        samples = [*waiting, *others]
        due_at = [one.perform_at for sample in samples for one in sample.jobs]
        since = max(start, *(sample.due_from for sample in samples))
        oldest = min((one.perform_at for sample in waiting for one in sample.jobs), default=0)
        if oldest > since:
            # The backlog is younger than the window, and the quiet time before it would make the rate look too low.
            # Its first half is left out too if enough jobs remain, since a burst that is over may have begun it.
            has_many = sum(at > oldest for at in due_at) > 2 * _ENOUGH
            since = min((oldest + self._now) // 2 if has_many else oldest, self._now - SECOND)
        return self._per_second(sum(since < at <= self._now for at in due_at), since)

    def _leaving(self, done: Sequence[JobTimes], running: Sequence[JobTimes], start: int, changed_at: int) -> float:
        runs = sorted((one.finished_at, one.locked_at) for one in done if one.finished_at and one.locked_at)
        recent = [run for run in runs if run[0] > start]
        # The time before the first start was a pause or an outage, which says nothing of the speed.
        rate = self._per_second(len(recent), max(start, min((began for _, began in recent), default=start)))
        since_change = sum(ended > changed_at for ended, _ in recent)
        if since_change >= max(_ENOUGH, 3 * len(running)):
            return max(rate, self._per_second(since_change, max(start, changed_at)))
        if not runs:
            return 0.0
        # Too few have ended to count them, so those that run are expected to take as long as the last ones.
        usual = max(fmean(ended - began for ended, began in runs[-_ENOUGH:]), SECOND / 10)
        on_time = sum(self._now - (one.locked_at or 0) < 2 * usual for one in running)
        return max(rate, on_time * SECOND / usual)

    def _per_second(self, count: int, since: int) -> float:
        return count * SECOND / max(self._now - since, SECOND / 10)

    def _sample(self, phase: str, queue: str | None, start: int) -> _Sample:
        found = self.latest(phase)
        if queue not in (None, NO_QUEUE) and len(found) == SAMPLE and not _covers(found, queue, start):
            found = self.latest(phase, queue)
        own = [one for one in found if queue in (None, one.queue or NO_QUEUE)]
        if len(found) < SAMPLE or not own:
            return _Sample(own, 0, 0)
        return _Sample(own, min(one.perform_at for one in own), min(one.finished_at or 0 for one in found))


def _covers(found: Sequence[JobTimes], queue: str | None, start: int) -> bool:
    """Returns whether the last jobs that ended anywhere are enough to judge this queue by."""
    earliest = found[-1].finished_at
    return earliest is not None and (earliest <= start or sum(one.queue == queue for one in found) >= 10 * _ENOUGH)
