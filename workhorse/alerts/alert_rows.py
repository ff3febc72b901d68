"""Which problems have been announced."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping, Sequence

import msgspec
from sqlalchemy import delete, select

from workhorse.alerts import outbox
from workhorse.db.connection import Connection
from workhorse.model.times import SECOND
from workhorse.problems.kinds import Problem
from workhorse.tables import rows
from workhorse.tables.schema import alerts, meta

_SIGHTING = "seen "


class Failure(msgspec.Struct, frozen=True):
    """Why an alert does not get through. The times are the database's, in microseconds."""

    reason: str
    first_at: int
    last_at: int


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A problem whose end has not been announced, and perhaps not its beginning either."""

    problem: Problem
    is_announced: bool
    failure: Failure | None = None


def entries(conn: Connection) -> dict[str, Entry]:
    """Returns what the callbacks or any target of `alert_to` know of, by the problem's key."""
    return {one.problem.key: Entry(one.problem, True) for one in outbox.told(conn)} | for_callbacks(conn)


def for_callbacks(conn: Connection) -> dict[str, Entry]:
    """Returns what the callbacks know of. The rows whose key has a "-" are those of outbox.py."""
    found = []
    for text in conn.execute(select(alerts.c.problem).where(alerts.c.digest.not_like("%-%"))).scalars():
        with contextlib.suppress(msgspec.DecodeError):  # A damaged entry's problem is announced anew.
            found.append(msgspec.json.decode(text, type=Entry))
    return {entry.problem.key: entry for entry in found}


def sightings(conn: Connection) -> dict[str, float]:
    """Returns the age in seconds of each problem that must last before it is announced, by its `sighting_of`."""
    query = select(meta.c.name, conn.sql.now - meta.c.amount).where(meta.c.name.like(f"{_SIGHTING}%"))
    return {name: abs(age) / SECOND for name, age in conn.execute(query)}


def sighting_of(problem: Problem) -> str:
    return _SIGHTING + _digest(problem)


def note_sightings(conn: Connection, new: Collection[str], over: Collection[str]) -> None:
    for name in sorted(new):
        conn.execute(conn.sql.insert_if_absent(meta).inline().values(name=name, amount=conn.sql.now))
    for name in sorted(over):
        conn.execute(delete(meta).where(meta.c.name == name))


def note_owed(conn: Connection, problems: Sequence[Problem]) -> None:
    """Stores new problems, so that they are announced even if they end before an alert gets through."""
    for problem in problems:
        _add(conn, Entry(problem, is_announced=False))


def note_delivered(conn: Connection, problem: Problem) -> None:
    _remove(conn, problem)
    if not problem.ended:
        _add(conn, Entry(problem, is_announced=True))


def note_failed(conn: Connection, reasons: Mapping[str, str]) -> None:
    """`reasons` says, by the key of each problem, why its alert did not get through."""
    now = rows.now(conn)
    for key, entry in for_callbacks(conn).items():
        if key in reasons:
            failure = Failure(reasons[key], entry.failure.first_at if entry.failure else now, now)
            _remove(conn, entry.problem)
            _add(conn, msgspec.structs.replace(entry, failure=failure))


def _remove(conn: Connection, problem: Problem) -> None:
    conn.execute(delete(alerts).where(alerts.c.digest == _digest(problem)))


def _add(conn: Connection, entry: Entry) -> None:
    problem = msgspec.structs.replace(entry.problem, job=None)  # A job's arguments must not outlast its row.
    text = msgspec.json.encode(msgspec.structs.replace(entry, problem=problem)).decode()
    conn.execute(conn.sql.insert_if_absent(alerts), {"digest": _digest(problem), "problem": text})


def _digest(problem: Problem) -> str:
    return hashlib.sha256(problem.key.encode()).hexdigest()
