"""Workers, their supervisor, the metrics and the console go on when the password changes and connections are cut."""

import contextlib
import importlib.util
import secrets
import signal
import sys
import urllib.request

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.exc import OperationalError

from tests.support.django_project import DjangoProject
from tests.support.servers import reserve_port
from tests.support.terminal import TUI, Terminal
from tests.support.waiting import wait_until

WITH_A_HOOK = """
import pathlib, sqlalchemy
from workhorse import Workhorse, current_job

engine = sqlalchemy.create_engine({url!r})

@sqlalchemy.event.listens_for(engine, "do_connect")
def fetch_a_token(dialect, record, arguments, options):
    options["password"] = pathlib.Path("token").read_text()

app = Workhorse(engine)

@app.job(name="query")
def query():
    current_job().session.execute(sqlalchemy.text("SELECT 1"))
"""

DJANGO_ENGINE = """
import pathlib
from django.db.backends.{name} import base

class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        return super().get_connection_params() | {{"password": pathlib.Path("token").read_text()}}
"""

DJANGO_JOBS = """
import time
from django.db import connection
from workhorse.django import app

@app.job(name="query")
def query():
    connection.cursor().execute("SELECT 1")
    time.sleep(0.3)  # Longer than a pool lets others wait.
"""


class Login:
    """A user of the test's database, whose password is in the file `token`."""

    def __init__(self, app, project):
        self._app, self._project, self._is_postgres = app, project, app.engine.name == "postgresql"
        self.name = f"rotating_{secrets.token_hex(4)}"
        self.url = app.engine.url.set(username=self.name, password="expired").render_as_string(hide_password=False)
        self._send(f"CREATE USER {self.name}")
        self._send(f"ALTER USER {self.name} SUPERUSER" if self._is_postgres else f"GRANT ALL ON * TO {self.name}")
        self.rotate()

    def rotate(self):
        token = secrets.token_hex(8)
        self._send(f"ALTER USER {self.name} {'PASSWORD' if self._is_postgres else 'IDENTIFIED BY'} '{token}'")
        self._project.write("token", token)
        if self._is_postgres:
            self._send(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{self.name}'")
            return
        for id in self._send(f"SELECT id FROM information_schema.processlist WHERE user = '{self.name}'"):
            with contextlib.suppress(OperationalError):  # It has just left by itself.
                self._send(f"KILL {id}")

    def _send(self, statement):
        with self._app.engine.begin() as connection:
            result = connection.execute(text(statement))
            return list(result.scalars()) if result.returns_rows else None


def check_all_go_on(app, project, login, start, console_command):
    project.write("workhorse.toml", "dead_after = 3\npolling_interval = 0.1\nprocesses = 1")
    query, (reservation, port) = app.job(lambda: None, name="query"), reserve_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_worker(state):
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as answer:
            return f'workhorse_workers{{state="{state}"}} 1.0' in answer.read().decode()

    def run_jobs():
        ids = [job.id for job in query.enqueue_many([{}] * 4)]
        wait_until(lambda: all(app.jobs.get(id).finished_at for id in ids), what=supervisor.output)
        assert [app.jobs.get(id).error for id in ids] == [None] * 4

    with reservation, Terminal(*console_command, cwd=project.folder, size=(160, 48)) as console:
        supervisor = start("--metrics-port", port)
        run_jobs()
        (first,) = app.workers.list()
        wait_until(lambda: has_worker("running"))
        console.wait_for(make_url(login.url).database)

        login.rotate()
        wait_until(lambda: has_worker("running"))
        run_jobs()
        assert [one.id for one in app.workers.list()] == [first.id]

        supervisor.workers()[0].send_signal(signal.SIGSTOP)  # The supervisor now needs a connection of its own.
        wait_until(lambda: has_worker("stalled"))
        login.rotate()
        app.workers.replace(first.id)
        wait_until(lambda: [one.state for one in app.workers.list() if one.id != first.id] == ["running"])
        app.job(lambda: None, name="after_rotation").enqueue()
        console.send("2")
        console.wait_for("after_rotation")


@pytest.mark.databases("postgres")
def test_with_a_hook_of_sqlalchemy(app, project):
    login = Login(app, project)
    project.write("jobs.py", WITH_A_HOOK.format(url=login.url))
    check_all_go_on(
        app, project, login, lambda *more: project.start("run", "--app", "jobs:app", *more), [TUI, "--app", "jobs:app"]
    )


@pytest.mark.databases("mariadb", "postgres")
def test_under_django_with_a_pool_smaller_than_the_worker(app, project, database, require):
    require(not importlib.util.find_spec("psycopg_pool") and "psycopg-pool is not installed")
    login = Login(app, project)
    with DjangoProject(project.folder, sys.executable, login.url) as site:
        site.write("tokens/base.py", DJANGO_ENGINE.format(name=app.engine.name))
        site.write("mysite/urls.py", DJANGO_JOBS)
        site.set("INSTALLED_APPS = ['workhorse.django']\nDATABASES['default']['ENGINE'] = 'tokens'")
        if database == "postgres":
            site.set("DATABASES['default']['OPTIONS'] = {'pool': {'min_size': 2, 'timeout': 0.2}}")
        console = [sys.executable, "manage.py", "workhorse", "tui"]
        check_all_go_on(app, site, login, lambda *more: site.start_workhorse("run", *more), console)
