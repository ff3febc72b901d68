"""Looks through all jobs, the newest first, for those that no index can find.

Each step is one statement over a short stretch of ids. So nothing runs on the server between two steps, and a search
is stopped by not taking the next.
"""

from typing import NamedTuple

import msgspec
from sqlalchemy import func, select

from workhorse.core import job_conditions, job_queries
from workhorse.core.expressions import job, still_in
from workhorse.db.connection import Connection
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.model.states import FINISHED, HELD
from workhorse.model.times import to_micros

STRETCH = 10_000
_MOST_FOUND = 500  # A step ends early with this many rows.


class Stretch(NamedTuple):
    found: list[Job]
    next_id: int | None  # The newest job that is still to be looked at.


def oldest_id(conn: Connection) -> int:
    return int(conn.scalar(select(func.min(job.id))) or 0)


def newest_id(conn: Connection, below: int | None) -> int | None:
    """Returns the highest id below `below`, so that a search skips stretches whose jobs were all deleted."""
    newest: int | None = conn.scalar(select(func.max(job.id)).where(*([] if below is None else [job.id < below])))
    return newest


def by_id(conn: Connection, where: JobFilter) -> list[Job]:
    """Returns the job whose id the filter is about, which need not wait until the search has come down to it."""
    id = job_conditions.id_meant(where) or (job_queries.id_of(conn, where.about) if where.about else None)
    if id is None or (where.ids and id not in where.ids):
        return []
    return job_queries.page(conn, msgspec.structs.replace(where, ids=(id,)), 1, None)


def step(conn: Connection, where: JobFilter, first_id: int) -> Stretch:
    last_id = first_id - STRETCH + 1
    query = job_queries.select_jobs().add_columns(*job_conditions.sifted_columns(where))
    query = query.where(job.id.between(last_id, first_id), *job_conditions.of(conn.sql, where))
    if where.phases:
        query = query.where(still_in(*where.phases))
    if where.worker_id is not None:
        query = query.where(still_in(*HELD), job.sort_key == where.worker_id)
    if where.finished_since:
        query = query.where(still_in(*FINISHED), job.finished_at >= to_micros(where.finished_since))
    if where.finished_before:
        query = query.where(still_in(*FINISHED), job.finished_at <= to_micros(where.finished_before))
    rows = conn.execute(query.order_by(job.id.desc()).limit(_MOST_FOUND)).all()
    found = [job_queries.to_job(row) for row in rows if job_conditions.passes(where, row)]
    return Stretch(found, newest_id(conn, rows[-1].id if len(rows) == _MOST_FOUND else last_id))
