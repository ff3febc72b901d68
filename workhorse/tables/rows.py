"""Helps to turn the rows of any table into records, and reads the database's clock."""

from datetime import datetime
from typing import Any, TypeVar

import msgspec
from sqlalchemy import select

from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.records import Pause
from workhorse.model.times import from_micros

_NO_COLUMN: Any = object()

Record = TypeVar("Record", bound=msgspec.Struct)


def _now(sql: Dialect) -> Any:
    return select(sql.now)


def now(conn: Connection) -> int:
    return int(conn.rows(_now)[0][0])


def instant(micros: int | None) -> datetime | None:
    return None if micros is None else from_micros(micros)


def to_record(kind: type[Record], row: Any, **fields: Any) -> Record:
    """Returns a record. A field that is not given comes from the column of its name, as a datetime if it is a time.

    One with no column keeps its default.
    """
    for name in kind.__struct_fields__:
        if name not in fields and (value := getattr(row, name, _NO_COLUMN)) is not _NO_COLUMN:
            fields[name] = instant(value) if name.endswith("_at") else value
    return kind(**fields)


def to_pause(row: Any, now: int) -> Pause | None:
    """A pause whose time is up is over, even if no worker has removed it from the row yet."""
    if row.paused_at is None or (row.paused_until is not None and row.paused_until <= now):
        return None
    return Pause(row.paused_by, from_micros(row.paused_at), row.pause_reason, instant(row.paused_until))
