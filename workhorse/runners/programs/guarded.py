"""Starts a guard, and talks to it."""

import codecs
import os
import secrets
import socket
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import psutil

from workhorse.db import forks
from workhorse.runners.programs import guard, sweep
from workhorse.runners.programs.line import Line, python_running, readable

# This variable marks a command's children, so that those that detached are found after their guard was killed.
MARK = "WORKHORSE_RUN_TOKEN"
_LOOK_EVERY_MS = 100
_READ_SIZE = 65_536
# This many reads empty the largest pipe. We do not read to its end, since a program that the command has left running
# may write for ever.
_READS_AFTER_THE_END = 16


class GuardProcess:
    """A guard, as its worker sees it. Once the `with` block is left, the command is gone.

    Without `keep_output`, the command prints where this process does. The guard gets the descriptors in `passed`.
    """

    def __init__(
        self, presence: int | None, keep_output: Callable[[str], None] | None, passed: Sequence[int] = ()
    ) -> None:
        self.mark = secrets.token_hex(8)
        self.return_code: int | None = None  # It is the command's, and stays None if the guard died.
        self._passed = [*passed] if presence is None else [*passed, presence]
        self.has_begun = self._is_suspended = False
        self._keep_output = keep_output
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._end_of_output = ""

    def __enter__(self) -> Self:
        ours, theirs = new_line()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    python_running("workhorse.runners.programs.guard"),
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE if self._keep_output else None,
                    stderr=subprocess.STDOUT if self._keep_output else None,
                    start_new_session=True,
                    pass_fds=self._passed,
                )
            except BaseException:
                ours.close()
                raise
        self.channel, self._outputs = ours, [self._process.stdout.fileno()] if self._process.stdout else []
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self.channel.close()
            if not self.has_begun:  # It has started nothing, and may hang.
                self._process.kill()

    @property
    def last_line(self) -> str:
        return self._end_of_output.strip().replace("\r", "\n").rpartition("\n")[2][-200:]

    def has_message(self) -> bool:
        """Waits a moment for the guard's next message, and keeps any output meanwhile."""
        ready = readable(*self._outputs, self.channel.fileno(), within_ms=_LOOK_EVERY_MS)
        if ready.intersection(self._outputs):
            self._read_output()
        return self.channel.fileno() in ready

    def is_ready(self) -> bool:
        """Reads the guard's first message. Returns False if it could not start; its output says why."""
        self.has_begun = self.channel.receive() is not None
        return self.has_begun

    def set_suspended(self, is_suspended: bool) -> None:
        if is_suspended != self._is_suspended:
            self._is_suspended = is_suspended
            self.channel.send("suspend" if is_suspended else "resume")

    def finish(self) -> None:
        """Reads the guard's last message, and the rest of the output."""
        self.return_code = self.channel.receive()
        if self.return_code is None:
            sweep.sweep(partial(guard.find, self._is_orphan), grace=0)
        for _ in range(_READS_AFTER_THE_END):
            if not (readable(*self._outputs, within_ms=0) and self._read_output()):
                break
        self._keep(self._decode(b"", True))

    def _read_output(self) -> bool:
        data = os.read(self._outputs[0], _READ_SIZE)
        self._keep(self._decode(data))
        return bool(data)

    def _keep(self, text: str) -> None:
        if text and self._keep_output:
            self._keep_output(text)
            self._end_of_output = (self._end_of_output + text)[-1_000:]

    def _is_orphan(self, process: psutil.Process) -> bool:
        # The guard's pid is also its session's id. We have not collected its exit status yet, so the system cannot have
        # given that pid to another process.
        return os.getsid(process.pid) == self._process.pid or process.environ().get(MARK) == self.mark


def new_line() -> tuple[Line, socket.socket]:
    """Returns a worker's end of a new line, and the socket for another process."""
    ours, theirs = Line.pair()
    forks.keep_from_children(ours.fileno())  # A fork that kept it open would hide this worker's death.
    return ours, theirs
