"""Reading jobs.

A listing goes on from its last row, and a count stops at a cap, so the cost of neither grows with the table.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, TypeAlias

import msgspec
from sqlalchemy import Column, Label, Select, bindparam, func, select, union_all

from workhorse.core import job_conditions
from workhorse.core.expressions import as_stored, indexed_phase, job, predecessor, still_in
from workhorse.core.job_conditions import LARGEST_ID as LARGEST_ID
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model import meta, public_ids
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE
from workhorse.model.records import AttemptRecord, Children, Count, Job
from workhorse.model.states import (
    CANCELLED,
    EXPIRED,
    FAILED,
    FINISHED,
    HELD,
    LATER,
    LOCKED,
    PARKED,
    READY,
    STARTED,
    SUCCEEDED,
    WAITING,
    state_of,
)
from workhorse.model.times import SECOND, to_micros
from workhorse.tables.rows import instant, to_record
from workhorse.tables.schema import (
    MEMBER_CANCELLED,
    MEMBER_FAILED,
    MEMBER_OPEN,
    MEMBER_SUCCEEDED,
    RUN_OPEN,
    attempts,
    by_member,
    by_parent,
    by_phase,
    by_public_id,
    by_queue,
    by_run,
    const,
    jobs,
)

ALL_PHASES = (*HELD, *WAITING, *FINISHED)
_WORST_FIRST = (FAILED, EXPIRED, *HELD, *WAITING, CANCELLED, SUCCEEDED)
_CHILDREN_COUNTED, _CHILDREN_SHOWN = 10_000, 8
_SIFTED_AT_ONCE = 2_000
_ARGUMENTS_IN_A_LISTING = 2_000  # Characters
# The status by which the index of batch members finds those in each phase. Few jobs are held at any time, so those are
# found through the index of their phase.
_MEMBER_STATUS = dict.fromkeys(WAITING, MEMBER_OPEN) | {
    SUCCEEDED: MEMBER_SUCCEEDED,
    FAILED: MEMBER_FAILED,
    EXPIRED: MEMBER_FAILED,
    CANCELLED: MEMBER_CANCELLED,
}

AnySelect: TypeAlias = "Select[*tuple[Any, ...]]"
# Where a listing goes on within a phase: the value of the column that orders it, and a job's id.
Key = tuple[int, int]


def select_jobs(*, whole: bool = False) -> Select[Any]:
    """Selects what `to_job` needs. Unless `whole` is set, long arguments are cut, and the record has None for them."""
    start = func.substr(job.arguments, const(1), const(_ARGUMENTS_IN_A_LISTING), type_=job.arguments.type)
    return select(
        *(column for column in jobs.c if column.name not in ("arguments", "meta", "waits_for")),
        predecessor(),
        as_stored(job.meta).label("meta"),
        as_stored(job.arguments if whole else start).label("given"),
    )


def to_job(row: Any) -> Job:
    try:
        arguments = msgspec.json.decode(row.given, type=dict)
    except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
        arguments = None
    return to_record(
        Job,
        row,
        state=state_of(row.phase),
        arguments=arguments,
        meta=meta.decode(row.meta),
        result=None,
        progress=None,
        will_retry=False,
        timeout=_seconds(row.timeout),
        max_lateness=_seconds(row.max_lateness),
        occurrence=instant(row.occurrence),
        worker_id=row.sort_key if row.phase in HELD else None,
    )


def _seconds(micros: int | None) -> float | None:
    return None if micros is None else micros / SECOND


def get(conn: Connection, ids: Collection[int], *, whole: bool = False) -> list[Job]:
    queries = (select_jobs(whole=whole).where(job.id.in_(batch)) for batch in batches(sorted(ids)))
    return [to_job(row) for query in queries for row in conn.execute(query)]


def _latest_with_public_id(sql: Dialect) -> Any:
    # Given an equality, PostgreSQL would order by the id alone, and might walk all jobs through their primary key.
    wanted = bindparam("wanted", type_=job.public_id.type)
    having = sql.using(select(job.id), by_public_id).where(job.public_id >= wanted, job.public_id <= wanted)
    return having.order_by(job.public_id.desc(), job.id.desc()).limit(1)


def id_of(conn: Connection, public_id: str) -> int | None:
    """Returns the latest job with this public id, which may be any text that a client has sent."""
    rows = conn.rows(_latest_with_public_id, wanted=public_id) if public_ids.is_possible(public_id) else ()
    return rows[0][0] if rows else None


def stored_arguments(conn: Connection, id: int) -> str | None:
    """Returns a job's arguments as they are stored, with their notes."""
    stored: str | bytes | None = conn.scalar(select(as_stored(job.arguments)).where(job.id == id))
    return stored.decode(errors="replace") if isinstance(stored, bytes) else stored


