"""The proof that a worker lives: a heartbeat row and a presence lock, on a connection of their own."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from workhorse.core.attempt.context import Context
from workhorse.core.liveness import leases, worker_rows
from workhorse.core.liveness.host_threads import HostThread
from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.liveness.worker_rows import Identity, Profile
from workhorse.db import forks
from workhorse.db.connection import Connection
from workhorse.db.database import PATIENCE, Contention
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.errors import DatabaseError

log = logging.getLogger("workhorse.worker")

T = TypeVar("T")

# Multiples of `dead_after`
BEAT_EVERY = 0.2
TRUSTED_FOR = 0.6  # After a beat, the worker can be sure for this long that no other takes it for dead.
_LONGEST_HOLD_BACK = 3.0  # See `_died_in_turn`.


class Heartbeat:
    def __init__(self, context: Context, me: Identity) -> None:
        self._store = context.store
        self._dead_after = context.settings.dead_after
        self._abandon_after = context.settings.abandon_after
        self.me = me
        self._written_profile: Profile | None = None
        self._thread: HostThread | None = None
        self._conn: Connection | None = None
        self.descriptor: int | None = None  # That of the presence lock. A process that inherits it holds the lock too.
        self.has_lock = False
        # Other workers go by the row. If that says we have a lock which we have lost, they may find us dead.
        self._row_may_show_lock = False
        self.is_failing = False
        # True while this worker claims nothing, because workers have died one after another. The next job might crash
        # it too, before it has lived long enough to take their jobs back; see `_died_in_turn`.
        self._holds_back = False
        self.beat_at = self._unbroken_since = time.monotonic()
        self.proved_at = self.beat_at  # When it last knew that nobody was about to take its started jobs.

    def register(self) -> None:
        self._holds_back = _died_in_turn(self._store.read(_dead_with_jobs))
        if self._holds_back:
            log.warning("workers died one after another: this one claims nothing until their jobs are taken back")
        give_up_at = time.monotonic() + 10 * PATIENCE
        while not self.me.id:
            try:
                self.me.id = self._write(lambda conn: worker_rows.register(conn, self.me, has_lock=self.has_lock))
            except BaseException as error:
                if not isinstance(error, Contention) or time.monotonic() > give_up_at:
                    self.close()
                    raise

    def beat(self, poll_age: float, profile: Profile, **status: Any) -> bool:
        """Writes the heartbeat. Returns True if an operator wants this worker to drain."""
        self._store.sql.show_life(self.me.token)
        self._thread = self._thread or HostThread.current()
        self.me.profile = profile = msgspec.structs.replace(profile, heartbeat_thread=self._thread)
        if profile != self._written_profile:
            self._write(lambda conn: worker_rows.write_profile(conn, self.me))
            self._written_profile = profile
        must_drain = self._write(
            lambda conn: worker_rows.beat(conn, self.me, poll_age, has_lock=self.has_lock, **status)
        )
        self._row_may_show_lock = self.has_lock
        if self._holds_back:
            may_wait = self.unbroken_for < self._dead_after * _LONGEST_HOLD_BACK
            self._holds_back = may_wait and bool(self._store.read(_dead_with_jobs))
        return must_drain

    @property
    def is_trusted(self) -> bool:
        """Whether it may claim jobs, because nobody can take it for dead just yet.

        On SQLite that always holds: its presence lock is a file's, which no broken connection can end.
        """
        if self._holds_back:
            return False
        return self._store.sql.single_writer or time.monotonic() - self.beat_at < self._dead_after * TRUSTED_FOR

    @property
    def could_be_replaced(self) -> bool:
        """Whether other workers could take its jobs back if it fell silent.

        A worker with no presence lock is never found dead, only stalled. A stalled worker loses its started jobs only
        if `abandon_after` is set.
        """
        return self._row_may_show_lock or self._abandon_after is not None

    @property
    def keeps_its_jobs(self) -> bool:
        return self.is_trusted or time.monotonic() - self.proved_at < self._dead_after * TRUSTED_FOR

    @property
    def unbroken_for(self) -> float:
        """The seconds for which it has beaten without a gap, and so knows that the database was there for others."""
        now = time.monotonic()
        is_broken = self.is_failing or now - self.beat_at > self._dead_after * TRUSTED_FOR
        return 0.0 if is_broken else now - self._unbroken_since

    def _write(self, work: Callable[[Connection], T]) -> T:
        began = time.monotonic()
        try:
            # A server ends a session that idles in a transaction, as ours would behind a job that holds the GIL.
            # The presence lock would go with it, so on a server each statement commits by itself.
            result = self._store.run_on(self._present_connection(), work, atomic=self._store.sql.single_writer)
        except Contention:
            # The heartbeat could not be written, as when a backup locks the tables. But the server has answered, so we
            # still hold the presence lock. Others see us as stalled, not dead, and leave us our jobs until
            # `abandon_after`.
            may_be_given_up = self._abandon_after and began - self.beat_at > self._abandon_after - self._dead_after
            if self.has_lock and not may_be_given_up:
                self.proved_at = began
            raise
        except DatabaseError:
            self.is_failing = True
            if self._conn is not None and self._conn.closed:
                self._disconnect()  # The system may reuse the descriptor's number, so it must be forgotten now.
            raise
        if not self.unbroken_for:
            self._unbroken_since = time.monotonic()
        self.beat_at, self.proved_at, self.is_failing = began, began, False
        self._store.sql.after_write()
        return result

    def _present_connection(self) -> Connection:
        sql, token = self._store.sql, self.me.token
        if self._conn is None or self._conn.closed or sql.was_closed(self._conn.raw, self._store.engine):
            # A lost connection counts as a gap in our heartbeats, since the server may have restarted, and then other
            # workers could not beat either.
            self.is_failing = self._conn is not None
            self._disconnect()
            self._conn = self._store.connect()
        conn = self._conn
        if not self.has_lock and not conn.pooled:
            # This can fail after a reconnect: the server keeps the old session's lock until it notices that the session
            # is gone. So each beat tries again.
            self.has_lock = self._store.run_on(conn, lambda conn: sql.hold_presence(conn, token))
            self._row_may_show_lock |= self.has_lock
            self.descriptor = sql.presence_descriptor(conn, token) if self.has_lock else None
            forks.keep_from_children(self.descriptor)
        return conn

    def _disconnect(self) -> None:
        self.descriptor, self.has_lock = None, False
        if self._conn is not None:
            self._conn.close()

    def close(self, *, patient: bool = False) -> None:
        """Removes the worker's row and frees its lock. If the row must stay, other workers later find it dead.

        With `patient` it outwaits a lock, such as SQLite's write lock in another worker's job, so that an orderly stop
        is not reported as a death.
        """
        give_up_at = time.monotonic() + (PATIENCE if patient else LOCK_WAIT)
        with contextlib.suppress(DatabaseError):
            while time.monotonic() < give_up_at:
                self._store.sql.show_life(self.me.token)
                with contextlib.suppress(Contention):
                    self._store.write(self._leave, patience=self._dead_after * BEAT_EVERY)
                    break
        self._disconnect()
        self._store.sql.release_presence(self.me.token)

    def _leave(self, conn: Connection) -> None:
        leases.release(conn, self.me.token)
        worker_rows.remove(conn, self.me.id)


def _dead_with_jobs(conn: Connection) -> list[WorkerInfo]:
    return [one for one in worker_rows.listing(conn) if one.state == "dead" and one.busy]


def _died_in_turn(dead: list[WorkerInfo]) -> bool:
    """Whether one of these workers started after another had died, as when a job crashes each worker that claims it.

    A worker takes back jobs only once it has lived for `dead_after`, so the next one must not claim before that.
    """
    return bool(dead) and min(one.heartbeat_at for one in dead) < max(one.started_at for one in dead)
