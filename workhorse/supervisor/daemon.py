"""Finds, starts and stops the daemon's processes. Whoever starts or stops them holds the folder's command lock."""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import psutil

from workhorse.model import private_files
from workhorse.model.errors import Refused
from workhorse.supervisor.state_folder import ProcessStatus, StateFolder
from workhorse.supervisor.workers import Program

# Seconds
_LOOK_EVERY = 0.02
_MOMENT = 0.5


def was_started_with(state: StateFolder, file: Path) -> bool:
    """Whether a supervisor runs for this settings file. Two files in one folder may have a daemon each."""
    try:
        words = supervisor.cmdline() if (supervisor := state.supervisor()) else []
    except psutil.Error:
        return False
    return any(flag == "--config" and Path(path).resolve() == file.resolve() for flag, path in pairwise(words))


def status(state: StateFolder) -> list[ProcessStatus]:
    """Lists the worker processes, and the seats that wait for one."""
    supervisor = state.supervisor()
    listed = state.published_by(supervisor.pid) if supervisor else []
    return listed + [
        ProcessStatus(seat, process.pid, "orphaned", "its supervisor is gone; it finishes its jobs and exits")
        for process, seat in state.workers().items()
        if all(one.pid != process.pid for one in listed) and _is_on_its_own(process, supervisor)
    ]


def start(state: StateFolder, program: Program, log_file: Path) -> list[ProcessStatus]:
    """Starts a supervisor, and waits until each worker has booted or failed. If none boots, nothing is left running."""
    state.stopped_mark.unlink(missing_ok=True)
    state.remove_leftovers()
    private_files.make_folder(log_file.parent)
    with open(log_file, "a+b", opener=private_files.opener) as log:
        before = log.tell()
        process = program.start("supervise", str(state.path), stdout=log, stderr=log)
        while not (workers := state.published_by(process.pid)) or any(one.state == "booting" for one in workers):
            if process.poll() is not None:
                log.seek(before)
                said = log.read().decode(errors="replace").strip().rpartition("\n")[2].removeprefix("workhorse: ")
                raise Refused(f"the supervisor did not start: {said or f'see {log_file}'}")
            time.sleep(_LOOK_EVERY)
    if all(one.state == "failing" for one in workers):
        process.terminate()
        process.wait()
        state.remove_leftovers()
    return workers


def stop(state: StateFolder, number: signal.Signals, *, on_delay: Callable[[], None]) -> bool:
    """Signals the processes, and waits until all have ended. Returns False if there was none.

    It calls `on_delay` once if that takes more than a moment.
    """
    found_any, tell_at = False, time.monotonic() + _MOMENT
    while processes := processes_of(state):
        found_any, supervisor = True, state.supervisor()
        for process in processes:
            if number == signal.SIGKILL or _is_on_its_own(process, supervisor):
                send(process, number)
            send(process, signal.SIGCONT)  # A suspended process would never handle the signal.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                # A zombie counts as ended, since in a container there may be no process that ever collects it.
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    if time.monotonic() >= tell_at:
                        tell_at = math.inf
                        on_delay()
                    time.sleep(_LOOK_EVERY)
    state.remove_leftovers()
    return found_any


def send(process: psutil.Process, number: signal.Signals) -> bool:
    """Signals a process. Returns False if it has ended."""
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        raise Refused(f"process {process.pid} belongs to another user: run this command as that user") from None
    return True


def processes_of(state: StateFolder) -> list[psutil.Process]:
    """Lists the supervisor first, so that it is stopped before it can replace any of the others."""
    supervisor, children = state.supervisor(), []
    with contextlib.suppress(psutil.NoSuchProcess):
        # Workers are found by their lock files, but one that has just started has none yet. So the supervisor's
        # children are listed too.
        children = supervisor.children() if supervisor else []
    return list(dict.fromkeys(filter(None, (supervisor, *children, *state.workers()))))


def _is_on_its_own(process: psutil.Process, supervisor: psutil.Process | None) -> bool:
    """Whether a process is no child of the supervisor, which passes signals on to its children."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return supervisor is None or process.ppid() != supervisor.pid
    return False
