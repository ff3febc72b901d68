"""The messages that wait for each target of `alert_to`, what it has been told, and why it cannot be reached.

These share the table of alerts. A row's key is its kind, its target's id and perhaps more, joined by "-".
"""

import contextlib
import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec
from sqlalchemy import delete, select

from workhorse.db.connection import Connection
from workhorse.model.times import SECOND
from workhorse.problems.kinds import Problem
from workhorse.tables import rows
from workhorse.tables.schema import alerts

MOST_WAITING = 1_000  # For each target.
_KEPT_FOR = 7 * 86_400 * SECOND

_Row = TypeVar("_Row")


class Message(msgspec.Struct, frozen=True):
    topic: str  # The messages of one topic are delivered in order.
    title: str
    body: str
    tone: str  # One of Apprise's types: "info", "success", "warning" or "failure".


class Told(msgspec.Struct, frozen=True):
    target: str
    problem: Problem


class Trouble(msgspec.Struct, frozen=True):
    """Why a target cannot be reached. The times are the database's, in microseconds."""

    target: str
    kind: str  # Of the problem that this is.
    label: str
    reason: str
    first_at: int = 0
    last_at: int = 0


def told(conn: Connection) -> list[Told]:
    """Returns the problems whose beginning has been posted, and whose end has not."""
    return _read(conn, "told-%", Told)


def post_changes(conn: Connection, changes: Sequence[tuple[Told, Message]]) -> None:
    """Posts beginnings and ends. One that finds no room is not noted, so it comes up again."""
    for (change, _), is_posted in zip(changes, post(conn, [(one.target, text) for one, text in changes]), strict=True):
        key = f"told-{change.target}-{hashlib.sha256(change.problem.key.encode()).hexdigest()[:32]}"
        if is_posted and change.problem.ended:
            remove(conn, key)
        elif is_posted:  # A job's arguments must not outlast its row.
            _add(conn, key, Told(change.target, msgspec.structs.replace(change.problem, job=None)))


def post(conn: Connection, messages: Iterable[tuple[str, Message]]) -> list[bool]:
    """Adds messages, each for a target's id. Returns whether each found room."""
    counts, now = Counter(_target_of(key) for key in _keys(conn)), rows.now(conn)
    posted: list[bool] = []
    for target, message in messages:
        counts[target] += 1
        posted.append(counts[target] <= MOST_WAITING)
        if posted[-1]:
            _add(conn, f"post-{target}-{now + len(posted):017}-{secrets.token_hex(4)}", message)
    return posted


def waiting(conn: Connection) -> dict[str, list[str]]:
    """Returns the keys of the waiting messages by target, oldest first."""
    found: dict[str, list[str]] = {}
    for key in sorted(_keys(conn)):
        found.setdefault(_target_of(key), []).append(key)
    return found


def message(conn: Connection, key: str) -> Message | None:
    return next(iter(_read(conn, key, Message)), None)


def remove(conn: Connection, key: str) -> None:
    conn.execute(delete(alerts).where(alerts.c.digest == key))


def remove_old(conn: Connection) -> int:
    """Drops the messages that nobody has taken in a week, as for a target that is gone. Returns their number."""
    before = rows.now(conn) - _KEPT_FOR
    old = [key for key in sorted(_keys(conn)) if int(key.split("-")[2]) < before]
    for key in old:
        remove(conn, key)
    return len(old)


def troubles(conn: Connection) -> dict[str, Trouble]:
    return {trouble.target: trouble for trouble in _read(conn, "down-%", Trouble)}


def note_down(conn: Connection, trouble: Trouble) -> None:
    now, before = rows.now(conn), troubles(conn).get(trouble.target)
    note_up(conn, trouble.target)
    timed = msgspec.structs.replace(trouble, first_at=before.first_at if before else now, last_at=now)
    _add(conn, f"down-{trouble.target}", timed)


def note_up(conn: Connection, target: str) -> None:
    remove(conn, f"down-{target}")


def _keys(conn: Connection) -> Sequence[str]:
    return conn.execute(select(alerts.c.digest).where(alerts.c.digest.like("post-%"))).scalars().all()


def _target_of(key: str) -> str:
    return key.split("-")[1]


def _read(conn: Connection, pattern: str, kind: type[_Row]) -> list[_Row]:
    found = []
    for text in conn.execute(select(alerts.c.problem).where(alerts.c.digest.like(pattern))).scalars():
        with contextlib.suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(text, type=kind))
    return found


def _add(conn: Connection, key: str, row: msgspec.Struct) -> None:
    conn.execute(conn.sql.insert_if_absent(alerts), {"digest": key, "problem": msgspec.json.encode(row).decode()})
