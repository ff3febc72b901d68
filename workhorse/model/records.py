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


class Override(msgspec.Struct, frozen=True):
    """An operator's own limits for a queue."""

    changes: dict[str, Any]
    """Any of `concurrency`, `rate` and `burst`. None stands for no limit."""
    by: str
    """Who set them."""
    at: datetime
    """When they were set."""
    reason: str | None
    """The reason that was given."""

    def __str__(self) -> str:
        return f"{describe_changes(self.changes)}, set by {self.by}" + (f": {self.reason}" if self.reason else "")


class Trend(msgspec.Struct, frozen=True):
    """Where a queue's backlog is heading."""

    arriving: float
    """How many jobs arrive in a minute."""
    leaving: float
    """How many jobs leave in a minute."""
    bound_by: Literal["limit", "pool", "rate"]
    """What sets the pace: the queue's concurrency, the workers' pools, or the queue's rate."""
    done_in: float | None
    """The seconds until the backlog is gone. None unless it shrinks or is throttled."""
    is_capped: bool = False
    """Whether more jobs wait than were counted, so that it takes longer than `done_in`."""

    @property
    def rates(self) -> str:
        """Both rates in words."""
        arriving, leaving = (f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}" for rate in (self.arriving, self.leaving))
        return f"{arriving} in and {leaving} out a minute"

    def __str__(self) -> str:
        if self.done_in is None:
            return self.rates
        return f"{outlook(self.done_in, is_capped=self.is_capped)}; {self.rates}"


def outlook(done_in: float, *, is_capped: bool) -> str:
    return f"done in {'over' if is_capped else 'about'} {brief(max(done_in, 1))}"


QueueStatus = Literal["idle", "moving", "paused", "stuck", "blocked", "held", "full", "unserved", "throttled"]
"""Whether a queue moves and, if not, what stops it. `Queue.why` says it in a sentence."""


class Queue(msgspec.Struct, frozen=True):
    """A queue with its jobs counted, and its limits as they apply now."""

    name: str
    """Its name, or "-" for the jobs with no queue."""
    due: Count
    """How many jobs are due and wait to start."""
    later: Count
    """How many jobs are not due yet."""
    oldest_due_at: datetime | None
    """Since when the oldest due job has waited."""
    running: int
    """How many jobs run."""
    concurrency: int | None
    """How many may run at a time. None stands for no limit."""
    ordered: bool
    """Whether a job that fails keeps those behind it from starting."""
    pause: Pause | None
    """Its pause, if it is paused."""
    status: QueueStatus = "idle"
    """Whether it moves."""
    why: str = ""
    """The status in words."""
    blocker: Job | None = None
    """The job that holds it up."""
    override: Override | None = None
    """The limits that an operator has set in place of the declared ones."""
    max_wait: float | None = None
    """The seconds after which its backlog is a problem, if its rule declares them."""
    trend: Trend | None = None
    """Where its backlog is heading, if it has one. A listing has this only for the deepest queues."""
    rate: str | None = None
    """How often its jobs may start, such as "20/s"."""
    burst: int | None = None
    """How many may start at once within the rate."""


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


WorkerState = Literal["running", "draining", "stalled", "dead", "boot_failed"]
"""A worker is "draining" while it finishes its jobs to exit, and "stalled" if it is silent but not known to be dead."""


class WorkerInfo(msgspec.Struct, frozen=True):
    """A worker on any host, as it has described itself in the database."""

    id: int
    """Its number."""
    host: str
    """The name of its host."""
    pid: int
    """The id of its process."""
    slot: str | None
    """Its place under a supervisor, such as `workhorse run`."""
    state: WorkerState
    """Whether it works."""
    pool_size: int
    """How many jobs it can run at a time."""
    busy: int
    """How many jobs it has taken."""
    queues: Served
    """The queues that it serves."""
    job_names: frozenset[str]
    """The names of the jobs that it knows."""
    schedules: dict[str, int]
    """The keys of the schedules that it declares, each with a fingerprint of the declaration."""
    queue_rules: dict[str, QueueRule]
    """The queue rules that it declares, by name or pattern."""
    memory_mb: int
    """Its resident size."""
    has_presence_lock: bool
    """Whether it has the lock in the database by which others tell that it is alive."""
    dead_after: float
    """After so many seconds without a heartbeat, others take it for dead or stalled."""
    polling_interval: float
    """The most seconds between two of its looks for new jobs."""
    started_at: datetime
    """When it started."""
    heartbeat_at: datetime
    """When it last showed that it is alive."""
    polled_at: datetime | None
    """When it last looked for jobs."""
    error: str | None
    """Why it failed to boot, or why its last poll failed."""
    revision: int = 0
    """The revision of the tables that its code knows."""
    max_wait: float | None = None
    """Its application's default `max_wait`, in seconds."""
    release: str | None = None
    """Its application's `release`."""
    abandoned: tuple[int, ...] = ()
    """The ids of the jobs that were taken from it, and whose threads still run."""
    notifier_error: str | None = None
    """Why its notifier does not work."""
    is_extra: bool = False
    """Whether its supervisor has added it because of the load."""
    overrunning: tuple[int, ...] = ()
    """The ids of the jobs that go on long after their timeout or cancel."""
    application: str | None = None
    """The name that its application was given."""
    # How often its slot was filled anew since the last deploy or start, by cause. The latest cause is last.
    restarts: dict[str, int] = {}
    """How often its slot was filled anew since the last deploy or start, by cause. The latest cause is last."""

    @property
    def label(self) -> str:
        """Its "host:pid"."""
        return f"{self.host}:{self.pid}"

    @property
    def alive(self) -> bool:
        """Whether it is running or draining."""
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
        """Returns whether it takes jobs of this name from this queue."""
        return self.state == "running" and name in self.job_names and self.queues.includes(queue)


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


class Summary(msgspec.Struct, frozen=True):
    """The jobs that have not succeeded or been cancelled, counted by state."""

    now: datetime
    """The database's time."""
    due: Count
    """How many jobs are due and wait to start."""
    oldest_due_at: datetime | None
    """Since when the oldest of them has waited."""
    later: Count
    """How many are not due yet."""
    locked: Count
    """How many a worker has taken, but not started."""
    started: Count
    """How many run."""
    failed: Count
    """How many have failed for good."""
    expired: Count
    """How many have expired."""


class Figures(msgspec.Struct, frozen=True):
    """What the metrics are made of."""

    summary: Summary
    totals: tuple[int, int]  # Attempts that succeeded and that failed.
    problem_kinds: list[str]
    workers: list[WorkerInfo]
    queues: list[Queue]
    schedules: list[Schedule]
