"""Adds to samples whose lock each job waits for, and which job holds SQLite's write lock."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterator
from typing import Any

from msgspec.structs import replace

from workhorse.core.attempt.attempt import Attempt
from workhorse.db.connection import Connection
from workhorse.db.dialects import lock_waits
from workhorse.db.dialects.lock_waits import LockWait
from workhorse.model.errors import DatabaseError
from workhorse.model.text import MAX_SUMMARY, storable
from workhorse.stacks.frames import Snapshot
from workhorse.stacks.records import Sample
from workhorse.stacks.stack_rows import StackRows
from workhorse.tables.store import Store

# A job's own transaction is labelled: in its name on PostgreSQL, even behind a pooler, and on MySQL in each statement.
_JOB_IN_NAME = re.compile(r" job (\d+) (#[0-9a-f]{8}|\*/)$")


def add_to(samples: dict[Attempt, Sample], store: Store, running: Collection[Attempt]) -> None:
    if not any(attempt.read_stack or any(_connections(attempt)) for attempt in samples):
        return
    if not store.sql.single_writer:
        with contextlib.suppress(DatabaseError):  # The server may show its locks only with a privilege.
            store.read(_add_waits, samples, running)
    elif (writer := _writer(store, running)) and writer in samples:
        samples[writer] = replace(samples[writer], holds_write_lock=True)


def _connections(attempt: Attempt) -> Iterator[Any]:
    """Yields the driver's connections that the attempt has out of a pool."""
    for taken in attempt.connections:
        if (pooled := taken()) is not None and (raw := pooled.dbapi_connection) is not None:
            yield raw


def _add_waits(conn: Connection, samples: dict[Attempt, Sample], running: Collection[Attempt]) -> None:
    owners = {id: one for one in running for raw in _connections(one) if (id := lock_waits.session_id(raw, conn))}
    for session, attempt in owners.items():
        if attempt in samples:
            samples[attempt] = replace(samples[attempt], sessions=[*samples[attempt].sessions, session])
    by_id = {attempt.id: attempt for attempt in samples}
    waits = {
        owners.get(wait.waiter) or by_id.get(_job_named(wait.waiter_name)): wait
        for wait in lock_waits.find(conn, conn.sql)
    }
    holders: dict[str, int | str] = {session: attempt.id for session, attempt in owners.items()}
    for waiter, wait in waits.items():
        if waiter is not None and waiter in samples:
            holders[wait.holder] = holders.get(wait.holder) or _holder_elsewhere(conn, wait)
            samples[waiter] = replace(samples[waiter], waits_for=holders[wait.holder])


def _holder_elsewhere(conn: Connection, wait: LockWait) -> int | str:
    if job_id := _job_named(wait.holder_name) or StackRows().job_with_session(conn, wait.holder):
        return job_id
    details = ", ".join(filter(None, (wait.holder_user, wait.holder_name, wait.holder_state)))
    return storable(f"session {wait.holder}" + (f" ({details})" if details else ""), MAX_SUMMARY)


def _job_named(session_name: str) -> int:
    found = _JOB_IN_NAME.search(session_name)
    return int(found[1]) if found else 0


def _writer(store: Store, running: Collection[Attempt]) -> Attempt | None:
    """Returns the attempt that holds the write lock, if any does."""
    with contextlib.suppress(OSError):
        if (pid := lock_waits.writing_process(store.sql)) != os.getpid():
            return next((attempt for attempt in running if pid and attempt.child_pid == pid), None)
    begun = [attempt for attempt in running if any(_has_begun(store, raw) for raw in _connections(attempt))]
    # The driver also counts a connection that waits for the lock as begun. But that one is inside a statement.
    snapshot = Snapshot()
    if between := [attempt for attempt in begun if not _is_in_a_statement(snapshot.sample(attempt))]:
        return between[0]
    del snapshot
    return begun[0] if begun and _keeps_the_lock(store) else None


def _keeps_the_lock(store: Store) -> bool:
    """Tells a job's long statement from a short write of the worker's own, for which that job only waits."""
    with contextlib.suppress(OSError):
        for _ in range(5):
            time.sleep(0.05)
            if lock_waits.writing_process(store.sql) != os.getpid():
                return False
    return True


def _has_begun(store: Store, raw: Any) -> bool:
    with contextlib.suppress(*store.errors):  # Its job may just have closed it.
        return store.sql.holds_write_lock(raw)
    return False


def _is_in_a_statement(sample: Sample) -> bool:
    return any(frame.function.startswith("do_execute") for frame in sample.frames)
