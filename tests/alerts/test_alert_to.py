import logging
import socket
import subprocess
import sys

import pytest
from sqlalchemy import select

from tests.support.receivers import MailServer, WebServer, free_port
from tests.support.schedules import hourly, wait_for_workers, write_config
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Workhorse
from workhorse.alerts import alerter, changes, couriers
from workhorse.alerts.targets import Alerting
from workhorse.tables import schema

on_sqlite = pytest.mark.databases("sqlite")
QUICK = {"polling_interval": 0.05, "dead_after": 2}
ROOT = "root@localhost"


@pytest.fixture
def smtp():
    with MailServer() as server:
        yield server


def kinds(app):
    return [problem.kind for problem in app.problems()]


def run_now(app, key):
    app.schedules.run(key)
    app.worker(**QUICK).drain()


@on_sqlite
def test_a_failing_command_gives_one_mail_and_one_on_recovery_among_all_workers(app, url, project, smtp):
    last_line = "<b>disk</b> full =?utf-8?q?=0ABcc:_x?="
    project.write("dump.sh", f"test -e mended && exit\nseq 500\nprintf '.\\n\\033[2J\\n{last_line}\\n'\nexit 3\n")
    schedule = f'[schedules.dump]\ncron = "{hourly()}"\ncommand = "sh dump.sh"\nalert_after = 1'
    write_config(project, url, f'alert_to = ["{smtp.address("root")}"]\n{schedule}', dead_after=1)
    project.start("run"), project.start("run")
    wait_for_workers(app, 2)
    app.queues.pause("only-a-notice")
    wait_for_state(app, app.schedules.run("dump"), "failed")
    wait_until(lambda: smtp.mails(ROOT))
    project.write("mended", "")
    app.schedules.run("dump")
    wait_until(lambda: len(smtp.mails(ROOT)) > 1)

    failure, recovery = smtp.mails(ROOT)
    assert failure["Subject"].startswith(f"[{socket.gethostname()}] dump failed: ")
    assert "exit status 3: <b>disk</b> full = ?utf-8" in failure["Subject"]
    assert (failure.get_content_type(), failure["Bcc"]) == ("text/plain", None)
    assert failure["Auto-Submitted"] == "auto-generated"
    body = failure.get_content().replace("\r\n", "\n")
    assert f"500\n.\n\\x1b[2J\n{last_line}\n\nRemedy: " in body and "\n400\n" not in body
    assert "Resolved: dump failed" in recovery["Subject"]


@on_sqlite
def test_output_goes_to_the_schedules_own_addresses_if_there_is_any(app, smtp):
    app.registry.alerting.set_for_all(alert_to=smtp.address("root"))
    app.command("loud", "seq 200000; echo é", cron=hourly(), mail_output=True, alert_to=[smtp.address("ann")])
    app.command("boot", "echo up", cron="@reboot", mail_output=True, alert_to=[smtp.address("bob")])
    app.command("silent", "true", cron=hourly(), mail_output=True)
    app.command("unasked", "echo x", cron=hourly())
    app.command("nobody", "echo x; false", cron=hourly(), mail_output=True, alert_to=[], alert_after=1)
    app.worker(**QUICK).drain()
    for key in ("loud", "silent", "unasked"):
        app.schedules.run(key)
    run_now(app, "nobody")
    assert (smtp.subjects("ann@localhost"), smtp.subjects(ROOT)) == (["Output of loud"], [])
    assert smtp.subjects("bob@localhost") == ["Output of boot"]
    body = smtp.mails("ann@localhost")[0].get_content()
    assert body.split()[-2:] == ["200000", "é"] and len(body) < 50_000


@on_sqlite
def test_targets_that_fail_are_problems_are_tried_again_alone_and_show_no_secret(app, smtp, caplog, capfd):
    caplog.set_level(1)
    caplog.set_level(logging.WARNING, "mail.log")
    caplog.handler.setLevel(1)
    smtp.refused.add("ann@localhost")
    with WebServer(500) as web:
        secret = f"me:hunter2@{web.host}/hunter3?key=hunter4"
        dead = f"json://127.0.0.1:{free_port()}/hunter5"
        app.registry.alerting.set_for_all(alert_to=[smtp.address("root,ann"), f"json://{secret}", dead])
        app.command("dump", "false", cron=hourly(), alert_after=1)
        app.worker(**QUICK).drain()
        run_now(app, "dump")
        assert sorted(problem.summary for problem in app.problems() if problem.kind == "alert_failing") == [
            "address 2 (json://) of alert_to fails: HTTP status 500",
            "address 3 (json://) of alert_to fails: Connection refused",
            "recipient 2 of address 1 (mailto://) of alert_to fails: the mail server refuses the recipient",
        ]
        with app.engine.connect() as connection:
            stored = [connection.execute(select(table)).all() for table in (schema.alerts, schema.meta)]
        assert "address 2" in caplog.text
        assert "hunter" not in f"{[list(map(tuple, rows)) for rows in stored]}{caplog.text}{capfd.readouterr()}"
        web.status = 200
        smtp.refused.clear()
        assert not app.send_alerts()
    assert kinds(app).count("alert_failing") == 1
    for recipient in (ROOT, "ann@localhost"):
        assert sum(subject.startswith("dump failed") for subject in smtp.subjects(recipient)) == 1
    assert "address 3 (json://) of alert_to fails: Connection refused" in smtp.subjects(ROOT)


