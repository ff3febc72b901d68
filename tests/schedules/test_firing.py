import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from sqlalchemy import select

from tests.support.proxy import Proxy
from tests.support.schedules import (
    DAY,
    age_schedule,
    daily,
    drain,
    hourly,
    move_back,
    noop_job,
    occurrences,
    runs,
    wait_for_workers,
)
from tests.support.waiting import wait_for_state, wait_until
from workhorse import JobFilter, Refused, Workhorse, current_job
from workhorse.schedules import runs as stored_runs
from workhorse.tables import schema
from workhorse.tables.store import Store

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


def test_five_workers_racing_over_100_occurrences_make_100_jobs(app, url, project):
    project.write(
        "shop.py",
        f"""
        from workhorse import Workhorse

        app = Workhorse({url!r}, polling_interval=0.05)
        noop = app.job(lambda: None, name="noop")
        for overlap in ("wait", "allow"):
            app.schedule(overlap, noop, cron={daily()!r}, catch_up="run", max_catch_up=100, overlap=overlap)
        app.schedule("live", noop, cron="* * * * * *", catch_up="run", max_catch_up=100, overlap="allow")
        raise SystemExit(not app.worker().run())
        """,
    )
    workers = [project.start("shop.py", program="python") for _ in range(5)]
    wait_for_workers(app, 5)
    upcoming = app.schedules.get("wait").next_at
    for key in ("wait", "allow"):
        age_schedule(app, key, 100 * DAY)
    wait_until(lambda: all(app.jobs.count(schedule=key, state="succeeded") >= 100 for key in ("wait", "allow")), 90)
    wait_until(lambda: app.jobs.count(schedule="live") >= 2)
    for worker in workers:
        worker.terminate()

    assert [(worker.wait(), worker.output()) for worker in workers] == [(0, "")] * 5
    for key in ("wait", "allow"):
        assert occurrences(app, key) == [upcoming - back * DAY for back in range(100, 0, -1)]
    assert all(one.finished_at <= following.created_at for one, following in itertools.pairwise(runs(app, "wait")))
    assert {later - earlier for earlier, later in itertools.pairwise(occurrences(app, "live"))} == {MINUTE / 60}


def test_of_five_that_fire_at_the_same_instant_one_makes_the_job(app, url):
    app.schedule("nightly", noop_job(app), cron=daily(), overlap="allow")
    drain(app)
    store, start = Store(url), threading.Barrier(5, lambda: age_schedule(app, "nightly", DAY))

    def fire(worker):
        start.wait()
        return store.write(stored_runs.fire, ["nightly"], worker).jobs

    with ThreadPoolExecutor(5) as threads:
        assert [sum(threads.map(fire, "abcde")) for _ in range(20)] == [1] * 20
    store.close()
    assert app.jobs.count() == 20


def test_a_year_of_downtime_gives_each_policy_its_jobs(app, caplog):
    noop, per_minute = noop_job(app), f"{(datetime.now(UTC).second - 2) % 60} * * * * *"
    policies = {
        "run_once": {},
        "run": {"catch_up": "run"},
        "run_together": {"catch_up": "run", "max_catch_up": 3, "overlap": "allow"},
        "skip_in_time": {"catch_up": "skip", "grace": "1m"},
        "skip_too_late": {"catch_up": "skip", "grace": 1},
    }
    for key, options in policies.items():
        app.schedule(key, noop, cron=per_minute, **options)
    drain(app)
    upcoming = app.schedules.get("run").next_at
    for key in policies:
        age_schedule(app, key, 365 * DAY)
    drain(app)

    for key, count in zip(policies, (1, 10, 3, 1, 0), strict=True):
        schedule = app.schedules.get(key)
        assert occurrences(app, key) == [upcoming - back * MINUTE for back in range(count, 0, -1)]
        assert (schedule.next_at, schedule.recent) == (upcoming, ["succeeded"] * count)
        assert schedule.last_dropped.startswith(f"dropped 100 or more occurrences, {upcoming - 365 * DAY:%Y-%m-%d}")
        assert f"schedule {key} {schedule.last_dropped}" in caplog.text
    assert sorted(action.target for action in app.reports.actions()) == sorted(f"schedule {key}" for key in policies)


