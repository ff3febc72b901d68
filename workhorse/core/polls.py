"""What a poll reads first, and how often a worker polls. The one list of timers is in `Lookout.look`.

An idle worker polls all day, so a single statement reads the times of all features. That is why they meet here.
"""

import math
import time
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import case, exists, select

from workhorse.batches import batch_rows
from workhorse.core import timers
from workhorse.core.queues.settle import Settler
from workhorse.core.upkeep import Timer
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.keys.successors import Successors
from workhorse.limits import budgets, steering
from workhorse.model.times import SECOND
from workhorse.tables.schema import const, meta, nudges

# A busy worker waits this multiple of what its last poll took before the next, so that polls take a small share of
# its time. `_LATEST` caps the wait.
_SPACING = 40
_SPACING_WHEN_WOKEN = 15  # A notification says that there is something new to find.
_SPACING_OF_SETTLING = 20  # Settling can take far longer than a poll's reads, so it has a smaller multiple.
# Seconds
_SOONEST, _LATEST = 0.05, 0.5
FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.1


class Outlook(NamedTuple):
    """What a poll finds to do. `now` is the database's time."""

    now: int
    is_nudged: bool
    any_batch_runs: bool
    timers: list[Timer]  # Those that are set, in the order in which to run them.

    @property
    def passed(self) -> list[Timer]:
        return [timer for timer in self.timers if timer.at <= self.now]

    @property
    def has_work(self) -> bool:
        return self.is_nudged or bool(self.passed)

    @property
    def next_timer_in(self) -> float:
        """The seconds until this worker should poll for a timer."""
        return (min((timer.at + timer.leeway for timer in self.timers), default=math.inf) - self.now) / SECOND


class Lookout:
    def __init__(self, settler: Settler, successors: Successors) -> None:
        self._settler = settler
        self._promote = partial(timers.promote, hold_back=successors.hold_back)
        self.pauses = steering.Pauses()  # They are read again whenever the queues' settings have changed.

    def look(self, conn: Connection) -> Outlook:
        now, next_due, next_deadline, is_nudged, settings_version, next_budget, running_batch = conn.rows(_read)[0]
        if settings_version != self.pauses.version:
            self.pauses = steering.load(conn, settings_version)
        found = []
        if self.pauses.next_end is not None:
            found.append(Timer(self.pauses.next_end, steering.end_passed))
        if next_deadline is not None:
            found.append(Timer(next_deadline, timers.expire))
        if next_due is not None:
            found.append(Timer(next_due, self._promote))
        if next_budget is not None:
            found.append(self._settler.timer(next_budget))
        return Outlook(now, bool(is_nudged), running_batch is not None, found)


def _read(sql: Dialect) -> Any:
    return select(
        sql.now,
        timers.first(sql, "due").scalar_subquery(),
        timers.first(sql, "deadline").scalar_subquery(),
        case((exists(select(const(1)).select_from(nudges)), const(1)), else_=const(0)),
        select(meta.c.amount).where(meta.c.name == const("queue_settings")).scalar_subquery(),
        budgets.first_wake().scalar_subquery(),
        batch_rows.first_running().scalar_subquery(),
    )


class PollClock:
    """Spaces a busy worker's polls: as close as can be while they stay a small part of its time.

    Its times are those of `time.monotonic`.
    """

    def __init__(self) -> None:
        self._polled_at = self._poll_took = self._settling_took = 0.0
        self.retry_in = FIRST_RETRY  # The pause while another transaction holds a queue or a job that we need.

    def due_in(self, is_woken: bool) -> float:
        spacing = _SPACING_WHEN_WOKEN * self._poll_took if is_woken else max(_SPACING * self._poll_took, _SOONEST)
        spacing = max(spacing, _SPACING_OF_SETTLING * self._settling_took)
        return self._polled_at + min(spacing, _LATEST) - time.monotonic()

    def begin_poll(self) -> None:
        self._poll_took = self._settling_took = 0.0

    def note_reading(self, began_at: float) -> None:
        self._polled_at = time.monotonic()
        self._poll_took += self._polled_at - began_at

    def note_settling(self, began_at: float) -> None:
        self._settling_took = max(self._settling_took, time.monotonic() - began_at)

    def note_spare_slots(self) -> None:
        """Forgets the time that settling took. With slots to spare it delays no job, so polls need not be rarer."""
        self._settling_took = 0.0

    def end_poll(self, *, was_contended: bool) -> None:
        self.retry_in = min(2 * self.retry_in, _LONGEST_RETRY) if was_contended else FIRST_RETRY
