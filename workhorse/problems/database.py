"""What wears the database down: an old transaction, and jobs that nothing deletes."""

from collections.abc import Iterator
from datetime import timedelta

from sqlalchemy import text

from workhorse.cleanup import problems as cleanup
from workhorse.core import job_queries
from workhorse.model.filters import JobFilter
from workhorse.model.times import brief
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView

# Fewer jobs than this slow nothing down.
_MANY = 1_000


def find(view: SystemView) -> Iterator[Problem]:
    yield from _old_transaction(view)
    yield from cleanup.find(view)


def _old_transaction(view: SystemView) -> Iterator[Problem]:
    query = view.conn.sql.oldest_transaction_sql
    for session, user, program, state, seconds in view.conn.execute(text(query)).all() if query else ():
        since = view.now - timedelta(seconds=seconds)
        done = JobFilter(states=("finished",), finished_since=since)
        if seconds <= 2 * view.max_wait(None) or not job_queries.count(view.conn, done, _MANY).capped:
            continue
        owners = (job for job in view.held if job.id in view.stacks and str(session) in view.stacks[job.id].sessions)
        job = next(owners, None)
        who = f"#{job.id} {job.name}" if job else f"session {session} of {user}" + (f" ({program})" if program else "")
        yield Problem.of(
            "old_transaction",
            session,
            f"{who} has kept a transaction open for {brief(seconds)}",
            f"PostgreSQL cannot clean up behind finished jobs meanwhile, so the queue gets slower. It is {state}.",
            f"Let it commit, or end it on the server: SELECT pg_terminate_backend({session}).",
            since=since,
            job=job,
        )
