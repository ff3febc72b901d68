"""Pauses of queues and of job names, and overrides of queues' limits.

Each is one row, which `_replace` writes or removes. A pause has an end if an operator gave it a duration, or if a job
made it by snoozing. The first poll after that time removes it. Any other row stays until an operator removes it.
"""

import socket
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from sqlalchemy import Column, delete, func, insert, select

from workhorse.core import action_log
from workhorse.core.queues.records import Override
from workhorse.core.queues.settle import announce_change, apply_settings, load_settings
from workhorse.core.upkeep import Upkeep
from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.definitions import COMMAND_PREFIX, name_on_host
from workhorse.model.errors import Refused
from workhorse.model.queues import UNLIMITED, describe_changes
from workhorse.model.records import Pause
from workhorse.model.times import SECOND, brief, from_micros
from workhorse.model.undo_notes import Setting
from workhorse.tables import rows
from workhorse.tables.schema import name_pauses, queue_overrides, queue_pauses

T = TypeVar("T")
Row = dict[str, Any]


class Control(NamedTuple):
    """One of the three things that can be set: the pause of a queue, that of a name, or an override."""

    kind: str
    key: Column[str]  # The first column of its table, with the name of the queue or of the jobs.
    target: str  # These two are the words of the action log.
    undoing: str

    def queues(self, name: str) -> list[str]:
        """The queues that need settling after a change. A job name has none: claims simply leave it out."""
        return [] if self.key.table is name_pauses else [name]


QUEUE_PAUSE = Control("queue", queue_pauses.c.queue, "queue", "resume")
NAME_PAUSE = Control("name", name_pauses.c.name, "jobs named", "resume")
OVERRIDE = Control("override", queue_overrides.c.queue, "queue", "unset")
CONTROLS = {control.kind: control for control in (QUEUE_PAUSE, NAME_PAUSE, OVERRIDE)}

# --- Changing


def _lock(conn: Connection, control: Control, name: str) -> Row | None:
    """Returns the name's row, if it has one. Until the commit, nobody else changes it or settles its queue."""
    announce_change(conn, control.queues(name))
    return read(conn, control, name)


def read(conn: Connection, control: Control, name: str) -> Row | None:
    found = conn.execute(select(control.key.table).where(control.key == name)).mappings().first()
    return None if found is None else dict(found)


def _replace(conn: Connection, control: Control, name: str, row: Row | None) -> None:
    """Replaces the name's row, or with None removes it. Call `_lock` first."""
    conn.execute(delete(control.key.table).where(control.key == name))
    if row is not None:
        conn.execute(insert(control.key.table).values(row | {control.key.name: name}))


def _take_effect(
    conn: Connection,
    control: Control,
    name: str,
    before: Row | None,
    actor: str,
    action: str,
    detail: str | None = None,
) -> None:
    """Lets an operator's change take effect at once, and logs it with the row that it has replaced."""
    apply_settings(conn, control.queues(name))
    entry = action_log.add(conn, actor, action, f"{control.target} {name}", detail)
    action_log.add_note(conn, entry, Setting(control.kind, name, before, read(conn, control, name)))


def pause(
    conn: Connection, control: Control, name: str, actor: str, reason: str | None, seconds: float | None = None
) -> None:
    """Replaces any earlier pause. With `seconds`, it ends by itself after so long."""
    before = _lock(conn, control, name)
    _replace(conn, control, name, new_pause(conn, actor, reason, seconds))
    _take_effect(conn, control, name, before, actor, "pause", pause_detail(reason, seconds))


def override(conn: Connection, queue: str, changes: dict[str, Any], actor: str, reason: str | None) -> None:
    """`changes` are fields of a `QueueRule`. They add to those that an earlier override has set."""
    before = _lock(conn, OVERRIDE, queue)
    settings = load_settings(conn)
    if changes.get("concurrency", 1) > 1 and settings.declared_rule(queue).ordered:
        raise Refused(f"queue {queue!r} is ordered, so its jobs run one at a time")
    stored = msgspec.json.encode(settings.overrides.get(queue, {}) | changes).decode()
    _replace(conn, OVERRIDE, queue, {"changes": stored, "set_at": conn.sql.now, "set_by": actor, "reason": reason})
    detail = describe_changes(changes) + (f": {reason}" if reason else "")
    _take_effect(conn, OVERRIDE, queue, before, actor, "set", detail)


