"""What wears the database down: an old transaction, and jobs that nothing deletes."""

from collections.abc import Iterator
from datetime import timedelta

from sqlalchemy import text

from workhorse.core import job_queries
from workhorse.model.filters import JobFilter
from workhorse.model.states import SUCCEEDED
from workhorse.model.times import brief
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command_for
from workhorse.problems.view import SystemView

# Fewer jobs than this slow nothing down.
_MANY = 1_000
_OLD = JobFilter(states=(SUCCEEDED,), until="30d")
_CLEAN_UP = "cleanup_succeeded_jobs"


def find(view: SystemView) -> Iterator[Problem]:
    yield from _old_transaction(view)
    yield from _no_cleanup(view)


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


def _no_cleanup(view: SystemView) -> Iterator[Problem]:
    if any(one.declaration.job.endswith(_CLEAN_UP) and not one.retired for one in view.schedules):
        return
    if (old := job_queries.count(view.conn, _OLD, _MANY)).capped:
        schedule = f"Schedule workhorse.builtin.{_CLEAN_UP}"
        yield Problem.of(
            "no_cleanup",
            "jobs",
            f"{old} succeeded jobs are older than 30 days, and no clean-up is scheduled",
            "Finished jobs stay until something deletes them, so the tables keep growing.",
            f"{schedule}, or delete them once with {command_for('delete', _OLD)}.",
            console_remedy=f"{schedule}.",
        )
