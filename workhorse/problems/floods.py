"""The argument that most of a backlog's jobs share, such as one customer's name."""

from collections import Counter
from collections.abc import Sequence
from math import floor
from typing import NamedTuple

from msgspec.structs import replace

from workhorse.core import job_queries
from workhorse.db.connection import Connection
from workhorse.model.filters import JobFilter, printed
from workhorse.model.options import NO_QUEUE
from workhorse.model.records import Job
from workhorse.model.states import PARKED, READY
from workhorse.model.text import masked

_AT_EACH_END = 100
_FEWEST = 10  # A smaller sample says nothing.
_MOST_NAMED = 2
_LONGEST_ARGUMENT = 80


class Flood(NamedTuple):
    shares: dict[str, float]  # By argument, as it is printed.
    jobs: JobFilter | None  # None if nothing tells its jobs from the others.

    def __str__(self) -> str:
        return ", ".join(f"{floor(100 * share)}% {argument}" for argument, share in self.shares.items())


def find(conn: Connection, queue: str) -> Flood | None:
    """It samples both ends of the line. The queue "-" is none."""
    where = JobFilter(states=("waiting",), queue=queue)
    phases = [READY] if queue == NO_QUEUE else [READY, PARKED]  # Only the jobs of a queue are ever parked.
    sample = [job for phase in phases for job in job_queries.ends(conn, where, phase, _AT_EACH_END)]
    shares = _shares(sample) if len(sample) >= _FEWEST else {}
    common = sorted((one for one in shares if shares[one] > 0.5), key=lambda one: -shares[one])
    # What all of them have, such as locale="en", is worth naming only if there is nothing else.
    telling = [one for one in common if shares[one] < 1][:_MOST_NAMED]
    named = {one: shares[one] for one in telling or common[:_MOST_NAMED]}
    return Flood(named, replace(where, arguments=tuple(telling)) if telling else None) if named else None


def _shares(jobs: Sequence[Job]) -> dict[str, float]:
    """A flag, an empty value or a secret names nobody, so those are left out."""
    counts = Counter(
        printed(name, value)
        for job in jobs
        for name, value in (job.arguments or {}).items()
        if type(value) in (str, int) and value and masked({name: value}) == {name: value}
    )
    return {one: count / len(jobs) for one, count in counts.items() if len(one) <= _LONGEST_ARGUMENT}
