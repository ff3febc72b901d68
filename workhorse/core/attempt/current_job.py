"""The running job, as its own code sees it."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from workhorse.batches.block import BatchBlock
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.model import meta
from workhorse.model.errors import InvalidInput, NotFound
from workhorse.model.times import from_micros
from workhorse.transactions.destinations import OwnCommit

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session


def current_job() -> "CurrentJob":
    """Returns the job that this code runs in. Outside one, it raises `NotFound`."""
    attempt = running.get()
    if attempt is None or attempt.outcome is not None:
        raise NotFound(
            "current_job() was called outside a running job; in a test, enqueue it in a workhorse.testing.sandbox"
        )
    return CurrentJob(attempt)


@dataclass(frozen=True, slots=True, repr=False)
class CurrentJob:
    """The running job, as its own code and the `around_job` hooks see it."""

    _attempt: Attempt

    @property
    def id(self) -> int:
        """The job's number. It is the same in every attempt."""
        return self._attempt.claim.id

    @property
    def public_id(self) -> str | None:
        """The id that is meant for clients. Only a job with `result=True` has one, unless its enqueue gave it one."""
        return self._attempt.claim.public_id

    @property
    def name(self) -> str:
        """The job's name."""
        return self._attempt.claim.name

    @property
    def queue(self) -> str | None:
        """Its queue, or None."""
        return self._attempt.claim.queue

    @property
    def attempt(self) -> int:
        """The number of this attempt. It is 1 for the first, and again after a reset."""
        return self._attempt.claim.attempt

    @property
    def occurrence(self) -> datetime | None:
        """The time that its schedule meant, which is the same on every try."""
        micros = self._attempt.claim.occurrence
        return None if micros is None else from_micros(micros)

    @property
    def meta(self) -> dict[str, Any]:
        """What `.options(meta=)` and the `on_enqueue` hooks have sent along."""
        return meta.decode(self._attempt.claim.meta)

    @property
    def is_stopping(self) -> bool:
        """Whether its worker has been told to stop. A long job can then snooze, and go on in the next worker."""
        return self._attempt.context.stopping.is_set()

    @property
    def batch(self) -> BatchBlock:
        """The batch that it is a member of, or follows. Inside `with`, a member's enqueues join it."""
        attempt, context = self._attempt, self._attempt.context
        if attempt.claim.batch_id is None:
            raise NotFound(f"job {self.id} belongs to no batch")
        usual = context.foreign or OwnCommit(context.store, context.hub.announce, attempt)
        return BatchBlock(attempt.claim.batch_id, lambda: attempt.destination(usual))

    def will_retry(self, error: BaseException) -> bool:
        """Whether the job runs again if this attempt ends with this error."""
        return self._attempt.will_retry(error)

    @property
    def session(self) -> "Session":
        """A SQLAlchemy session. Its writes commit with the job's success, unless it has `transaction=False`."""
        return self._attempt.session

    @property
    def async_session(self) -> "AsyncSession":
        """The async form of `session`: the same transaction, with the same rules."""
        from workhorse.transactions.async_session import async_form  # Only those who use it load the ORM.

        attempt = self._attempt
        return async_form(attempt.session, attempt.context.store, attempt.context.session_factory, attempt)

    def progress(self, done: float, total: float | None = None) -> None:
        """Reports how far the job is. It is cheap to call often: the latest value is written about once a second."""
        for number in (done, total or 0):
            if not (isinstance(number, int | float) and math.isfinite(number)):
                raise InvalidInput(f"progress takes finite numbers, not {done!r:.40} and {total!r:.40}")
        self._attempt.notebook.note(progress_done=float(done), progress_total=None if total is None else float(total))

    def raise_if_cancelled(self) -> None:
        """Raises `JobCancelled` after a cancel, a timeout or a reset. A thread waits here while it is suspended."""
        self._attempt.raise_if_cancelled()

    def __repr__(self) -> str:
        return f"<job {self.id} {self.name}>"
