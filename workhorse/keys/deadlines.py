"""A waiting job that stands in for a fresh enqueue of its key must not expire sooner than that enqueue would have."""

from typing import Any

from sqlalchemy import ColumnElement, case, null, update

from workhorse.core.expressions import job, number, still_in
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.options import JobOptions
from workhorse.model.states import LATER, WAITING
from workhorse.tables.schema import const, jobs


def times_of(fresh: JobOptions) -> dict[str, int]:
    """Returns the parameters for `lasting`. Their names are all that its SQL depends on."""
    names = ("perform_at", "delay", "expires_at" if fresh.expires_at is not None else "expires_after")
    times = {f"fresh_{name}": getattr(fresh, name) for name in names if getattr(fresh, name) is not None}
    return times if f"fresh_{names[-1]}" in times else {}


def lasting(sql: Dialect, times: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Returns the assignments that give a job the later of the two deadlines, or none if either has none.

    Keep their order, since MySQL lets an assignment see those before it.
    """
    if not times:
        return [("deadline", null()), ("expires_at", null())]
    start: ColumnElement[int] = number("fresh_perform_at") if "fresh_perform_at" in times else sql.now
    if "fresh_delay" in times:
        start = start + number("fresh_delay")
    sooner = []
    if "fresh_expires_at" in times:
        end = number("fresh_expires_at")
        # A job that would fall due only after both deadlines, as for a late retry, takes the fresh enqueue's time.
        is_too_late = still_in(LATER) & (job.perform_at >= job.deadline) & (job.perform_at >= end)
        sooner = [(name, case((is_too_late, start), else_=job[name])) for name in ("sort_key", "perform_at")]
    else:
        end = case((job.perform_at > start, job.perform_at), else_=start) + number("fresh_expires_after")
    return [*sooner, *((name, case((job[name] < end, end), else_=job[name])) for name in ("deadline", "expires_at"))]


def _extend(sql: Dialect, times: tuple[str, ...]) -> Any:
    is_in_time = job.deadline.is_(None) | (job.deadline + const(0) > sql.now)
    twin = update(jobs).where(job.id == number("twin"), still_in(*WAITING), is_in_time)
    return sql.past_snapshot(twin.ordered_values(*lasting(sql, times)))


def extend(conn: Connection, twin: int, fresh: JobOptions) -> bool:
    """Returns False if the twin no longer waits, or its deadline has passed."""
    times = times_of(fresh)
    return conn.run((_extend, tuple(times)), twin=twin, **times) > 0
