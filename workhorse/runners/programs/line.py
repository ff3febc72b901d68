"""The one way in which Workhorse's processes talk to each other: JSON over a socket, one message to a line.

A supervisor uses it with its workers, and a worker with its guards, its jobs' processes and its senders of alerts.
Each pair has its own messages. The end of the line always means that the other process is gone or has hung up.
"""

import contextlib
import json
import os
import select
import socket
import sys
import threading
from typing import Any


class Line:
    """One end of a line. Any thread may send, and one at a time may receive."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # The application may have set a default timeout.
        self._socket = end
        self._unread = b""
        self._sending = threading.RLock()  # A signal handler may log while its thread sends.
        self.is_open = True

    @classmethod
    def pair(cls) -> tuple["Line", socket.socket]:
        """Returns this process's end of a new line, and the socket to hand to another process."""
        ours, theirs = socket.socketpair()
        return cls(ours), theirs

    @classmethod
    def inherited(cls, descriptor: int) -> "Line":
        """Returns the end that this process was handed. The programs that it starts do not get it."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        data = json.dumps(message).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):  # The other side has ended, as reading will show.
            self._socket.sendall(data)

    def say(self, *parts: object) -> None:
        """Sends a list, whose first item says what the message is."""
        self.send(parts)

    def offer(self, message: object) -> None:
        """Sends a short message that can be missed, unless that would mean waiting for the other side to read."""
        if self._sending.acquire(blocking=False):
            try:
                if _ready([self.fileno()], select.POLLOUT, 0):
                    self.send(message)
            finally:
                self._sending.release()

    def receive(self) -> Any:
        """Waits for the next message. Returns None once the other side has ended."""
        while self.is_open and not self.has_message:
            self.read()
        text, is_whole, self._unread = self._unread.partition(b"\n")
        return json.loads(text or "[]") if is_whole else None  # A supervisor of version 0.2 sends empty lines.

    def receive_within(self, seconds: float) -> Any:
        """Like `receive`, but also returns None if the other side stays silent for so long."""
        return self.receive() if readable(self.fileno(), within_ms=round(seconds * 1_000)) else None

    def read(self) -> None:
        """Waits for more input, which need not be a whole message."""
        try:
            data = self._socket.recv(65_536)
        except OSError:
            data = b""
        self._unread, self.is_open = self._unread + data, bool(data)

    @property
    def has_message(self) -> bool:
        return b"\n" in self._unread

    def hang_up(self) -> None:
        """Ends the line for both sides, also if a fork of this process still has a copy of the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()


def readable(*descriptors: int, within_ms: int) -> set[int]:
    return _ready(list(descriptors), select.POLLIN, within_ms)


def _ready(descriptors: list[int], event: int, within_ms: int) -> set[int]:
    waiting = select.poll()
    for descriptor in descriptors:
        waiting.register(descriptor, event)
    return {descriptor for descriptor, _ in waiting.poll(within_ms)}


def python_running(module: str) -> list[str]:
    """Returns the command that calls `main` in a module of ours, even if Workhorse is not installed."""
    home = os.path.abspath(__file__).rpartition(f"{os.sep}workhorse{os.sep}")[0]
    code = f"import sys; sys.path.append({home!a}); from {module} import main; main()"
    return [sys.executable, "-P", *["-O"] * sys.flags.optimize, "-c", code]
