"""Schedules that no code declares."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job, runs
from tests.support.waiting import wait_until
from workhorse import InvalidInput, NotFound, Refused, Workhorse, current_job
from workhorse.schedules import notable
from workhorse.schedules import runs as stored_runs
from workhorse.testing import sandbox

only_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def report(app):
    @app.job(name="report")
    def report(id: int = 0) -> None:
        if id < 0:
            raise ValueError("no such customer")

    return report


def age(app, *keys, by=DAY):
    for key in keys:
        age_schedule(app, key, by, "due_at", "next_at", "look_at", "check_at")


def keys(app):
    return [one.key for one in app.schedules.list()]


def kinds(app):
    return [(problem.kind, problem.schedule) for problem in app.problems()]


def test_it_fires_if_and_only_if_its_transaction_commits(app, report):
    with Session(app.engine) as session:
        app.schedules.set("lost", report, every=0.01, session=session)
        session.rollback()
        app.schedules.set("kept", report, cron=daily(), params={"id": 1}, session=session)
        app.schedules.set("kept", report, cron=daily(), params={"id": 2}, session=session)
        session.commit()
        assert app.schedules.remove("kept", session=session)
        session.rollback()
    age(app, "kept")
    drain(app)
    assert [(job.schedule, app.jobs.get(job.id).arguments, job.state) for job in app.jobs.list()] == [
        ("kept", {"id": 2}, "succeeded")
    ]
    assert app.schedules.get("kept").recent == ["succeeded"] and app.problems() == []
    assert (app.schedules.remove("kept"), app.schedules.remove("kept"), keys(app)) == (True, False, [])


@only_sqlite
def test_a_running_worker_fires_it_again_and_again(app, report):
    with app.worker():
        app.schedules.set("often", report, every=0.05)
        wait_until(lambda: len(app.schedules.get("often").recent) >= 3)


def test_it_follows_an_async_session(app, report, url):
    url = make_url(url)
    driver = {"sqlite": "aiosqlite", "postgresql": "psycopg"}.get(url.get_backend_name(), "aiomysql")
    pytest.importorskip(driver)

    async def main():
        engine = create_async_engine(url.set(drivername=f"{url.get_backend_name()}+{driver}"))
        await app.schedules.set_async("gone", report, every="1h")
        async with AsyncSession(engine) as session:
            await app.schedules.set_async("lost", report, every="1h", session=session)
            await session.rollback()
            await app.schedules.set_async("kept", report, every="1h", session=session)
            assert await app.schedules.remove_async("gone", session=session)
            with pytest.raises(InvalidInput, match="async"):
                app.schedules.set("never", report, every="1h", session=session)
            await session.commit()
        await engine.dispose()

    asyncio.run(main())
    assert keys(app) == ["kept"]


@only_sqlite
def test_it_commits_with_a_job_and_with_a_batch(app, report):
    @app.job(name="subscribe")
    def subscribe(key: str, fails: bool) -> None:
        app.schedules.set(key, report, every="1h")
        current_job().session.rollback()
        assert not fails

    subscribe.enqueue("by-job", False), subscribe.enqueue("by-failed-job", True)
    drain(app)
    with app.batch():
        app.schedules.set("by-batch", report, every="1h")
    with contextlib.suppress(KeyError), app.batch():
        app.schedules.set("by-failed-batch", report, every="1h")
        raise KeyError
    assert keys(app) == ["by-batch", "by-job"]


def test_in_a_sandbox_it_follows_a_session_of_another_database():
    app = Workhorse()
    noop = noop_job(app)
    with sandbox(app) as jobs, Session(create_engine("sqlite://")) as session:
        app.schedules.set("lost", noop, every="1h", session=session)
        session.rollback()
        app.schedules.set("kept", noop, every="1h", session=session)
        assert keys(app) == []
        session.commit()
        app.schedules.run("kept")
        assert keys(app) == ["kept"] and len(jobs.enqueued()) == 1


@pytest.mark.databases("postgres", "mariadb")
def test_an_open_transaction_holds_up_only_the_schedules_that_it_has_set(app, report):
    held = [f"held-{number}" for number in range(55)]
    for key in (*held, "free"):
        app.schedules.set(key, report, cron=daily())
    age(app, *held, by=2 * DAY), age(app, "free")
    with Session(app.engine) as session:
        for key in held:
            app.schedules.set(key, report, cron=daily(), params={"id": 1}, session=session)
        drain(app)
        assert [job.schedule for job in app.jobs.list()] == ["free"]
        session.commit()
    drain(app)
    assert app.jobs.count(state="succeeded") == 56


@only_sqlite
def test_it_outlives_a_deploy_and_takes_up_its_jobs_new_options(app, other_app, report):
    app.schedule("declared", report, cron=daily())
    app.schedules.set("report-7", report, cron=daily(), priority=3)
    drain(app)
    age_schedule(app, "report-7", 3 * DAY, "declared_at")
    age(app, "report-7")
    other_app.job(lambda id=0: None, name="report", queue="reports", priority=1)
    drain(other_app)
    assert [(job.queue, job.priority, job.state) for job in runs(app, "report-7")] == [("reports", 3, "succeeded")]
    assert kinds(app) == [("schedule_removed", "declared")]


@only_sqlite
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"cron": "0 25 * * *"}, "schedule 'report-7': cron expression '0 25 .*hour"),
        ({"cron": "@daily", "timezone": "Mars/Base"}, "Mars"),
        ({"cron": "@reboot"}, "only for a schedule that is declared"),
        ({"every": "1h", "alert_to": "mailto://a@example.com"}, "alert_to is never stored"),
        ({"every": "1h", "params": {"customer": 1}}, "customer"),
        ({"every": "1h", "job": "command:dump"}, "unknown job"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(app, report, wrong, message):
    app.command("dump", "true", cron="@yearly")
    app.schedules.set("report-7", report, cron=daily())
    before = app.schedules.get("report-7")
    with pytest.raises((InvalidInput, NotFound), match=message):
        app.schedules.set("report-7", **{"job": report} | wrong)
    assert app.schedules.get("report-7") == before


def test_a_key_is_either_declared_or_set(app, other_app, report):
    app.schedule("declared", report, cron=daily())
    drain(app)
    noop = noop_job(other_app)
    for change in (
        lambda: app.schedules.set("declared", report, every="1h"),
        lambda: other_app.schedules.set("declared", noop, every="1h"),
        lambda: other_app.schedules.set_time("declared", every="1h"),
        lambda: other_app.schedules.remove("declared"),
    ):
        with pytest.raises(Refused, match="is declared in code"):
            change()
    app.schedules.set("set", report, every="1h")
    other_app.schedule("set", noop, every="2h")
    with pytest.raises(Refused, match="schedules remove set"):
        drain(other_app)
    assert [(one.declaration.job, one.declaration.every) for one in app.schedules.list()] == [
        ("report", None),
        ("report", 3600),
    ]


def test_a_paused_one_costs_no_poll_anything_and_catches_up_later(app, report):
    app.schedules.set("report-7", report, cron=daily(), catch_up="run")
    app.schedules.pause("report-7")
    age_schedule(app, "report-7", 3 * DAY, "due_at", "next_at", "look_at")
    drain(app)
    app.schedules.set("report-7", report, cron=daily(), catch_up="run")
    assert app.jobs._store.read(stored_runs.outlook)[1] > 60 and kinds(app) == [("schedule_paused", "report-7")]
    app.schedules.resume("report-7")
    drain(app)
    first, *_ = made_up = [job.occurrence for job in runs(app, "report-7")]
    app.schedules.run_range("report-7", first, first + DAY)
    drain(app)
    assert [job.occurrence for job in runs(app, "report-7")] == [first + n * DAY for n in (0, 1, 2, 0, 1)]
    assert len(made_up) == 3


def test_problems_find_each_kind_among_many_and_stay_few(app, report):
    failing = [f"failing-{number:02}" for number in range(notable.MOST_OF_A_KIND + 2)]
    with Session(app.engine) as session, session.begin():
        for key in failing:
            app.schedules.set(key, report, cron=daily(), params={"id": -1}, session=session)
        app.schedules.set("fine", report, cron=daily(), session=session)
        app.schedules.set("missed", report, cron=daily(), session=session)
        app.schedules.set("expired", report, cron=daily(), expires_after="1m", session=session)
        app.schedules.set("silent", report, cron=daily(), expect_success_within=0.001, session=session)
    age(app, *failing, "expired"), age(app, "missed", by=3 * DAY)
    drain(app)
    with app.worker():
        assert kinds(app) == [
            *(("schedule_failing", key) for key in failing[:-2]),
            ("schedule_silent", "silent"),
            ("expiries", "expired"),
            ("schedule_missed", "missed"),
        ]
    age(app, "fine")
    assert "no_worker" in dict(kinds(app))
    assert "missed" not in [one.key for one in app.schedules.notable(others=1)]
    now = app.reports.now()
    (track,) = app.reports.timeline(now - 4 * DAY, now + timedelta(hours=20), match="MISS").tracks
    assert [run.outcome for run in track.runs] == ["missed", "missed", "succeeded"] and len(track.coming) == 1


@only_sqlite
def test_the_cli_sets_shows_and_removes_one(operator, app, project):
    project.write("shop.py", "from workhorse import Workhorse\napp = Workhorse()\n@app.job\ndef report(id: int): ...\n")
    made = ("schedules", "set", "report-7", "shop.report", '{"id": 7}', "--app", "shop:app", "--timezone", "Asia/Tokyo")
    assert "hour" in operator(*made, "--cron", "0 25 * * *").complaint and keys(app) == []
    assert "0 7 * * mon Asia/Tokyo, next at" in operator(*made, "--cron", "0 7 * * mon").out
    assert "0 9 * * * Asia/Tokyo" in operator("schedules", "set", "report-7", "--cron", "0 9 * * *").out
    assert "never occurs" in operator("schedules", "set", "report-7", "--cron", "0 9 30 2 *").complaint
    assert "give the JOB" in operator("schedules", "set", "report-7", "--queue", "q").complaint
    (shown,) = operator("schedules", "list", "--after", "report-6", "--json").json
    assert (shown["cron"], shown["params"], shown["set_at_run_time"]) == ("0 9 * * *", {"id": 7}, True)
    assert operator("schedules", "remove", "report-7").status == 0 and keys(app) == []
    assert "unknown schedule" in operator("schedules", "remove", "report-7").complaint
    assert [one.action for one in app.reports.actions()] == ["forget", "set"]
