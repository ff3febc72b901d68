"""A worker's look for batches whose last member has ended, and for members that a cancel has missed."""

import math
import time
from collections.abc import Sequence

from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.attempts import Outcome
from workhorse.store.batches import batch_rows
from workhorse.store.jobs import job_actions


class Closer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._next_at = 0.0
        self.spacing = 20  # It looks again only after so many times what a look has cost.
        self.any_running = True  # As of the last poll.
        self._is_owed = False  # Whether this worker has ended a member since its last look.

    @property
    def due_in(self) -> float:
        return max(self._next_at - time.monotonic(), 0) if self._is_owed else math.inf

    def note_ended(self, outcomes: Sequence[Outcome], expired: Sequence[int]) -> None:
        """Call it after each exchange. Any job that has expired may have been a member."""
        if any(outcome.claim.batch_id for outcome in outcomes) or (expired and self.any_running):
            self._is_owed = True

    def close_complete(self) -> bool:
        """Returns whether other workers may have something new to do."""
        if not (self.any_running or self._is_owed) or (began_at := time.monotonic()) < self._next_at:
            return False
        complete, missed = self._database.read(lambda conn: (batch_rows.complete(conn), batch_rows.missed(conn)))
        self._next_at = began_at + self.spacing * (time.monotonic() - began_at)
        for actor, ids in missed.items():
            self._database.write(_cancel, ids, actor, patience=LOCK_WAIT)
        ended = complete and self._database.write(batch_rows.end_if_complete, complete, patience=LOCK_WAIT)
        self._is_owed = len(complete) == BATCH or bool(missed)
        return bool(ended or missed)


def _cancel(conn: Connection, ids: list[int], actor: str) -> None:
    job_actions.apply(conn, "cancel", job_actions.lock(conn, ids), actor)
