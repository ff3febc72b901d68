"""Kills a worker that a job has stalled past its timeout or cancel, as by holding the GIL in C code.

Such a worker can neither give the job up nor finish its others. A worker that is stalled for any other reason is left
alone, since it may go on.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from workhorse.core.liveness.deaths import Death
from workhorse.model.errors import WorkhorseError
from workhorse.runners.programs.guard import GRACE
from workhorse.supervisor.children import Child
from workhorse.supervisor.questions import Questions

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
        self._signs: dict[Child, _Sign] = {}

    def look(self, children: Sequence[Child]) -> None:
        now, before, self._signs = time.monotonic(), self._signs, {}
        for child in children:
            sign, ticks = before.get(child), child.record.ticks
            sign = self._signs[child] = sign if sign and sign.ticks == ticks else _Sign(ticks, now)
            if ticks and not sign.is_followed and now - sign.seen_at > _LOOK_AFTER:
                with contextlib.suppress(RuntimeError):  # The system may grant no more threads.
                    threading.Thread(target=self._follow, args=(child, ticks), daemon=True).start()
                    sign.is_followed = True

    def _follow(self, child: Child, ticks: int) -> None:
        """It runs in a thread for as long as the stall lasts, since the database may hang."""
        overdue_since: dict[int, float] = {}
        while child.record.ticks == ticks and child.process.returncode is None:
            try:
                busy = _busy_jobs(child)
                now, overdue = time.monotonic(), self._overdue(child)
            except (WorkhorseError, psutil.Error) as error:
                log.debug("%s: cannot tell why pid %s is stalled: %s", child.seat, child.pid, error)
                time.sleep(_LOOK_EVERY)
                continue
            overdue_since = {id: overdue_since.get(id, now) for id in overdue}
            # Where some job computes, the others only wait for the GIL that it holds.
            guilty = [id for id, since in overdue_since.items() if now - since > GRACE and (id in busy or not busy)]
            if guilty and child.record.ticks == ticks:
                return self._kill(child, guilty)

    def _overdue(self, child: Child) -> set[int]:
        """A job that the worker has given up has shown that it lets the worker run."""
        if psutil.Process(child.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return set()
        apart = {-row.job for row in child.record.rows()}
        overdue = self._questions.ask("overdue_jobs", child.worker_id, besides=child)
        return set(overdue) - apart - set(child.given_up)

    def _kill(self, child: Child, jobs: list[int]) -> None:
        log.error("%s: job %s has stalled pid %s, and does not stop", child.seat, jobs[0], child.pid)
        child.death = death = Death("was stalled by a job that did not stop, and was killed", overdue=tuple(jobs))
        # This comes first, since other workers take the jobs back as soon as a silent worker is gone.
        with contextlib.suppress(WorkhorseError):
            self._questions.ask("note_death", child.worker_id, child.pid, death, besides=child)
        child.kill_at = time.monotonic()


def _busy_jobs(child: Child) -> set[int]:
    """Watches the worker for a moment, and returns the jobs whose threads compute."""
    process = psutil.Process(child.pid)
    before = {one.id: one.user_time for one in process.threads()}
    time.sleep(_LOOK_EVERY)
    busy = {one.id for one in process.threads() if one.user_time - before.get(one.id, 0) > _BUSY}
    return {row.job for row in child.record.rows() if row.native_thread in busy}
