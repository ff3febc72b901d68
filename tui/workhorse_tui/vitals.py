"""What every screen needs: the database's time, the workers, the problems and the counts."""

from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from workhorse.alerts.marks import outage
from workhorse.app import Workhorse
from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.errors import DatabaseError
from workhorse.model.records import Job
from workhorse.model.times import brief, clock
from workhorse.ops.words import job_word
from workhorse.problems.kinds import Problem
from workhorse_tui import cells
from workhorse_tui.lines import Line
from workhorse_tui.refresh import Feed


class Vitals:
    def __init__(self, app: Workhorse) -> None:
        self._app = app
        self._outage: Problem | None = None
        self.workers_and_time = Feed(self._read_workers_and_time, is_vital=True)
        self.problem_feed = Feed(app.problems, is_vital=True)
        self.summary_feed = Feed(app.reports.summary)
        self.feeds: list[Feed[Any]] = [self.workers_and_time, self.problem_feed, self.summary_feed]
        self.zone: tzinfo | None = None  # None is the local zone, which follows `TZ`.

    def _read_workers_and_time(self) -> tuple[list[WorkerInfo], datetime]:
        app = self._app
        try:
            return app.workers.list(), app.reports.now()
        except DatabaseError as error:
            self._outage = app.reports.fault_behind(error) or outage(app.database_name, str(error))
            raise

    @property
    def now(self) -> datetime:
        """Gives the database's time at the last read, so that ages stand still when the data does."""
        return self.workers_and_time.value[1] if self.workers_and_time.value else datetime.now(UTC)

    @property
    def workers(self) -> list[WorkerInfo]:
        return self.workers_and_time.value[0] if self.workers_and_time.value else []

    @property
    def known_problems(self) -> list[Problem] | None:
        """Gives None before the first read. While the database cannot be read, that comes before the last ones."""
        found = self.problem_feed.value
        if self.workers_and_time.error and self._outage:
            return [self._outage, *(one for one in found or () if one.key != self._outage.key)]
        return found

    @property
    def problems(self) -> list[Problem]:
        return self.known_problems or []

    def time_of(self, feed: Feed[Any]) -> datetime:
        """Returns the database's time at a feed's last read. Its rows' ages count to that, and not to now."""
        ours, theirs = self.workers_and_time.read_at, feed.read_at
        return self.now + timedelta(seconds=theirs - ours) if ours and theirs else self.now

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone)

    @property
    def zone_name(self) -> str:
        return f"{self.local(self.now):%Z}"

    def clock(self, moment: datetime) -> str:
        """Formats a moment to the minute in the chosen zone, with its date unless that is today."""
        return clock(self.local(moment), self.local(self.now))

    def instant(self, moment: datetime) -> str:
        return f"{self.clock(moment)}:{moment:%S}"

    def age(self, moment: datetime | None, role: str = "", feed: Feed[Any] | None = None) -> Line:
        return cells.text(moment and brief((self.time_of(feed) if feed else self.now) - moment), role)

    def is_replaced(self, worker: WorkerInfo) -> bool:
        return worker.state == "dead" and any(other.replaces(worker) for other in self.workers)

    def holder_of(self, job: Job) -> WorkerInfo | None:
        return next((worker for worker in self.workers if worker.id == job.worker_id), None)

    def state_of(self, job: Job) -> str:
        return job_word(job, self.holder_of(job))
