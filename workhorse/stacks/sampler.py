"""Writes the stacks of running jobs: at once for those that an operator asks about, and unasked for the long ones."""

import contextlib
import heapq
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, takewhile

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.model.errors import DatabaseError
from workhorse.stacks import job_locks, mailboxes
from workhorse.stacks.frames import Snapshot
from workhorse.stacks.records import ABANDONED, Key, Sample

_MOST_UNASKED = 50  # In one round, however many jobs run.
# Seconds
SAMPLE_EVERY = 0.5
_LONG_JOB = 3.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0  # Between two looks at one job. The pause grows with its age.
_HEAD_START = 30.0  # A job with a queue or a connection can hold up others, so it is looked at first.


@dataclass
class _Written:
    sample: Sample
    unchanged_since: float
    next_look_at: float


class Sampler:
    def __init__(self, context: Context, running: Mapping[Key, Attempt]) -> None:
        self._store, self._running = context.store, running
        self._mailbox = mailboxes.mailbox(context.store.sql)
        self._long_job = min(_LONG_JOB, context.settings.dead_after / 2)
        self._written: dict[Key, _Written] = {}

    def close(self) -> None:
        with contextlib.suppress(DatabaseError, OSError):
            self._forget(list(self._written))

    def sample(self) -> None:
        now, running = time.monotonic(), [one for one in list(self._running.values()) if one.outcome is None]
        # Jobs that have just begun are left out, so a worker whose jobs are all quick sends no query.
        attempts = {_key(one): one for one in running if now - one.began_at > SAMPLE_EVERY / 2}
        self._forget([key for key in self._written if key not in attempts])
        if not attempts:
            return
        asked = self._store.read(self._mailbox.asked) & attempts.keys()
        samples = _sampled([attempts[key] for key in asked], [attempts[key] for key in self._due(attempts, now)])
        job_locks.add_to(samples, self._store, running)
        chosen = {key: attempt for key, attempt in attempts.items() if attempt in samples}
        for key, attempt in chosen.items():
            self._note(key, samples[attempt], now, age=now - attempt.began_at)
        written = {key: self._written[key] for key in chosen}
        self._mailbox.write(self._store, {key: (one.sample, now - one.unchanged_since) for key, one in written.items()})

    def _due(self, attempts: Mapping[Key, Attempt], now: float) -> list[Key]:
        due = []
        for key, attempt in attempts.items():
            due_at = self._written[key].next_look_at if key in self._written else attempt.began_at + self._long_job
            if due_at <= now:
                may_block = attempt.claim.queue is not None or bool(attempt.connections) or key[1] == ABANDONED
                due.append((due_at - _HEAD_START * may_block, key))
        return [key for _, key in heapq.nsmallest(_MOST_UNASKED, due)]

    def _note(self, key: Key, sample: Sample, now: float, *, age: float) -> None:
        last = self._written.get(key)
        is_same = last and (last.sample.frames, last.sample.processes) == (sample.frames, sample.processes)
        pause = min(max(age / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._written[key] = _Written(sample, last.unchanged_since if last and is_same else now, now + pause)

    def _forget(self, keys: list[Key]) -> None:
        self._mailbox.remove(self._store, keys)
        for key in keys:
            self._written.pop(key, None)


def _key(attempt: Attempt) -> Key:
    return attempt.id, attempt.claim.number if attempt.stopper.lost_at is None else ABANDONED


def _sampled(asked: list[Attempt], unasked: list[Attempt]) -> dict[Attempt, Sample]:
    """A job's own process may be slow to answer, so those that nobody asked about get half a round at most."""
    snapshot, until = Snapshot(), time.monotonic() + SAMPLE_EVERY / 2
    in_time = takewhile(lambda _: time.monotonic() < until, unasked)
    return {attempt: snapshot.sample(attempt) for attempt in chain(asked, in_time)}
