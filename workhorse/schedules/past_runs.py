"""The history of schedules: finished runs and missed occurrences. It outlives the jobs.

A schedule's latest entries stay as they are. Older ones are merged by hour and outcome, so its rows are bounded.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Select, bindparam, case, delete, exists, func, insert, select, update

from workhorse.core.expressions import job
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.history.records import MADE_UP, MISSED, NOT_FIRED, OUTAGE, Dropped, Run
from workhorse.model.states import EXPIRED, SUCCEEDED, state_of
from workhorse.model.text import MAX_NAME, storable
from workhorse.model.times import MINUTE, SECOND, from_micros, to_micros
from workhorse.schedules.declaration import ScheduleDeclaration
from workhorse.tables import rows
from workhorse.tables.schema import RUN_ENDED, RUN_OPEN, by_look, by_outcome, by_run, const, past_runs, schedules

row = past_runs.c

KEPT_APART = 200
_HOUR = 60 * MINUTE
# A timeline with more entries than this has them merged into so many slices of time.
_MOST_ENTRIES, _SLICES = 5_000, 100
_MOST_DROPPED = 5_000
_LATEST_LOOKED_AT = 100
# What `_record` takes, in its order. `JOB_COLUMNS` are the same of a job's row.
_ENTRY = ("schedule", "occurrence", "outcome", "job_id", "started_at", "finished_at", "reason")
_COLUMNS = (*(row[name] for name in _ENTRY), row.duration, row.amount, row.last_occurrence)
_FAULTS = (OUTAGE, NOT_FIRED)
_IS_A_FAULT = (row.outcome == MISSED, row.reason.in_(_FAULTS))
JOB_COLUMNS = (job.schedule, job.occurrence, job.phase, job.id, job.started_at, job.finished_at, job.error)


def of_job(found: Sequence[Any]) -> Run:
    """Returns the run of a job that was read with `JOB_COLUMNS`."""
    key, occurrence, phase, id, started_at, finished_at, error = found
    took = finished_at - started_at if started_at and finished_at else None
    reason = storable(error, MAX_NAME) if error and phase != "succeeded" else None
    return _record((key, occurrence or 0, state_of(phase), id, started_at, finished_at, reason, took, 1, None))


def _record(found: Sequence[Any]) -> Run:
    key, occurrence, outcome, job_id, started_at, finished_at, reason, took, amount, last = found
    times = rows.instant(started_at), rows.instant(finished_at), None if took is None else took / SECOND
    last_occurrence = rows.instant(last) if amount > 1 else None
    return Run(key, from_micros(occurrence), outcome, job_id, *times, reason, int(amount), last_occurrence)


def add(conn: Connection, runs: Sequence[Run], *, noted_at: int | None = None, is_merged: bool = False) -> None:
    """Without `noted_at`, each entry is as old as its end."""

    def values(run: Run) -> dict[str, Any]:
        entry = {name: getattr(run, name) for name in _ENTRY} | {
            "last_occurrence": run.last_occurrence or run.occurrence
        }
        entry = {name: to_micros(value) if isinstance(value, datetime) else value for name, value in entry.items()}
        took = None if run.duration is None else round(run.duration * SECOND)
        at = noted_at or entry["finished_at"] or entry["last_occurrence"]
        return entry | {"duration": took, "amount": run.count, "noted_at": at, "is_merged": int(is_merged)}

    if runs:
        conn.execute(insert(past_runs).inline(), [values(run) for run in runs])


def add_invented(conn: Connection, runs: Sequence[Run]) -> None:
    """Adds runs that no worker wrote, and makes the rows of schedules that have never run agree with them."""
    add(conn, runs)
    for key in {run.schedule for run in runs}:
        own = sorted((run for run in runs if run.schedule == key), key=lambda run: run.occurrence)
        ended = [(run.outcome, to_micros(run.finished_at)) for run in own if run.started_at and run.finished_at]
        values = {
            "recent": "".join(outcome[0] for outcome, _ in ended)[-MAX_NAME:] or None,
            "last_finished_at": max((at for _, at in ended), default=None),
            "last_success_at": max((at for outcome, at in ended if outcome == SUCCEEDED), default=None),
            "last_dropped": next((f"missed a run: {run.reason}" for run in own if run.outcome == MISSED), None),
        }
        never_run = update(schedules).where(schedules.c.name == key, schedules.c.last_finished_at.is_(None))
        conn.execute(never_run.values(values))


def note_made_up(conn: Connection, key: str, occurrence: datetime, job_id: int, *, since: datetime) -> None:
    """Marks a missed occurrence. An entry for several is marked by the last, if those `since` cover it."""
    covered = (row.occurrence >= to_micros(since), row.last_occurrence <= to_micros(occurrence))
    missed = update(past_runs).where(row.schedule == key, row.outcome == MISSED, *covered)
    conn.execute(missed.values(outcome=MADE_UP, job_id=job_id))


def occurrences(conn: Connection, key: str, first: datetime, last: datetime, most: int) -> list[datetime]:
    within = (row.schedule == key, row.occurrence.between(to_micros(first), to_micros(last)))
    query = select(row.occurrence).where(*within).distinct().order_by(row.occurrence).limit(most)
    return [from_micros(one) for one in conn.execute(query).scalars()]


def latest(conn: Connection, key: str, limit: int) -> list[Run]:
    """Newest first. A run that made up an old occurrence is as new as its end."""
    query = select(*_COLUMNS).where(row.schedule == key)
    newest = query.order_by(func.coalesce(row.finished_at, row.last_occurrence).desc(), row.id.desc())
    unrecorded = _unrecorded(conn, job.schedule == key, most=max(limit, BATCH))
    return [*unrecorded[::-1], *map(_record, conn.execute(newest.limit(limit)))][:limit]


def with_jitter(runs: list[Run], declared: ScheduleDeclaration) -> list[Run]:
    """Adds each run's jitter, which is not stored, since its occurrence decides it."""
    if not declared.jitter:
        return runs
    delays = (declared.delay(run.schedule, run.occurrence).total_seconds() for run in runs)
    return [msgspec.structs.replace(run, jitter=delay) for run, delay in zip(runs, delays, strict=True)]


