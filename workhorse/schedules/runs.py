"""A schedule's runs: turning occurrences into jobs, and counting how they ended."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import exists, null, select, update

from workhorse.core import action_log
from workhorse.core.enqueue import NewJob
from workhorse.core.expressions import job, number
from workhorse.db.connection import BATCH, Connection
from workhorse.db.dialects.base import Dialect
from workhorse.history import outages
from workhorse.history.records import MISSED, NOT_FIRED, OUTAGE, PAUSED, SLOW_RUN, Run
from workhorse.limits import steering
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import Refused
from workhorse.model.records import Enqueued
from workhorse.model.states import FAILED, SUCCEEDED
from workhorse.model.times import SECOND, from_micros, to_micros
from workhorse.model.undo_notes import Row, Setting
from workhorse.schedules import catch_up, make_ups, past_runs, schedule_rows
from workhorse.schedules.catch_up import Position
from workhorse.schedules.schedule_rows import LockedSchedule, row
from workhorse.tables import rows
from workhorse.tables.schema import RUN_ENDED, RUN_OPEN, by_look, by_run, const, jobs

_RECENT_RUNS = 20
_ROUTINE_DELAY = timedelta(hours=1)
_LOOK_AT_PAUSED_EVERY, _LOOK_AT_BUSY_EVERY = timedelta(hours=1), timedelta(minutes=1)


def _outlook(sql: Dialect) -> Any:
    has_ended = _ended(sql).with_only_columns(job.id).limit(1).scalar_subquery()
    # In a subquery, MariaDB would read the whole index for a MIN.
    first = sql.using(select(row.look_at), by_look).where(row.look_at.is_not(None)).order_by(row.look_at).limit(1)
    return select(has_ended, first.scalar_subquery() - sql.now)


def outlook(conn: Connection) -> tuple[bool, float | None]:
    """Returns whether a run's end is uncounted, and the seconds until a schedule that was set needs a look, if any."""
    ((ended_id, wait),) = conn.rows(_outlook)
    return ended_id is not None, None if wait is None else wait / SECOND


def _upcoming(sql: Dialect) -> Any:
    unfinished = exists().where(job.run_status == const(RUN_OPEN), job.schedule == row.name)
    may_fire = (row.paused_at.is_(None) | (row.paused_until <= sql.now), (row.is_exclusive == const(0)) | ~unfinished)
    is_soon = (row.look_at.is_(None), row.due_at <= sql.now + number("horizon"))
    regular = sql.using(select(row.name, row.due_at - sql.now, row.look_at), by_look).where(*is_soon, *may_fire)
    # The rest of an operator's range has no time of its own. It counts as due since 1970, so it comes first.
    # The subquery makes each server begin with the few that are owed, and not with all the schedules.
    owed = select(row.name, const(0) - sql.now, row.look_at).where(row.name.in_(select(make_ups.row.schedule)))
    return regular.union_all(owed.where(may_fire[0], ~unfinished))


def upcoming(conn: Connection, horizon: float, ours: Container[str] | None = None) -> dict[str, float]:
    """Seconds until each declared schedule that may fire within `horizon` is due, and each that owes a run.

    With `ours`, the schedules that only others declare are left out.
    """
    found = sorted(conn.rows(_upcoming, horizon=round(horizon * SECOND)), key=lambda one: -one[1])
    return {key: wait / SECOND for key, wait, look_at in found if ours is None or key in ours or look_at is not None}


def to_look_at(conn: Connection, within: float, skip: int, most: int) -> list[str]:
    """Returns schedules that were set at run time and need a look within so many seconds, the most overdue first."""
    query = select(row.name).where(row.look_at <= conn.sql.now + round(within * SECOND)).order_by(row.look_at)
    return list(conn.execute(conn.sql.using(query, by_look).limit(skip + most)).scalars())[skip:]


def _ended(sql: Dialect) -> Any:
    return sql.using(select(job.id, job.schedule), by_run).where(job.run_status == const(RUN_ENDED)).limit(BATCH)


def ended(conn: Connection) -> dict[int, str]:
    """The schedule's key for each job whose end is not counted yet, up to a batch."""
    return dict(conn.rows(_ended))


