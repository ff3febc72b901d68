"""The read with which a poll begins, and the one list of timers.

An idle worker polls all day, so a single statement reads the times of all features. That is why they meet here.
"""

import math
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


class Outlook(NamedTuple):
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
