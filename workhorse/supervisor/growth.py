"""Decides how many workers `processes = "auto"` runs.

Python runs one thread at a time, so a worker can use only one core. More workers help just when that core is what
holds the jobs up. Jobs that wait never add workers, since what they wait for has limits that we cannot see.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import psutil

from workhorse.model.errors import WorkhorseError
from workhorse.supervisor import machine
from workhorse.supervisor.main_loop import MainLoop, in_background
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.workers import WorkerProcess

log = logging.getLogger("workhorse.supervisor")

MOST_WORKERS = 8
MOST_OF_A_CORE = 0.6
# Seconds
LOOK_EVERY = 0.25
PERIOD = 120.0  # Workers leave if they were not needed on the average of this long.
# A new worker is counted at this many times the size of the largest one, since its jobs will make it grow.
_MEMORY_MARGIN = 2
_MEMORY_KEPT_FREE = 0.1


class Growth:
    """It calls `resize` in the main thread, with the number of workers to add, or below zero to let go."""

    def __init__(self, questions: Questions, loop: MainLoop, resize: Callable[[int], None]) -> None:
        self._questions, self._loop, self._resize = questions, loop, resize
        self._cpu_seconds: dict[WorkerProcess, float] = {}
        self._looked_at = self._period_began_at = time.monotonic()
        self._used_in_period = self._grow_from = 0.0
        self._is_asking = False
        self._hindrance: str | None = None

    def look(self, workers: Sequence[WorkerProcess]) -> None:
        """Takes the workers of all seats, once each of them has polled. The one that always stays comes first."""
        now = time.monotonic()
        if now - self._looked_at < LOOK_EVERY:
            return
        before, self._cpu_seconds = self._cpu_seconds, {worker: _cpu_seconds(worker) for worker in workers}
        used = [seconds - before.get(worker, seconds) for worker, seconds in self._cpu_seconds.items()]
        are_busy, self._looked_at = min(used) >= MOST_OF_A_CORE * (now - self._looked_at), now
        self._used_in_period += sum(used)
        if self._cpu_seconds.keys() != before.keys():
            self._period_began_at, self._used_in_period = now, 0.0
        elif are_busy:
            if now >= self._grow_from and not self._is_asking:
                self._try_to_double(workers)
        elif (period := now - self._period_began_at) > PERIOD:
            needed = max(math.ceil(self._used_in_period / period / MOST_OF_A_CORE), 1)
            self._period_began_at, self._used_in_period = now, 0.0
            self._resize(min(needed - len(workers), 0))

    def hold_off(self) -> None:
        """An extra worker could not boot. Another would likely fail too, and only take CPU from the jobs."""
        self._grow_from = time.monotonic() + PERIOD

    def _try_to_double(self, workers: Sequence[WorkerProcess]) -> None:
        wanted = min(len(workers), min(machine.cores(), MOST_WORKERS) - len(workers))
        if wanted <= 0:
            return
        if (wanted := min(wanted, _room_in_memory(workers))) <= 0:
            self._grow(0, "too little memory is left")
            return
        self._is_asking = in_background(self._ask, list(workers), wanted) is not None

    def _ask(self, workers: list[WorkerProcess], wanted: int) -> None:
        """Only a worker knows whether jobs are due, what the server has left, and whether its files have changed."""
        try:
            count, hindrance = self._questions.ask_worker(workers[0], "room", wanted)
        except WorkhorseError as error:
            count, hindrance = 0, str(error)
        self._loop.call_soon(partial(self._answered, workers, count, hindrance))

    def _answered(self, workers: list[WorkerProcess], count: int, hindrance: str | None) -> None:
        self._is_asking = False
        if workers == list(self._cpu_seconds) and not any(worker.is_leaving for worker in workers):
            self._grow(count, hindrance)

    def _grow(self, count: int, hindrance: str | None) -> None:
        if hindrance and hindrance != self._hindrance:
            log.info("the workers use their cores fully, but no further one starts: %s", hindrance)
        self._hindrance = hindrance or self._hindrance
        if count:
            self._resize(count)


def _cpu_seconds(worker: WorkerProcess) -> float:
    """Leaves out the worker's children, which have cores of their own."""
    try:
        times = psutil.Process(worker.pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system


def _room_in_memory(workers: Sequence[WorkerProcess]) -> int:
    try:
        largest = max(psutil.Process(worker.pid).memory_info().rss for worker in workers)
    except psutil.Error:
        return 0
    spare = min(one.available - one.total * _MEMORY_KEPT_FREE for one in machine.memory())
    return int(spare // (_MEMORY_MARGIN * max(largest, 1)))
