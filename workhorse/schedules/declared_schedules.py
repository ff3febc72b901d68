"""Writes an application's schedules to the database, and fires those that run once for each boot of the host."""

import socket
import sys
from collections.abc import Collection

import psutil

from workhorse.core.liveness.host_threads import boot_id
from workhorse.db.connection import Connection
from workhorse.registry import Registry
from workhorse.schedules import boots, retirement, schedule_rows


def write(conn: Connection, declared: Registry, new_keys: Collection[str], rewrite: bool) -> None:
    """Writes the schedules with `new_keys`. With none, it renews them all, which shows that they are still in use.

    Either way, it notes which schedules belong to this application.
    """
    ours = {key: declared.schedules[key] for key in new_keys or declared.schedules}
    schedule_rows.declare(conn, ours, rewrite=rewrite and bool(new_keys))
    retirement.note_owner(conn, declared.application(), declared.schedules)
    if rewrite:
        retirement.note_removed(conn, declared.application(), declared.schedules)
    for key in sorted(key for key in new_keys if ours[key].is_at_boot):
        command, local_name = declared.commands.get(ours[key].job), declared.local_names.get(ours[key].job)
        if command is None or command.runs_here():
            boots.fire(conn, key, socket.gethostname(), _this_boot(), local_name)


def _this_boot() -> str:
    """Linux has an id for it. The time of the boot would not do there, since it moves when the clock is set."""
    return boot_id() if sys.platform == "linux" else str(psutil.boot_time())
