"""Read-only views of schedules. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime, timedelta

import msgspec

from workhorse.model.records import Count, Pause
from workhorse.schedules.declaration import ScheduleDeclaration


class Schedule(msgspec.Struct, frozen=True):
    """A schedule, and how its runs have gone."""

    key: str
    """The key that names it."""
    declaration: ScheduleDeclaration
    """What it runs, and when."""
    next_at: datetime
    """Its next occurrence. That lies in the past while one is due."""
    pause: Pause | None
    """Its pause, if it is paused."""
    retired: bool
    """Whether its application has run without it, and no worker has declared it for a day."""
    declared_at: datetime
    """When a worker last declared it, to within a few minutes."""
    created_at: datetime
    """When it was first stored."""
    recent: list[str]
    """The final states of its latest runs, oldest first."""
    failures_in_a_row: int
    """How many of its latest runs have failed."""
    last_job_id: int | None
    """The id of the last run that has ended."""
    last_finished_at: datetime | None
    """When a run last ended."""
    last_success_at: datetime | None
    """When a run last succeeded."""
    last_dropped: str | None
    """Which occurrences were last dropped, in words."""
    open_runs: int
    """How many unfinished jobs it has."""
    open_job_id: int | None
    """The id of the oldest of them."""
    damage: str | None = None
    """Why its row cannot be read. The declaration is then a blank."""
    is_ahead: bool = False
    """Whether it advanced while the clock was ahead, and so passes over occurrences."""
    resumed_at: datetime | None = None
    """When its last pause ended."""
    running_runs: int = 0
    """How many of its unfinished jobs a worker has taken."""
    was_missed: bool = False
    """Whether an occurrence was dropped since its last run, and not by a pause or a slow run."""
    removed_at: datetime | None = None
    """Since when its application has run without it."""
    set_at_run_time: bool = False
    """Whether `app.schedules.set` made it, so that no code declares it."""

    def lateness(self, now: datetime) -> timedelta:
        """How long an occurrence has been due without becoming a job. A pause does not count."""
        at_rest = self.pause or self.removed_at or (self.declaration.every and self.open_runs)
        return timedelta() if at_rest else max(now - max(self.next_at, self.resumed_at or self.next_at), timedelta())


class ResumePreview(msgspec.Struct, frozen=True):
    """What would happen if a paused schedule went on now."""

    enqueues: list[datetime]
    """The occurrences that would become jobs."""
    dropped: Count
    """How many occurrences would be dropped."""
    next_at: datetime
    """The next occurrence after those."""
