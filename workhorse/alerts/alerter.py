"""Announces each problem when it begins and when it ends: from one process, at least once."""

import contextlib
import contextvars
import logging
import os
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from workhorse.alerts import alert_rows
from workhorse.alerts.command import COMMAND_TIMEOUT
from workhorse.alerts.problems import CALLBACKS_FAIL
from workhorse.core.liveness import leases
from workhorse.history import activity
from workhorse.model.text import MAX_SUMMARY, storable, without_passwords
from workhorse.problems.finders import find_problems
from workhorse.problems.kinds import Problem
from workhorse.schedules.lateness import is_for_want_of_a_worker
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

# Returns True if the alert got through, and else the error, or False.
Deliver = Callable[[Problem], bool | BaseException]

# Seconds
_DELIVERY_TIMEOUT = 1.5 * COMMAND_TIMEOUT
_LEASE_WHILE_DELIVERING = 2 * COMMAND_TIMEOUT
# Two looks this far apart must agree: one alone may fall between the end of a run and the start of the next.
SECOND_LOOK_AFTER = 0.25
# How long a restart or a deploy may leave work without a worker.
_TIME_TO_BOOT = 60.0

_COME_WITH_A_RESTART = ("unserved", "no_worker", "schedule_conflict")

_INTERVALS_AFTER_A_FAILURE = 5
# Looking for problems takes this part of the time, unless that would delay alerts for longer than the longest pause.
_SHARE_OF_TIME = 0.02
_LONGEST_PAUSE = 60.0
# While alerts fail, so many are kept beyond their problem's end.
_MOST_OWED = 100
_MOST_HANGING = 100
_THREAD = "workhorse-delivery"
# A worker leaves a trace in the activity at least twice a minute.
_MINUTES_OF_RECENT_LIFE = 3


def _why_undelivered(deliver: Deliver, alert: Problem) -> str | None:
    """Deliver an alert, and say why if that fails. A callback that hangs is left behind, for later alerts' sake."""
    if sum(thread.name == _THREAD for thread in threading.enumerate()) >= _MOST_HANGING:
        reason = f"{_MOST_HANGING} on_problem callbacks hang; restart the worker"
        log.error("%s is not announced: %s", alert.key, reason)
        return reason
    outcome: list[bool | BaseException] = []
    variables = contextvars.copy_context()
    thread = threading.Thread(target=lambda: outcome.append(variables.run(deliver, alert)), name=_THREAD, daemon=True)
    thread.start()
    thread.join(_DELIVERY_TIMEOUT)
    if not outcome:
        reason = f"an on_problem callback hangs: {alert.key} was not delivered in {_DELIVERY_TIMEOUT:g} s"
        log.error("%s", reason)
        return reason
    if isinstance(error := outcome[0], BaseException):
        return without_passwords(storable("".join(traceback.format_exception_only(error)).strip(), MAX_SUMMARY))
    return None if outcome[0] else "alert_command or an on_problem callback failed; its sender's log has the error"


class Spacing:
    """Spaces the looks for problems by what they cost."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._last_look_took = 0.0

    def pause_after(self, look_took: float) -> float:
        """Returns the pause before the next look. It ignores one slow look, since alerts matter most in a stall."""
        cost, self._last_look_took = min(look_took, self._last_look_took), look_took
        return max(self._interval, min(cost / _SHARE_OF_TIME, _LONGEST_PAUSE))


class Alerter:
    """An alert that does not get through is tried again, and is a problem of its own meanwhile."""

    def __init__(self, store: Store, deliver: Deliver, interval: float = 2.0) -> None:
        self._store = store
        self._deliver = deliver
        self._interval = interval
        self._token = secrets.randbits(62)
        self._spacing = Spacing(interval)
        self.has_failed = False

    def announce_changes(self) -> float:
        """Returns the seconds until it should look again."""
        began, self.has_failed = time.monotonic(), False
        suspected = {(alert.key, alert.ended) for alert in self._due_alerts()}
        pause = self._spacing.pause_after(time.monotonic() - began)
        if suspected:
            time.sleep(SECOND_LOOK_AFTER)
            if self._take_lease():
                try:  # The lease's last holder may have sent them, so they are read again.
                    self._announce([alert for alert in self._due_alerts() if (alert.key, alert.ended) in suspected])
                finally:
                    self._store.write(leases.release, self._token)
        if self.has_failed:
            return max(pause, self._interval * _INTERVALS_AFTER_A_FAILURE)
        return self._interval if suspected else pause

    def _announce(self, due: list[Problem]) -> None:
        beginnings = [alert for alert in due if not alert.ended]
        self._store.write(alert_rows.note_owed, beginnings[:_MOST_OWED])
        failed: dict[str, str] = {}
        for alert in due:
            if alert.key in failed:  # An end is never told before its beginning.
                continue
            if not self._take_lease():
                break
            if reason := _why_undelivered(self._deliver, alert):
                failed[alert.key] = reason
                if len(failed) == 1:  # It shows at once, since each further alert may take as long to fail.
                    self._store.write(alert_rows.note_failed, failed)
            else:
                self._store.write(alert_rows.note_delivered, alert)
        self.has_failed = bool(failed)
        if len(failed) > 1:
            self._store.write(alert_rows.note_failed, failed)

    def _take_lease(self) -> bool:
        return self._store.write(leases.take, "alert_lease", self._token, _LEASE_WHILE_DELIVERING)

    def _due_alerts(self) -> list[Problem]:
        """Returns the alerts to send: those that failed before, then new problems, then problems that have ended."""
        known = self._store.read(alert_rows.for_callbacks)
        # An alert about failing alerts would fail too, and so keep its own problem alive.
        current = {one.key: one for one in self._store.read(find_problems) if one.key != CALLBACKS_FAIL}
        owed = [current.get(key, entry.problem) for key, entry in known.items() if not entry.is_announced]
        passing = may_be_a_restart(self._store, current.values())
        new = [problem for key, problem in current.items() if key not in known and key not in passing]
        over = [entry.problem for key, entry in known.items() if key not in current]
        return [*owed, *new, *(msgspec.structs.replace(problem, ended=True) for problem in over)]


def may_be_a_restart(store: Store, current: Iterable[Problem]) -> set[str]:
    """The keys of problems that would end with a restart that is under way."""
    wanting = (one for one in current if one.kind in _COME_WITH_A_RESTART or is_for_want_of_a_worker(one))
    keys, ages = {alert_rows.sighting_of(one): one.key for one in wanting}, store.read(alert_rows.sightings)
    if keys.keys() != ages.keys():
        store.write(alert_rows.note_sightings, keys.keys() - ages.keys(), ages.keys() - keys.keys())
    young = {key for name, key in keys.items() if ages.get(name, 0) < _TIME_TO_BOOT}
    minutes = store.read(activity.last_minutes, _MINUTES_OF_RECENT_LIFE) if young else []
    return young if any(minute.due is not None for minute in minutes) else set()


def announce_outage(deliver: Deliver, database: str, error: Exception | None, mark: Path) -> bool:
    """Announces an outage, or with no `error` its end. The file `mark` records that it was announced."""
    if os.path.exists(mark) == (error is not None):
        return True
    problem = Problem.of(
        "unreachable",
        database,
        f"the database {database} cannot be read",
        cause=str(error or "It could not be read, and now can."),
        remedy="See to the server, the network and the URL. Workers wait, and go on by themselves.",
        ended=error is None,
    )
    if _why_undelivered(deliver, problem):
        return False
    with contextlib.suppress(OSError):  # Then each check tells again.
        if error is None:
            mark.unlink()
        else:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return True
