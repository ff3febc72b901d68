"""What is kept about job names, deploys and outages."""

import time
from datetime import timedelta

import pytest
from sqlalchemy import func, select

from tests.support.schedules import DAY, drain, move_back, noop_job
from tests.support.waiting import wait_until
from workhorse import InvalidInput, JobFilter, Snooze, Workhorse
from workhorse.history import activity, summaries
from workhorse.tables import schema

HOUR = timedelta(hours=1)


def start(url, *, name=None, release=None, jobs=("a", "b"), code="pass"):
    """Runs a worker of another version of an application, to its end."""
    app, scope = Workhorse(url, name=name, release=release), {"__name__": "no_file"}
    for job in jobs:
        exec(f"def {job}(): {code}", scope)
        app.job(scope[job], name=job)
    drain(app)
    app.close()


def test_summaries_count_each_attempt_and_outlive_the_jobs(app, operator):
    snoozes = [Snooze(0)]

    @app.job(name="work", retries=0)
    def work(seconds: float):
        time.sleep(seconds)  # A negative one fails.

    @app.job(name="patient")
    def patient():
        if snoozes:
            raise snoozes.pop()

    work.enqueue_many([{"seconds": one} for one in (0, 0, 0, -1)])
    patient.enqueue()
    began_at = time.monotonic()
    drain(app)
    # A busy machine can make any attempt slow, but none so far has taken longer than the whole drain.
    quick = time.monotonic() - began_at
    slowest = work.enqueue(3 * quick)
    with app.worker():
        wait_until(lambda: sum(one.runs for one in app.types.list()) == 7)
    assert app.jobs.apply("delete", JobFilter()).changed == 6
    for since in ("1h", "6h", "24h", "7d", "30d"):
        found = app.types.list(since)
        assert [(one.name, one.runs, one.failures) for one in found] == [("work", 5, 1), ("patient", 2, 0)]
        assert found[0].p50 < 2 * quick < found[0].p95 and found[0].wait > 0 and any(found[0].series[-2:])
        assert sum(one.share for one in found) == pytest.approx(1)
        assert app.types.slowest("work", since)[0].job_id == slowest.id
    assert app.jobs._store.read(summaries.usual, ["work", "unknown"])["work"].runs == 4
    assert 'workhorse_job_duration_seconds{name="work",quantile="0.95"} ' in operator("metrics").out

    assert operator("types", "pause", "idle", "--reason", "a test").status == 0
    assert "a test" in operator("types", "list").out.splitlines()[-1]
    assert operator("types", "resume", "idle").status == 0
    assert [one["name"] for one in operator("types", "list", "--json").json] == ["work", "patient"]
    assert "30 days" in operator("types", "list", "--since", "31d").complaint


def test_a_slowdown_names_its_deploy(app, other_app, operator):
    other_app.registry.release = "v2"
    for version, seconds in ((app, 0.01), (other_app, 0.6)):
        version.job(lambda seconds: time.sleep(seconds), name="render").enqueue_many([{"seconds": seconds}] * 10)
        drain(version)
    (slow,) = app.jobs._store.read(summaries.slowdowns)
    assert slow.factor > 3 and slow.deploy.release == "v2" and slow.deploy.at <= slow.since + timedelta(seconds=1)
    assert app.jobs._store.read(summaries.usual, ["render"])["render"].p50 == slow.before
    assert "after the deploy of v2" in operator("types", "list").out


def test_old_periods_are_coarse_and_then_go(app):
    now = app.reports.now()
    app.reports.record_past(attempts=[("work", now - n * 5 * HOUR - HOUR / 3, 1.0) for n in range(200)])
    runs = [app.types.list(since)[0].runs for since in ("1h", "24h", "7d", "30d")]
    assert runs[:2] == [1, 5] and 34 <= runs[2] <= 35 and 144 <= runs[3] <= 149
    app.jobs._store.write(activity.fold_old)
    assert app.reports.totals() == (200, 0)
    assert 139 <= sum(one.succeeded for one in app.reports.activity(30 * 24 * 60, step=24 * 60)) <= 144
    assert app.jobs._store.read(lambda conn: conn.scalar(select(func.count()).select_from(schema.summaries))) < 80


def test_only_changed_code_or_a_new_release_is_a_deploy(app, url):
    steps = [
        ({}, 0),
        ({}, 0),
        ({"jobs": ("x", "y")}, 0),  # Another application.
        ({}, 0),
        ({"code": "return 1"}, 1),
        ({"jobs": ("x", "y")}, 1),
        ({"code": "return 1", "release": "v2"}, 2),
        ({}, 3),  # A rollback.
    ]
    for version, count in steps:
        start(url, **version)
        assert len(app.reports.deploys()) == count, version
    assert [one.release for one in app.reports.deploys()] == [None, "v2", None]


def test_an_old_worker_that_restarts_during_a_rollout_is_no_deploy(app, url):
    noop_job(app, "a"), noop_job(app, "b")
    with app.worker():
        start(url)
    drain(app)
    assert len(app.reports.deploys()) == 1


def test_an_outage_is_a_time_with_no_worker_at_all(app):
    def outages():
        return app.reports.timeline(app.reports.now() - DAY, app.reports.now()).outages

    assert outages() == []
    with app.worker():
        move_back(app, schema.meta.c.name, "last_worker", HOUR, "amount")
        drain(app)
        assert outages() == []
    move_back(app, schema.meta.c.name, "last_worker", HOUR, "amount")
    (lasting,) = outages()
    with app.worker():
        (over,) = outages()
    assert lasting.end is None and over.start == lasting.start and over.end - over.start >= HOUR
    with pytest.raises(InvalidInput, match="after its start"):
        app.reports.timeline(over.end, over.start)
