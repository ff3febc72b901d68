"""Carries out `workers replace`. A worker that is well hears of it by itself and retires; a stopped one cannot."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from workhorse.model.errors import WorkhorseError
from workhorse.supervisor.children import Child
from workhorse.supervisor.main_loop import MainLoop
from workhorse.supervisor.questions import Questions

log = logging.getLogger("workhorse.supervisor")

# Seconds
GRACE = 30.0
_LOOK_EVERY = 0.4
_USUAL_EXIT = 1.0  # A retiring worker that is gone by then needs no look at the database.


class Replacements:
    """It asks the database only when a child may be meant, and in a thread, since that may hang."""

    def __init__(self, questions: Questions, loop: MainLoop) -> None:
        self._questions, self._loop = questions, loop
        self._thread: threading.Thread | None = None
        self._look_at = 0.0

    def look(self, children: Sequence[Child]) -> None:
        now = time.monotonic()
        if now < self._look_at or (self._thread and self._thread.is_alive()):
            return
        self._look_at = now + _LOOK_EVERY
        suspects = [
            child
            for child in children
            if now - child.retired_at > _USUAL_EXIT or child.is_silent or _is_asked_by_file(child)
        ]
        if not suspects:
            return
        self._thread = threading.Thread(target=self._read, args=(suspects,), daemon=True)
        with contextlib.suppress(RuntimeError):  # The system may grant no more threads.
            self._thread.start()

    def _read(self, suspects: list[Child]) -> None:
        try:
            requests = self._questions.ask("replacements")
        except WorkhorseError as error:
            log.debug("cannot read which workers to replace: %s", error)
            return
        for worker_id, seat, pid, is_stuck in requests:
            for child in suspects:
                if (child.seat, child.pid) == (seat, pid):
                    self._loop.call_soon(partial(self._set_deadline, child, worker_id, is_stuck))

    def _set_deadline(self, child: Child, worker_id: int, is_stuck: bool) -> None:
        if not child.is_replaced:
            log.warning("%s: pid %s is replaced, as an operator has asked", child.seat, child.pid)
        child.worker_id, child.is_replaced = worker_id, True
        timeout = child.ready.shutdown_timeout if child.ready else None
        grace = 0.0 if is_stuck else GRACE if timeout is None else min(timeout, GRACE)
        child.kill_at = min(time.monotonic() + grace, child.kill_at or float("inf"))


def _is_asked_by_file(child: Child) -> bool:
    """Whether a request waits beside a SQLite database, whose write lock a stuck worker may hold."""
    with contextlib.suppress(OSError):
        return bool(child.ready and (folder := child.ready.side_folder) and any(Path(folder).glob("*.replace")))
    return False
