"""Queues, schedules and workers, and the action log behind them all."""

import threading

import pytest

from tests.support.waiting import wait_for_state, wait_until


@pytest.mark.databases("sqlite")
def test_every_action_of_the_console_is_a_command_that_the_action_log_shows(operator, app, failed):
    release = threading.Event()
    hold = app.job(name="hold")(lambda: release.wait(120))
    app.command("digest", "true", cron="@yearly")
    first, _ = failed(), failed()
    stuck, other = hold.enqueue(), hold.enqueue()

    def does(line, action, target):
        result = operator(*line.split())
        (entry,) = app.reports.actions(limit=1)
        assert (result.status, entry.action) == (0, action), result.err
        assert target in entry.target and "@" in entry.actor

    with app.worker(pool_size=2):
        wait_for_state(app, stuck, "started"), wait_for_state(app, other, "started")
        does(f"workers drain {app.workers.list()[0].id}", "drain", "worker ")
        does(f"jobs reset {first.id}", "reset", f"job {first.id}")
        does("jobs reset --state failed --yes", "reset", "state:failed")
        does(f"jobs fail {other.id}", "fail", f"job {other.id}")
        does(f"jobs reset {stuck.id} --force", "reset", f"job {stuck.id}")
        release.set()
    does(f"jobs cancel {first.id}", "cancel", f"job {first.id}")
    does("jobs cancel --name explode --yes", "cancel", "name:explode")
    does("queues pause mail", "pause", "queue mail")
    does("queues resume mail", "resume", "queue mail")
    does("schedules pause digest", "pause", "schedule digest")
    does("schedules resume digest --skip-missed", "resume", "schedule digest")
    does("schedules run digest", "run", "schedule digest")
    assert len(app.reports.actions()) == 12


def test_a_paused_queue_shows_who_and_why(operator, app):
    app.job(name="mail", queue="mail")(lambda: None).enqueue()
    assert "1 due" in operator("queues", "pause", "mail", "--reason", "SMTP is down").out
    (queue,) = operator("queues", "list", "--match", "mail", "--json").json
    assert (queue["status"], queue["due"], queue["pause"]["reason"]) == ("paused", 1, "SMTP is down")
    assert operator("queues", "list", "--busiest", "--limit", 1, "--json").json == [queue]
    assert operator("queues", "resume", "mail").status == 0
    assert "not paused" in operator("queues", "resume", "mail").complaint


def test_schedules_are_steered_by_url_alone(operator, app):
    app.schedule("digest", app.job(name="send")(lambda token: None), params={"token": "hunter2"}, cron="@yearly")
    app.worker().drain()
    operator("schedules", "pause", "digest", "--reason", "holidays")
    assert "enqueues 0 jobs" in operator("schedules", "resume", "digest", "--dry-run").out
    (listed,) = operator("schedules", "list", "--json").json
    assert (listed["state"], listed["cron"], listed["params"]) == ("paused", "@yearly", {"token": "***"})
    operator("schedules", "resume", "digest")
    job = operator("schedules", "run", "digest", "--json").json
    assert app.jobs.get(job["id"]).schedule == "digest"
    app.worker().drain()
    assert "succeeded" in operator("schedules", "list").out
    assert operator("schedules", "list", "--match", "\udcff", "--json").json == []
    assert operator("schedules", "forget", "digest").status == 0
    assert "digest" in operator("schedules", "run", "digest").complaint
    assert [entry["action"] for entry in operator("actions", "--json").json] == ["forget", "run", "resume", "pause"]


def test_preview_follows_daylight_saving(cli):
    line = ("schedules", "preview", "30 2 * * *", "--timezone", "Europe/Zurich", "--after", "2027-03-27T00:00Z")
    skipping = cli(*line, "--count", 2, "--dst-gap", "skip", "--json")
    assert skipping.json == ["2027-03-27T02:30:00+01:00", "2027-03-29T02:30:00+02:00"]
    assert "2027-03-28T03:00:00+02:00" in cli(*line).out
    assert "never occurs" in cli("schedules", "preview", "0 0 30 2 *").complaint
    assert "Mars" in cli("schedules", "preview", "@daily", "--timezone", "Mars/Base").complaint


def test_a_worker_is_listed_and_drained_by_its_label(operator, app):
    with app.worker(pool_size=3, queues=["mail"]):
        (worker,) = operator("workers", "list", "--json").json
        assert (worker["state"], worker["pool_size"]) == ("running", 3)
        assert "finish its jobs" in operator("workers", "drain", worker["label"]).out
        wait_until(lambda: not app.workers.list())
    assert "no worker 99" in operator("workers", "drain", 99).complaint


@pytest.mark.databases("sqlite")
def test_an_override_shows_with_who_and_why_until_it_is_unset(operator):
    assert "concurrency 8, was 1" in operator("queues", "set", "mail", "--concurrency", 8, "--reason", "backlog").out
    for command in (("list",), ("show", "mail")):
        assert "backlog" in operator("queues", *command).out
    for bad in ("0", "many", "1.5"):
        assert "concurrency must be" in operator("queues", "set", "mail", "--concurrency", bad).complaint
    operator("queues", "set", "mail", "--concurrency", "none")
    assert operator("queues", "show", "mail", "--json").json["concurrency"] is None
    assert "concurrency 1" in operator("queues", "unset", "mail").out
    assert "no override" in operator("queues", "unset", "mail").complaint


@pytest.mark.databases("sqlite")
def test_a_pause_with_an_end_shows_it(operator, app):
    app.command("digest", "true", cron="@yearly")
    app.worker().drain()
    for group, name in (("queues", "mail"), ("types", "send"), ("schedules", "digest")):
        assert "paused for 30m" in operator(group, "pause", name, "--for", "30m", "--reason", "a move").out
        listing = operator(group, "list").out
        assert "paused until 20" in listing or "paused for another" in listing
        refusal = operator(group, "pause", name, "--for", "3M")
        assert refusal.status and "minutes or months" in refusal.err
    assert "paused until" in operator("queues", "show", "mail").out
