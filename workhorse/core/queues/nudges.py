"""Notes that a queue needs settling. One commits with the change that calls for it, so none is lost."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Integer, bindparam, delete, func, insert, literal_column, select

from workhorse.core.expressions import indexed_phase, job, most
from workhorse.core.turns import LAST_PRIORITY
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.states import PARKED
from workhorse.tables.schema import by_queue, const, nudges

# Nudges are served in the order of their priority. With this one, a queue that was already running does not wait
# behind the nudges of a flood of enqueues.
URGENT = -(2**31)

nudge = nudges.c


def insert_one(sql: Dialect) -> Any:
    return insert(nudges).inline().values(priority=bindparam("urgency", type_=Integer()), queue=bindparam("of_queue"))


def add(conn: Connection, queues: Collection[str], priority: int = URGENT) -> None:
    if len(queues) > 1 and conn.sql.each("queues") is not None:
        conn.run((insert_for_next_jobs, True), urgency=priority, queues=list(queues))
    else:
        for queue in queues:
            conn.run(insert_one, urgency=priority, of_queue=queue)


def insert_for_next_jobs(sql: Dialect, is_priority_known: bool) -> Any:
    """A nudge for each of the `queues`, as urgent as its first parked job."""
    source: Any = sql.each("queues")
    queue: Any = bindparam("of_queue", type_=nudge.queue.type) if source is None else literal_column("value")
    first = sql.using(select(job.priority), by_queue).where(indexed_phase(PARKED), job.queue == queue)
    found = func.coalesce(first.order_by(job.priority, job.id).limit(1).scalar_subquery(), const(LAST_PRIORITY))
    rows = select(bindparam("urgency", type_=Integer()) if is_priority_known else found, queue)
    return (
        insert(nudges).inline().from_select(["priority", "queue"], rows if source is None else rows.select_from(source))
    )


def add_for_next_job(conn: Connection, queues: Collection[str], priority: int | None) -> None:
    """Nudges queues in which a job has ended, each with the priority of its next job. None has that looked up.

    A guarded claim yields to any more urgent nudge, so an URGENT one would stop all claims until the next poll.
    """
    if priority is not None:
        add(conn, queues, priority)
    elif conn.sql.each("queues") is not None:
        conn.run((insert_for_next_jobs, False), queues=list(queues))
    else:
        for queue in queues:
            conn.run((insert_for_next_jobs, False), of_queue=queue)


def _first(sql: Dialect) -> Any:
    return select(nudges.c.id, nudges.c.queue).order_by(nudges.c.priority, nudges.c.id).limit(most())


def first(conn: Connection, count: int) -> dict[int, str]:
    """Returns the queues of the most urgent nudges, by the nudges' ids.

    It locks nothing, since a nudge is removed only by whoever has its queue's lock.
    """
    return dict(conn.rows(_first, most=count))


def _delete(sql: Dialect) -> Any:
    return delete(nudges).where(sql.among(nudges.c.id, "ids"))


def send_to_the_back(conn: Connection, noted: dict[int, str]) -> None:
    """Replaces the nudges of queues that cannot be settled for now by one each, of the last priority."""
    remove(conn, list(noted))
    add(conn, set(noted.values()), LAST_PRIORITY)


def remove(conn: Connection, ids: list[int]) -> None:
    for batch in batches(ids):
        conn.run(_delete, ids=batch)
