"""Which occurrences of a schedule become jobs. Pure functions of a time that is passed in."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from workhorse.schedules.declaration import ScheduleDeclaration

# Counting what was dropped stops here, so that the cost does not grow with the outage.
MOST_COUNTED = 100

# The next occurrence of a schedule that only a boot fires.
NEVER = datetime(9000, 1, 1, tzinfo=UTC)

_TICK = timedelta(microseconds=1)
_CLOCK_TOLERANCE = timedelta(minutes=1)
_SHORTEST_DAY = timedelta(hours=23)  # When daylight saving begins.


class Position(NamedTuple):
    """Where a schedule stands.

    `carried` holds occurrences before `next_at` that are still due: they wait for an earlier run to end, or were
    left by an older expression. `spent` holds later ones that have already become jobs, and must not do so again.
    That happens while the clock is ahead, or when an operator runs an overdue one.
    """

    next_at: datetime
    carried: tuple[datetime, ...] = ()
    spent: tuple[datetime, ...] = ()

    @property
    def due_at(self) -> datetime:
        return self.carried[0] if self.carried else self.next_at


class CatchUpPlan(NamedTuple):
    run: list[datetime]
    dropped: list[datetime]  # The latest ones, up to MOST_COUNTED.
    position: Position

    def describe_dropped(self, since: datetime) -> str:
        count = len(self.dropped)
        amount = f"{count}{' or more' if count >= MOST_COUNTED else ''} occurrence{'s' * (count != 1)}"
        return f"dropped {amount}, {since:%Y-%m-%d %H:%M:%S} to {self.dropped[-1]:%Y-%m-%d %H:%M:%S} UTC"


def upcoming(schedule: ScheduleDeclaration, now: datetime) -> datetime:
    if schedule.is_at_boot:
        return NEVER
    calendar = schedule.calendar
    return calendar.after(now) if calendar else now + timedelta(seconds=schedule.every or 0)


def passed(schedule: ScheduleDeclaration, position: Position, now: datetime, most: int) -> list[datetime]:
    """The latest `most` occurrences that are due, oldest first."""
    found: list[datetime] = []
    if position.next_at <= now:
        calendar, moment = schedule.calendar, now + _TICK
        while calendar and len(found) < most and (moment := calendar.before(moment)) > position.next_at:
            found.append(moment)
        found.append(position.next_at)
    return [*position.carried, *reversed(found)][-most:]


def between(schedule: ScheduleDeclaration, first: datetime, last: datetime, most: int) -> list[datetime]:
    """The first `most` occurrences from `first` to `last`, both included. An `every` has none of its own."""
    found: list[datetime] = []
    calendar, moment = schedule.calendar, first - _TICK
    while calendar and len(found) < most and (moment := calendar.after(moment)) <= last:
        found.append(moment)
    return found


def coming(
    schedule: ScheduleDeclaration, next_at: datetime, start: datetime, end: datetime, most: int
) -> list[datetime]:
    """The occurrences from `next_at` on that lie in a range. Where they are dense, about `most` spread over it."""
    found, moment, gap = [], next_at, (end - start) / most + _TICK
    if schedule.is_at_boot:
        return []
    if moment < start:
        moment = upcoming(schedule, start - _TICK)
    while moment <= end:
        found.append(moment)
        skip_to = moment + gap - _TICK
        moment = upcoming(schedule, skip_to) if schedule.cron else max(upcoming(schedule, moment), skip_to)
    return found


def plan(schedule: ScheduleDeclaration, position: Position, now: datetime) -> CatchUpPlan:
    """Apply the catch-up policy to all that is due."""
    kept = schedule.max_catch_up if schedule.catch_up == "run" else 1
    due = [one for one in passed(schedule, position, now, kept + MOST_COUNTED) if one not in position.spent]
    run = due[-kept:]
    if run and schedule.grace is not None and (now - run[0]).total_seconds() > schedule.grace:
        run = []
    next_at = position.next_at if position.next_at > now else upcoming(schedule, now)
    spent = tuple(one for one in position.spent if one > now)
    return CatchUpPlan(run, due[: len(due) - len(run)][-MOST_COUNTED:], Position(next_at, spent=spent))


def one_at_a_time(whole: CatchUpPlan) -> CatchUpPlan:
    """Run the oldest now, and keep the rest for when it has ended."""
    return CatchUpPlan(whole.run[:1], whole.dropped, whole.position._replace(carried=tuple(whole.run[1:])))


def redeclared(old: ScheduleDeclaration, new: ScheduleDeclaration, position: Position, now: datetime) -> Position:
    """A changed expression keeps what was already due, and fires nothing by itself."""
    if old.timing == new.timing:
        return position
    # More occurrences are carried than will run, among them the very first, so that catch-up can say what it drops.
    carried = passed(old, position, now, new.max_catch_up + MOST_COUNTED)
    next_at = upcoming(new, now)
    if old.every and new.every and position.next_at > now:
        from_last_run = position.next_at + timedelta(seconds=new.every - old.every)
        next_at = from_last_run if from_last_run > now else min(next_at, position.next_at)
    return Position(next_at, (position.due_at, *carried[1:]) if carried else (), position.spent)


def put_back(schedule: ScheduleDeclaration, position: Position, removed_at: datetime, now: datetime) -> Position:
    """Passes over the time since a schedule was removed. What was due before that stays due."""
    if position.next_at > now:
        return position
    carried = passed(schedule, position, removed_at, schedule.max_catch_up + MOST_COUNTED)
    return Position(upcoming(schedule, now), tuple(carried), position.spent)


def is_ahead(schedule: ScheduleDeclaration, position: Position, now: datetime) -> bool:
    """Whether the stored next occurrence lies beyond the true one, as it does after the clock has stepped back."""
    return position.next_at > now and position.next_at > upcoming(schedule, now + _CLOCK_TOLERANCE)


def delays_two(schedule: ScheduleDeclaration, first_delayed: datetime, until: datetime) -> bool:
    """Whether a run that is in the way of `first_delayed` has, by `until`, been in the way of the next one too."""
    return schedule.calendar is not None and first_delayed <= until and schedule.calendar.after(first_delayed) <= until


def failures_before_alert(schedule: ScheduleDeclaration, next_at: datetime) -> int:
    if schedule.alert_after or schedule.is_at_boot:
        return schedule.alert_after or 1
    # The shorter of two gaps, or the night would make a schedule for office hours look like a daily one.
    second = upcoming(schedule, next_at)
    gap = min(second - next_at, upcoming(schedule, second) - second)
    return 1 if gap >= (_SHORTEST_DAY if schedule.cron else timedelta(days=1)) else 2
