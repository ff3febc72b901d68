"""Schedule rows. Every change happens under the row's lock, so an occurrence becomes a job exactly once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import Select, case, delete, func, select, update

from workhorse.core.expressions import job
from workhorse.db.connection import Connection, batches
from workhorse.model.errors import InvalidInput, NotFound, Refused
from workhorse.model.records import Schedule
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, HELD, SUCCEEDED
from workhorse.model.text import MAX_SUMMARY, storable, unknown
from workhorse.model.times import MINUTE, from_micros, to_micros
from workhorse.schedules import catch_up, make_ups, past_runs
from workhorse.schedules.catch_up import Position
from workhorse.schedules.declaration import ScheduleDeclaration, blank_declaration
from workhorse.tables import rows
from workhorse.tables.schema import RUN_ENDED, RUN_OPEN, by_run, const, schedules

row = schedules.c

# Workers renew their declarations this often, so a row may be that much older than its last worker.
RENEW_EVERY = 5 * MINUTE
RETIRE_AFTER = 24 * 60 * MINUTE + 2 * RENEW_EVERY

_STATES_BY_LETTER = {state[0]: state for state in (SUCCEEDED, FAILED, EXPIRED, CANCELLED)}


@lru_cache(maxsize=4096)
def _declaration(text: str) -> ScheduleDeclaration:
    return msgspec.json.decode(text, type=ScheduleDeclaration)


def _moments(text: str) -> tuple[datetime, ...]:
    return tuple(map(from_micros, msgspec.json.decode(text, type=list[int])))


def _as_text(moments: Sequence[datetime]) -> str:
    return msgspec.json.encode([to_micros(moment) for moment in moments]).decode()


def _decoded(found: Any, *, with_calendar: bool) -> tuple[ScheduleDeclaration, Position, str | None]:
    """Returns a row's declaration and position, and why it cannot be read, so that it harms no other schedule."""
    next_at = from_micros(found.next_at)
    try:
        declaration = _declaration(found.declaration)
        carried, spent = _moments(found.carried), _moments(found.spent)
        if with_calendar and not (declaration.calendar or declaration.every or declaration.is_at_boot):
            raise InvalidInput("it has neither cron nor every")
    except (msgspec.MsgspecError, InvalidInput) as error:
        return blank_declaration(), Position(next_at), storable(str(error), MAX_SUMMARY)
    return declaration, Position(next_at, carried, spent), None


@dataclass
class LockedSchedule:
    key: str
    declaration: ScheduleDeclaration
    position: Position
    damage: str | None
    row: Any

    @classmethod
    def of(cls, found: Any) -> "LockedSchedule":
        return cls(found.name, *_decoded(found, with_calendar=True), found)

    def refuse_if_damaged(self) -> None:
        if self.damage:
            raise Refused(f"schedule {self.key!r} cannot be read ({self.damage}): restart a worker that declares it")

    def is_paused(self, now: datetime) -> bool:
        return rows.to_pause(self.row, to_micros(now)) is not None

    def is_busy(self, conn: Connection) -> bool:
        """Whether it has a run that is unfinished, or whose end is not counted yet."""
        return _first_run(conn, self.key, RUN_OPEN, RUN_ENDED) is not None

    def standing(self, conn: Connection, now: datetime) -> Position:
        """Like `position`, but an `every` counts from the end of its run, so nothing falls due before that."""
        if self.declaration.every and self.is_busy(conn):
            return self.position._replace(next_at=catch_up.upcoming(self.declaration, now))
        return self.position

    def plan(self, conn: Connection, now: datetime) -> catch_up.CatchUpPlan:
        self.refuse_if_damaged()
        return catch_up.plan(self.declaration, self.standing(conn, now), now)

    def save(self, conn: Connection, position: Position | None = None, **columns: Any) -> None:
        self.position = position or self.position
        conn.execute(update(schedules).where(row.name == self.key).values(**_stored(self.position), **columns))


def is_removed(found: Any) -> bool:
    """Whether its application has run without it since a worker last declared it."""
    return bool((found.undeclared_at or 0) >= found.declared_at)


def resumed_at(found: Any, now: int) -> int | None:
    """Returns when the row's latest pause ended, which may have been by itself."""
    has_run_out = found.paused_at is not None and rows.to_pause(found, now) is None
    return found.paused_until if has_run_out else found.resumed_at  # type: ignore[no-any-return]


def _stored(position: Position) -> dict[str, Any]:
    lists = {"carried": _as_text(position.carried), "spent": _as_text(position.spent)}
    return {"due_at": to_micros(position.due_at), "next_at": to_micros(position.next_at), **lists}


def lock(conn: Connection, keys: Collection[str], *, wait: bool) -> Iterator[LockedSchedule]:
    for batch in batches(sorted(keys)):
        query = select(schedules).where(row.name.in_(batch)).order_by(row.name).with_for_update(skip_locked=not wait)
        yield from map(LockedSchedule.of, conn.execute(query).all())


def lock_one(conn: Connection, key: str) -> LockedSchedule:
    for locked in lock(conn, [key], wait=True):
        return locked
    raise _not_found(conn, key)


