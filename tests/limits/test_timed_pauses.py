"""Pauses of queues, job names and schedules that end by themselves."""

from datetime import timedelta

import pytest
from sqlalchemy import update

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Refused
from workhorse.history.records import PAUSED
from workhorse.model.times import MINUTE
from workhorse.ops.words import queue_word
from workhorse.tables.schema import schedules
from workhorse.tables.store import Store


def test_a_sleeping_worker_goes_on_when_the_pause_of_a_queue_or_name_ends(app):
    mail, other = app.job(lambda: None, name="mail"), app.job(lambda: None, name="other", queue="q")
    with app.worker(polling_interval=60):
        app.types.pause("mail", duration=0.5)
        app.queues.pause("q", duration=0.7)
        paused_at = {entry.target: entry.at for entry in app.reports.actions()}
        named, queued = mail.enqueue(), other.enqueue()
        for job, target, seconds in ((named, "jobs named mail", 0.4), (queued, "queue q", 0.6)):
            wait_for_state(app, job, "succeeded")
            assert app.jobs.get(job.id).started_at > paused_at[target] + timedelta(seconds=seconds)
    assert not app.types.paused() and app.queues.get("q").pause is None


def test_a_pause_says_when_it_ends_and_a_later_one_replaces_it(app):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    kinds = ((app.queues, "q"), (app.types, "mail"), (app.schedules, "nightly"))

    def pauses():
        return app.queues.get("q").pause, app.types.paused()["mail"], app.schedules.get("nightly").pause

    for operations, name in kinds:
        for duration in (0, "soon", -1):
            with pytest.raises(InvalidInput, match="a pause's duration"):
                operations.pause(name, duration=duration)
        operations.pause(name, "the relay is down", duration="30m")
    for pause in pauses():
        assert pause.until - pause.at == timedelta(minutes=30)
        assert f"until {pause.until:%Y-%m-%d %H:%M:%S} UTC" in str(pause) and not pause.is_snooze
    notices = [problem.summary for problem in app.problems() if problem.kind.endswith("_paused")]
    assert len(notices) == 3 and all("paused for another" in one and "the relay is down" in one for one in notices)
    assert queue_word(app.queues.get("q")) == "paused"
    assert {entry.detail for entry in app.reports.actions()} == {"for 30m: the relay is down"}

    for operations, name in kinds:
        operations.pause(name)
    assert [pause.until for pause in pauses()] == [None] * 3


def test_a_schedule_catches_up_when_its_pause_ends(app, url):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    app.schedules.pause("nightly", duration="30m")
    age_schedule(app, "nightly", 2 * DAY)
    drain(app)
    assert app.jobs.count() == 0

    store = Store(url)
    ended = update(schedules).values(paused_until=schedules.c.paused_until - 30 * MINUTE)
    store.write(lambda conn: conn.execute(ended))
    store.close()
    schedule = app.schedules.get("nightly")
    assert schedule.pause is None and schedule.lateness(app.reports.now()) < timedelta(minutes=1)
    with pytest.raises(Refused, match="not paused"):
        app.schedules.resume("nightly")

    with app.worker():
        wait_until(lambda: app.jobs.count(state="succeeded") == 1)
    assert [run.reason for run in app.schedules.past_runs("nightly") if run.outcome == "missed"] == [PAUSED]
    assert app.schedules.get("nightly").resumed_at == schedule.resumed_at
