"""SQLite."""

import contextlib
import fcntl
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from sqlalchemy import (
    URL,
    ColumnElement,
    Engine,
    Insert,
    Table,
    TextClause,
    bindparam,
    event,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects.sqlite import insert

from workhorse.db import forks, relative_paths
from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects.base import Dialect
from workhorse.db.dialects.syntax import JSON_LIST
from workhorse.model import private_files
from workhorse.model.errors import InvalidInput, SchemaError

# SQLite's own waiting backs off to 100 ms naps, which starves a patient writer. So we wait briefly and often.
_BUSY_MS = 20
_WRITES_PER_CHECKPOINT = 250
_READS = re.compile(
    r"(\s|--.*|/\*[\s\S]*?\*/)*+(SELECT|VALUES|PRAGMA|EXPLAIN"
    r"|WITH(?![\s\S]*\b(INSERT|UPDATE|DELETE|REPLACE INTO)\b))\b",
    re.I,
)

_VERSION = sqlite3.sqlite_version_info
# In these versions a checkpoint that races a write on another connection can lose commits.
HAS_WAL_RESET_BUG = not (_VERSION >= (3, 51, 3) or (3, 50, 7) <= _VERSION < (3, 51) or (3, 44, 6) <= _VERSION < (3, 45))

# Closing a file drops all of this process's locks on it, so no thread may connect while another creates the file.
_creating = threading.Lock()
os.register_at_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


class SQLite(Dialect):
    kind = "sqlite"
    title = "SQLite"
    driver = "sqlite+pysqlite"
    install_hint = "use a Python that was built with sqlite3"
    now_sql = "CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER) * 1000"
    oldest_version = (3, 35)
    direct_drivers = ("pysqlite",)
    insert = insert
    contention_codes = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    contention_cause = (
        ", most likely by a transaction that has written and is still open."
        " An enqueue within such a transaction needs session=, and one from a thread of a batch's block needs batch="
    )
    missing_table_code = "no such table"
    side_folder: Path
    claims_by = "locking"  # The write lock covers the read, and this is faster than RETURNING.
    single_writer = True
    compares_pairs = True

    def __init__(self, url: URL) -> None:
        if url.host:
            raise InvalidInput("a SQLite URL has three slashes before a relative path, four before an absolute one")
        name = url.database or ":memory:"
        if name.endswith(":memory:") or url.query.get("mode") == "memory":
            raise InvalidInput("an in-memory SQLite database cannot be shared with a worker: use a file")
        is_uri = name.startswith("file:") and "uri" in url.query
        self.path = relative_paths.resolved(unquote(name.removeprefix("file:")) if is_uri else name)
        super().__init__(url.set(database=f"file:{quote(str(self.path))}" if is_uri else str(self.path)))
        self.side_folder = self.path.with_name(f"{self.path.name}-workhorse")
        self._presence: dict[int, int] = {}
        self._writes = 0
        self._writer_lock = _WriterLock()
        self._restore_timeout: str | None = None

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column.in_(select(literal_column("value")).select_from(self.each(parameter)))

    def each(self, parameter: str) -> TextClause:
        return text(f"json_each(:{parameter})").bindparams(bindparam(parameter, type_=JSON_LIST))

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    # --- Connecting

    def engine_options(self) -> dict[str, Any]:
        waiting = {} if "timeout" in self.url.query else {"timeout": 30}
        return {"connect_args": {**waiting, "check_same_thread": False}}

    def adopt(self, engine: Engine) -> None:
        if not event.contains(engine, "connect", set_up_connection):
            event.listen(engine, "connect", set_up_connection)
            event.listen(engine, "do_connect", _create_file)

    def check_exists(self, *, create: bool) -> None:
        if not self.path.parent.is_dir():
            raise SchemaError(f"the folder {self.path.parent} does not exist")
        if not create and not self.path.exists():
            raise SchemaError(f"there is no database at {self.path}: check the path, or run `workhorse db upgrade`")

    def files(self) -> dict[str, tuple[int, int] | None]:
        return {path: _inode(path) for path in (f"{self.path}{ending}" for ending in ("", "-wal", "-shm"))}

    def set_up(self, conn: BareConnection) -> None:
        set_up_connection(conn.raw, None)
        conn.command(f"PRAGMA busy_timeout = {_BUSY_MS}")

    def was_closed(self, raw: Any, engine: Engine) -> bool:
        return False

    def begin(self, conn: BareConnection) -> None:
        if not conn.in_wal:
            # Readers and the writer then never wait for each other. A mere look changes no file.
            conn.command("PRAGMA journal_mode = WAL")
            conn.in_wal = True
        self._writer_lock.take(conn.raw)
        conn.command("BEGIN IMMEDIATE")
        self._writer_lock.take_over(conn.raw)

    def transaction_is_over(self, raw: Any) -> None:
        self._writer_lock.give_back(raw)

    def after_write(self, conn: BareConnection | None = None) -> None:
        self._writes += 1
        if conn:  # A big write counts as several.
            counted, conn.rows_written = conn.rows_written, conn.raw.total_changes
            self._writes += (conn.rows_written - counted) // 100
        if HAS_WAL_RESET_BUG and self._writes >= _WRITES_PER_CHECKPOINT:
            self._writes = 0
            self._checkpoint()

    def _checkpoint(self) -> None:
        """Checkpoints on one connection while another holds the write lock, so that no write can race it."""
        with (
            contextlib.suppress(sqlite3.OperationalError),
            contextlib.closing(sqlite3.connect(self.path, timeout=_BUSY_MS / 1000, isolation_level=None)) as blocker,
            contextlib.closing(sqlite3.connect(self.path, timeout=_BUSY_MS / 1000)) as checkpointer,
        ):
            self._writes = _WRITES_PER_CHECKPOINT - 10  # If the lock is taken, try again soon.
            blocker.execute("BEGIN IMMEDIATE")
            self._writes = 0
            checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def error_code(self, error: BaseException) -> object:
        return "no such table" if "no such table" in str(error) else getattr(error, "sqlite_errorcode", 0) & 0xFF

    # --- Users' transactions

    def interrupt(self, raw: Any) -> None:
        raw.interrupt()

    def has_rolled_back(self, raw: Any, error: BaseException) -> bool:
        return not raw.in_transaction

    def mark_transaction(self, raw: Any) -> object:
        return raw.in_transaction

    def has_lasted(self, raw: Any, mark: object) -> bool:
        return bool(raw.in_transaction or not mark)

    def begin_if_write(self, raw: Any, statement: str, before: Callable[[], None]) -> None:
        if raw.in_transaction or _READS.match(statement):
            return
        before()
        if self._restore_timeout is None:
            self._restore_timeout = f"PRAGMA busy_timeout = {raw.execute('PRAGMA busy_timeout').fetchone()[0]}"
        self._writer_lock.take(raw)
        try:
            # These go in one call, since each call gives the GIL away while other threads wait to write.
            raw.executescript(f"PRAGMA busy_timeout = {_BUSY_MS}; BEGIN IMMEDIATE; {self._restore_timeout}")
        except BaseException:
            self._writer_lock.give_back(raw)
            raw.execute(self._restore_timeout)
            raise

    def holds_write_lock(self, raw: Any) -> bool:
        return bool(getattr(raw, "in_transaction", False))

    def has_stale_snapshot(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY_SNAPSHOT

    def reserve_ids(self, conn: BareConnection, table: Table, count: int) -> range:
        advance = "UPDATE sqlite_sequence SET seq = seq + :count WHERE name = :name RETURNING seq"
        last = conn.scalar(text(advance).bindparams(count=count, name=table.name))
        return range(last - count + 1, last + 1)

    # --- Presence

    def _presence_file(self, token: int) -> Path:
        return self.side_folder / f"{token}.lock"

    def hold_presence(self, conn: BareConnection, token: int) -> bool:
        if token not in self._presence:
            self._presence[token] = self._lock_presence_file(token)
        return True

    def _lock_presence_file(self, token: int) -> int:
        self.side_folder.mkdir(private_files.FOLDER_MODE, exist_ok=True)
        unlocked = self._presence_file(token).with_suffix(".new")
        with open(private_files.opener(unlocked, os.O_RDWR | os.O_CREAT), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            unlocked.rename(self._presence_file(token))  # An unlocked file of this name would say that we are dead.
            return os.dup(file.fileno())

    def is_present(self, conn: BareConnection, token: int) -> bool:
        try:
            with self._presence_file(token).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # The file is locked, or it is missing, which is no proof of death.
            return True
        return False

    def presence_descriptor(self, conn: BareConnection, token: int) -> int | None:
        return self._presence.get(token)

    def release_presence(self, token: int) -> None:
        """Unlocks the file at the first call and removes it at the second, so a row that stays keeps its proof."""
        if (descriptor := self._presence.pop(token, None)) is not None:
            os.close(descriptor)
        else:
            with contextlib.suppress(OSError):
                self._presence_file(token).unlink()

    def show_life(self, token: int) -> None:
        if (descriptor := self._presence.get(token)) is None:
            return
        os.utime(descriptor)  # While a transaction holds the write lock, no heartbeat can be written.
        with contextlib.suppress(OSError):
            if _inode(self._presence_file(token)) != _inode(descriptor):  # A cleaner took it.
                fresh = self._lock_presence_file(token)
                os.dup2(fresh, descriptor, inheritable=False)  # Commands' guards are given this number.
                os.close(fresh)
                forks.keep_from_children(descriptor)

    def seconds_since_life(self, token: int) -> float | None:
        try:
            return abs(time.time() - self._presence_file(token).stat().st_mtime)
        except OSError:
            return None


def _inode(file: str | Path | int) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


def _create_file(_dialect: object, _record: object, arguments: list[Any], options: dict[str, Any]) -> None:
    """Creates a missing database before SQLite does, which would let all users read it. Its WAL gets the same mode."""
    path = str(arguments[0])
    if options.get("uri") and path.startswith("file:"):
        uri = urlsplit(path)
        if parse_qs(uri.query).get("mode", ["rwc"]) != ["rwc"]:
            return
        path = unquote(uri.path)
    with _creating, contextlib.suppress(OSError):  # It exists, or SQLite will say why it cannot be made.
        os.close(private_files.opener(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


def set_up_connection(raw: Any, _record: object = None) -> None:
    """Gives a connection, ours or the application's, the settings without which a commit could be lost."""
    raw.execute("PRAGMA synchronous = FULL")
    if HAS_WAL_RESET_BUG:
        # Our checkpoints come first. SQLite's remain for a database that is written while no worker runs.
        raw.execute("PRAGMA wal_autocheckpoint = 100000")


class _WriterLock(forks.ForkAware):
    """Hands the write lock from thread to thread at once, where SQLite would let the next one sleep.

    It is only a courtesy: after a short wait a writer goes on to SQLite's own lock.
    """

    def __init__(self) -> None:
        self.after_fork_in_child()
        forks.watch(self)

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._holder: object = None

    def take(self, raw: object) -> None:
        if self._lock.acquire(timeout=5 * _BUSY_MS / 1000):
            self._holder = raw

    def take_over(self, raw: object) -> None:
        """Makes the holder of SQLite's lock the holder of this one, which an interrupted thread may have left taken."""
        self._holder = raw

    def give_back(self, raw: object) -> None:
        if self._holder is raw:
            self._holder = None
            with contextlib.suppress(RuntimeError):  # It was free when it was taken over.
                self._lock.release()
