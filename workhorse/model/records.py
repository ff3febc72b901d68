"""Read-only views of what the database holds. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec

from workhorse.model.queues import QueueRule, Served, describe_changes
from workhorse.model.retries import SNOOZE
from workhorse.model.states import CANCELLED, FINISHED, LATER, STARTED, JobState
from workhorse.model.times import brief
from workhorse.schedules.declaration import ScheduleDeclaration


class Count(int):
    """A count that stopped at a cap shows as "10,000+"."""

    capped = False

    @classmethod
    def up_to(cls, count: int, cap: int | None) -> "Count":
        result = cls(count if cap is None else min(count, cap))
        result.capped = cap is not None and count > cap
        return result

    def __str__(self) -> str:
        return f"{int(self):,}{'+' * self.capped}"


class Enqueued(msgspec.Struct, frozen=True):
    """What `enqueue` returns. `created` is false when an unfinished job already held the unique key."""

    id: int
    name: str
    queue: str | None
    priority: int
    state: JobState = "waiting"
    created: bool = True
    public_id: str | None = None  # Only a job with `result=True` has one, unless its enqueue gave it one.


class Progress(msgspec.Struct, frozen=True):
    done: float
    total: float | None


class Job(msgspec.Struct, frozen=True):
    id: int
    name: str
    state: JobState
    phase: str  # Like `state`, but a waiting job is "ready", "parked" or "later".
    queue: str | None
    priority: int
    description: str | None
    arguments: dict[str, Any] | None  # None if unreadable or, in a listing, long.
    attempt: int  # Since the last reset.
    claim: int  # Attempts ever; no reset rewinds it.
    retries: int
    timeout: float | None
    max_lateness: float | None
    unique_key: str | None
    schedule: str | None
    occurrence: datetime | None
    created_at: datetime
    perform_at: datetime
    expires_at: datetime | None
    locked_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    owner: str | None  # "host:pid" of the last worker that claimed it.
    worker_id: int | None  # It is set only while the job is locked or started.
    error_type: str | None
    error: str | None
    meta: dict[str, Any] = {}
    debounce_key: str | None = None
    waits_for: int | None = None  # The twin that must finish before it becomes due.
    batch_id: int | None = None  # The batch that it is a member of, or follows.
    rerun_of: int | None = None
    rerun_as: int | None = None
    # Only `get` and `detail` read these two.
    result: Any = None  # As plain JSON values.
    progress: Progress | None = None
    will_retry: bool = False  # For `on_exception`: whether another attempt follows the one that failed.
    parent_id: int | None = None  # The job that enqueued it.
    public_id: str | None = None

    @property
    def is_finished(self) -> bool:
        """Whether it has succeeded, failed for good, expired or been cancelled."""
        return self.phase in FINISHED

    @property
    def is_snoozed(self) -> bool:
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
        return self.started_at - self.perform_at if self.started_at and self.started_at >= self.perform_at else None


class AttemptRecord(msgspec.Struct, frozen=True):
    """One entry of a job's history. An attempt that succeeded without log or progress leaves none."""

    claim: int
    outcome: str | None  # None while it runs; a final state, or "reset".
    owner: str | None
    started_at: datetime | None
    finished_at: datetime | None
    error_type: str | None
    error: str | None
    traceback: str | None
    log: str | None
    progress_done: float | None
    progress_total: float | None
    exit_status: int | None
    cancelled_by: str | None


class Children(msgspec.Struct, frozen=True):
    """The jobs that one job has enqueued."""

    total: Count
    states: dict[str, int]  # How many of those that were counted are in each state.
    first: list[Job]  # A few of them. Those that need attention come first.

    def __str__(self) -> str:
        states = ", ".join(f"{count:,} {state}" for state, count in self.states.items())
        return f"{self.total} job{'s' * (self.total != 1)}: {states}"


class SearchStep(msgspec.Struct, frozen=True):
    found: list[Job]  # The matches in this stretch of the table.
    done: float  # The share of the table that has been searched, from 0 to 1.


class Preview(msgspec.Struct, frozen=True):
    """What an action would do, for the question that comes before it."""

    total: Count  # The jobs that it would touch,
    names: dict[str, int]  # and how many of them have each name, the most frequent first.
    consequences: list[str]  # What follows from it or cannot be undone, in sentences.

    def by_name(self, most: int = 4) -> str:
        """Returns "90 send_mail, 10 charge"."""
        counts = [f"{count:,} {name}" for name, count in self.names.items()]
        others = sum(list(self.names.values())[most:])
        return ", ".join(counts[:most]) + (f" and {others:,} of other names" if others else "")