def tally(conn: Connection, runs: dict[int, str]) -> int:
    """Count finished runs on their schedule's row, which a job cannot do in its own transaction.

    Waits for nobody: what others have locked is left for the next time. Returns how many were counted.
    """
    keys = set(runs.values())
    locked = {one.key: one for one in schedule_rows.lock(conn, keys, wait=False)}
    taken = schedule_rows.existing(conn, keys - locked.keys())  # The rest were forgotten.
    if not (ids := [id for id, key in runs.items() if key not in taken]):
        return 0
    query = select(*past_runs.JOB_COLUMNS).where(job.id.in_(ids), job.run_status + const(0) == const(RUN_ENDED))
    found = sorted(conn.execute(query.with_for_update(skip_locked=True)), key=lambda run: (run.finished_at, run.id))
    by_key = defaultdict(list)
    for run in found:
        by_key[run.schedule].append((run.finished_at, run.id, run.phase))
    for key in sorted(by_key.keys() & locked.keys()):
        _count(conn, locked[key], by_key[key])
    past_runs.add(conn, [past_runs.of_job(run) for run in found if run.schedule in locked])
    if found:
        conn.execute(update(jobs).where(job.id.in_([run.id for run in found])).values(run_status=null()))
    return len(found)


def _count(conn: Connection, schedule: LockedSchedule, finished: list[Any]) -> None:
    before = schedule.row
    failures, success_at = before.failures_in_a_row, before.last_success_at
    for at, _, state in finished:
        if state == SUCCEEDED:
            failures, success_at = 0, at
        elif state == FAILED:
            failures += 1
    finished_at, job_id, _ = finished[-1]
    position = schedule.position
    if every := schedule.declaration.every:
        position = position._replace(next_at=from_micros(finished_at) + timedelta(seconds=every))
    schedule.save(
        conn,
        position,
        failures_in_a_row=failures,
        last_success_at=success_at,
        last_finished_at=finished_at,
        last_job_id=job_id,
        recent=((before.recent or "") + "".join(state[0] for *_, state in finished))[-_RECENT_RUNS:],
    )


class Fired(NamedTuple):
    jobs: int
    dropped: dict[str, str]  # For each schedule's key, a sentence on what was dropped.
    damaged: dict[str, str]
    locked: set[str]  # The schedules that nobody else had locked.


def fire(conn: Connection, keys: Collection[str], actor: str, known: Mapping[str, JobDefinition] = {}) -> Fired:
    """Turn what is due into jobs. A schedule that another worker has locked is left to that one.

    No deploy writes a schedule that was set at run time, so here it takes up the options that its job has in `known`.
    """
    count, dropped, damaged = 0, {}, {}
    locked = list(schedule_rows.lock(conn, keys, wait=False))
    if not (ours := [schedule.key for schedule in locked]):
        return Fired(0, {}, {}, set())
    now, all_owed = from_micros(rows.now(conn)), make_ups.get(conn, ours)
    busy = schedule_rows.with_runs(
        conn, [one.key for one in locked if one.declaration.runs_alone or one.key in all_owed]
    )
    for schedule in locked:
        if schedule.damage:
            damaged[schedule.key] = schedule.damage
        if schedule.damage or schedule.is_paused(now):
            _put_off(conn, schedule, now)
            continue
        if schedule.row.paused_at:
            _end_pause(conn, schedule, schedule.row.paused_until)
        if schedule.set_at_run_time and (definition := known.get(schedule.declaration.job)):
            schedule.redeclare(conn, schedule.declaration.following(definition.options), now)
        owed, waits = all_owed.get(schedule.key), schedule.declaration.waits_for_runs
        if owed and schedule.key not in busy and _offer_turn(conn, schedule, owed, now):
            count += 1
            busy.add(schedule.key)
        if schedule.position.due_at > now or (waits and schedule.key in busy):
            _put_off(conn, schedule, now)
            continue
        plan = catch_up.plan(schedule.declaration, schedule.position, now)
        plan = catch_up.one_at_a_time(plan) if waits else plan
        if (
            schedule.declaration.overlap == "skip"
            and schedule.key in busy
            and schedule_rows.open_run(conn, schedule.key)
        ):
            skipped = [Run(schedule.key, one, MISSED, reason=SLOW_RUN) for one in plan.run]
            past_runs.add(conn, skipped, noted_at=to_micros(now))
            plan = plan._replace(run=[])
        for occurrence in plan.run:
            insert_regular(conn, schedule, occurrence)
        count += len(plan.run)
        if note := _advance(conn, schedule, plan, actor, declared_at=to_micros(now)):
            dropped[schedule.key] = note
    return Fired(count, dropped, damaged, set(ours))


