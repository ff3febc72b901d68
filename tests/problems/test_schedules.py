import threading
from datetime import timedelta

import pytest
from sqlalchemy import select

from tests.support.schedules import DAY, EVERY_SECOND, age_job, age_schedule, daily, drain, hourly, noop_job, runs
from tests.support.waiting import wait_for_state, wait_until
from workhorse.schedules import lateness
from workhorse.tables import schema

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


@pytest.mark.parametrize("was_removed", [False, True])
def test_late_since_no_live_worker_declares_it(app, other_app, operator, was_removed):
    app.schedule("nightly export", noop_job(app), cron=daily())
    drain(app)
    age_schedule(app, "nightly export", DAY)
    with other_app.worker():
        problem = operator.finds("schedule_late")
        assert (problem.schedule, problem.cause) == ("nightly export", "No running worker has it.")
        if was_removed:
            operator.applies(problem, "schedules forget")
        else:
            drain(app)
        assert app.problems() == []


def test_late_since_its_job_waits_in_a_paused_queue(app, operator):
    app.schedule("nightly", noop_job(app), cron=daily(), queue="reports")
    app.queues.pause("reports", "audit")
    with app.worker():
        age_schedule(app, "nightly", DAY)
        (job,) = wait_until(lambda: runs(app, "nightly"))
        operator.is_left_with("queue_paused")
        age_job(app, job, MINUTE, "created_at")
        late = operator.finds("schedule_late")
        assert "waits in queue reports: paused by" in late.cause and late.console_remedy.startswith("`p`")
        operator.applies(operator.finds("queue_paused"), "queues resume")
        wait_for_state(app, job, "succeeded")
        assert app.problems() == []


def test_late_since_a_run_holds_back_two_occurrences(app, operator, project):
    app.command("sync", "mkdir first && sleep 100; true", cron=hourly(), cwd=project.folder)
    with app.worker():
        job = wait_for_state(app, app.schedules.run("sync"), "started")
        wait_until((project.folder / "first").exists)
        age_schedule(app, "sync", HOUR)
        assert app.problems() == []
        age_schedule(app, "sync", HOUR)
        problem = operator.finds("schedule_late")
        assert f"held back by #{job.id}, which has run" in problem.summary
        operator.applies(problem, "jobs cancel")
        wait_until(lambda: app.schedules.get("sync").recent == ["cancelled", "succeeded"])
        assert app.problems() == []


@pytest.mark.databases("sqlite")
def test_a_row_of_slow_runs_is_one_problem_until_a_run_ends_in_time(app, operator):
    permits = threading.Semaphore(0)
    app.schedule("sync", app.job(lambda: permits.acquire(timeout=60), name="sync"), cron=hourly())
    with app.worker():
        slow = wait_for_state(app, app.schedules.run("sync"), "started")
        age_job(app, slow, 2 * HOUR, "started_at")
        age_schedule(app, "sync", 2 * HOUR)
        key = operator.finds("schedule_late").key
        permits.release()
        wait_until(lambda: len(runs(app, "sync")) == 2)
        assert [problem.key for problem in app.problems()] == [key]
        permits.release()
        operator.is_left_with()


@pytest.mark.databases("mariadb", "postgres")
def test_late_since_its_workers_cannot_fire_it(app, operator, monkeypatch):
    monkeypatch.setattr(lateness, "REACTION_TIME", 0.1)
    app.schedule("sync", noop_job(app), cron=EVERY_SECOND, max_lateness=0)
    with app.worker(), app.engine.connect() as holder:
        holder.execute(select(schema.schedules).with_for_update())
        wait_until(lambda: "are not firing it" in str(app.problems()))
        holder.rollback()
        operator.is_left_with()


@pytest.mark.parametrize(("cron", "tolerated"), [(hourly, 1), (daily, 0)])
def test_a_failing_schedule(app, operator, cron, tolerated):
    errors = [OSError("disk full")] * (tolerated + 1)

    @app.job
    def export():
        if errors:
            raise errors.pop()

    app.schedule("export", export, cron=cron())
    for _ in range(tolerated + 1):
        drain(app)
        assert app.problems() == []
        app.schedules.run("export")
    drain(app)
    (problem,) = app.problems()
    assert (problem.kind, problem.count) == ("schedule_failing", tolerated + 1)
    assert "disk full" in problem.cause

    operator.applies(problem, "jobs show")
    operator.applies(problem, "schedules run")
    drain(app)
    assert app.problems() == []


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_day_without_any_worker_does_not_look_healthy(app, other_app, operator, is_wanted):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    age_schedule(app, "nightly", 2 * DAY, "declared_at")
    assert not app.schedules.get("nightly").retired
    assert operator.finds("no_worker").severity == "critical"
    with other_app.worker():
        operator.is_left_with()
    drain(app) if is_wanted else operator.types("schedules", "forget", "nightly")
    assert app.problems() == []


