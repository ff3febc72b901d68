"""A worker in a process of its own, under a supervisor."""

import contextlib
import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from workhorse.app import Workhorse
from workhorse.config import Config
from workhorse.core.attempt.attempt import running
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.db import forks
from workhorse.host import garbage
from workhorse.model.errors import Refused, WorkhorseError
from workhorse.model.text import MAX_SUMMARY, counted, storable, without_passwords
from workhorse.runners.programs.keeper import Keeper
from workhorse.supervisor import logs, reload, state_folder
from workhorse.supervisor.answers import Answers, AnswersOfFirstWorker
from workhorse.supervisor.main_loop import MainLoop
from workhorse.supervisor.state_folder import StateFolder
from workhorse.supervisor.workers import Booted, BootFailed, Overrun, Polled, Ready, Retiring, SupervisorProcess
from workhorse.worker.green import refusing_green_threads
from workhorse.worker.worker import Worker

log = logging.getLogger("workhorse.worker")

# Seconds
_WAIT_FOR_HANDOVER = 1.0  # A fresh worker waits this long for the old one to stop claiming.
_PULSE_EVERY = 0.2  # A busy worker polls far more often than the supervisor needs to hear of it.
_WAIT_FOR_A_FIRST_POLL = 5.0  # After TERM, a worker that hangs in connecting is given up. It holds no job yet.


class WorkerThread:
    """Runs the worker in a thread, so that the main thread can answer signals. The poller calls `on_pulse`."""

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
        garbage.set_imports_aside()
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


def _schedule_as_batch() -> None:
    """Tells Linux that a thread of this process need not run the moment that it wakes. Its share of the CPU stays.

    A job's thread that pushes another off the core mostly finds the GIL taken, and goes back to sleep. Call this before
    threads start, since they inherit it. A policy that the administrator has chosen is kept.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _pin_import_path() -> None:
    """Makes the entries of `sys.path` absolute, since a job may change the folder."""
    with contextlib.suppress(FileNotFoundError):  # The folder is deleted, and nothing can be imported from it.
        for index, entry in enumerate(sys.path):
            if isinstance(entry, str) and not os.path.isabs(entry) and (not entry or os.path.exists(entry)):
                sys.path[index] = os.path.abspath(entry)


class SupervisedWorker:
    """A worker process. `descriptor` is its socket to the supervisor."""

    def __init__(self, seat: str, descriptor: int, loop: MainLoop) -> None:
        self._seat, self._supervisor, self._loop = seat, SupervisorProcess(descriptor), loop
        forks.keep_from_children(descriptor)
        self._assignment = assignment = self._supervisor.assignment
        self._state = StateFolder(Path(assignment.state_dir)) if assignment.state_dir else None
        self._record = CrashRecord(assignment.crash_record)
        self._is_retiring = self._has_polled = False

    def work(self, find_config: Callable[[], Config]) -> bool:
        _schedule_as_batch()
        path = self._state.worker_lock(self._seat, os.getpid()) if self._state and self._assignment.is_daemon else None
        try:
            with state_folder.holding(path) if path else contextlib.nullcontext() as lock:
                if lock:
                    self._loop.on_reopen_log = lock.renew
                logs.set_up(**self._assignment.log, running_job=running.get)
                with self._loop.interruptible(), refusing_green_threads():
                    app = (config := find_config()).full_app(stay=True)
                return self._run(app, config)
        except (WorkhorseError, OSError) as error:
            self._supervisor.tell(BootFailed(without_passwords(storable(str(error), MAX_SUMMARY))))
            return False
        finally:
            self._record.note_orderly_end()

    def _run(self, app: Workhorse, config: Config) -> bool:
        assignment, loop = self._assignment, self._loop
        sql = app._connect().store.sql
        sqlite_file, served = next(iter(sql.files()), None), assignment.sqlite_file
        if served and sqlite_file and sqlite_file != served and not os.path.exists(sqlite_file):
            # The SQLite file's path lies inside the release's folder, so a deploy has made it point at a file that does
            # not exist. Going on would create an empty database, and strand the waiting jobs.
            raise Refused(
                f"it would leave {served} behind for a new, empty database at {sqlite_file}:"
                " name a file outside the releases, or create the new one with `workhorse db upgrade`"
            )
        worker = app.worker(slot=self._seat, rewrite_declarations=not assignment.is_extra, **assignment.options)
        answers = AnswersOfFirstWorker(app, config) if assignment.may_grow else Answers(lambda: app)
        self._supervisor.answer = answers.answer
        self._thread = thread = WorkerThread(worker, loop, self._pulse)
        settings, side_folder = worker.settings, sql.side_folder
        self._ready = Ready(
            app.engine.url.render_as_string(hide_password=False),
            settings.shutdown_timeout,
            2 * settings.polling_interval + settings.dead_after,
            config.version,
            str(side_folder) if side_folder else None,
            list(reload.imported()) if self._assignment.reload else [],
            has_pool_size=settings.pool_size is not None,
            sqlite_file=sqlite_file,
        )
        loop.on_stop, loop.on_soft_restart, worker.on_retire = self._stop, self._retire, self._retire
        worker.on_boot, worker.restarts = self._take_over, assignment.restarts
        worker.on_overrun = lambda jobs, is_leaving: self._supervisor.tell(Overrun(jobs, is_leaving))
        worker.use_crash_record(self._record)
        loop.answer_waiting()
        if self._is_retiring:  # A soft restart came during the import: this code is old, and must declare nothing.
            return True
        thread.start(drain=self._assignment.drain)
        return thread.join()

    def _take_over(self) -> None:
        """Starts the keeper, and waits until the old worker claims no more. That one may hang, so the wait is brief."""
        worker = self._thread.worker
        Keeper(worker.presence, worker.settings.dead_after, self._supervisor.line.fileno()).start()
        self._supervisor.tell(Booted(worker.id))
        self._supervisor.may_begin.wait(min(_WAIT_FOR_HANDOVER, worker.settings.dead_after / 4))

    def _pulse(self) -> None:
        # An extra worker has no heartbeat file, since that would go stale when it leaves.
        if self._state and not (self._is_retiring or self._assignment.is_extra):
            self._state.touch_heartbeat(self._seat)
        self._supervisor.tell(Polled() if self._has_polled else self._ready)
        self._has_polled = True

    def _stop(self) -> None:
        self._thread.stop()
        self._retire()

    def _retire(self, reason: str | None = None) -> None:
        self._is_retiring = True
        self._thread.worker.request_stop(patient=True)
        self._supervisor.tell(Retiring(reason))
