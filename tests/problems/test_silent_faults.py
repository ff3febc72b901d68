"""Work that fails or stands still while no job has failed for good, and the healthy cases that look like it."""

import contextlib
import re
import threading
from datetime import timedelta

import pytest
from sqlalchemy import select, update

from tests.support.schedules import age_job, daily, drain, move_back, noop_job
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Retry, Snooze, Workhorse
from workhorse.core.liveness import worker_rows
from workhorse.db.dialects import faults
from workhorse.tables import schema

MINUTE = timedelta(minutes=1)
only_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def impatient(app, url):
    with contextlib.closing(Workhorse(url, max_wait=0.5, polling_interval=0.05, dead_after=4)) as other:
        yield other


def kinds(app):
    return [problem.kind for problem in app.problems()]


def fail_once_each(app, job, count, ago):
    jobs = [job.enqueue(True) for _ in range(count)]
    drain(app)
    for one in jobs:
        age_job(app, one, ago, "started_at")
        with contextlib.suppress(AssertionError):  # A snooze leaves no attempt.
            move_back(app, schema.attempts.c.job_id, one.id, ago, "started_at", "finished_at")


def charging(app, error):
    @app.job(name="charge", retries=3, retry_delay=lambda attempt, error: "10m")
    def charge(fails: bool):
        if fails:
            raise error

    return charge


def test_attempts_that_keep_failing_although_retries_remain(app, operator):
    charge = charging(app, ConnectionError("the provider is down"))
    fail_once_each(app, charge, 3, MINUTE / 2)
    assert kinds(app) == []
    fail_once_each(app, charge, 2, 2 * MINUTE)
    (problem,) = app.problems()
    assert (problem.kind, problem.count, problem.name) == ("retrying", 5, "charge")
    assert "5 jobs wait to retry: ConnectionError: the provider is down" in problem.summary
    assert 30 <= int(re.search(r"out of retries in about (\d+)m", problem.cause)[1]) <= 90

    operator.applies(problem, "types pause")
    assert kinds(app) == ["name_paused"]
    app.types.resume("charge")
    assert kinds(app) == ["retrying"]
    for _ in range(3):
        charge.enqueue(False)
    drain(app)
    assert kinds(app) == []


@only_sqlite
@pytest.mark.parametrize(("error", "failing", "succeeding"), [(Snooze("10m"), 5, 0), (Retry(), 2, 0), (Retry(), 3, 4)])
def test_snoozes_and_a_few_retries_are_no_problem(app, error, failing, succeeding):
    charge = charging(app, error)
    fail_once_each(app, charge, failing - 1, 2 * MINUTE)
    for _ in range(succeeding):
        charge.enqueue(False)
    drain(app)
    fail_once_each(app, charge, 1, timedelta())
    assert kinds(app) == []


@only_sqlite
@pytest.mark.parametrize(
    ("runs", "says"),
    [
        ("fsfsf", "failed 3 of its last 5 runs"),
        ("ffsffs", "failed 4 of its last 6 runs"),
        ("fsssfsssfsssfsssfsss", "failed 5 of its last 20 runs"),
        ("fsfsfsss", None),
        ("fffffs", None),
        ("sfsssssssfssssssssfs", None),
    ],
)
def test_a_schedule_that_fails_often_but_not_in_a_row(app, runs, says):
    outcomes = iter(runs)

    @app.job
    def export():
        assert next(outcomes) == "s", "no luck"

    app.schedule("export", export, cron=daily(), alert_after=2)
    with app.worker():
        for count in range(1, len(runs) + 1):
            app.schedules.run("export")
            wait_until(lambda: len(app.schedules.get("export").recent) == count)  # noqa: B023
    found = [(one.kind, one.summary.partition(": AssertionError: no luck")[0]) for one in app.problems()]
    assert found == ([("schedule_failing", f"export {says}")] if says else [])


@only_sqlite
@pytest.mark.parametrize("limit", ["pool", "queue"])
def test_jobs_that_wait_for_others_and_fill_every_slot(impatient, operator, limit):
    impatient.queue("orders", concurrency=2)
    queue = "orders" if limit == "queue" else None
    both, children = threading.Barrier(2), []

    @impatient.job(name="pack", queue=queue)
    def pack(): ...

    @impatient.job(name="order", queue=queue, transaction=False)
    def order():
        if len(children) < 2:
            both.wait(30)
        children.append(child := pack.enqueue())
        pack.wait(child, timeout=60)

    first, second = order.enqueue(), order.enqueue()
    with impatient.worker(pool_size=2 if limit == "pool" else 5):
        problem = operator.finds("deadlock")
        operator.is_left_with("deadlock")
        assert {line.partition(" waits for ")[2] for line in problem.details} == {f"#{one.id} pack" for one in children}
        for remedy in ("types pause", "jobs reset") if limit == "pool" else ("queues set",):
            operator.applies(problem, remedy)
        wait_for_state(impatient, second, "succeeded")
        if limit == "pool":
            impatient.types.resume("order")
        wait_for_state(impatient, first, "succeeded")


