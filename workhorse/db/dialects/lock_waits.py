"""Who waits for whose lock, as far as the database tells."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import text

from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects.base import Dialect
from workhorse.db.dialects.sqlite import SQLite

_WRITE_LOCK_BYTE = 120  # SQLite's writer locks this byte of the -shm file.

# A waiter may only stand in line behind another, so the sessions that do not wait themselves come last.
_POSTGRES = """
SELECT w.pid, w.application_name, h.pid, h.application_name, h.usename, h.state
  FROM pg_stat_activity w, unnest(pg_blocking_pids(w.pid)) AS blocking (pid), pg_stat_activity h
 WHERE w.wait_event_type = 'Lock' AND h.pid = blocking.pid
 ORDER BY h.wait_event_type IS DISTINCT FROM 'Lock'
"""
_INNODB = """
SELECT w.trx_mysql_thread_id, LEFT(w.trx_query, LOCATE('*/', w.trx_query) + 1),
       h.trx_mysql_thread_id, p.host, p.user, NULL
  FROM {waits} l
  JOIN information_schema.innodb_trx w ON w.trx_id = l.requesting_{transaction}
  JOIN information_schema.innodb_trx h ON h.trx_id = l.blocking_{transaction}
  LEFT JOIN information_schema.processlist p ON p.id = h.trx_mysql_thread_id
 ORDER BY h.trx_state <> 'LOCK WAIT'
"""
_MARIADB = _INNODB.format(waits="information_schema.innodb_lock_waits", transaction="trx_id")
_MYSQL = _INNODB.format(waits="performance_schema.data_lock_waits", transaction="engine_transaction_id")

_POSTGRES_TABLES = """
SELECT h.pid, h.usename, h.application_name
  FROM pg_locks l, unnest(pg_blocking_pids(l.pid)) AS blocking (pid), pg_stat_activity h
 WHERE NOT l.granted AND h.pid = blocking.pid AND h.datname = current_database()
   AND h.application_name NOT LIKE 'workhorse %'
   AND l.relation IN (SELECT oid FROM pg_class WHERE starts_with(relname, 'workhorse_'))
 ORDER BY h.wait_event_type IS NOT DISTINCT FROM 'Lock'
"""
_MYSQL_TABLES = """
SELECT 1 FROM information_schema.processlist
 WHERE db = DATABASE() AND state LIKE 'Waiting for % lock' AND LOCATE('workhorse_', info) > 0
"""


class TableHolder(NamedTuple):
    who: str
    how_to_end: str


class LockWait(NamedTuple):
    """Each side has the server's id of its session, and the name that the session goes by."""

    waiter: str
    waiter_name: str
    holder: str
    holder_name: str
    holder_user: str
    holder_state: str


def find(conn: BareConnection, sql: Dialect) -> list[LockWait]:
    """Returns the waits of the whole server, with each waiter's likeliest holder last. It may need a privilege."""
    if sql.kind == "mysql":
        query = _MARIADB if sql.is_mariadb else _MYSQL
    elif sql.kind == "postgres":
        query = _POSTGRES
    else:
        return []
    return [LockWait(*(str(value or "") for value in row)) for row in conn.execute(text(query))]


def holder_of_tables(conn: BareConnection, sql: Dialect) -> TableHolder | None:
    """Returns the session that has locked a whole table of ours on a server, if anybody is waiting for it just now."""
    if sql.kind == "mysql" and conn.execute(text(_MYSQL_TABLES)).first():
        return TableHolder("another session", "find it with SHOW PROCESSLIST, and KILL it")  # The server does not tell.
    for pid, user, program in conn.execute(text(_POSTGRES_TABLES)) if sql.kind == "postgres" else ():
        who = f"session {pid} of {user}" + (f" ({program})" if program else "")
        return TableHolder(who, f"SELECT pg_terminate_backend({pid})")
    return None


def session_id(raw: Any, ours: BareConnection) -> str | None:
    """Returns the server's id for a driver's connection, or None if it leads to another server. It sends nothing."""
    with contextlib.suppress(Exception):  # Another thread owns the connection, and may be closing it.
        if hasattr(raw, "thread_id"):
            return str(raw.thread_id()) if (raw.get_host_info(), raw.port) == _mysql_address(ours.raw) else None
        if (raw.info.host, raw.info.port) == (ours.raw.info.host, ours.raw.info.port):
            return str(raw.info.backend_pid)
    return None


def _mysql_address(raw: Any) -> tuple[str, int]:
    return raw.get_host_info(), raw.port


def writing_process(sql: Dialect) -> int | None:
    """Returns the pid that holds SQLite's write lock, or None. Raises OSError where the system does not tell."""
    assert isinstance(sql, SQLite)
    # The file is never opened here: closing it would drop every lock that this process has on it.
    inode = Path(f"{sql.path}-shm").stat().st_ino
    for line in Path("/proc/locks").read_text().splitlines():
        kind, pid, file, first, last = line.split()[-5:]
        is_held = kind == "WRITE" and file.endswith(f":{inode}") and "->" not in line
        if is_held and last.isdecimal() and int(first) <= _WRITE_LOCK_BYTE <= int(last):
            return int(pid)
    return None
