"""Compares the problems with what each target has been told, and decides which messages are due."""

from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from functools import cached_property

from msgspec.structs import replace

from workhorse.alerts import alert_rows, texts
from workhorse.alerts.alert_rows import Change, Entry
from workhorse.alerts.targets import Target
from workhorse.core import job_queries
from workhorse.core.liveness import worker_rows
from workhorse.db.connection import Connection
from workhorse.history import activity
from workhorse.model.errors import NotFound
from workhorse.model.states import SUCCEEDED
from workhorse.model.times import SECOND, to_micros
from workhorse.problems.finders import FOLLOW_FROM_A_FAULT, find_with_effects
from workhorse.problems.kinds import Problem
from workhorse.schedules import catch_up, schedule_rows
from workhorse.schedules.lateness import is_for_want_of_a_worker
from workhorse.tables import rows

# These are one trouble, seen from different sides: a process that is connected finds the cause, and another only
# fails to connect. So a target hears of the first of them only, and of the end once all have gone.
DATABASE = "database"
_OF_THE_DATABASE = ("unreachable", "read_only", "disk_full", "no_connections", "write_lock")

_COME_WITH_A_RESTART = ("unserved", "no_worker", "schedule_conflict")
_HIDDEN_BY_A_PAUSE = ("retrying", "backlog", "blocked", "unserved")
_MINUTES_OF_RECENT_LIFE = 3  # A worker leaves a trace in the activity at least twice a minute.

# In multiples of `dead_after`
_TIME_TO_BOOT = 6
_TIME_TO_STAY_AWAY = 5

_REPEAT_AFTER = 86_400 * SECOND
_SUCCESSES_IN_A_ROW = 3
_SHORTEST_DAY = timedelta(hours=23)


def topic_of(problem: Problem) -> str:
    """A target has one open alert for each topic."""
    return DATABASE if problem.kind in _OF_THE_DATABASE else problem.key


