"""The read-only view of a worker. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime
from typing import Literal

import msgspec

from workhorse.model.queues import QueueRule, Served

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