class JobDetail(msgspec.Struct, frozen=True):
    job: Job
    attempts: list[AttemptRecord]  # Oldest first.
    explanation: str  # Why it waits, or what is the matter with it; else empty.
    now: datetime
    children: Children | None = None


class Pause(msgspec.Struct, frozen=True):
    by: str
    at: datetime
    reason: str | None
    until: datetime | None = None  # When it ends by itself. None if it lasts until somebody resumes.

    @property
    def is_snooze(self) -> bool:
        """Whether a job made it by snoozing. Its `by` is then "job 17", where an operator's is "user@host"."""
        return self.by.startswith("job ") and self.by.removeprefix("job ").isdecimal()

    def in_words(self, now: datetime) -> str:
        """Like `str`, but with the time that is left in place of the end."""
        if self.until is None:
            return str(self)
        if self.is_snooze:
            return f"snoozed by {self.by} for another {brief(self.until - now)}"
        return self._described(f" for another {brief(self.until - now)}")

    def __str__(self) -> str:
        return self._described(f" until {self.until:%Y-%m-%d %H:%M:%S} UTC" if self.until else "")

    def _described(self, end: str) -> str:
        return f"paused{end} by {self.by}" + (f": {self.reason}" if self.reason else "")


class Override(msgspec.Struct, frozen=True):
    """An operator's own limits for a queue."""

    changes: dict[str, Any]  # Any of `concurrency`, `rate` and `burst`. None stands for no limit.
    by: str
    at: datetime
    reason: str | None

    def __str__(self) -> str:
        return f"{describe_changes(self.changes)}, set by {self.by}" + (f": {self.reason}" if self.reason else "")


class Trend(msgspec.Struct, frozen=True):
    """Where a backlog is heading. The rates are jobs a minute."""

    arriving: float
    leaving: float
    bound_by: Literal["limit", "pool", "rate"]  # The queue's concurrency, the workers' slots, or its rate.
    done_in: float | None  # Seconds. None unless the backlog shrinks or is throttled.
    is_capped: bool = False  # More jobs wait than were counted, so it takes longer than `done_in`.

    @property
    def rates(self) -> str:
        arriving, leaving = (f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}" for rate in (self.arriving, self.leaving))
        return f"{arriving} in and {leaving} out a minute"

    def __str__(self) -> str:
        if self.done_in is None:
            return self.rates
        return f"{outlook(self.done_in, is_capped=self.is_capped)}; {self.rates}"


def outlook(done_in: float, *, is_capped: bool) -> str:
    return f"done in {'over' if is_capped else 'about'} {brief(max(done_in, 1))}"


QueueStatus = Literal["idle", "moving", "paused", "stuck", "blocked", "held", "full", "unserved", "throttled"]


class Queue(msgspec.Struct, frozen=True):
    name: str  # "-" for the jobs with no queue.
    due: Count
    later: Count
    oldest_due_at: datetime | None
    running: int
    concurrency: int | None
    ordered: bool
    pause: Pause | None
    status: QueueStatus = "idle"
    why: str = ""  # The status in words.
    blocker: Job | None = None  # The job that holds it up.
    override: Override | None = None
    max_wait: float | None = None  # Only if its rule declares one.
    trend: Trend | None = None  # Only with a backlog, and in a listing only for the deepest queues.
    rate: str | None = None  # Such as "20/s".
    burst: int | None = None


