"""The table of alerts: what each target has been told, which messages wait for it, and why it cannot be reached.

The workers of version 0.2 use these rows too, so their keys and fields are fixed. A key is a word, the target's id and
perhaps more, joined by "-". Times are the database's, in microseconds.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec
from sqlalchemy import delete, select

from workhorse.alerts.targets import CALLBACKS
from workhorse.core.liveness import leases
from workhorse.db.connection import Connection
from workhorse.model.times import SECOND
from workhorse.problems.kinds import Problem
from workhorse.tables import rows
from workhorse.tables.schema import alerts

MOST_WAITING = 1_000  # For each target.
_KEPT_FOR = 7 * 86_400 * SECOND
_KEYS_PER_STATEMENT = 500

# Version 0.2 announces the end of each problem that it does not find, so alerts of other kinds are hidden from it.
_KINDS_OF_0_2 = frozenset(
    """stuck write_lock blocked held not_polling boot_failed unserved schedule_failing schedule_hung schedule_late
    schedule_ahead schedule_silent schedule_damaged no_worker alert_failing heartbeat_failing lock_wait backlog
    batch_held crash failures expiries worker_stalled worker_dead locked_long overrunning running_long abandoned
    slowdown old_transaction schedule_missed schedule_conflict queue_paused name_paused schedule_paused notifier_down
    no_cleanup""".split()  # noqa: SIM905
)

_Row = TypeVar("_Row")


class Entry(msgspec.Struct, frozen=True):
    """An open alert: one problem for one target, from when it is seen until its end is posted."""

    problem: Problem
    target: str = CALLBACKS.id
    is_announced: bool = True  # Its beginning has been posted.
    is_held_back: bool = False  # It is announced only if it outlasts a restart, or the recovery from an outage.
    at: int = 0  # When it was last announced, or else first seen. Version 0.2 does not say.
    gone_at: int | None = None  # Since when the problem has stayed away.
    is_hidden: bool = False  # From version 0.2, which has announced its end although it goes on.

    @property
    def key(self) -> str:
        digest = hashlib.sha256(self.problem.key.encode()).hexdigest()
        if self.is_hidden or self.is_held_back or self.problem.kind not in _KINDS_OF_0_2:
            return f"open-{self.target}-{digest[:32]}"
        return digest if self.target == CALLBACKS.id else f"told-{self.target}-{digest[:32]}"


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    topic: str  # The messages of one topic are delivered in order.
    title: str
    body: str
    tone: str  # One of Apprise's types: "info", "success", "warning" or "failure".
    # Callbacks get these in place of a text. The job is read when it is sent: its arguments must not outlast its row.
    problem: Problem | None = None
    job_id: int | None = None


class Trouble(msgspec.Struct, frozen=True):
    """Why a target cannot be reached."""

    target: str
    kind: str  # Of the problem that this is.
    label: str
    reason: str
    first_at: int = 0
    last_at: int = 0


class Change(msgspec.Struct, frozen=True):
    """Replaces an alert, and posts a message to its target."""

    old: Entry | None
    new: Entry | None
    message: Message | None = None


def open_alerts(conn: Connection) -> list[Entry]:
    """Version 0.2 may announce a problem that is held back here. Its entry then comes later, and counts."""
    found = _read(conn, [key for key in _keys(conn) if not key.startswith(("post-", "down-"))], Entry)
    return sorted(found, key=lambda one: not one.is_held_back)


def entries(conn: Connection) -> dict[str, Entry]:
    """Returns, by their key, the problems that some target has been told of, and that have not gone."""
    return {one.problem.key: one for one in open_alerts(conn) if not one.is_held_back and one.gone_at is None}


def apply(conn: Connection, changes: Sequence[Change]) -> bool:
    """Makes the changes that no other process has overtaken. Returns False if another is at work."""
    token = secrets.randbits(62)
    # Version 0.2 takes one of these leases for its callbacks, and the other for its addresses.
    if is_mine := all(leases.take(conn, name, token, 60) for name in ("alert_lease", "outbox_lease")):
        stored, outbox = {(one.target, one.problem.key): one for one in open_alerts(conn)}, _Outbox(conn)
        for change in changes:
            alert = change.old or change.new
            if alert is None or stored.get((alert.target, alert.problem.key)) != change.old:
                continue
            if change.message and not outbox.post(alert.target, change.message):
                continue  # It comes up again at the next look.
            if change.old:
                remove(conn, change.old.key)
            if new := change.new:  # A job's arguments must not outlast its row.
                remove(conn, new.key)  # A damaged row may be there.
                _add(
                    conn, new.key, msgspec.structs.replace(new, problem=msgspec.structs.replace(new.problem, job=None))
                )
    leases.release(conn, token)
    return is_mine


class _Outbox:
    def __init__(self, conn: Connection) -> None:
        self._conn, self._waiting, self._time = conn, waiting(conn), rows.now(conn)

    def post(self, target: str, message: Message) -> bool:
        if has_room := len(keys := self._waiting.setdefault(target, [])) < MOST_WAITING:
            self._time += 1
            keys.append(f"post-{target}-{self._time:017}-{secrets.token_hex(4)}")
            _add(self._conn, keys[-1], message)
        return has_room


def post(conn: Connection, messages: Iterable[tuple[str, Message]]) -> int:
    """Adds messages, each for a target's id. Returns how many found no room."""
    outbox = _Outbox(conn)
    return sum(not outbox.post(target, message) for target, message in messages)


