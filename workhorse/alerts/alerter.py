"""Looks for problems, posts what began or ended to the outbox, and sends couriers out to deliver it."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial

from workhorse.alerts import alert_rows, couriers, texts
from workhorse.alerts.alert_rows import Change, Message
from workhorse.alerts.changes import DATABASE, Look, topic_of
from workhorse.alerts.couriers import Courier
from workhorse.alerts.marks import Marks, outage
from workhorse.alerts.targets import CALLBACKS, Alerting, Target
from workhorse.core import job_queries
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.liveness import leases
from workhorse.db.connection import Connection
from workhorse.db.database import PATIENCE, Contention
from workhorse.model.attempts import Outcome
from workhorse.model.errors import DatabaseError
from workhorse.model.text import counted
from workhorse.model.times import SECOND
from workhorse.problems.database_faults import of_error
from workhorse.problems.kinds import Problem
from workhorse.registry import Registry
from workhorse.tables import rows
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

# Seconds
HEARTBEAT_EVERY = 60.0
# Two looks this far apart must agree: one alone may fall between the end of a run and the start of the next.
_SECOND_LOOK_AFTER = 0.25
_LONGEST_PAUSE = 60.0
_LONGEST_RETRY_PAUSE = 120.0
_PATIENCE_AT_A_STOP = 3.0
_TIDY_EVERY = 3600.0

_SHARE_OF_TIME = 0.02  # Looking takes this part of the time, unless the pause would be longer than the longest.
_MARK_IS_LEFT_AFTER = 36  # In multiples of `dead_after`. By default that outlasts a check every five minutes.
_TIME_TO_RECOVER = 3  # In multiples of `dead_after`
_MOST_COURIERS = 16  # Targets that are down get half of them at most.


class Alerter:
    """Any number of processes may have one. Each change is posted by one of them, and delivered at least once."""

    def __init__(
        self, store: Store, registry: Registry, callbacks: Callbacks, dead_after: float, *, is_sandbox: bool = False
    ) -> None:
        self._store, self._registry, self._callbacks = store, registry, callbacks
        self._alerting = Alerting() if is_sandbox else registry.alerting  # A test must mail nobody.
        self._alerting.check()
        self._dead_after, self._interval = dead_after, dead_after / 5
        self._outputs: deque[Outcome] = deque()
        self._couriers: dict[str, Courier] = {}
        self._heartbeat_at = self._tidy_at = self._last_look_took = self._retry_at = self._recovered_at = 0.0
        self._failing_since: float | None = None
        self._last_look: Look | None = None
        self._is_closed = False

    def targets(self) -> dict[str, Target]:
        return ({CALLBACKS.id: CALLBACKS} if self._registry.on_problem else {}) | self._alerting.targets()

    def _audience_of(self, problem: Problem) -> list[Target]:
        return [CALLBACKS] * bool(self._registry.on_problem) + self._alerting.audience_of(problem)

    @cached_property
    def _marks(self) -> Marks:
        return Marks(self._alerting.state_dir, str(self._store))

    # --- Finding what to tell

    def look(self) -> float | None:
        """A worker's duty. Returns the seconds until it should look again."""
        if not (self.targets() or self._alerting.heartbeat):
            return None
        began = time.monotonic()
        try:
            pause = self._post_changes(mark_patience=_MARK_IS_LEFT_AFTER * self._dead_after)
        except DatabaseError as error:
            self._failing_since = self._failing_since or began
            self._recovered_at = time.monotonic() + _TIME_TO_RECOVER * self._dead_after
            # A database that only restarts should wake nobody.
            is_due = time.monotonic() >= max(self._failing_since + self._dead_after, self._retry_at)
            if is_due and not self._may_pass(error, self._failing_since) and not self.announce_outage(error):
                self._retry_at = time.monotonic() + self._dead_after
            raise
        self._failing_since = None
        assert self._last_look
        if self._alerting.heartbeat and all(one.severity != "critical" for one in self._last_look.problems):
            self._give_heartbeat(self._alerting.heartbeat)
            pause = min(pause, max(self._heartbeat_at - time.monotonic(), self._interval))
        self.dispatch()
        return pause

    def send_now(self) -> bool:
        """Looks and delivers once, from outside a worker. Returns False if a target is down.

        If the database fails, it announces that. It then raises the error, unless a problem names the cause.
        """
        began = time.monotonic()
        while True:
            try:
                self._store.check()
                if targets := set(self.targets()):
                    self._post_changes(mark_patience=0)
                    self.close(patient=True)
                    targets &= (
                        self._store.read(alert_rows.waiting).keys() & self._store.read(alert_rows.troubles).keys()
                    )
                return not targets
            except DatabaseError as error:
                if not self._may_pass(error, began):
                    is_told = self.announce_outage(error)
                    if self._last_look is None and not of_error(error, self._store):
                        raise
                    return is_told

    def _post_changes(self, *, mark_patience: float) -> float:
        """Posts the changes that a second look confirms. Returns the pause before the next look."""
        began, targets = time.monotonic(), self.targets()
        before, self._last_look = self._last_look.alerts if self._last_look else {}, None
        told, has_just_failed = self._marks.to_store(targets, mark_patience), began < self._recovered_at

        def read() -> Look:
            return self._store.read(Look, targets, self._audience_of, self._dead_after, told, before, has_just_failed)

        self._last_look = look = read()
        # One slow look is ignored, since alerts matter most in a stall.
        took = time.monotonic() - began
        cost, self._last_look_took = min(took, self._last_look_took), took
        for id in targets:
            self._marks.follow(id, is_open=(id, DATABASE) in look.alerts)
        if not (suspected := {_identity(change) for change in look.changes}):
            if not look.shows_writes:  # With no fresh heartbeat, only a try tells whether the database takes writes.
                self._store.write(alert_rows.apply, list[Change](), patience=self._interval)
            return max(self._interval, min(cost / _SHARE_OF_TIME, _LONGEST_PAUSE))
        if any(change.message for change in look.changes):
            time.sleep(_SECOND_LOOK_AFTER)
            self._last_look = look = read()
        changes = [one for one in look.changes if _identity(one) in suspected and not self._is_told_by_host(one)]
        is_applied = self._store.write(alert_rows.apply, changes, patience=self._interval)
        if is_applied:
            for id in told:
                self._marks.note_stored(id)
            for change in changes:
                if (alert := change.old or change.new) and topic_of(alert.problem) == DATABASE:
                    self._marks.follow(alert.target, is_open=change.new is not None)
        return self._interval

    def _is_told_by_host(self, change: Change) -> bool:
        """Whether it announces a trouble of the database that another process of this host has announced directly."""
        new = change.new if change.old is None and change.message else None
        return new is not None and topic_of(new.problem) == DATABASE and self._marks.has(new.target)

    def _cause(self) -> Problem | None:
        """Returns the problem that says why the database cannot be written, if the last look found one."""
        found = self._last_look.problems if self._last_look else []
        return next((problem for problem in found if topic_of(problem) == DATABASE), None)

    def _may_pass(self, error: DatabaseError, since: float) -> bool:
        """Whether the error may be no more than somebody's long transaction."""
        return isinstance(error, Contention) and not self._cause() and time.monotonic() < since + PATIENCE

    def announce_outage(self, error: DatabaseError) -> bool:
        """Tells each target once for this host, without the database. Returns whether all have been told."""
        if not self.targets():
            return True
        verb = "written" if self._last_look else "read"
        problem = self._cause() or of_error(error, self._store) or outage(str(self._store), str(error), verb)
        with self._marks.turn() as is_mine:
            audience = self._audience_of(problem) if is_mine else []
            untold = [target for target in audience if not self._marks.has(target.id)]
            failures = {target: why for target, why in self.send_directly(untold, problem).items() if why}
            for target in audience:
                if target in failures:
                    log.error("%s failed, and will be tried again: %s", target.label, failures[target])
                else:
                    self._marks.renew(target.id, problem)
        return not failures

    def _give_heartbeat(self, target: Target) -> None:
        if time.monotonic() >= self._heartbeat_at:
            # Nobody releases this lease, so the other workers leave out this minute.
            lease = (f"{target.id} beat", secrets.randbits(62), 0.9 * HEARTBEAT_EVERY)
            is_mine = self._store.write(leases.take, *lease, patience=self._interval)
            self._heartbeat_at = time.monotonic() + HEARTBEAT_EVERY * (1 if is_mine else 0.2)
            if is_mine:
                self._send_out(target, Courier.request, _MOST_COURIERS + 1)

    # --- The output of commands

    def note_output(self, attempts: Sequence[Attempt], _: object) -> None:
        """Keeps the output that `mail_output` asks for. It returns at once, since the worker's poller calls it."""
        if not self._alerting.mails_output:
            return
        schedules = self._registry.schedules
        names = {schedules[key].job for key in self._alerting.mails_output.copy() if key in schedules}
        names |= {self._registry.local_names.get(name, name) for name in names}
        for outcome in (attempt.outcome for attempt in attempts):
            if outcome and outcome.notes and outcome.notes.log and outcome.claim.name in names:
                if len(self._outputs) < alert_rows.MOST_WAITING:
                    self._outputs.append(outcome)
                else:
                    log.error("the output of job %s is not sent: too many messages wait", outcome.claim.id)

    def _post_outputs(self) -> None:
        if outcomes := list(self._outputs.copy()):
            if refused := self._store.write(self._post_output_of, outcomes, patience=self._dead_after):
                log.error("%s with output are not sent: too many wait", counted(refused, "message"))
            for _ in outcomes:
                self._outputs.popleft()

    def _post_output_of(self, conn: Connection, outcomes: list[Outcome]) -> int:
        jobs = {job.id: job for job in job_queries.get(conn, {outcome.claim.id for outcome in outcomes})}
        messages: list[tuple[str, Message]] = []
        for outcome in outcomes:
            job, output = jobs.get(outcome.claim.id), outcome.notes and outcome.notes.log
            if job and output and job.schedule in self._alerting.mails_output:
                message = texts.about_output(job, output, outcome.failure.message if outcome.failure else None)
                messages += [(target.id, message) for target in self._alerting.targets_of(job.schedule)]
        return alert_rows.post(conn, messages)

    # --- Delivering

    def send_directly(self, targets: Collection[Target], problem: Problem) -> Mapping[Target, str | None]:
        """Tells of a problem without the database. Returns for each target why that failed, or None."""
        sent: list[Courier] = []
        for target in targets:
            if len(sent) >= _MOST_COURIERS:
                sent[-_MOST_COURIERS].thread.join()
            errand = partial(Courier.send, message=texts.about_problem(target, problem))
            sent.append(Courier(self._store, self._callbacks, target).start(errand))
        for courier in sent:
            courier.thread.join()
        return {courier.target: courier.failure for courier in sent}

    def dispatch(self) -> None:
        """A worker's duty: starts a courier for each target that has messages."""
        for target, most in self._due(at_once=False):
            self._send_out(target, Courier.deliver, most)

    def close(self, *, patient: bool) -> None:
        """Gives the couriers a last moment. What they do not deliver waits in the outbox for another process."""
        longest = couriers.CALLBACK_TIMEOUT if self._registry.on_problem else couriers.TIMEOUT
        give_up_at = time.monotonic() + _PATIENCE_AT_A_STOP + patient * longest
        try:
            due = self._due(at_once=patient)
            while (due or self._busy()) and time.monotonic() < give_up_at:
                due = [(target, most) for target, most in due if not self._send_out(target, Courier.deliver, most)]
                time.sleep(0.02)
        finally:
            self._is_closed = True
            for courier in self._busy():
                courier.sender.cut()
            give_up_at = time.monotonic() + 1  # They hand their leases back.
            for courier in self._busy():
                courier.thread.join(give_up_at - time.monotonic())

    def _due(self, *, at_once: bool) -> list[tuple[Target, int]]:
        """Returns the targets with messages, each with its limit of couriers. `at_once` ends a failing one's pause."""
        self._post_outputs()
        if not (targets := self.targets()):
            return []
        waiting = self._store.read(alert_rows.waiting)
        if waiting and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_EVERY
            if count := self._store.write(alert_rows.remove_old, patience=self._dead_after):
                log.error("%s could not be delivered in a week, and will not be", counted(count, "message"))
        if not (ids := waiting.keys() & targets.keys()):
            return []
        troubles, now = self._store.read(alert_rows.troubles), self._store.read(rows.now)
        down = sorted((one for one in troubles.values() if one.target in ids), key=lambda one: one.last_at)
        again = [one for one in down if at_once or abs(now - one.last_at) / SECOND >= self._retry_pause(one)]
        return [
            *((targets[id], _MOST_COURIERS) for id in ids - troubles.keys()),
            *((targets[one.target], _MOST_COURIERS // 2) for one in again),
        ]

    def _retry_pause(self, trouble: alert_rows.Trouble) -> float:
        """The pause is as long as the trouble has lasted, so it doubles."""
        return min(max((trouble.last_at - trouble.first_at) / SECOND, self._dead_after), _LONGEST_RETRY_PAUSE)

    def _busy(self) -> list[Courier]:
        return [courier for courier in self._couriers.copy().values() if courier.thread.is_alive()]

    def _send_out(self, target: Target, errand: Callable[[Courier], None], most: int) -> bool:
        """Starts a courier, unless the target has one or `most` are busy. Returns whether it did."""
        busy = [courier.target.id for courier in self._busy()]
        if target.id in busy or len(busy) >= most or self._is_closed:
            return False
        self._couriers[target.id] = Courier(self._store, self._callbacks, target).start(errand)
        return True


def _identity(change: Change) -> tuple[str | None, str | None, bool]:
    return change.old.key if change.old else None, change.new.key if change.new else None, change.message is None
