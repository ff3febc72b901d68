"""Setting and removing schedules that no code declares.

`put` and `remove` run in users' transactions. They return a refusal instead of raising it, since a job's transaction
repeats its writes after a rollback, when nobody is there to catch one.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from sqlalchemy import delete

from workhorse.core import action_log
from workhorse.db.connection import Connection
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.options import CommonOptions, JobOptions
from workhorse.model.times import Duration, from_micros
from workhorse.schedules import declaration, make_ups, schedule_rows
from workhorse.schedules.declaration import ScheduleDeclaration
from workhorse.schedules.schedule_rows import row
from workhorse.tables import rows
from workhorse.tables.schema import schedules

_TIMING = ("cron", "every", "timezone", "stored_dst_gap", "has_default_dst_gap")


def is_declared(key: str) -> Refused:
    remedy = "change it there. Once it is removed there, `workhorse schedules forget` frees its key"
    return Refused(f"schedule {key!r} is declared in code or in a settings file: {remedy}")


def checked(new: ScheduleDeclaration, options: Mapping[str, Any]) -> ScheduleDeclaration:
    """Returns the declaration as it is stored. `options` are those that it was made with."""
    if new.is_at_boot:
        raise InvalidInput("@reboot works only for a schedule that is declared")
    if options.get("alert_to") is not None:
        raise InvalidInput("alert_to is never stored in the database, so give it to Workhorse() or the settings file")
    return msgspec.structs.replace(new, own_options=tuple(sorted(options.keys() & CommonOptions.__annotations__)))


def put(conn: Connection, key: str, new: ScheduleDeclaration) -> bool | Refused:
    now, found = rows.now(conn), None
    while found is None:  # Another transaction may remove it between the two statements.
        # The insert comes first. On MySQL, two callers that had each locked a missing row would deadlock.
        schedule_rows.add_if_absent(conn, key, new, now, at_run_time=True)
        found = next(schedule_rows.lock(conn, [key], wait=True), None)
    if not found.set_at_run_time:
        return is_declared(key)
    found.redeclare(conn, new, from_micros(now))
    return True


def remove(conn: Connection, key: str) -> bool | Refused:
    if not conn.execute(delete(schedules).where(row.name == key, row.look_at.is_not(None))).rowcount:
        declared = schedule_rows.some(conn, [key])  # An old snapshot may still show one that another has removed.
        return is_declared(key) if declared and not declared[0].set_at_run_time else False
    if make_ups.get(conn, [key]):  # On MySQL, deleting nothing would lock out the rows of other schedules.
        make_ups.clear(conn, key)
    return True


def set_time(
    conn: Connection, key: str, cron: str | None, every: Duration | None, timezone: str | None, actor: str
) -> None:
    from workhorse.schedules import cron_fields  # Applications that only enqueue do not pay for croniter.

    found = schedule_rows.lock_one(conn, key)
    if not found.set_at_run_time:
        raise is_declared(key)
    found.refuse_if_damaged()
    old = found.declaration
    given: dict[str, Any] = {"cron": cron, "every": every}
    if cron is None and every is None:
        given = {"cron": old.cron, "every": old.every}
    if old.cron and not old.has_default_dst_gap:
        given["dst_gap"] = old.dst_gap
    if timezone is None and not (cron and cron_fields.split(cron)[1]):
        timezone = old.timezone
    timed = checked(declaration.declare(old.job, old.arguments, JobOptions(), given | {"timezone": timezone}), {})
    new = msgspec.structs.replace(old, **{name: getattr(timed, name) for name in _TIMING})
    found.redeclare(conn, new, from_micros(rows.now(conn)))
    action_log.add(conn, actor, "set", f"schedule {key}", f"{new.expression} {new.timezone}")