class Schedule(msgspec.Struct, frozen=True):
    key: str
    declaration: ScheduleDeclaration
    next_at: datetime  # In the past while an occurrence is due.
    pause: Pause | None
    retired: bool  # Its application has run without it, and no worker has declared it for a day.
    declared_at: datetime  # When a worker last declared it, to within a few minutes.
    created_at: datetime
    recent: list[str]  # Final states of the latest runs, oldest first.
    failures_in_a_row: int
    last_job_id: int | None
    last_finished_at: datetime | None
    last_success_at: datetime | None
    last_dropped: str | None
    open_runs: int  # Its unfinished jobs,
    open_job_id: int | None  # and the oldest of them.
    damage: str | None = None  # Why its row cannot be read. The declaration is then a blank.
    is_ahead: bool = False  # It advanced while the clock was ahead, and passes over occurrences.
    resumed_at: datetime | None = None
    running_runs: int = 0  # Those of its unfinished jobs that a worker holds.
    was_missed: bool = False  # An occurrence was dropped since its last run, and not by a pause or a slow run.
    removed_at: datetime | None = None  # Since when its application has run without it.
    set_at_run_time: bool = False  # It was made by `app.schedules.set`, and no code declares it.

    def lateness(self, now: datetime) -> timedelta:
        """How long an occurrence has been due without becoming a job. A pause does not count."""
        at_rest = self.pause or self.removed_at or (self.declaration.every and self.open_runs)
        return timedelta() if at_rest else max(now - max(self.next_at, self.resumed_at or self.next_at), timedelta())


class ResumePreview(msgspec.Struct, frozen=True):
    enqueues: list[datetime]
    dropped: Count
    next_at: datetime


WorkerState = Literal["running", "draining", "stalled", "dead", "boot_failed"]


class WorkerInfo(msgspec.Struct, frozen=True):
    id: int
    host: str
    pid: int
    slot: str | None  # Its place under a supervisor.
    state: WorkerState
    pool_size: int
    busy: int
    queues: Served
    job_names: frozenset[str]
    schedules: dict[str, int]  # Key, and a fingerprint of the declaration.
    queue_rules: dict[str, QueueRule]
    memory_mb: int
    has_presence_lock: bool
    dead_after: float
    polling_interval: float
    started_at: datetime
    heartbeat_at: datetime
    polled_at: datetime | None
    error: str | None  # Why it failed to boot, or why its last poll failed.
    revision: int = 0  # The revision of the tables that its code knows.
    max_wait: float | None = None  # Its application's default.
    release: str | None = None
    abandoned: tuple[int, ...] = ()  # The jobs that were taken from it, and whose threads still run.
    notifier_error: str | None = None  # Why its notifier does not work.
    is_extra: bool = False  # Its supervisor has added it because of the load.
    overrunning: tuple[int, ...] = ()  # The jobs that go on long after their timeout or cancel.
    application: str | None = None  # The name that its application was given.
    # How often its slot was filled anew since the last deploy or start, by cause. The latest cause is last.
    restarts: dict[str, int] = {}

    @property
    def label(self) -> str:
        return f"{self.host}:{self.pid}"

    @property
    def alive(self) -> bool:
        return self.state in ("running", "draining")

    def replaces(self, other: "WorkerInfo") -> bool:
        """Returns whether the other is dead, and this one has started in its place. Any will do for an extra one."""
        if other.state != "dead" or self.host != other.host or self.id == other.id or self.state == "boot_failed":
            return False
        if other.is_extra:
            return self.alive
        # A worker that ran by itself has no slot, but its successor after a soft restart has.
        is_alike = self.slot == other.slot if other.slot else self.queues == other.queues
        return is_alike and self.started_at > other.heartbeat_at

    def can_run(self, name: str, queue: str | None) -> bool:
        return self.state == "running" and name in self.job_names and self.queues.includes(queue)


class Action(msgspec.Struct, frozen=True):
    """A line of the action log: an operator's doing, a recovery, or occurrences dropped."""

    id: int
    at: datetime
    actor: str
    action: str
    target: str
    detail: str | None
    undone_by: int | None = None  # The entry of its undo.

    @property
    def outcome(self) -> str:
        """Its detail, and whether it has been undone."""
        return "; ".join(filter(None, ("undone" if self.undone_by else None, self.detail)))


class Minute(msgspec.Struct, frozen=True):
    at: datetime
    succeeded: int
    failed: int  # Attempts, also those that are retried.
    due: int | None  # None if no worker looked.


class Summary(msgspec.Struct, frozen=True):
    now: datetime
    due: Count
    oldest_due_at: datetime | None
    later: Count
    locked: Count
    started: Count
    failed: Count
    expired: Count


class Figures(msgspec.Struct, frozen=True):
    """What the metrics are made of."""

    summary: Summary
    totals: tuple[int, int]  # Attempts that succeeded and that failed.
    problem_kinds: list[str]
    workers: list[WorkerInfo]
    queues: list[Queue]
    schedules: list[Schedule]
