"""Looking at workers, and draining or replacing them."""

import builtins
import os
import socket
import time

from workhorse.core import action_log
from workhorse.core.liveness import replacing, worker_rows
from workhorse.core.liveness.deaths import Death
from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.liveness.replacing import Request as Request
from workhorse.db.connection import Connection
from workhorse.db.database import Contention
from workhorse.model.errors import NotFound, Refused
from workhorse.model.values import as_id
from workhorse.ops.base import Operations, checked_limit, current_actor
from workhorse.stacks import mailboxes

_WAIT_FOR_SUPERVISOR = 10.0  # Seconds


class Workers(Operations):
    """Lists, drains and replaces the workers of all hosts. A worker is named by its id or its "host:pid"."""

    def list(self, *, limit: int | None = None) -> builtins.list[WorkerInfo]:
        """Returns the workers, also the dead ones that have not been cleared away."""
        return self._store.read(worker_rows.listing)[: checked_limit(limit)]

    def drain(self, worker: int | str) -> WorkerInfo:
        """Has the worker finish its jobs and exit. One that is dead already is cleared away."""

        def ask(conn: Connection) -> WorkerInfo:
            found = _find(conn, worker)
            # A stalled worker that comes back writes its row anew.
            is_gone = found.state in ("dead", "boot_failed") or (found.state == "stalled" and not found.busy)
            if not is_gone:
                worker_rows.request_drain(conn, found.id)
            elif not worker_rows.remove(conn, found.id):
                raise Refused(f"worker {found.label} is dead but still holds jobs: reset them first")
            action_log.add(conn, current_actor(), "clear" if is_gone else "drain", f"worker {found.label}")
            return found

        return self._store.write(ask)

    def replace(self, worker: int | str) -> WorkerInfo:
        """Has its supervisor start a fresh worker, and kill this one once its jobs have ended or had 30 s to.

        One that is stalled, or whose job holds SQLite's write lock, is killed at once, and this waits for that.
        Where no supervisor can do it, this raises `Refused` with what to run.
        """
        store = self._store
        found = store.read(_find, worker)
        if found.state in ("dead", "boot_failed"):
            raise Refused(f"worker {found.label} has ended already: see `workhorse status` on {found.host}")
        if not found.slot:
            raise Refused(f"worker {found.label} has no supervisor: {_by_hand(found)}")

        def ask(conn: Connection) -> None:
            replacing.ask(conn, found.id)
            action_log.add(conn, current_actor(), "replace", f"worker {found.label}", f"was {found.state}")

        is_stuck = found.state == "stalled" or store.read(mailboxes.holds_write_lock, found)
        if not is_stuck:  # Its jobs can finish, so it stops by itself.
            store.write(ask)
            return found
        give_up_at = time.monotonic() + _WAIT_FOR_SUPERVISOR + found.polling_interval
        no_answer = Refused(f"the supervisor of worker {found.label} does not answer: {_by_hand(found)}")
        try:
            with replacing.asking_by_file(store.sql.side_folder, found.id):
                store.write(ask, patience=give_up_at - time.monotonic())
        except Contention:
            raise no_answer from None
        while any(one.id == found.id and one.state == "stalled" for one in self.list()):
            if time.monotonic() > give_up_at:
                raise no_answer
            time.sleep(0.1)
        return found

    def to_replace(self, host: str) -> builtins.list[Request]:
        """For a supervisor: the workers on its host that an operator wants replaced."""
        return self._store.read(replacing.requests, host)

    def overdue_jobs(self, id: int) -> set[int]:
        """For a supervisor: the jobs of a worker that should have stopped by now."""
        return self._store.read(replacing.overdue_jobs, id)

    def note_death(self, id: int, pid: int, death: Death) -> None:
        """For a supervisor that is about to kill the worker, which may hold SQLite's write lock."""
        self._store.write(replacing.note_death, id, pid, death, patience=0.2)

    def confirm_death(self, id: int, pid: int, death: Death) -> bool:
        """For a supervisor that saw the worker end. Returns False if it must say so again later."""
        return self._store.write(replacing.confirm, id, pid, death)

    def report_boot_failure(self, slot: str, error: str, pid: int | None = None) -> None:
        """It is a problem until a worker registers for that slot on this host."""
        failed = worker_rows.Identity(socket.gethostname(), pid or os.getpid(), slot, 0, worker_rows.Profile())
        self._store.write(
            lambda conn: worker_rows.register(conn, failed, has_lock=False, state="boot_failed", error=error)
        )


def _find(conn: Connection, worker: int | str) -> WorkerInfo:
    matching = [one for one in worker_rows.listing(conn) if one.id == as_id(str(worker)) or one.label == worker]
    if not matching:
        raise NotFound(f"there is no worker {worker}")
    return matching[-1]


def _by_hand(worker: WorkerInfo) -> str:
    kill = f"kill -KILL {worker.pid}" if worker.state == "stalled" else f"kill {worker.pid}"
    return f"on {worker.host}, run `{kill}`" + ("" if worker.slot else ", and start it again")
