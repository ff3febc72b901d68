"""Writes a past that no worker has lived through, by the same steps as workers do. The demo needs one."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from workhorse.db.connection import Connection
from workhorse.history import summaries
from workhorse.history.tallies import Tally, add_by_name
from workhorse.model.times import MINUTE, SECOND, to_micros


class PastAttempt(NamedTuple):
    name: str
    ended_at: datetime
    duration: float
    wait: float = 0
    has_failed: bool = False
    job_id: int = 0


def add_attempts(conn: Connection, attempts: Iterable[PastAttempt], writer: int) -> None:
    by_minute: dict[int, dict[str, Tally]] = defaultdict(dict)
    ends: dict[int, int] = {}
    for one in attempts:
        at = to_micros(one.ended_at)
        tally = Tally.of([one.job_id], [one.duration], [round(one.wait * SECOND)], at, one.has_failed)
        add_by_name(by_minute[at // MINUTE], {one.name: tally})
        ends[at // MINUTE] = max(at, ends.get(at // MINUTE, 0))
    for minute, tallies in by_minute.items():
        summaries.add(conn, ends[minute], writer, tallies)
    while summaries.fold(conn):
        pass
