"""What an attempt needs of its transaction.

There are three kinds. `JobTransaction` is the default, `PlainSession` is that of a job with `transaction=False`, and
`ForeignJobTransaction` is that of an `atomic` job.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from workhorse.model.attempts import Claim

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")


class Transaction(ABC):
    session: "Session | None" = None
    enqueued = 0  # How many jobs were enqueued in it.

    @property
    def has_committed(self) -> bool:
        """Whether it has committed the job's success, so that the worker need not write that."""
        return False

    @property
    def takes_enqueues(self) -> bool:
        """Whether the jobs that the running job enqueues can be written in it."""
        return False

    @property
    def has_due_jobs(self) -> bool:
        """Whether workers should be woken after its commit."""
        return False

    @abstractmethod
    def open_session(self) -> "Session": ...

    @abstractmethod
    def holds_write_lock(self) -> bool:
        """Whether it shuts out all other writers, as on SQLite after a write."""

    @abstractmethod
    def abort(self) -> None:
        """Rolls back and frees the locks, whatever the job is doing. The job's thread must still call `close`.

        Any thread may call this, at any time, and it does not wait.
        """

    # --- Once the job's code has ended

    @abstractmethod
    def call(self, function: Callable[[], T]) -> T:
        """Makes the call in a thread that may use the connection. The methods below are called through this."""

    def take_over(self) -> None:  # noqa: B027
        """Shuts out the tasks and threads that outlive the job's code."""

    @abstractmethod
    def commit_with_success(self, claim: Claim, result: str | None = None) -> None:
        """Commits what the job has written, and with it the job's success if this kind can."""

    @abstractmethod
    def close(self) -> None:
        """Rolls back whatever is not committed, and gives the connection back."""
