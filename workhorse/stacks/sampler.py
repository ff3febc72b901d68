"""Writes the stacks of running jobs: at once for those that an operator asks about, and unasked for the long ones."""

import contextlib
import heapq
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from msgspec.structs import replace

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.db.connection import Connection
from workhorse.db.dialects import lock_waits
from workhorse.db.dialects.lock_waits import LockWait
from workhorse.model.errors import DatabaseError
from workhorse.model.text import MAX_SUMMARY, storable
from workhorse.stacks import mailboxes
from workhorse.stacks.frames import Snapshot
from workhorse.stacks.records import ABANDONED, Key, Sample
from workhorse.tables.store import Store

_MOST_UNASKED = 50  # In one round, however many jobs run.
# Seconds
SAMPLE_EVERY = 0.5
_LONG_JOB = 3.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0  # Between two looks at one job. The pause grows with its age.
_HEAD_START = 30.0  # A job with a queue or a connection can hold up others, so it is looked at first.

# A job's own transaction carries the job's id. On PostgreSQL that is in the session's name, which a pooler passes on.
# On MySQL it is in a comment before each statement.
_JOB_IN_NAME = re.compile(r" job (\d+) (#[0-9a-f]{8}|\*/)$")


@dataclass
class _Written:
    sample: Sample
    unchanged_since: float
    next_look_at: float


class Sampler:
    def __init__(self, context: Context, running: Mapping[Key, Attempt]) -> None:
        self._store, self._running = context.store, running
        self._mailbox = mailboxes.mailbox(context.store.sql)
        self._long_job = min(_LONG_JOB, context.settings.dead_after / 2)
        self._written: dict[Key, _Written] = {}

    def close(self) -> None:
        with contextlib.suppress(DatabaseError, OSError):
            self._forget(list(self._written))

    def sample(self) -> None:
        now, running = time.monotonic(), [one for one in list(self._running.values()) if one.outcome is None]
        # Jobs that have just begun are left out, so a worker whose jobs are all quick sends no query.
        attempts = {_key(one): one for one in running if now - one.began_at > SAMPLE_EVERY / 2}
        self._forget([key for key in self._written if key not in attempts])
        if not attempts:
            return
        asked = self._store.read(self._mailbox.asked) & attempts.keys()
        samples = _sampled([attempts[key] for key in asked], [attempts[key] for key in self._due(attempts, now)])
        _add_locks(samples, self._store, running)
        chosen = {key: attempt for key, attempt in attempts.items() if attempt in samples}
        for key, attempt in chosen.items():
            self._note(key, samples[attempt], now, age=now - attempt.began_at)
        written = {key: self._written[key] for key in chosen}
        self._mailbox.write(self._store, {key: (one.sample, now - one.unchanged_since) for key, one in written.items()})

    def _due(self, attempts: Mapping[Key, Attempt], now: float) -> list[Key]:
        due = []
        for key, attempt in attempts.items():
            due_at = self._written[key].next_look_at if key in self._written else attempt.began_at + self._long_job
            if due_at <= now:
                may_block = attempt.claim.queue is not None or bool(attempt.connections) or key[1] == ABANDONED
                due.append((due_at - _HEAD_START * may_block, key))
        return [key for _, key in heapq.nsmallest(_MOST_UNASKED, due)]

    def _note(self, key: Key, sample: Sample, now: float, *, age: float) -> None:
        last = self._written.get(key)
        is_same = last and (last.sample.frames, last.sample.processes) == (sample.frames, sample.processes)
        pause = min(max(age / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._written[key] = _Written(sample, last.unchanged_since if last and is_same else now, now + pause)

    def _forget(self, keys: list[Key]) -> None:
        self._mailbox.remove(self._store, keys)
        for key in keys:
            self._written.pop(key, None)


def _key(attempt: Attempt) -> Key:
    return attempt.id, attempt.claim.number if attempt.stopper.lost_at is None else ABANDONED


def _sampled(asked: list[Attempt], unasked: list[Attempt]) -> dict[Attempt, Sample]:
    """A job's own process may be slow to answer, so those that nobody asked about get half a round at most."""
    snapshot, until = Snapshot(), time.monotonic() + SAMPLE_EVERY / 2
    in_time = takewhile(lambda _: time.monotonic() < until, unasked)
    return {attempt: snapshot.sample(attempt) for attempt in chain(asked, in_time)}


# --- Whose lock each job waits for, and which job holds SQLite's write lock


def _add_locks(samples: dict[Attempt, Sample], store: Store, running: Collection[Attempt]) -> None:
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
    if job_id := _job_named(wait.holder_name) or mailboxes.StackRows().job_with_session(conn, wait.holder):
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
