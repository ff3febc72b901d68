"""Kills a worker that a job has stalled past its timeout or cancel, as by holding the GIL in C code.

Such a worker can neither give the job up nor finish its others. A worker that is stalled for any other reason is left
alone, since it may go on.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from workhorse.core.liveness.deaths import Death
from workhorse.model.errors import WorkhorseError
from workhorse.runners.programs.guard import GRACE
from workhorse.supervisor.main_loop import in_background
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.workers import WorkerProcess

log = logging.getLogger("workhorse.supervisor")

# Seconds
_LOOK_AFTER = 2.0
_LOOK_EVERY = 0.5
_BUSY = 0.1 * _LOOK_EVERY  # A thread that only waits for the GIL computes far less between two looks.


@dataclass
class _Sign:
    """A worker's last sign that its Python code runs."""

    ticks: int
    seen_at: float
    is_followed: bool = False


class Stalls:
    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._signs: dict[WorkerProcess, _Sign] = {}

    def look(self, workers: Sequence[WorkerProcess]) -> None:
        now, before, self._signs = time.monotonic(), self._signs, {}
        for worker in workers:
            sign, ticks = before.get(worker), worker.record.ticks
            sign = self._signs[worker] = sign if sign and sign.ticks == ticks else _Sign(ticks, now)
            if ticks and not sign.is_followed and now - sign.seen_at > _LOOK_AFTER:
                sign.is_followed = in_background(self._follow, worker, ticks) is not None

    def _follow(self, worker: WorkerProcess, ticks: int) -> None:
        """It runs in a thread for as long as the stall lasts, since the database may hang."""
        suspected_since: dict[int, float] = {}
        while worker.record.ticks == ticks and worker.process.returncode is None:
            try:
                in_threads, with_gil, may_be_the_loop = _watch_threads(worker)
                now, overdue = time.monotonic(), self._overdue(worker)
            except (WorkhorseError, psutil.Error) as error:
                log.debug("%s: cannot tell why pid %s is stalled: %s", worker.seat, worker.pid, error)
                time.sleep(_LOOK_EVERY)
                continue
            # One look can mislead. The thread with the GIL may happen to wake in it, and a job whose thread has just
            # ended looks like an async one. So a job must be suspected in every look.
            suspects = (overdue & with_gil) | (overdue - in_threads if may_be_the_loop else set())
            suspected_since = {id: suspected_since.get(id, now) for id in suspects}
            guilty = [id for id, since in suspected_since.items() if now - since > GRACE]
            if guilty and worker.record.ticks == ticks:
                return self._kill(worker, guilty)

    def _overdue(self, worker: WorkerProcess) -> set[int]:
        """Returns the jobs past their timeout or cancel that may be the cause of the stall.

        A job in another process cannot be. Nor can one that the worker has given up, since the worker ran to do so.
        """
        if psutil.Process(worker.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return set()
        apart = {-row.job for row in worker.record.rows()}
        overdue = self._questions.ask("overdue_jobs", worker.worker_id, besides=worker)
        return set(overdue) - apart - set(worker.given_up)

    def _kill(self, worker: WorkerProcess, jobs: list[int]) -> None:
        log.error("%s: job %s has stalled pid %s, and does not stop", worker.seat, jobs[0], worker.pid)
        worker.death = death = Death("was stalled by a job that did not stop, and was killed", overdue=tuple(jobs))
        # The cause is written before the kill. Other workers take the jobs back as soon as a silent worker is gone, and
        # need it to give each job the right error.
        with contextlib.suppress(WorkhorseError):
            self._questions.ask("note_death", worker.worker_id, worker.pid, death, besides=worker)
        worker.kill_at = time.monotonic()


def _watch_threads(worker: WorkerProcess) -> tuple[set[int], set[int], bool]:
    """Returns the jobs that run in threads, those of them that may have the GIL, and whether an async job may have it.

    A thread that computes has it. Otherwise one that sleeps in C code does, and any that never woke may be that one.
    A thread that only waits for the GIL wakes every 5 ms to ask for it. An idle event loop never wakes either, so
    async jobs are suspected only if the loop computes, or if no job in a thread can be the cause.
    """
    process, jobs = psutil.Process(worker.pid), {row.native_thread: row.job for row in worker.record.rows()}
    jobs = {thread: job for thread, job in jobs.items() if job > 0}
    before, wakings = {one.id: one.user_time for one in process.threads()}, {one: _wakings(one) for one in jobs}
    time.sleep(_LOOK_EVERY)
    busy = {one.id for one in process.threads() if one.user_time - before.get(one.id, 0) > _BUSY}
    asleep = {thread for thread, count in wakings.items() if _wakings(thread) == count}
    with_gil = {jobs[thread] for thread in busy & jobs.keys() or asleep}
    loop = worker.record.loop_thread
    return set(jobs.values()), with_gil, loop in busy or bool(loop and not with_gil)


def _wakings(thread: int) -> int | None:
    """Linux counts them for each thread. Elsewhere there is no count, and every thread seems to sleep."""
    try:
        return psutil.Process(thread).num_ctx_switches().voluntary if psutil.LINUX else None
    except psutil.Error:
        return None
