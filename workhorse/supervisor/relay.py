"""Copies output to a pipe, and drops the oldest of it while nobody reads there, so that no writer has to wait.

It runs in threads of the supervisor. So it also serves a worker whose C code holds the GIL, the programs that jobs
start, and the last words of a crash.
"""

import atexit
import contextlib
import logging
import os
import select
import stat
import subprocess
import threading
import time
from collections.abc import Iterable

from workhorse.host import streams
from workhorse.model.scratch_files import scratch_file
from workhorse.model.settings_files import LogFormat
from workhorse.runners.programs.line import readable
from workhorse.supervisor import log_lines

BACKLOG = 1 << 20  # Bytes
_PIPE_SIZE = 1 << 16
# Seconds
_WAIT_FOR_READER = 0.5
_WAIT_AT_EXIT = 1.0
_PAUSE_BETWEEN_READS = 0.002


def take_over(descriptors: Iterable[int], format: LogFormat) -> list[tuple[int, int]]:
    """Leads those descriptors that are pipes or sockets through relays. Returns each relay's source and destination."""
    by_pipe: dict[object, list[int]] = {}
    for descriptor in descriptors:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            by_pipe.setdefault(streams.identity(descriptor), []).append(descriptor)
    ends = []
    for same in by_pipe.values():
        (source, inlet), destination = os.pipe(), os.dup(same[0])
        Relay(source, destination, format).start()
        for descriptor in same:
            os.dup2(inlet, descriptor, os.get_inheritable(descriptor))
        os.close(inlet)
        ends.append((source, destination))
    return ends


class Relay:
    def __init__(self, source: int, destination: int, format: LogFormat) -> None:
        self._source, self._destination = source, destination
        self._line = log_lines.as_json if format == "json" else log_lines.as_text
        self._backlog = bytearray()
        self._being_written = b""
        self._dropped_bytes = self._dropped_lines = 0
        self._is_stalled = self._is_within_line = False
        self._changed = threading.Condition()
        self._pid = os.getpid()

    def start(self) -> None:
        # Once the supervisor is gone, each of its workers relays from this same pipe. Another may take the data that
        # woke this one, so a read must not block.
        os.set_blocking(self._source, False)
        for work in (self._keep_reading, self._keep_writing):
            threading.Thread(target=work, name="workhorse-relay", daemon=True).start()
        atexit.register(self._finish)

    def _keep_reading(self) -> None:
        while readable(self._source, within_ms=-1):
            with self._changed:
                if (size := self._read()) == 0:
                    return
                if len(self._backlog) > BACKLOG:
                    self._make_room()
            if size is None or size < select.PIPE_BUF:
                time.sleep(_PAUSE_BETWEEN_READS)  # Waking for each line would take processor time from the jobs.

    def _read(self) -> int | None:
        """Adds what the source holds to the backlog. Returns its size: 0 at the end, or None if nothing has come."""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._source, _PIPE_SIZE)
            self._backlog += data
            self._changed.notify_all()
            return len(data)
        return None

    def _make_room(self) -> None:
        """Drops the oldest lines. It waits a moment first, so that a slightly slow reader loses nothing."""
        if not self._is_stalled:
            self._is_stalled = not self._changed.wait_for(lambda: len(self._backlog) < BACKLOG // 2, _WAIT_FOR_READER)
        if (excess := len(self._backlog) - BACKLOG) > 0:
            cut = self._backlog.find(b"\n", excess, excess + _PIPE_SIZE) + 1 or excess
            self._dropped_bytes += cut
            self._dropped_lines += self._backlog.count(b"\n", 0, cut)
            del self._backlog[:cut]

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._being_written = b""
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog)
                data = self._being_written = self._take_note() or self._take_lines()
                self._is_within_line = not data.endswith(b"\n")
            self._write(data)

    def _take_lines(self) -> bytes:
        """Takes whole lines, and no more than a pipe accepts in one piece, since others may write to it too."""
        end = self._backlog.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
        data = bytes(self._backlog[:end])
        del self._backlog[:end]
        self._is_stalled &= bool(self._backlog)
        return data

    def _take_note(self) -> bytes:
        """Returns a record that says how much has been dropped since the last one, if anything has."""
        if not self._dropped_bytes:
            return b""
        text = f"{self._dropped_lines:,} lines ({self._dropped_bytes:,} bytes) were dropped here: nobody read the pipe"
        self._dropped_bytes = self._dropped_lines = 0
        record = logging.LogRecord("workhorse", logging.WARNING, "", 0, text, (), None)
        return b"\n" * self._is_within_line + f"{self._line(record)}\n".encode()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._destination, data) :]
            except BlockingIOError:
                select.select([], [self._destination], [])
            except OSError:  # The reader has gone.
                return

    def _finish(self) -> None:
        """Waits a moment for the reader as this process exits. What it has not taken by then is left to `cat`."""
        if os.getpid() != self._pid:
            return
        with self._changed, contextlib.suppress(OSError):
            self._read()
            if self._changed.wait_for(lambda: not (self._backlog or self._being_written), _WAIT_AT_EXIT):
                return
            with scratch_file() as rest:
                rest.write(self._being_written + self._take_note() + self._backlog)
                rest.seek(0)
                self._backlog.clear()
                subprocess.Popen(["/bin/cat"], stdin=rest, stdout=self._destination, stderr=subprocess.DEVNULL)
