"""Where a running job's code is. A stack holds places and source lines, and never values."""

import os
from datetime import datetime

import msgspec

# A thread may go on after its job was taken from it. Its stack is stored under this number, in place of the claim's.
ABANDONED = 0

Key = tuple[int, int]  # A job's id and its claim number.


class Frame(msgspec.Struct, frozen=True):
    """One call in a job's stack."""

    file: str
    """The path of its source file."""
    line: int
    """The number of its line."""
    function: str
    """The name of its function."""
    source: str
    """The text of that line."""
    is_own: bool
    """Whether it is the application's code, and no library's."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} {self.function}"


class Sample(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a worker sees of one attempt."""

    frames: list[Frame] = []
    """Its calls. The innermost is last."""
    omitted: int = 0
    """How many frames are left out of the middle of a deep stack."""
    processes: list[str] = []
    """A command has these instead of frames, such as "pg_dump (pid 411, sleeping)"."""
    waits_for: int | str | None = None
    """The id of the job whose lock it waits for, or the server's session in words."""
    awaits: list[int] | None = None
    """The jobs whose end it waits for in `wait`. In a child process they are unknown, and the list is empty."""
    holds_write_lock: bool = False
    """Whether it has SQLite's write lock, which shuts out every other writer."""
    sessions: list[str] = []
    """The ids that the server has given to its connections."""

    @property
    def own_frame(self) -> Frame | None:
        """The innermost frame of the application's own code, or else the innermost of all."""
        own = [frame for frame in self.frames if frame.is_own] or self.frames
        return own[-1] if own else None

    @property
    def place(self) -> str:
        """Where the job is, in one line, as in "acme.py:38 post_ledger: sock.recv(1)". It may be empty."""
        if frame := self.own_frame:
            return f"{frame}: {frame.source}" if frame.source else str(frame)
        return ", ".join(self.processes)


class Stack(Sample, frozen=True, kw_only=True, omit_defaults=False):
    """Where a running job's code is. It has places and source lines, and never values."""

    seen_at: datetime
    """When its worker looked."""
    unchanged_since: datetime
    """Every look since then has found the job at this place."""


def stack_of(stored: str | bytes, seen_at: datetime, unchanged_since: datetime) -> Stack | None:
    """Returns None for a sample that cannot be read."""
    try:
        sample = msgspec.json.decode(stored, type=Sample)
    except msgspec.MsgspecError:
        return None
    return Stack(**msgspec.structs.asdict(sample), seen_at=seen_at, unchanged_since=unchanged_since)
