"""Read-only views of jobs, pauses and actions. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime, timedelta
from typing import Any

import msgspec

from workhorse.model.retries import SNOOZE
from workhorse.model.states import CANCELLED, FINISHED, LATER, STARTED, JobState
from workhorse.model.times import brief


class Count(int):
    """A whole number that may have stopped at a cap. It then prints as "10,000+"."""

    capped = False
    """Whether there are more than this."""

    @classmethod
    def up_to(cls, count: int, cap: int | None) -> "Count":
        result = cls(count if cap is None else min(count, cap))
        result.capped = cap is not None and count > cap
        return result

    def __str__(self) -> str:
        return f"{int(self):,}{'+' * self.capped}"


class Enqueued(msgspec.Struct, frozen=True):
    """What `enqueue` returns."""

    id: int
    """The job's number."""
    name: str
    """The job's name."""
    queue: str | None
    """Its queue, or None."""
    priority: int
    """Its priority. Lower runs first."""
    state: JobState = "waiting"
    """Its state when it was enqueued. The record does not follow the job."""
    created: bool = True
    """False if no job was made, because one with the same key was there already. This record is then of that job."""
    public_id: str | None = None
    """The id to give to clients. Only a job with `result=True` has one, unless its enqueue gave it one."""


class Progress(msgspec.Struct, frozen=True):
    """What a job last gave to `current_job().progress`."""

    done: float
    """How much it has done."""
    total: float | None
    """How much there is in all, if the job has said so."""


class Job(msgspec.Struct, frozen=True):
    """A job, as it was when it was read."""

    id: int
    """Its number."""
    name: str
    """The name under which its function is registered."""
    state: JobState
    """Where it is in its life."""
    phase: str
    """Like `state`, but a waiting job is "later" (not due), "parked" (due, behind its queue) or "ready"."""
    queue: str | None
    """Its queue, or None."""
    priority: int
    """Lower runs first."""
    description: str | None
    """The text that listings show."""
    arguments: dict[str, Any] | None
    """Its arguments by name, as plain JSON values. None if they are unreadable or, in a listing, long."""
    attempt: int
    """How many attempts it has had since it was enqueued or last reset."""
    claim: int
    """How many attempts it has ever had. No reset rewinds this."""
    retries: int
    """How many further attempts may follow the first."""
    timeout: float | None
    """The seconds that one attempt may take."""
    max_lateness: float | None
    """If it starts more than so many seconds late, `on_job_late` is called."""
    unique_key: str | None
    """The `unique_key` that it was enqueued with."""
    schedule: str | None
    """The key of the schedule that made it."""
    occurrence: datetime | None
    """The time that its schedule meant."""
    created_at: datetime
    """When it was enqueued."""
    perform_at: datetime
    """When it is or was due. A retry moves this."""
    expires_at: datetime | None
    """No attempt starts after this time."""
    locked_at: datetime | None
    """When a worker last took it."""
    started_at: datetime | None
    """When its last attempt began."""
    finished_at: datetime | None
    """When it ended."""
    owner: str | None
    """The "host:pid" of the last worker that took it."""
    worker_id: int | None
    """The id of its worker. It is set only while the job is locked or started."""
    error_type: str | None
    """The class of its last error, by name."""
    error: str | None
    """The message of its last error."""
    meta: dict[str, Any] = {}
    """What `.options(meta=)` and the `on_enqueue` hooks have sent along."""
    debounce_key: str | None = None
    """The `debounce_key` that it was enqueued with."""
    waits_for: int | None = None
    """The id of a job with the same key, which must finish before this one becomes due."""
    batch_id: int | None = None
    """The batch that it is a member of, or follows."""
    rerun_of: int | None = None
    """The id of the job that it is a rerun of."""
    rerun_as: int | None = None
    """The id of the job that it was rerun as."""
    result: Any = None
    """What it returned, as plain JSON values. It needs `result=True`, and a listing leaves it out."""
    progress: Progress | None = None
    """The progress that it last reported. A listing leaves it out."""
    will_retry: bool = False
    """In `on_exception`: whether another attempt follows the one that failed."""
    parent_id: int | None = None
    """The id of the job that enqueued it."""
    public_id: str | None = None
    """The id to give to clients. Only a job with `result=True` has one, unless its enqueue gave it one."""

    @property
    def is_finished(self) -> bool:
        """Whether it has succeeded, failed for good, expired or been cancelled."""
        return self.phase in FINISHED

    @property
    def is_snoozed(self) -> bool:
        """Whether it has raised `Snooze`, and waits for that time to pass."""
        return self.phase == LATER and self.error_type == SNOOZE

    def duration(self, now: datetime | None = None) -> float | None:
        """Returns the seconds that its last attempt took or, with `now`, that it has run so far."""
        end = now if self.phase == STARTED else self.finished_at
        if end is None or self.started_at is None or self.started_at < self.perform_at:  # It waited for a retry.
            return None
        if self.phase == CANCELLED and self.error_type not in (None, "JobCancelled"):  # It had failed before.
            return None
        return max((end - self.started_at).total_seconds(), 0.0)

    @property
    def lateness(self) -> timedelta | None:
        """How long after `perform_at` it started. None if it has not started since."""
        return self.started_at - self.perform_at if self.started_at and self.started_at >= self.perform_at else None


