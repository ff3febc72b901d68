"""The leader's duty of deleting the jobs that are older than `keep_finished`, at a pace that spares the workers.

After each transaction it rests for a multiple of the time that this took, so a backlog of any size takes a small and
fixed share of the database. That share alone could fall behind a busy system. So each job that is enqueued meanwhile
pays for one deletion with a short rest, and the tables do not grow while there is something to delete. The rests
are short too while no job is due.
"""

import math
import time
from collections.abc import Iterator
from datetime import timedelta

from sqlalchemy import func, select

from workhorse.cleanup import deleting, retention
from workhorse.core import job_queries
from workhorse.core.expressions import job
from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.model.filters import JobFilter
from workhorse.model.settings import FOREVER
from workhorse.model.times import from_micros
from workhorse.tables import rows

# Multiples of the time that a transaction took.
_LONG_REST, _SHORT_REST = 24, 1
# So many jobs of a round count as paid for. Otherwise a round that merely keeps up would end with a long rest.
_HEAD_START = 2 * BATCH
# Seconds
LOOK_EVERY = 30.0
_LONGEST_REST = 10.0  # A transaction that has waited for a lock has not cost all of its time.
_LEFTOVERS_EVERY = 86_400
_WORK_AT_STOP = 1.0


class Cleaner:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._retention = retention.Retention(FOREVER, (), False, False)
        self._round: Iterator[int] | None = None  # The walk through all that is old enough, while one is under way.
        self._read_at = self._leftovers_at = -math.inf
        self._last_id: int | None = None
        self._paid_for = 0  # The jobs that were enqueued since the last round, less those deleted in this one.

    def work(self) -> float:
        """Makes one transaction, and returns the seconds until the next."""
        began_at = time.monotonic()
        if (deleted := self._step()) is None:
            self._paid_for = _HEAD_START
            return min(self._retention.seconds / 2, LOOK_EVERY)
        last_id, is_busy = self._database.read(_load)
        enqueued = max(last_id - (self._last_id or last_id), 0)
        self._last_id, self._paid_for = last_id, max(self._paid_for + enqueued - deleted, 0)
        rest = _SHORT_REST if not is_busy or (deleted and self._paid_for) else _LONG_REST
        return min(rest * (time.monotonic() - began_at), _LONGEST_REST)

    def work_before_stopping(self) -> None:
        """A worker that only drains, as from cron, may never live long enough to clean up otherwise."""
        give_up_at = time.monotonic() + _WORK_AT_STOP
        while self._step() is not None and time.monotonic() < give_up_at:
            pass

    def _step(self) -> int | None:
        """Returns how many jobs it has deleted, or None at the end of a round. After an error, a new round begins."""
        steps, self._round = self._round, None
        if steps is None or time.monotonic() - self._read_at > LOOK_EVERY:
            latest, self._read_at = self._database.read(retention.read), time.monotonic()
            if steps is None or latest != self._retention:  # A round can take hours, and a deploy may come in between.
                self._retention, steps = latest, self._steps(latest)
        deleted = next(steps, None)
        self._round = None if deleted is None else steps
        return deleted

    def _steps(self, keep: retention.Retention) -> Iterator[int]:
        database = self._database
        if keep.seconds != FOREVER:
            if keep.states:  # A filter with no state would match all.
                long_ago = from_micros(database.read(rows.now)) - timedelta(seconds=keep.seconds)
                yield from deleting.delete_jobs(database, JobFilter(states=keep.states, finished_before=long_ago))
            if not keep.has_scheduled_job:
                yield from deleting.delete_actions(database, keep.seconds)
        if time.monotonic() - self._leftovers_at > min(keep.seconds, _LEFTOVERS_EVERY):
            yield from deleting.delete_leftovers(database, keep.seconds)
            self._leftovers_at = time.monotonic()


def _load(conn: Connection) -> tuple[int, bool]:
    """Returns the id of the newest job, and whether any job is due and has not started."""
    return conn.scalar(select(func.max(job.id))) or 0, bool(job_queries.count(conn, JobFilter(states=("due",)), 1))
