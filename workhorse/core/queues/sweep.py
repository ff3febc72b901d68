"""Finds the queues that stand still because their rows were changed by hand, and has them settled."""

from workhorse.core.queues import nudges, queue_queries
from workhorse.core.queues.settle import load_settings
from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.model.states import PARKED

_QUEUES_AT_ONCE = 1_000


class Sweep:
    """Each call looks at one page of the queues, and the next call goes on from there."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._after: str | None = None

    def nudge_forgotten(self) -> None:
        forgotten, self._after = self._database.read(_find_forgotten, self._after)
        if forgotten:
            self._database.write(nudges.add, forgotten, patience=LOCK_WAIT)


def _find_forgotten(conn: Connection, after: str | None) -> tuple[list[str], str | None]:
    """Returns the queues whose jobs are parked for no reason, and the name after which the next page begins."""
    names = queue_queries.names_in_phase(conn, PARKED, after, _QUEUES_AT_ONCE)
    accounted_for = {one.queue for one in queue_queries.occupants(conn, names)} | load_settings(conn).paused
    return [name for name in names if name not in accounted_for], names[-1] if len(names) == _QUEUES_AT_ONCE else None
