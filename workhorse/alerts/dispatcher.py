"""Serves `alert_to`, `mail_output` and `heartbeat_url`: it posts messages to the outbox, and sends couriers out."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable

import msgspec

from workhorse.alerts import outbox, texts
from workhorse.alerts.alerter import SECOND_LOOK_AFTER, Spacing, may_be_a_restart
from workhorse.alerts.alerting import Target
from workhorse.alerts.couriers import TIMEOUT, Courier
from workhorse.alerts.outbox import Message, Told
from workhorse.core import job_queries
from workhorse.core.liveness import leases
from workhorse.db.connection import Connection
from workhorse.model.attempts import Outcome
from workhorse.model.text import counted
from workhorse.model.times import SECOND
from workhorse.problems.finders import find_problems
from workhorse.problems.kinds import Problem
from workhorse.registry import Registry
from workhorse.tables import rows
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

# Seconds
HEARTBEAT_EVERY = 60.0
_LEASE_WHILE_POSTING = 30.0
_LONGEST_RETRY_PAUSE = 120.0
_PATIENCE_AT_A_STOP = 3.0
_TIDY_EVERY = 3600.0

_MOST_COURIERS = 16  # Targets that are down get half of them at most.


class Dispatcher:
    def __init__(self, store: Store, registry: Registry, interval: float = 2.0) -> None:
        registry.alerting.check()
        self._store, self._registry, self._alerting = store, registry, registry.alerting
        self._interval, self._spacing = interval, Spacing(interval)
        self._token = secrets.randbits(62)
        self._outputs: deque[Outcome] = deque()
        self._couriers: dict[str, Courier] = {}
        self._heartbeat_at = self._tidy_at = 0.0
        self._is_closed = False

    @property
    def is_used(self) -> bool:
        return self._alerting.is_used

    @property
    def wants_output(self) -> bool:
        return bool(self._alerting.mails_output)

    def add_output(self, outcome: Outcome) -> None:
        """Takes an attempt that has a log. It returns at once, since the worker's poller calls it."""
        schedules, keys = self._registry.schedules, self._alerting.mails_output.copy()
        names = [schedules[key].job for key in keys if key in schedules]
        if any(outcome.claim.name in (name, self._registry.local_names.get(name)) for name in names):
            if len(self._outputs) < outbox.MOST_WAITING:
                self._outputs.append(outcome)
            else:
                log.error("the output of job %s is not sent: too many messages wait", outcome.claim.id)

    def look(self) -> float | None:
        """Posts what began or ended, and gives the heartbeat. Returns the seconds until it should look again."""
        if not self.is_used:
            return None
        began = time.monotonic()
        problems = self._store.read(find_problems)
        pause = self._spacing.pause_after(time.monotonic() - began)
        if has_news := self._post_changes(problems):
            pause = self._interval
        if self._alerting.heartbeat and all(problem.severity != "critical" for problem in problems):
            self._give_heartbeat(self._alerting.heartbeat)
            pause = pause if has_news else min(pause, max(self._heartbeat_at - time.monotonic(), self._interval))
        return pause

    def dispatch(self) -> None:
        """Starts a courier for each target that has messages."""
        for target, most in self._due(at_once=False):
            self._send_out(target, Courier.deliver, most)

    def send_now(self) -> bool:
        """Looks and delivers once, from outside a worker. Returns False if a target of `alert_to` is down."""
        if not (targets := self._alerting.targets()):
            return True
        self._post_changes(self._store.read(find_problems))
        self.close(patient=True)
        return not targets.keys() & self._store.read(outbox.troubles).keys()

    def close(self, *, patient: bool) -> None:
        """Gives the couriers a last moment. What they do not deliver waits in the outbox for another process."""
        give_up_at = time.monotonic() + (TIMEOUT + _PATIENCE_AT_A_STOP if patient else _PATIENCE_AT_A_STOP)
        try:
            due = self._due(at_once=patient)
            while (due or self._busy()) and time.monotonic() < give_up_at:
                due = [(target, most) for target, most in due if not self._send_out(target, Courier.deliver, most)]
                time.sleep(0.02)
        finally:
            self._is_closed = True
            for courier in self._busy().values():
                courier.sender.cut()
            give_up_at = time.monotonic() + 1  # They hand their leases back.
            for courier in self._busy().values():
                courier.join(give_up_at - time.monotonic())

    def _due(self, *, at_once: bool) -> list[tuple[Target, int]]:
        """Returns the targets with messages, each with its limit of couriers. `at_once` ends a failing one's pause."""
        self._post_outputs()
        if not (targets := self._alerting.targets()):
            return []
        waiting = self._store.read(outbox.waiting)
        if waiting and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_EVERY
            if count := self._store.write(outbox.remove_old):
                log.error("%s could not be delivered in a week, and will not be", counted(count, "message"))
        if not (ids := waiting.keys() & targets.keys()):
            return []
        troubles, now = self._store.read(outbox.troubles), self._store.read(rows.now)
        down = sorted((one for one in troubles.values() if one.target in ids), key=lambda one: one.last_at)
        again = [one for one in down if at_once or abs(now - one.last_at) / SECOND >= self._retry_pause(one)]
        return [
            *((targets[id], _MOST_COURIERS) for id in ids - troubles.keys()),
            *((targets[one.target], _MOST_COURIERS // 2) for one in again),
        ]

    def _retry_pause(self, trouble: outbox.Trouble) -> float:
        """The pause is as long as the trouble has lasted, so it doubles."""
        return min(max((trouble.last_at - trouble.first_at) / SECOND, 5 * self._interval), _LONGEST_RETRY_PAUSE)

    def _busy(self) -> dict[str, Courier]:
        return {id: courier for id, courier in self._couriers.copy().items() if courier.is_alive()}

    def _send_out(self, target: Target, errand: Callable[[Courier], None], most: int) -> bool:
        """Starts a courier, unless the target has one or `most` are busy. Returns whether it did."""
        if target.id in (busy := self._busy()) or len(busy) >= most or self._is_closed:
            return False
        self._couriers[target.id] = courier = Courier(self._store, target, errand)
        courier.start()
        return True

    def _give_heartbeat(self, target: Target) -> None:
        if time.monotonic() >= self._heartbeat_at:
            # Nobody releases this lease, so the other workers leave out this minute.
            is_mine = self._store.write(leases.take, f"{target.id} beat", self._token, 0.9 * HEARTBEAT_EVERY)
            self._heartbeat_at = time.monotonic() + HEARTBEAT_EVERY * (1 if is_mine else 0.2)
            if is_mine:
                self._send_out(target, Courier.request, _MOST_COURIERS + 1)

    def _post_outputs(self) -> None:
        if outcomes := list(self._outputs.copy()):
            if refused := self._store.write(self._post_output_of, outcomes).count(False):
                log.error("%s with output are not sent: too many wait", counted(refused, "message"))
            for _ in outcomes:
                self._outputs.popleft()

    def _post_output_of(self, conn: Connection, outcomes: list[Outcome]) -> list[bool]:
        jobs = {job.id: job for job in job_queries.get(conn, {outcome.claim.id for outcome in outcomes})}
        messages: list[tuple[str, Message]] = []
        for outcome in outcomes:
            job, output = jobs.get(outcome.claim.id), outcome.notes and outcome.notes.log
            if job and output and job.schedule in self._alerting.mails_output:
                message = texts.about_output(job, output, outcome.failure.message if outcome.failure else None)
                messages += [(target.id, message) for target in self._alerting.targets_of(job.schedule)]
        return outbox.post(conn, messages)

    def _post_changes(self, problems: list[Problem]) -> bool:
        """Posts the changes that a second look confirms. Returns whether there seemed to be any."""
        suspected = {_identity(change) for change in self._changes(problems)}
        if suspected:
            time.sleep(SECOND_LOOK_AFTER)
            if self._store.write(leases.take, "outbox_lease", self._token, _LEASE_WHILE_POSTING):
                try:
                    changes = [
                        one for one in self._changes(self._store.read(find_problems)) if _identity(one) in suspected
                    ]
                    self._store.write(outbox.post_changes, self._store.read(_with_messages, changes))
                finally:
                    self._store.write(leases.release, self._token)
        return bool(suspected)

    def _changes(self, problems: list[Problem]) -> list[Told]:
        if not (targets := self._alerting.targets()):
            return []
        told, passing = self._store.read(outbox.told), may_be_a_restart(self._store, problems)
        known, current = {(one.target, one.problem.key) for one in told}, {problem.key for problem in problems}
        new = [
            Told(target.id, problem)
            for problem in problems
            if problem.severity != "notice" and problem.key not in passing
            for target in self._alerting.targets_of(problem.schedule)
            # A target that is down is not told of that.
            if (target.id, problem.key) not in known and problem.key != f"alert_failing:{target.id}"
        ]
        over = [one for one in told if one.target in targets and one.problem.key not in current]
        return [*new, *(Told(one.target, msgspec.structs.replace(one.problem, ended=True)) for one in over)]


def _identity(change: Told) -> tuple[str, str, bool]:
    return change.target, change.problem.key, change.problem.ended


def _with_messages(conn: Connection, changes: list[Told]) -> list[tuple[Told, Message]]:
    messages: dict[tuple[str, bool], Message] = {}
    for problem in (change.problem for change in changes):
        if (problem.key, problem.ended) not in messages:
            attempts = job_queries.history(conn, problem.job.id, limit=1) if problem.job else []
            output = attempts[0].log if attempts else None
            messages[problem.key, problem.ended] = texts.about_problem(problem, output)
    return [(change, messages[change.problem.key, change.problem.ended]) for change in changes]
