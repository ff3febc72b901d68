"""The schedules that checks and screens show. Those set at run time can be too many to read, so they are chosen."""

from collections.abc import Iterable
from itertools import islice

from sqlalchemy import select

from workhorse.core.expressions import job
from workhorse.db.connection import Connection
from workhorse.schedules import past_runs, runs, schedule_rows
from workhorse.schedules.records import Schedule
from workhorse.schedules.schedule_rows import FAILING, PAUSED_FOR_GOOD, row
from workhorse.tables.schema import RUN_OPEN, by_check, by_run, const

MOST_OF_A_KIND = 10
_MOST_ASKED_FOR = 200


def read(conn: Connection, *, others: int = 0, match: str | None = None, also: Iterable[str] = ()) -> list[Schedule]:
    """Returns every declared schedule, some of the rest that may have a problem, and the first `others`, by key."""
    found = {one.key: one for one in schedule_rows.declared(conn)}
    if runs.outlook(conn)[1] is not None:
        keys = {*_in_doubt(conn), *islice((key for key in also if key not in found), _MOST_ASKED_FOR)}
        if others:
            first = select(row.name).where(row.look_at + const(0) >= const(0)).order_by(row.name).limit(others)
            first = first.where(row.name.icontains(match, autoescape=True)) if match else first
            keys.update(conn.execute(first).scalars())
        found |= {one.key: one for one in schedule_rows.some(conn, keys - found.keys())}
    return [one for key, one in sorted(found.items()) if (match or "").lower() in key.lower()]


def _in_doubt(conn: Connection) -> list[str]:
    """Each kind of trouble is read apart, so that many of one kind hide no other."""
    in_order = conn.sql.using(select(row.name), by_check).order_by(row.check_at, row.name)
    queries = (
        in_order.where(row.check_at == FAILING),
        in_order.where(row.check_at == PAUSED_FOR_GOOD),
        in_order.where(row.check_at > FAILING, row.check_at <= conn.sql.now),
        conn.sql.using(select(job.schedule), by_run).where(job.run_status == const(RUN_OPEN)).order_by(job.schedule),
    )
    return [
        *(key for query in queries for key in conn.execute(query.limit(MOST_OF_A_KIND)).scalars()),
        *runs.to_look_at(conn, 0, 0, MOST_OF_A_KIND),
        *past_runs.lately_expired(conn, MOST_OF_A_KIND),
    ]
