from datetime import timedelta

import pytest

from tests.support.schedules import DAY, age_job, daily, drain, noop_job
from tests.support.waiting import wait_for_state, wait_until

MINUTE = timedelta(minutes=1)


@pytest.fixture
def flaky(app):
    """A job that raises what its argument names, until `flaky.mended` is set."""

    @app.job(name="send mail")
    def flaky(error: str = "OSError"):
        if not flaky.mended:
            raise {"OSError": OSError, "KeyError": KeyError}[error]("no route")

    flaky.mended = False
    return flaky


def test_a_healthy_system_has_no_problems(app, operator):
    noop = noop_job(app)
    app.schedule("nightly", noop, cron=daily())
    noop.options(delay="1h").enqueue()
    with app.worker():
        wait_for_state(app, noop.options(queue="mail").enqueue(), "succeeded")
        assert app.problems() == []
    assert operator.types("check") == 0


def test_failures_are_grouped_by_job_and_type(app, operator, flaky):
    flaky.enqueue_many([{"error": "OSError"}] * 3 + [{"error": "KeyError"}] * 2)
    drain(app)
    larger, smaller = app.problems()
    assert larger.summary.startswith("3 x OSError in send mail") and "no route" in larger.cause
    assert (larger.kind, app.jobs.count(larger.jobs), smaller.count) == ("failures", 3, 2)
    assert operator.types("check") == 1

    flaky.mended = True
    operator.applies(larger, "jobs reset", "--yes")
    drain(app)
    assert [problem.key for problem in app.problems()] == [smaller.key]
    operator.applies(smaller, "jobs cancel", "--yes")
    assert app.problems() == []


@pytest.mark.databases("sqlite")
def test_an_old_failure_is_no_longer_a_problem(app, flaky):
    job = flaky.enqueue()
    drain(app)
    age_job(app, job, DAY + MINUTE, "finished_at", "sort_key")
    assert app.problems() == []


def test_expiries(app, operator):
    job = noop_job(app).options(expires_at=app.reports.now() - MINUTE).enqueue()
    drain(app)
    operator.applies(operator.finds("expiries"), "jobs reset", "--yes")
    drain(app)
    assert (app.problems(), app.jobs.get(job.id).state) == ([], "succeeded")


@pytest.mark.parametrize("remedy", ["jobs reset", "jobs cancel"])
def test_an_ordered_queue_held_by_a_failure(app, operator, flaky, remedy):
    app.queue("customer-*", ordered=True)
    first, _, last = (flaky.options(queue="customer-7").enqueue() for _ in range(3))
    drain(app)
    problem = operator.finds("held")
    assert (problem.severity, problem.job.id, problem.queue, problem.count) == ("critical", first.id, "customer-7", 2)

    flaky.mended = True
    operator.applies(problem, remedy)
    drain(app)
    assert (app.problems(), app.jobs.get(last.id).state) == ([], "succeeded")


@pytest.mark.parametrize("key", ["debounce_key", "unique_key"])
def test_a_held_queue_advises_no_reset_while_a_successor_has_the_key(app, operator, flaky, key):
    app.queue("ledger", ordered=True)
    keyed = flaky.options(queue="ledger", **{key: "k"})
    keyed.enqueue()
    drain(app)
    successor, problem = keyed.enqueue(), operator.finds("held")
    assert (
        f"#{successor.id}" in problem.remedy and "reset" not in problem.remedy and "`r`" not in problem.console_remedy
    )

    flaky.mended = True
    operator.applies(problem, "jobs cancel")
    drain(app)
    assert (app.problems(), app.jobs.get(successor.id).state) == ([], "succeeded")


def test_due_work_and_no_worker(app, operator):
    noop = noop_job(app)
    for options in ({}, {"queue": "mail"}, {"delay": 0.01}):
        noop.options(**options).enqueue()
        assert "no worker is running" in operator.finds("unserved").summary
        assert operator.types("check") == 2
        drain(app)
        assert app.problems() == []


def test_due_work_that_no_worker_serves_or_knows(app, other_app, operator):
    noop = noop_job(app)
    with app.worker(queues=["mail"]):
        for queue in ("reports", None):
            noop.options(queue=queue).enqueue()
        noop_job(other_app, "novel").options(queue="mail").enqueue()
        operator.is_left_with("unserved", "unserved", "unserved")
        assert sorted(problem.summary for problem in app.problems()) == [
            "no live worker knows novel, which holds queue mail",
            "no live worker serves jobs with no queue; 1 due",
            "no live worker serves queue reports; 1 due",
        ]
        drain(app, queues=["reports", "-"])
        operator.applies(operator.finds("unserved"), "jobs cancel", "--yes")
        operator.is_left_with()


def test_a_paused_queue_is_a_notice_with_who_and_why(app, operator):
    app.queues.pause("it's mail", "the provider is down")
    noop_job(app).options(queue="it's mail").enqueue()
    (problem,) = app.problems()
    assert problem.kind == "queue_paused"
    assert f"paused by {app.reports.actions()[0].actor}: the provider is down" in problem.summary
    assert operator.types("check") == 0
    operator.applies(problem, "queues resume")
    drain(app)
    assert app.problems() == []


def test_a_job_that_stays_locked(app, operator, project, monkeypatch):
    project.write("psutil.py", "open(__file__ + '.seen', 'w'); import time; time.sleep(100)")
    monkeypatch.setenv("PYTHONPATH", str(project.folder))  # The command's guard hangs as it starts.
    app.command("task", "true", cron=daily())
    with app.worker():
        job = wait_for_state(app, app.schedules.run("task"), "locked")
        wait_until((project.folder / "psutil.py.seen").exists)
        assert app.problems() == []
        age_job(app, job, 3 * MINUTE, "locked_at")
        monkeypatch.delenv("PYTHONPATH")
        operator.applies(operator.finds("locked_long"), "jobs reset")
        wait_for_state(app, job, "succeeded")
        operator.is_left_with()


def test_a_thread_that_runs_past_its_timeout(app, operator, gate):
    with app.worker():
        job = wait_for_state(app, app.find_job("slow").options(timeout=0.01, queue="q").enqueue(), "started")
        age_job(app, job, MINUTE, "started_at")
        operator.applies(operator.finds("overrunning"), "jobs fail")
        gate.set()
        operator.is_left_with("failures")