def unfinished_twins(conn: Connection, waiting: Sequence[Job]) -> dict[int, Job]:
    """Returns the twins that keep these jobs from becoming due, by the id of the job that waits."""
    ahead = {one.id: one.waits_for for one in waiting if one.waits_for and one.phase == LATER}
    twins = {twin.id: twin for twin in get(conn, set(ahead.values())) if twin.phase not in FINISHED}
    return {id: twins[twin] for id, twin in ahead.items() if twin in twins}


def history(conn: Connection, job_id: int, limit: int | None = None) -> list[AttemptRecord]:
    query = select(attempts).where(attempts.c.job_id == job_id).order_by(attempts.c.claim.desc()).limit(limit)
    return [to_record(AttemptRecord, row) for row in reversed(conn.execute(query).all())]


def _has_one_queue(where: JobFilter) -> bool:
    return where.queue not in (None, NO_QUEUE) and not str(where.queue).endswith("*")


def _is_open_run(where: JobFilter, phase: str) -> bool:
    """A schedule's unfinished jobs have an index of their own, which saves walking all that wait."""
    return phase not in FINISHED and where.schedule is not None and not where.schedule.endswith("*")


def _is_by_member(where: JobFilter, phase: str) -> bool:
    return where.batch is not None and phase in _MEMBER_STATUS


def _is_by_id(where: JobFilter) -> bool:
    """Given jobs, and the children of one, are read in the order of their ids."""
    return bool(where.ids or where.parent)


def _order_column(where: JobFilter, phase: str) -> Column[int]:
    if _is_by_id(where):
        return job.id
    if _is_by_member(where, phase):  # This leaves the members in the order of their ids, as their index has them.
        return job.batch_id
    return job.priority if _has_one_queue(where) else job.sort_key


def in_phase(sql: Dialect, query: AnySelect, where: JobFilter, phase: str) -> "AnySelect | None":
    """Narrows the query to the matching jobs of one phase. Returns None if none can match."""
    by_time = where.finished_since or where.finished_before
    if (by_time and phase not in FINISHED) or (where.worker_id is not None and phase not in HELD):
        return None
    conditions = list(job_conditions.of(sql, where))
    finished_at = job.finished_at if _has_one_queue(where) else job.sort_key
    if where.finished_since:
        conditions.append(finished_at >= to_micros(where.finished_since))
    if where.finished_before:
        conditions.append(finished_at <= to_micros(where.finished_before))
    if phase in FINISHED and not _has_one_queue(where):
        # A finished job's `sort_key` is the time it finished. Repeating the time range on that column lets the database
        # read only that part of the index.
        conditions += job_conditions.in_time(sql, where, job.sort_key)
    if where.worker_id is not None:
        conditions.append(job.sort_key == where.worker_id)
    if _is_by_id(where):
        return _of_a_parent(sql, query, where).where(still_in(phase), *conditions)
    if _is_by_member(where, phase):
        is_member = job.member_status == const(_MEMBER_STATUS[phase])
        return sql.using(query, by_member).where(is_member, still_in(phase), *conditions)
    if _is_open_run(where, phase):
        return sql.using(query, by_run).where(job.run_status == const(RUN_OPEN), still_in(phase), *conditions)
    return sql.using(query, by_queue if _has_one_queue(where) else by_phase).where(indexed_phase(phase), *conditions)


def _of_a_parent(sql: Dialect, query: AnySelect, where: JobFilter) -> AnySelect:
    return sql.using(query, by_parent) if where.parent and not where.ids else query


