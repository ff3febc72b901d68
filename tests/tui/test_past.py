"""The screens that look back: Types, Timeline and a schedule's past runs."""

from datetime import timedelta, timezone

import pytest

from workhorse.history.records import MISSED, OUTAGE, Deploy, Outage, Run

pytestmark = pytest.mark.databases("sqlite")

MINUTE = timedelta(minutes=1)


def test_types_names_a_slowdown_and_its_deploy_lists_the_slowest_and_pauses(app, operate):
    now = app.reports.now()
    attempts = [
        (name, now - ago * MINUTE, 2 if name == "render" and ago < 20 else 0.2, 0, False, ago)
        for ago in range(50, 0, -1)
        for name in ("render", "deliver") * 5
    ]
    app.reports.record_past(attempts=attempts, deploys=[Deploy(now - 20 * MINUTE, "[b]v2")])
    operator = operate(size=(80, 24))
    operator.press("7")
    operator.wait_for("Duration of render", "0.2s before, 2.0s since", "after the deploy", "([b]v2)")
    assert "10x" in operator.selected
    operator.press("p", "enter", "w")
    operator.wait_for("Paused job name render ", "[6h]")
    assert list(app.types.paused()) == ["render"]
    operator.press("enter")
    operator.wait_for("Slowest runs of render in 6h", "2.0s")


def test_timeline_explains_a_missed_and_a_late_run_and_makes_up_the_missed_one(app, operate):
    job = app.job(lambda: None, name="export")
    for key in ("a_report", "backup"):
        app.schedule(key, job, cron="0 * * * *", timezone="UTC")
    worker = app.worker()
    worker.request_stop()
    worker.start().wait()
    due = app.reports.now().replace(minute=0, second=0, microsecond=0) - 300 * MINUTE
    back = due + 40 * MINUTE
    runs = [
        Run("backup", due, MISSED, reason=OUTAGE),
        Run("a_report", due, "succeeded", None, back, back + 3 * MINUTE, 180),
    ]
    app.reports.record_past(runs=runs, outages=[Outage(due - 5 * MINUTE, back)])
    operator = operate(size=(80, 24))
    # In this zone it is noon, so no time is shown with a date, which would break the lines.
    operator.console.vitals.zone = timezone(timedelta(hours=12 - app.reports.now().hour))
    operator.press("8")
    operator.wait_for("Run of backup", "○ missed", " down ", "no worker was running from")
    operator.press("j")
    operator.wait_for("40m late, took 3m", "no worker was running from")
    operator.press("k", "!", "y")
    operator.wait_for(", as job #")
    assert [one.occurrence for one in app.jobs.list(schedule="backup")] == [due]

    operator.press(*"tsoon", "enter")
    operator.wait_for("must be an age or a time")
    operator.press("ctrl+u", *"3d", "enter")
    operator.wait_for("no run in this range")
    operator.press(*"]]]]]")
    operator.wait_for("40m late")
    operator.press("4")
    operator.select("a_report")
    operator.wait_for("past runs", "took 3m", "ZONE")


def test_the_timeline_draws_workers_only_from_the_first_start(app, operate):
    operator = operate(size=(80, 24))
    operator.press("8")
    operator.wait_for("deploys")
    assert "━" not in operator.row("workers")
    with app.worker():
        operator.press("8")
        operator.wait_until(lambda: 1 <= operator.row("workers").count("━") <= 2)
