"""The daemon's files. A live process holds the lock on its file, and the kernel tells us the holder's pid."""

import contextlib
import fcntl
import logging
import os
import signal
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import psutil

from workhorse.model import private_files, settings_files
from workhorse.model.errors import Refused

log = logging.getLogger("workhorse.supervisor")

T = TypeVar("T")

# The order of the fields in C's `struct flock`.
_FLOCK, _FIELDS = (
    (struct.Struct("hhqqi4x"), ("type", "whence", "start", "length", "pid"))
    if sys.platform == "linux"
    else (struct.Struct("qqihh8x"), ("start", "length", "pid", "type", "whence"))
)

_BIGGEST_LOG = 100_000_000  # Bytes

ProcessState = Literal["booting", "running", "stalled", "failing", "retiring", "stopping", "orphaned"]


class ProcessStatus(msgspec.Struct, frozen=True):
    slot: str  # Users know a seat by this word.
    pid: int | None
    state: ProcessState
    error: str | None = None


class Roster(msgspec.Struct, frozen=True):
    """What the supervisor last said about its processes."""

    supervisor: int
    processes: list[ProcessStatus]
    # The path and digest of the settings that each working worker has read. `older_file` compares them with the files.
    settings: frozenset[tuple[str, str]] = frozenset()


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        self.supervisor_lock = path / "supervisor.pid"
        self.command_lock = path / "command.lock"
        self.stopped_mark = path / "stopped"
        self.roster = path / "processes.json"
        self.start_options = path / "options.json"
        self.default_log = path / "workhorse.log"

    def create(self) -> None:
        private_files.make_folder(self.path)

    def touch_heartbeat(self, seat: str) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the poller.
            self.create()
            private_files.touch(self.path / f"{seat}.heartbeat")

    def set_big_log_aside(self) -> bool:
        """Keeps the default log from filling the disk, since nobody may know of it. Returns True if it has moved it."""
        with contextlib.suppress(OSError):
            if self.default_log.stat().st_size > _BIGGEST_LOG:
                self.default_log.replace(self.path / "workhorse.log.old")
                return True
        return False

    def worker_lock(self, seat: str, pid: int) -> Path:
        return self.path / f"{seat}.{pid}.worker"

    def supervisor(self) -> psutil.Process | None:
        return holder(self.supervisor_lock)

    def published_by(self, supervisor: int) -> list[ProcessStatus]:
        roster = read(self.roster, Roster)
        return roster.processes if roster and roster.supervisor == supervisor else []

    def older_file(self) -> str | None:
        """Returns a sentence if the daemon's file, or one that it includes, has changed since a worker read it."""
        roster, supervisor = read(self.roster, Roster), self.supervisor()
        for path, digest in roster.settings if roster and supervisor and roster.supervisor == supervisor.pid else ():
            if settings_files.has_changed(Path(path), digest):
                return f"the daemon runs an older version of {path} or its includes: run `workhorse soft-restart`"
        return None

    def workers(self) -> dict[psutil.Process, str]:
        """Finds the live worker processes with their seats, also those of a supervisor that is gone."""
        found = ((holder(path), path.stem.rpartition(".")[0]) for path in sorted(self.path.glob("*.worker")))
        return {process: seat for process, seat in found if process}

    def remove_leftovers(self) -> None:
        for path in (*self.path.glob("*.worker"), *self.path.glob("*.heartbeat"), self.roster, self.supervisor_lock):
            if not holder(path):
                path.unlink(missing_ok=True)


def write(path: Path, value: object) -> None:
    """Writes JSON in one step, so that a reader never sees a part of it."""
    draft = path.with_suffix(".new")
    private_files.write(draft, msgspec.json.encode(value))
    draft.replace(path)


def read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


class Lock:
    """A POSIX lock: no child inherits it. Its holder must not open the file again, since any close frees it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def is_held(self) -> bool:
        """Whether we hold the lock and its file still exists. The lock on a deleted file keeps nobody out."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError:
            return False

    def take(self, *, wait: bool = False) -> None:
        self.release()
        private_files.make_folder(self.path.parent)
        descriptor = private_files.opener(self.path, os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            os.close(descriptor)
            if not isinstance(error, BlockingIOError | PermissionError):
                raise
            pid = _holder_pid(self.path)
            raise Refused(f"another workhorse command is at work (pid {pid} holds {self.path})") from None
        self._descriptor = descriptor
        with contextlib.suppress(OSError):  # Only people and logrotate read the pid, so a full disk may omit it.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, b"%d\n" % os.getpid())

    def renew(self) -> None:
        """Takes the lock again if its file was deleted."""
        if not self.is_held:
            with contextlib.suppress(OSError):
                self.take()

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def holding(path: Path, *, wait: bool = False) -> Iterator[Lock]:
    lock = Lock(path)
    lock.take(wait=wait)
    try:
        yield lock
    finally:
        lock.release()


def holder(path: Path) -> psutil.Process | None:
    """Finds the process that holds a lock. psutil refuses to signal it once its pid has gone to another."""
    pid = _holder_pid(path)
    if pid is None:
        return None
    if pid <= 0:
        raise Refused(f"{path} is held on another host or in another container: run this command there")
    try:
        process = psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None
    return process if _holder_pid(path) == pid else None


def _holder_pid(path: Path) -> int | None:
    question = _FLOCK.pack(*(fcntl.F_WRLCK if name == "type" else 0 for name in _FIELDS))
    try:
        with path.open("rb") as file:
            answer = dict(zip(_FIELDS, _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question)), strict=True))
    except FileNotFoundError:
        return None
    return None if answer["type"] == fcntl.F_UNLCK else int(answer["pid"])


class StateLock:
    """A supervisor's hold on its state folder, which somebody may delete at any time."""

    def __init__(self, state: StateFolder, lock: Lock) -> None:
        self.state = state
        self._has_given_way = False
        self._lock = lock
        self._start_options = read(state.start_options, dict[str, Any])
        self._published: Roster | None = None

    def renew(self) -> bool:
        """Puts a deleted folder back, or stops this process if a command came first. Returns True if it did either."""
        if self._has_given_way or self._lock.is_held:
            return False
        try:
            with holding(self.state.command_lock):  # A command may be starting another supervisor.
                self._has_given_way = self.state.stopped_mark.exists() or bool(self.state.supervisor())
                if not self._has_given_way:
                    self._lock.take()
        except (Refused, OSError):
            return False
        if self._has_given_way:
            log.warning("the state folder was deleted, and this supervisor gives way to a later start or stop")
            signal.raise_signal(signal.SIGTERM)
        else:
            log.warning("the state folder was deleted, and is put back: %s", self.state.path)
        return True

    def publish(self, roster: Roster) -> None:
        with contextlib.suppress(OSError):  # A full disk must not end the workers. The next call tries again.
            if not self._lock.is_held:
                return
            if self._start_options and not self.state.start_options.exists():
                write(self.state.start_options, self._start_options)
            if roster != self._published or not self.state.roster.exists():
                write(self.state.roster, roster)
                self._published = roster
