"""The database's clock was ahead, and has stepped back."""

from datetime import timedelta

import pytest
from sqlalchemy import update

from tests.support.remedies import operator  # noqa: F401
from tests.support.schedules import DAY, daily, drain, move_back, noop_job, occurrences
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Refused, Workhorse
from workhorse.core.liveness import leases, recovery, worker_rows
from workhorse.model.settings import WorkerSettings
from workhorse.tables import schema
from workhorse.tables.store import Store

HOUR = timedelta(hours=1)


@pytest.fixture
def ahead(app, url):
    """Makes the same application, for which the database's clock is ahead."""
    made = []

    def ahead(by):
        made.append(other := Workhorse(url))
        other.registry, other.worker_settings = app.registry, app.worker_settings
        sql = other.jobs._store.sql
        sql.now_sql = f"({sql.now_sql} + {by // timedelta(microseconds=1)})"
        return other

    yield ahead
    for other in made:
        other.close()


def kinds(app):
    return {problem.kind for problem in app.problems()}


def test_a_worker_that_died_in_the_future_is_dead(shop):
    held, behind = shop.work.options(queue="q").enqueue_many([{"gate": True}, {}])
    victim = shop.start_worker()
    wait_until(shop.events)
    victim.kill(), victim.wait()
    move_back(shop.app, schema.workers.c.pid, victim.pid, -HOUR, "heartbeat_at", "polled_at")
    wait_until(lambda: "stuck" in kinds(shop.app) and shop.app.workers.list()[0].state == "dead")
    with shop.app.worker():
        wait_for_state(shop.app, behind, "succeeded")
    assert "worker lost" in shop.app.jobs.get(held.id).error


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_a_step_alone_gives_up_no_live_workers_job(app, url, step):
    job, store = noop_job(app).enqueue(), Store(url)
    me = worker_rows.Identity("host", 1, None, 10, worker_rows.Profile())
    me.id = store.write(lambda conn: worker_rows.register(conn, me, has_lock=False))
    with app.engine.begin() as connection:
        connection.execute(update(schema.jobs).values(phase="started", sort_key=me.id, claim=1, attempt=1))
    move_back(app, schema.workers.c.id, me.id, step, "heartbeat_at")
    rescuer = recovery.Rescuer("host:2", 3_600, WorkerSettings(abandon_after=600), has_waited=False)
    store.write(recovery.recover, me.id, rescuer)
    store.close()
    assert app.jobs.get(job.id).state == "started"


def test_a_lease_from_the_future_holds_up_no_alert(app, ahead):
    heard = []
    app.on_problem(heard.append)
    assert ahead(DAY).jobs._store.write(leases.take, "alert_lease", 1, 60)
    app.queues.pause("mail")
    assert app.send_alerts() and [problem.kind for problem in heard] == ["queue_paused"]


def test_a_schedule_that_is_ahead_is_brought_back_and_doubles_nothing(app, ahead, operator):  # noqa: F811
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    first = app.schedules.get("nightly").next_at
    drain(ahead(2 * DAY))
    drain(app)
    (problem,) = app.problems()
    assert (problem.kind, problem.severity, problem.schedule) == ("schedule_ahead", "critical", "nightly")

    operator.applies(problem, "schedules resume")
    assert (app.problems(), app.schedules.get("nightly").next_at) == ([], first)
    with pytest.raises(Refused, match="not paused"):
        app.schedules.resume("nightly")
    for days in (1, 2, 3):
        drain(ahead(days * DAY))
    assert occurrences(app, "nightly") == [first + DAY, first, first + 2 * DAY]


@pytest.mark.parametrize("timing", [{"cron": daily()}, {"every": "6h"}], ids=["cron", "every"])
def test_run_now_brings_back_a_schedule_that_was_declared_in_the_future(app, ahead, timing):
    app.schedule("sync", noop_job(app), **timing)
    drain(ahead(DAY))
    assert kinds(app) == {"schedule_ahead"}
    app.schedules.run("sync")
    drain(app)
    assert app.problems() == [] and app.schedules.get("sync").next_at < app.reports.now() + DAY