@on_sqlite
def test_a_hanging_target_holds_up_no_job_no_other_target_and_no_stop(app, smtp, monkeypatch):
    monkeypatch.setattr(couriers, "TIMEOUT", 600)
    monkeypatch.setattr(alerter, "_PATIENCE_AT_A_STOP", 0.1)
    with WebServer(None) as web:
        hanging = f"json://{web.host}?rto=600"
        app.registry.alerting.set_for_all([hanging, smtp.address("root")], f"http://{web.host}")
        app.command("talk", "echo hello", cron=hourly(), mail_output=True)
        with app.worker(**QUICK):
            app.schedules.run("talk")
            wait_until(lambda: len(web.requests) == 2)
            app.schedules.run("talk")
            wait_until(lambda: len(smtp.mails(ROOT)) == 2)
        web.status = 200
        assert app.send_alerts()
        assert (len(web.requests), len(smtp.mails(ROOT))) == (4, 2)


@on_sqlite
def test_the_heartbeat_is_given_once_for_all_and_only_while_all_is_known_to_be_well(app, monkeypatch):
    def look():
        one = app._alerter()
        try:
            one.look()
        finally:
            one.close(patient=True)

    app.command("dump", "false", cron=hourly(), alert_after=1)
    app.worker(**QUICK).drain()
    with WebServer(None) as web:
        app.registry.alerting.set_for_all(heartbeat_url=f"http://me:hunter2@{web.host}/hunter3?a=b")
        monkeypatch.setattr(alerter, "HEARTBEAT_EVERY", 0)
        with monkeypatch.context() as patch:
            patch.setattr(couriers, "TIMEOUT", 1)
            look()
        assert [one.summary for one in app.problems()] == ["heartbeat_url fails: it did not answer in 1 s"]
        web.status, web.requests = 200, []
        monkeypatch.setattr(alerter, "HEARTBEAT_EVERY", 60)
        look(), look()
        assert (web.requests, kinds(app)) == ([("/hunter3?a=b", "Basic bWU6aHVudGVyMg==", "")], [])
        app.registry.alerting.set_for_all(heartbeat_url=f"http://{web.host}/another")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(changes, "find_with_effects", lambda conn: 1 / 0)
            look()
        app.registry.alerting.heartbeat = None
        run_now(app, "dump")
        app.registry.alerting.set_for_all(heartbeat_url=f"http://{web.host}/another")
        look()
        assert (len(web.requests), kinds(app)) == (1, ["schedule_failing"])


@on_sqlite
def test_check_tells_each_address_once_that_the_database_cannot_be_read(url, project, smtp):
    project.write("broken.db", "This is no database. " * 100)
    project.write("workhorse.toml", f'database = "broken.db"\nalert_to = "{smtp.address("root,ann")}"')
    smtp.refused.add("ann@localhost")
    assert project.run("check", "--alert").returncode == 3
    smtp.refused.clear()
    assert project.run("check", "--alert").returncode == 3
    assert ["cannot be read" in one for one in smtp.subjects(ROOT) + smtp.subjects("ann@localhost")] == [True, True]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"alert_to": ["nosuch://me:hunter2@localhost/hunter3"]}, r"address 1 \(nosuch://\) of alert_to is not one"),
        ({"alert_to": ["json://localhost", "hunter2"]}, r"address 2 \(no scheme\)"),
        ({"alert_to": "slack://hunter2"}, "a part is missing"),
        ({"alert_to": "mailto://me:hunter2@example.com?to=root"}, "no mail address"),
        ({"alert_to": {"hunter2": 1}}, "a list of addresses"),
        ({"heartbeat_url": "file:///hunter2"}, "http://"),
        ({"heartbeat_url": "http://localhost:hunter2"}, "http://"),
    ],
)
def test_a_bad_address_is_refused_without_its_secret(given, words, caplog):
    caplog.set_level(1)
    with pytest.raises(InvalidInput, match=words) as caught:
        Workhorse(**given)
    assert "hunter" not in f"{caught.value}{caplog.text}"


def test_output_with_nowhere_to_go_is_refused():
    alerting = Alerting()
    alerting.set_for_schedule("dump", mail_output=True)
    with pytest.raises(InvalidInput, match="dump has mail_output, which needs alert_to"):
        alerting.check()


def test_apprise_is_needed_only_for_alert_to():
    program = """if True:
        import sys, workhorse
        workhorse.Workhorse(heartbeat_url="http://localhost")
        assert "apprise" not in sys.modules
        sys.modules["apprise"] = None
        workhorse.Workhorse(alert_to="json://localhost")"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert said.endswith("needs Apprise: pip install apprise\n")
