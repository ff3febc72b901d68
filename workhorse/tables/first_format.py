"""Converts the rows that version 0.1 stored, so that no other code needs to know how it read them."""

from contextlib import suppress
from typing import Any

import msgspec
from sqlalchemy import select, update

from workhorse.db.connection import Connection
from workhorse.model.errors import InvalidInput
from workhorse.model.times import SECOND, from_micros, to_micros
from workhorse.schedules.declaration import ScheduleDeclaration
from workhorse.tables.schema import const, queue_rules, schedules

_SAME_OFFSET = {"EST": "Etc/GMT+5", "MST": "Etc/GMT+7"}


def owners_of_rules() -> Any:
    """Returns the statement that gives each queue rule its owner. Version 0.1 noted only that owner's job names."""
    rule = queue_rules.c
    owners = const('[{"name":null,"job_names":').concat(rule.declared_with).concat(const("}]"))
    return update(queue_rules).where(rule.declared_by.is_(None)).values(declared_by=owners)


def convert_schedules(conn: Connection) -> None:
    """It uses only the columns of revision 0, and changes nothing when it runs again."""
    row = schedules.c
    stored = select(row.name, row.declaration, row.next_at, row.carried).order_by(row.name)
    for key in [found.name for found in conn.execute(stored) if _changes(found)]:
        for found in conn.execute(stored.where(row.name == key).with_for_update()).all():
            if changes := _changes(found):
                conn.execute(update(schedules).where(row.name == key).values(changes))


def _changes(found: Any) -> dict[str, Any]:
    with suppress(msgspec.MsgspecError, InvalidInput):  # Such a row stays as it is, and shows as damaged.
        declared = msgspec.json.decode(found.declaration, type=ScheduleDeclaration)
        try:
            return _without_stale_occurrences(declared, found)
        except InvalidInput:
            return {"declaration": msgspec.json.encode(_respelled(declared)).decode()}
    return {}


def _without_stale_occurrences(declared: ScheduleDeclaration, found: Any) -> dict[str, Any]:
    """Version 0.1 was content with either day field, even if one began with a star, so it stored days too many."""
    calendar, days = declared.calendar, (declared.cron or "").split()[-3::2]
    if calendar is None or {"*", "?"} & set(days) or not any(field.startswith("*") for field in days):
        return {}

    def first_from(moment: int) -> int:
        return to_micros(calendar.after(from_micros(moment - SECOND)))

    stored = msgspec.json.decode(found.carried, type=list[int])
    next_at, carried = first_from(found.next_at), [one for one in stored if first_from(one) == one]
    if (next_at, carried) == (found.next_at, stored):
        return {}
    return {"next_at": next_at, "due_at": min([next_at, *carried]), "carried": msgspec.json.encode(carried).decode()}


def _respelled(declared: ScheduleDeclaration) -> ScheduleDeclaration:
    """Rewrites an expression or zone that is refused today, such as `*/90`, as one that fires at the same times."""
    from workhorse.schedules.cron_fields import DAY, FIELDS, WEEKDAY

    words = (declared.cron or "").split()
    for place, field in enumerate(FIELDS[-len(words) :] if len(words) > 1 else ()):
        items = []
        for item in words[place].split(","):
            span, _, step = item.partition("/")
            if step.isdigit() and int(step) > field.size:
                item = str(field.low) if span == "*" else span.partition("-")[0]
            items.append(item)
        word = ",".join(items).replace("?", "*")
        if field in (DAY, WEEKDAY) and word != "*":  # With a range for its star, either day field is still enough.
            word = word.replace("*", f"{field.low}-{field.low + field.size - 1}")
        words[place] = word
    timezone = _SAME_OFFSET.get(declared.timezone, declared.timezone)
    return msgspec.structs.replace(declared, cron=" ".join(words), timezone=timezone)
