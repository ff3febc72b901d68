"""Read-only views of the past, which outlives the jobs. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime, timedelta

import msgspec

from workhorse.model.records import Pause

KEPT_FOR = timedelta(days=30)

# Outcomes of an occurrence that was dropped.
MISSED, MADE_UP = "missed", "made up"
# Why it was dropped.
PAUSED = "the schedule was paused"
SLOW_RUN = "an earlier run was in the way"
OUTAGE = "no worker was running"
NOT_FIRED = "no worker fired it in time"


class Deploy(msgspec.Struct, frozen=True):
    """The first start of a worker with changed job code, or with a new release."""

    at: datetime
    """When that worker started."""
    release: str | None = None
    """Its application's `release`."""
    application: str | None = None
    """Its application's name."""


class Outage(msgspec.Struct, frozen=True):
    """A time in which no worker ran at all."""

    start: datetime
    """When it began."""
    end: datetime | None
    """When it ended. None while it lasts."""


class Usual(msgspec.Struct, frozen=True):
    """How long a job name's successes take, leaving out a present slowdown."""

    runs: int
    p50: float
    p95: float


class Slowdown(msgspec.Struct, frozen=True):
    """A job name that takes much longer than it used to."""

    name: str
    """The job name."""
    before: float
    """Its median duration before."""
    after: float
    """Its median duration now."""
    since: datetime
    """When it became slow."""
    deploy: Deploy | None
    """The deploy at that time, if there was one."""

    @property
    def factor(self) -> float:
        """How many times as long it takes."""
        return self.after / self.before


class JobType(msgspec.Struct, frozen=True):
    """How one job name fared in a range of time. A run is an attempt."""

    name: str
    """The job name."""
    share: float
    """Its share of the time that all jobs took, from 0 to 1."""
    time: float
    """The seconds that its runs took together."""
    runs: int
    """How many runs it had."""
    failures: int
    """How many of them failed."""
    p50: float | None
    """The median duration of its successes, or of its failures if it has no success."""
    p95: float | None
    """The 95th percentile of those durations."""
    wait: float | None
    """The median time from being due to starting."""
    wait_p95: float | None
    """The 95th percentile of that time."""
    series: list[float | None]
    """The mean duration in each period, oldest first. The last period is in progress."""
    series_start: datetime
    """When the first period begins."""
    series_step: float
    """The seconds in one period."""
    slowdown: Slowdown | None = None
    """Its slowdown, if it has become slow."""
    pause: Pause | None = None
    """Its pause, if it is paused."""


class SlowRun(msgspec.Struct, frozen=True):
    """One of the slowest attempts of a job name."""

    job_id: int
    """The id of its job, which may have been deleted since."""
    duration: float
    """The seconds that it took."""
    at: datetime
    """When it ended, to within seconds."""
    has_failed: bool
    """Whether it failed."""


class Run(msgspec.Struct, frozen=True):
    """What became of an occurrence of a schedule.

    Where they are dense, one record stands for `count` occurrences with the same outcome, up to `last_occurrence`.
    """

    schedule: str
    """The schedule's key."""
    occurrence: datetime
    """The time that the schedule meant."""
    outcome: str
    """The state of its job, or "missed" or "made up"."""
    job_id: int | None = None
    """The id of its job, which may have been deleted since."""
    started_at: datetime | None = None
    """When the job started."""
    finished_at: datetime | None = None
    """When the job ended."""
    duration: float | None = None
    """The seconds that it took. If it stands for several, those of the longest."""
    reason: str | None = None
    """Why it was missed, or the error of a run that failed."""
    count: int = 1
    """How many occurrences it stands for."""
    last_occurrence: datetime | None = None
    """The last of those, if there are several."""
    jitter: float = 0
    """The seconds by which it was meant to start later."""

    @property
    def lateness(self) -> float | None:
        """The seconds by which it started late, its jitter aside."""
        return max((self.started_at - self.occurrence).total_seconds() - self.jitter, 0) if self.started_at else None


class Dropped(msgspec.Struct, frozen=True):
    """Occurrences of one schedule that were dropped for one reason, and have not been made up."""

    schedule: str
    reason: str
    count: int  # After a long gap there were more.
    first: datetime
    last: datetime
    noted_at: datetime


class Track(msgspec.Struct, frozen=True):
    """One schedule's line of a timeline."""

    key: str
    """The schedule's key."""
    runs: list[Run]
    """Its finished, unfinished and missed runs, by occurrence."""
    coming: list[datetime]
    """Its coming occurrences; where they are dense, only some. One that is overdue lies in the past."""
    timezone: str = "UTC"
    """The schedule's time zone."""
    pause: Pause | None = None
    """Its pause, if it is paused."""


class Timeline(msgspec.Struct, frozen=True):
    """The runs of the schedules in a range of time."""

    start: datetime
    """Where the range begins."""
    end: datetime
    """Where it ends."""
    now: datetime
    """The database's time."""
    tracks: list[Track]
    """One line for each schedule."""
    outages: list[Outage]
    """The times in which no worker ran."""
    deploys: list[Deploy]
    """The deploys in the range."""
    workers_from: datetime | None = None
    """From when in this range workers have run, if any ever has."""

    def why_late(self, run: Run) -> str | None:
        """Says what kept a run from starting at its occurrence, as far as this timeline shows."""
        due, started = run.occurrence, run.started_at or self.now
        if run.outcome in (MISSED, MADE_UP):
            return run.reason
        if run.count > 1 or started - due < timedelta(seconds=2):
            return None
        others = [one for track in self.tracks if track.key == run.schedule for one in track.runs if one != run]
        if any(one.outcome == MADE_UP and one.occurrence == due for one in others):
            return "it was missed, and made up later"
        if any(one.start < started and due < (one.end or self.now) for one in self.outages):
            return OUTAGE
        if any(one.occurrence < due < one.finished_at <= started for one in others if one.finished_at):
            return SLOW_RUN
        return None


class Minute(msgspec.Struct, frozen=True):
    """One step of `app.reports.activity`."""

    at: datetime
    """When the step begins."""
    succeeded: int
    """How many attempts succeeded."""
    failed: int
    """How many attempts failed, also those that are retried."""
    due: int | None
    """How many jobs were due. None if no worker looked."""
