"""The counts and lists from which the metrics and the console's overview are made."""

from datetime import datetime

import msgspec

from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.queues.records import Queue
from workhorse.model.records import Count
from workhorse.schedules.records import Schedule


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
