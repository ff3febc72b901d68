"""Turns the due occurrences of this worker's schedules into jobs."""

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
        self.tally()
        if not self.keys:
            return False, interval
        now, upcoming = time.monotonic(), store.read(runs.upcoming, interval).items()
        waits = {key: wait for key, wait in upcoming if key in self.keys and self._left_until.get(key, now) <= now}
        if self._cut_off_at is not None:
            waits = {key: wait for key, wait in waits.items() if wait <= self._cut_off_at - time.monotonic()}
        due = [key for key, wait in waits.items() if wait <= 0][:_FIRED_PER_TRANSACTION]
        if not due:
            return False, min(waits.values(), default=interval)
        fired = store.write(runs.fire, due, self._label, patience=LOCK_WAIT)
        for key, note in fired.dropped.items():
            log.warning("schedule %s %s", key, note)
        for key, damage in fired.damaged.items():
            log.error("schedule %s cannot be read, and does not fire: %s", key, damage)
            self._left_until[key] = now + _LEAVE_DAMAGED_FOR
        if fired.jobs:
            self._context.hub.announce()
        return bool(fired.jobs), 0 if fired.jobs or fired.dropped else _WHILE_ANOTHER_FIRES
