"""Takes back the jobs of workers that have died."""

import time
from datetime import timedelta

from workhorse.core.attempt.context import Context
from workhorse.core.liveness import recovery, replacing, worker_rows
from workhorse.core.liveness.heartbeat import Heartbeat
from workhorse.core.reporter import Reporter
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.errors import DatabaseError
from workhorse.model.times import from_micros
from workhorse.tables import rows

_DEAD_WORKERS_STAY = timedelta(hours=1)


class Rescue:
    def __init__(self, context: Context, heartbeat: Heartbeat, reporter: Reporter) -> None:
        self._context, self._store, self._me = context, context.store, heartbeat.me
        self._heartbeat, self._reporter = heartbeat, reporter
        self._suspect_since: dict[int, float] = {}
        self._unreported: recovery.Recovered | None = None  # It is kept in case its commit's reply is lost.

    def awaits_recovery(self) -> bool:
        """Whether a worker that has ended may hold jobs, which this one will get to take back."""
        try:
            return self._store.read(worker_rows.any_gone_with_jobs, self._me.id) or self._unreported is not None
        except DatabaseError:
            return True

    def take_jobs_back(self) -> None:
        settings, store = self._context.settings, self._store
        if self._unreported and store.read(recovery.took_effect, self._unreported, self._me.label):
            self._report_recovery()
        self._unreported = None
        is_young = self._heartbeat.unbroken_for < settings.dead_after
        now, suspects = time.monotonic(), store.read(replacing.confirmed if is_young else worker_rows.suspects)
        self._suspect_since = {id: self._suspect_since.get(id, now) for id in suspects if id != self._me.id}
        for worker_id, since in self._suspect_since.items():
            has_waited = now - since > settings.dead_after
            rules = {name: job.retry_rule for name, job in self._context.registry.snapshot().jobs.items()}
            delays = {name: rule.delay for name, rule in rules.items() if isinstance(rule.delay, int | float)}
            rescuer = recovery.Rescuer(self._me.label, self._heartbeat.unbroken_for, settings, has_waited, delays)
            store.write(self._take_back, worker_id, rescuer, patience=0)
            self._report_recovery()

    def _take_back(self, conn: Connection, worker_id: int, rescuer: recovery.Rescuer) -> None:
        self._unreported = recovery.recover(conn, worker_id, rescuer)

    def _report_recovery(self) -> None:
        recovered, self._unreported = self._unreported, None
        if recovered:
            self._reporter.recovered(recovered)
            self._context.hub.announce()
            # Only after the commit: on SQLite this removes the file that proves the worker's death.
            self._store.write(worker_rows.clear_replaced, patience=LOCK_WAIT)

    def forget_long_dead(self) -> None:
        """Removes the rows of dead workers, once operators have had time to see them."""
        self._store.write(_remove_long_dead, patience=LOCK_WAIT)


def _remove_long_dead(conn: Connection) -> None:
    long_ago = from_micros(rows.now(conn)) - _DEAD_WORKERS_STAY
    for worker in worker_rows.listing(conn):
        if worker.state in ("dead", "boot_failed") and worker.heartbeat_at < long_ago:
            worker_rows.remove(conn, worker.id)
