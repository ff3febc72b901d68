"""From rows to records."""

from datetime import datetime
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Select, func, select

from workhorse.core.expressions import as_stored, job
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model import meta
from workhorse.model.records import Job, Pause
from workhorse.model.states import HELD, state_of
from workhorse.model.times import SECOND, from_micros
from workhorse.tables.schema import const, jobs

_ARGUMENTS_IN_A_LISTING = 2_000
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


def _seconds(micros: int | None) -> float | None:
    return None if micros is None else micros / SECOND


def select_jobs(*, whole: bool = False) -> Select[Any]:
    start = func.substr(job.arguments, const(1), const(_ARGUMENTS_IN_A_LISTING), type_=job.arguments.type)
    return select(
        *(column for column in jobs.c if column.name not in ("arguments", "meta")),
        as_stored(job.meta).label("meta"),
        as_stored(job.arguments if whole else start).label("given"),
    )


def to_job(row: Any) -> Job:
    try:
        arguments = msgspec.json.decode(row.given, type=dict)
    except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
        arguments = None
    return to_record(
        Job,
        row,
        state=state_of(row.phase),
        arguments=arguments,
        meta=meta.decode(row.meta),
        result=None,
        progress=None,
        will_retry=False,
        timeout=_seconds(row.timeout),
        max_lateness=_seconds(row.max_lateness),
        occurrence=instant(row.occurrence),
        worker_id=row.sort_key if row.phase in HELD else None,
    )


def to_pause(row: Any, now: int) -> Pause | None:
    """A pause whose time is up is over, even if no worker has removed it from the row yet."""
    if row.paused_at is None or (row.paused_until is not None and row.paused_until <= now):
        return None
    return Pause(row.paused_by, from_micros(row.paused_at), row.pause_reason, instant(row.paused_until))
