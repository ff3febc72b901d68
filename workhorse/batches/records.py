"""A batch: jobs that were enqueued together, and one that runs after the last of them."""

from datetime import datetime
from typing import Literal

import msgspec

from workhorse.model.options import JobOptions

BatchState = Literal["running", "held", "cancelling", "cancelled", "finished"]
"""A batch is "held" while a failed or expired member keeps `then` from running."""


class Call(msgspec.Struct, frozen=True):
    """An enqueue that is described, and not made. `job.call(...)` returns one."""

    name: str
    options: JobOptions
    arguments: str


class Batch(msgspec.Struct, frozen=True):
    """A batch, with its members counted."""

    id: int
    """Its number."""
    state: BatchState
    """Where it is in its life."""
    description: str | None
    """The text that listings show."""
    on_failure: Literal["hold", "continue"]
    """Whether a failed member keeps `then` from running ("hold") or not ("continue")."""
    unfinished: int
    """How many members wait or run."""
    succeeded: int
    """How many members have succeeded."""
    failed: int
    """How many members have failed or expired."""
    cancelled: int
    """How many members were cancelled."""
    then: str | None
    """The name of the job that follows it."""
    then_id: int | None
    """The id of that job, once it is enqueued."""
    created_at: datetime
    """When it was made."""
    ended_at: datetime | None
    """When it ended."""
    cancelled_by: str | None
    """Who cancelled it."""

    @property
    def ended(self) -> int:
        """How many members have ended, in any way."""
        return self.succeeded + self.failed + self.cancelled

    @property
    def total(self) -> int:
        """How many members it has."""
        return self.ended + self.unfinished


def batch_label(batch: Batch) -> str:
    return f"batch {batch.id}" + (f" ({batch.description})" if batch.description else "")


def batch_progress(batch: Batch) -> str:
    """Returns its counts in words: "7 of 10 succeeded, 1 failed, 2 unfinished"."""
    others = {"failed": batch.failed, "cancelled": batch.cancelled, "unfinished": batch.unfinished}
    rest = "".join(f", {count:,} {word}" for word, count in others.items() if count)
    return f"{batch.succeeded:,} of {batch.total:,} succeeded{rest}"
