import threading
from datetime import timedelta

import pytest

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job, occurrences, runs, write_config
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, NotFound, Refused, Workhorse
from workhorse.worker.declarations import Declarations


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either cron or every"),
        ({"cron": "@daily", "every": 5}, "either cron or every"),
        ({"cron": "0 0 30 2 *"}, "never occurs"),
        ({"cron": "61 * * * *"}, "not a valid minute"),
        ({"cron": 5}, "cron must be a text"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "unknown time zone"),
        ({"every": 5, "timezone": "Mars/Olympus"}, "unknown time zone"),
        ({"every": 0}, "every must be longer than 0"),
        ({"every": 5, "catch_up": "all"}, "unknown catch_up"),
        ({"every": 5, "catch_up": "skip"}, "needs grace"),
        ({"every": 5, "grace": 5}, "only with"),
        ({"every": 5, "max_catch_up": 0}, "max_catch_up"),
        ({"every": 5, "overlap": "never"}, "unknown overlap"),
        ({"every": 5, "alert_after": 0}, "alert_after"),
        ({"every": 5, "expire_after": 5}, "did you mean 'expires_after'"),
        ({"every": 5, "queue": " "}, "queue"),
        ({"every": 5, "params": {"day": "monday"}}, "day"),
        ({"every": 5, "params": {"day": 1, "night": 2}}, "night"),
    ],
)
def test_a_bad_declaration_names_its_schedule(options, cause):
    app = Workhorse()

    @app.job
    def report(day: int = 1): ...

    with pytest.raises(InvalidInput, match=f"^schedule 'nightly': .*{cause}"):
        app.schedule("nightly", report, **options)
    assert not app.registry.schedules


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"command": " "}, "empty"),
        ({"command": []}, "empty"),
        ({"command": ["sleep", 5]}, "list of texts"),
        ({"command": "echo \0"}, "NUL"),
        ({"command": "true", "cwd": 5}, "cwd"),
        ({"command": "true", "env": ["A=1"]}, "env"),
        ({"command": "true", "env": {"A=": "1"}}, "name of a variable"),
        ({"command": "true", "env": {"A": None}}, "A must be a text"),
        ({"command": "true", "host": ""}, "host"),
    ],
)
def test_a_bad_command_names_its_schedule(options, cause):
    with pytest.raises(InvalidInput, match=f"^schedule 'mirror': .*{cause}"):
        Workhorse().command("mirror", every=5, **options)


def test_a_key_is_neither_blank_nor_repeated_and_the_job_is_known():
    app = Workhorse()
    app.command("mirror", "true", every=5)
    with pytest.raises(InvalidInput, match=r"'mirror'.*twice"):
        app.schedule("mirror", noop_job(app), every=5)
    with pytest.raises(InvalidInput, match="blank"):
        app.command(" ", "true", every=5)
    with pytest.raises(InvalidInput, match=r"'other'.*unknown job"):
        app.schedule("other", "nope", every=5)


def test_a_new_schedule_first_fires_at_its_next_occurrence(app):
    for key in ("nightly", "Nightly", "nightly "):
        app.command(key, "true", cron=daily())
    drain(app)
    listed = app.schedules.list()
    assert sorted(one.key for one in listed) == ["Nightly", "nightly", "nightly "]
    assert all(timedelta() < one.next_at - one.created_at < DAY for one in listed)
    assert app.jobs.count() == 0


@pytest.mark.databases("sqlite")
def test_the_zone_of_the_declaring_host_is_stored_for_all(app, url, project):
    project.env["TZ"] = "Asia/Kathmandu"
    write_config(project, url, '[schedules.nightly]\ncron = "0 3 * * *"\ncommand = "true"')
    assert project.run("run", "--drain").returncode == 0
    schedule = app.schedules.get("nightly")
    assert (schedule.declaration.timezone, f"{schedule.next_at:%H:%M}") == ("Asia/Kathmandu", "21:15")


@pytest.mark.databases("sqlite")
def test_a_weekly_schedule_that_restarts_daily_fires_once(app):
    weekday = (app.reports.now().isoweekday() + 3) % 7
    app.schedule("weekly", noop_job(app), cron=f"0 12 * * {weekday} UTC")
    drain(app)
    for _ in range(7):
        if not runs(app, "weekly"):  # After its run, moving it back again would be another week.
            age_schedule(app, "weekly", DAY)
        drain(app)
    assert [job.state for job in runs(app, "weekly")] == ["succeeded"]


def test_a_changed_expression_keeps_what_was_due_and_adds_nothing(app, other_app):
    app.schedule("nightly", noop_job(app), cron=daily(), catch_up="run")
    drain(app)
    age_schedule(app, "nightly", 2 * DAY)
    due_at = app.schedules.get("nightly").next_at

    other_app.schedule("nightly", noop_job(other_app), cron=daily(hours_from_now=20), catch_up="run")
    drain(other_app)
    drain(other_app)
    assert occurrences(app, "nightly") == [due_at, due_at + DAY]
    assert app.schedules.get("nightly").next_at == due_at + 2 * DAY + timedelta(hours=8)


