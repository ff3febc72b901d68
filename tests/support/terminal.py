"""A program on a real pty, and what its screen shows."""

import codecs
import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
from rich.cells import cell_len

TUI = Path(sys.executable).with_name("workhorse-tui")

# Textual only places the cursor, sets styles and switches modes, so that is all that the screen has to know.
_TOKENS = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a]*\a|([\r\n])|([^\x1b\r\n]+)")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]*[ -/]*|\][^\a]*)?\Z")
# Makes the pty the controlling terminal, as sshd and tmux do.
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execvp(sys.argv[1], sys.argv[1:])"
)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Terminal:
    """Nothing is read unless it is asked to, so not asking is a stalled link."""

    def __init__(self, *command, size=(80, 24), env=None, cwd=None):
        self._master, slave = os.openpty()
        self.resize(*size)
        settings = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLORTERM", "TMUX")}
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _TAKE_TERMINAL, *map(str, command)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=settings | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
        os.close(slave)
        self.received = bytearray()
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._shown, self._pending, self._x, self._y = 0, "", 0, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.process.kill()
        self.process.wait()

    def resize(self, width, height):
        self._cells = [[" "] * width for _ in range(height)]
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", height, width, 0, 0))

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def stall(self):
        """Ask for far more frames than the pty can hold, and read none of them."""
        for key in "12" * 40:
            self.send(key)
            time.sleep(0.02)  # Keys that come together share one frame.

    def send(self, keys):
        os.write(self._master, keys.encode(errors="surrogateescape"))

    def read(self, timeout):
        """False if nothing came."""
        if not select.select([self._master], [], [], timeout)[0]:
            return False
        try:
            data = os.read(self._master, 1 << 16)
        except OSError:  # The program has closed its end.
            data = b""
        self.received += data
        return bool(data)

    def wait_for(self, *texts, gone=None, timeout=30):
        """Returns the screen."""
        deadline = time.monotonic() + timeout
        while not all(text in self.screen for text in texts) or (gone and gone in self.screen):
            has_ended = self.process.poll() is not None
            if (not self.read(0.05) and has_ended) or time.monotonic() > deadline:
                raise AssertionError(f"waited in vain for {texts}, without {gone!r}, on\n{self.screen}")
        return self.screen

    def wait_for_exit(self):
        while self._master is not None and (self.read(0.05) or self.process.poll() is None):
            pass
        return self.process.wait(30)

    @property
    def screen(self):
        text, self._shown = self._pending + self._decode(self.received[self._shown :]), len(self.received)
        cut = unfinished.start() if (unfinished := _UNFINISHED.search(text)) else len(text)
        self._pending = text[cut:]
        for row, column, control, characters in _TOKENS.findall(text[:cut]):
            if row:
                self._y, self._x = int(row) - 1, int(column) - 1
            elif control:
                self._y, self._x = self._y + (control == "\n"), 0
            else:
                self._write(characters)
        return "\n".join("".join(line) for line in self._cells)

    def _write(self, characters):
        if self._y < len(self._cells):
            line = self._cells[self._y]
            cells = [cell for character in characters for cell in (character, "")[: cell_len(character)]]
            cells = cells[: max(len(line) - self._x, 0)]
            line[self._x : self._x + len(cells)] = cells
            self._x += len(cells)
