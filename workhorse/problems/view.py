"""One look at the system. Whatever several questions need is read once."""

from collections.abc import Iterable
from functools import cached_property

from workhorse.alerts import alert_rows
from workhorse.batches import batch_rows
from workhorse.batches.records import Batch
from workhorse.core import job_queries
from workhorse.core.liveness import worker_rows
from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.queues.records import Override, QueueStatus
from workhorse.core.queues.settle import load_settings
from workhorse.db.connection import Connection
from workhorse.history import summaries
from workhorse.history.records import Usual
from workhorse.limits import steering
from workhorse.model.filters import JobFilter
from workhorse.model.queues import QueueSettings, Served
from workhorse.model.records import Job, Pause
from workhorse.model.states import HELD
from workhorse.model.times import brief, from_micros
from workhorse.problems.trends import Meter, longest_waits
from workhorse.schedules import notable
from workhorse.schedules.declaration import COMMAND_PREFIX
from workhorse.schedules.records import Schedule
from workhorse.stacks import mailboxes as stacks
from workhorse.stacks.records import Stack
from workhorse.tables import rows

DEFAULT_MAX_WAIT = 15 * 60.0
MOST_HELD_BATCHES = 10
# A lock is reported after so many seconds. That must be well below 50, when MySQL ends a lock wait with an error.
LOCK_IS_LONG_AFTER = 15.0
_QUICK = 0.25  # Seconds
_MOST_HELD = 5_000
_POOL_IS_FULL_FROM = 0.9


class SystemView:
    def __init__(self, conn: Connection) -> None:
        self.conn = conn
        self.now = from_micros(rows.now(conn))
        self.meter = Meter(conn, self.now)
        self._usual: dict[str, Usual | None] = {}

    @cached_property
    def workers(self) -> list[WorkerInfo]:
        return worker_rows.listing(self.conn)

    @cached_property
    def running(self) -> list[WorkerInfo]:
        return [worker for worker in self.workers if worker.state == "running"]

    @cached_property
    def held(self) -> list[Job]:
        """The jobs that workers hold."""
        return job_queries.page(self.conn, JobFilter(states=("running",)), _MOST_HELD, None)

    @cached_property
    def stacks(self) -> dict[int, Stack]:
        """By job id, for those that have run long enough for their worker to write one."""
        return stacks.latest(self.conn, [job for job in self.held if self.age(job) > _QUICK])

    @cached_property
    def longest_waits(self) -> dict[str | None, int]:
        return longest_waits(self.conn)

    @cached_property
    def schedules(self) -> list[Schedule]:
        """All that are declared, and those set at run time that may have a problem or had one."""
        told_of = (entry.problem.schedule for entry in self.announced.values())
        return notable.read(self.conn, also=filter(None, told_of))

    @cached_property
    def held_batches(self) -> list[Batch]:
        """Up to one more than `MOST_HELD_BATCHES`."""
        return batch_rows.listing(self.conn, MOST_HELD_BATCHES + 1, only="held")

    @cached_property
    def announced(self) -> dict[str, alert_rows.Entry]:
        """The problems that alerts have told of, by key."""
        return alert_rows.entries(self.conn)

    @cached_property
    def settings(self) -> QueueSettings:
        return load_settings(self.conn)

    @cached_property
    def overrides(self) -> dict[str, Override]:
        return steering.overrides(self.conn) if self.settings.overrides else {}

    @cached_property
    def paused_queues(self) -> dict[str, Pause]:
        return steering.pauses(self.conn, steering.QUEUE_PAUSE)

    @cached_property
    def name_pauses(self) -> dict[str, Pause]:
        return steering.pauses(self.conn, steering.NAME_PAUSE)

    @cached_property
    def paused_names(self) -> dict[str, Pause]:
        """Every job name that one of `name_pauses` holds back."""
        return steering.with_boot_runs(self.name_pauses, {one.host for one in self.workers}) if self.name_pauses else {}

    def usual(self, names: Iterable[str]) -> dict[str, Usual]:
        """Returns how long these job names take, for those with a history."""
        wanted = set(names)
        if new := wanted - self._usual.keys():
            self._usual |= dict.fromkeys(new) | summaries.usual(self.conn, new)
        return {name: usual for name in wanted if (usual := self._usual[name])}

    def age(self, job: Job) -> float:
        """Returns the seconds for which a held job has run, or been locked."""
        return (self.now - (job.started_at or job.locked_at or self.now)).total_seconds()

    def serving(self, queue: str | None) -> list[WorkerInfo]:
        return [worker for worker in self.running if worker.queues.includes(queue)]

    def max_wait(self, queue: str | None) -> float:
        """Returns the seconds after which a queue's backlog is a problem."""
        declared = self.settings.rule(queue).max_wait if queue else None
        defaults = (wait for served, wait in self._default_waits if served.includes(queue))
        return declared or min(defaults, default=DEFAULT_MAX_WAIT)

    def patience(self, seconds: float, queue: str | None = None) -> float:
        """Returns how long a condition must last to be a problem: so many seconds, or `max_wait` if that is less."""
        return min(seconds, self.max_wait(queue))

    @cached_property
    def _default_waits(self) -> set[tuple[Served, float]]:
        return {(worker.queues, worker.max_wait) for worker in self.workers if worker.alive and worker.max_wait}

    def slots(self, queue: str | None) -> tuple[int, int]:
        """Returns how many slots are busy and how many there are, among the workers that serve a queue."""
        serving = self.serving(queue)
        return sum(one.busy for one in serving), sum(max(self.usable_slots(one), one.busy) for one in serving)

    def usable_slots(self, worker: WorkerInfo) -> int:
        """A slot that is kept for a command is of no use to other jobs, and does not count."""
        return max(worker.pool_size - sum(name.startswith(COMMAND_PREFIX) for name in worker.job_names), 1)

    def is_pool_full(self, queue: str | None) -> bool:
        busy, size = self.slots(queue)
        return busy >= _POOL_IS_FULL_FROM * size

    def holder_of(self, job: Job) -> WorkerInfo | None:
        return next((worker for worker in self.workers if worker.id == job.worker_id), None)

    def why_stuck(self, job: Job) -> str | None:
        if job.phase not in HELD:
            return None
        if (owner := self.holder_of(job)) is None:
            return f"{job.owner} is gone"
        return None if owner.alive else f"{owner.label} {owner.state}, silent {brief(self.now - owner.heartbeat_at)}"

    def in_words(self, pause: Pause) -> str:
        return pause.in_words(self.now)

    def why_not_taken(self, name: str, queue: str | None) -> tuple[QueueStatus, str] | None:
        """Returns why no worker takes a ready job of this name and queue, or None if one can."""
        if pause := self.paused_names.get(name):
            return "paused", f"{name} is {self.in_words(pause)}"
        if not self.running:
            return "unserved", "no worker is running"
        if not (serving := self.serving(queue)):
            return "unserved", "no live worker serves " + ("jobs with no queue" if queue is None else "this queue")
        able = [worker for worker in serving if name in worker.job_names]
        if not able:
            return "unserved", f"no live worker knows {name}"
        if all(worker.busy >= worker.pool_size for worker in able):
            return "full", f"all {sum(worker.pool_size for worker in able)} worker slots are busy"
        return None
