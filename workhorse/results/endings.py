"""Whether jobs have ended, and how. Callers of `wait` poll with these queries, so waiting costs a worker nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from workhorse.core import job_queries
from workhorse.core.expressions import job, still_in
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Job
from workhorse.model.states import HELD, SUCCEEDED, WAITING
from workhorse.tables.schema import jobs, results


class Standing(NamedTuple):
    name: str
    phase: str
    result: str | None  # The stored JSON, if it has succeeded with one.
    failed: Job | None  # The whole job, if it has ended in any other way.

    @property
    def has_ended(self) -> bool:
        return self.phase == SUCCEEDED or self.failed is not None


def _unfinished(sql: Dialect) -> Any:
    return select(job.id).where(sql.among(job.id, "ids"), still_in(*WAITING, *HELD))


def unfinished(conn: Connection, ids: Sequence[int]) -> set[int]:
    return {id for batch in batches(ids) for (id,) in conn.rows(_unfinished, ids=batch)}


def _standings(sql: Dialect) -> Any:
    its_own = (results.c.job_id == job.id) & (results.c.claim == job.claim) & still_in(SUCCEEDED)
    columns = select(job.id, job.name, job.phase, results.c.result)
    return columns.select_from(jobs.outerjoin(results, its_own)).where(sql.among(job.id, "ids"))


def standings(conn: Connection, ids: Sequence[int]) -> dict[int, Standing]:
    """Returns where each job stands, by id. One that does not exist is left out."""
    rows = [row for batch in batches(ids) for row in conn.rows(_standings, ids=batch)]
    unsuccessful = {id: phase for id, _, phase, _ in rows if phase not in (*WAITING, *HELD, SUCCEEDED)}
    # A job that was reset between the two reads has not ended.
    failed = {
        one.id: one for one in job_queries.get(conn, unsuccessful, whole=True) if one.phase == unsuccessful[one.id]
    }
    return {id: Standing(name, phase, result, failed.get(id)) for id, name, phase, result in rows}


def queue_of(conn: Connection, id: int) -> str | None:
    return conn.scalar(select(job.queue).where(job.id == id))  # type: ignore[no-any-return]
