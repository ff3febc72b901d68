"""A batch: jobs that were enqueued together, and one that runs after the last of them."""

from datetime import datetime
from typing import Literal

import msgspec

from workhorse.model.options import JobOptions

BatchState = Literal["running", "held", "cancelling", "cancelled", "finished"]


class Call(msgspec.Struct, frozen=True):
    """An enqueue that is described, and not made. `job.call(...)` returns one."""

    name: str
    options: JobOptions
    arguments: str


class Batch(msgspec.Struct, frozen=True):
    id: int
    state: BatchState  # It is "held" while a failed or expired member keeps `then` from running.
    description: str | None
    on_failure: Literal["hold", "continue"]
    unfinished: int
    succeeded: int
    failed: int  # Expired members too.
    cancelled: int
    then: str | None  # The name of the job that follows it,
    then_id: int | None  # and its id once it is enqueued.
    created_at: datetime
    ended_at: datetime | None
    cancelled_by: str | None

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled

    @property
    def total(self) -> int:
        return self.ended + self.unfinished


def batch_label(batch: Batch) -> str:
    return f"batch {batch.id}" + (f" ({batch.description})" if batch.description else "")


def batch_progress(batch: Batch) -> str:
    """Returns its counts in words: "7 of 10 succeeded, 1 failed, 2 unfinished"."""
    others = {"failed": batch.failed, "cancelled": batch.cancelled, "unfinished": batch.unfinished}
    rest = "".join(f", {count:,} {word}" for word, count in others.items() if count)
    return f"{batch.succeeded:,} of {batch.total:,} succeeded{rest}"
