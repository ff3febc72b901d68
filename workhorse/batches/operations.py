"""Looking at batches, and cancelling one."""

import builtins
from collections.abc import Callable
from typing import Any

import msgspec

from workhorse.batches import batch_rows
from workhorse.batches.records import Batch
from workhorse.core import action_log, job_queries
from workhorse.db.connection import Connection
from workhorse.model.errors import NotFound, Refused
from workhorse.model.filters import JobFilter
from workhorse.model.states import CANCELLED, SUCCEEDED
from workhorse.model.text import checked_number
from workhorse.ops import job_actions
from workhorse.ops.base import Operations, checked_limit, current_actor
from workhorse.ops.jobs import Jobs


class BatchWithResults(Batch, frozen=True):
    """A batch that can also read the results of its members."""

    _read_results: Callable[[int], builtins.list[Any]]

    def results(self) -> builtins.list[Any]:
        """Reads the results of the members that have succeeded with one: plain JSON, in the order of enqueueing."""
        return self._read_results(self.id)


class Batches(Operations):
    """Lists and cancels batches. The members of a batch are `app.jobs.list(batch=id)`."""

    def get(self, id: int) -> BatchWithResults:
        """Returns one batch. Raises `NotFound` if there is none."""
        return BatchWithResults(*msgspec.structs.astuple(self._store.read(_get, id)), self.results)  # type: ignore[call-arg]

    def list(
        self, *, limit: int | None = None, before: int | None = None, unfinished: bool = False
    ) -> builtins.list[Batch]:
        """Returns the batches, the newest first. `before` is the last id of the previous page."""
        only = "running" if unfinished else None
        return self._store.read(batch_rows.listing, checked_limit(limit), before=before, only=only)

    def results(self, id: int) -> builtins.list[Any]:
        """Returns the results of the members that have succeeded with one: plain JSON, in the order of enqueueing."""
        stored = self._store.read(batch_rows.stored_results, _checked(id))
        return [msgspec.json.decode(one)["result"] for one in stored.values()]

    def cancel(self, id: int) -> BatchWithResults:
        """Cancels its unfinished and failed members, and `then`. Started ones are asked to stop."""
        self._store.write(_begin_cancel, id, current_actor())
        members = JobFilter(batch=id, states=("waiting", "running", "failed", "expired"))
        Jobs(self._store, self._announce).apply("cancel", members)
        self._store.write(batch_rows.end_if_complete, [id])
        return self.get(id)


def _checked(id: int) -> int:
    return checked_number(getattr(id, "id", id), "a batch's id", 0, job_queries.LARGEST_ID)


def _get(conn: Connection, id: int) -> Batch:
    for batch in batch_rows.listing(conn, 1, id=_checked(id)):
        return batch
    raise NotFound(f"there is no batch {id}")


def _begin_cancel(conn: Connection, id: int, actor: str) -> None:
    job_actions.lock(conn, [_get(conn, id).then_id or 0])  # Every action locks jobs before their batch.
    batch_rows.lock(conn, [_checked(id)])
    batch = _get(conn, id)
    then = [one for one in job_actions.lock(conn, [batch.then_id or 0]) if one.phase not in (SUCCEEDED, CANCELLED)]
    if batch.ended_at and not then:
        raise Refused(f"cannot cancel batch {id}: it is {batch.state}")
    batch_rows.mark_cancelled(conn, id, actor)
    job_actions.apply(conn, "cancel", then, actor)
    action_log.add(conn, actor, "cancel", f"batch {id}", batch.description)
