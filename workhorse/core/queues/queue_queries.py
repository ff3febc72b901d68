"""Reading queues. A queue has no row: it exists while it has unfinished jobs, a rule or a pause."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import bindparam, func, null, select, union_all

from workhorse.core.expressions import indexed_phase, job, most, still_in
from workhorse.core.job_queries import select_jobs, to_job
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Count, Job
from workhorse.model.states import FAILED, LATER, PARKED, READY
from workhorse.tables.rows import instant
from workhorse.tables.schema import by_lane, by_phase, by_queue, by_slot, const

_QUEUES_PER_READ = 10
_FRONT = 5
_NO_LIMIT = 2**31 - 1


def _start(sql: Dialect, has_after: bool) -> Any:
    return bindparam("after", type_=job.queue.type) if has_after else sql.before_all_names()


def _names(sql: Dialect, phase: str | None, has_after: bool) -> Any:
    if phase is None:
        return sql.distinct(job.slot_queue, job.slot_queue.is_not(None), by_slot, _start(sql, has_after), most())
    return sql.distinct(job.queue, sql.leads_with(job.phase, const(phase)), by_queue, _start(sql, has_after), most())


def names_in_phase(conn: Connection, phase: str | None, after: str | None, limit: int | None) -> list[str]:
    """The queues that have jobs in this phase, by name. With no phase, those in which a job has a slot."""
    start = {"after": after} if after else {}
    return [name for (name,) in conn.rows((_names, phase, bool(after)), most=limit or _NO_LIMIT, **start)]


def occupants(conn: Connection, queues: Sequence[str]) -> list[Job]:
    query = conn.sql.using(select_jobs(), by_slot)
    return [to_job(row) for batch in batches(queues) for row in conn.execute(query.where(job.slot_queue.in_(batch)))]


def _measure(line: Any, with_earliest: bool) -> Any:
    """Selects how many jobs a line has, and when its first ones fell due.

    The index alone gives the count. A time needs the job's row, so only a few jobs at the front are asked for it.
    """
    line = line.order_by(job.priority, job.id)
    (perform_at,) = line.with_only_columns(job.perform_at).limit(most("front")).subquery().c
    earliest = select(func.min(perform_at)).scalar_subquery() if with_earliest else null()
    # Two subqueries, since Oracle takes none beside an aggregate.
    return select(select(func.count()).select_from(line.limit(most()).subquery()).scalar_subquery(), earliest)


def _depths(sql: Dialect, count: int) -> Any:
    def depth(n: int, phase: str) -> Any:
        line = sql.using(select(job.id), by_queue).where(indexed_phase(phase), job.queue == bindparam(f"queue_{n}"))
        return _measure(line, phase == PARKED).add_columns(const(n), const(phase))

    return union_all(*(depth(n, phase) for n in range(count) for phase in (PARKED, LATER)))


def depths(conn: Connection, queues: Sequence[str], cap: int) -> dict[tuple[str, str], tuple[int, int | None]]:
    """By queue and phase: how many jobs, up to one over `cap`, and when the first parked ones fell due."""
    found = {}
    for batch in batches(queues, _QUEUES_PER_READ):
        names = {f"queue_{n}": queue for n, queue in enumerate(batch)}
        for count, earliest, n, phase in conn.rows((_depths, len(batch)), most=cap + 1, front=_FRONT, **names):
            found[batch[n], phase] = count, earliest
    return found


def busiest(conn: Connection, limit: int, sample: int = 2_000) -> list[str]:
    """Estimates which queues have most jobs, from a sample of the first and the last of all parked jobs."""
    sizes: Counter[str] = Counter()
    for order in ((job.sort_key, job.id), (job.sort_key.desc(), job.id.desc())):
        ends = conn.sql.using(select(job.queue), by_phase).where(indexed_phase(PARKED)).order_by(*order)
        (queue,) = ends.limit(sample).subquery().c
        biggest = select(queue, func.count()).group_by(queue).order_by(func.count().desc(), queue).limit(limit)
        sizes.update(dict(conn.execute(biggest).all()))
    return [name for name, _ in sizes.most_common(limit)]


def unqueued_ready(conn: Connection, lanes: Sequence[str], cap: int) -> tuple[Count, datetime | None]:
    """How many jobs are ready in these lanes, and the earliest `perform_at` at their fronts."""
    total = 0
    fronts: list[int | None] = []
    for lane in lanes:
        if total <= cap:
            ((count, earliest),) = conn.rows(_lane_depth, lane=lane, most=cap + 1 - total, front=_FRONT)
            total, fronts = total + count, [*fronts, earliest]
    return Count.up_to(total, cap), instant(min(filter(None, fronts), default=None))


def _lane_depth(sql: Dialect) -> Any:
    return _measure(sql.using(select(job.id), by_lane).where(indexed_phase(READY), job.lane == bindparam("lane")), True)


def unqueued_later(conn: Connection, cap: int) -> Count:
    """Counts the jobs with no queue that are not due yet.

    No index sets them apart from those with a queue, so this looks only at the first `cap` of both kinds.
    """
    soonest = conn.sql.using(select(job.queue), by_phase).where(indexed_phase(LATER)).order_by(job.sort_key, job.id)
    (queue,) = soonest.limit(cap + 1).subquery().c
    seen, named = conn.execute(select(func.count(), func.count(queue))).one()
    found = min(seen - named, cap)
    return Count.up_to(found + (seen > cap), found)


def failed_holders(conn: Connection, limit: int) -> list[Job]:
    """Failed jobs that still occupy their queue."""
    query = conn.sql.using(select_jobs(), by_slot).where(job.slot_queue.is_not(None), still_in(FAILED))
    return [to_job(row) for row in conn.execute(query.order_by(job.slot_queue, job.slot).limit(limit))]


def ready_in_lane(conn: Connection, lane: str, limit: int) -> list[tuple[int, str | None]]:
    query = conn.sql.using(select(job.id, job.queue), by_lane).where(indexed_phase(READY), job.lane == lane)
    return [(id, queue) for id, queue in conn.execute(query.order_by(job.priority, job.id).limit(limit))]
