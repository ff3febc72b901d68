"""Runs one command, and sees to it that the command never outlives its worker.

This is a program of its own. It leads a new session and has inherited the worker's presence lock, so
nobody recovers the job before the command is gone. Its standard input is a line to the worker, with
these messages:

    guard:  "ready"
    worker: the command: argv, cwd, env, the grace that applies once the worker is gone, and perhaps
            credentials, stdin, and an epilogue for its shell
    worker: "suspend" or "resume", any number of times
    worker: seconds of grace, to stop the command; the end of the input also means stop
    guard:  the command's return code, once its process group has ended
    guard:  what the epilogue has reported, if there is one

A command that is given `descriptors` is the process of a Python job, which has a line of its own to the worker. It
hears of a stop on that line, so it gets no TERM, and what it has started ends with it.
"""

import contextlib
import ctypes
import fcntl
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from workhorse.runners.programs.line import Line

# Seconds from TERM to KILL after a timeout or a cancel.
GRACE = 5.0

_PR_SET_CHILD_SUBREAPER = 36
_LOOK_EVERY = 0.05
# Scripts open descriptors of their own below 10, and at round numbers.
_UNUSUAL_DESCRIPTOR = 73
# A shell uses these exit statuses too.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
# This shell kills the command if guard and worker are killed together, as by a search for Python processes.
_SENTINEL = 'trap "" HUP INT TERM; read group || exit; read dismissed || kill -s KILL -- "-$group"'


def hurried_grace(dead_after: float) -> float:
    """Returns the seconds from TERM to KILL when a worker is gone. The program must end before its job is retried."""
    return min(GRACE, dead_after / 5)


def signal_name(number: int) -> str:
    return next((one.name for one in signal.Signals if one == number), f"signal {number}")


