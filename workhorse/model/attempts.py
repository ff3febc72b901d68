"""What passes between a worker and the store: claims one way, outcomes the other."""

import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from workhorse.model.options import EXCLUSIVE
from workhorse.model.text import MAX_NAME, MAX_SUMMARY, Secrets, storable
from workhorse.model.tracebacks import summary_and_story


class Claim(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A job that a worker now owns.

    `claim_columns` in core/claim.py fills each field from the job's column of that name, except `number`,
    `waited` and `loss`. The first two fields give the order in which jobs start.
    """

    priority: int
    id: int
    number: int  # The job's claim counter: the fence for every write of this attempt.
    attempt: int
    name: str
    queue: str | None
    arguments: str | bytes
    timeout: int | None
    max_lateness: int | None
    retries: int
    unique_key: str | None
    debounce_key: str | None
    schedule: str | None
    occurrence: int | None
    batch_id: int | None
    meta: str | bytes | None
    public_id: str | None
    waited: int  # Microseconds since its `perform_at`.
    loss: str | None = None  # The error of its last attempt, if that was lost with its process.

    @property
    def is_late(self) -> bool:
        return self.max_lateness is not None and self.waited > self.max_lateness

    @property
    def has_retries_left(self) -> bool:
        return self.attempt <= self.retries

    @property
    def exclusive(self) -> set[str]:
        """The names of those of its options that keep other jobs from running beside it."""
        return {name for name in EXCLUSIVE if getattr(self, name) is not None}

    @property
    def key(self) -> tuple[int, int]:
        return self.id, self.number


class Failure(msgspec.Struct, frozen=True):
    type: str
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException, secrets: Secrets | None = None, remark: str = "") -> "Failure":
        """The error may quote the job's `secrets`, which are masked. `remark` ends the message."""
        kind = storable(type(error).__name__, MAX_NAME)
        try:
            summary, story = summary_and_story(error)
            message = f"{kind}: {summary}" if summary else kind
        except Exception:  # An exception's own code can raise anything.
            message, story = kind, "".join(traceback.format_tb(error.__traceback__))
        message, story = map((secrets or Secrets()).hide, (message, story))
        return cls(kind, storable(message, MAX_SUMMARY - len(remark)) + remark, storable(story, 16_000))


class Notes(msgspec.Struct):
    """The log, progress and exit status of an attempt."""

    log: str | None = None
    progress_done: float | None = None
    progress_total: float | None = None
    exit_status: int | None = None


class Sequel(msgspec.Struct):
    """What is written in the same transaction as an outcome, and only if that takes effect. It must not fail."""

    write: Callable[[Any], None]  # It takes the connection.
    makes_jobs: bool


class Outcome(msgspec.Struct, gc=False):
    """`state` is "succeeded", "failed" (perhaps to be retried), "cancelled", "snoozed", or "waiting" if it never began.

    A job that goes back to waiting has a `failure` if the reason is that its arguments do not fit this worker's code.
    """

    claim: Claim
    state: str
    failure: Failure | None = None
    notes: Notes | None = None
    committed: bool = False  # The job's own transaction has written its success.
    result: str | None = None
    pause: float | None = None  # Seconds until it runs again, where the job has a say in that.
    may_retry: bool = True
    counts: bool = True  # False if the failure spends no retry, because another job caused it.
    holds_lane: bool = False  # Its snooze also holds back its queue, or its name.
    remarks: str | None = None  # What the code of a `GuestDefinition` has left for its `conclude`.
    sequel: Sequel | None = None