def test_an_old_worker_fires_by_the_row_and_leaves_new_things_to_a_new_one(app, other_app):
    app.schedule("nightly", noop_job(app, "old_job"), cron=daily())
    other_app.schedule("nightly", noop_job(other_app, "new_job"), cron=daily(), priority=7)
    other_app.schedule("novel", "new_job", cron=daily())

    with app.worker():
        drain(other_app)
        for key in ("novel", "nightly"):
            age_schedule(app, key, DAY)
        (job,) = wait_until(lambda: runs(app, "nightly"))
        wait_for_state(app, app.find_job("old_job").enqueue(), "succeeded")
        assert (job.name, job.priority, app.jobs.get(job.id).state) == ("new_job", 7, "waiting")
        assert runs(app, "novel") == []
        with other_app.worker():
            wait_until(lambda: app.jobs.count(name="new_job", state="succeeded") == 2)
    assert app.jobs.count(name="new_job") == 2


@pytest.mark.databases("sqlite")
def test_a_worker_that_only_adds_leaves_a_row_as_it_is(app, other_app):
    app.command("nightly", "true", cron=daily(), priority=1)
    drain(app)
    for key in ("nightly", "added"):
        other_app.command(key, "true", cron=daily(), priority=2)
    drain(other_app, rewrite_declarations=False)
    assert {one.key: one.declaration.options.priority for one in app.schedules.list()} == {"added": 2, "nightly": 1}


@pytest.mark.databases("sqlite")
def test_a_row_is_retired_after_a_day_and_can_come_back(app, other_app):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    age_schedule(app, "nightly", DAY)
    age_schedule(app, "nightly", DAY - timedelta(minutes=1), "declared_at")
    noop_job(other_app)
    drain(other_app)
    assert [problem.kind for problem in app.problems()] == ["schedule_removed"]

    app.schedules.pause("nightly", "not needed")
    age_schedule(app, "nightly", timedelta(minutes=15), "declared_at")
    retired = app.schedules.get("nightly")
    assert retired.retired
    assert app.problems() == []

    drain(app)
    back = app.schedules.get("nightly")
    assert (back.retired, back.pause, back.next_at) == (False, retired.pause, retired.next_at)


def test_forgetting_is_refused_while_a_worker_declares_it_and_keeps_the_jobs(app, other_app):
    app.schedule("nightly", noop_job(app), cron=daily())
    with app.worker(), pytest.raises(Refused, match="declares schedule 'nightly'"):
        app.schedules.forget("nightly")
    job = app.schedules.run("nightly")
    app.schedules.forget("nightly")

    noop_job(other_app)
    drain(other_app)
    assert app.jobs.get(job.id).state == "succeeded"
    with pytest.raises(NotFound, match="unknown schedule"):
        app.schedules.get("nightly")


def test_a_refresh_writes_what_was_declared_since(app):
    declarations = Declarations(app.worker()._context, rewrite=True)
    assert declarations.refresh() is None
    later = [
        lambda: noop_job(app),
        lambda: app.schedule("nightly", "noop", cron=daily()),
        lambda: app.command("mirror", "true", cron=daily()),
        lambda: app.queue("mail", concurrency=3),
        lambda: app.on_problem(print),
    ]
    for declare in later:
        declare()
        assert (profile := declarations.refresh()) and declarations.refresh() is None
    assert {"noop", "command:mirror"} <= profile.job_names
    assert [one.key for one in app.schedules.list()] == sorted(profile.schedules) == ["mirror", "nightly"]
    app.find_job("noop").options(queue="mail").enqueue()
    assert app.queues.get("mail").concurrency == 3


def test_a_snapshot_holds_each_declaration_whole_while_another_thread_declares():
    app = Workhorse()
    declaring = threading.Thread(target=lambda: [app.command(f"c{n}", "true", every=5) for n in range(2_000)])
    first = app.registry.version
    declaring.start()
    while declaring.is_alive():
        seen = app.registry.snapshot()
        assert sum(1 for _ in seen.schedules) == len(seen.commands) == seen.version - first
    assert app.registry.version == first + 2_000


def test_each_test_may_bind_a_database_of_its_own_unless_a_worker_runs(tmp_path):
    app = Workhorse()
    noop = noop_job(app)
    for name, closes in (("one", True), ("two", False), ("three", True)):
        app.bind(f"sqlite:///{tmp_path}/{name}.db")
        noop.enqueue()
        with app.worker(), pytest.raises(InvalidInput, match=rf"a worker uses the database .*{name}\.db"):
            app.bind(f"sqlite:///{tmp_path}/other.db")
        drain(app)
        assert app.jobs.count(state="succeeded") == 1
        if closes:
            app.close()
