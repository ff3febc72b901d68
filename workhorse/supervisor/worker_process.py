"""A worker in a process of its own, under a supervisor."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from workhorse.app import Workhorse
from workhorse.config import Config
from workhorse.core.attempt.attempt import running
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.db import forks
from workhorse.model.errors import WorkhorseError
from workhorse.model.text import MAX_SUMMARY, storable, without_passwords
from workhorse.runners.programs.keeper import Keeper
from workhorse.supervisor import logs, reload, state_folder
from workhorse.supervisor.answers import Answers, AnswersOfFirstWorker
from workhorse.supervisor.children import Booted, BootFailed, Overrun, Parent, Polled, Ready, Retiring
from workhorse.supervisor.main_loop import MainLoop
from workhorse.supervisor.state_folder import StateFolder
from workhorse.supervisor.worker_thread import WorkerThread
from workhorse.worker.green import refusing_green_threads

# A fresh worker waits this many seconds for the old one to stop claiming.
_WAIT_FOR_HANDOVER = 1.0


class SupervisedWorker:
    """A worker process. `descriptor` is its socket to the supervisor."""

    def __init__(self, seat: str, descriptor: int, loop: MainLoop) -> None:
        self._seat, self._parent, self._loop = seat, Parent(descriptor), loop
        forks.keep_from_children(descriptor)
        self._assignment = assignment = self._parent.assignment
        self._state = StateFolder(Path(assignment.state_dir)) if assignment.state_dir else None
        self._record = CrashRecord(assignment.crash_record)
        self._is_retiring = self._has_polled = False

    def work(self, find_config: Callable[[], Config]) -> bool:
        path = self._state.worker_lock(self._seat, os.getpid()) if self._state and self._assignment.is_daemon else None
        try:
            with state_folder.holding(path) if path else contextlib.nullcontext() as lock:
                if lock:
                    self._loop.on_reopen_log = lock.renew
                logs.set_up(**self._assignment.log, running_job=running.get)
                with self._loop.interruptible(), refusing_green_threads():
                    app = (config := find_config()).full_app()
                return self._run(app, config)
        except (WorkhorseError, OSError) as error:
            self._parent.tell(BootFailed(without_passwords(storable(str(error), MAX_SUMMARY))))
            return False
        finally:
            self._record.note_orderly_end()

    def _run(self, app: Workhorse, config: Config) -> bool:
        assignment, loop = self._assignment, self._loop
        worker = app.worker(slot=self._seat, rewrite_declarations=not assignment.is_extra, **assignment.options)
        answers = AnswersOfFirstWorker(app, config) if assignment.may_grow else Answers(lambda: app)
        self._parent.answer = answers.answer
        self._thread = thread = WorkerThread(worker, loop, self._pulse)
        settings, side_folder = worker.settings, app._connect().store.sql.side_folder
        self._ready = Ready(
            app.engine.url.render_as_string(hide_password=False),
            settings.shutdown_timeout,
            2 * settings.polling_interval + settings.dead_after,
            config.version,
            str(side_folder) if side_folder else None,
            list(reload.imported()) if self._assignment.reload else [],
            has_pool_size=settings.pool_size is not None,
        )
        loop.on_stop, loop.on_soft_restart, worker.on_retire = self._stop, self._retire, lambda reason: self._retire()
        worker.on_boot = self._take_over
        worker.on_overrun = lambda jobs, is_leaving: self._parent.tell(Overrun(jobs, is_leaving))
        worker.use_crash_record(self._record)
        loop.answer_waiting()
        if self._is_retiring:  # A soft restart came during the import: this code is old, and must declare nothing.
            return True
        thread.start(drain=self._assignment.drain)
        return thread.join()

    def _take_over(self) -> None:
        """Starts the keeper, and waits until the old worker claims no more. That one may hang, so the wait is brief."""
        worker = self._thread.worker
        Keeper(worker.presence, worker.settings.dead_after, self._parent.line.fileno()).start()
        self._parent.tell(Booted(worker.id))
        self._parent.may_begin.wait(min(_WAIT_FOR_HANDOVER, worker.settings.dead_after / 4))

    def _pulse(self) -> None:
        # An extra worker has no heartbeat file, since that would go stale when it leaves.
        if self._state and not (self._is_retiring or self._assignment.is_extra):
            self._state.touch_heartbeat(self._seat)
        self._parent.tell(Polled() if self._has_polled else self._ready)
        self._has_polled = True

    def _stop(self) -> None:
        self._thread.stop()
        self._retire()

    def _retire(self) -> None:
        self._is_retiring = True
        self._thread.worker.request_stop(patient=True)
        self._parent.tell(Retiring())
