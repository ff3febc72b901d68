"""Sending an upgrade's statements, beside running workers and other hosts that upgrade."""

import contextlib
import itertools
import logging
import random
import time

from workhorse.db.connection import Connection
from workhorse.db.database import Contention, Database
from workhorse.model.errors import DatabaseError
from workhorse.tables import first_format, steps
from workhorse.tables.ddl import Ddl, ddl_for
from workhorse.tables.plan import pending, stored_revision

log = logging.getLogger("workhorse.upgrade")

# Seconds
PATIENCE = 600
_TELL_AFTER = 3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5
# While DDL waits for its lock, all who use the table wait behind it. They get this much longer to work.
_PAUSE_PER_WAIT = 4
_TRIES_WITHOUT_PROGRESS = 3


def upgrade(database: Database) -> bool:
    """Adds what the tables lack, and returns whether they lacked anything."""
    database.sql.check_exists(create=True)
    if not database.read(pending):
        return False
    if database.sql.single_writer:
        return database.write(upgrade_in_transaction)
    # Its own connections take settings and a lock, which end with them.
    with contextlib.ExitStack() as stack:
        conn = stack.enter_context(contextlib.closing(database.connect()))
        ddl = ddl_for(conn.sqlalchemy.dialect)
        database.run_on(conn, ddl.prepare, atomic=False)
        holder = stack.enter_context(contextlib.closing(database.connect())) if conn.pooled else conn
        _wait_for_lock(database, holder, ddl)
        database.write(_convert_rows)
        return _send_pending(database, conn, ddl)


def upgrade_in_transaction(conn: Connection) -> bool:
    """Upgrades a SQLite database whose write lock this connection holds. Returns whether it changed anything."""
    _convert_rows(conn)
    statements = pending(conn)
    for statement in statements:
        conn.command(statement)
    return bool(statements)


def _convert_rows(conn: Connection) -> None:
    if steps.may_hold_first_format(stored_revision(conn)):
        first_format.convert_schedules(conn)


def _wait_for_lock(database: Database, holder: Connection, ddl: Ddl) -> None:
    """Polls for the upgrade's lock. A query that waited for it would block another host's index build."""
    try:
        while not ddl.try_lock(holder):
            time.sleep(_SHORTEST_PAUSE)
    except database.errors as error:
        raise database.translated(error) from None


def _send_pending(database: Database, conn: Connection, ddl: Ddl) -> bool:
    """Plans anew after an error: where there is no lock, any statement may be lost to another host."""
    failures: list[list[str]] = []
    while True:
        statements = database.read(pending)
        try:
            for statement in statements:
                _send(database, conn, ddl, statement)
        except DatabaseError as error:
            failures.append(statements)
            if isinstance(error, Contention) or failures.count(statements) == _TRIES_WITHOUT_PROGRESS:
                raise
            time.sleep(_SHORTEST_PAUSE)
        else:
            return bool(statements or failures)


def _send(database: Database, conn: Connection, ddl: Ddl, statement: str) -> None:
    """Sends one statement, again while others hold its table. It avoids `run_on`, which limits its time."""
    first_at, has_told, shown = time.monotonic(), False, statement.splitlines()[0][:80]
    for try_number in itertools.count(1):
        began_at = time.monotonic()
        try:
            return ddl.send(conn, statement, try_number)
        except database.errors as error:
            if not isinstance(translated := database.translated(error), Contention):
                raise translated from None
        now = time.monotonic()
        if now - first_at > PATIENCE:
            raise Contention(f"an open transaction in {database} keeps `{shown}` waiting: end it, and upgrade again")
        if now - first_at > _TELL_AFTER and not has_told:
            has_told = True
            log.warning("the upgrade waits for an open transaction to end: %s", shown)
        pause = min(_SHORTEST_PAUSE + (now - began_at) * _PAUSE_PER_WAIT, _LONGEST_PAUSE)
        time.sleep(pause * random.uniform(1, 1.5))