def test_a_silent_schedule(app, operator):
    app.schedule("backup", noop_job(app), cron=daily(), expect_success_within="26h")
    drain(app)
    for since in ("created_at", "last_success_at"):
        age_schedule(app, "backup", 25 * HOUR, since)
        assert app.problems() == []
        age_schedule(app, "backup", 2 * HOUR, since)
        operator.applies(operator.finds("schedule_silent"), "schedules run")
        drain(app)
    assert app.problems() == []


def test_a_run_that_expired(app, operator):
    app.schedule("digest", noop_job(app), cron=daily(), expires_after="1h")
    drain(app)
    age_schedule(app, "digest", DAY)
    drain(app)
    (problem,) = app.problems()
    assert (problem.kind, problem.schedule, problem.job.state) == ("expiries", "digest", "expired")
    operator.applies(problem, "schedules run")
    drain(app)
    assert app.problems() == []


def test_a_paused_schedule_is_a_notice_and_not_late(app, operator):
    app.schedule("digest", noop_job(app), cron=daily())
    drain(app)
    app.schedules.pause("digest", "holidays")
    age_schedule(app, "digest", DAY)
    (problem,) = app.problems()
    assert (problem.kind, problem.severity) == ("schedule_paused", "notice")
    assert "holidays" in problem.summary
    operator.applies(problem, "schedules resume")
    drain(app)
    assert app.problems() == []


@pytest.mark.parametrize("catch_up", ["run_once", "run"])
def test_what_passed_during_a_pause_is_not_late_on_resuming(app, gate, monkeypatch, catch_up):
    app.schedule("digest", "slow", cron=daily(), catch_up=catch_up, expect_success_within="26h")
    drain(app)
    app.schedules.pause("digest")
    age_schedule(app, "digest", 5 * DAY, "due_at", "next_at", "created_at")
    monkeypatch.setattr(lateness, "REACTION_TIME", 60)
    with app.worker():
        app.schedules.resume("digest")
        try:
            seen = set()
            wait_until(lambda: seen.update(one.kind for one in app.problems()) or app.jobs.count(state="started"))
            assert not {kind for kind in (*seen, *(one.kind for one in app.problems())) if "schedule" in kind}
        finally:
            gate.set()


def test_a_resumed_schedule_that_nobody_fires_is_late_after_all(app, operator):
    app.schedule("digest", noop_job(app), cron=daily())
    drain(app)
    app.schedules.pause("digest")
    age_schedule(app, "digest", DAY)
    app.schedules.resume("digest")
    assert app.schedules.get("digest").lateness(app.reports.now()) < HOUR
    age_schedule(app, "digest", MINUTE, "resumed_at")
    operator.finds("no_worker")


def test_a_failed_run_that_holds_an_ordered_queue_can_be_reset_before_the_next(app, operator):
    outcomes = [None, None, OSError()]

    @app.job
    def export():
        if error := outcomes.pop():
            raise error

    app.queue("exports", ordered=True)
    app.schedule("nightly", export, cron=daily(), queue="exports")
    drain(app)
    app.schedules.run("nightly")
    drain(app)
    age_schedule(app, "nightly", DAY)
    drain(app)
    assert [job.state for job in runs(app, "nightly")] == ["failed", "waiting"]
    operator.applies(operator.finds("held"), "jobs reset")
    drain(app)
    first, second = runs(app, "nightly")
    assert (first.state, second.state) == ("succeeded", "succeeded") and first.finished_at <= second.started_at


def test_workers_that_declare_a_schedule_differently(app, other_app, operator):
    app.command("mirror", "echo old", cron=daily())
    other_app.command("mirror", "echo new", cron=daily())
    with app.worker() as old, other_app.worker():
        assert operator.finds("schedule_conflict").schedule == "mirror"
        old.shutdown()
        assert app.problems() == []


def test_a_deploy_that_was_taken_back_has_left_its_declaration(app, other_app, operator):
    app.command("mirror", "true", cron=daily())
    other_app.command("mirror", "true", cron=hourly())
    with app.worker():
        drain(other_app)
        assert "a worker that has ended" in operator.finds("schedule_conflict").summary
        drain(app)
        assert app.problems() == []


def test_a_failing_schedule_that_was_renamed_is_to_be_forgotten(app, other_app, operator, capsys):
    app.command("one", "false", cron=daily())
    drain(app)
    app.schedules.run("one")
    drain(app)
    operator.applies(operator.finds("schedule_failing"), "jobs show")
    assert capsys.readouterr().out.count("CommandFailed") == 1
    assert "schedules run one" in operator.finds("schedule_failing").remedy
    with other_app.worker():
        wait_until(lambda: "No running worker has it" in operator.finds("schedule_failing").remedy)
        operator.types("schedules", "list")
        assert "no running worker has it" in capsys.readouterr().out
        operator.applies(operator.finds("schedule_failing"), "schedules forget")
        operator.is_left_with()
