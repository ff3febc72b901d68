"""Samples of the latest jobs, which tell how fast work comes and goes. Each reads a bounded stretch of an index."""

from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from workhorse.core.expressions import indexed_phase, job, most
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.states import PARKED, READY
from workhorse.tables.schema import by_phase, by_queue

SAMPLE = 2_000


class Passage(NamedTuple):
    """A job's way through its queue, in microseconds."""

    queue: str | None
    perform_at: int
    locked_at: int | None
    finished_at: int | None


def _latest(sql: Dialect, phase: str, has_queue: bool) -> Any:
    query = select(*(job[name] for name in Passage._fields)).where(indexed_phase(phase)).limit(most())
    if has_queue:
        query = query.where(job.queue == bindparam("queue")).order_by(job.priority.desc(), job.id.desc())
        return sql.using(query, by_queue)
    return sql.using(query.order_by(job.sort_key.desc(), job.id.desc()), by_phase)


def latest(conn: Connection, phase: str, queue: str | None = None) -> list[Passage]:
    """Returns the last jobs of a phase, in one queue or among all jobs."""
    named = {"queue": queue} if queue else {}
    return list(map(Passage._make, conn.rows((_latest, phase, bool(queue)), most=SAMPLE, **named)))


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
