"""Stacks as small files beside a SQLite database. This does what stack_rows.py does, and needs no write lock."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from workhorse.db.connection import Connection
from workhorse.db.database import Database
from workhorse.model.times import SECOND, from_micros
from workhorse.stacks.records import Key, Sample, Stack, stack_of


class StackFiles:
    """A file is named after its attempt. Its first line has `seen_at` and `unchanged_since`."""

    def __init__(self, folder: Path) -> None:
        self._answers, self._requests = folder, folder.with_name(f"{folder.name}-asked")

    def ask(self, database: Database, key: Key) -> None:
        _make_folder(self._requests)
        (self._requests / _name(key)).touch()

    def asked(self, conn: Connection) -> set[Key]:
        return set(_listing(self._requests))

    def write(self, database: Database, samples: Mapping[Key, tuple[Sample, float]]) -> None:
        now = round(time.time() * SECOND)
        for key, (sample, age) in samples.items():
            _make_folder(self._answers)
            unfinished = self._answers / f"{os.getpid()}-{_name(key)}"
            unfinished.write_bytes(b"%d %d\n%b" % (now, now - round(age * SECOND), msgspec.json.encode(sample)))
            unfinished.replace(self._answers / _name(key))
            (self._requests / _name(key)).unlink(missing_ok=True)

    def remove(self, database: Database, keys: Collection[Key]) -> None:
        for key in keys:
            for folder in (self._answers, self._requests):
                (folder / _name(key)).unlink(missing_ok=True)

    def read(self, conn: Connection, keys: Sequence[Key]) -> dict[Key, Stack]:
        found = {}
        for key in keys:
            with contextlib.suppress(OSError, ValueError):
                times, sample = (self._answers / _name(key)).read_bytes().split(b"\n", 1)
                if stack := stack_of(sample, *(from_micros(int(one)) for one in times.split())):
                    found[key] = stack
        return found

    def older_than(self, conn: Connection, moment: int) -> list[Key]:
        old = []
        for folder in (self._answers, self._requests):
            for key in _listing(folder):
                with contextlib.suppress(FileNotFoundError):
                    old += [key] if (folder / _name(key)).stat().st_mtime * SECOND < moment else []
        return old


def _name(key: Key) -> str:
    return f"{key[0]}.{key[1]}"


def _listing(folder: Path) -> list[Key]:
    names = (path.name.partition(".") for path in folder.glob("*.*"))
    return [(int(id), int(claim)) for id, _, claim in names if id.isdecimal() and claim.isdecimal()]


def _make_folder(folder: Path) -> None:
    """Gives the folder to the database's owner, since an operator may be root where the worker is not."""
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            parent = folder.parent.stat()
            folder.chmod(parent.st_mode)
            os.chown(folder, parent.st_uid, parent.st_gid)
