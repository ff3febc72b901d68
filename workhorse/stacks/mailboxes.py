"""Stacks on their way from a worker to an operator, and requests for them on the way back."""

from collections.abc import Collection, Iterable

from workhorse.core import job_queries
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Job
from workhorse.model.states import HELD
from workhorse.model.times import SECOND
from workhorse.stacks.records import ABANDONED, Key, Stack
from workhorse.stacks.stack_files import StackFiles
from workhorse.stacks.stack_rows import StackRows
from workhorse.tables import rows

_STALE_AFTER = 300 * SECOND  # A worker that lives renews its stacks far more often.


def mailbox(sql: Dialect) -> StackFiles | StackRows:
    """Returns where stacks are kept. With SQLite that is beside the database, whose write lock a hung job may hold."""
    return StackFiles(sql.side_folder / "stacks") if sql.side_folder else StackRows()


def key_of(job: Job) -> Key:
    return job.id, job.claim if job.phase in HELD else ABANDONED


def latest(conn: Connection, jobs: Iterable[Job]) -> dict[int, Stack]:
    """Returns, by job id, the stacks that workers have written for these jobs. It asks for none."""
    return _by_id(conn, [key_of(job) for job in jobs])


def of_abandoned(conn: Connection, job_ids: Collection[int]) -> dict[int, Stack]:
    """Returns the stacks of the threads that go on after these jobs were taken from them."""
    return _by_id(conn, [(id, ABANDONED) for id in job_ids])


def _by_id(conn: Connection, keys: list[Key]) -> dict[int, Stack]:
    return {id: stack for (id, _), stack in mailbox(conn.sql).read(conn, keys).items()}


def sweep(database: Database) -> None:
    """Removes what dead workers have left, and the requests that nobody has answered."""
    box = mailbox(database.sql)

    def find(conn: Connection) -> list[Key]:
        stale = box.older_than(conn, rows.now(conn) - _STALE_AFTER)
        held = {key_of(job) for job in job_queries.get(conn, {id for id, _ in stale}) if job.phase in HELD}
        return [key for key in stale if key not in held]

    box.remove(database, database.read(find))
