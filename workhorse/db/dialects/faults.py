"""What keeps a database from taking work, as far as its errors say or a mere reader can find out."""

import contextlib
import os
import re
from typing import Literal

from sqlalchemy import text

from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects.base import Dialect
from workhorse.db.dialects.sqlite import SQLite

Fault = Literal["disk_full", "read_only", "no_connections"]

# Errors are told by their text, since that is all that a worker's or a job's row keeps of them.
_WORDINGS: dict[Fault, re.Pattern[str]] = {
    "disk_full": re.compile(
        r"database or disk is full|DiskFull|could not (extend|write|create).*(No space left|Disk quota)"
        r"|\((1021|1114), |\(\d+, .*No space left|ORA-(00257|0165[2-4]|01688|0169[12])"
    ),
    "read_only": re.compile(r"readonly database|in a read-only transaction|\((1290|1792|1836), |ORA-16000"),
    "no_connections": re.compile(
        r"too many (clients|connections)|connection slots are reserved|no more connections allowed"
        r"|\((1040|1203), |\(1226, .*max_user_connections|ORA-(00018|00020|02391|12516|12519|12520)"
    ),
}
_LEAST_FREE = 128 * 1024  # Bytes. With less, SQLite cannot count on writing one transaction.

# A read-only role or session may be a monitor's. That says nothing of the workers, unless it has their rights.
_POSTGRES_IS_READ_ONLY = """
SELECT pg_is_in_recovery() OR setting = 'on' AND source NOT IN ('client', 'session')
       AND (source NOT IN ('user', 'database user') OR has_table_privilege('workhorse_workers', 'UPDATE'))
  FROM pg_settings WHERE name = 'default_transaction_read_only'
"""
_MYSQL_SWITCHES = """
SHOW GLOBAL VARIABLES WHERE Variable_name IN ('read_only', 'innodb_read_only', 'tx_read_only', 'transaction_read_only')
"""


def named_by(error: str | None) -> Fault | None:
    return next((fault for fault, wording in _WORDINGS.items() if wording.search(error or "")), None)


def of_files(sql: Dialect) -> Fault | None:
    """Only SQLite's files can be looked at. A server tells of a full disk only by refusing a write."""
    if isinstance(sql, SQLite):
        with contextlib.suppress(OSError):
            disk = os.statvfs(sql.path)
            if disk.f_flag & os.ST_RDONLY or not sql.path.stat().st_mode & 0o222:
                return "read_only"
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE:  # Some file systems report no size.
                return "disk_full"
    return None


def is_read_only(conn: BareConnection, sql: Dialect) -> bool:
    """Returns whether the database refuses the workers' writes. The reader's own lack of rights does not count."""
    if isinstance(sql, SQLite):
        return of_files(sql) == "read_only"
    if sql.kind == "mysql":
        return any(value != "OFF" for _, value in conn.execute(text(_MYSQL_SWITCHES)))
    return sql.kind == "postgres" and bool(conn.scalar(text(_POSTGRES_IS_READ_ONLY)))
