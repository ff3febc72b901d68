"""Output that drops what cannot be written: a full disk or a closed pipe must not harm a job.

Python's `sys.stdout` and `sys.stderr` raise on such errors, so Workhorse replaces them in processes of its own.
"""

import os
import sys
from io import FileIO, TextIOWrapper
from typing import Any


def write(descriptor: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:
        pass


def identity(file: int | str) -> tuple[int, int] | None:
    """Returns what tells a file, pipe or terminal from all others, or None if it does not exist."""
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def fill_closed_descriptors() -> None:
    """Opens /dev/null for each standard stream that is closed. A worker would take the next file for that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _StandardFile(FileIO):
    """A stream that ignores errors. It has no buffer, whose lock another thread might hold when a job forks."""

    @property
    def raw(self) -> "_StandardFile":
        return self

    def write(self, data: Any) -> int:
        whole = memoryview(data).tobytes()
        write(self.fileno(), whole)
        return len(whole)

    def close(self) -> None:
        """It stays open for the other jobs."""


def replace_standard_streams() -> None:
    """Makes stdout and stderr write each line at once and drop what cannot be written."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            file = _StandardFile(stream.fileno(), "w", closefd=False)
            file.name = stream.name
            ours = TextIOWrapper(file, stream.encoding, stream.errors, "\n", True, stream.write_through)
            ours.mode = "w"  # type: ignore[misc]
            setattr(sys, name, ours)
            setattr(sys, f"__{name}__", ours)