def _put_off(conn: Connection, schedule: LockedSchedule, now: datetime) -> None:
    """Takes a schedule that was set at run time, and cannot fire now, out of the way of those that can.

    A resume or the end of its run brings it back at once. Version 0.2 does not know of that, so it is not for ever.
    """
    if not schedule.set_at_run_time:
        return
    look_at = schedule.position.due_at
    if pause := rows.to_pause(schedule.row, to_micros(now)):
        look_at = min(now + _LOOK_AT_PAUSED_EVERY, pause.until or catch_up.NEVER)
    elif look_at <= now:
        look_at = now + _LOOK_AT_BUSY_EVERY
    schedule.save(conn, look_at=to_micros(look_at))


def _offer_turn(conn: Connection, schedule: LockedSchedule, owed: make_ups.Owed, now: datetime) -> bool:
    """Enqueues the next occurrence of an operator's range, unless it is the turn of a regular run."""
    if not owed.is_next and schedule.plan(conn, now).run:
        make_ups.save(conn, schedule.key, owed._replace(is_next=True))
        return False
    make_up(conn, schedule, owed.occurrences[0], owed.since, now)
    make_ups.save(conn, schedule.key, make_ups.Owed(owed.occurrences[1:], owed.since))
    return True


def make_up(
    conn: Connection, schedule: LockedSchedule, occurrence: datetime, since: datetime, now: datetime
) -> Enqueued:
    """Enqueues a run for a past occurrence. `since` is the start of the range that it belongs to."""
    receipt = _insert(conn, schedule, occurrence, now)
    past_runs.note_made_up(conn, schedule.key, occurrence, receipt.id, since=since)
    return receipt


def _advance(
    conn: Connection, schedule: LockedSchedule, plan: catch_up.CatchUpPlan, actor: str, **columns: Any
) -> str | None:
    """Saves the plan's position, and returns a sentence on the occurrences that it drops."""
    if not plan.dropped:
        schedule.save(conn, plan.position, **columns)
        return None
    since, last_end = schedule.position.due_at, rows.instant(schedule.row.last_finished_at)
    note = plan.describe_dropped(since)
    # A slow run of a frequent schedule drops some each time. That would bury the operators' entries, and so
    # would the many schedules that were set at run time.
    is_routine = last_end and last_end > since and plan.position.next_at - since < _ROUTINE_DELAY
    if not (is_routine or schedule.set_at_run_time):
        action_log.add(conn, actor, "catch-up", f"schedule {schedule.key}", note)
    _mark_missed(conn, schedule, plan.dropped)
    schedule.save(conn, plan.position, last_dropped=note, **columns)
    return note


def _mark_missed(conn: Connection, schedule: LockedSchedule, dropped: list[datetime]) -> None:
    key, before, since, now = schedule.key, schedule.row, schedule.position.due_at, rows.now(conn)
    gaps = outages.ended_between(conn, to_micros(since), now)

    def reason(occurrence: datetime) -> str:
        at = to_micros(occurrence)
        if rows.to_pause(before, now) or at <= (schedule_rows.resumed_at(before, now) or 0):
            return PAUSED
        if any(gap.end and gap.start <= occurrence <= gap.end for gap in gaps):
            return OUTAGE
        is_in_the_way = schedule.declaration.runs_alone and at < (before.last_finished_at or 0)
        return SLOW_RUN if is_in_the_way else NOT_FIRED

    # After a long gap only the latest are known one by one, and the first stands for those before them.
    is_cut = len(dropped) >= catch_up.MOST_COUNTED and since < dropped[0]
    marks = [Run(key, one, MISSED, reason=reason(one)) for one in [since] * is_cut + dropped]
    past_runs.add(conn, marks, noted_at=now)


def insert_regular(conn: Connection, schedule: LockedSchedule, occurrence: datetime, name: str | None = None) -> None:
    """Enqueues a run that no operator has asked for. Only such a run has jitter."""
    _insert(conn, schedule, occurrence, occurrence + schedule.declaration.delay(schedule.key, occurrence), name)


def _insert(
    conn: Connection, schedule: LockedSchedule, occurrence: datetime, perform_at: datetime, name: str | None = None
) -> Enqueued:
    declaration, start = schedule.declaration, to_micros(perform_at)
    shown = {"program": declaration.program} | ({"command": declaration.command} if declaration.command else {})
    options = msgspec.structs.replace(
        declaration.options,
        schedule=schedule.key,
        occurrence=to_micros(occurrence),
        perform_at=start,
        meta=msgspec.json.encode(shown).decode() if declaration.program else declaration.options.meta,
        expires_at=start + round(declaration.expires_after * SECOND) if declaration.expires_after else None,
    )
    return NewJob(name or declaration.job, options).insert(conn, [declaration.arguments])[0]