@pytest.mark.databases("sqlite")
def test_the_job_gets_the_options_and_keeps_its_occurrence(app):
    seen, late = [], []
    app.on_job_late(lambda job, lateness: late.append(lateness))

    @app.job(retries=1, priority=3, queue="other")
    def report(pages: int):
        seen.append((pages, current_job().occurrence))
        raise OSError

    options = {"queue": "reports", "description": "For the board", "max_lateness": "1h", "expires_after": "1d"}
    app.schedule("nightly", report, cron=daily(), params={"pages": 4}, **options)
    drain(app)
    age_schedule(app, "nightly", DAY)
    due_at = app.schedules.get("nightly").next_at
    drain(app, queues=["elsewhere"])
    (job,) = runs(app, "nightly")
    assert (job.queue, job.priority, job.description) == ("reports", 3, "For the board")
    assert (job.perform_at, job.expires_at) == (due_at, due_at + DAY)

    with app.worker():
        wait_for_state(app, job, "failed")
        app.jobs.reset(job.id)
        wait_until(lambda: len(seen) == 4)
    assert seen == [(4, due_at)] * 4
    assert len(late) == 1 and late[0] > 11 * HOUR


@pytest.mark.databases("sqlite")
def test_what_passes_during_a_run_waits_for_its_end(app, gate):
    app.schedule("once", "slow", cron=hourly())
    app.schedule("each", "slow", cron=hourly(), catch_up="run")
    app.schedule("allow", "slow", cron=hourly(), catch_up="run", overlap="allow")
    with app.worker():
        for key in ("once", "each", "allow"):
            wait_for_state(app, app.schedules.run(key), "started")
            age_schedule(app, key, 3 * HOUR)
        wait_until(lambda: app.jobs.count(schedule="allow", state="started") == 4)
        assert [app.schedules.get(key).open_runs for key in ("once", "each")] == [1, 1]
        gate.set()
        wait_until(lambda: app.jobs.count(state="succeeded") == 2 + 4 + 4)
    assert [len(runs(app, key)) for key in ("once", "each")] == [2, 4]


def test_run_now_and_resets_count_as_the_one_unfinished_job(app):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    first, second, third = (app.jobs.cancel(app.schedules.run("nightly").id) for _ in range(3))

    app.jobs.reset(first.id)
    with pytest.raises(Refused, match=f"unfinished run, job {first.id}"):
        app.schedules.run("nightly")
    with pytest.raises(Refused, match=f"one unfinished job at a time, and that is job {first.id}"):
        app.jobs.reset(second.id)
    age_schedule(app, "nightly", DAY)
    drain(app, queues=["elsewhere"])
    assert len(runs(app, "nightly")) == 3

    app.jobs.cancel(first.id)
    result = app.jobs.apply("reset", JobFilter(schedule="nightly"))
    assert (result.changed, result.skipped) == (1, 2)
    assert [job.id for job in app.jobs.list(state="waiting")] == [third.id]


def test_of_racing_operators_only_one_gets_a_run(app):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    old = [app.jobs.cancel(app.schedules.run("nightly").id) for _ in range(3)]
    start = threading.Barrier(6)

    def try_to(action, target):
        start.wait()
        try:
            return action(target)
        except Refused:
            return None

    wishes = [(app.jobs.reset, job.id) for job in old] + [(app.schedules.run, "nightly")] * 3
    with ThreadPoolExecutor(6) as threads:
        granted = list(filter(None, threads.map(try_to, *zip(*wishes, strict=True))))
    assert len(granted) == app.jobs.count(state="waiting") == 1


@pytest.mark.databases("sqlite")
def test_run_now_leaves_the_next_occurrence_but_stands_for_an_overdue_one(app, other_app):
    app.schedule("nightly", noop_job(app), cron=daily(), expires_after="1m")
    drain(app)
    upcoming = app.schedules.get("nightly").next_at
    other_app.schedules.run("nightly")
    drain(app)
    age_schedule(app, "nightly", DAY)
    other_app.schedules.run("nightly")
    drain(app)

    extra, overdue = runs(app, "nightly")
    assert (extra.occurrence, overdue.occurrence) == (extra.perform_at, upcoming - DAY)
    assert (extra.state, overdue.state) == ("succeeded", "succeeded")
    assert app.schedules.get("nightly").next_at == upcoming


@pytest.mark.parametrize(("skip_missed", "count"), [(False, 2), (True, 0)])
def test_a_pause_survives_a_deploy_and_resuming_catches_up(app, other_app, skip_missed, count):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    app.schedules.pause("nightly", "moving house")
    age_schedule(app, "nightly", 3 * DAY)
    other_app.schedule("nightly", noop_job(other_app), cron=daily(), catch_up="run", max_catch_up=2)
    drain(other_app)
    assert (app.schedules.get("nightly").pause.reason, runs(app, "nightly")) == ("moving house", [])

    preview = app.schedules.preview_resume("nightly")
    assert (len(preview.enqueues), preview.dropped) == (2, 1)
    app.schedules.resume("nightly", skip_missed=skip_missed)
    drain(other_app)
    assert occurrences(app, "nightly") == preview.enqueues[:count]
    assert app.schedules.get("nightly").next_at == preview.next_at
    assert sorted(action.action for action in app.reports.actions()) == ["catch-up", "pause", "resume"]
    with pytest.raises(Refused, match="not paused"):
        app.schedules.resume("nightly")


