"""The questions that come afterwards: what a deploy did, what ran in the night, and which failures to retry."""

from datetime import timedelta

import pytest

from tests.support.schedules import drain
from tests.support.waiting import wait_until

pytestmark = pytest.mark.databases("sqlite")

SHOP = """
import sys, time
from workhorse import Workhorse

app = Workhorse(sys.argv[1], polling_interval=0.1, dead_after=2, release={release!r})

@app.job(name="render_invoice")
def render_invoice():
    time.sleep({seconds})

@app.job(name="send_mail")
def send_mail():
    time.sleep(0.08)

app.worker().drain()
"""


def test_a_deploy_makes_one_job_ten_times_slower(app, url, project, on_call):
    jobs = [app.job(lambda: None, name=name) for name in ("render_invoice", "send_mail")]
    for release, seconds in (("v1", 0.08), ("v2", 0.8)):
        project.write("shop.py", SHOP.format(release=release, seconds=seconds))
        for job in jobs:
            job.enqueue_many([{}] * 10)
        worker = project.start("shop.py", url, program="python")
        assert worker.wait(60) == 0, worker.output()
    (deploy,) = app.reports.deploys()
    operator = on_call()
    operator.reads("render_invoice", "times as long", "v2", "7 Types")
    operator.press("7")
    operator.reads(
        "Duration of render_invoice", "before,", "since", f"after the deploy {deploy.at.astimezone():%H:%M} (v2)"
    )
    assert "render_invoice" in operator.selected
    assert [one.name for one in app.types.list() if one.slowdown] == ["render_invoice"]


def test_an_outage_drops_the_backup_and_makes_the_report_late(app, on_call):
    due = app.reports.now().replace(microsecond=0) + timedelta(seconds=3)
    nightly = f"{due.second} {due.minute} {due.hour} * * * UTC"
    app.schedule("backup", app.job(lambda: None, name="dump"), cron=nightly, catch_up="skip", grace=1)
    app.schedule("report", app.job(lambda: None, name="render"), cron=nightly)
    drain(app)
    wait_until(lambda: app.reports.now() > due + timedelta(seconds=3))
    with app.worker():
        operator = on_call()
        operator.wait_until(lambda: app.jobs.count(schedule="report", state="succeeded"))
        operator.reads("backup missed its run of", "no worker was running")
        operator.press("8")
        operator.reads("Run of backup", "missed", "no worker was running from")
        operator.press("j")
        operator.reads("Run of report", "s late", "no worker was running from")
        operator.press("k", "!")
        operator.reads("Make up this run?", f"backup that was due at {due.astimezone():%H:%M:%S}")
        operator.press("y")
        operator.reads("made up", "all is well")
        operator.wait_until(lambda: app.jobs.count(schedule="backup", state="succeeded"))
    assert [one.occurrence for one in app.jobs.list(schedule="backup")] == [due]


def test_one_job_fails_with_503_for_some_and_401_for_others(app, on_call):
    calls = []

    @app.job(name="deliver", retries=0)
    def deliver(order: int, account: str):
        calls.append(order)
        if account == "closed":
            raise OSError(f"HTTP 401 for order {order}")
        if calls.count(order) == 1:
            raise OSError(f"HTTP 503 for order {order}")

    deliver.enqueue_many([{"order": 70_000 + n, "account": "closed" if n % 3 == 2 else "open"} for n in range(9)])
    drain(app)
    with app.worker():
        operator = on_call()
        operator.reads("HTTP 503", "HTTP 401", "r retry")
        operator.press("r")
        operator.reads("6 jobs", "503")
        operator.press("y")
        operator.wait_until(lambda: app.jobs.count(state="succeeded") == 6)
        assert (len(calls), app.jobs.count(state="failed")) == (15, 3)

        operator.reads("HTTP 401", "e edit", gone="HTTP 503")
        operator.press("e")
        operator.reads('"account": "closed"')
        operator.type('{"account": "open"}')
        operator.press("enter")
        operator.reads("Edit job", 'account = "open"')
        operator.press("y")
        operator.wait_until(lambda: app.jobs.count(state="succeeded") == 7)
        operator.reads("Edited job")
    new = app.jobs.get(10)
    old = app.jobs.get(new.rerun_of)
    assert (old.arguments["account"], new.arguments) == ("closed", old.arguments | {"account": "open"})
    assert app.jobs.count(state="failed") == 2