def lift(conn: Connection, control: Control, name: str, actor: str) -> bool:
    """Ends a pause or an override. Returns False if there was none."""
    if (before := _lock(conn, control, name)) is None:
        return False
    _replace(conn, control, name, None)
    _take_effect(conn, control, name, before, actor, control.undoing)
    return True


def put_back(conn: Connection, note: Setting) -> None:
    """Undoes an operator's change, unless there has been another since."""
    control = CONTROLS[note.kind]
    current = _lock(conn, control, note.name)
    _replace(conn, control, note.name, note.to_put_back(current, rows.now(conn)))
    apply_settings(conn, control.queues(note.name))


def snooze(conn: Connection, claim: Claim, seconds: float) -> None:
    """Pauses the job's queue, or else its name. It never shortens a pause. The caller settles the queue."""
    control, name = (NAME_PAUSE, claim.name) if claim.queue is None else (QUEUE_PAUSE, claim.queue)
    until, before = rows.now(conn) + round(seconds * SECOND), _lock(conn, control, name)
    if before is None or (before["paused_until"] is not None and before["paused_until"] < until):
        row = before or new_pause(conn, f"job {claim.id}", "it snoozed", seconds)
        _replace(conn, control, name, row | {"paused_until": until})


def new_pause(conn: Connection, actor: str, reason: str | None, seconds: float | None) -> Row:
    """Returns the columns of a pause that begins now. A schedule's row has the same ones."""
    now = rows.now(conn)
    until = None if seconds is None else now + round(seconds * SECOND)
    return {"paused_at": now, "paused_by": actor, "pause_reason": reason, "paused_until": until}


def pause_detail(reason: str | None, seconds: float | None) -> str | None:
    """Returns what the action log says of a pause."""
    return reason if seconds is None else f"for {brief(seconds)}" + (f": {reason}" if reason else "")


def end_passed(conn: Connection, now: int, upkeep: Upkeep) -> None:
    """Ends the pauses whose time is up. The next poll learns of that as of any other change of the settings."""
    queues = list(conn.execute(select(queue_pauses.c.queue).where(queue_pauses.c.paused_until <= now)).scalars())
    announce_change(conn, queues)
    for table in (queue_pauses, name_pauses):
        conn.execute(delete(table).where(table.c.paused_until <= now))
    upkeep.changed.update(queues)
    upkeep.has_more = True


# --- Reading


class Pauses(NamedTuple):
    """What a worker must know of the pauses in order to claim. A paused queue has no ready jobs to claim."""

    version: int = -1  # The version of the queues' settings when these were read.
    names: frozenset[str] = frozenset()
    next_end: int | None = None


def load(conn: Connection, version: int) -> Pauses:
    names = dict(conn.execute(select(name_pauses.c.name, name_pauses.c.paused_until)).all())
    ends = [conn.scalar(select(func.min(queue_pauses.c.paused_until))), *names.values()]
    here = with_boot_runs(names, [socket.gethostname()])
    return Pauses(version, frozenset(here), min(filter(None, ends), default=None))


def with_boot_runs(paused: Mapping[str, T], hosts: Collection[str]) -> dict[str, T]:
    """Lets the pause of a command also cover its @reboot runs on these hosts, which have names of their own."""
    commands = [name for name in paused if name.startswith(COMMAND_PREFIX)]
    return {**{name_on_host(name, host): paused[name] for name in commands for host in hosts}, **paused}


def pauses(conn: Connection, control: Control) -> dict[str, Pause]:
    stored = conn.execute(select(control.key.table, conn.sql.now.label("read_at")))
    return {row[0]: found for row in stored if (found := rows.to_pause(row, row.read_at))}


def overrides(conn: Connection) -> dict[str, Override]:
    return {
        row.queue: Override(_as_given(row.changes), row.set_by, from_micros(row.set_at), row.reason)
        for row in conn.execute(select(queue_overrides))
    }


def in_words(changes: str) -> str:
    return describe_changes(_as_given(changes))


def _as_given(changes: str) -> dict[str, Any]:
    return {name: None if value == UNLIMITED else value for name, value in msgspec.json.decode(changes).items()}
