"""Gathers the durations and waits of a worker's attempts in memory, until they are written."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.finish import RETRYING, Verdicts
from workhorse.history.tallies import Tally, add_by_name
from workhorse.model.states import FAILED, SUCCEEDED, WAITS_AGAIN
from workhorse.model.times import SECOND

_SUMMED_AT = 100_000
_HAS_FAILED = {SUCCEEDED: False, FAILED: True, RETRYING: True}  # Any other verdict, such as a cancel, is neither.

# Job ids, durations and waits. Plain lists are cheapest to add to, and do not keep a job's arguments alive.
_Columns = tuple[list[int], list[float], list[int]]


class Counts(NamedTuple):
    at: int
    tallies: dict[str, Tally]
    lost: int  # Attempts that ended with a dead worker. Nobody knows how long they took, so they are in no tally.


class Tallying:
    """Its times are this host's monotonic microseconds, until `take` turns them into the database's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._columns: dict[bool | None, dict[str, _Columns]] = {}  # By whether they failed, and by name.
        self._count = self._lost = 0
        self._tallies: dict[str, Tally] = {}

    def __bool__(self) -> bool:
        return bool(self._columns or self._tallies or self._lost)

    def add(self, attempts: Sequence[Attempt], verdicts: Verdicts) -> None:
        if not verdicts:
            return self._add(attempts, False)
        by_failure = defaultdict(list)
        for attempt in attempts:
            verdict = verdicts.get(attempt.claim.key, SUCCEEDED)
            if verdict != WAITS_AGAIN:
                by_failure[_HAS_FAILED.get(verdict)].append(attempt)
        for failed, alike in by_failure.items():
            self._add(alike, failed)

    def add_lost(self, count: int) -> None:
        with self._lock:
            self._lost += count

    def _add(self, attempts: Sequence[Attempt], failed: bool | None) -> None:
        with self._lock:
            by_name, name = self._columns.setdefault(failed, {}), None
            for attempt in attempts:
                claim = attempt.claim
                if claim.name != name:
                    name = claim.name
                    ids, durations, waits = by_name.get(name) or by_name.setdefault(name, ([], [], []))
                ids.append(claim.id)
                durations.append(attempt.duration)
                waits.append(claim.waited)
            self._count += len(attempts)
            if self._count >= _SUMMED_AT:
                self._sum_up()

    def _sum_up(self) -> None:
        now = _monotonic()
        for failed, by_name in self._columns.items():
            add_by_name(self._tallies, {name: Tally.of(*columns, now, failed) for name, columns in by_name.items()})
        self._columns, self._count = {}, 0

    def take(self, database_now: int) -> Counts:
        ahead = database_now - _monotonic()
        with self._lock:
            self._sum_up()
            taken, self._tallies = self._tallies, {}
            lost, self._lost = self._lost, 0
        for tally in taken.values():
            tally.began_at += ahead
            tally.slowest = [(took, id, at + ahead, failed) for took, id, at, failed in tally.slowest]
        return Counts(database_now, taken, lost)


def _monotonic() -> int:
    return round(time.monotonic() * SECOND)
