from datetime import timedelta

import pytest
from sqlalchemy import func, insert, select

from tests.support.schedules import DAY, age_job, age_schedule, daily, drain, noop_job
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Workhorse
from workhorse.builtin import cleanup_succeeded_jobs, detect_late_schedules, detect_stale_jobs
from workhorse.db.connection import BATCH
from workhorse.tables import schema

MINUTE = timedelta(minutes=1)


def outcome(app, function, **arguments):
    """Of one run, by the worker that is running."""
    job = app.find_job(function).enqueue(**arguments)
    wait_until(lambda: app.jobs.get(job.id).finished_at)
    return app.jobs.get(job.id).error or "fine"


def ids(app):
    return {job.id for job in app.jobs.list(limit=None) if not job.name.startswith("workhorse.")}


@pytest.mark.parametrize(
    ("function", "params", "cause"),
    [
        (cleanup_succeeded_jobs, {"max_age": 14}, "needs a unit"),
        (cleanup_succeeded_jobs, {"max_age": "14"}, "needs a unit"),
        (cleanup_succeeded_jobs, {"max_age": "3 months"}, "must be a duration"),
        (cleanup_succeeded_jobs, {"states": ["waiting"]}, "states must be"),
        (cleanup_succeeded_jobs, {"states": []}, "states must be"),
        (cleanup_succeeded_jobs, {"states": 5}, "states must be"),
        (cleanup_succeeded_jobs, {"age": "1d"}, "'age'"),
        (detect_stale_jobs, {"run_time_threshold": "soon"}, "run_time_threshold must be"),
        (detect_stale_jobs, {"queues": "mail"}, "queues"),
        (detect_late_schedules, {"threshold": -1}, "threshold must be"),
        (detect_late_schedules, {"keys": "nightly"}, "keys"),
    ],
)
def test_bad_arguments_are_refused_where_the_schedule_is_declared(function, params, cause):
    with pytest.raises(InvalidInput, match=f"schedule 'care': .*{cause}"):
        Workhorse().schedule("care", function, every="1h", params=params)


def test_cleanup_deletes_only_what_is_old_and_in_its_states(app):
    app.queue("ordered", ordered=True)
    noop, broken = noop_job(app), app.job(lambda: 1 / 0, name="broken")
    recent, succeeded, expired = noop.enqueue(), noop.enqueue(), noop.options(expires_at=app.reports.now()).enqueue()
    failed, holder, waiting = (
        broken.enqueue(),
        broken.options(queue="ordered").enqueue(),
        noop.options(delay="1h").enqueue(),
    )
    drain(app)
    age_job(app, recent, 13 * DAY, "finished_at", "sort_key", "created_at")
    age_job(app, waiting, 15 * DAY, "created_at")
    for job in (succeeded, expired, failed, holder):
        age_job(app, job, 15 * DAY, "finished_at", "sort_key", "created_at")

    with app.worker():
        assert outcome(app, cleanup_succeeded_jobs) == "fine"
        assert ids(app) == {recent.id, failed.id, holder.id, waiting.id}
        assert outcome(app, cleanup_succeeded_jobs, max_age=timedelta(days=1), states=("failed",)) == "fine"
        assert ids(app) == {recent.id, holder.id, waiting.id}
    with app.engine.connect() as connection:
        assert failed.id not in connection.scalars(select(schema.attempts.c.job_id)).all()


def test_cleanup_prunes_the_action_log_after_a_year_or_a_longer_max_age(app):
    def kept():
        return [entry.target for entry in app.reports.actions(limit=None) if entry.actor == "ann"]

    now = app.reports.now()
    with app.engine.begin() as connection:
        for days, count in ((800, BATCH + 1), (366, 1), (364, 1)):
            row = {"acted_at": int((now - days * DAY).timestamp() * 1e6), "actor": "ann", "action": "pause"}
            connection.execute(insert(schema.actions), [row | {"target": str(days)}] * count)
    with app.worker():
        assert (outcome(app, cleanup_succeeded_jobs, max_age="700d"), kept()) == ("fine", ["364", "366"])
        assert (outcome(app, cleanup_succeeded_jobs), kept()) == ("fine", ["364"])


