"""Which job code the workers have run, and when it changed."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, case, delete, insert, select, update

from workhorse.db.connection import Connection
from workhorse.history.records import Deploy
from workhorse.model.applications import Application
from workhorse.model.settings import FOREVER
from workhorse.model.text import MAX_NAME, storable
from workhorse.model.times import MINUTE, SECOND, from_micros, to_micros
from workhorse.tables import rows
from workhorse.tables.schema import const, deploys

row = deploys.c

_ROLLOUT = 10 * MINUTE  # Old workers may go on for about so long after a deploy.
_GONE_AFTER = 90 * 24 * 60 * MINUTE  # For an application that has set no limit to how long its jobs are kept.
_MOST_LISTED = 1_000


class Code(msgspec.Struct, frozen=True):
    """What a worker runs."""

    application: str | None
    release: str | None
    checksums: Mapping[str, int]  # By job name.

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="deterministic")).hexdigest()

    @property
    def owner(self) -> Application:
        return Application(self.application, frozenset(self.checksums))

    def contradicts(self, other: "Code") -> bool:
        """Whether they differ by more than which of an application's jobs each has imported."""
        differs = (other.checksums.get(name, checksum) != checksum for name, checksum in self.checksums.items())
        return self.release != other.release or any(differs)


def note_start(conn: Connection, ours: Code, gone_after: float) -> None:
    """Notes a deploy if this code is new, or comes back after it was replaced. Call `outages.note_start` first.

    That takes the lock which keeps workers that start together from noting the same deploy.
    """
    now, digest = rows.now(conn), ours.digest
    latest = conn.execute(select(deploys).where(row.is_latest == 1).order_by(row.id.desc())).all()
    if any(one.digest == digest for one in latest):
        return
    before = next((one for one in latest if ours.owner.is_release_of(_code(one).owner)), None)
    seen_at = conn.scalar(select(row.seen_at).where(row.digest == digest).order_by(row.id.desc()).limit(1))
    if before and seen_at is not None:
        is_still_in_use = seen_at > before.started_at and now - seen_at < gone_after * SECOND
        if is_still_in_use or not ours.contradicts(_code(before)):
            return
    if before:
        conn.execute(update(deploys).where(row.id == before.id).values(is_latest=0))
    _insert(conn, ours, now, is_first=before is None, is_latest=True)


def note_in_use(conn: Connection, digest: str) -> None:
    conn.execute(update(deploys).where(row.digest == digest).values(seen_at=conn.sql.now))


def note_keep_finished(conn: Connection, digest: str, seconds: float) -> None:
    conn.execute(update(deploys).where(row.digest == digest).values(keep_finished=round(seconds * SECOND)))


def keep_finished_values(conn: Connection) -> set[float]:
    """Returns the setting of each application's latest code, so that its jobs are kept while its workers are down."""
    query = select(row.keep_finished).where(row.is_latest == 1, row.keep_finished.is_not(None), ~_is_gone(conn))
    return {micros / SECOND for micros in conn.execute(query).scalars()}


def _is_gone(conn: Connection) -> ColumnElement[bool]:
    """Whether an application has not run for longer than it keeps its jobs, so that none is left to protect."""
    has_a_limit = row.keep_finished.between(1, round(FOREVER * SECOND) - 1)
    return row.seen_at + case((has_a_limit, row.keep_finished), else_=const(_GONE_AFTER)) < conn.sql.now


def add_past(conn: Connection, deploy: Deploy, job_names: Collection[str]) -> None:
    code = Code(deploy.application, deploy.release, dict.fromkeys(job_names, 0))
    _insert(conn, code, to_micros(deploy.at), is_first=False, is_latest=False)


def _insert(conn: Connection, code: Code, at: int, *, is_first: bool, is_latest: bool) -> None:
    values = {"started_at": at, "seen_at": at, "is_first": int(is_first), "is_latest": int(is_latest)}
    names = {"application": code.application, "release_name": code.release and storable(code.release, MAX_NAME)}
    text = msgspec.json.encode(code).decode()
    conn.execute(insert(deploys).values(digest=code.digest, code=text, **values, **names))


def _code(found: Any) -> Code:
    try:
        return msgspec.json.decode(found.code, type=Code)
    except msgspec.MsgspecError:
        return Code(None, None, {})  # It was changed by hand, and belongs to no one.


def at_start_of(conn: Connection, name: str, calm_until: int, slow_since: int) -> int | None:
    """Returns the id of the deploy of this job name that is nearest to the start of its slowdown."""
    window = row.started_at.between(min(calm_until, slow_since) - _ROLLOUT, slow_since + MINUTE // 2)
    near = select(row.id, row.started_at, row.code).where(row.is_first == 0, window).order_by(row.id.desc()).limit(50)
    distances = {one.id: abs(one.started_at - slow_since) for one in conn.execute(near) if name in _code(one).checksums}
    return min(distances, key=distances.__getitem__, default=None)


def first_start(conn: Connection) -> int | None:
    """Returns when the very first worker started: 0 if that is no longer known, and None if none has."""
    first = conn.execute(select(row.started_at, row.is_first).order_by(row.started_at).limit(1)).first()
    return None if first is None else int(first.started_at) if first.is_first else 0


def between(conn: Connection, start: int, end: int) -> list[Deploy]:
    """Oldest first."""
    return list(_records(conn, row.started_at.between(start, end)).values())[::-1]


def by_id(conn: Connection, ids: Collection[int]) -> dict[int, Deploy]:
    return _records(conn, row.id.in_(sorted(ids))) if ids else {}


def _records(conn: Connection, where: ColumnElement[bool]) -> dict[int, Deploy]:
    query = select(row.id, row.started_at, row.release_name, row.application).where(row.is_first == 0, where)
    found = conn.execute(query.order_by(row.started_at.desc()).limit(_MOST_LISTED))
    return {id: Deploy(from_micros(at), release, application) for id, at, release, application in found}


def prune(conn: Connection, before: int) -> None:
    conn.execute(delete(deploys).where(row.seen_at < before, (row.is_latest == 0) | _is_gone(conn)))
