"""Running past occurrences at an operator's request."""

from datetime import datetime

from workhorse.core import action_log
from workhorse.db.connection import Connection
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.records import Enqueued
from workhorse.model.times import from_micros
from workhorse.schedules import catch_up, make_ups, past_runs, runs, schedule_rows
from workhorse.schedules.catch_up import Position
from workhorse.schedules.schedule_rows import LockedSchedule
from workhorse.tables import rows

MOST_IN_A_RANGE = 1_000


def run(conn: Connection, key: str, first: datetime, last: datetime, actor: str) -> tuple[Enqueued, int]:
    """Enqueues the first occurrence in a range, and owes the others. Returns that job, and how many there are."""
    schedule, now = schedule_rows.lock_one(conn, key), from_micros(rows.now(conn))
    runs.refuse_if_unable(conn, schedule)
    wanted = _real_occurrences(conn, schedule, first, last, now)
    if len(wanted) > 1 and schedule.is_paused(now):
        raise Refused(f"schedule {key!r} is paused, which holds back a range of runs: resume it first")
    if len(wanted) > 1 and (owed := make_ups.get(conn, [key]).get(key)):
        raise Refused(f"schedule {key!r} has {len(owed.occurrences)} more of an earlier range to run: wait for them")
    # Those that are still due must not become jobs a second time.
    position = schedule.position
    spent = sorted({*position.spent, *(one for one in wanted if one >= position.next_at)})
    carried = tuple(one for one in position.carried if one not in wanted)
    schedule.save(conn, Position(position.next_at, carried, tuple(spent)))
    receipt = runs.make_up(conn, schedule, wanted[0], wanted[0], now)
    if len(wanted) > 1:
        make_ups.save(conn, key, make_ups.Owed(wanted[1:], wanted[0]))
    times = " to ".join(one.isoformat() for one in sorted({wanted[0], wanted[-1]}))
    action_log.add(conn, actor, "run", f"schedule {key}", f"job {receipt.id}, for {times}")
    return receipt, len(wanted)


def _real_occurrences(
    conn: Connection, schedule: LockedSchedule, first: datetime, last: datetime, now: datetime
) -> list[datetime]:
    """Returns those of its expression, or else those in its history: an `every` has no others."""
    key, declared = schedule.key, schedule.declaration
    if first > last:
        raise InvalidInput(f"the range ends at {last.isoformat()}, before it begins")
    if first > now:
        raise InvalidInput(f"{first.isoformat()} has not come yet: only a past occurrence can be run")
    found = catch_up.between(declared, first, min(last, now), MOST_IN_A_RANGE + 1)
    found = found or past_runs.occurrences(conn, key, first, last, MOST_IN_A_RANGE + 1)
    found = found or [one for one in [schedule.position.due_at] if first <= one <= min(last, now)]
    if len(found) > MOST_IN_A_RANGE:
        raise InvalidInput(f"schedule {key!r} has more than {MOST_IN_A_RANGE:,} occurrences in that range: narrow it")
    if not found:
        when = f"at {first.isoformat()}" if first == last else f"from {first.isoformat()} to {last.isoformat()}"
        hint = f"; the one before is {declared.calendar.before(first).isoformat()}" if declared.calendar else ""
        raise InvalidInput(f"schedule {key!r} ({declared.expression}) has no occurrence {when}{hint}")
    return found
