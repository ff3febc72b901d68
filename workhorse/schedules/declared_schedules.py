"""Writes an application's schedules to the database, and fires those that run once for each boot of the host."""

import hashlib
import socket
import sys
from collections.abc import Collection

import psutil
from sqlalchemy import delete, insert, select

from workhorse.core.liveness.host_threads import boot_id
from workhorse.db.connection import Connection
from workhorse.model.times import from_micros
from workhorse.registry import Registry
from workhorse.schedules import retirement, runs, schedule_rows
from workhorse.tables import rows
from workhorse.tables.schema import boots


def write(conn: Connection, declared: Registry, new_keys: Collection[str], rewrite: bool) -> bool:
    """Writes the schedules with `new_keys`. With none, it renews them all, which shows that they are still in use.

    Either way, it notes which schedules belong to this application, and returns what `note_removed` does.
    """
    ours = {key: declared.schedules[key] for key in new_keys or declared.schedules}
    schedule_rows.declare(conn, ours, rewrite=rewrite and bool(new_keys))
    retirement.note_owner(conn, declared.application(), declared.schedules)
    is_removing = rewrite and retirement.note_removed(conn, declared.application(), declared.schedules)
    for key in sorted(key for key in new_keys if ours[key].is_at_boot):
        command, local_name = declared.commands.get(ours[key].job), declared.local_names.get(ours[key].job)
        if command is None or command.runs_here():
            fire_at_boot(conn, key, socket.gethostname(), _this_boot(), local_name)
    return is_removing


def _this_boot() -> str:
    """Returns a text that differs for each boot. On Linux the boot's time would not do: it moves with the clock."""
    return boot_id() if sys.platform == "linux" else str(psutil.boot_time())


def fire_at_boot(conn: Connection, key: str, host: str, boot: str, local_name: str | None) -> None:
    """Enqueues this boot's run, unless it has had one. A job named `local_name` stays on its host."""
    schedule = schedule_rows.lock_one(conn, key)
    digest = hashlib.sha256(ascii((key, host)).encode()).hexdigest()
    if not schedule.declaration.is_at_boot or conn.scalar(select(boots.c.boot).where(boots.c.digest == digest)) == boot:
        return
    conn.execute(delete(boots).where(boots.c.digest == digest))
    conn.execute(insert(boots).values(digest=digest, boot=boot))
    now = from_micros(rows.now(conn))
    if not schedule.is_paused(now):
        runs.insert_regular(conn, schedule, now, local_name)