class Look:
    """One reading of the problems and the alerts, with the changes that follow from it. It writes nothing."""

    def __init__(
        self,
        conn: Connection,
        targets: Mapping[str, Target],
        audience_of: Callable[[Problem], Collection[Target]],
        dead_after: float,
        told_by_host: Mapping[str, Problem],
        before: Mapping[tuple[str, str], Entry],
        has_just_failed: bool,
    ) -> None:
        """`told_by_host` has, by target, what this host has announced while it could not write.

        `before` are the alerts of this process's last look. `has_just_failed` is whether it has lately met an outage.
        """
        self._conn, self._targets, self._dead_after = conn, targets, dead_after * SECOND
        # The alerts are read first. If another process acts on a later state, `alert_rows.apply` then sees it.
        self.alerts = {(one.target, topic_of(one.problem)): one for one in alert_rows.open_alerts(conn)}
        self.problems, self._effects = find_with_effects(conn)
        self._now = rows.now(conn)
        beats = (one.heartbeat_at for one in worker_rows.listing(conn))
        self.shows_writes = any(abs(self._now - to_micros(at)) <= self._dead_after for at in beats)
        is_told_of_outage = bool(told_by_host) or any(topic == DATABASE for _, topic in self.alerts)
        self._is_after_an_outage = has_just_failed or is_told_of_outage
        self._outputs: dict[int, str | None] = {}
        current = {topic_of(problem): problem for problem in reversed(self.problems)}
        self.changes = [
            Change(old, Entry(old.problem if old else problem, id, at=self._now))
            for id, problem in told_by_host.items()
            for old in [self.alerts.get((id, DATABASE))]
        ]
        settled = {(id, DATABASE) for id in told_by_host}
        for (id, topic), alert in self.alerts.items():
            if id in targets and (id, topic) not in settled:
                self.changes += self._follow(alert, current.get(topic))
        for problem in self.problems:
            for target in audience_of(problem):
                place = (target.id, topic_of(problem))
                # A target that is down is not told of that.
                if place not in self.alerts and place not in settled and problem.key != f"alert_failing:{target.id}":
                    settled.add(place)
                    self.changes.append(self._begin(target, problem, before.get(place)))

    def _begin(self, target: Target, problem: Problem, before: Entry | None) -> Change:
        if before and before.is_announced and before.gone_at is None and problem.severity != "notice":
            # Only version 0.2 ends an alert so abruptly. It does not see this problem, and would end it again.
            return self._announce(None, target, problem, is_hidden=True)
        wants_a_worker = problem.kind in _COME_WITH_A_RESTART or is_for_want_of_a_worker(problem)
        # After an outage the workers come back one by one, and the rows of the others still look stalled.
        may_be_left_over = problem.kind in FOLLOW_FROM_A_FAULT and topic_of(problem) != DATABASE
        if (may_be_left_over and self._is_after_an_outage) or (wants_a_worker and self._may_be_a_restart):
            return Change(None, Entry(problem, target.id, is_announced=False, is_held_back=True, at=self._now))
        return self._announce(None, target, problem)

    def _follow(self, alert: Entry, problem: Problem | None) -> Iterator[Change]:
        """Yields the next step of an alert, if one is due. `problem` is None if it is not there just now."""
        target, age = self._targets[alert.target], abs(self._now - alert.at)
        if alert.is_held_back:
            if problem is None:
                yield Change(alert, None)
            elif age >= _TIME_TO_BOOT * self._dead_after:
                yield self._announce(alert, target, problem)
        elif not alert.is_announced:  # Version 0.2 could not deliver it.
            yield self._announce(alert, target, problem or alert.problem)
        elif problem is None:
            if self._has_stayed_away(alert):
                yield Change(alert, None, texts.about_problem(target, replace(alert.problem, ended=True)))
            elif alert.gone_at is None:
                yield Change(alert, replace(alert, gone_at=self._now))
        elif alert.gone_at is not None or not alert.at:
            yield Change(alert, replace(alert, gone_at=None, at=alert.at or self._now))
        elif problem.severity == "critical" and age >= _REPEAT_AFTER:
            yield self._announce(alert, target, problem, is_repeat=True, is_hidden=alert.is_hidden)

    def _announce(
        self, old: Entry | None, target: Target, problem: Problem, *, is_repeat: bool = False, is_hidden: bool = False
    ) -> Change:
        if (job := problem.job) and job.id not in self._outputs:
            attempts = job_queries.history(self._conn, job.id, limit=1)
            self._outputs[job.id] = attempts[0].log if attempts else None
        message = texts.about_problem(target, problem, self._outputs[job.id] if job else None, is_repeat=is_repeat)
        return Change(old, Entry(problem, target.id, at=self._now, is_hidden=is_hidden), message)

    def _has_stayed_away(self, alert: Entry) -> bool:
        problem = alert.problem
        if problem.severity == "notice":  # Such as a pause, which ends when an operator says so.
            return True
        if alert.gone_at is None or abs(self._now - alert.gone_at) < _TIME_TO_STAY_AWAY * self._dead_after:
            return False
        return not (
            self._is_only_hidden(problem) or (problem.schedule and self._is_in_doubt(problem.schedule, problem))
        )

    def _is_only_hidden(self, problem: Problem) -> bool:
        """Whether a pause or a worse problem has taken this one's place. Neither mends anything."""
        keys = {one.key for one in self.problems}
        is_paused = f"name_paused:{problem.name}" in keys or f"queue_paused:{problem.queue}" in keys
        if problem.key in self._effects or (is_paused and problem.kind in _HIDDEN_BY_A_PAUSE):
            return True
        ran_out = any(one.kind == "failures" and one.name == problem.name for one in self.problems)
        return problem.kind == "retrying" and ran_out

    def _is_in_doubt(self, key: str, problem: Problem) -> bool:
        """Whether a schedule has yet to show, by its runs, that this problem of it is over."""
        try:
            schedule = schedule_rows.get(self._conn, key)
        except NotFound:
            return False
        if schedule.retired or schedule.damage:
            return False
        if schedule.pause:  # A pause hides the problem, and mends nothing.
            return True
        if problem.kind != "schedule_failing" or set(schedule.recent[-_SUCCESSES_IN_A_ROW:]) <= {SUCCEEDED}:
            return False
        # One success must do where the next run is far off, and where an operator has run it after mending it.
        declared = schedule.declaration
        if declared.is_at_boot or catch_up.upcoming(declared, schedule.next_at) - schedule.next_at >= _SHORTEST_DAY:
            return False
        last = job_queries.get(self._conn, [schedule.last_job_id] if declared.cron and schedule.last_job_id else [])
        due = [job.occurrence for job in last if job.occurrence]
        return all(catch_up.upcoming(declared, at - timedelta(seconds=1)) == at for at in due)

    @cached_property
    def _may_be_a_restart(self) -> bool:
        return any(minute.due is not None for minute in activity.last_minutes(self._conn, _MINUTES_OF_RECENT_LIFE))
