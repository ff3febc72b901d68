"""Tells the database how a worker has ended, so that its jobs are taken back at once, and with the right error."""

import contextlib
import logging
import math
import re
import signal
import threading
import time
from pathlib import Path

from workhorse.core.liveness.deaths import Death
from workhorse.model.errors import WorkhorseError
from workhorse.model.text import storable
from workhorse.runners.programs.guard import signal_name
from workhorse.supervisor.main_loop import in_background
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.workers import WorkerProcess

log = logging.getLogger("workhorse.supervisor")

KERNEL_COUNTS = Path("/proc/vmstat")

# The signals for which `faulthandler` writes a stack.
_FAULTS = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
_LOGGED_FRAMES = 3  # The log gets only this many. The whole stack is stored with the culprit's attempt.
# Seconds
_COUNT_EVERY = 1.0
_TIME_TO_DIE = 10.0  # The kernel counts a kill at once, and may then take this long to free the memory.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_KEEP_TRYING_FOR = 600.0  # By then the workers have found out for themselves.
_WAIT_AT_EXIT = 3.0


class Deaths:
    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._reports: list[threading.Thread] = []
        self._memory_kills, self._counted_at, self._memory_kill_at = _memory_kills(), time.monotonic(), -math.inf

    def look(self) -> None:
        if time.monotonic() > self._counted_at + _COUNT_EVERY:
            self._count_memory_kills()

    def report(self, worker: WorkerProcess) -> Death | None:
        """Call it when a worker has ended. One that has left in order holds no job, and needs no report."""
        if not (worker.worker_id and (death := self._death_of(worker))):
            return None
        if death.stack:
            where = f"job {death.culprit}" if death.culprit else "a thread"
            calls = " <- ".join(map(str.strip, death.stack.splitlines()[:_LOGGED_FRAMES]))
            log.error("%s: pid %s crashed in %s, at %s", worker.seat, worker.pid, where, calls)
        if report := in_background(self._confirm, worker, death):
            self._reports = [*filter(threading.Thread.is_alive, self._reports), report]
        return death

    def wait_for_reports(self) -> None:
        until = time.monotonic() + _WAIT_AT_EXIT
        for report in self._reports:
            report.join(max(until - time.monotonic(), 0))

    def _death_of(self, worker: WorkerProcess) -> Death | None:
        record, status = worker.record, worker.process.returncode
        if worker.death:
            return worker.death
        if worker.is_replaced:
            return Death("died when an operator had it replaced")
        if worker.is_killed or record.has_left_in_order:
            return None
        culprit, stack = record.crashed_thread() if -status in _FAULTS else (None, "")
        return Death(self._how(status), True, culprit or record.suspect, storable(stack, 8_000))

    def _how(self, status: int) -> str:
        if status >= 0:
            return f"exited with status {status}"
        self._count_memory_kills()
        if -status == signal.SIGKILL and time.monotonic() - self._memory_kill_at < _TIME_TO_DIE:
            return "was killed by the kernel for lack of memory (SIGKILL)"
        name = signal_name(-status)
        return f"was killed by {name}" + ("" if -status == signal.SIGKILL else f" ({signal.strsignal(-status)})")

    def _count_memory_kills(self) -> None:
        """The kernel does not say whom it has killed. A KILL just when its count rises is taken for one of those."""
        before, self._memory_kills, self._counted_at = self._memory_kills, _memory_kills(), time.monotonic()
        if self._memory_kills > before:
            self._memory_kill_at = self._counted_at

    def _confirm(self, worker: WorkerProcess, death: Death) -> None:
        """Marks the worker as dead in the database.

        That is refused while its presence lock is held, as by a guard that is still ending one of its commands. So it
        tries again until the lock is free.
        """
        pause, give_up_at = _FIRST_PAUSE, time.monotonic() + _KEEP_TRYING_FOR
        while time.monotonic() < give_up_at:
            try:
                if self._questions.ask("confirm_death", worker.worker_id, worker.pid, death):
                    return
            except WorkhorseError as error:
                log.debug("%s: the end of pid %s is not in the database: %s", worker.seat, worker.pid, error)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)


def _memory_kills() -> int:
    """How many processes Linux has killed for lack of memory, be it the host's or a cgroup's."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", KERNEL_COUNTS.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
