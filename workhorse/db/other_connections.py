"""Ends the transactions that a hung job has open on the application's own connections.

Such a connection has no gate that keeps the job out afterwards. It is made useless instead, so that a job which wakes
up cannot commit the second half of its work.
"""

import contextlib
import gc
import sqlite3
import time
from typing import Any

from workhorse.db.database import Database

_TRIES = 20
_BETWEEN_TRIES = 0.05  # Seconds


def end_transaction(database: Database, raw: Any) -> None:
    """`raw` is a driver's connection that another thread owns. This may wait for about a second."""
    if not isinstance(raw, sqlite3.Connection):
        return database.sql.cut(raw)  # A server rolls back when its client is gone.
    with contextlib.suppress(sqlite3.Error):  # The job may have closed it, or it may refuse other threads.
        if raw.in_transaction:
            _roll_back(raw)
            database.sql.transaction_is_over(raw)


def _roll_back(raw: sqlite3.Connection) -> None:
    allowed = {"ROLLBACK", "BEGIN"}

    def authorize(action: int, verb: str | None, *_: object) -> int:
        return sqlite3.SQLITE_OK if action == sqlite3.SQLITE_TRANSACTION and verb in allowed else sqlite3.SQLITE_DENY

    raw.interrupt()
    time.sleep(_BETWEEN_TRIES)  # The next call would wait for a running statement, and keep the GIL meanwhile.
    raw.interrupt()
    raw.set_authorizer(authorize)
    for _ in range(_TRIES):
        with contextlib.suppress(sqlite3.OperationalError):
            raw.rollback()
            break
        # While a result is open, SQLite interrupts the rollback too.
        for cursor in gc.get_referrers(raw):
            if isinstance(cursor, sqlite3.Cursor):
                cursor.close()
        time.sleep(_BETWEEN_TRIES)
    raw.execute("BEGIN")  # This takes no lock. Outside a transaction, the job's commit would seem to work.
    allowed.remove("BEGIN")
