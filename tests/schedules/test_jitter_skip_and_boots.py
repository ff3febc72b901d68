import socket
from datetime import timedelta

import pytest

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job, runs
from tests.support.waiting import wait_for_state
from workhorse import Workhorse
from workhorse.history.records import MISSED, SLOW_RUN, Run
from workhorse.schedules import past_runs

on_sqlite = pytest.mark.databases("sqlite")


@on_sqlite
def test_jitter_delays_a_run_and_is_not_lateness(app):
    app.schedule("task", noop_job(app), cron=daily(), jitter="30d")
    drain(app)
    age_schedule(app, "task", DAY)
    drain(app)
    [job], declared = runs(app, "task"), app.schedules.get("task").declaration
    assert job.perform_at - job.occurrence == declared.delay("task", job.occurrence)
    delays = {declared.delay("task", job.occurrence + number * DAY) for number in range(20)}
    assert len(delays) == 20 and all(timedelta() <= delay < DAY for delay in delays)
    [punctual] = past_runs.with_jitter([Run("task", job.occurrence, "started", started_at=job.perform_at)], declared)
    assert punctual.lateness == 0


@on_sqlite
def test_an_occurrence_that_finds_a_run_in_its_way_is_dropped_and_is_no_problem(app):
    app.schedule("task", noop_job(app), cron=daily(), overlap="skip", queue="theirs")
    drain(app)
    in_the_way = app.schedules.run("task")
    age_schedule(app, "task", DAY)
    drain(app, queues=["ours"])
    drain(app)
    assert [(job.id, job.state) for job in runs(app, "task")] == [(in_the_way.id, "succeeded")]
    assert [run.reason for run in app.schedules.past_runs("task") if run.outcome == MISSED] == [SLOW_RUN]
    assert app.problems() == []


def test_reboot_runs_once_for_each_boot_on_the_host_that_booted(app, url, monkeypatch):
    def start(host, boot, **options):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setattr("workhorse.schedules.declared_schedules._this_boot", lambda: boot)
        there = Workhorse(url)
        there.command("up", ["true"], cron="@reboot")
        there.command("elsewhere", ["true"], cron="@reboot", host="c")
        drain(there, **options)
        there.close()
        return [(job.name, job.state) for job in runs(app, "up")]

    on_a, on_b = ("command:up@a", "succeeded"), ("command:up@b", "succeeded")
    start("a", "1", queues=["other"])
    assert start("b", "1") == [("command:up@a", "waiting"), on_b]
    assert start("a", "1") == [on_a, on_b]
    assert start("a", "2") == [on_a, on_b, on_a]
    assert runs(app, "elsewhere") == [] and app.problems() == []


@on_sqlite
def test_the_pause_of_a_command_holds_its_reboot_run(app):
    app.command("up", ["true"], cron="@reboot")
    app.types.pause("command:up")
    drain(app)
    [job] = runs(app, "up")
    with app.worker():
        assert job.state == "waiting" and "paused" in app.jobs.detail(job.id).explanation
        assert [problem.kind for problem in app.problems()] == ["name_paused"]
        app.types.resume("command:up")
        wait_for_state(app, job, "succeeded")
