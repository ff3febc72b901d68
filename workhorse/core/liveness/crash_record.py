"""A little memory that a worker shares with its supervisor, which reads it when the worker can no longer speak.

It has a row for each thread that runs jobs, with the thread's ids and its latest job. Behind the rows, `faulthandler`
writes the stacks of a crash. It names the thread that crashed by its id, and the rows turn that into a job.
"""

import contextlib
import faulthandler
import mmap
import os
import re
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from workhorse.model.scratch_files import scratch_file
from workhorse.model.settings import MAX_THREADS

# The memory is an array of 64-bit numbers, and these are positions in it.
_TICKS, _SUSPECT, _HAS_LEFT, _LOOP_THREAD, _FIRST_ROW = range(5)
_ROWS = 2 * MAX_THREADS  # A thread may start before the one that it replaces has ended.
_WIDTH = 3
_SIZE = 8 * (_FIRST_ROW + _WIDTH * _ROWS)  # Bytes
_LONGEST_DUMP = 4_000_000
_CRASHED_THREAD = re.compile(r"^Current thread (0x[0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)


class Row(NamedTuple):
    job: int  # The job's id. It is negated while the thread only waits for a job in another process.
    thread: int
    native_thread: int


class CrashRecord:
    """A worker with no supervisor has no descriptor. It then writes to plain memory, which nobody reads."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = descriptor
        memory = bytearray(_SIZE) if descriptor is None else mmap.mmap(descriptor, _SIZE)
        self._numbers = memoryview(memory).cast("q")
        self._free = list(range(_FIRST_ROW, len(self._numbers), _WIDTH))
        self._taken: dict[int, int] = {}  # Where each thread's row begins.

    @classmethod
    def create(cls) -> "CrashRecord":
        """Makes the record that a supervisor shares with a new worker.

        If the file cannot be made, it returns an unshared record, since the worker should start all the same.
        """
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            with scratch_file() as file:
                descriptor = os.dup(file.fileno())
            undo.callback(os.close, descriptor)
            os.write(descriptor, bytes(_SIZE))
            record = cls(descriptor)
            weakref.finalize(record, undo.pop_all().close)
            return record
        return cls()

    # --- The worker writes

    def catch_crashes(self) -> None:
        """Has `faulthandler` write crashes to this record.

        Call it after the application's import, which may point `faulthandler` at a file of its own.
        """
        if self.descriptor is not None:
            os.set_inheritable(self.descriptor, False)
            faulthandler.enable(self.descriptor)

    @contextlib.contextmanager
    def row(self) -> Iterator[memoryview]:
        """Gives this thread a row, whose first item it sets to the id of each job that it begins."""
        thread, numbers = threading.get_ident(), self._numbers
        at = self._taken[thread] = self._free.pop()
        numbers[at + 1], numbers[at + 2] = _signed(thread), threading.get_native_id()
        try:
            yield numbers[at : at + _WIDTH]
        finally:
            numbers[at] = 0
            self._free.append(self._taken.pop(thread))

    def note_apart(self, job_id: int) -> None:
        """Says that this thread's job runs in another process, where it can neither crash nor stall the worker."""
        self._numbers[self._taken[threading.get_ident()]] = -job_id

    def note_suspect(self, job_id: int | None) -> None:
        """Names the one job that runs in the worker although it may have crashed another."""
        self._numbers[_SUSPECT] = job_id or 0

    def note_loop(self) -> None:
        """Says that this thread runs the async jobs."""
        self._numbers[_LOOP_THREAD] = threading.get_native_id()

    def tick(self) -> None:
        """Shows that Python code still gets to run."""
        self._numbers[_TICKS] += 1

    def note_orderly_end(self) -> None:
        """Says that the worker meant to end. Its exit status cannot, since a job may end the process with any."""
        self._numbers[_HAS_LEFT] = 1

    # --- The supervisor reads

    @property
    def has_left_in_order(self) -> bool:
        return bool(self._numbers[_HAS_LEFT])

    @property
    def ticks(self) -> int:
        return self._numbers[_TICKS]

    @property
    def loop_thread(self) -> int:
        return self._numbers[_LOOP_THREAD]

    @property
    def suspect(self) -> int | None:
        return self._numbers[_SUSPECT] or None

    def rows(self) -> list[Row]:
        numbers = self._numbers.tolist()
        return [Row(*numbers[at : at + _WIDTH]) for at in range(_FIRST_ROW, len(numbers), _WIDTH) if numbers[at]]

    def crashed_thread(self) -> tuple[int | None, str]:
        """Returns the job of the thread that crashed, if it had one, and its stack."""
        if self.descriptor is None:
            return None, ""
        # A process that a job has forked writes here too, so only the last crash counts.
        start = max(_SIZE, os.fstat(self.descriptor).st_size - _LONGEST_DUMP)
        dump = os.pread(self.descriptor, _LONGEST_DUMP, start).decode(errors="replace")
        if not (found := _CRASHED_THREAD.search(dump.rpartition("Fatal Python error")[2])):
            return None, ""
        thread = _signed(int(found[1], 16))
        return next((row.job for row in self.rows() if row.thread == thread and row.job > 0), None), found[2]


def _signed(thread: int) -> int:
    return thread & (1 << 63) - 1
