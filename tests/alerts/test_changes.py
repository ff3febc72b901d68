"""When a problem is announced, repeated and resolved, and who hears of it."""

from datetime import timedelta
from pathlib import Path

import pytest

from tests.alerts.test_alerts import let_pass
from tests.problems.test_silent_faults import charging, fail_once_each
from tests.support.receivers import MailServer
from tests.support.schedules import age_schedule, drain, hourly, move_back, noop_job, write_config
from workhorse.alerts import alert_rows
from workhorse.alerts.targets import Alerting
from workhorse.problems.kinds import Problem
from workhorse.tables import schema

on_sqlite = pytest.mark.databases("sqlite")
DAY = 86_400


@pytest.fixture
def heard(app):
    heard = []
    app.on_problem(lambda one: one.severity != "notice" and heard.append(f"{one.kind}{' ended' * one.ended}"))
    return heard


def look_after(app, seconds):
    assert app.send_alerts()
    let_pass(app, seconds)
    assert app.send_alerts()


def test_a_problem_that_comes_and_goes_alerts_once_and_daily_while_it_lasts(app, heard):
    noop = noop_job(app)
    for _ in range(3):
        job = noop.enqueue()
        look_after(app, 3_600)
        app.jobs.delete(job.id)
        assert app.send_alerts()
    assert heard == ["unserved"]
    job = noop.enqueue()
    look_after(app, DAY)
    look_after(app, DAY // 2)
    assert heard == ["unserved"] * 2
    app.jobs.delete(job.id)
    look_after(app, 60)
    assert (heard[2:], app.jobs._store.read(alert_rows.open_alerts)) == (["unserved ended"], [])


@on_sqlite
def test_a_schedule_is_well_again_after_three_of_its_runs_and_not_by_a_pause(app, heard):
    outcomes = [0, 0, 1, 0, 0, 1, 1, 0, 0]
    app.schedule("sync", app.job(lambda: 1 / (outcomes.pop(0) if outcomes else 1), name="sync"), cron=hourly())
    drain(app)

    def run():
        age_schedule(app, "sync", timedelta(hours=1))
        drain(app)
        let_pass(app, 3_600)

    while outcomes:
        run()
    app.schedules.pause("sync")
    look_after(app, 2 * DAY)
    assert heard == ["schedule_failing"]
    app.schedules.resume("sync")
    for _ in range(6):
        run()
    look_after(app, 60)
    assert [one for one in heard if "ended" in one] == ["schedule_failing ended"]


@on_sqlite
def test_failing_attempts_are_not_resolved_by_a_pause_nor_by_running_out_of_retries(app, heard):
    fail_once_each(app, charging(app, ConnectionError("the provider is down")), 3, timedelta(minutes=2))
    assert app.send_alerts()
    app.types.pause("charge")
    look_after(app, 3_600)
    app.types.resume("charge")
    jobs = app.jobs.list(name="charge")
    for job in jobs * 3:
        move_back(app, schema.jobs.c.id, job.id, timedelta(minutes=11), "perform_at", "sort_key")
        drain(app)
    look_after(app, 3_600)
    assert heard == ["retrying", "failures"]
    [app.jobs.cancel(job.id) for job in jobs]
    look_after(app, 3_600)
    assert sorted(heard[2:]) == ["failures ended", "retrying ended"]


@on_sqlite
def test_a_problem_is_not_resolved_by_a_worse_one_that_hides_it(app, heard):
    noop_job(app).enqueue()
    assert app.send_alerts()
    database = Path(app.database_name)
    database.chmod(0o400)  # The connections that are open can still write, so the alerts are recorded.
    look_after(app, 3_600)
    database.chmod(0o600)
    assert heard == ["unserved", "read_only"]


@on_sqlite
def test_what_an_outage_leaves_behind_alerts_only_if_it_lasts(app, heard):
    database = Path(app.database_name)
    noop_job(app).enqueue()
    database.chmod(0o400)
    assert app.send_alerts()
    database.chmod(0o600)
    assert app.send_alerts() and heard == ["read_only"]
    look_after(app, 60)
    assert sorted(heard[1:]) == ["read_only ended", "unserved"]


@on_sqlite
def test_an_alert_that_an_older_worker_keeps_ending_is_hidden_from_it(app, heard):
    noop_job(app).enqueue()
    store, alerter = app.jobs._store, app._alerter()
    alerter.look(), alerter.look()
    [alert] = store.read(alert_rows.open_alerts)
    store.write(alert_rows.remove, alert.key)
    alerter.look()
    alerter.close(patient=True)
    assert [one.key[:5] for one in store.read(alert_rows.open_alerts)] == ["open-"]


@pytest.mark.parametrize(
    ("for_all", "problem", "ports"),
    [
        (None, Problem.of("unserved", "", "", "", ""), "2"),
        (None, Problem.of("worker_dead", 1, "", "", "", worker_id=1), "2"),
        (None, Problem.of("unreachable", "db", "", "", ""), "2"),
        (None, Problem.of("failures", "mail", "", "", ""), ""),
        (None, Problem.of("schedule_failing", "other", "", "", "", schedule="other"), ""),
        ("json://localhost:1", Problem.of("no_worker", "schedules", "", "", ""), "12"),
        ("json://localhost:1", Problem.of("blocked", "mail", "", "", ""), "1"),
    ],
)
def test_a_schedules_address_hears_of_what_stops_it(for_all, problem, ports):
    alerting = Alerting()
    alerting.set_for_all(for_all)
    alerting.set_for_schedule("dump", "json://localhost:2")
    assert "".join(sorted(target.address[-1] for target in alerting.audience_of(problem))) == ports


@on_sqlite
def test_a_dry_run_says_who_is_told_and_of_what_nobody_is(url, project):
    schedules = "".join(f'[schedules.{key}]\ncron = "@daily"\ncommand = "true"\n' for key in ("first", "last"))
    write_config(project, url, f'{schedules}alert_to = "json://localhost/hunter2"')
    said = " ".join(project.run("run", "--dry-run").stdout.split())
    assert "address 1 (json://) of the alert_to of last is told of the schedule last, and of what stops" in said
    assert "nobody is told of the schedule first, or of warnings" in said and "hunter2" not in said


@on_sqlite
def test_a_test_alert_goes_to_each_target_and_says_what_each_answered(url, project):
    with MailServer() as smtp:
        smtp.refused.add("ann@localhost")
        write_config(project, url, f'alert_command = "cat > alert"\nalert_to = "{smtp.address("root,ann")}"')
        done = project.run("alerts", "test")
    assert (done.returncode, [line.partition(": ")[2] for line in done.stdout.splitlines()]) == (
        1,
        ["delivered", "delivered", "failed: the mail server refuses the recipient"],
    )
    assert smtp.subjects("root@localhost") == ["this is a test of Workhorse's alerts"]
    assert '"kind":"test"' in project.read("alert")
