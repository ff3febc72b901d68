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
    release: str | None = None
    application: str | None = None


class Outage(msgspec.Struct, frozen=True):
    """A time in which no worker ran at all."""

    start: datetime
    end: datetime | None  # None while it lasts.


class Usual(msgspec.Struct, frozen=True):
    """How long a job name's successes take, leaving out a present slowdown."""

    runs: int
    p50: float
    p95: float


class Slowdown(msgspec.Struct, frozen=True):
    name: str
    before: float  # Both are medians.
    after: float
    since: datetime
    deploy: Deploy | None

    @property
    def factor(self) -> float:
        return self.after / self.before


class JobType(msgspec.Struct, frozen=True):
    """How one job name fared in a range of time. A run is an attempt."""

    name: str
    share: float  # Of the time that all jobs took, from 0 to 1.
    time: float
    runs: int
    failures: int
    p50: float | None  # Of its successes, or of its failures if it has no success.
    p95: float | None
    wait: float | None  # The median time from being due to starting.
    wait_p95: float | None
    series: list[float | None]  # The mean duration in each period, oldest first. The last period is in progress.
    series_start: datetime
    series_step: float
    slowdown: Slowdown | None = None
    pause: Pause | None = None


class SlowRun(msgspec.Struct, frozen=True):
    job_id: int  # The job may have been deleted since.
    duration: float
    at: datetime  # When it ended, to within seconds.
    has_failed: bool


class Run(msgspec.Struct, frozen=True):
    """What became of an occurrence of a schedule.

    Where they are dense, one record stands for `count` occurrences with the same outcome, up to `last_occurrence`.
    """

    schedule: str
    occurrence: datetime
    outcome: str  # A job's state, MISSED or MADE_UP.
    job_id: int | None = None  # The job may have been deleted since.
    started_at: datetime | None = None
    finished_at: datetime | None = None
    duration: float | None = None  # The longest, if it stands for several.
    reason: str | None = None  # Why it was missed, or the error of a run that failed.
    count: int = 1
    last_occurrence: datetime | None = None
    jitter: float = 0  # Seconds by which it was meant to start later.

    @property
    def lateness(self) -> float | None:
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
    runs: list[Run]  # By occurrence: finished, unfinished and missed ones.
    coming: list[datetime]  # Where they are dense, only some. One that is overdue lies in the past.
    timezone: str = "UTC"
    pause: Pause | None = None


class Timeline(msgspec.Struct, frozen=True):
    start: datetime
    end: datetime
    now: datetime
    tracks: list[Track]
    outages: list[Outage]
    deploys: list[Deploy]
    workers_from: datetime | None = None  # From when in this range workers have run, if any ever has.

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
