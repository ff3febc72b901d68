"""Moves the jobs of a sandbox through time."""

from sqlalchemy import update

from workhorse.core import transitions
from workhorse.core.expressions import job, still_in
from workhorse.core.queues.settle import announce_change
from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.states import LATER, WAITING
from workhorse.tables.schema import jobs, name_pauses, queue_budgets, queue_pauses


def skip(conn: Connection, micros: int) -> None:
    """Lets time pass at once. The clock stays as it is, and all that jobs wait for comes closer."""
    conn.execute(update(jobs).where(still_in(LATER)).values(sort_key=job.sort_key - micros))
    moments = {column: column - micros for column in (job.perform_at, job.expires_at, job.deadline)}
    conn.execute(update(jobs).where(still_in(*WAITING)).values(moments))
    budget = queue_budgets.c
    conn.execute(update(queue_budgets).values(next_at=budget.next_at - micros, wake_at=budget.wake_at - micros))
    for table in (queue_pauses, name_pauses):
        until = table.c.paused_until
        if conn.execute(update(table).where(until.is_not(None)).values(paused_until=until - micros)).rowcount:
            announce_change(conn, [])


def put_back(conn: Connection, claim: Claim) -> None:
    """Undoes a claim whose job has not begun."""
    conn.run(transitions.snooze, ids=[claim.id], fence=claim.number, pause=0, kind=None, message=None)
