"""Stacks on their way from a worker to an operator, and requests for them on the way back."""

import contextlib
import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, insert, or_, select, update

from workhorse.core import job_queries
from workhorse.core.expressions import indexed_phase, job
from workhorse.core.liveness.records import WorkerInfo
from workhorse.db.connection import Connection, batches
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT, Dialect
from workhorse.model import private_files
from workhorse.model.records import Job
from workhorse.model.states import HELD
from workhorse.model.times import SECOND, from_micros
from workhorse.stacks.records import ABANDONED, Key, Sample, Stack, stack_of
from workhorse.tables import rows
from workhorse.tables.schema import stacks

row = stacks.c

_STALE_AFTER = 300 * SECOND  # A worker that lives renews its stacks far more often.


class StackRows:
    """Stacks in their table, where any host can read them."""

    def ask(self, database: Database, key: Key) -> None:
        def mark(conn: Connection) -> None:
            conn.execute(conn.sql.insert_if_absent(stacks).values(job_id=key[0], claim=key[1]))
            conn.execute(update(stacks).where(row.job_id == key[0], row.claim == key[1]).values(asked_at=conn.sql.now))

        database.write(mark)

    def asked(self, conn: Connection) -> set[Key]:
        """Returns the requests that have no answer yet."""
        return {(id, claim) for id, claim in conn.rows(_asked)}

    def write(self, database: Database, samples: Mapping[Key, tuple[Sample, float]]) -> None:
        """Each sample comes with the seconds for which it has not changed. It answers a request, if there is one."""

        def replace(conn: Connection) -> None:
            now = rows.now(conn)
            values = [
                {"job_id": id, "claim": claim, "seen_at": now, "unchanged_since": now - round(age * SECOND)}
                | {"stack": msgspec.json.encode(sample).decode()}
                for (id, claim), (sample, age) in sorted(samples.items())
            ]
            _delete(conn, samples)
            conn.execute(insert(stacks), values)

        if samples:
            database.write(replace, patience=LOCK_WAIT)

    def remove(self, database: Database, keys: Collection[Key]) -> None:
        if keys:
            database.write(_delete, keys, patience=LOCK_WAIT)

    def read(self, conn: Connection, keys: Sequence[Key]) -> dict[Key, Stack]:
        wanted = set(keys)
        found: dict[Key, Stack] = {}
        for ids in batches(sorted({id for id, _ in keys})):
            found |= _read(conn, row.job_id.in_(ids))
        return {key: stack for key, stack in found.items() if key in wanted}

    def job_with_session(self, conn: Connection, session: str) -> int | None:
        """Returns the job that was last seen with this session of the server."""
        found = _read(conn, row.stack.contains(f'"{session}"'))
        holders = [(stack.seen_at, id) for (id, _), stack in found.items() if session in stack.sessions]
        return max(holders)[1] if holders else None

    def older_than(self, conn: Connection, moment: int) -> list[Key]:
        old = select(row.job_id, row.claim).where(or_(row.seen_at < moment, row.asked_at < moment))
        return [(id, claim) for id, claim in conn.execute(old)]


def _asked(sql: Dialect) -> Any:
    return select(row.job_id, row.claim).where(row.asked_at.is_not(None))


def _read(conn: Connection, condition: Any) -> dict[Key, Stack]:
    query = select(row.job_id, row.claim, row.stack, row.seen_at, row.unchanged_since)
    return {
        (id, claim): stack
        for id, claim, text, seen_at, since in conn.execute(query.where(condition, row.seen_at.is_not(None)))
        if (stack := stack_of(text, from_micros(seen_at), from_micros(since)))
    }


def _delete_of_claim(sql: Dialect) -> Any:
    return delete(stacks).where(sql.among(row.job_id, "ids"), row.claim == bindparam("number", type_=row.claim.type))


def _delete(conn: Connection, keys: Collection[Key]) -> None:
    for number in sorted({claim for _, claim in keys}):
        for ids in batches(sorted(id for id, claim in keys if claim == number)):
            conn.run(_delete_of_claim, ids=ids, number=number)


class StackFiles:
    """Stacks as small files beside a SQLite database. It has the methods of `StackRows`, and needs no write lock.

    A file is named after its attempt. Its first line has `seen_at` and `unchanged_since`.
    """

    def __init__(self, folder: Path) -> None:
        self._answers, self._requests = folder, folder.with_name(f"{folder.name}-asked")

    def ask(self, database: Database, key: Key) -> None:
        _make_folder(self._requests)
        private_files.touch(self._requests / _name(key))

    def asked(self, conn: Connection) -> set[Key]:
        return set(_listing(self._requests))

    def write(self, database: Database, samples: Mapping[Key, tuple[Sample, float]]) -> None:
        now = round(time.time() * SECOND)
        for key, (sample, age) in samples.items():
            _make_folder(self._answers)
            unfinished = self._answers / f"{os.getpid()}-{_name(key)}"
            times = b"%d %d\n" % (now, now - round(age * SECOND))
            private_files.write(unfinished, times + msgspec.json.encode(sample))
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
        private_files.make_folder(folder.parent)
        private_files.make_folder(folder)
        with contextlib.suppress(PermissionError):
            parent = folder.parent.stat()
            folder.chmod(parent.st_mode & ~stat.S_IRWXO)
            os.chown(folder, parent.st_uid, parent.st_gid)


def mailbox(sql: Dialect) -> StackFiles | StackRows:
    """Returns where stacks are kept. With SQLite that is beside the database, whose write lock a hung job may hold."""
    return StackFiles(sql.side_folder / "stacks") if sql.side_folder else StackRows()


def key_of(job: Job) -> Key:
    return job.id, job.claim if job.phase in HELD else ABANDONED


def latest(conn: Connection, jobs: Iterable[Job]) -> dict[int, Stack]:
    """Returns, by job id, the stacks that workers have written for these jobs. It asks for none."""
    return _by_id(conn, [key_of(job) for job in jobs])


def of_abandoned(conn: Connection, job_ids: Collection[int]) -> dict[int, Stack]:
    """Returns the stacks of the threads that go on after these jobs were taken from them."""
    return _by_id(conn, [(id, ABANDONED) for id in job_ids])


def _by_id(conn: Connection, keys: list[Key]) -> dict[int, Stack]:
    return {id: stack for (id, _), stack in mailbox(conn.sql).read(conn, keys).items()}


def sweep(database: Database) -> None:
    """Removes what dead workers have left, and the requests that nobody has answered."""
    box = mailbox(database.sql)

    def find(conn: Connection) -> list[Key]:
        stale = box.older_than(conn, rows.now(conn) - _STALE_AFTER)
        held = {key_of(job) for job in job_queries.get(conn, {id for id, _ in stale}) if job.phase in HELD}
        return [key for key in stale if key not in held]

    box.remove(database, database.read(find))


def holds_write_lock(conn: Connection, worker: WorkerInfo) -> bool:
    """Returns whether the stack of one of the worker's long jobs shows that it holds SQLite's write lock."""
    held = select(job.id, job.claim).where(indexed_phase(*HELD), job.sort_key == worker.id)
    keys = [(id, claim) for id, claim in conn.execute(held)] + [(id, ABANDONED) for id in worker.abandoned]
    found = mailbox(conn.sql).read(conn, keys) if conn.sql.single_writer else {}
    return any(stack.holds_write_lock for stack in found.values())
