"""Paused job names, and the pauses that end by themselves: those of a job that snoozes its queue or its name."""

import socket
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

from sqlalchemy import delete, func, insert, select, update

from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.records import Pause
from workhorse.model.schedules import COMMAND_PREFIX, name_on_host
from workhorse.model.times import SECOND
from workhorse.store import rows
from workhorse.store.monitoring import action_log
from workhorse.store.queues.settle import announce_change
from workhorse.store.schema import name_pauses, queue_pauses

T = TypeVar("T")


class Holds(NamedTuple):
    version: int = -1  # That of the queues' settings when these were read.
    names: frozenset[str] = frozenset()
    next_end: int | None = None


def load(conn: Connection, version: int) -> Holds:
    names = dict(conn.execute(select(name_pauses.c.name, name_pauses.c.paused_until)).all())
    ends = [conn.scalar(select(func.min(queue_pauses.c.paused_until))), *names.values()]
    here = with_boot_runs(names, [socket.gethostname()])
    return Holds(version, frozenset(here), min(filter(None, ends), default=None))


def with_boot_runs(paused: Mapping[str, T], hosts: Collection[str]) -> dict[str, T]:
    """Lets the pause of a command also cover its @reboot runs on these hosts, which have names of their own."""
    commands = [name for name in paused if name.startswith(COMMAND_PREFIX)]
    return {**{name_on_host(name, host): paused[name] for name in commands for host in hosts}, **paused}


def paused_names(conn: Connection) -> dict[str, Pause]:
    return {row.name: pause for row in conn.execute(select(name_pauses)) if (pause := rows.to_pause(row))}


def pause_name(conn: Connection, name: str, actor: str, reason: str | None) -> None:
    announce_change(conn, [])
    conn.execute(delete(name_pauses).where(name_pauses.c.name == name))
    conn.execute(insert(name_pauses).values(name=name, paused_at=conn.sql.now, paused_by=actor, pause_reason=reason))
    action_log.add(conn, actor, "pause", f"jobs named {name}", reason)


def resume_name(conn: Connection, name: str, actor: str) -> bool:
    """Returns False if it was not paused."""
    announce_change(conn, [])
    if not conn.execute(delete(name_pauses).where(name_pauses.c.name == name)).rowcount:
        return False
    action_log.add(conn, actor, "resume", f"jobs named {name}")
    return True


def snooze(conn: Connection, claim: Claim, seconds: float) -> None:
    """Holds back the job's queue, or its name. It never shortens a pause. The caller settles the queue."""
    column = name_pauses.c.name if claim.queue is None else queue_pauses.c.queue
    table, name, until = column.table, claim.queue or claim.name, rows.now(conn) + round(seconds * SECOND)
    announce_change(conn, [claim.queue] if claim.queue else [])
    pause = {"paused_at": conn.sql.now, "paused_by": f"job {claim.id}", "pause_reason": "it snoozed"}
    conn.execute(conn.sql.insert_if_absent(table).inline().values({column.name: name, "paused_until": until, **pause}))
    conn.execute(update(table).where(column == name, table.c.paused_until < until).values(paused_until=until))


def end_passed(conn: Connection, now: int) -> list[str]:
    """Ends the pauses whose time is up, and returns their queues, which the caller settles."""
    queues = list(conn.execute(select(queue_pauses.c.queue).where(queue_pauses.c.paused_until <= now)).scalars())
    announce_change(conn, queues)
    for table in (queue_pauses, name_pauses):
        conn.execute(delete(table).where(table.c.paused_until <= now))
    return queues
