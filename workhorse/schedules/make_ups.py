"""Occurrences that an operator has asked for, and that wait for their turn. Hold the schedule's lock to change them."""

from datetime import datetime
from typing import NamedTuple

import msgspec
from sqlalchemy import delete, insert, select

from workhorse.db.connection import Connection
from workhorse.tables.schema import make_ups

row = make_ups.c


class Owed(NamedTuple):
    occurrences: list[datetime]
    since: datetime  # The first of the whole range.
    is_next: bool = False  # Whether one of these runs next. They take turns with the regular runs.


def get(conn: Connection, keys: list[str]) -> dict[str, Owed]:
    found = {}
    for key, is_next, text in conn.execute(select(make_ups).where(row.schedule.in_(keys))).all():
        try:
            since, *occurrences = msgspec.json.decode(text, type=list[datetime])
            found[key] = Owed(occurrences, since, bool(is_next))
        except (msgspec.MsgspecError, ValueError):
            clear(conn, key)  # It was changed by hand, and would keep the schedule due for ever.
    return found


def save(conn: Connection, key: str, owed: Owed) -> None:
    clear(conn, key)
    if owed.occurrences:
        text = msgspec.json.encode([owed.since, *owed.occurrences]).decode()
        conn.execute(insert(make_ups).values(schedule=key, is_next=int(owed.is_next), occurrences=text))


def clear(conn: Connection, key: str) -> None:
    conn.execute(delete(make_ups).where(row.schedule == key))