def waiting(conn: Connection) -> dict[str, list[str]]:
    """Returns the keys of the waiting messages by target, oldest first."""
    found: dict[str, list[str]] = {}
    for key in _keys(conn, "post-"):
        found.setdefault(key.split("-")[1], []).append(key)
    return found


def message(conn: Connection, key: str) -> Message | None:
    return next(iter(_read(conn, [key], Message)), None)


def remove(conn: Connection, key: str) -> None:
    conn.execute(delete(alerts).where(alerts.c.digest == key))


def remove_old(conn: Connection) -> int:
    """Drops the messages that nobody has taken in a week, as for a target that is gone. Returns their number."""
    before = rows.now(conn) - _KEPT_FOR
    old = [key for key in _keys(conn, "post-") if int(key.split("-")[2]) < before]
    for key in old:
        remove(conn, key)
    return len(old)


def troubles(conn: Connection) -> dict[str, Trouble]:
    return {trouble.target: trouble for trouble in _read(conn, _keys(conn, "down-"), Trouble)}


def note_down(conn: Connection, trouble: Trouble) -> None:
    now, before = rows.now(conn), troubles(conn).get(trouble.target)
    note_up(conn, trouble.target)
    timed = msgspec.structs.replace(trouble, first_at=before.first_at if before else now, last_at=now)
    _add(conn, f"down-{trouble.target}", timed)


def note_up(conn: Connection, target: str) -> None:
    remove(conn, f"down-{target}")


def _keys(conn: Connection, start: str = "") -> list[str]:
    return sorted(key for key in conn.execute(select(alerts.c.digest)).scalars() if key.startswith(start))


def _read(conn: Connection, keys: Sequence[str], kind: type[_Row]) -> list[_Row]:
    found = []
    for first in range(0, len(keys), _KEYS_PER_STATEMENT):
        query = select(alerts.c.problem).where(alerts.c.digest.in_(keys[first : first + _KEYS_PER_STATEMENT]))
        for text in conn.execute(query).scalars():
            with contextlib.suppress(msgspec.DecodeError):  # The problem of a damaged alert is announced anew.
                found.append(msgspec.json.decode(text, type=kind))
    return found


def _add(conn: Connection, key: str, row: msgspec.Struct) -> None:
    conn.execute(conn.sql.insert_if_absent(alerts), {"digest": key, "problem": msgspec.json.encode(row).decode()})
