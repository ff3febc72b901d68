"""Read-only views of queues. Instants are aware UTC datetimes, durations are seconds."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from workhorse.model.queues import describe_changes
from workhorse.model.records import Count, Job, Pause
from workhorse.model.times import brief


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
