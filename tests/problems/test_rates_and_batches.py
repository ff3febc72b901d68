import json
import threading

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse.model.filters import JobFilter


@pytest.fixture
def work(app):
    def work(fails=False):
        if fails:
            raise ValueError("no good")

    return app.job(work, name="work")


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def failing_batch(app, work, **options):
    with app.batch(then=work.call(), description="import", **options) as batch:
        work.enqueue_many([{}, {"fails": True}, {"fails": True}])
    return batch.id


def test_a_throttled_queue_is_no_problem_unless_it_has_no_worker(app, operator, gate, capsys):
    app.queue("llm", rate="1/h", max_wait=0.001)
    first, second, _ = (ask := app.job(lambda: gate.wait(30), name="ask", queue="llm")).enqueue_many([{}] * 3)
    with app.worker():
        for state in ("started", "succeeded"):
            wait_for_state(app, first, state)
            wait_until(lambda: app.queues.get("llm").status == "throttled")
            queue = app.queues.get("llm")
            assert (queue.rate, queue.trend.bound_by, round(queue.trend.done_in / 3_600)) == ("1/h", "rate", 2)
            assert "1/h" in queue.why and "done in about" in queue.why and app.problems() == []
            gate.set()
        assert "throttled queue llm: its rate is 1/h" in app.jobs.detail(second.id).explanation
    assert [problem.kind for problem in app.problems()] == ["unserved"] == [app.queues.get("llm").status]

    assert operator.types("queues", "set", "llm", "--rate", "fast") == operator.types("queues", "set", "llm") == 1
    assert operator.types("queues", "set", "llm", "--rate", "100/s", "--burst", "5", "--reason", "new plan") == 0
    operator.types("queues", "show", "llm")
    shown = capsys.readouterr().out
    assert "rate 100/s, was 1/h" in shown and "100/s, burst 5" in shown and "new plan" in shown
    with app.worker():
        wait_for_state(app, ask.enqueue(), "succeeded")


@pytest.mark.databases("sqlite")
def test_a_hung_job_blocks_a_queue_whose_rate_would_let_it_go_on(app, operator, gate):
    app.queue("llm", rate="100/s", max_wait=0.1)
    app.job(lambda: gate.wait(30), name="ask", queue="llm").enqueue_many([{}] * 2)
    with app.worker():
        operator.is_left_with("blocked")
        gate.set()


def test_a_held_batch_is_one_problem_whose_commands_end_it(app, operator, work):
    held, given_up = failing_batch(app, work), failing_batch(app, work)
    failing_batch(app, work, on_failure="continue")
    work.enqueue(fails=True)
    app.worker().drain()
    first, second, failures = app.problems()
    assert [(one.kind, one.batch, one.count) for one in (first, second)] == [
        ("batch_held", held, 2),
        ("batch_held", given_up, 2),
    ]
    assert failures.count == app.jobs.count(JobFilter.parse(str(failures.jobs))) == 3
    assert "no good" in first.cause

    members = app.jobs.list(batch=held)
    assert sorted(job.state for job in members) == ["failed", "failed", "succeeded"]
    assert [app.jobs.list(batch=held, limit=1, after=job) for job in members] == [members[1:2], members[2:], []]

    operator.applies(failures, "jobs cancel", "--yes")
    operator.applies(second, "batches cancel", "--yes")
    operator.applies(first, "jobs reset", "--yes")
    assert [app.batches.get(id).state for id in (held, given_up)] == ["running", "cancelled"]
    app.worker().drain()
    operator.applies(operator.finds("batch_held"), "jobs cancel", "--yes")
    app.worker().drain()
    assert app.jobs.get(app.batches.get(held).then_id).state == "succeeded" and app.problems() == []


@pytest.mark.databases("sqlite")
def test_many_held_batches_are_one_problem(app, operator, work):
    for _ in range(11):
        failing_batch(app, work)
    app.worker().drain()
    (problem,) = app.problems()
    assert (problem.kind, problem.count) == ("batch_held", 22)
    operator.applies(problem, "jobs cancel", "--yes")
    app.worker().drain()
    assert app.problems() == app.batches.list(unfinished=True) == []


@pytest.mark.databases("sqlite")
def test_the_commands_for_batches(app, operator, work, capsys, monkeypatch):
    def printed(*words, status=0):
        assert operator.types(*map(str, words)) == status
        return "".join(capsys.readouterr())

    id = failing_batch(app, work)
    app.worker().drain()
    assert printed("batches").splitlines()[1].split()[:4] == [str(id), "held", "1/3", "2"]
    assert "1 of 3 succeeded, 2 failed" in printed("batches", "show", id)
    assert [json.loads(printed("batches", "show", id, "--json"))] == json.loads(printed("batches", "--json"))
    assert f"batch        {id}" in printed("jobs", "show", app.jobs.list(batch=id)[0].id)
    assert "no batch 99" in printed("batches", "cancel", 99, status=1)
    monkeypatch.setattr("sys.stdin", None)
    assert "with 2 jobs and work" in printed("batches", "cancel", id, status=1)
    assert app.batches.get(id).state == "held"


@pytest.mark.databases("sqlite")
def test_a_successor_says_whom_it_waits_for_and_is_no_problem(app, gate):
    app.queue("sync", concurrency=2, max_wait=0.001)
    keyed = app.job(lambda: gate.wait(30), name="sync", queue="sync").options(debounce_key="k")
    with app.worker():
        first = wait_for_state(app, keyed.enqueue(), "started")
        explanation, problems = app.jobs.detail(keyed.enqueue().id).explanation, app.problems()
        gate.set()
    assert f"waits for #{first.id} to finish, which has the same debounce key" in explanation and problems == []