def current_folder() -> str | None:
    """Returns the working folder, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def find(belongs: Callable[[psutil.Process], bool]) -> set[psutil.Process]:
    """Finds the other processes for which `belongs` is true, with all their descendants."""
    found, children = set(), defaultdict(list)
    for pid in set(psutil.pids()) - {os.getpid(), os.getppid()}:
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
            if belongs(process):
                found.add(process)
    while more := {child for process in found for child in children.pop(process.pid, ())}:
        found |= more
    return found


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


class Guard:
    def __init__(self, worker: Line, request: dict[str, Any]) -> None:
        self._worker = worker
        self._request = request
        self._kill_at = math.inf
        self._return_code: int | None = None
        self._suspended: set[psutil.Process] = set()
        self._report: int | None = None
        self._signals = _signals_as_input(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def run(self) -> int:
        """Runs the command, and returns its return code, which is negative for a signal."""
        self._sentinel = subprocess.Popen(
            ["/bin/sh", "-c", _SENTINEL], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0, process_group=0
        )
        argv, cwd = self._request["argv"], self._request["cwd"]
        descriptors = self._request.get("descriptors", ())
        try:
            self._command = self._start(argv, cwd, descriptors)
        except OSError as error:
            what = f"enter the folder {cwd}" if cwd and error.filename == cwd else f"run {argv[0]}"
            os.write(1, os.fsencode(f"cannot {what}: {error.strerror}\n"))
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        self._tell_sentinel(str(self._command.pid))
        for descriptor in descriptors:
            os.close(descriptor)
        while self._return_code is None and self._kill_at == math.inf:
            self._wait(None)
        if descriptors:
            self._let_it_end()
        else:
            self._outlast_group()
        if self._kill_at != math.inf:
            self._end_all()
        self._tell_sentinel("dismissed")
        return -signal.SIGKILL if self._return_code is None else self._return_code

    def report(self) -> str:
        with contextlib.suppress(BlockingIOError):
            return "" if self._report is None else os.read(self._report, 4_096).decode(errors="replace")
        return ""

    def _start(self, argv: list[str], cwd: str | None, passed: Iterable[int]) -> "subprocess.Popen[bytes]":
        env, credentials, text = self._request["env"], self._request.get("credentials", {}), self._request.get("stdin")
        if epilogue := self._request.get("epilogue"):
            self._report, theirs = os.pipe()
            os.set_blocking(self._report, False)
            passed = [number := fcntl.fcntl(theirs, fcntl.F_DUPFD, _UNUSUAL_DESCRIPTOR)]
            argv = [*argv[:-1], argv[-1] + epilogue.replace("REPORT", str(number))]
        stdin, feed = os.pipe() if text else (subprocess.DEVNULL, None)
        for pipe in filter(None, (1, feed)) if credentials else ():
            with contextlib.suppress(OSError):  # Only a pipe's owner can open it anew, as /dev/stdout does.
                os.fchown(pipe, credentials["user"], credentials["group"])
        command = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=stdin, process_group=0, pass_fds=[*passed], **credentials
        )
        if text and feed:
            os.close(stdin)
            threading.Thread(target=_write_and_close, args=(feed, text), daemon=True).start()
        return command

    def _outlast_group(self) -> None:
        """Waits for what the command has left in the background."""
        while self._kill_at == math.inf and _has_members(self._command.pid):
            self._wait(_LOOK_EVERY)
            if self._kill_at != math.inf:  # The run is cut short, however well its first process ended.
                self._return_code = -signal.SIGTERM

    def _wait(self, timeout: float | None) -> None:
        """Waits for a message from the worker, a signal, or the end of a child."""
        worker = self._worker
        sources: list[Any] = [self._signals, worker] if worker.is_open else [self._signals]
        readable = [worker] if worker.has_message else select.select(sources, [], [], timeout)[0]
        if worker in readable:
            self._obey(worker.receive())
        if self._signals in readable and set(os.read(self._signals, 4_096)) - {signal.SIGCHLD}:
            self._stop_within(None)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command.pid and self._return_code is None:
                    self._return_code = os.waitstatus_to_exitcode(ended[1])

    def _obey(self, message: Any) -> None:
        if message == "suspend":
            # A process may fork just before its signal arrives, so this looks again until it finds no new one.
            while found := set(self._family()) - self._suspended:
                send_signal(found, signal.SIGSTOP)
                self._suspended |= found
        elif message == "resume":
            self._resume()
        else:
            self._stop_within(message)

    def _resume(self) -> None:
        send_signal(self._suspended, signal.SIGCONT)
        self._suspended.clear()

    def _stop_within(self, grace: float | None) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + (self._request["grace"] if grace is None else grace))

    def _let_it_end(self) -> None:
        """Waits until a job's process has ended, or its grace is over.

        No TERM goes out meanwhile. The job would see the programs that it has started die, and report that as their
        failure in place of its timeout or cancel.
        """
        while self._return_code is None and (left := self._kill_at - time.monotonic()) > 0:
            self._resume()
            self._wait(left)
        if self._kill_at == math.inf:
            self._stop_within(None)

    def _end_all(self) -> None:
        if time.monotonic() < self._kill_at:
            # TERM goes out once: what a handler starts in order to clean up gets the rest of the grace.
            send_signal(self._family(), signal.SIGTERM)
            self._resume()
        while family := self._family():
            if time.monotonic() >= self._kill_at:
                send_signal(family, signal.SIGKILL)
            self._wait(_LOOK_EVERY)

    def _family(self) -> list[psutil.Process]:
        """Lists the command and all that it has started.

        The command comes first, so that it gets a signal before its children do. A shell would otherwise see its child
        end, and go on to its next line.
        """
        found = find(lambda process: process.ppid() == os.getpid() or os.getsid(process.pid) == os.getpid())
        others = [process for process in found if process.pid != self._sentinel.pid]
        return sorted(others, key=lambda process: (process.pid != self._command.pid, process.pid))

    def _tell_sentinel(self, line: str) -> None:
        assert self._sentinel.stdin
        with contextlib.suppress(OSError):
            self._sentinel.stdin.write(f"{line}\n".encode())


def _write_and_close(descriptor: int, text: str) -> None:
    with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:  # A command need not read its input.
        pipe.write(text.encode(errors="surrogateescape"))


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _signals_as_input(*numbers: int) -> int:
    """Returns a descriptor from which the numbers of these signals can be read as they arrive."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The command would inherit what the application blocks.
    return readable


def main() -> None:
    if sys.platform == "linux":  # Children that detach stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = Line.inherited(0)
    worker.send("ready")
    if request := worker.receive():
        guard = Guard(worker, request)
        worker.send(guard.run())
        if request.get("epilogue"):
            worker.send(guard.report())
