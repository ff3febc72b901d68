"""Ends the programs that are left when a worker or a guard has ended."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import psutil

from workhorse.runners.programs.guard import send_signal

_LOOK_EVERY = 0.02


def sweep(find: Callable[[], Iterable[psutil.Process]], grace: float) -> None:
    """Ends processes with TERM, and after `grace` seconds with KILL. Returns once all are gone."""
    kill_at, programs = time.monotonic() + grace, set(filter(_can_be_ended, find()))
    if grace:  # Parents come first, so that a shell has its signal before it could go on to its next line.
        send_signal(sorted(programs, key=lambda one: (one.create_time(), one.pid)), signal.SIGTERM)
    while programs := set(filter(_can_be_ended, {*programs, *find()})):
        if time.monotonic() >= kill_at:
            send_signal(programs, signal.SIGKILL)
        time.sleep(_LOOK_EVERY)


def end_session(session: int, grace: float) -> None:
    """Ends what a worker has started. Programs such as `timeout` leave its process group, but not its session."""
    sweep(partial(_members, session), grace)


def _members(session: int) -> list[psutil.Process]:
    found = []
    for pid in set(psutil.pids()) - {0, os.getpid(), os.getppid()}:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session:
                found.append(psutil.Process(pid))
    return found


def _can_be_ended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        process.send_signal(0)
        # A process whose first thread has ended looks like a zombie.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def main() -> None:
    """The keeper runs this as a program. Its arguments are the worker's session and the grace."""
    end_session(int(sys.argv[1]), float(sys.argv[2]))