def _rewind(conn: Connection, schedule: LockedSchedule, now: datetime) -> bool:
    """Moves back a schedule that ran while the clock was ahead.

    Workers never do this by themselves, since they cannot tell whether the clock was wrong then or is wrong now.
    """
    if schedule.damage or not catch_up.is_ahead(schedule.declaration, schedule.position, now):
        return False
    early = select(job.occurrence).where(job.schedule == schedule.key, job.occurrence > to_micros(now))
    spent = {*schedule.position.spent, *map(from_micros, conn.execute(early).scalars())}
    carried = tuple(one for one in schedule.position.carried if one <= now)
    position = Position(catch_up.upcoming(schedule.declaration, now), carried, tuple(sorted(spent)))
    schedule.save(conn, position, declared_at=min(schedule.row.declared_at, to_micros(now)))
    return True


def run_now(conn: Connection, key: str, actor: str) -> Enqueued:
    """Enqueues a run now. It takes the place of an overdue occurrence, if there is one."""
    schedule, now = schedule_rows.lock_one(conn, key), from_micros(rows.now(conn))
    refuse_if_unable(conn, schedule)
    _rewind(conn, schedule, now)
    occurrence = now
    if not schedule.is_paused(now):
        plan = catch_up.one_at_a_time(schedule.plan(conn, now))
        occurrence = plan.run[0] if plan.run else now
        _advance(conn, schedule, plan, actor)
    receipt = _insert(conn, schedule, occurrence, now)
    action_log.add(conn, actor, "run", f"schedule {key}", f"job {receipt.id}")
    return receipt


def refuse_if_unable(conn: Connection, schedule: LockedSchedule) -> None:
    schedule.refuse_if_damaged()
    if schedule.declaration.overlap != "allow" and (other := schedule_rows.open_run(conn, schedule.key)):
        raise Refused(f"schedule {schedule.key!r} has an unfinished run, job {other}: wait for it, or cancel it")


def pause(conn: Connection, key: str, actor: str, reason: str | None, seconds: float | None = None) -> None:
    schedule, new = schedule_rows.lock_one(conn, key), steering.new_pause(conn, actor, reason, seconds)
    schedule.save(conn, **new)
    entry = action_log.add(conn, actor, "pause", f"schedule {key}", steering.pause_detail(reason, seconds))
    action_log.add_note(conn, entry, Setting("schedule", key, stored_pause(schedule), new))


def stored_pause(schedule: LockedSchedule) -> Row | None:
    """Returns the columns of its pause as they were when it was read."""
    columns = ("paused_at", "paused_by", "pause_reason", "paused_until")
    return None if schedule.row.paused_at is None else {name: getattr(schedule.row, name) for name in columns}


def put_back_pause(conn: Connection, note: Setting) -> None:
    """Undoes an operator's pause or resume, unless there has been another since."""
    schedule, now = schedule_rows.lock_one(conn, note.name), rows.now(conn)
    if before := note.to_put_back(stored_pause(schedule), now):
        schedule.save(conn, **before)
    else:
        _end_pause(conn, schedule, now)


def _end_pause(conn: Connection, schedule: LockedSchedule, at: int) -> None:
    schedule.save(conn, paused_at=None, paused_by=None, pause_reason=None, paused_until=None, resumed_at=at)


def resume(conn: Connection, key: str, actor: str, skip_missed: bool) -> None:
    schedule, now = schedule_rows.lock_one(conn, key), from_micros(rows.now(conn))
    if not (_rewind(conn, schedule, now) or schedule.is_paused(now)):
        raise Refused(f"schedule {key!r} is not paused")
    if skip_missed:
        make_ups.clear(conn, key)
        plan = schedule.plan(conn, now)
        _advance(conn, schedule, catch_up.CatchUpPlan([], plan.dropped + plan.run, plan.position), actor)
    _end_pause(conn, schedule, to_micros(now))
    entry = action_log.add(conn, actor, "resume", f"schedule {key}", "missed runs skipped" if skip_missed else None)
    action_log.add_note(conn, entry, Setting("schedule", key, stored_pause(schedule), None))
