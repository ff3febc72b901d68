"""Jobs that wait for a twin with the same key to finish.

Such a successor stays in the phase *later*. Each time it falls due, it is put off again if its twin is unfinished.
So a job that ends never has to look for a successor, and jobs without keys pay nothing. To spare a successor the rest
of that pause, a worker remembers those that it has put off, and makes one due when it ends an attempt of its twin.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import select

from workhorse.core import transitions
from workhorse.core.expressions import job, still_in
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.attempts import Outcome
from workhorse.model.states import LATER
from workhorse.results import endings


class Successors:
    def __init__(self) -> None:
        self._by_twin: dict[int, int] = {}

    def hold_back(self, conn: Connection, twins: Mapping[int, int]) -> Collection[int]:
        """Puts off those of the due jobs whose twin is unfinished, and returns them. The caller has locked the jobs."""
        unfinished = endings.unfinished(conn, list(set(twins.values())))
        held_back = {id: twin for id, twin in twins.items() if twin in unfinished}
        for ids in batches(list(held_back)):
            conn.run(transitions.look_again, ids=ids)
        if len(self._by_twin) >= BATCH:  # A successor that is forgotten only waits until it is next looked at.
            self._by_twin = {}
        self._by_twin |= {twin: id for id, twin in held_back.items()}
        return held_back

    def of(self, outcomes: Sequence[Outcome]) -> list[int]:
        known = self._by_twin
        return [known[one.claim.id] for one in outcomes if one.claim.id in known] if known else []

    def wake(self, conn: Connection, outcomes: Sequence[Outcome]) -> bool:
        """Makes the known successors of these jobs due for the next poll. Returns whether there are any."""
        successors = self.of(outcomes)
        for part in batches(successors):
            if ids := [id for (id,) in conn.rows(_lock_later, ids=part)]:
                conn.run(transitions.look_now, ids=ids)
        return bool(successors)


def _lock_later(sql: Dialect) -> Any:
    return select(job.id).where(sql.among(job.id, "ids"), still_in(LATER)).with_for_update(skip_locked=True)
