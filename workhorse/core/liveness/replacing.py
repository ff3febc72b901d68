"""A worker is replaced: its supervisor sees it end, or kills it, and the other workers recover its jobs at once.

An operator may ask for that. It also happens after a crash, and for a job that does not stop.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import select, update

from workhorse.core import attempt_rows
from workhorse.core.expressions import indexed_phase, job
from workhorse.core.liveness import worker_rows
from workhorse.core.liveness.deaths import Death
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model import private_files
from workhorse.model.states import STARTED
from workhorse.tables import rows
from workhorse.tables.schema import by_phase, const, workers

worker = workers.c


class Request(NamedTuple):
    worker_id: int
    slot: str | None
    pid: int
    is_stuck: bool  # None of its jobs can finish.


def ask(conn: Connection, worker_id: int) -> None:
    """Asks for the worker to be replaced. If it is well, it finishes its jobs and stops. Else its supervisor acts."""
    this = update(workers).where(worker.id == worker_id, worker.replace_asked_at.is_(None))
    conn.execute(this.values(drain_requested=1, replace_asked_at=conn.sql.now))


@contextlib.contextmanager
def asking_by_file(folder: Path | None, worker_id: int) -> Iterator[None]:
    """Makes the request through a file beside a SQLite database, for as long as the block lasts.

    A stuck worker may hold the write lock. Then the request cannot be written to its row until it has been killed.
    """
    with contextlib.ExitStack() as stack:
        if folder:
            with contextlib.suppress(OSError):
                private_files.touch(_marker(folder, worker_id))
                stack.callback(_marker(folder, worker_id).unlink, missing_ok=True)
        yield


def _marker(folder: Path, worker_id: int) -> Path:
    return folder / f"{worker_id}.replace"


def requests(conn: Connection, host: str) -> list[Request]:
    """Returns the workers of this host that are to be replaced, for the supervisor that must end them."""
    found, now, folder = [], rows.now(conn), conn.sql.side_folder
    here = select(workers).where(worker.host == host, worker.state.in_(("running", "draining")))
    for row in conn.execute(here).all():
        if folder and _marker(folder, row.id).exists():
            found.append(Request(row.id, row.slot, row.pid, True))
        elif row.replace_asked_at:
            found.append(Request(row.id, row.slot, row.pid, worker_rows.state_of(conn, row, now) == "stalled"))
    return found


def overdue_jobs(conn: Connection, worker_id: int) -> set[int]:
    """Returns those of the worker's jobs that are past their timeout, or were cancelled."""
    held = conn.sql.using(select(job.id, job.claim, job.timeout, conn.sql.now - job.started_at), by_phase)
    found = conn.execute(held.where(indexed_phase(STARTED), job.sort_key == worker_id)).all()
    cancelled = attempt_rows.cancel_requests(conn, [id for id, *_ in found])
    return {id for id, claim, timeout, age in found if (id, claim) in cancelled or (timeout and age > timeout)}


def note_death(conn: Connection, worker_id: int, pid: int, death: Death) -> Any:
    """Adds to a worker's row how it ends, for the worker that takes its jobs back. Returns the row, if there is one."""
    row = conn.execute(select(workers).where(worker.id == worker_id, worker.pid == pid)).first()
    if row:
        profile = msgspec.json.encode(msgspec.structs.replace(worker_rows.profile_of(row.profile), death=death))
        conn.execute(update(workers).where(worker.id == worker_id).values(profile=profile.decode()))
    return row


def confirm(conn: Connection, worker_id: int, pid: int, death: Death) -> bool:
    """Marks a worker as dead, on the word of the supervisor that saw it end.

    Returns False while its presence lock is held: the guard of one of its commands may still be ending that.
    """
    if not (row := note_death(conn, worker_id, pid, death)):
        return True
    if row.has_lock and conn.sql.is_present(conn, row.token):
        return False
    ask(conn, worker_id)
    conn.execute(update(workers).where(worker.id == worker_id).values(state="dead"))
    worker_rows.clear_replaced(conn)
    return True


def is_confirmed(row: Any) -> bool:
    return bool(row.state == "dead" and row.replace_asked_at)


def _confirmed(sql: Dialect) -> Any:
    return select(worker.id).where(worker.state == const("dead"), worker.replace_asked_at.is_not(None))


def confirmed(conn: Connection) -> list[int]:
    """Returns the replaced workers whose jobs any worker may take back at once, even one that has just started."""
    return [id for (id,) in conn.rows(_confirmed)]
