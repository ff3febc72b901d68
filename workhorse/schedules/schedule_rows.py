"""Schedule rows. Every change happens under the row's lock, so an occurrence becomes a job exactly once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import msgspec
from sqlalchemy import Select, bindparam, case, delete, func, select, update

from workhorse.core.expressions import job
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.errors import InvalidInput, NotFound, Refused
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, HELD, SUCCEEDED
from workhorse.model.text import MAX_SUMMARY, storable, unknown
from workhorse.model.times import MINUTE, SECOND, from_micros, to_micros
from workhorse.schedules import catch_up, make_ups, past_runs
from workhorse.schedules.catch_up import Position
from workhorse.schedules.declaration import ScheduleDeclaration, blank_declaration
from workhorse.schedules.records import Schedule
from workhorse.tables import rows
from workhorse.tables.schema import RUN_ENDED, RUN_OPEN, by_look, by_run, const, schedules

row = schedules.c

# Workers renew their declarations this often, so a row may be that much older than its last worker.
RENEW_EVERY = 5 * MINUTE
RETIRE_AFTER = 24 * 60 * MINUTE + 2 * RENEW_EVERY

# What `check_at` holds for a schedule whose trouble does not depend on the time.
FAILING, PAUSED_FOR_GOOD = 0, to_micros(catch_up.NEVER)

_MOST_SUGGESTED = 1_000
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
    row: Any  # As it was read.
    saved: dict[str, Any] = field(default_factory=dict)  # The columns that have been written since.

    @classmethod
    def of(cls, found: Any) -> "LockedSchedule":
        return cls(found.name, *_decoded(found, with_calendar=True), found)

    @property
    def set_at_run_time(self) -> bool:
        return self.row.look_at is not None

    def refuse_if_damaged(self) -> None:
        if self.damage:
            remedy = "set it again" if self.set_at_run_time else "restart a worker that declares it"
            raise Refused(f"schedule {self.key!r} cannot be read ({self.damage}): {remedy}")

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
        self.saved |= columns
        values = _stored(self.position) | columns
        if self.set_at_run_time:
            current = SimpleNamespace(**{**self.row._mapping, **self.saved})
            values = {"look_at": values["due_at"], "check_at": self._check_at(current)} | values
        conn.run((_update, *values), key=self.key, **{f"new_{name}": value for name, value in values.items()})

    def redeclare(self, conn: Connection, new: ScheduleDeclaration, now: datetime) -> None:
        if self.damage:
            position = self.position
        elif self.declaration != new:
            position = catch_up.redeclared(self.declaration, new, self.standing(conn, now), now)
        else:
            return
        self.declaration, self.damage = new, None
        self.save(conn, position, **_as_columns(new))

    def _check_at(self, current: Any) -> int:
        """Returns from when it may have a problem, if its row stays as `current`."""
        failures = current.failures_in_a_row
        if failures and failures >= catch_up.failures_before_alert(self.declaration, self.position.next_at):
            at = FAILING
        else:
            at = _first_doubt(self.declaration, self.position, current.last_success_at or current.created_at)
        return at if current.paused_at is None else max(at, current.paused_until or PAUSED_FOR_GOOD)


def _update(sql: Dialect, *names: str) -> Any:
    values = {name: bindparam(f"new_{name}", type_=row[name].type) for name in names}
    return update(schedules).where(row.name == bindparam("key", type_=row.name.type)).values(values)


def _first_doubt(declaration: ScheduleDeclaration, position: Position, succeeded_at: int) -> int:
    """Returns when it falls due, or when a success is overdue, whichever comes first."""
    due_at, within = to_micros(position.due_at), declaration.expect_success_within
    return due_at if within is None else min(due_at, succeeded_at + round(within * SECOND))


def _as_columns(declaration: ScheduleDeclaration) -> dict[str, Any]:
    return {"declaration": msgspec.json.encode(declaration).decode(), "is_exclusive": int(declaration.waits_for_runs)}


def add_if_absent(conn: Connection, key: str, new: ScheduleDeclaration, now: int, *, at_run_time: bool) -> None:
    first = Position(catch_up.upcoming(new, from_micros(now)))
    values = {"name": key, "created_at": now, "declared_at": now, **_stored(first), **_as_columns(new)}
    if at_run_time:
        values |= {"look_at": values["due_at"], "check_at": _first_doubt(new, first, now)}
    conn.execute(conn.sql.insert_if_absent(schedules), values)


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
        if (locked := known.get(key)) is None:
            add_if_absent(conn, key, ours, micros, at_run_time=False)
            continue
        if locked.set_at_run_time:
            remedy = f"declare it under another key, or first run `workhorse schedules remove {key}`"
            raise Refused(f"schedule {key!r} was set at run time: {remedy}")
        if is_removed(locked.row) and not locked.damage:
            removed_at = from_micros(locked.row.undeclared_at)
            locked.save(conn, catch_up.put_back(locked.declaration, locked.position, removed_at, now))
        if rewrite:
            locked.redeclare(conn, ours, now)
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


def some(conn: Connection, keys: Collection[str]) -> list[Schedule]:
    """Returns those of the schedules that exist."""
    queries = (select(schedules).where(row.name.in_(batch)) for batch in batches(sorted(keys)))
    return [record for query in queries for record in _records(conn, query)]


def declared(conn: Connection) -> list[Schedule]:
    return _records(conn, only_declared(conn, select(schedules)))


def only_declared(conn: Connection, query: Select[*tuple[Any, ...]]) -> Select[*tuple[Any, ...]]:
    """Leaves out the schedules that were set at run time, without reading them."""
    return conn.sql.using(query.where(row.look_at.is_(None)), by_look)


def with_runs(conn: Connection, keys: Sequence[str]) -> set[str]:
    """Returns those of the schedules that are busy, as `LockedSchedule.is_busy` means it."""
    query = select(job.schedule).where(job.run_status.in_([const(RUN_OPEN), const(RUN_ENDED)]), job.schedule.in_(keys))
    return set(conn.execute(conn.sql.using(query, by_run)).scalars()) if keys else set()


def _not_found(conn: Connection, key: str) -> NotFound:
    first = conn.execute(select(row.name).order_by(row.name).limit(_MOST_SUGGESTED)).scalars()
    return NotFound(unknown("schedule", key, {*first, *conn.execute(only_declared(conn, select(row.name))).scalars()}))


def _records(conn: Connection, query: Select[Any]) -> list[Schedule]:
    now, found = rows.now(conn), conn.execute(query).all()
    counts = (func.count(), func.min(job.id), func.count(case((job.phase.in_(map(const, HELD)), const(1)))))
    open_runs: dict[str, list[Any]] = {}
    for keys in batches([one.name for one in found]):
        runs = select(job.schedule, *counts).where(job.run_status == const(RUN_OPEN), job.schedule.in_(keys))
        open_runs |= {key: rest for key, *rest in conn.execute(conn.sql.using(runs, by_run).group_by(job.schedule))}
    missed = past_runs.missed_since_last_run(conn, [one.name for one in found if one.last_dropped])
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
        set_at_run_time=found.look_at is not None,
        is_ahead=may_be_ahead and catch_up.is_ahead(declaration, position, from_micros(now)),
        resumed_at=rows.instant(resumed) if (resumed or 0) <= now else None,
    )
