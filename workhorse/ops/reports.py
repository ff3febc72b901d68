"""The state of the whole system, at a cost that does not grow with it."""

import secrets
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from workhorse.core import action_log, job_queries
from workhorse.db.connection import Connection
from workhorse.history import activity, deploys, summaries, timeline
from workhorse.history import outages as outage_rows
from workhorse.history.deploys import add_past as add_past_deploy
from workhorse.history.records import KEPT_FOR, Deploy, Minute, Outage, Run, Timeline
from workhorse.model.errors import DatabaseError, InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.records import Action
from workhorse.model.states import LATER, PARKED, READY
from workhorse.model.text import checked_number
from workhorse.model.times import SECOND, Duration, aware, from_micros, seconds, to_micros
from workhorse.ops.base import Operations, checked_limit, current_actor
from workhorse.problems.database_faults import of_error
from workhorse.problems.figures import Summary
from workhorse.problems.finders import find_problems
from workhorse.problems.kinds import Problem
from workhorse.schedules import past_runs
from workhorse.tables import rows

COUNT_CAP = 100_000


class Reports(Operations):
    """Reads the state of the whole system, at a cost that does not grow with it."""

    def now(self) -> datetime:
        """Returns the database's time."""
        return from_micros(self._store.read(rows.now))

    def problems(self) -> list[Problem]:
        """Returns what is wrong, worst first."""
        try:
            return self._store.read(find_problems)
        except DatabaseError as error:
            if problem := self.fault_behind(error):
                return [problem]
            raise

    def fault_behind(self, error: DatabaseError) -> Problem | None:
        """The full disk, read-only database or lack of connections that has caused this error, if one has."""
        return of_error(error, self._unchecked)

    def summary(self, *, cap: int = COUNT_CAP) -> Summary:
        """Returns the jobs counted by state. Each count stops at `cap`."""

        def read(conn: Connection) -> Summary:
            now, states = (from_micros(rows.now(conn)), ("due", "later", "locked", "started", "failed", "expired"))
            counts = {state: job_queries.count(conn, JobFilter(states=(state,)), cap) for state in states}
            fronts = (job_queries.oldest(conn, JobFilter(), phase) for phase in (READY, PARKED, LATER))
            oldest = min((moment for moment in fronts if moment and moment <= now), default=None)
            return Summary(now=now, oldest_due_at=oldest, **counts)

        return self._store.read(read)

    def activity(self, minutes: int = 60, step: int = 1) -> list[Minute]:
        """Returns the last `minutes` with one entry for each `step` minutes, oldest first. The last is in progress.

        It reaches back 30 days. What is older than a day is known only by the hour.
        """
        checked_number(minutes, "minutes", 1, activity.KEPT_MINUTES)
        return self._store.read(activity.last_minutes, minutes, checked_number(step, "step", 1, activity.KEPT_MINUTES))

    def deploys(self, since: Duration = "30d") -> list[Deploy]:
        """Returns the deploys of the last `since`, oldest first."""
        now = self._store.read(rows.now)
        return self._store.read(deploys.between, now - round(checked_range(since) * SECOND), now)

    def timeline(self, start: datetime, end: datetime, *, match: str | None = None) -> Timeline:
        """Returns each schedule's past, missed and coming runs in a range of time, with the outages and deploys.

        Of the schedules that were set at run time it has only some. `match` finds others by a part of their key.
        """
        start, end = aware(start, "start"), aware(end, "end")
        if end <= start:
            raise InvalidInput("a timeline's end must be after its start")
        return self._store.read(timeline.read, start, end, match)

    def record_past(
        self,
        *,
        attempts: Iterable[Sequence[Any]] = (),
        runs: Sequence[Run] = (),
        deploys: Sequence[Deploy] = (),
        outages: Sequence[Outage] = (),
    ) -> None:
        """Adds history that no worker wrote, for a demo or a test. An attempt has the fields of `PastAttempt`."""
        past = [summaries.PastAttempt(*one) for one in attempts]

        def write(conn: Connection) -> None:
            for deploy in deploys:
                add_past_deploy(conn, deploy, {one.name for one in past})
            for outage in outages:
                outage_rows.add(conn, to_micros(outage.start), to_micros(outage.end) if outage.end else rows.now(conn))
            past_runs.add_invented(conn, runs)
            summaries.add_attempts(conn, past, secrets.randbits(62))

        self._store.write(write)

    def totals(self) -> tuple[int, int]:
        """Returns how many attempts have ever succeeded and failed. A killed worker's last few seconds are missing."""
        return self._store.read(activity.totals)

    def actions(self, *, limit: int | None = None, before_id: int | None = None) -> list[Action]:
        """Returns the action log, newest first. `before_id` is the last id of the previous page."""
        return self._store.read(action_log.latest, checked_limit(limit), before_id)

    def record_action(self, action: str, target: str, detail: str | None = None) -> None:
        """Adds an entry to the action log, for what an operator does outside the database, such as a restart."""
        self._store.write(action_log.add, current_actor(), action, target, detail)


def checked_range(since: Duration) -> float:
    length = seconds(since, "since", positive=True)
    if length > KEPT_FOR.total_seconds():
        raise InvalidInput(f"since must be at most {KEPT_FOR.days} days, which is as long as summaries are kept")
    return length