def declare(conn: Connection, declared: Mapping[str, ScheduleDeclaration], *, rewrite: bool) -> None:
    """Add what is missing and renew the rest. With `rewrite`, ours replaces a different declaration."""
    micros = rows.now(conn)
    now, known = from_micros(micros), {locked.key: locked for locked in lock(conn, declared, wait=True)}
    for key, ours in sorted(declared.items()):
        text = {"declaration": msgspec.json.encode(ours).decode(), "is_exclusive": int(ours.waits_for_runs)}
        locked = known.get(key)
        if locked and is_removed(locked.row) and not locked.damage:
            removed_at = from_micros(locked.row.undeclared_at)
            locked.save(conn, catch_up.put_back(locked.declaration, locked.position, removed_at, now))
        if locked is None:
            first = _stored(Position(catch_up.upcoming(ours, now)))
            values = {"name": key, "created_at": micros, "declared_at": micros, **first, **text}
            conn.execute(conn.sql.insert_if_absent(schedules), values)
        elif rewrite and locked.damage:
            locked.save(conn, locked.position, **text)
        elif rewrite and locked.declaration != ours:
            locked.save(conn, catch_up.redeclared(locked.declaration, ours, locked.standing(conn, now), now), **text)
    for batch in batches(sorted(known)):
        # A `declared_at` in the future is kept, since it is the evidence that the clock has stepped back.
        conn.execute(update(schedules).where(row.name.in_(batch), row.declared_at < micros).values(declared_at=micros))


def existing(conn: Connection, keys: Collection[str]) -> set[str]:
    queries = (select(row.name).where(row.name.in_(batch)) for batch in batches(sorted(keys)))
    return {key for query in queries for key in conn.execute(query).scalars()}


def open_run(conn: Connection, key: str) -> int | None:
    return _first_run(conn, key, RUN_OPEN)


def _first_run(conn: Connection, key: str, *statuses: int) -> int | None:
    # Without the `+ 0`, a planner may find the minimum by walking through all jobs in the order of their ids.
    query = select(func.min(job.id + const(0))).where(job.run_status.in_(map(const, statuses)), job.schedule == key)
    found = conn.scalar(conn.sql.using(query, by_run))
    return None if found is None else int(found)


def refuse_overlaps(conn: Connection, to_reset: Sequence[tuple[int, str | None]]) -> dict[int, str]:
    """Returns why some jobs cannot be reset: their schedule allows one unfinished run, and the latest wins."""
    refusals: dict[int, str] = {}
    for locked in lock(conn, {key for _, key in to_reset if key}, wait=True):
        if locked.declaration.overlap != "allow":
            ids = sorted(id for id, key in to_reset if key == locked.key)
            allowed = open_run(conn, locked.key) or ids[-1]
            why = f"schedule {locked.key!r} has one unfinished job at a time, and that is job {allowed}"
            refusals |= {id: why for id in ids if id != allowed}
    return refusals


def waits_in(conn: Connection, key: str, queue: str | None) -> bool:
    """Whether the schedule's unfinished run is in this queue."""
    id = open_run(conn, key)
    return id is not None and conn.scalar(select(job.queue).where(job.id == id)) == queue


def forget(conn: Connection, key: str) -> None:
    conn.execute(delete(schedules).where(row.name == lock_one(conn, key).key))
    make_ups.clear(conn, key)


def read(conn: Connection, key: str) -> LockedSchedule:
    """Returns the schedule without locking it, for a preview."""
    for found in conn.execute(select(schedules).where(row.name == key)):
        return LockedSchedule.of(found)
    raise _not_found(conn, key)


def page(conn: Connection, after: str | None, limit: int | None, match: str | None) -> list[Schedule]:
    query = select(schedules).order_by(row.name).limit(limit)
    query = query.where(row.name > after) if after else query
    return _records(conn, query.where(row.name.icontains(match, autoescape=True)) if match else query)


def get(conn: Connection, key: str) -> Schedule:
    for record in _records(conn, select(schedules).where(row.name == key)):
        return record
    raise _not_found(conn, key)


def _not_found(conn: Connection, key: str) -> NotFound:
    return NotFound(unknown("schedule", key, conn.execute(select(row.name)).scalars()))


def _records(conn: Connection, query: Select[Any]) -> list[Schedule]:
    counts = (func.count(), func.min(job.id), func.count(case((job.phase.in_(map(const, HELD)), const(1)))))
    runs = select(job.schedule, *counts).where(job.run_status == const(RUN_OPEN))
    open_runs = {key: rest for key, *rest in conn.execute(conn.sql.using(runs, by_run).group_by(job.schedule))}
    now, found = rows.now(conn), conn.execute(query).all()
    missed = past_runs.missed_since_last_run(conn) if any(one.last_dropped for one in found) else set()
    return [_record(one, now, one.name in missed, *open_runs.get(one.name, (0, None, 0))) for one in found]


def _record(found: Any, now: int, was_missed: bool, open_runs: int, open_job_id: int | None, running: int) -> Schedule:
    # Calendars are slow to build, and only a schedule that is due, failing or written in the future needs its own.
    is_from_the_future = found.declared_at > now
    needs_calendar = found.due_at <= now or found.failures_in_a_row > 0 or is_from_the_future
    declaration, position, damage = _decoded(found, with_calendar=needs_calendar)
    resumed = resumed_at(found, now)
    may_be_ahead = not damage and (is_from_the_future or declaration.every is not None)
    return rows.to_record(
        Schedule,
        found,
        key=found.name,
        declaration=declaration,
        damage=damage,
        next_at=from_micros(found.due_at),
        pause=rows.to_pause(found, now),
        removed_at=rows.instant(found.undeclared_at) if is_removed(found) else None,
        retired=is_removed(found) and now - found.declared_at > RETIRE_AFTER,
        recent=[_STATES_BY_LETTER[letter] for letter in found.recent or ""],
        open_runs=open_runs,
        open_job_id=open_job_id,
        running_runs=running,
        was_missed=was_missed,
        is_ahead=may_be_ahead and catch_up.is_ahead(declaration, position, from_micros(now)),
        resumed_at=rows.instant(resumed) if (resumed or 0) <= now else None,
    )