class AttemptRecord(msgspec.Struct, frozen=True):
    """One entry of a job's history. An attempt that succeeded without log or progress leaves none."""

    claim: int
    """The attempt's number among all that the job has had."""
    outcome: str | None
    """How it ended, such as "failed" or "reset". None while it runs."""
    owner: str | None
    """The "host:pid" of its worker."""
    started_at: datetime | None
    """When it began."""
    finished_at: datetime | None
    """When it ended."""
    error_type: str | None
    """The class of its error, by name."""
    error: str | None
    """The message of its error."""
    traceback: str | None
    """The traceback of its error."""
    log: str | None
    """What it logged, or a command's output."""
    progress_done: float | None
    """How much it had done when it last reported."""
    progress_total: float | None
    """How much there was in all."""
    exit_status: int | None
    """A command's exit status."""
    cancelled_by: str | None
    """Who cancelled it."""


class Children(msgspec.Struct, frozen=True):
    """The jobs that one job has enqueued."""

    total: Count
    """How many there are."""
    states: dict[str, int]
    """How many of those that were counted are in each state."""
    first: list[Job]
    """A few of them. Those that need attention come first."""

    def __str__(self) -> str:
        states = ", ".join(f"{count:,} {state}" for state, count in self.states.items())
        return f"{self.total} job{'s' * (self.total != 1)}: {states}"


class SearchStep(msgspec.Struct, frozen=True):
    """One step of `app.jobs.search`."""

    found: list[Job]
    """The matches in this stretch of the table."""
    done: float
    """The share of the table that has been searched, from 0 to 1."""


class Preview(msgspec.Struct, frozen=True):
    """What an action would do, for the question that comes before it."""

    total: Count
    """How many jobs it would touch."""
    names: dict[str, int]
    """How many of them have each name, the most frequent first."""
    consequences: list[str]
    """What follows from it or cannot be undone, in sentences."""

    def by_name(self, most: int = 4) -> str:
        """Returns the `most` frequent names in words, as in "90 send_mail, 10 charge"."""
        counts = [f"{count:,} {name}" for name, count in self.names.items()]
        others = sum(list(self.names.values())[most:])
        return ", ".join(counts[:most]) + (f" and {others:,} of other names" if others else "")


class JobDetail(msgspec.Struct, frozen=True):
    """A job with all that is known about it."""

    job: Job
    """The job, with its result and progress."""
    attempts: list[AttemptRecord]
    """Its history, oldest first."""
    explanation: str
    """Why it waits, or what is the matter with it. Otherwise it is empty."""
    now: datetime
    """The database's time when this was read."""
    children: Children | None = None
    """The jobs that it has enqueued, if there are any."""


class Pause(msgspec.Struct, frozen=True):
    """The pause of a queue, a job name or a schedule."""

    by: str
    """Who paused it."""
    at: datetime
    """When the pause began."""
    reason: str | None
    """The reason that was given."""
    until: datetime | None = None
    """When it ends by itself. None if it lasts until somebody resumes."""

    @property
    def is_snooze(self) -> bool:
        """Whether a job made it by snoozing. Its `by` is then "job 17", where an operator's is "user@host"."""
        return self.by.startswith("job ") and self.by.removeprefix("job ").isdecimal()

    def in_words(self, now: datetime) -> str:
        """Describes the pause, with the time that is left of it at `now`."""
        if self.until is None:
            return str(self)
        if self.is_snooze:
            return f"snoozed by {self.by} for another {brief(self.until - now)}"
        return self._described(f" for another {brief(self.until - now)}")

    def __str__(self) -> str:
        return self._described(f" until {self.until:%Y-%m-%d %H:%M:%S} UTC" if self.until else "")

    def _described(self, end: str) -> str:
        return f"paused{end} by {self.by}" + (f": {self.reason}" if self.reason else "")


class Action(msgspec.Struct, frozen=True):
    """An entry of the action log: what an operator did, a recovery, or occurrences that were dropped."""

    id: int
    """Its number, which `app.actions.undo` takes."""
    at: datetime
    """When it was done."""
    actor: str
    """Who did it. An operator is "user@host"."""
    action: str
    """What was done, such as "cancel"."""
    target: str
    """What it was done to, such as "queue mail"."""
    detail: str | None
    """More about it, such as the number of jobs."""
    undone_by: int | None = None
    """The id of the entry that has undone it."""

    @property
    def outcome(self) -> str:
        """Its detail, and whether it has been undone."""
        return "; ".join(filter(None, ("undone" if self.undone_by else None, self.detail)))
