"""A worker in a thread, so that the main thread is free to answer signals."""

import contextlib
import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from workhorse.core.attempt import leftovers
from workhorse.model.text import counted
from workhorse.supervisor.main_loop import MainLoop
from workhorse.worker.worker import Worker

log = logging.getLogger("workhorse.worker")

# Seconds
_PULSE_EVERY = 0.2  # A busy worker polls far more often.
_WAIT_FOR_A_FIRST_POLL = 5.0  # After TERM, a worker that hangs in connecting is given up. It holds no job yet.


class WorkerThread:
    """`on_pulse` is called after polls, in the poller's thread."""

    def __init__(self, worker: Worker, loop: MainLoop, on_pulse: Callable[[], None]) -> None:
        self.worker = worker
        self._pulsed_at: float | None = None
        self._loop = loop
        self._on_pulse = on_pulse
        self._stop_asked_at: float | None = None
        self._had_descriptors_at = time.monotonic()
        self._outcome: bool | BaseException | None = None
        worker.on_poll = self._pulse

    def start(self, *, drain: bool) -> None:
        _pin_import_path()
        leftovers.set_imports_aside()
        threading.Thread(target=self._run, args=(drain,), name="workhorse-worker", daemon=True).start()

    def stop(self) -> None:
        self._stop_asked_at = self._stop_asked_at or time.monotonic()
        self.worker.request_stop()
        if jobs := self.worker.running_jobs:
            log.info("stopping: waiting for %s to finish", counted(len(jobs), "job"))

    def join(self) -> bool:
        """Answers signals until the worker has ended. Returns False if `shutdown_timeout` or a fault ended it."""
        while self._outcome is None:
            asked_at = self._stop_asked_at
            if self._pulsed_at is None and asked_at and time.monotonic() - asked_at > _WAIT_FOR_A_FIRST_POLL:
                return True
            self._loop.step()
            self._retire_if_out_of_descriptors()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _retire_if_out_of_descriptors(self) -> None:
        """Retires a worker that has leaked all its file descriptors, since it can neither beat nor connect."""
        if _has_a_free_descriptor():
            self._had_descriptors_at = time.monotonic()
        elif time.monotonic() - self._had_descriptors_at > self.worker.settings.dead_after:
            self.worker.retire("descriptors", "it is out of file descriptors", is_fault=True)

    def _run(self, drain: bool) -> None:
        try:
            self._outcome = self.worker.run(until_idle=drain)
        except BaseException as error:
            self._outcome = error
        self._loop.call_soon()

    def _pulse(self) -> None:
        now = time.monotonic()
        if self._pulsed_at is None or now - self._pulsed_at >= _PULSE_EVERY:
            self._pulsed_at = now
            self._on_pulse()


def _has_a_free_descriptor() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EMFILE
    return True


def _pin_import_path() -> None:
    """Makes the entries of `sys.path` absolute, since a job may change the folder."""
    with contextlib.suppress(FileNotFoundError):  # The folder is deleted, and nothing can be imported from it.
        for index, entry in enumerate(sys.path):
            if isinstance(entry, str) and not os.path.isabs(entry) and (not entry or os.path.exists(entry)):
                sys.path[index] = os.path.abspath(entry)
