"""Alerts that go out while the database cannot be read or written."""

import contextlib
import sqlite3

import pytest

from tests.support.proxy import Proxy
from tests.support.schedules import noop_job
from tests.support.waiting import wait_until
from workhorse import DatabaseError, Workhorse
from workhorse.alerts import alert_rows, alerter


def listening(url, folder, heard):
    app = Workhorse(url, polling_interval=0.1, dead_after=0.5)
    app.registry.alerting.state_dir = folder
    app.on_problem(lambda one: one.kind in ("unreachable", "write_lock") and heard.append(one.ended))
    return contextlib.closing(app)


@pytest.mark.databases("postgres", "mariadb")
def test_each_host_tells_of_an_outage_once_and_one_message_ends_it(app, url, tmp_path):
    heard = []
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(Proxy(app.engine.url.port))
        *working, checking = (stack.enter_context(listening(proxy.url_for(url), tmp_path / on, heard)) for on in "aaba")
        for one in working:
            stack.enter_context(one.worker())
        proxy.refuse()
        wait_until(lambda: len(heard) >= 2)
        with pytest.raises(DatabaseError):
            checking.send_alerts()
        proxy.accept()
        wait_until(lambda: True in heard and not list(tmp_path.glob("[ab]/*")))
    assert heard == [False, False, True]


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("folder", ["state", "a-file/state"])
def test_a_worker_tells_once_of_a_lock_that_keeps_it_from_writing(app, url, tmp_path, monkeypatch, folder):
    monkeypatch.setattr(alerter, "PATIENCE", 0)
    (tmp_path / "a-file").touch()
    heard = []
    with listening(url, tmp_path / folder, heard) as one, one.worker():
        with contextlib.closing(sqlite3.connect(app.database_name, timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            wait_until(lambda: heard)
        noop_job(one).enqueue()
        wait_until(lambda: True in heard and not app.jobs._store.read(alert_rows.open_alerts))
    assert heard == [False, True]


@pytest.mark.databases("sqlite")
def test_a_worker_that_cannot_boot_for_its_database_says_so(url, project):
    project.write("broken.db", "This is no database. " * 100)
    project.write("workhorse.toml", 'database = "broken.db"\nalert_command = "cat >> alerts"')
    assert project.run("run").returncode and project.run("check", "--alert").returncode == 3
    assert project.read("alerts").count('"kind":"unreachable"') == 1
