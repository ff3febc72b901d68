"""Signals to `app.worker().run()`, and a crash of the worker's own thread."""

import signal

import pytest

from tests.support.waiting import wait_until
from workhorse import WorkhorseError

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
