import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from tests.support.proxy import Proxy
from tests.support.schedules import (
    DAY,
    age_schedule,
    daily,
    drain,
    hourly,
    is_running,
    move_back,
    noop_job,
    wait_for_workers,
    write_config,
)
from tests.support.waiting import wait_for_state, wait_until
from workhorse.alerts import alert_rows, couriers
from workhorse.alerts import alerter as alerts
from workhorse.alerts import command as alert_command
from workhorse.cli.root import invoke
from workhorse.history import activity
from workhorse.model.errors import CommandFailed
from workhorse.model.settings import WorkerSettings
from workhorse.problems.kinds import Problem
from workhorse.schedules.declaration import Command
from workhorse.supervisor import logs
from workhorse.tables import schema

SHARE_OF_TIME = alerts._SHARE_OF_TIME  # The tests' conftest.py raises it for each test.
on_sqlite = pytest.mark.databases("sqlite")

PROBLEM = Problem.of("queue_paused", "mail", "queue mail is paused", cause="Somebody did it.", remedy="Resume it.")


def told(project):
    lines = project.read("alerts").splitlines(keepends=True)
    return [(alert["kind"], alert["status"]) for line in lines if line[-1] == "\n" for alert in [json.loads(line)]]


def let_pass(app, seconds):
    """Makes the open alerts older."""

    def older(alert):
        back = seconds * 1_000_000
        return replace(alert, at=alert.at - back, gone_at=alert.gone_at and alert.gone_at - back)

    store = app.jobs._store
    assert store.write(
        alert_rows.apply, [alert_rows.Change(one, older(one)) for one in store.read(alert_rows.open_alerts)]
    )


@on_sqlite
def test_one_failure_alerts_nobody_many_alert_once_and_the_recovery_is_announced(app, url, project, operator):
    settings = f'alert_command = "cat >> alerts"\n[schedules.sync]\ncron = "{hourly()}"\ncommand = "test -e mended"'
    write_config(project, url, settings, dead_after=1)
    workers = [project.start("run") for _ in range(2)]
    wait_for_workers(app, 2)

    def run(outcome):
        job = wait_for_state(app, app.schedules.run("sync"), outcome)
        wait_until(lambda: app.schedules.get("sync").last_job_id == job.id)

    def alerts_so_far():
        """A pause as a marker: once it is announced, so is all that came before."""
        queue = f"marker-{len(told(project))}"
        app.queues.pause(queue)
        wait_until(lambda: queue in project.read("alerts"))
        return [alert for alert in told(project) if alert[0].startswith(("schedule", "failures"))]

    run("failed")
    assert (alerts_so_far(), operator.types("check")) == ([], 0)
    run("failed")
    wait_until(lambda: ("schedule_failing", "began") in told(project))
    run("failed")
    assert (alerts_so_far(), operator.types("check")) == ([("schedule_failing", "began")], 2)

    project.write("mended", "")
    run("succeeded")
    wait_until(lambda: ("schedule_failing", "ended") in told(project))
    for worker in workers:
        worker.terminate()
    assert [worker.wait() for worker in workers] == [0, 0]
    assert [status for kind, status in told(project) if kind == "schedule_failing"] == ["began", "ended"]


