"""Runs an @reboot schedule once for each boot of each host."""

import hashlib

from sqlalchemy import delete, insert, select

from workhorse.db.connection import Connection
from workhorse.model.times import from_micros
from workhorse.schedules import runs, schedule_rows
from workhorse.tables import rows
from workhorse.tables.schema import boots

row = boots.c


def fire(conn: Connection, key: str, host: str, boot: str, local_name: str | None) -> None:
    """Enqueues this boot's run, unless it has had one. A job named `local_name` stays on its host."""
    schedule = schedule_rows.lock_one(conn, key)
    digest = hashlib.sha256(ascii((key, host)).encode()).hexdigest()
    if not schedule.declaration.is_at_boot or conn.scalar(select(row.boot).where(row.digest == digest)) == boot:
        return
    conn.execute(delete(boots).where(row.digest == digest))
    conn.execute(insert(boots).values(digest=digest, boot=boot))
    now = from_micros(rows.now(conn))
    if not schedule.is_paused(now):
        runs.insert_regular(conn, schedule, now, local_name)
