"""What a job can raise to say how it goes on, and what its options make of any other error."""

import inspect
import random
from collections.abc import Callable
from datetime import datetime
from typing import TypeAlias

import msgspec

from workhorse.model.errors import InvalidInput, JobCancelled, WorkhorseError
from workhorse.model.times import Duration, optional_seconds, pause_seconds

LONGEST_BACK_OFF = 3_600  # Seconds
SNOOZE = "Snooze"  # The `error_type` of a job that has snoozed.

Errors: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]
"""A class of exception, or a tuple of them."""
Delay: TypeAlias = Duration | Callable[[int, BaseException], Duration | datetime]
"""A duration, or a function of `(attempt, error)` that returns a duration or the time of the next attempt."""


class Fail(WorkhorseError):
    """Raise this to end the job as failed at once, whatever retries it has left."""


class Retry(WorkhorseError):
    """Raise this to fail the attempt, and have the next one `after` so long. With no retries left, the job fails."""

    def __init__(self, message: str = "", /, *, after: Duration | datetime | None = None) -> None:
        super().__init__(*filter(None, [message]))
        self.after = None if after is None else pause_seconds(after, "Retry's after")


class Snooze(WorkhorseError):
    """Raise this to run the job again `after` so long. That spends no attempt, and is no failure.

    With `queue=True` its whole queue pauses for that long, or all jobs of its name if it has no queue.
    """

    def __init__(self, after: Duration | datetime, *, queue: bool = False) -> None:
        super().__init__(after)
        self.after, self.queue = pause_seconds(after, "Snooze's duration"), bool(queue)

    def __str__(self) -> str:
        return f"snoozed for {self.after:g} s"


class RetryRule(msgspec.Struct, frozen=True):
    """A job's `retry_on` and `retry_delay`."""

    on: tuple[type[BaseException], ...] = (BaseException,)
    delay: float | Callable[[int, BaseException], Duration | datetime] | None = None

    @classmethod
    def of(cls, retry_on: object, retry_delay: Delay | None) -> "RetryRule":
        kinds = (BaseException,) if retry_on is None else retry_on
        kinds = tuple(kinds) if isinstance(kinds, tuple | list | set) else (kinds,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise InvalidInput(f"retry_on must be a class of exception, or a tuple of them, not {retry_on!r:.80}")
        if not callable(retry_delay):
            return cls(kinds, optional_seconds(retry_delay, "retry_delay"))
        if inspect.iscoroutinefunction(retry_delay) or not _takes_two_arguments(retry_delay):
            raise InvalidInput("retry_delay must be a duration, or a plain function of (attempt, error)")
        return cls(kinds, retry_delay)

    def allows(self, error: BaseException) -> bool:
        """Whether this error is worth another attempt. A timeout always is, and a group if all its errors are."""
        if isinstance(error, BaseExceptionGroup):
            is_listed = isinstance(error, self.on) and error.subgroup(Fail) is None
            return is_listed or all(map(self.allows, error.exceptions))
        return isinstance(error, (Retry, JobCancelled, *self.on)) and not isinstance(error, Fail)

    def pause(self, attempt: int, error: BaseException) -> float | None:
        """The seconds before the next attempt. Returns None to leave that to the worker's `retry_delay`."""
        if isinstance(error, Retry) and error.after is not None:
            return error.after
        if callable(self.delay):
            return pause_seconds(self.delay(attempt, error), "what retry_delay returns")
        return None if self.delay is None else back_off(attempt, self.delay)


def _takes_two_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(1, Exception())
    except (TypeError, ValueError):
        return False
    return True


def back_off(attempt: int, first_delay: float) -> float:
    """The seconds before the next try. They double, and are spread so that jobs do not come back together."""
    doubled = first_delay * 2.0 ** min(attempt - 1, 40)
    return min(doubled, max(LONGEST_BACK_OFF, first_delay)) * random.uniform(0.8, 1.2)


def signal_in(error: BaseException) -> BaseException:
    """Returns the `Snooze`, `Retry` or `Fail` that a task group has wrapped, if it holds no other; else the error."""
    inner = error
    while isinstance(inner, BaseExceptionGroup) and len({type(one) for one in inner.exceptions}) == 1:
        inner = inner.exceptions[0]
    return inner if isinstance(inner, Snooze | Retry | Fail) else error
