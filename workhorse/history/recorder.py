"""A worker's duties for the history that outlives the jobs: counts, summaries, deploys and outages."""

import contextlib
import inspect
import sys
import time
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from workhorse.core import job_queries
from workhorse.core.attempt.context import Context
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.history import activity, deploys, outages, summaries, timeline
from workhorse.history.deploys import Code
from workhorse.history.tallying import Counts, Tallying
from workhorse.model.filters import JobFilter
from workhorse.registry import Registry
from workhorse.schedules import past_runs
from workhorse.tables import rows

_DEEPEST_COUNTED = 100_000
# A fold costs more with more job names. Resting so many times what it took keeps it a small part of the work.
_REST_AFTER_FOLD = 100
_SHORTEST_REST, _LONGEST_REST = 2.0, 60.0  # Seconds


def note_start(conn: Connection, declared: Registry, dead_after: float) -> None:
    """Notes the outage that a starting worker ends, a deploy if its code is new, and its `keep_finished`."""
    code = code_of(declared)
    outages.note_start(conn, dead_after)
    deploys.note_start(conn, code, dead_after)
    deploys.note_keep_finished(conn, code.digest, declared.keep_finished)


class Recorder:
    def __init__(self, context: Context, token: int, tallying: Tallying) -> None:
        self._store, self._token, self._tallying = context.store, token, tallying
        self._digest = code_of(context.registry.snapshot()).digest
        self._unwritten: Counts | None = None  # They are kept until their commit is confirmed.

    def write_counts(self) -> None:
        """Writes the attempts that have ended since the last call."""
        self._send()
        if self._tallying:
            self._unwritten = self._tallying.take(self._store.read(rows.now))
            self._send()

    def _send(self) -> None:
        if counts := self._unwritten:
            self._store.write(summaries.add, counts.at, self._token, counts.tallies, counts.lost, patience=LOCK_WAIT)
            self._unwritten = None

    def note_life(self) -> None:
        """Notes that a worker runs, and with which code. Outages and deploys are later worked out from this."""

        def note(conn: Connection) -> None:
            outages.note_worker(conn)
            deploys.note_in_use(conn, self._digest)

        # Each statement commits by itself, so a worker that freezes here holds no lock that the others need.
        self._store.write(note, patience=LOCK_WAIT, atomic=False)

    def note_depth(self) -> None:
        """Notes how many jobs are due, for the charts."""
        due = int(self._store.read(job_queries.count, JobFilter(states=("due",)), _DEEPEST_COUNTED))
        self._store.write(activity.note_depth, self._token, due, patience=LOCK_WAIT)

    def fold(self) -> float | None:
        """Adds what all workers have written into the summaries. Returns the seconds until it should again."""
        if not self._store.read(summaries.has_fresh):
            return None
        began_at = time.thread_time()
        self._store.write(summaries.fold, patience=LOCK_WAIT)
        return min(max(_REST_AFTER_FOLD * (time.thread_time() - began_at), _SHORTEST_REST), _LONGEST_REST)

    def tidy(self) -> None:
        """Makes old history coarser, and removes the oldest."""
        self._store.write(timeline.tidy, patience=LOCK_WAIT)
        for key in self._store.read(past_runs.crowded):
            while self._store.write(timeline.merge_crowded, key, patience=LOCK_WAIT):
                pass


def code_of(registry: Registry) -> Code:
    """A job's checksum covers its whole module, since the functions that it calls are mostly there."""
    of_module = cache(_of_module)
    checksums = {name: zlib.crc32(repr(one.argv).encode()) for name, one in registry.shared_commands().items()}
    for name in registry.application().job_names & registry.jobs.keys():
        target = inspect.unwrap(registry.jobs[name].target)
        checksums[name] = zlib.crc32(_own_code(target), of_module(target.__module__))
    return Code(registry.name, registry.release, checksums)


def _of_module(name: str) -> int:
    with contextlib.suppress(OSError):
        if path := getattr(sys.modules.get(name), "__file__", None):
            return zlib.crc32(Path(path).read_bytes())
    return 0


def _own_code(target: Callable[..., Any]) -> bytes:
    """This tells apart the functions of one module, and those that have no file."""
    code = getattr(getattr(target, "perform", target), "__code__", None)
    constants = code and [one for one in code.co_consts if isinstance(one, str | int | float)]
    return ascii(code and (code.co_name, code.co_firstlineno, code.co_names, constants)).encode()
