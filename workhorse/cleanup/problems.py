"""Upgraded tables, in which finished jobs pile up until the user says how long to keep them."""

from collections.abc import Iterator

from workhorse.cleanup import retention
from workhorse.core import job_queries
from workhorse.model.filters import JobFilter
from workhorse.model.states import CANCELLED, SUCCEEDED
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView

_MANY = 1_000  # Fewer jobs than this slow nothing down.


def find(view: SystemView) -> Iterator[Problem]:
    if not job_queries.count(view.conn, JobFilter(states=(SUCCEEDED, CANCELLED), until="30d"), _MANY).capped:
        return  # This is the usual case, and takes less reading than what follows.
    keep = retention.read(view.conn)
    if not (keep.lacks_setting and keep.states):
        return
    if (old := job_queries.count(view.conn, JobFilter(states=keep.states, until="30d"), _MANY)).capped:
        yield Problem.of(
            "no_cleanup",
            "jobs",
            f"{old} finished jobs are older than 30 days, and nothing deletes them",
            "These tables come from an earlier version, so jobs stay until every application sets keep_finished.",
            'Set keep_finished = "30d" in workhorse.toml or in Workhorse(), and restart the workers. '
            'To keep them all, set it to "forever".',
        )