@only_sqlite
def test_jobs_that_wait_for_one_that_runs_are_no_deadlock(impatient):
    gate = threading.Event()
    slow = impatient.job(lambda: gate.wait(60), name="slow")
    waiter = impatient.job(lambda id: slow.wait(id), name="waiter")
    with impatient.worker(pool_size=2):
        running = wait_for_state(impatient, slow.enqueue(), "started")
        job = wait_for_state(impatient, waiter.enqueue(running.id), "started")

        def has_waited_long():
            stack = impatient.jobs.stack(job.id)
            return stack.awaits == [running.id] and stack.seen_at - stack.unchanged_since > timedelta(seconds=1)

        wait_until(has_waited_long)
        found = kinds(impatient)
        gate.set()
    assert found == []


@only_sqlite
def test_every_slot_has_a_job_that_takes_far_longer_than_usual(app, operator, gate):
    app.reports.record_past(attempts=[("slow", app.reports.now() - n * MINUTE, 1.0) for n in range(30, 10, -1)])
    with app.worker(pool_size=1):
        hung = wait_for_state(app, app.find_job("slow").enqueue(), "started")
        app.find_job("slow").enqueue()
        assert kinds(app) == []
        age_job(app, hung, 2 * MINUTE, "perform_at", "locked_at", "started_at")
        (problem,) = app.problems()
        assert (problem.kind, problem.job.id, problem.count) == ("standstill", hung.id, 1)
        gate.set()
        operator.is_left_with()


@pytest.mark.databases("mariadb", "postgres")
def test_due_jobs_that_nobody_starts_for_no_known_reason(impatient, operator):
    job = noop_job(impatient).enqueue()
    with impatient.engine.connect() as stranger:
        stranger.execute(select(schema.jobs.c.id).where(schema.jobs.c.id == job.id).with_for_update())
        with impatient.worker():
            assert "The reason is unknown" in operator.finds("standstill").cause
            stranger.rollback()
            wait_for_state(impatient, job, "succeeded")
            assert kinds(impatient) == []


@pytest.mark.databases("postgres")
def test_jobs_that_wait_while_more_urgent_ones_start_are_no_standstill(impatient, operator):
    job = noop_job(impatient).enqueue()
    done = threading.Event()

    @impatient.job(priority=-1, queue="urgent")
    def urgent():
        if not done.wait(0.2):
            urgent.enqueue()

    with impatient.engine.connect() as stranger:
        # The lock stands in for a flood, which would leave no slot for this job at the moments when the worker claims.
        stranger.execute(select(schema.jobs.c.id).where(schema.jobs.c.id == job.id).with_for_update())
        with impatient.worker():
            operator.finds("standstill")
            urgent.enqueue()
            wait_until(lambda: "standstill" not in kinds(impatient))
            done.set()


@only_sqlite
def test_a_worker_on_sqlite_that_lives_but_cannot_write(impatient, operator):
    with impatient.worker(dead_after=0.5):
        with impatient.engine.begin() as connection:
            refusal = "BEGIN SELECT RAISE(FAIL, 'no'); END"
            connection.exec_driver_sql(f"CREATE TRIGGER refuse BEFORE UPDATE ON workhorse_workers {refusal}")
        assert operator.finds("not_polling").cause == "It cannot write to the database."
        with impatient.engine.begin() as connection:
            connection.exec_driver_sql("DROP TRIGGER refuse")
        operator.is_left_with()


@pytest.mark.databases("postgres")
def test_a_monitor_with_a_read_only_session_does_not_blame_the_database(app, url):
    noop_job(app).enqueue()
    with contextlib.closing(Workhorse(f"{url}?options=-cdefault_transaction_read_only%3Don")) as monitor:
        with pytest.raises(Exception, match="read-only") as refusal, monitor.engine.begin() as connection:
            connection.execute(update(schema.jobs).values(priority=1))
        assert faults.named_by(str(refusal.value)) == "read_only"
        assert kinds(monitor) == ["unserved"]


@pytest.mark.databases("postgres")
def test_a_worker_that_is_silent_while_its_database_is_at_its_own_limit(app):
    store, me = app.jobs._store, worker_rows.Identity("elsewhere", 1, None, 1, worker_rows.Profile())
    id = store.write(lambda conn: worker_rows.register(conn, me, has_lock=False))
    move_back(app, schema.workers.c.id, id, MINUTE, "heartbeat_at")
    assert kinds(app) == ["worker_stalled"]
    with app.engine.begin() as connection:  # The tests' account is exempt from it, so it can still look.
        connection.exec_driver_sql(f'ALTER DATABASE "{app.engine.url.database}" CONNECTION LIMIT 2')
    try:
        assert kinds(app) == ["no_connections"]
    finally:
        with app.engine.begin() as connection:
            connection.exec_driver_sql(f'ALTER DATABASE "{app.engine.url.database}" CONNECTION LIMIT -1')
