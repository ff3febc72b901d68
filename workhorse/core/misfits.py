"""Jobs whose arguments do not fit some worker's code, as happens while old and new workers run side by side.

The worker that finds out puts the job back in a lane of its own, shared only by jobs of the same name with the same
argument names. Each worker then looks at one job of that lane, and takes from it only if its own code fits.
"""

import hashlib
from collections.abc import Collection

import msgspec
from sqlalchemy import select

from workhorse.core.expressions import as_stored, indexed_phase, job
from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.states import READY
from workhorse.tables.schema import by_lane

ERROR_TYPE = "ArgumentsDoNotFit"
_MARK = "\x1f"  # A misfits' lane has this and a hash, where other lanes have the job's name.


def lane_for(claim: Claim) -> str:
    shape = msgspec.json.encode([claim.name, sorted(_argument_names(claim.arguments))])
    return ("-" if claim.queue is None else "+") + _MARK + hashlib.sha256(shape).hexdigest()[:32]


def is_theirs(lane: str) -> bool:
    """Whether this is a lane of misfits."""
    return lane[1:2] == _MARK


def sample(conn: Connection, lane: str) -> tuple[str, Collection[str]] | None:
    """The job name and the argument names in a lane. Returns None if it has no ready job any more."""
    first = select(job.name, as_stored(job.arguments)).where(indexed_phase(READY), job.lane == lane)
    for name, arguments in conn.execute(conn.sql.using(first, by_lane).order_by(job.priority, job.id).limit(1)):
        return name, _argument_names(arguments)
    return None


def _argument_names(arguments: str | bytes) -> Collection[str]:
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw]).keys()
    except msgspec.MsgspecError:  # The row was edited by hand. The worker that runs the job will report that.
        return ()
