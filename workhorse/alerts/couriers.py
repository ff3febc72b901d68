"""Couriers: each serves one target, in a thread of its own, so that a dead target holds up nothing else."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from workhorse.alerts import outbox, texts
from workhorse.alerts.alerting import Target
from workhorse.alerts.outbox import Message, Trouble
from workhorse.core.liveness import leases
from workhorse.model.errors import DatabaseError
from workhorse.problems.kinds import Problem
from workhorse.runners.programs.guarded import new_line
from workhorse.runners.programs.line import Line, python_running
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

TIMEOUT = 20  # Seconds for one message or request.
_MOST_FAILURES = 3  # A round goes on after a failure, since the target may refuse just that message.


class Sender:
    """Sends to a target through the program `alert_sender`, which it starts when needed."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._program: tuple[subprocess.Popen[bytes], Line] | None = None
        self.is_cut = False

    def send(self, message: Message | None) -> str | None:
        """Delivers a message, or with None requests the address. Returns why that failed, if it did."""
        try:
            process, line = self._program = self._program or _start_program()
        except OSError as error:
            return f"its sender cannot be run: {error.strerror}"
        if self.is_cut:
            return "the worker stops"
        line.say("deliver", self._target.address, self._target.recipient, msgspec.to_builtins(message))
        match line.receive():
            case ["delivered"]:
                return None
            case ["failed", reason]:
                return str(reason)
        status = process.wait()
        self.close()
        return f"it did not answer in {TIMEOUT} s" if status == -signal.SIGALRM else f"its sender ended with {status}"

    def cut(self) -> None:
        """Ends a delivery that is under way. Any thread may call it."""
        self.is_cut = True
        if program := self._program:
            program[0].kill()

    def close(self) -> None:
        program, self._program = self._program, None
        if program:
            process, line = program
            with process, contextlib.closing(line):
                process.kill()


def _start_program() -> "tuple[subprocess.Popen[bytes], Line]":
    line, theirs = new_line()
    with theirs, contextlib.ExitStack() as on_error:
        on_error.callback(line.close)
        process = subprocess.Popen(
            [*python_running("workhorse.alerts.sender"), str(TIMEOUT)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        on_error.pop_all()
    return process, line


def send_directly(target: Target, problem: Problem) -> bool:
    """Tells of a problem without the outbox, as when the database is down. Returns whether that worked."""
    with contextlib.closing(Sender(target)) as sender:
        if reason := sender.send(texts.about_problem(problem)):
            log.error("%s failed: %s", target.label, reason)
    return reason is None


class Courier(threading.Thread):
    def __init__(self, store: Store, target: Target, errand: Callable[["Courier"], None]) -> None:
        super().__init__(name="workhorse-courier", daemon=True)
        self._store, self._to, self._errand = store, target, errand
        self.sender = Sender(target)

    def run(self) -> None:
        # An outage is reported by the worker's other threads, and the messages are still there after it.
        with contextlib.closing(self.sender), contextlib.suppress(DatabaseError):
            self._errand(self)

    def request(self) -> None:
        """Requests `heartbeat_url`."""
        self._note("heartbeat_failing", self.sender.send(None))

    def deliver(self) -> None:
        """Delivers the messages that wait, unless another process is doing so."""
        token = secrets.randbits(62)
        if self._take_lease(token):
            try:
                self._deliver_all(token)
            finally:
                self._store.write(leases.release, token)

    def _deliver_all(self, token: int) -> None:
        failed: set[str] = set()
        for key in self._store.read(outbox.waiting).get(self._to.id, []):
            if len(failed) == _MOST_FAILURES or self.sender.is_cut or not self._take_lease(token):
                return
            message = self._store.read(outbox.message, key)
            if message and message.topic in failed:
                continue
            if message and (reason := self.sender.send(message)):
                if not failed:
                    self._note("alert_failing", reason)
                failed.add(message.topic)
            else:
                self._store.write(outbox.remove, key)
        if not failed:
            self._note("alert_failing", None)

    def _take_lease(self, token: int) -> bool:
        return self._store.write(leases.take, f"{self._to.id} lease", token, 2 * TIMEOUT)

    def _note(self, kind: str, reason: str | None) -> None:
        if reason is None:
            self._store.write(outbox.note_up, self._to.id)
        elif not self.sender.is_cut:
            log.error("%s failed, and will be tried again: %s", self._to.label, reason)
            self._store.write(outbox.note_down, Trouble(self._to.id, kind, self._to.label, reason))
