"""The history of schedules, and running past occurrences."""

from datetime import timedelta
from itertools import pairwise

import pytest

from tests.support.schedules import DAY, EVERY_SECOND, age_schedule, daily, drain, move_back, noop_job, runs
from tests.support.waiting import wait_until
from workhorse import JobFilter, Refused, current_job
from workhorse.history.records import MADE_UP, MISSED, NOT_FIRED, OUTAGE, PAUSED, SLOW_RUN, Run
from workhorse.schedules import past_runs
from workhorse.tables import schema

SECOND = timedelta(seconds=1)


def dropped(app):
    return [(one.schedule, one.reason, one.count) for one in app.jobs._store.read(past_runs.dropped, 3_600)]


def test_the_timeline_tells_what_ran_last_night_and_a_missed_run_is_made_up(app, operator):
    seen = []
    backup = app.job(lambda: seen.append(current_job().occurrence), name="backup")
    app.schedule("backup", backup, cron=daily(), catch_up="skip", grace="1m")
    app.schedule("report", app.job(lambda: 1 / 0, name="report"), cron=daily(), retries=0)
    drain(app)
    tomorrow = app.schedules.get("backup").next_at
    night = tomorrow - DAY
    for key in ("backup", "report"):
        age_schedule(app, key, DAY)
    move_back(app, schema.meta.c.name, "last_worker", DAY, "amount")
    drain(app)
    app.jobs.apply("delete", JobFilter())

    timeline = app.reports.timeline(night - SECOND, tomorrow)
    (missed,), (late,) = (track.runs for track in timeline.tracks)
    assert missed == Run("backup", night, MISSED, reason=OUTAGE)
    assert (late.occurrence, late.outcome) == (night, "failed") and "ZeroDivisionError" in late.reason
    assert late.started_at <= late.finished_at and timeline.why_late(late) == OUTAGE
    assert [track.coming for track in timeline.tracks] == [[tomorrow]] * 2
    assert dropped(app) == [("backup", OUTAGE, 1)] and app.schedules.get("backup").was_missed

    time, state, *_ = operator("schedules", "show", "backup").out.splitlines()[-1].split()
    assert state == MISSED and operator("schedules", "run", "backup", "--occurrence", time).status == 0
    drain(app)
    assert seen == [night] and dropped(app) == [] and app.schedules.get("backup").next_at == tomorrow
    shown = operator("schedules", "show", "backup", "--json").json["runs"]
    assert [run["outcome"] for run in shown] == ["succeeded", MADE_UP]


def test_a_pause_and_a_slow_run_are_told_from_other_drops(app, gate):
    app.schedule("slow", "slow", cron=EVERY_SECOND)
    for key in ("paused", "unfired"):
        app.schedule(key, noop_job(app, key), cron=daily())
    with app.worker():
        wait_until(lambda: runs(app, "slow") and app.schedules.get("slow").next_at < app.reports.now() - SECOND)
        assert [run.outcome for run in app.schedules.past_runs("slow")] == ["started"]
        gate.set()
        app.schedules.pause("paused")
        age_schedule(app, "paused", 3 * DAY), age_schedule(app, "unfired", 3 * DAY)
        app.schedules.resume("paused")
        wait_until(lambda: all(one.last_dropped for one in app.schedules.list()))
    for key, reason in (("slow", SLOW_RUN), ("paused", PAUSED), ("unfired", NOT_FIRED)):
        assert [run.reason for run in app.schedules.past_runs(key) if run.outcome == MISSED][-1] == reason
    assert ("unfired", NOT_FIRED, 2) in dropped(app) and "paused" not in {key for key, *_ in dropped(app)}


@pytest.mark.parametrize("overlap", ["wait", "allow"])
def test_a_range_runs_one_at_a_time_and_no_occurrence_twice(app, overlap):
    app.schedule("nightly", noop_job(app), cron=daily(), overlap=overlap, catch_up="run")
    drain(app)
    last = app.schedules.get("nightly").next_at - DAY
    age_schedule(app, "nightly", 2 * DAY)  # The last two of the range are still due.
    assert app.schedules.run_range("nightly", last - 3 * DAY, last + 9 * DAY)[1] == 4
    with pytest.raises(Refused, match="wait for"):
        app.schedules.run_range("nightly", last - DAY, last)
    drain(app)
    jobs = runs(app, "nightly")
    assert [job.occurrence for job in jobs] == [last - n * DAY for n in (3, 2, 1, 0)]
    assert all(one.finished_at <= other.created_at for one, other in pairwise(jobs))


@pytest.mark.databases("sqlite")
def test_only_real_and_past_occurrences_can_be_run(app, operator):
    app.schedule("nightly", noop_job(app), cron="0 3 * * * UTC")
    app.schedule("often", "noop", every="1h")
    drain(app)
    for line, complaint in {
        "nightly --occurrence 2020-01-02T04:00Z": "the one before is 2020-01-02T03:00",
        "nightly --occurrence 2999-01-02T03:00Z": "has not come yet",
        "nightly --occurrence yesterday": "ISO time",
        "nightly --from 2020-01-02T03:00Z": "both --from and --to",
        "nightly --from 2020-01-02T03:00Z --to 2019-01-01T00:00Z": "before it begins",
        "nightly --from 2010-01-01T00:00Z --to 2020-01-01T00:00Z": "more than 1,000",
        "often --occurrence 2020-01-02T03:00Z": "has no occurrence",
    }.items():
        assert complaint in operator("schedules", "run", *line.split()).complaint
    assert not runs(app, "nightly")


def test_the_history_of_a_frequent_schedule_is_bounded_and_keeps_its_failures(app):
    app.schedule("tick", noop_job(app), cron=daily())
    drain(app)
    now = app.reports.now()
    times = [now - 31 * DAY] + [now - n * SECOND for n in range(1_000, 0, -1)]
    outcomes = ["failed" if n == 9 else "succeeded" for n in range(len(times))]
    app.reports.record_past(runs=[Run("tick", at, how, 1, at, at, 0) for at, how in zip(times, outcomes, strict=True)])
    drain(app)
    kept = app.schedules.past_runs("tick", limit=None)
    assert len(kept) <= past_runs.KEPT_APART + 3 and sum(run.count for run in kept) == 1_000
    assert [(run.occurrence, run.count) for run in kept if run.outcome == "failed"] == [(times[9], 1)]