@pytest.mark.databases("sqlite")
def test_every_counts_from_the_end_of_the_last_run(app):
    app.schedule("poll", noop_job(app), every=0.1)
    with app.worker(polling_interval=60):
        wait_until(lambda: app.jobs.count(state="succeeded") >= 3)
    for one, following in itertools.pairwise(runs(app, "poll")):
        assert following.occurrence == one.finished_at + timedelta(seconds=0.1)


@pytest.mark.databases("sqlite")
def test_dismissing_a_failed_run_is_no_further_run(app):
    app.schedule("poll", app.job(lambda: 1 / 0, name="broken"), every="1h")
    drain(app)
    job = app.schedules.run("poll")
    drain(app)
    before = app.schedules.get("poll")
    app.jobs.cancel(job.id)
    drain(app)
    after = msgspec.structs.replace(app.schedules.get("poll"), declared_at=before.declared_at)
    assert (before.recent, after) == (["failed"], before)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("overlap", ["wait", "allow"])
def test_nothing_of_an_every_falls_due_during_its_run(app, other_app, url, gate, overlap):
    app.schedule("poll", "slow", every="1h", overlap=overlap)
    other_app.schedule("poll", noop_job(other_app, "slow"), every="2h", overlap=overlap)
    with app.worker():
        job = wait_for_state(app, app.schedules.run("poll"), "started")
        age_schedule(app, "poll", 5 * HOUR)
        assert Store(url).read(stored_runs.upcoming, 1) == {}
        assert app.problems() == []
        drain(other_app)
        gate.set()
        job = wait_for_state(app, job, "succeeded")
    drain(other_app)
    assert (len(runs(app, "poll")), app.schedules.get("poll").next_at) == (1, job.finished_at + 2 * HOUR)


@pytest.mark.databases("mariadb", "postgres")
def test_a_locked_schedule_holds_up_no_other(app, other_app):
    noop = noop_job(app)
    for key in ("locked", "other"):
        app.schedule(key, noop, cron=daily())
    drain(app)
    app.jobs.cancel(app.schedules.run("locked").id)  # Its end is yet to be counted.
    for key in ("locked", "other"):
        age_schedule(app, key, DAY)
    other_app.schedule("other", noop_job(other_app), cron=daily())

    with app.engine.begin() as holder:
        holder.execute(select(schema.schedules).where(schema.schedules.c.name == "locked").with_for_update())
        drain(other_app)
        assert [job.state for job in runs(app, "other")] == ["succeeded"]
    drain(app)
    assert app.schedules.get("locked").recent == ["cancelled", "succeeded"]


@pytest.mark.databases("sqlite")
def test_more_due_schedules_than_one_transaction_takes(app):
    noop, keys = noop_job(app), [f"tenant-{number}" for number in range(120)]
    for key in keys:
        app.schedule(key, noop, every=3_600)
    drain(app)
    move_back(app, schema.schedules.c.is_exclusive, 1, HOUR, "due_at", "next_at")
    drain(app)
    assert sorted(job.schedule for job in app.jobs.list(state="succeeded", limit=None)) == sorted(keys)


@pytest.mark.databases("mariadb", "postgres")
@pytest.mark.parametrize("after", [False, True])
def test_a_cut_at_the_commit_neither_loses_nor_doubles_an_occurrence(app, url, after):
    with Proxy(app.engine.url.port) as proxy:
        remote = Workhorse(proxy.url_for(url), polling_interval=0.1, dead_after=2)
        remote.schedule("nightly", noop_job(remote), cron=daily())
        with remote.worker():
            cut = proxy.cut_at(b"COMMIT", after, once_seen=b"INSERT INTO workhorse_jobs")
            age_schedule(app, "nightly", DAY)
            wait_until(lambda: app.schedules.get("nightly").recent)
        remote.close()
    assert cut.is_set()
    assert [job.state for job in runs(app, "nightly")] == ["succeeded"]


@pytest.mark.databases("sqlite")
def test_drain_returns_although_each_run_outlasts_the_period(app):
    @app.job
    def slow():
        two_seconds_on = app.reports.now() + timedelta(seconds=2)
        wait_until(lambda: app.reports.now() > two_seconds_on)

    app.schedule("slow", slow, cron="* * * * * *")
    app.worker().drain()
    age_schedule(app, "slow", MINUTE)
    app.worker().drain()
    assert 1 <= app.jobs.count(state="succeeded") == app.jobs.count() <= 3
