"""Ends the batches whose last member has ended, and cancels the members that a batch's cancel has missed."""

import math
import time
from collections.abc import Sequence

from workhorse.batches import batch_rows
from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.attempts import Outcome
from workhorse.ops import job_actions


class Closer:
    """It checks the batches whose members this worker has ended, and now and then sweeps through all that run.

    Only the sweep gets slower with the number of open batches. It is needed because a last member can also expire,
    or end in a worker that dies before its check.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.spacing = 20  # A check or a sweep is repeated only after this many times as long as it took.
        self.any_running = True  # As of the last poll.
        self._own: set[int] = set()  # The batches of the members that this worker has ended since its last look.
        self._is_sweep_owed = False
        self._check_at = self._sweep_at = 0.0

    @property
    def due_in(self) -> float:
        due_at = min(self._check_at if self._own else math.inf, self._sweep_at if self._is_sweep_owed else math.inf)
        return max(due_at - time.monotonic(), 0)

    def note_ended(self, outcomes: Sequence[Outcome], expired: Sequence[int]) -> None:
        """Call it after each exchange. Any job that has expired may have been a member."""
        self._own.update(outcome.claim.batch_id for outcome in outcomes if outcome.claim.batch_id)
        if expired and self.any_running:
            self._is_sweep_owed = True

    def close_complete(self) -> bool:
        """Returns whether other workers may have something new to do."""
        now = time.monotonic()
        if (self.any_running or self._is_sweep_owed) and now >= self._sweep_at:
            return self._sweep(now)
        return bool(self._own) and now >= self._check_at and self._check_own(now)

    def _check_own(self, began_at: float) -> bool:
        complete = self._database.read(batch_rows.complete, self._own)
        self._check_at = self._next_after(began_at)
        return self._end(complete)

    def _sweep(self, began_at: float) -> bool:
        complete, missed = self._database.read(lambda conn: (batch_rows.complete(conn), batch_rows.missed(conn)))
        self._sweep_at = self._next_after(began_at)
        for actor, ids in missed.items():
            self._database.write(_cancel, ids, actor, patience=LOCK_WAIT)
        has_ended = self._end(complete)
        self._is_sweep_owed = len(complete) == BATCH or bool(missed)
        return has_ended or bool(missed)

    def _next_after(self, began_at: float) -> float:
        return began_at + self.spacing * (time.monotonic() - began_at)

    def _end(self, complete: list[int]) -> bool:
        ended = complete and self._database.write(batch_rows.end_if_complete, complete, patience=LOCK_WAIT)
        self._own = set()
        return bool(ended)


def _cancel(conn: Connection, ids: list[int], actor: str) -> None:
    """An application's transaction may have a member locked. That one is left for the next look."""
    job_actions.apply(conn, "cancel", job_actions.lock(conn, ids, wait=False), actor)