def _sifted(where: JobFilter, read: Callable[[Any, int], Sequence[Any]], limit: int) -> Iterator[Any]:
    """Yields at least `limit` matching rows, if there are so many.

    `read(last, most)` returns up to `most` rows that follow the row `last`, or the first ones for None. If Python must
    check the filter too, any number of rows may fail it, so they are read page by page.
    """
    if not job_conditions.needs_sifting(where):
        yield from read(None, limit)
        return
    last = None
    while found := read(last, _SIFTED_AT_ONCE):
        yield from (row for row in found if job_conditions.passes(where, row))
        if len(found) < _SIFTED_AT_ONCE:
            return
        last = found[-1]


def _newest(conn: Connection, where: JobFilter, before: int | None, limit: int) -> Iterator[Any]:
    columns = select_jobs().add_columns(*job_conditions.sifted_columns(where))
    query = _of_a_parent(conn.sql, columns, where).where(*job_conditions.of(conn.sql, where))

    def read(last: Any, most: int) -> Sequence[Any]:
        below = last.id if last else before
        return conn.execute((query.where(job.id < below) if below else query).order_by(job.id.desc()).limit(most)).all()

    return _sifted(where, read, limit)


def _walk(
    conn: Connection, query: AnySelect, where: JobFilter, phase: str, after: Key | None, limit: int, *, backwards: bool
) -> Iterator[Any]:
    """Yields the next rows of one phase, in the order of an index."""
    column = _order_column(where, phase)
    query = query.add_columns(column.label("place"), *job_conditions.sifted_columns(where))
    if (matching := in_phase(conn.sql, query, where, phase)) is None:
        return iter(())
    ordered = matching.order_by(*((column.desc(), job.id.desc()) if backwards else (column, job.id)))

    def read(last: Any, most: int) -> Sequence[Any]:
        steps = [ordered]
        if key := (last.place, last.id) if last else after:
            # First the rest of this value, and then the next values. Not every planner can start an index scan from
            # one condition on both columns.
            value, id = key
            steps = [
                ordered.where(column == value, job.id < id if backwards else job.id > id),
                ordered.where(column < value if backwards else column > value),
            ]
        rows: list[Any] = []
        for step in steps:
            if len(rows) < most:
                rows += conn.execute(step.limit(most - len(rows)))
        return rows

    return _sifted(where, read, limit)


def keys(conn: Connection, where: JobFilter, phase: str, after: Key | None, limit: int) -> list[Key]:
    rows = _walk(conn, select(job.id), where, phase, after, limit, backwards=False)
    return [(row.place, row.id) for row in islice(rows, limit)]


def ends(conn: Connection, where: JobFilter, phase: str, count: int) -> list[Job]:
    """Returns the first and the last `count` matching jobs of a phase."""
    walks = (_walk(conn, select_jobs(), where, phase, None, count, backwards=way) for way in (False, True))
    return list({row.id: to_job(row) for rows in walks for row in islice(rows, count)}.values())


def _key_of(conn: Connection, shown: Job, where: JobFilter) -> Key:
    if _is_by_id(where):
        return shown.id, shown.id
    if where.batch and _is_by_member(where, shown.phase):
        return where.batch, shown.id
    moment = shown.perform_at if shown.phase == LATER else shown.finished_at
    if _has_one_queue(where) or not (moment or shown.worker_id):
        return shown.priority, shown.id
    if shown.phase == LATER and shown.waits_for:  # Its sort key changes while it waits for its twin.
        place = conn.scalar(select(job.sort_key).where(job.id == shown.id, still_in(LATER)))
        return place or to_micros(shown.perform_at), shown.id
    return to_micros(moment) if moment else shown.worker_id or 0, shown.id


def page(conn: Connection, where: JobFilter, limit: int, after: Job | None) -> list[Job]:
    """Returns running jobs, then waiting ones in their order, then finished ones, newest first.

    A filter with no state, queue or batch gives the newest jobs first.
    """
    narrowed = where.states or _has_one_queue(where) or where.worker_id or where.finished_since or where.finished_before
    if not (narrowed or where.batch):
        return [to_job(row) for row in islice(_newest(conn, where, after.id if after else None, limit), limit)]
    found: list[Job] = []
    for phase in ALL_PHASES[ALL_PHASES.index(after.phase) if after else 0 :]:
        if len(found) < limit and phase in (where.phases or ALL_PHASES):
            key = _key_of(conn, after, where) if after and after.phase == phase else None
            rows = _walk(conn, select_jobs(), where, phase, key, limit - len(found), backwards=phase in FINISHED)
            found += map(to_job, islice(rows, limit - len(found)))
    return found


