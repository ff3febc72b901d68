"""Stand-ins for the passing of time, and what the tests of schedules and problems ask again and again."""

import contextlib
import threading
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from sqlalchemy import update

from tests.support.waiting import wait_until
from workhorse import Workhorse
from workhorse.tables import schema

EVERY_SECOND = "* * * * * *"
DAY = timedelta(days=1)

# Read once, so that two calls of `daily` agree even if the hour turns between them.
_HOUR_AT_START = datetime.now(UTC).hour


def daily(hours_from_now=12):
    """An expression that does not occur by itself while a test runs."""
    return f"0 {(_HOUR_AT_START + hours_from_now) % 24} * * * UTC"


def hourly():
    return f"{(datetime.now(UTC).minute + 30) % 60} * * * * UTC"


def move_back(app, column, value, by, *columns):
    """Make the times in the rows with `column == value` older."""
    table, micros = column.table, by // timedelta(microseconds=1)
    with app.engine.begin() as connection:
        older = {name: table.c[name] - micros for name in columns}
        assert connection.execute(update(table).where(column == value).values(older)).rowcount


def age_schedule(app, key, by, *columns):
    """By default, as if nothing had fired it for this long."""
    move_back(app, schema.schedules.c.name, key, by, *columns or ("due_at", "next_at"))


def age_job(app, job, by, *columns):
    move_back(app, schema.jobs.c.id, job.id, by, *columns)


def drain(app, **options):
    """Also what writes the declarations."""
    app.worker(**options).drain()


def runs(app, key):
    return sorted(app.jobs.list(schedule=key, limit=None), key=lambda job: job.id)


def occurrences(app, key):
    return [job.occurrence for job in runs(app, key)]


def noop_job(app, name="noop"):
    return app.job(lambda: None, name=name)


def write_config(project, url, text, dead_after=2):
    project.env["WORKHORSE_DATABASE_URL"] = url
    project.write("workhorse.toml", f"polling_interval = 0.1\ndead_after = {dead_after}\n{text}")


def wait_for_workers(app, count):
    wait_until(lambda: sum(worker.state == "running" for worker in app.workers.list()) >= count, what="workers")


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def other_app(app, url):
    """Another version of the application, on the same database and with nothing declared yet."""
    other = Workhorse(url)
    other.worker_settings = app.worker_settings
    yield other
    other.close()


@pytest.fixture
def gate(app):
    """The job "slow" runs until this is set."""
    gate = threading.Event()
    app.job(lambda: gate.wait(60), name="slow")
    yield gate
    gate.set()
