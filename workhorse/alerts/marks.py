"""What a host remembers of the alerts that it has sent while the database could not be written.

A mark is a file, so that the host's workers and `check --alert` all see it. It holds the problem. Once the database
has the alert, the mark only says that this host need not send another, and it is removed when the end is posted.
"""

import contextlib
import fcntl
import os
import tempfile
import time
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from workhorse.alerts.targets import CALLBACKS
from workhorse.problems.kinds import Problem

_STORED = ".stored"


def outage(database: str, cause: str, verb: str = "read") -> Problem:
    remedy = "See to the server, the network and the URL. Workers wait, and go on by themselves."
    return Problem.of("unreachable", database, f"the database {database} cannot be {verb}", cause, remedy)


class Marks:
    def __init__(self, state_dir: Path | None, database: str) -> None:
        self._folder = state_dir or Path(tempfile.gettempdir(), f"workhorse-alerts-{os.getuid()}")
        self._database = database
        self._name = f"unreachable-{zlib.crc32(os.fsencode(database)):08x}"
        self._made_at = time.time()
        self._own: dict[str, Problem] = {}  # What this process knows to be told, even if no file can be written.
        self._own_stored: set[str] = set()
        with contextlib.suppress(OSError):  # Later the disk may be too full for a folder.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if state_dir is None and self._folder.lstat().st_uid != os.getuid():  # Its owner could silence us.
                self._folder = Path(os.devnull)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Gives False while another process of this host is announcing."""
        with contextlib.ExitStack() as stack:
            is_mine = True
            try:
                stack.callback(os.close, descriptor := os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A job may have forked meanwhile.
            except OSError as error:
                is_mine = not isinstance(error, BlockingIOError)
            yield is_mine

    def has(self, target: str) -> bool:
        known = target in self._own or target in self._own_stored
        return known or os.path.exists(self._path(target)) or os.path.exists(self._path(target, _STORED))

    def add(self, target: str, problem: Problem) -> None:
        self._own[target] = problem
        with contextlib.suppress(OSError):  # On a full disk the file stays empty, and that is a mark too.
            text = msgspec.json.encode(msgspec.structs.replace(problem, job=None))
            with open(os.open(self._path(target), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(text)

    def to_store(self, targets: Collection[str], patience: float) -> dict[str, Problem]:
        """Returns the alerts that the database does not have yet, by target.

        An outage that only another process has met may well go on for it, as with a wrong password. Its mark is left
        to that process until it has not been renewed for `patience` seconds.
        """
        found = {}
        for target in targets:
            with contextlib.suppress(OSError):
                renewed_at = self._path(target).stat().st_mtime
                if not self._made_at < renewed_at < time.time() < renewed_at + patience:
                    found[target] = self._read(target)
        return found | self._own

    def renew(self, target: str, problem: Problem) -> None:
        """Notes that the outage goes on, or is back."""
        with contextlib.suppress(OSError):
            problem = self._read(target)
        self.add(target, problem)

    def note_stored(self, target: str) -> None:
        self._own.pop(target, None)
        self.follow(target, is_open=True)
        with contextlib.suppress(OSError):
            self._path(target).unlink()

    def follow(self, target: str, *, is_open: bool) -> None:
        """Notes whether the database has an open alert about itself for this target."""
        with contextlib.suppress(OSError):
            if is_open:
                self._own_stored.add(target)
                self._path(target, _STORED).touch(0o600)
            else:
                self._own_stored.discard(target)
                self._path(target, _STORED).unlink()

    def _read(self, target: str) -> Problem:
        try:
            return msgspec.json.decode(self._path(target).read_bytes(), type=Problem)
        except msgspec.DecodeError:
            return outage(self._database, "It could not be read, and now can.")

    def _path(self, target: str, suffix: str = "") -> Path:
        name = self._name if target == CALLBACKS.id else f"{self._name}-{target}"  # As version 0.2 names them.
        return self._folder / f"{name}{suffix}"
