"""Occurrences that were dropped, other than by a pause or a slow run."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from workhorse.history.records import Dropped
from workhorse.model.text import counted
from workhorse.model.times import clock
from workhorse.problems.jobs import RECENT
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, some
from workhorse.problems.view import SystemView
from workhorse.schedules import catch_up, past_runs, schedule_rows
from workhorse.schedules.lateness import REACTION_TIME
from workhorse.schedules.records import Schedule

_SHOWN_AT_LEAST = timedelta(hours=1)
_MOST_DETAILS = 5
_MOST_READ = 200  # Of the schedules that were set at run time.


def find(view: SystemView) -> Iterator[Problem]:
    """One outage drops the occurrences of many schedules, so there is one problem for each reason."""
    dropped = past_runs.dropped(view.conn, RECENT)
    schedules = view.schedules if dropped else []
    unread = sorted({one.schedule for one in dropped} - {one.key for one in schedules})
    schedules = [*schedules, *schedule_rows.some(view.conn, unread[:_MOST_READ])]
    active = {one.key: one for one in schedules if not (one.removed_at or one.pause or one.damage)}
    missed = [one for one in dropped if one.schedule in active and _matters(one, active[one.schedule], view)]
    for reason in {one.reason for one in missed}:
        yield _missed(sorted((one for one in missed if one.reason == reason), key=lambda one: one.count), view)


def _matters(dropped: Dropped, schedule: Schedule, view: SystemView) -> bool:
    if schedule.declaration.grace is None and (dropped.noted_at - dropped.first).total_seconds() < REACTION_TIME:
        return False  # It was a restart, after which the schedule caught up at once.
    if view.now - dropped.noted_at < _SHOWN_AT_LEAST or schedule.last_success_at is None:
        return True
    return schedule.last_success_at < catch_up.upcoming(schedule.declaration, dropped.noted_at)


def _when(dropped: Dropped, view: SystemView) -> str:
    first, last = clock(dropped.first, view.now), clock(dropped.last, view.now)
    return f"its run of {first}" if dropped.count == 1 else f"{dropped.count:,} runs, {first} to {last}"


def _missed(missed: Sequence[Dropped], view: SystemView) -> Problem:
    """`missed` begins with the rarest schedule, whose run is the one most likely to be wanted."""
    first, others = missed[0], missed[1:]
    times = [f"{moment:%Y-%m-%dT%H:%M:%SZ}" for moment in (first.first, first.last)]
    which = "--occurrence {}" if first.count == 1 else "--from {} --to {}"
    more = f", and {some([one.schedule for one in others], 2)} missed some too" if others else ""
    return Problem.of(
        "schedule_missed",
        first.reason,
        f"{first.schedule} missed {_when(first, view)}{more}",
        f"{counted(sum(one.count for one in missed), 'occurrence')} did not run: {first.reason}.",
        f"If it is still wanted: {command('schedules run {} ' + which, first.schedule, *times)}.",
        console_remedy="`!` makes up its latest missed run. The Timeline screen has each one.",
        since=first.first,
        schedule=first.schedule,
        count=sum(one.count for one in missed),
        details=tuple(f"{one.schedule} missed {_when(one, view)}" for one in others[:_MOST_DETAILS]),
    )
