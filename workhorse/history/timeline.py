"""Puts the past and the future of schedules together, and keeps the stored past small."""

from datetime import datetime

from workhorse.db.connection import Connection, batches
from workhorse.history import activity, deploys, outages, summaries
from workhorse.history.records import Run, Timeline, Track
from workhorse.model.errors import InvalidInput
from workhorse.model.times import from_micros, to_micros
from workhorse.schedules import catch_up, notable, past_runs, schedule_rows
from workhorse.schedules.records import Schedule
from workhorse.tables import rows

# Finding an occurrence is slow, so the schedules share a budget. Each gets between these two numbers.
_COMING_IN_ALL, _FEWEST_COMING, _MOST_COMING = 2_000, 4, 200
_MOST_SET_AT_RUN_TIME = 50


def read(conn: Connection, start: datetime, end: datetime, match: str | None = None) -> Timeline:
    now, span = from_micros(rows.now(conn)), (to_micros(start), to_micros(end))
    runs, schedules = dict[str, list[Run]](), notable.read(conn, others=_MOST_SET_AT_RUN_TIME, match=match)
    for keys in batches([one.key for one in schedules]):
        runs |= past_runs.between(conn, keys, *span)
    active = [one for one in schedules if not (one.pause or one.removed_at or one.damage)]
    alike = {(one.declaration.timing, one.next_at): one for one in active}
    most = min(max(_COMING_IN_ALL // max(len(alike), 1), _FEWEST_COMING), _MOST_COMING)
    by_timing = {timing: _coming(one, start, end, now, most) for timing, one in alike.items()}
    coming = {one.key: by_timing[one.declaration.timing, one.next_at] for one in active}
    runs |= {one.key: past_runs.with_jitter(runs[one.key], one.declaration) for one in schedules if one.key in runs}
    tracks = [
        Track(one.key, runs.get(one.key, []), coming.get(one.key, []), one.declaration.timezone, one.pause)
        for one in schedules
        if one.key in runs or not one.retired
    ]
    first_start = deploys.first_start(conn)
    workers_from = None if first_start is None else max(from_micros(first_start), start)
    return Timeline(start, end, now, tracks, outages.between(conn, *span), deploys.between(conn, *span), workers_from)


def _coming(schedule: Schedule, start: datetime, end: datetime, now: datetime, most: int) -> list[datetime]:
    # An interval counts from the end of the last run, so at most one occurrence can be overdue.
    declared, next_at = schedule.declaration, schedule.next_at
    try:
        if declared.every and next_at < now:
            overdue = [next_at] if start <= next_at <= end and not schedule.open_runs else []
            return overdue + catch_up.coming(declared, catch_up.upcoming(declared, now), start, end, most)
        return catch_up.coming(declared, next_at, start, end, most)
    except InvalidInput:
        return []  # This host cannot read its expression or zone.


def tidy(conn: Connection) -> None:
    activity.fold_old(conn)
    long_ago = rows.now(conn) - summaries.KEPT
    for table in (deploys, outages, past_runs):
        table.prune(conn, long_ago)


def merge_crowded(conn: Connection, key: str) -> bool:
    """Returns whether there may be more to merge."""
    return any(past_runs.merge_old(conn, key) for _ in schedule_rows.lock(conn, [key], wait=False))
