"""Signals to `app.worker().run()`, a stop behind a lock, and a crash of the worker's own thread."""

import contextlib
import signal
import sqlite3
import threading

import pytest

from tests.support.waiting import wait_until
from workhorse import WorkhorseError
from workhorse.core.liveness.heartbeat import Heartbeat
from workhorse.db.dialects.base import LOCK_WAIT

BROKEN_POLLER = """
from workhorse.core.poller import Poller
Poller.run = lambda *_: 1 / 0
"""


def test_hup_does_no_harm_and_usr1_finishes_the_jobs_however_long_they_take(daemon, project):
    code = "app.worker(polling_interval=0.1, dead_after=2, shutdown_timeout=0).run()"
    project.write("main.py", f"from shop import app\napp.bind({daemon.url!r})\nprint('returned', {code})")
    process = project.start("main.py", program="python")
    job = daemon.hold()
    process.send_signal(signal.SIGHUP)
    daemon.note.enqueue(1)
    wait_until(daemon.notes)
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: [one.state for one in daemon.app.workers.list()] == ["draining"])
    daemon.release(job)
    assert process.wait(30) == 0 and "returned True" in process.output()


@pytest.mark.databases("sqlite")
def test_a_worker_that_stops_behind_the_write_lock_leaves_no_row_to_be_found_dead(app, monkeypatch):
    close = Heartbeat.close

    def close_behind_a_long_write(heartbeat, **options):
        with contextlib.closing(sqlite3.connect(app.engine.url.database, check_same_thread=False)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            release = threading.Timer(LOCK_WAIT + 1, writer.rollback)
            release.start()
            close(heartbeat, **options)
            release.join()

    monkeypatch.setattr(Heartbeat, "close", close_behind_a_long_write)
    assert app.worker().start().shutdown()
    assert app.workers.list() == []


def test_a_crash_of_the_poller_is_reported_to_whoever_waits(daemon, monkeypatch, caplog):
    monkeypatch.setattr("workhorse.core.poller.Poller.run", lambda *_: 1 / 0)
    assert daemon.app.worker().run() is False
    assert daemon.app.worker().start().shutdown() is False
    with pytest.raises(WorkhorseError, match="crashed: ZeroDivisionError"):
        daemon.app.worker().drain()
    assert caplog.text.count("crashed, and stops") == 3


def test_a_crash_of_the_poller_fails_the_process(daemon):
    daemon.write_code(prologue=BROKEN_POLLER)
    assert "ZeroDivisionError" in daemon("run", "--drain", expect=1).stderr
