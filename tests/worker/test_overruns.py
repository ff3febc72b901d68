"""Jobs that go on after their timeout or cancel, in a worker that has no supervisor."""

import contextlib
import threading

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from tests.support.waiting import wait_for_state, wait_until
from workhorse import current_job


@pytest.fixture
def release(monkeypatch):
    monkeypatch.setattr("workhorse.worker.watchdog.GRACE", 0.1)
    monkeypatch.setattr("workhorse.worker.watchdog._HEAD_START", 0.1)
    release = threading.Event()
    yield release
    release.set()


def overrunning(app):
    return [one.job.id for one in app.problems() if one.kind == "overrunning"]


@pytest.mark.parametrize("way", ["its transaction", "a plain session", "the application's engine"])
def test_its_locks_go_and_nothing_of_it_is_committed_when_it_wakes(app, release, way):
    with app.engine.begin() as connection:
        connection.execute(text("CREATE TABLE payments (id INTEGER PRIMARY KEY)"))
    has_written, got_through = threading.Event(), []

    @app.job(queue="q", timeout=0.3, transaction=way != "a plain session")
    def pay():
        session = Session(app.engine) if way == "the application's engine" else current_job().session
        session.execute(text("INSERT INTO payments VALUES (1), (2), (3)"))
        unread = session.execute(text("SELECT id FROM payments"))
        unread.fetchone()
        has_written.set()
        release.wait(30)
        for step in (lambda: session.execute(text("INSERT INTO payments VALUES (4)")), session.commit):
            with contextlib.suppress(Exception):
                got_through.append(step())

    hung, behind = pay.enqueue(), app.job(lambda: None, name="behind", queue="q").enqueue()
    with app.worker():
        assert has_written.wait(30)
        wait_until(lambda: app.workers.list()[0].overrunning)
        with app.engine.begin() as connection:
            connection.execute(text("INSERT INTO payments VALUES (1)"))
        wait_for_state(app, app.job(lambda: None, name="other").enqueue(), "succeeded")
        wait_until(lambda: overrunning(app) == [hung.id])
        assert app.jobs.get(behind.id).state == "waiting"
        release.set()
        wait_for_state(app, behind, "succeeded")
    assert app.jobs.get(hung.id).error_type == "JobTimeout" and not got_through
    with app.engine.connect() as connection:
        assert list(connection.scalars(text("SELECT id FROM payments"))) == [1]


@pytest.mark.databases("sqlite")
def test_a_cancelled_job_shows_as_overrunning_and_cannot_succeed(app, release):
    job = app.job(lambda: release.wait(30), name="stubborn").enqueue()
    with app.worker():
        wait_for_state(app, job, "started")
        app.jobs.cancel(job.id)
        wait_until(lambda: overrunning(app) == [job.id])
        release.set()
        assert wait_for_state(app, job, "cancelled").error_type == "JobCancelled"