def _unrecorded(conn: Connection, *where: Any, most: int = BATCH) -> list[Run]:
    """Returns the runs that have no entry yet. Only such jobs are in the index that it reads."""
    query = select(*JOB_COLUMNS).where(job.run_status.in_([const(RUN_OPEN), const(RUN_ENDED)]), *where)
    found = conn.execute(conn.sql.using(query, by_run).limit(most))
    return sorted(map(of_job, found), key=lambda run: run.job_id or 0)


def between(conn: Connection, keys: Sequence[str], start: int, end: int) -> dict[str, list[Run]]:
    """Returns the runs that touch this range, by occurrence, for each of up to a batch of schedules."""
    unrecorded = _unrecorded(conn, job.schedule.in_(keys), job.occurrence <= end) if start <= rows.now(conn) else []
    where = (row.schedule.in_(keys), row.occurrence <= end, (row.finished_at >= start) | (row.last_occurrence >= start))
    found = conn.execute(select(*_COLUMNS).where(*where).limit(_MOST_ENTRIES + 1)).all()
    if len(found) > _MOST_ENTRIES:
        found = conn.execute(_merged(max((end - start) // _SLICES, 1)).where(*where)).all()
    runs = [_record(one) for one in found]
    recorded = {(run.job_id, run.started_at) for run in runs if run.finished_at}  # Some have ended meanwhile.
    by_key = defaultdict(list)
    for run in runs + [run for run in unrecorded if (run.job_id, run.started_at) not in recorded]:
        by_key[run.schedule].append(run)
    return {key: sorted(some, key=lambda run: (run.occurrence, run.outcome != MADE_UP)) for key, some in by_key.items()}


def _merged(width: int) -> Select[*tuple[Any, ...]]:
    """Selects one entry for each schedule, outcome and slice of time. An entry that is alone there stays the same."""
    times = (func.min(row.started_at), func.max(row.finished_at))
    entry = (row.schedule, func.min(row.occurrence), row.outcome, func.max(row.job_id), *times, func.max(row.reason))
    sums = (func.max(row.duration), func.sum(row.amount), func.max(row.last_occurrence))
    why_missed = case((row.outcome == const(MISSED), row.reason))  # Errors are not kept apart, as each may differ.
    slice_start = row.occurrence - row.occurrence % const(width)
    return select(*entry, *sums).group_by(row.schedule, row.outcome, why_missed, slice_start)


def dropped(conn: Connection, within: float) -> list[Dropped]:
    """Returns what was dropped in the last so many seconds and not made up, other than by a pause or a slow run."""
    now = rows.now(conn)
    is_recent = row.noted_at.between(now - round(within * SECOND), now)  # Later ones stem from a clock that was ahead.
    columns = (row.schedule, row.reason, row.amount, row.occurrence, row.last_occurrence, row.noted_at)
    newest = _newest(conn, select(*columns).where(is_recent, row.reason.in_(_FAULTS)), MISSED)
    entry = newest.limit(_MOST_DROPPED).subquery().c
    times = (func.min(entry.occurrence), func.max(entry.last_occurrence), func.max(entry.noted_at))
    query = select(entry.schedule, entry.reason, func.sum(entry.amount), *times).group_by(entry.schedule, entry.reason)
    found = sorted(conn.execute(query))
    return [Dropped(key, why, int(count), *map(from_micros, moments)) for key, why, count, *moments in found]


def lately_expired(conn: Connection, most: int) -> list[str]:
    """Returns the schedules of the latest runs that have expired."""
    return list(conn.execute(_newest(conn, select(row.schedule), EXPIRED).limit(most)).scalars())


def _newest(conn: Connection, query: Select[*tuple[Any, ...]], outcome: str) -> Select[*tuple[Any, ...]]:
    # No entry has the second outcome. With only one, PostgreSQL would go back through all entries by their time.
    query = query.where(row.outcome.in_([outcome, "never"])).order_by(row.outcome.desc(), row.noted_at.desc())
    return conn.sql.using(query, by_outcome)


def missed_since_last_run(conn: Connection, keys: Sequence[str]) -> set[str]:
    """Returns those of the schedules that `dropped` would list for an occurrence after their last run."""
    schedule = schedules.c
    since = exists().where(row.schedule == schedule.name, row.occurrence > func.coalesce(schedule.last_finished_at, 0))
    query = select(schedule.name).where(since.where(*_IS_A_FAULT, row.noted_at <= conn.sql.now))
    return {key for batch in batches(keys) for key in conn.execute(query.where(schedule.name.in_(batch))).scalars()}


def crowded(conn: Connection) -> list[str]:
    """Returns the schedules that have enough entries to merge.

    Of those that were set at run time, it looks only at the ones with the latest entries, since these run most often.
    """
    declared = conn.sql.using(select(schedules.c.name).where(schedules.c.look_at.is_(None)), by_look)
    latest = select(row.schedule).order_by(row.id.desc()).limit(_LATEST_LOOKED_AT)
    keys = sorted({key for query in (declared, latest) for key in conn.execute(query).scalars()})
    # With a list of keys and stale statistics, PostgreSQL would go through the entries of all schedules.
    return [key for key in keys if conn.rows(_count_apart, key=key)[0][0] > KEPT_APART * 3 // 2]


def _count_apart(sql: Dialect) -> Any:
    return select(func.count()).where(
        row.is_merged == const(0), row.schedule == bindparam("key", type_=row.schedule.type)
    )


def merge_old(conn: Connection, key: str) -> bool:
    """Merges a batch of the oldest entries, and returns whether it was full. The caller holds the schedule's lock."""
    apart = select(row.id).where(row.is_merged == 0, row.schedule == key).order_by(row.id)
    if not (ids := conn.execute(apart.limit(BATCH + KEPT_APART)).scalars().all()[:-KEPT_APART]):
        return False
    first, last = conn.execute(select(func.min(row.occurrence), func.max(row.occurrence)).where(row.id.in_(ids))).one()
    is_in_those_hours = row.occurrence.between(first - first % _HOUR, last)
    old = (row.schedule == key, is_in_those_hours, (row.is_merged == 1) | (row.id <= ids[-1]))
    merged = [_record(one) for one in conn.execute(_merged(_HOUR).where(*old))]
    conn.execute(delete(past_runs).where(*old))
    add(conn, merged, is_merged=True)
    return len(ids) == BATCH


def prune(conn: Connection, before: int) -> None:
    old = conn.execute(select(row.id).where(row.noted_at < before).limit(10 * BATCH)).scalars().all()
    for ids in batches(old):
        conn.execute(delete(past_runs).where(row.id.in_(ids)))
