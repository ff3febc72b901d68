"""Work that does not get done while every worker lives, and the healthy cases that look like it."""

import threading
import time
from datetime import timedelta

import pytest
from sqlalchemy import insert, select, text, update

from tests.support.schedules import DAY, age_job, age_schedule, daily, drain, hourly, noop_job, runs
from tests.support.tables import create_entries, entries, write
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Notifier, Snooze, Workhorse, current_job
from workhorse.history import summaries
from workhorse.model.times import to_micros
from workhorse.ops.words import job_word, queue_word, schedule_word
from workhorse.tables import schema

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
only_sqlite = pytest.mark.databases("sqlite")


def give_history(app, name, seconds, ago=HOUR):
    end = app.reports.now() - ago
    past = [summaries.PastAttempt(name, end - n * MINUTE, seconds) for n in range(20, 0, -1)]
    app.jobs._store.write(summaries.add_attempts, past, ago.seconds)


def has_run_for(app, job, time):
    age_job(app, job, time, "perform_at", "locked_at", "started_at")


def age_waiting(app, by):
    job = schema.jobs.c
    with app.engine.begin() as connection:
        older = {"perform_at": job.perform_at - by // timedelta(microseconds=1)}
        connection.execute(update(schema.jobs).where(job.phase.in_(["ready", "parked"])).values(older))


def add_succeeded(app, count, at):
    row = dict.fromkeys(("sort_key", "created_at", "perform_at", "finished_at"), to_micros(at))
    row.update(phase="succeeded", name="old", lane="-old", arguments="{}")
    with app.engine.begin() as connection:
        connection.execute(insert(schema.jobs), [row] * count)


def kinds(app):
    return [problem.kind for problem in app.problems()]


def test_a_hung_job_blocks_its_queue_and_its_thread_is_then_abandoned(app, operator, gate):
    give_history(app, "slow", 30)
    app.schedule("digest", noop := noop_job(app), cron=daily(), queue="ledger")
    with app.worker(dead_after=2):
        hung = wait_for_state(app, app.find_job("slow").options(queue="ledger").enqueue(), "started")
        behind, run = noop.options(queue="ledger").enqueue(), app.schedules.run("digest")
        has_run_for(app, hung, 4 * MINUTE)
        assert kinds(app) == []
        has_run_for(app, hung, 20 * MINUTE)
        age_job(app, run, 20 * MINUTE, "created_at", "perform_at")
        wait_until(lambda: "gate.wait(60)" in str(operator.finds("blocked").details))
        (problem,) = app.problems()
        assert problem.summary.startswith("ledger has not moved for 24m; 2 wait") and problem.job.id == hung.id
        assert "usually takes" in problem.cause and "`r`" in problem.console_remedy
        assert problem.details[-1] == "it holds up 1 schedule: digest"
        assert app.queues.get("ledger").status == "blocked"

        operator.applies(problem, "jobs fail")
        wait_for_state(app, behind, "succeeded")
        assert f"#{hung.id} slow" in operator.finds("abandoned").summary
        gate.set()
        operator.is_left_with("failures")


@only_sqlite
@pytest.mark.parametrize(("usual", "healthy", "hung"), [(None, 59, 61), (900, 40, 180), (0.1, 4, 6)])
def test_a_run_is_long_only_by_what_is_usual_for_it(app, gate, usual, healthy, hung):
    if usual:
        give_history(app, "slow", usual)
    with app.worker():
        jobs = [wait_for_state(app, app.find_job("slow").enqueue(), "started") for _ in range(2)]
        for minutes, expected in ((healthy, []), (hung - healthy, [("running_long", 2)])):
            for job in jobs:
                has_run_for(app, job, minutes * MINUTE)
            assert [(problem.kind, problem.count) for problem in app.problems()] == expected
        gate.set()


@only_sqlite
def test_a_healthy_long_job_with_others_behind_it_is_no_problem(app, gate):
    with app.worker():
        first, _ = (app.find_job("slow").options(queue="reports").enqueue() for _ in range(2))
        has_run_for(app, wait_for_state(app, first, "started"), 20 * MINUTE)
        age_waiting(app, 20 * MINUTE)
        assert kinds(app) == []
        gate.set()


@only_sqlite
def test_a_nightly_command_that_hangs_is_critical_before_its_next_occurrence(app, operator):
    app.command("backup", "sleep 100", cron=daily(hours_from_now=5))
    with app.worker():
        job = wait_for_state(app, app.schedules.run("backup"), "started")
        give_history(app, job.name, 3 * 3_600)
        has_run_for(app, job, 5 * HOUR)
        assert kinds(app) == []
        has_run_for(app, job, 14 * HOUR)
        (problem,) = app.problems()
        assert (problem.kind, problem.severity, problem.schedule) == ("schedule_hung", "critical", "backup")
        operator.applies(problem, "jobs cancel")
        wait_for_state(app, job, "cancelled")
        operator.is_left_with("schedule_cancelled")


def test_a_backlog_behind_a_limit_ends_when_the_limit_is_raised(app, operator):
    app.queue("mail", max_wait="1m")
    send = app.job(lambda: time.sleep(0.3), name="send").options(queue="mail")
    send.enqueue_many([{}] * 20)
    age_waiting(app, 2 * MINUTE)
    send.enqueue_many([{}] * 400)
    with app.worker(pool_size=30):
        problem = operator.finds("backlog")
        assert "limit of 1 is the cause" in problem.cause and "grows by" in problem.summary
        assert (problem.queue, app.queues.get("mail").trend.done_in) == ("mail", None)
        operator.applies(problem, "queues set", "--reason", "a campaign")
        operator.is_left_with()
        wait_until(lambda: "done in about" in app.queues.get("mail").why)
        assert app.queues.get("mail").why.endswith(": a campaign")


def test_a_full_pool_is_one_problem_for_all_queues(app, operator, gate):
    noop = noop_job(app)
    with app.worker(pool_size=2):
        for _ in range(2):
            has_run_for(app, wait_for_state(app, app.find_job("slow").enqueue(), "started"), 20 * MINUTE)
        for queue in (None, "a", "b"):
            noop.options(queue=queue).enqueue()
        age_waiting(app, 14 * MINUTE)
        assert kinds(app) == []
        age_waiting(app, 2 * MINUTE)
        (problem,) = app.problems()
        assert (problem.kind, problem.count, problem.name) == ("backlog", 3, "slow")
        assert "pool of 2 is the cause" in problem.cause and problem.details[0] == "its slots run 2 x slow"
        gate.set()
        operator.is_left_with()


@pytest.mark.parametrize("queue", [None, "import"])
def test_a_big_import_that_drains_is_no_problem_even_across_a_restart(app, queue):
    app.job(lambda: time.sleep(0.02), name="load").options(queue=queue).enqueue_many([{}] * 2_500)
    age_waiting(app, HOUR)
    seen = set()
    for done in (10, 20):
        with app.worker(pool_size=2, dead_after=20):  # A crowded host must not make it look stalled.
            wait_until(lambda done=done: seen.update(kinds(app)) or app.jobs.count(state="succeeded") > done)
            assert app.queues.get(queue or "-").trend.done_in > 0
    assert not seen


@only_sqlite
def test_a_slowdown(app, operator):
    give_history(app, "render", 0.2)
    assert kinds(app) == []
    give_history(app, "render", 2, ago=MINUTE)
    (problem,) = app.problems()
    assert (problem.kind, problem.name) == ("slowdown", "render") and "10 times as long" in problem.cause
    operator.applies(problem, "jobs list")


@pytest.fixture
def impatient(app, url):
    other = Workhorse(url, max_wait=0.5, polling_interval=0.05, dead_after=2)
    create_entries(other.engine)
    yield other
    other.close()


@pytest.mark.databases("mariadb", "postgres")
def test_a_job_that_waits_for_a_row_lock_names_the_holder(impatient, operator, gate):
    locked = threading.Event()
    with impatient.engine.begin() as connection:
        write(connection, 1)

    @impatient.job
    def post(hangs: bool):
        current_job().session.execute(update(entries).values(number=2))
        locked.set()
        hangs and gate.wait(60)

    with impatient.worker():
        holder = post.enqueue(True)
        assert locked.wait(30)
        waiter = post.enqueue(False)
        problem = operator.finds("lock_wait")
        assert f"#{waiter.id} " in problem.summary and problem.job.id == holder.id
        operator.applies(problem, "jobs fail")
        wait_for_state(impatient, waiter, "succeeded")
        gate.set()


@only_sqlite
def test_a_job_that_holds_the_write_lock(impatient, operator, gate):
    @impatient.job
    def post():
        write(current_job().session, 1)
        gate.wait(60)

    with impatient.worker():
        job = post.enqueue()
        assert operator.finds("write_lock").job.id == job.id
        gate.set()
        operator.is_left_with()


@pytest.mark.databases("postgres")
def test_an_old_transaction_while_many_jobs_end(impatient, operator):
    with impatient.worker(), impatient.engine.connect() as report:
        report.execution_options(isolation_level="REPEATABLE READ").execute(select(entries))
        add_succeeded(impatient, 1_001, impatient.reports.now())
        session = report.scalar(text("SELECT pg_backend_pid()"))
        wait_until(lambda: f"session {session} of" in operator.finds("old_transaction").summary)
        report.rollback()
        wait_until(lambda: f"old_transaction:{session}" not in [one.key for one in impatient.problems()])


def test_one_outage_that_drops_runs_of_several_schedules(app, operator):
    noop = noop_job(app)
    for key in ("backup", "report"):
        app.schedule(key, noop, cron=daily(), catch_up="skip", grace="1m")
    drain(app)
    for key in ("backup", "report"):
        age_schedule(app, key, DAY)
    (problem,) = app.problems()
    assert (problem.kind, problem.count) == ("no_worker", 2) and "`workhorse start`" in problem.remedy
    drain(app)
    for key in ("backup", "report"):
        (problem,) = app.problems()
        assert (problem.kind, problem.schedule) == ("schedule_missed", key)
        assert schedule_word(app.schedules.get(key), app.reports.now()) == "missed"
        operator.applies(problem, "schedules run")
        assert schedule_word(app.schedules.get(key), app.reports.now()) == "waiting"
        drain(app)
    assert kinds(app) == []


@only_sqlite
def test_a_schedule_whose_every_run_is_a_little_too_slow_alerts_once(app):
    permits, alerts = threading.Semaphore(0), []
    app.on_problem(lambda problem: alerts.append((problem.kind, problem.ended)))
    app.schedule("sync", app.job(lambda: permits.acquire(timeout=60), name="sync"), cron=hourly(), timeout="1d")
    with app.worker():
        app.schedules.run("sync")
        for count, passed in enumerate((2, 1, 1, 2, 1), 1):
            wait_until(lambda count=count: len(runs(app, "sync")) == count)
            has_run_for(app, wait_for_state(app, runs(app, "sync")[-1], "started"), 80 * MINUTE)
            age_schedule(app, "sync", passed * HOUR)
            wait_until(lambda: app.send_alerts() and alerts)
            permits.release()
        assert alerts == [("schedule_late", False)]
        permits.release()
        wait_until(lambda: app.send_alerts() and alerts[-1] == ("schedule_late", True))


@only_sqlite
def test_a_notifier_that_is_down(app, url, operator):
    class Broken(Notifier):
        def start(self, wake):
            raise ConnectionRefusedError("redis://:hunter2@cache")

    other = Workhorse(url, notifier=Broken(), dead_after=1)
    with other.worker():
        problem = operator.finds("notifier_down")
        assert "ConnectionRefusedError" in problem.cause and "hunter2" not in problem.cause
    other.close()


def test_a_paused_name_is_a_notice_and_holds_its_queue(app, operator):
    noop = noop_job(app)
    app.types.pause("noop", "a bad deploy")
    with app.worker():
        jobs = [noop.options(queue=queue).enqueue() for queue in (None, "mail")]
        age_waiting(app, HOUR)
        wait_until(lambda: operator.finds("name_paused").details == ("it holds queue mail",))
        assert kinds(app) == ["name_paused"]
        assert "whose name is paused by" in app.queues.get("mail").why
        assert all("a bad deploy" in app.jobs.detail(job.id).explanation for job in jobs)
        operator.applies(operator.finds("name_paused"), "types resume")
        wait_for_state(app, jobs[1], "succeeded")


@only_sqlite
def test_a_snooze_and_its_pause_are_no_problem(app):
    @app.job
    def call():
        raise Snooze("1h", queue=True)

    jobs = [call.options(queue=queue).enqueue() for queue in (None, "api")]
    drain(app)
    assert kinds(app) == []
    assert app.jobs.detail(jobs[0].id).explanation.startswith("it snoozed until")
    assert job_word(app.jobs.get(jobs[0].id)) == "snoozed"
    assert queue_word(app.queues.get("api")) in ("snoozed", "unserved")


def test_failures_split_by_message_and_each_command_selects_only_its_own(app, operator):
    @app.job
    def deliver(order: int, reply: str):
        raise OSError(f"order {order}: {reply}")

    replies = ["HTTP 503"] * 3 + ["HTTP 401"] * 2 + ["HTTP 503, and it's final"]
    deliver.enqueue_many([{"order": 400 + n, "reply": reply} for n, reply in enumerate(replies)])
    old = deliver.enqueue(9, "HTTP 503")
    app.schedule("probe", deliver, cron=hourly(), params={"order": 8, "reply": "HTTP 503"})
    drain(app)
    app.schedules.run("probe")
    drain(app)
    age_job(app, old, 2 * DAY, "finished_at", "sort_key")
    assert [problem.count for problem in app.problems()] == [3, 2, 1]
    for problem in app.problems():
        before = app.jobs.count(state="failed")
        operator.applies(problem, "jobs cancel", "--yes")
        assert before - app.jobs.count(state="failed") == problem.count
    assert kinds(app) == []