def count(conn: Connection, where: JobFilter, cap: int | None, phases: Sequence[str] | None = None) -> Count:
    """Reads all phases in one statement where it can, or a job that moves on might be counted twice, or not at all."""
    phases = (where.phases or ALL_PHASES) if phases is None else phases
    if job_conditions.needs_sifting(where):
        ids = islice(_sifted_ids(conn, where, phases), None if cap is None else cap + 1)
        return Count.up_to(sum(1 for _ in ids), cap)
    parts = []
    for phase in phases:
        if (rows := in_phase(conn.sql, select(const(1).label("one")).select_from(jobs), where, phase)) is not None:
            parts.append(rows if cap is None else rows.order_by(_order_column(where, phase), job.id).limit(cap + 1))
    if not parts:
        return Count.up_to(0, cap)
    if cap is None:
        return Count(sum(conn.execute(union_all(*(one.with_only_columns(func.count()) for one in parts))).scalars()))
    found = union_all(*map(conn.sql.union_member, parts)).limit(cap + 1) if parts[1:] else parts[0]
    return Count.up_to(conn.scalar(select(func.count()).select_from(found.subquery())), cap)


def _sifted_ids(conn: Connection, where: JobFilter, phases: Sequence[str]) -> Iterator[int]:
    """This takes many statements, so it reads the phases in the order of a job's life, and skips jobs seen before."""
    unfinished = set()
    for phase in (one for one in (LATER, PARKED, READY, LOCKED, STARTED, *FINISHED) if one in phases):
        for row in _walk(conn, select(job.id), where, phase, None, _SIFTED_AT_ONCE, backwards=False):
            if row.id not in unfinished:
                yield row.id
            if phase not in FINISHED:
                unfinished.add(row.id)


def tally(
    conn: Connection, where: JobFilter, phases: Sequence[str], columns: Sequence[Label[Any]], cap: int | None
) -> Counter[tuple[Any, ...]]:
    """Counts the matching jobs by their phase and the values of `columns`. It stops at one more than `cap`."""
    counts: Counter[tuple[Any, ...]] = Counter()
    for phase in phases:
        rows = in_phase(conn.sql, select(*columns), where, phase)
        room = None if cap is None else cap + 1 - counts.total()
        if rows is None or room == 0:
            continue
        if job_conditions.needs_sifting(where):
            found = _walk(conn, select(*columns, job.id), where, phase, None, _SIFTED_AT_ONCE, backwards=False)
            counts.update((phase, *row[: len(columns)]) for row in islice(found, room))
        else:
            part = (rows if room is None else rows.order_by(_order_column(where, phase), job.id).limit(room)).subquery()
            for *values, number in conn.execute(select(*part.c, func.count()).group_by(*part.c)):
                counts[phase, *values] = number
    return counts


def children(conn: Connection, id: int) -> Children | None:
    query = conn.sql.using(select(job.id, job.phase), by_parent).where(job.parent_id == id).order_by(job.id)
    found = conn.execute(query.limit(_CHILDREN_COUNTED + 1)).all()
    if not found:
        return None
    ranked = sorted(found[:_CHILDREN_COUNTED], key=lambda row: _WORST_FIRST.index(row.phase))
    first = {one.id: one for one in get(conn, [row.id for row in ranked[:_CHILDREN_SHOWN]])}
    states: Counter[str] = Counter(state_of(row.phase) for row in ranked)
    shown = [first[row.id] for row in ranked[:_CHILDREN_SHOWN] if row.id in first]
    return Children(Count.up_to(len(found), _CHILDREN_COUNTED), dict(states), shown)


def oldest(conn: Connection, where: JobFilter, phase: str) -> datetime | None:
    """The earliest `perform_at` among the first thousand in line."""
    rows = in_phase(conn.sql, select(job.perform_at), where, phase)
    assert rows is not None
    front = rows.order_by(_order_column(where, phase), job.id).limit(1_000).subquery()
    return instant(conn.scalar(select(func.min(front.c.perform_at))))
