"""Couriers: each serves one target, in a thread of its own, so that a dead target holds up nothing else."""

import contextlib
import contextvars
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable

import msgspec

from workhorse.alerts import alert_rows
from workhorse.alerts.alert_rows import Message, Trouble
from workhorse.alerts.targets import CALLBACKS, Target
from workhorse.core import job_queries
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.liveness import leases
from workhorse.model.errors import DatabaseError
from workhorse.model.text import MAX_SUMMARY, storable, without_passwords
from workhorse.problems.kinds import Problem
from workhorse.runners.programs.guarded import new_line
from workhorse.runners.programs.line import Line, python_running
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

# Seconds
TIMEOUT = 20  # For one message to an address.
CALLBACK_TIMEOUT = 45.0  # For all callbacks together. `alert_command` is killed well before it.
_LEASE = 60.0

_MOST_FAILURES = 3  # A round goes on after a failure, since the target may refuse just that message.
_MOST_HANGING = 100
_CALLING = "workhorse-delivery"


class ProgramSender:
    """Sends to an address through the program in sender.py, which it starts when needed."""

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


class CallbackSender:
    """Calls the callbacks. One that hangs cannot be ended, so it is left behind in a thread."""

    def __init__(self, call: Callable[[Problem], bool | BaseException]) -> None:
        self._call = call
        self.is_cut = False

    def send(self, message: Message | None) -> str | None:
        """Returns why it failed, if it did."""
        assert message and message.problem
        if sum(thread.name == _CALLING for thread in threading.enumerate()) >= _MOST_HANGING:
            return f"{_MOST_HANGING} on_problem callbacks hang; restart the worker"
        problem, outcome, variables = message.problem, list[bool | BaseException](), contextvars.copy_context()
        thread = threading.Thread(
            None, lambda: outcome.append(variables.run(self._call, problem)), _CALLING, daemon=True
        )
        thread.start()
        give_up_at = time.monotonic() + CALLBACK_TIMEOUT
        while thread.is_alive() and not self.is_cut and time.monotonic() < give_up_at:
            thread.join(0.05)
        if not outcome:
            return f"a callback hangs: {problem.key} was not delivered in {CALLBACK_TIMEOUT:g} s"
        if isinstance(error := outcome[0], BaseException):
            return without_passwords(storable("".join(traceback.format_exception_only(error)).strip(), MAX_SUMMARY))
        return None

    def cut(self) -> None:
        self.is_cut = True

    def close(self) -> None:
        """It holds nothing."""


class Courier:
    """Runs one errand for one target."""

    def __init__(self, store: Store, callbacks: Callbacks, target: Target) -> None:
        self._store, self.target = store, target
        self.sender = CallbackSender(callbacks.problem) if target is CALLBACKS else ProgramSender(target)
        self.failure: str | None = "it did not answer"  # Why the message of `send` did not arrive.

    def start(self, errand: Callable[["Courier"], None]) -> "Courier":
        def run() -> None:
            # The next look for problems meets an outage too, and the messages are still there after it.
            with contextlib.closing(self.sender), contextlib.suppress(DatabaseError):
                errand(self)

        self.thread = threading.Thread(None, contextvars.copy_context().run, "workhorse-courier", [run], daemon=True)
        self.thread.start()
        return self

    def send(self, message: Message) -> None:
        """Sends one message, without the database."""
        self.failure = self.sender.send(message)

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
        for key in self._store.read(alert_rows.waiting).get(self.target.id, []):
            if len(failed) == _MOST_FAILURES or self.sender.is_cut or not self._take_lease(token):
                return
            message = self._store.read(alert_rows.message, key)
            if message and message.topic in failed:  # An end is never told before its beginning.
                continue
            if message and (reason := self.sender.send(self._with_job(message))):
                if not failed:
                    self._note("alert_failing", reason)
                failed.add(message.topic)
            else:
                self._store.write(alert_rows.remove, key)
        if not failed:
            self._note("alert_failing", None)

    def _with_job(self, message: Message) -> Message:
        if message.problem and message.job_id:
            for job in self._store.read(job_queries.get, [message.job_id]):
                return msgspec.structs.replace(message, problem=msgspec.structs.replace(message.problem, job=job))
        return message

    def _take_lease(self, token: int) -> bool:
        return self._store.write(leases.take, f"{self.target.id} lease", token, _LEASE)

    def _note(self, kind: str, reason: str | None) -> None:
        if reason is None:
            self._store.write(alert_rows.note_up, self.target.id)
        elif not self.sender.is_cut:
            log.error("%s failed, and will be tried again: %s", self.target.label, reason)
            self._store.write(alert_rows.note_down, Trouble(self.target.id, kind, self.target.label, reason))
