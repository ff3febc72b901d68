"""Finished jobs leave by themselves, and only those that may."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from sqlalchemy import delete, insert, update

from tests.support.mixed_work import counts_by_year, row_counts
from tests.support.schedules import DAY, age_job, daily, drain, noop_job
from tests.support.waiting import wait_until
from workhorse import InvalidInput, Workhorse, builtin
from workhorse.builtin import cleanup_succeeded_jobs
from workhorse.cleanup import cleaner, deleting, retention
from workhorse.config import Config
from workhorse.db.connection import BATCH
from workhorse.model.times import to_micros
from workhorse.tables import schema

only_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def make_app(app, url):
    """Makes further applications, or later releases, on the tables of `app`."""
    with contextlib.ExitStack() as stack:
        yield lambda **given: stack.enter_context(contextlib.closing(Workhorse(url, polling_interval=0.1, **given)))


def execute(app, statement, *values):
    with app.engine.begin() as connection:
        connection.execute(statement, *values)


def add_old(app, days, count=1, phase="succeeded"):
    at = to_micros(app.reports.now() - days * DAY)
    row = {"phase": phase, "name": f"{phase} {days}", "lane": "-old", "arguments": "{}"}
    row |= dict.fromkeys(("sort_key", "created_at", "perform_at", "finished_at"), at)
    execute(app, insert(schema.jobs), [row] * count)


def names(app):
    return {job.name for job in app.jobs.list()}


def as_if_upgraded(app):
    execute(app, delete(schema.meta).where(schema.meta.c.name == "keep_finished"))


def test_by_default_only_what_succeeded_or_was_cancelled_over_30_days_ago_goes(app):
    for phase in ("succeeded", "cancelled", "failed", "expired"):
        add_old(app, 29, phase=phase)
        add_old(app, 31, phase=phase)
    drain(app)
    assert names(app) == {"succeeded 29", "cancelled 29", "failed 29", "expired 29", "failed 31", "expired 31"}


def test_a_running_leader_deletes_a_dismissed_failure_with_its_history(make_app):
    app = make_app(keep_finished="0.1s")
    broken = app.job(lambda: 1 / 0, name="broken")
    kept, dismissed = broken.enqueue(), broken.options(unique_key="key").enqueue()
    with app.worker():
        wait_until(lambda: app.jobs.count(state="failed") == 2)
        app.jobs.cancel(dismissed.id)
        wait_until(lambda: [job.id for job in app.jobs.list()] == [kept.id])
    counts = row_counts(app)
    assert counts["attempts"] == 1 and not any(count for name, count in counts.items() if name.endswith("keys"))


def test_every_table_levels_off_under_the_defaults(app):
    counts = counts_by_year(app, 5)
    assert all(counts[0][name] for name in ("jobs", "attempts", "results", "debounce_keys", "batches", "actions"))
    # How often the schedule fires within a drain varies a little. Any leak adds a row or more each year.
    uneven = {"jobs": 5, "past_runs": 2}
    grown = {name: [year[name] for year in counts] for name in counts[0]}
    assert not {name: n for name, n in grown.items() if n[4] - n[1] >= 3 + uneven.get(name, 0)}


@only_sqlite
def test_members_stay_until_then_has_run(app):
    noop = noop_job(app)
    with app.batch(then=noop.options(delay="1h").call()) as batch:
        member = noop.enqueue()
    drain(app)
    age_job(app, member, 31 * DAY, "finished_at", "sort_key")
    drain(app)
    assert app.jobs.get(member.id).state == "succeeded"
    app.jobs.cancel(app.batches.get(batch.id).then_id)
    drain(app)
    assert member.id not in [job.id for job in app.jobs.list()]


def test_empty_batches_go_from_behind_many_that_must_stay(app):
    ended = {"stage": schema.ENDED, "created_at": 1, "ended_at": 1, "goes_on": 1, "succeeded": 0, "cancelled": 0}
    execute(app, insert(schema.batches), [ended | {"failed": 1}] * BATCH + [ended | {"failed": 0}])
    sum(deleting.delete_leftovers(app.jobs._store, 60))
    assert row_counts(app)["batches"] == BATCH


@pytest.mark.parametrize("way", ["by itself", "by the script", "by the script for new tables"])
@pytest.mark.parametrize("name", ["format-1.db", "revision-31.db"])
def test_an_upgrade_deletes_nothing_until_the_setting_is_given(tmp_path, name, way):
    path = tmp_path / name
    path.write_bytes((Path(__file__).parents[1] / "tables" / name).read_bytes())
    with contextlib.closing(Workhorse(f"sqlite:///{path}")) as app:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
            if way == "by the script":
                connection.executescript(app.schema_sql(since=31 if "31" in name else 0))
            for statement in app.schema_sql().split(";\n") if "new" in way else ():
                if "'revision'" not in statement:
                    with contextlib.suppress(sqlite3.Error):  # As a client does that goes on after errors.
                        connection.execute(statement)
        add_old(app, 999)
        drain(app)
        assert "succeeded 999" in names(app)
    with contextlib.closing(Workhorse(f"sqlite:///{path}", keep_finished="998d")) as app:
        execute(app, delete(schema.workers))
        drain(app)
        assert "succeeded 999" not in names(app)


@only_sqlite
@pytest.mark.parametrize("value", ["30d", "forever"])
def test_the_notice_lasts_until_a_choice_is_made(app, make_app, value):
    as_if_upgraded(app)
    add_old(app, 31, 1_001, "cancelled")
    drain(app)
    (notice,) = app.problems()
    assert notice.kind == "no_cleanup" and 'keep_finished = "30d"' in notice.remedy
    drain(make_app(keep_finished=value))
    assert not app.problems() and app.jobs.count() == (1_001 if value == "forever" else 0)


@only_sqlite
@pytest.mark.parametrize(
    ("params", "left"),
    [({}, {"succeeded 31"}), ({"states": ["cancelled"]}, {"cancelled 31"}), ({"states": ["failed"]}, set())],
)
def test_a_scheduled_clean_up_alone_decides_for_its_states(app, params, left):
    app.schedule("cleanup", cleanup_succeeded_jobs, cron=daily(), params={"max_age": "90d", **params})
    add_old(app, 31)
    add_old(app, 31, phase="cancelled")
    drain(app)
    assert names(app) == left


@pytest.mark.parametrize("is_named", [True, False])
def test_the_longest_value_wins_even_while_its_workers_are_down(make_app, is_named):
    def application(name, value):
        app = make_app(name=name if is_named else None, keep_finished=value)
        noop_job(app, name)
        return app

    drain(application("archive", "100d"))
    shop = application("shop", "1d")
    for days in (2, 99, 101):
        add_old(shop, days)
    drain(shop)
    assert names(shop) == {"succeeded 2", "succeeded 99"}
    drain(application("archive", "50d"))
    assert names(shop) == {"succeeded 2"}
    execute(shop, update(schema.deploys).values(seen_at=to_micros(shop.reports.now() - 51 * DAY)))
    drain(shop)
    assert not names(shop)


@only_sqlite
def test_a_running_worker_with_no_setting_keeps_the_jobs_of_upgraded_tables(app, make_app):
    as_if_upgraded(app)
    with app.worker(), make_app(keep_finished="1d").worker():
        assert app.jobs._store.read(retention.read).lacks_setting


@only_sqlite
def test_it_rests_long_beside_due_jobs_unless_new_jobs_come_as_fast(app, monkeypatch):
    monkeypatch.setattr(cleaner, "_LONG_REST", 1e9)
    monkeypatch.setattr(cleaner, "_SHORT_REST", 0)
    add_old(app, 31, 5 * BATCH)
    noop, duty = noop_job(app), cleaner.Cleaner(app.jobs._store)
    noop.options(delay="1h").enqueue()
    assert duty.work() == 0
    noop.enqueue()
    assert duty.work() > 0
    noop.enqueue_many([{}] * (BATCH + 1))
    assert duty.work() == 0 and duty.work() > 0
    assert app.jobs.count(state="succeeded") == BATCH


@pytest.mark.parametrize("value", [30, "30", "0d", "3 months", "never", True, ["1d"]])
def test_a_value_that_could_be_misread_is_refused(value):
    with pytest.raises(InvalidInput, match="keep_finished must be"):
        Workhorse(keep_finished=value)


def test_the_settings_file_takes_it(tmp_path):
    (path := tmp_path / "workhorse.toml").write_text('keep_finished = "2h"')
    assert Config.find(config=path).full_app().registry.keep_finished == 7_200
    path.write_text("keep_finished = 30")
    with pytest.raises(InvalidInput, match=r"workhorse\.toml: keep_finished must be"):
        Config.find(config=path)


@only_sqlite
def test_a_built_in_job_enqueues_itself_if_it_is_clear_where(app, make_app, monkeypatch):
    monkeypatch.setattr(builtin, "applications", {app})
    job = cleanup_succeeded_jobs.enqueue(max_age="1d")
    assert app.jobs.get(job.id).arguments == {"max_age": "1d"}
    make_app()
    with pytest.raises(InvalidInput, match=r"app\.find_job\(cleanup_succeeded_jobs\)\.enqueue"):
        cleanup_succeeded_jobs.enqueue()
