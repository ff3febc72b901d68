import random
from datetime import UTC, datetime, timedelta

import pytest

from workhorse.model.options import JobOptions
from workhorse.schedules import catch_up
from workhorse.schedules.catch_up import MOST_COUNTED, Position
from workhorse.schedules.cron import Cron
from workhorse.schedules.declaration import declare

NOON = datetime(2027, 6, 1, 12, tzinfo=UTC)
MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


def schedule(cron=None, job="job", **options):
    timing = {"cron": cron, "timezone": "UTC"} if cron else {}
    return declare(job, "{}", JobOptions(), timing | options)


def hours(*offsets):
    return [NOON + offset * HOUR for offset in offsets]


@pytest.mark.parametrize(
    ("options", "run", "dropped"),
    [
        ({}, hours(3), hours(0, 1, 2)),
        ({"catch_up": "run"}, hours(0, 1, 2, 3), []),
        ({"catch_up": "run", "max_catch_up": 3}, hours(1, 2, 3), hours(0)),
        ({"catch_up": "skip", "grace": "10m"}, hours(3), hours(0, 1, 2)),
        ({"catch_up": "skip", "grace": "9m59s"}, [], hours(0, 1, 2, 3)),
    ],
)
def test_each_policy(options, run, dropped):
    plan = catch_up.plan(schedule("@hourly", **options), Position(NOON), NOON + 3 * HOUR + 10 * MINUTE)
    assert plan == (run, dropped, Position(NOON + 4 * HOUR))


def test_an_occurrence_is_due_from_its_very_instant():
    hourly, tick = schedule("@hourly", catch_up="run"), timedelta(microseconds=1)
    assert catch_up.plan(hourly, Position(NOON), NOON - tick) == ([], [], Position(NOON))
    assert catch_up.plan(hourly, Position(NOON), NOON).run == hours(0)
    assert catch_up.plan(hourly, Position(NOON), NOON + HOUR - tick).run == hours(0)
    assert catch_up.plan(hourly, Position(NOON), NOON + HOUR).run == hours(0, 1)


def test_the_cost_does_not_grow_with_the_outage(monkeypatch):
    steps, before = [], Cron.before
    monkeypatch.setattr(Cron, "before", lambda self, moment: steps.append(moment) or before(self, moment))
    plan = catch_up.plan(schedule("* * * * * *", catch_up="run"), Position(NOON - timedelta(days=3_650)), NOON)
    assert plan.run == [NOON - timedelta(seconds=back) for back in reversed(range(10))]
    assert len(steps) <= 10 + MOST_COUNTED
    assert "100 or more occurrences, 2017-06-03 12:00:00 to 2027-06-01 11:59:50" in plan.describe_dropped(
        NOON - timedelta(days=3_650)
    )


def test_one_at_a_time_lets_newer_occurrences_push_out_the_oldest():
    hourly = schedule("@hourly", catch_up="run", max_catch_up=3)
    first = catch_up.one_at_a_time(catch_up.plan(hourly, Position(NOON), NOON + 2 * HOUR))
    assert (first.run, first.position.due_at) == (hours(0), NOON + HOUR)
    second = catch_up.one_at_a_time(catch_up.plan(hourly, first.position, NOON + 4 * HOUR))
    assert (second.dropped, second.run, list(second.position.carried)) == (hours(1), hours(2), hours(3, 4))


def test_every_has_one_occurrence_however_long_it_was_down():
    now = NOON + 100 * HOUR
    assert catch_up.plan(schedule(every="1h", catch_up="run"), Position(NOON), now) == (
        [NOON],
        [],
        Position(now + HOUR),
    )


def test_a_changed_expression_fires_nothing_by_itself():
    now = NOON + 30 * MINUTE
    position = catch_up.redeclared(schedule("0 20 * * *"), schedule("15 * * * *"), Position(NOON + 8 * HOUR), now)
    assert position == Position(NOON + 75 * MINUTE)


def test_a_changed_expression_keeps_what_was_due_and_tells_what_it_drops():
    old, new, first = schedule("@hourly"), schedule("30 3 * * *", catch_up="run", max_catch_up=2), NOON - 500 * HOUR
    position = catch_up.redeclared(old, new, Position(first), NOON)
    plan = catch_up.plan(new, position, NOON)
    assert (position.due_at, plan.run, len(plan.dropped)) == (first, hours(-1, 0), MOST_COUNTED)


def test_other_changes_leave_the_position_alone():
    position = Position(NOON, (NOON - HOUR,))
    assert catch_up.redeclared(schedule("@hourly"), schedule("@hourly", priority=1), position, NOON + HOUR) == position


@pytest.mark.parametrize(("every", "next_in"), [("48h", 26), ("23h", 1), ("21h", 2), ("1h", 1)])
def test_a_changed_every_still_counts_from_the_last_run(every, next_in):
    """The last run ended 22 hours ago."""
    position = catch_up.redeclared(schedule(every="24h"), schedule(every=every), Position(NOON + 2 * HOUR), NOON)
    assert position == Position(NOON + next_in * HOUR)


def test_commands_and_jobs_run_after_a_gap_in_the_clocks_unless_told_to_skip():
    eve, zurich = datetime(2027, 3, 27, 12, tzinfo=UTC), {"cron": "30 2 * * *", "timezone": "Europe/Zurich"}
    assert catch_up.upcoming(schedule(job="command:x", **zurich), eve) == datetime(2027, 3, 28, 1, tzinfo=UTC)
    assert catch_up.upcoming(schedule(**zurich), eve) == datetime(2027, 3, 28, 1, tzinfo=UTC)
    assert catch_up.upcoming(schedule(**zurich, dst_gap="skip"), eve) == datetime(2027, 3, 29, 0, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("options", "failures"),
    [
        ({"cron": "@hourly"}, 2),
        ({"cron": "0 0,1 * * *"}, 2),
        ({"cron": "0 8 * * *", "timezone": "Europe/Zurich"}, 1),
        ({"cron": "0 8 * * 1-5"}, 1),
        ({"every": "23h"}, 2),
        ({"every": "1d"}, 1),
        ({"cron": "@weekly", "alert_after": 3}, 3),
    ],
)
def test_failures_before_an_alert_are_the_same_after_every_run(options, failures):
    declared, moment = schedule(**options), datetime(2027, 3, 25, tzinfo=UTC)
    for _ in range(8):
        moment = catch_up.upcoming(declared, moment)
        assert catch_up.failures_before_alert(declared, moment) == failures


@pytest.mark.parametrize("seed", range(12))
def test_every_occurrence_is_run_or_dropped_exactly_once(seed):
    chance = random.Random(seed)
    policy = chance.choice([{}, {"catch_up": "run", "max_catch_up": 4}, {"catch_up": "skip", "grace": "10m"}])
    declared = schedule(chance.choice(["*/20 * * * *", "30 1-3 * * *"]), timezone="Europe/Zurich", **policy)
    now = start = chance.choice([datetime(2027, 3, 26, tzinfo=UTC), datetime(2027, 10, 29, tzinfo=UTC)])
    position, seen = Position(catch_up.upcoming(declared, now)), []
    for _ in range(60):
        now += chance.choice([MINUTE, 20 * MINUTE, 5 * HOUR]) * chance.random() * 2
        plan = catch_up.one_at_a_time(catch_up.plan(declared, position, now))
        seen, position = [*seen, *plan.dropped, *plan.run], plan.position

    expected, moment = [], start
    while (moment := catch_up.upcoming(declared, moment)) <= now:
        expected.append(moment)
    assert [*seen, *position.carried] == expected