def test_a_cleanup_that_is_killed_half_way_goes_on_with_its_next_run(app, url, project):
    total, noop = 6 * BATCH, noop_job(app)
    unfinished = {noop.options(delay="1h").enqueue().id, noop.options(queue="paused").enqueue().id}
    app.queues.pause("paused")
    row = {"phase": "expired", "name": "old", "lane": "-old", "arguments": "{}"}
    row |= dict.fromkeys(("sort_key", "created_at", "perform_at", "finished_at"), 1)
    with app.engine.begin() as connection:
        connection.execute(insert(schema.jobs), [row] * total)

    def left():
        with app.engine.connect() as connection:
            return connection.scalar(select(func.count()).where(schema.jobs.c.name == "old"))

    project.write(
        "shop.py",
        f"""
        import os, signal, time
        from workhorse import CurrentJob, Workhorse

        def die_half_way(job, done):
            if done >= {total // 2}:
                while not os.path.exists("gate"):
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

        CurrentJob.progress = die_half_way
        app = Workhorse({url!r})
        app.find_job("cleanup_succeeded_jobs").enqueue()
        app.worker().run()
        """,
    )
    with app.worker(queues=["beside"]):
        cleaner = project.start("shop.py", program="python")
        wait_until(lambda: app.reports.actions(limit=1)[0].action == "delete")
        wait_for_state(app, noop.options(queue="beside").enqueue(), "succeeded")
        assert cleaner.poll() is None
        project.write("gate", "")
        assert cleaner.wait(30) == -9
    assert left() == total // 2

    with app.worker():
        cleanup = app.find_job(cleanup_succeeded_jobs).enqueue()
        wait_for_state(app, cleanup, "succeeded")
    assert left() == 0
    assert {job.id for job in app.jobs.list(state="waiting")} == unfinished


@pytest.mark.databases("sqlite")
def test_detect_stale_jobs(app, gate):
    with app.worker():
        job = wait_for_state(app, app.find_job("slow").options(queue="mail").enqueue(), "started")
        assert outcome(app, detect_stale_jobs) == "fine"
        age_job(app, job, 13 * MINUTE, "started_at")
        assert f"1 stale job: #{job.id} slow started for 13m" in outcome(app, detect_stale_jobs, queues=["mail"])
        for spared in ({"queues": [None, "other"]}, {"run_time_threshold": "14m"}, {"run_time_threshold": 0}):
            assert outcome(app, detect_stale_jobs, **spared) == "fine"
        gate.set()


@pytest.mark.databases("sqlite")
def test_detect_late_schedules(app, other_app, caplog):
    app.schedule("nightly", noop_job(app), cron=daily())
    drain(app)
    age_schedule(app, "nightly", DAY)
    with other_app.worker():
        assert "1 late schedule: nightly by 1" in outcome(other_app, detect_late_schedules, threshold="1h")
        assert outcome(other_app, detect_late_schedules, threshold="1d") == "fine"
        assert "1 late schedule" in outcome(other_app, detect_late_schedules, keys=["nightly"])
        assert outcome(other_app, detect_late_schedules, keys=["nighty"]) == "fine"
        assert "did you mean 'nightly'" in caplog.text
        app.schedules.pause("nightly")
        assert outcome(other_app, detect_late_schedules, threshold="1h") == "fine"


def test_a_cleanup_removes_the_keys_that_have_outlasted_their_jobs(app):
    noop = noop_job(app)
    for key in ("unique_key", "debounce_key"):
        noop.options(delay="1h", **{key: "held"}).enqueue()
    with app.engine.begin() as connection:
        for table in (schema.unique_keys, schema.debounce_keys):
            strays = [{"name": f"stray {n}", "job_id": 10**9 + n if n else None} for n in range(3)]
            connection.execute(insert(table), strays)

    with app.worker():
        assert outcome(app, cleanup_succeeded_jobs) == "fine"

    with app.engine.connect() as connection:
        for table in (schema.unique_keys, schema.debounce_keys):
            assert connection.scalar(select(func.count()).select_from(table)) == 1
    assert not any(noop.options(**{key: "held"}).enqueue().created for key in ("unique_key", "debounce_key"))