def test_of_many_that_look_at_once_only_one_tells(app):
    heard, start = [], threading.Barrier(5)
    app.on_problem(lambda problem: heard.append((problem.queue, problem.ended)))
    queues = ["a", "b", "c"]
    for action in (app.queues.pause, app.queues.resume):
        for queue in queues:
            action(queue)
        threads = [threading.Thread(target=lambda: (start.wait(), app.send_alerts())) for _ in range(5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(heard) == [(queue, ended) for queue in queues for ended in (False, True)]


def test_an_alert_that_fails_is_owed_even_after_its_problem_has_ended(app, other_app):
    heard = []
    other_app.on_problem(lambda problem: heard.append((problem.queue, problem.ended)))

    @app.on_problem
    def page(problem):
        if problem.queue == "a":
            raise ConnectionError("the pager is down")
        heard.append((problem.queue, problem.ended))

    for queue in "ab":
        app.queues.pause(queue)
    assert not app.send_alerts()
    app.queues.resume("a")
    assert not app.send_alerts()
    assert heard == [("b", False)]
    assert "alert_failing" in [problem.kind for problem in app.problems()]
    assert other_app.send_alerts() and other_app.send_alerts()
    assert heard == [("b", False), ("a", False), ("a", True)]
    assert [problem.kind for problem in app.problems()] == ["queue_paused"]


@on_sqlite
def test_an_end_that_cannot_be_told_is_a_problem_that_says_why(app):
    @app.on_problem
    def page(problem):
        if problem.ended:
            raise OSError("smtp://me:hunter2@mail is down")

    app.queues.pause("mail")
    assert app.send_alerts()
    app.queues.resume("mail")
    assert not app.send_alerts()
    (problem,) = app.problems()
    assert (problem.kind, problem.cause) == ("alert_failing", "OSError: smtp://me:***@mail is down")


@on_sqlite
def test_a_worker_tries_an_alert_again_and_works_meanwhile(app):
    tries, errors, gate = [], [], threading.Event()
    app.on_exception(lambda error, job: errors.append((type(error), job)))
    noop = noop_job(app)

    @app.on_problem
    def page(problem):
        tries.append(problem.kind)
        if tries.count("queue_paused") == 1:
            gate.wait(60)
            raise ConnectionError

    app.queues.pause("mail")
    with app.worker(dead_after=1):
        wait_until(lambda: "queue_paused" in tries)
        wait_for_state(app, noop.enqueue(), "succeeded")
        gate.set()
        wait_until(lambda: tries.count("queue_paused") == 2)
    assert errors == [(ConnectionError, None)]


@on_sqlite
def test_a_problem_that_is_gone_at_the_second_look_alerts_nobody(app, monkeypatch):
    heard = []
    app.on_problem(heard.append)
    app.queues.pause("mail")
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: app.queues.resume("mail"))
    monkeypatch.setattr(alerts, "time", clock)
    assert app.send_alerts()
    assert (heard, app.problems()) == ([], [])


@pytest.mark.parametrize("kind", ["unserved", "no_worker"])
def test_the_gap_of_a_restart_alerts_only_if_it_lasts(app, other_app, kind):
    heard, noop = [], noop_job(app)
    other_app.on_problem(lambda problem: heard.append(problem.kind))
    app.schedule("nightly", noop, cron=daily())

    def leave_work_without_a_worker():
        drain(app)
        app.jobs._store.write(activity.note_depth, 1, 0)  # As a worker does after its first second.
        noop.enqueue() if kind == "unserved" else age_schedule(app, "nightly", DAY)
        assert [problem.kind for problem in app.problems()] == [kind]
        assert other_app.send_alerts() and heard == []

    leave_work_without_a_worker()
    drain(app)
    assert other_app.send_alerts()
    let_pass(app, 60)
    leave_work_without_a_worker()
    let_pass(app, 60)
    assert other_app.send_alerts() and heard == [kind]


def test_where_no_worker_has_run_lately_due_work_alerts_at_once(app):
    heard = []
    app.on_problem(lambda problem: heard.append(problem.kind))
    noop_job(app).enqueue()
    assert app.send_alerts() and heard == ["unserved"]


@on_sqlite
def test_a_callback_that_hangs_is_logged_and_holds_up_no_later_alert(app, monkeypatch, caplog):
    monkeypatch.setattr(couriers, "CALLBACK_TIMEOUT", 0.1)
    heard, gate = [], threading.Event()

    @app.on_problem
    def page(problem):
        heard.append(problem.queue)
        if problem.queue == "a":
            gate.wait(60)

    app.queues.pause("a")
    with app.worker(dead_after=0.5):
        try:
            wait_until(lambda: "a" in heard)
            app.queues.pause("b")
            wait_until(lambda: "b" in heard)
        finally:
            gate.set()
    assert "callback hangs: queue_paused:a" in caplog.text


@on_sqlite
def test_one_slow_look_delays_no_alert_and_many_delay_them_by_a_minute_at_most(app, monkeypatch):
    looks = [0.01, 50, 0.01, 0.1, 0.1, 50, 50]
    readings = (reading for took in looks for reading in (0, 0, took))
    monkeypatch.setattr(alerts, "time", SimpleNamespace(monotonic=lambda: next(readings)))
    monkeypatch.setattr(alerts, "_SHARE_OF_TIME", SHARE_OF_TIME)
    app.on_problem(print)
    alerter = app._alerter(settings=WorkerSettings(dead_after=10))
    assert [alerter.look() for _ in looks] == [2, 2, 2, 2, 5, 5, 60]


def test_check_announces_an_outage_once_and_then_its_end(app, database, url, project, monkeypatch):
    def check(times):
        return {invoke(["check", "--alert", "--db", url]) for _ in range(times)}

    project.write("workhorse.toml", 'alert_command = "cat >> alerts"')
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(logs, "set_up", lambda **options: None)
    with contextlib.ExitStack() as stack:
        if database == "sqlite":
            app.close()
            away = Path(app.database_name).rename(project.folder / "away")
            end_outage = partial(away.rename, app.database_name)
        else:
            proxy = stack.enter_context(Proxy(app.engine.url.port))
            url, end_outage = proxy.url_for(url), proxy.accept
            proxy.refuse()
        assert (check(2), told(project)) == ({3}, [("unreachable", "began")])
        end_outage()
        assert (check(2), told(project)) == ({0}, [("unreachable", "began")])
        let_pass(app, 60)
        assert (check(1), told(project)) == ({0}, [("unreachable", "began"), ("unreachable", "ended")])
        assert list((project.folder / ".workhorse").iterdir()) == []


@on_sqlite
def test_an_alert_outlives_the_process_that_was_sending_it(app, url, project):
    write_config(project, url, 'alert_command = "cat >> alerts; test -e spared || kill -9 $PPID"')
    app.queues.pause("mail")
    assert project.run("check", "--alert").returncode == -9
    project.write("spared", "")
    move_back(app, schema.meta.c.name, "delivery lease", timedelta(minutes=1), "amount")
    assert project.run("check", "--alert").returncode == 0
    assert told(project) == [("queue_paused", "began")] * 2


@on_sqlite
def test_the_json_holds_the_problem_and_no_secret(app, project):
    app.on_problem(alert_command.command_callback(Command.of("cat > alert", project.folder)))
    app.job(lambda password: 1 / 0, name="log_in").enqueue("hunter2")
    app.worker().drain()
    alert = json.loads(project.read("alert"))
    assert (alert["status"], alert["kind"], alert["severity"], alert["count"]) == ("began", "failures", "warning", 1)
    assert "jobs reset" in alert["remedy"] and "ZeroDivisionError" in alert["summary"]
    assert alert["job"]["arguments"] == {"password": "***"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [("echo no such user >&2; exit 67", "exit status 67: no such user"), (["no-such-mailer"], "cannot be run")],
)
def test_an_alert_command_that_fails_says_why(command, cause):
    with pytest.raises(CommandFailed, match=cause):
        alert_command.command_callback(Command.of(command))(PROBLEM)


def test_an_alert_command_may_leave_a_mailer_behind_but_must_not_hang(project, monkeypatch):
    def mailer():
        return psutil.Process(int(wait_until(lambda: project.read("pid"))))

    alert_command.command_callback(Command.of("sleep 100 & echo $! > pid", project.folder))(PROBLEM)
    mailer().kill()

    (project.folder / "pid").unlink()
    monkeypatch.setattr(alert_command, "COMMAND_TIMEOUT", 1)
    hanging = alert_command.command_callback(Command.of("sleep 100 & echo $! > pid; wait", project.folder))
    with ThreadPoolExecutor(1) as threads:
        delivery, child = threads.submit(hanging, PROBLEM), mailer()
    assert "was killed" in str(delivery.exception())
    wait_until(lambda: not is_running(child))
