"""A database that takes no work: its disk is full, it is read-only, it has no connection left, or it is locked.

Workers cannot write down most of these, and then look stalled or dead. So once anything is wrong, the database itself
is asked. While all is well that costs no statement.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from sqlalchemy.exc import DBAPIError

from workhorse.db.database import Database
from workhorse.db.dialects import faults, lock_waits
from workhorse.db.dialects.faults import Fault
from workhorse.model.errors import DatabaseError
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView

_GO_ON = "The workers then go on by themselves, so do not restart them."
# The summary and the remedy of each.
_TEXTS: dict[Fault, tuple[str, str]] = {
    "disk_full": (
        "the database's disk is full",
        f"Free some space on that disk, or enlarge it. Deleting jobs needs space itself, and frees none. {_GO_ON}",
    ),
    "read_only": (
        "the database is read-only",
        f"Make it writable again, or have the URL lead to the primary server. {_GO_ON}",
    ),
    "no_connections": (
        "the database has no connection left",
        "Close connections that are not needed, or raise the server's limit. Do not start more workers: each needs "
        "connections. Those that run then go on by themselves.",
    ),
}
_JOB_ERROR_COUNTS_FOR = 60.0  # Seconds
_MAY_BE_LOCKED_OUT = ("not_polling", "worker_stalled", "stuck")
_MAY_BE_SHUT_OUT = (*_MAY_BE_LOCKED_OUT, "worker_dead")


def of_error(error: DatabaseError, database: Database) -> Problem | None:
    """Returns the problem that kept a caller from reading the database, or None if it is simply unreachable."""
    fault = faults.of_files(database.sql) or faults.named_by(str(error))
    return _problem(fault, str(error)) if fault else None


def find(view: SystemView, found: Sequence[Problem]) -> Problem | None:
    """`found` are all the other problems."""
    sql, symptoms = view.conn.sql, [one for one in found if one.severity != "notice"]
    if faults.of_files(sql) == "disk_full":
        return _problem("disk_full", "Its file system has no space left, so nothing can be written.")
    for worker in view.workers:
        # One write that found no space is proof enough. The other faults may pass at once, as in a failover.
        if worker.state != "dead" and (fault := faults.named_by(worker.error)) and (symptoms or fault == "disk_full"):
            return _problem(fault, f"The last error of worker {worker.label}: {worker.error}")
    if not symptoms:
        return None
    with contextlib.suppress(DBAPIError):  # The server may show its state only with a privilege.
        return _by_jobs(view, symptoms) or _by_asking(view, symptoms) or _locked_tables(view, symptoms)
    return None


def _problem(fault: Fault, cause: str, **details: Any) -> Problem:
    summary, remedy = _TEXTS[fault]
    return Problem.of(fault, "database", summary, cause, remedy, **details)


def _by_jobs(view: SystemView, symptoms: Sequence[Problem]) -> Problem | None:
    """On a server's full disk, a job's big write fails while the workers' small ones still fit into old pages."""
    for job in (one.job for one in symptoms if one.job and not view.conn.sql.single_writer):
        failed_at = job.finished_at or job.started_at
        is_recent = failed_at and (view.now - failed_at).total_seconds() < view.patience(_JOB_ERROR_COUNTS_FOR)
        if is_recent and faults.named_by(job.error) == "disk_full":
            return _problem("disk_full", f"The last error of #{job.id} {job.name}: {job.error}")
    return None


def _by_asking(view: SystemView, symptoms: Sequence[Problem]) -> Problem | None:
    conn = view.conn
    # Fresh heartbeats show that the workers can write, and that only this reader looks at a replica.
    beats = (
        one for one in view.workers if one.alive and (view.now - one.heartbeat_at).total_seconds() <= one.dead_after
    )
    if not any(beats) and faults.is_read_only(conn, conn.sql):
        return _problem("read_only", "It refuses all writes, so no job can start, end or be enqueued.")
    # The highest limit is the server's. A lower one may hold only for this reader's account, so it counts only while
    # a worker is silent, and if the reader does not fill it alone.
    limits = sorted(conn.sql.connection_limits(conn), reverse=True)
    for limit, used in limits if any(one.kind in _MAY_BE_SHUT_OUT for one in symptoms) else limits[:1]:
        if used >= max(limit, 2):
            return _problem("no_connections", f"All {limit:,} connections that the server allows are in use.")
    return None


def _locked_tables(view: SystemView, symptoms: Sequence[Problem]) -> Problem | None:
    if not any(one.kind in _MAY_BE_LOCKED_OUT for one in symptoms):
        return None
    if not (holder := lock_waits.holder_of_tables(view.conn, view.conn.sql)):
        return None
    cause = "The workers wait for that lock, as they do behind a backup or a change to the tables."
    remedy = f"Let it finish, or end it on the server: {holder.how_to_end}. {_GO_ON}"
    return Problem.of("write_lock", "tables", f"{holder.who} keeps Workhorse's tables locked", cause, remedy)
