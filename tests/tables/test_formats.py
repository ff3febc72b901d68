"""Data that a released version stored opens whole in this one."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.tables.write import FAR_AHEAD, application, newer_jobs
from workhorse import Workhorse

FIXTURES = sorted(path.name for path in Path(__file__).parent.glob("*.db"))


@pytest.fixture(params=FIXTURES)
def old(request, tmp_path):
    shutil.copy(Path(__file__).with_name(request.param), tmp_path / "old.db")
    app = application(f"sqlite:///{tmp_path}/old.db")
    app.migrate()
    yield app
    app.close()


def test_all_of_it_is_there(old):
    jobs = {job.arguments["invoice_id"]: job for job in old.jobs.list(name="charge")}
    states = {0: "succeeded", 1: "succeeded", 2: "failed", 5: "expired", 8: "cancelled"}
    assert {id: job.state for id, job in jobs.items()} == states | dict.fromkeys((3, 4, 6, 9), "waiting")
    assert jobs[1].arguments["due"] == "2030-01-31"
    assert (jobs[4].perform_at, jobs[4].priority, jobs[4].description) == (FAR_AHEAD, -1, "später 😀")
    history = old.jobs.detail(jobs[2].id).attempts
    assert [(one.error, one.progress_total) for one in history] == [("RuntimeError: card declined", 2)] * 2
    assert "charging 2" in history[0].log
    digest = old.schedules.get("digest")
    assert (digest.declaration.timezone, digest.pause.reason, digest.recent) == (
        "Europe/Zurich",
        "holidays",
        ["succeeded"],
    )
    assert [action.action for action in old.reports.actions()][:4] == ["cancel", "pause", "run", "pause"]
    assert old.reports.totals() == (old.jobs.count(state="succeeded"), 2)


def test_work_goes_on_where_it_stopped(old):
    assert not old.find_job("charge").options(unique_key="invoice-3").enqueue(3).created
    old.worker().drain()
    assert {job.arguments["invoice_id"] for job in old.jobs.list(name="charge", state="waiting")} == {3, 4, 6}
    old.jobs.reset(old.jobs.list(state="failed")[0])
    old.queues.resume("mail")
    old.worker().drain()
    assert [job.arguments["invoice_id"] for job in old.jobs.list(name="charge", state="waiting,failed")] == [4]


@pytest.mark.parametrize("old", [name for name in FIXTURES if name != "format-1.db"], indirect=True)
def test_batches_results_keys_and_overrides_go_on(old):
    square, _ = newer_jobs(old)
    (batch,) = old.batches.list()
    assert (batch.description, batch.succeeded, batch.total) == ("squares", 2, 3)
    assert old.jobs.get(1).meta == {"tenant": "acme"} and old.queues.get("partner").concurrency == 3
    assert old.types.paused()["report"].reason == "a bad template"
    assert not square.options(debounce_key="side", perform_at=FAR_AHEAD).enqueue(6).created
    old.queues.resume("reports")
    old.types.resume("report")
    old.worker().drain()
    assert old.batches.results(batch.id) == [4, 9, 16] and old.jobs.count(name="report", state="succeeded") == 1


def test_its_tables_equal_fresh_ones(old, tmp_path):
    def tables(name):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as connection:
            return sorted("".join(sql.split()) for (sql,) in connection.execute("SELECT sql FROM sqlite_master") if sql)

    Workhorse(f"sqlite:///{tmp_path}/fresh.db").migrate()
    assert tables("old.db") == tables("fresh.db")
