"""Takes jobs back from workers that are dead or stalled.

Every worker has a `Recovery`, which looks for such workers. `recover` is the transaction that deals with one of them.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from sqlalchemy import select, update

from workhorse.core import action_log, attempt_rows, finish
from workhorse.core.attempt.context import Context
from workhorse.core.claim import claim_columns
from workhorse.core.expressions import indexed_phase, job
from workhorse.core.liveness import crash_log, losses, replacing, worker_rows
from workhorse.core.liveness.deaths import Death
from workhorse.core.liveness.heartbeat import Heartbeat
from workhorse.core.queues.settle import settle_or_nudge
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.errors import DatabaseError
from workhorse.model.retries import back_off
from workhorse.model.settings import WorkerSettings
from workhorse.model.states import FAILED, HELD, LOCKED, WAITS_AGAIN
from workhorse.model.text import counted
from workhorse.model.times import SECOND, from_micros
from workhorse.tables import rows
from workhorse.tables.schema import by_phase, workers

_DEAD_WORKERS_STAY = timedelta(hours=1)


@dataclass(frozen=True)
class Rescuer:
    """What `recover` needs to know of the worker that takes the jobs back."""

    label: str
    unbroken_for: float  # Seconds for which its own heartbeats have had no gap.
    settings: WorkerSettings
    # Whether the rescuer has suspected the other worker for `dead_after`. A live one writes a heartbeat in that time.
    has_waited: bool
    retry_delays: Mapping[str, float] = field(default_factory=dict)  # Those of the jobs that have their own, by name.

    def outcome_of_lost(self, claim: Claim, loss: losses.Loss) -> Outcome:
        delay = self.retry_delays.get(claim.name, self.settings.retry_delay)
        return Outcome(claim, FAILED, loss.failure, pause=back_off(claim.attempt, delay), counts=loss.counts)


@dataclass
class Recovered:
    note: str
    lost: list[tuple[Outcome, bool]]  # Each attempt that has failed, and whether another follows.
    log_entry: int


def took_effect(conn: Connection, recovered: Recovered, rescuer_label: str) -> bool:
    """Returns whether a recovery was committed, for when the reply to its commit was lost."""
    return action_log.has(conn, recovered.log_entry, rescuer_label)


def recover(conn: Connection, worker_id: int, rescuer: Rescuer) -> Recovered | None:
    """Takes back a worker's jobs. Returns None if it turns out to live, or if it is too early to tell.

    A locked job has not begun, so it is put back even from a stalled worker. A started one fails, but only if the
    worker is dead, or has been stalled for `abandon_after`.
    """
    this = select(workers).where(workers.c.id == worker_id)
    row = conn.execute(this.with_for_update(skip_locked=True)).first()
    state, label, is_lost = "dead", f"worker {worker_id}", True
    if row is not None:
        now = rows.now(conn)
        if row.heartbeat_at > now:  # The clock has stepped back. The heartbeat's age counts from now.
            conn.execute(update(workers).where(workers.c.id == worker_id).values(heartbeat_at=now))
            return None
        state, label = worker_rows.state_of(conn, row, now), f"{row.host}:{row.pid}"
        # After an outage of the database, every heartbeat is old. So the rescuer judges no other worker until it has
        # itself been back for that worker's `dead_after`.
        is_too_early = rescuer.unbroken_for * SECOND < row.dead_after and not replacing.is_confirmed(row)
        if state not in ("dead", "stalled") or is_too_early:
            return None
        is_overdue = (
            rescuer.settings.abandon_after is not None
            and now - row.heartbeat_at > rescuer.settings.abandon_after * SECOND
        )
        is_lost = state == "dead" or (is_overdue and rescuer.has_waited)
    elif not rescuer.has_waited or conn.execute(this).first():
        # The locking read found no row. If a plain read finds one, the worker's heartbeat or another rescuer has it
        # locked. If there is none, a live worker would write it again within `dead_after`, so we wait that long.
        return None

    running = conn.sql.using(select(job.phase, *claim_columns(conn.sql)), by_phase).where(
        indexed_phase(*HELD), job.sort_key == worker_id
    )
    held = [(phase, Claim(*claim)) for phase, *claim in conn.execute(running).all()]
    started = [claim for phase, claim in held if phase != LOCKED and is_lost]
    profile = worker_rows.profile_of(row.profile) if row is not None else worker_rows.Profile()
    death = profile.death or Death("died" if state == "dead" else "stalled, and was given up")
    given_up = {(id, number): failure for id, number, failure in profile.given_up}
    judged = losses.judge(started, label, death, given_up, attempt_rows.cancel_requests(conn, death.overdue))
    outcomes = [Outcome(claim, WAITS_AGAIN) for phase, claim in held if phase == LOCKED]
    outcomes += [rescuer.outcome_of_lost(claim, loss) for claim, loss in judged.items()]
    if state == "dead" and row is not None:
        conn.execute(update(workers).where(workers.c.id == worker_id).values(state="dead"))
    elif not outcomes:
        return None
    verdicts = finish.record(conn, outcomes, rescuer.settings.retry_delay)
    settle_or_nudge(conn, {outcome.claim.queue for outcome in outcomes if outcome.claim.queue is not None})
    ended = [(outcome, verdicts.get(outcome.claim.key)) for outcome in outcomes]
    lost = [(outcome, verdict != FAILED) for outcome, verdict in ended if verdict in (FAILED, finish.RETRYING)]
    ids = ", ".join(str(outcome.claim.id) for outcome in outcomes)
    is_planned = state == "dead" and bool(death.overdue) and not death.is_crash
    taken = f"took back {counted(len(outcomes), 'job')}" + (f": {ids}" if ids else "")
    detail = f"{death.how if is_planned else state}; {taken}"
    if death.is_crash and started:
        culprit, jobs = losses.culprit_among(started, death), [claim.id for claim in started]
        crash_log.add(conn, rescuer.label, f"worker {label}", death.how, culprit.id if culprit else None, jobs)
    entry = action_log.add(conn, rescuer.label, "recover", f"worker {label}", detail)
    return Recovered(f"worker {label} {detail}" if is_planned else f"worker {label} is {detail}", lost, entry)


class Recovery:
    """A worker's duty towards the others. `report` hears of each recovery once it has committed."""

    def __init__(self, context: Context, heartbeat: Heartbeat, report: Callable[[Recovered], None]) -> None:
        self._context, self._store, self._me = context, context.store, heartbeat.me
        self._heartbeat, self._report = heartbeat, report
        self._suspect_since: dict[int, float] = {}
        self._unreported: Recovered | None = None  # Kept in case the reply to its commit is lost.

    def awaits_recovery(self) -> bool:
        """Whether a worker that has ended may hold jobs, which this one will get to take back."""
        try:
            return self._store.read(worker_rows.any_gone_with_jobs, self._me.id) or self._unreported is not None
        except DatabaseError:
            return True

    def take_jobs_back(self) -> None:
        settings, store = self._context.settings, self._store
        if self._unreported and store.read(took_effect, self._unreported, self._me.label):
            self._report_recovery()
        self._unreported = None
        # If our own heartbeats began only recently, the database may have been down, and others may not have had time
        # to beat again. So we deal only with the deaths that a supervisor has confirmed.
        is_young = self._heartbeat.unbroken_for < settings.dead_after
        now, suspects = time.monotonic(), store.read(replacing.confirmed if is_young else worker_rows.suspects)
        self._suspect_since = {id: self._suspect_since.get(id, now) for id in suspects if id != self._me.id}
        for worker_id, since in self._suspect_since.items():
            has_waited = now - since > settings.dead_after
            rules = {name: job.retry_rule for name, job in self._context.registry.snapshot().jobs.items()}
            delays = {name: rule.delay for name, rule in rules.items() if isinstance(rule.delay, int | float)}
            rescuer = Rescuer(self._me.label, self._heartbeat.unbroken_for, settings, has_waited, delays)
            store.write(self._take_back, worker_id, rescuer, patience=0)
            self._report_recovery()

    def _take_back(self, conn: Connection, worker_id: int, rescuer: Rescuer) -> None:
        self._unreported = recover(conn, worker_id, rescuer)

    def _report_recovery(self) -> None:
        recovered, self._unreported = self._unreported, None
        if recovered:
            self._report(recovered)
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
