"""The deleting itself, for both the leader's duty and the built-in job.

Each function is a generator that commits one short transaction and then yields how many jobs that has deleted. The
caller decides how long to rest in between, and may stop at any point.
"""

from collections.abc import Iterator

from workhorse.batches import batch_rows
from workhorse.core import action_log, job_queries
from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.keys import stray_keys
from workhorse.model.filters import JobFilter
from workhorse.ops import job_actions

# Seconds
_EMPTY_BATCHES_STAY = 86_400
_ACTIONS_STAY = 365 * 86_400


def delete_jobs(database: Database, where: JobFilter) -> Iterator[int]:
    """Deletes the matching jobs with their logs, results, keys and batches, except those that are still needed."""
    for phase in where.phases:
        after = None
        while keys := database.read(job_queries.keys, where, phase, after, BATCH):
            after = keys[-1]
            yield database.write(_delete_unless_needed, [id for _, id in keys], phase)


def _delete_unless_needed(conn: Connection, ids: list[int], phase: str) -> int:
    """Spares a failed job that holds an ordered queue, which would go on unasked, and members that `then` may read.

    It passes over a job that somebody has locked, so that it never waits for an operator or an application.
    """
    found = [one for one in job_actions.lock(conn, ids, wait=False) if one.phase == phase and one.slot is None]
    in_use = batch_rows.in_use(conn, {one.batch_id for one in found if one.batch_id})
    unneeded = [one for one in found if one.batch_id not in in_use]
    return len(unneeded) - len(job_actions.apply(conn, "delete", unneeded, "clean-up"))


def delete_leftovers(database: Database, age: float) -> Iterator[int]:
    """Deletes the rows that no job's deletion takes along. It reads all keys and batches, so call it seldom."""
    for table in stray_keys.TABLES:
        name = None
        while name := database.write(stray_keys.remove_some, table, name):
            yield 0
    id = None
    while id := database.write(batch_rows.prune_empty, min(age, _EMPTY_BATCHES_STAY), id):
        yield 0


def delete_actions(database: Database, age: float) -> Iterator[int]:
    """Deletes the entries of the action log that are older than a year, and than `age`."""
    while database.write(action_log.prune, max(age, _ACTIONS_STAY)):
        yield 0
