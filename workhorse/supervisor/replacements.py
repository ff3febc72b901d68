"""Carries out `workers replace`. A worker that is well hears of it by itself and retires; a stopped one cannot."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from workhorse.model.errors import WorkhorseError
from workhorse.supervisor.main_loop import MainLoop, in_background
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.workers import WorkerProcess

log = logging.getLogger("workhorse.supervisor")

# Seconds
GRACE = 30.0
_LOOK_EVERY = 0.4
_USUAL_EXIT = 1.0  # A retiring worker that is gone by then needs no look at the database.


class Replacements:
    """It asks the database only when a worker may be meant, and in a thread, since that may hang."""

    def __init__(self, questions: Questions, loop: MainLoop) -> None:
        self._questions, self._loop = questions, loop
        self._thread: threading.Thread | None = None
        self._look_at = 0.0

    def look(self, workers: Sequence[WorkerProcess]) -> None:
        now = time.monotonic()
        if now < self._look_at or (self._thread and self._thread.is_alive()):
            return
        self._look_at = now + _LOOK_EVERY
        candidates = [
            worker
            for worker in workers
            if now - worker.retired_at > _USUAL_EXIT or worker.is_silent or _is_asked_by_file(worker)
        ]
        if candidates:
            self._thread = in_background(self._read, candidates)

    def _read(self, candidates: list[WorkerProcess]) -> None:
        try:
            requests = self._questions.ask("replacements")
        except WorkhorseError as error:
            log.debug("cannot read which workers to replace: %s", error)
            return
        for worker_id, seat, pid, is_stuck in requests:
            for worker in candidates:
                if (worker.seat, worker.pid) == (seat, pid):
                    self._loop.call_soon(partial(self._set_deadline, worker, worker_id, is_stuck))

    def _set_deadline(self, worker: WorkerProcess, worker_id: int, is_stuck: bool) -> None:
        if not worker.is_replaced:
            log.warning("%s: pid %s is replaced, as an operator has asked", worker.seat, worker.pid)
        worker.worker_id, worker.is_replaced = worker_id, True
        timeout = worker.ready.shutdown_timeout if worker.ready else None
        grace = 0.0 if is_stuck else GRACE if timeout is None else min(timeout, GRACE)
        worker.kill_at = min(time.monotonic() + grace, worker.kill_at or float("inf"))


def _is_asked_by_file(worker: WorkerProcess) -> bool:
    """Whether a request waits beside a SQLite database, whose write lock a stuck worker may hold."""
    with contextlib.suppress(OSError):
        return bool(worker.ready and (folder := worker.ready.side_folder) and any(Path(folder).glob("*.replace")))
    return False
