"""How many more jobs a worker can take, and of which kinds. A slot is the room for one running job."""

from collections.abc import Mapping

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.claim import Room
from workhorse.core.liveness.worker_rows import Profile
from workhorse.model.settings import MAX_THREADS
from workhorse.runners.dispatch import Runners

_LARGE = 100  # Slots


class Slots:
    NO_ROOM = Room(0)

    def __init__(self, context: Context, profile: Profile) -> None:
        jobs = context.registry.jobs
        # The default pool size has a slot for each command, which no other job may take.
        self._kept = profile.job_names.difference(jobs) if context.settings.pool_size is None else frozenset()
        self._size = max(profile.pool_size - len(self._kept), 1)
        self._async = frozenset(name for name in profile.job_names if name in jobs and jobs[name].is_async)
        self.for_any_job = self._size
        # A large pool is filled by halves, so that one half runs while the server claims the other.
        self._at_once = self._size // 2 if self._size >= _LARGE and not context.store.sql.single_writer else self._size

    def room(self, running: Mapping[tuple[int, int], Attempt], finished: int, runners: Runners) -> Room:
        """Returns what the next exchange may claim. It writes `finished` outcomes, whose slots count as free."""
        busy, kept = len(running) - finished, self._kept
        if kept:
            kept = kept.difference(attempt.name for attempt in running.values() if attempt.outcome is None)
        free = min(max(self._size - busy + len(self._kept) - len(kept), 0), self._at_once)
        if self._size <= MAX_THREADS:
            return Room(free, kept)
        free_threads = MAX_THREADS - runners.threads_among(busy)
        return Room(min(free, free_threads), kept) if free_threads > 0 else Room(free, kept, only=self._async)
