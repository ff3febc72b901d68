"""Turns the due occurrences of this worker's schedules, and of all that were set at run time, into jobs."""

import logging
import time

from workhorse.core.attempt.context import Context
from workhorse.db.connection import BATCH
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.schedules import runs

log = logging.getLogger("workhorse.schedules")

_FIRED_PER_TRANSACTION = 50
# Seconds
_WHILE_ANOTHER_FIRES = 0.05
_LEAVE_DAMAGED_FOR = 60


class Scheduler:
    def __init__(self, context: Context, keys: frozenset[str], label: str) -> None:
        self._context = context
        self.keys = keys
        self._label = label
        self._left_until: dict[str, float] = {}
        self._passed_over = 0
        self.is_caught_up = False  # Whether nothing was due when it last looked.
        self._cut_off_at: float | None = None

    def fire_only_what_is_due_now(self) -> None:
        """Ignores later occurrences, so that a draining worker ends even if a schedule's runs outlast its period."""
        self._cut_off_at = time.monotonic()

    def tally(self) -> None:
        """Count the runs that have ended, of any schedule."""
        store = self._context.store
        while ended := store.read(runs.ended):
            if store.write(runs.tally, ended, patience=LOCK_WAIT) < BATCH:
                return

    def fire(self) -> tuple[bool, float]:
        """Fires what is due. Returns whether that made jobs, and the seconds until it should look again."""
        made_jobs, wait = self._fire()
        self.is_caught_up = wait > 0
        return made_jobs, wait

    def _fire(self) -> tuple[bool, float]:
        store, interval = self._context.store, self._context.settings.polling_interval
        has_ended, look_in = store.read(runs.outlook)
        if has_ended:
            self.tally()
            _, look_in = store.read(runs.outlook)
        if not self.keys and look_in is None:
            return False, interval
        now, upcoming = time.monotonic(), store.read(runs.upcoming, interval, self.keys).items()
        waits = {key: wait for key, wait in upcoming if self._left_until.get(key, now) <= now}
        horizon = interval if self._cut_off_at is None else self._cut_off_at - time.monotonic()
        waits = {key: wait for key, wait in waits.items() if wait <= horizon}
        due = [key for key, wait in waits.items() if wait <= 0][:_FIRED_PER_TRANSACTION]
        pause, were_set = min(waits.values(), default=interval), []
        if look_in is not None and look_in <= horizon:
            pause = min(pause, max(look_in, _WHILE_ANOTHER_FIRES))
            if look_in <= 0:
                were_set = store.read(runs.to_look_at, min(horizon, 0), self._passed_over, _FIRED_PER_TRANSACTION)
        if not were_set:
            self._passed_over = 0
            if not due:
                return False, pause
        known = self._context.registry.jobs
        fired = store.write(runs.fire, {*due, *were_set}, self._label, known, patience=LOCK_WAIT)
        # Those that an application's transaction has locked stay at the front, and must not hold up the rest.
        self._passed_over = self._passed_over + len(were_set) if fired.locked.isdisjoint(were_set) else 0
        for key, note in fired.dropped.items():
            log.warning("schedule %s %s", key, note)
        for key, damage in fired.damaged.items():
            log.error("schedule %s cannot be read, and does not fire: %s", key, damage)
            self._left_until[key] = now + _LEAVE_DAMAGED_FOR
        if fired.jobs:
            self._context.hub.announce()
        return bool(fired.jobs), 0 if fired.jobs or fired.dropped or were_set else _WHILE_ANOTHER_FIRES
