import threading
from datetime import timedelta

import pytest

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, JobFilter, NotFound, Refused
from workhorse.ops import job_actions


@pytest.fixture
def work(app):
    @app.job
    def work(error: str | None = None):
        if error:
            raise {"os": OSError, "key": KeyError}[error]("100% timeout_x")

    return work


def test_filters(app, work):
    done, os_error = work.options(queue="mail").enqueue(), work.options(queue="mail").enqueue("os")
    key_error = work.enqueue("key")
    app.worker().drain()
    waiting = work.options(queue="mail-2", delay="1h", description="Big Export").enqueue()
    expected = {
        "state:failed": [os_error, key_error],
        "state:failed queue:mail TIMEOUT": [os_error],
        "state:waiting,succeeded": [done, waiting],
        "queue:-": [key_error],
        "queue:mail*": [done, os_error, waiting],
        "error:KeyError": [key_error],
        '"big export"': [waiting],
        f"#{done.id}": [done],
        "100%": [os_error, key_error],
        "1%t": [],
        "name:wor": [],
    }
    for text, jobs in expected.items():
        where = JobFilter.parse(text)
        assert sorted(job.id for job in app.jobs.list(where)) == [job.id for job in jobs], text
        assert app.jobs.count(where) == len(jobs)
        assert JobFilter.parse(str(where)) == where
    assert str(app.jobs.count(cap=3)) == "3+"
    with pytest.raises(InvalidInput, match="did you mean 'failed'"):
        app.jobs.count(state="faild")
    with pytest.raises(NotFound):
        app.jobs.get(999)


@pytest.mark.parametrize("filters", [{}, {"queue": "q"}, {"state": "waiting,finished"}])
def test_pages_hold_each_job_once(app, work, filters):
    for options in ({}, {"priority": 1}, {"delay": "1h"}):
        work.options(queue="q", **options).enqueue_many([{}, {"error": "os"}] * 3)
    app.worker().drain()
    work.options(queue="q").enqueue_many([{}] * 5)
    seen = []
    while page := app.jobs.list(limit=4, after=seen[-1] if seen else None, **filters):
        seen += page
    assert len(seen) == len({job.id for job in seen}) == 23


def test_an_action_on_a_job_that_changed_since_it_was_shown_does_nothing(app, work):
    job = work.enqueue("os")
    app.worker().drain()
    shown = app.jobs.get(job.id)
    app.jobs.reset(shown)
    app.worker().drain()
    with pytest.raises(Refused, match="changed since"):
        app.jobs.reset(shown)
    assert [action.action for action in app.reports.actions()] == ["reset"]


def test_bulk_actions(app, work):
    work.options(queue="q").enqueue_many([{}] * 1_500), work.options(delay="1h").enqueue_many([{}] * 700)
    steps = []
    assert app.jobs.apply("cancel", JobFilter(), progress=steps.append).changed == steps[-1] == 2_200
    assert len(steps) > 2
    assert app.jobs.count_affected("reset", JobFilter(queue="-")) == 700
    assert app.jobs.apply("reset", JobFilter(queue="-")).changed == 700
    assert app.jobs.count(state="later") == 700
    assert app.jobs.apply("delete", JobFilter()).changed == 1_500
    assert [(one.action, one.detail) for one in app.reports.actions()] == [
        ("delete", "1,500 jobs"),
        ("reset", "700 jobs"),
        ("cancel", "2,200 jobs"),
    ]


def test_a_bulk_reset_leaves_running_and_succeeded_jobs_and_taken_keys(app, work):
    release = threading.Event()
    work.enqueue()
    for _ in "ab":
        work.options(unique_key="k").enqueue("os")
        app.worker().drain()
    held = app.job(lambda: release.wait(30), name="hold").enqueue()
    with app.worker(pool_size=1):
        wait_for_state(app, held, "started")
        result = app.jobs.apply("reset", JobFilter())
        assert app.jobs.apply("reset", JobFilter(states=("started",))).changed == 0
        assert [app.jobs.count(state=state) for state in ("succeeded", "started", "waiting")] == [1, 1, 1]
        release.set()
    assert result[:2] == (1, 1) and "unique key" in result.first_refusal


@pytest.mark.databases("mariadb", "postgres")
@pytest.mark.parametrize("verb", ["rerun", "reset", "cancel", "delete"])
def test_a_job_that_another_operator_deletes_meanwhile_is_not_found(app, work, monkeypatch, verb):
    job = work.enqueue()

    def lock_after_the_other(conn, ids):
        monkeypatch.undo()
        app.jobs.delete(job.id)
        return job_actions.lock(conn, ids)

    monkeypatch.setattr(job_actions, "lock", lock_after_the_other)
    with pytest.raises(NotFound, match="just been deleted"):
        getattr(app.jobs, verb)(job.id)
    assert [one.action for one in app.reports.actions()] == ["delete"]


@pytest.mark.parametrize("verb", ["reset", "fail"])
def test_a_bulk_action_leaves_alone_a_job_that_has_started_because_of_it(app, work, verb):
    worker = ByHand(app.jobs._store, set(app.registry.jobs))
    first, second = (work.options(queue="q").enqueue() for _ in range(2))
    worker.poll(1)
    if verb == "reset":
        app.jobs.fail(first.id)

    def start_the_next(_done):
        now = app.reports.now()
        wait_until(lambda: app.reports.now() > now + timedelta(milliseconds=1))
        worker.poll(1)

    assert app.jobs.apply(verb, JobFilter(), force=True, progress=start_the_next).changed == 1
    assert [job.id for job in app.jobs.list(state="running")] == [first.id if verb == "reset" else second.id]


@pytest.mark.parametrize("options", [{}, {"cap": 1_000}, {"text": "parcel"}], ids=str)
def test_a_job_that_moves_on_during_a_count_is_counted_once(app, options):
    app.job(lambda what: None, name="ship").enqueue_many([{"what": "parcel"}] * 300)
    counts = []
    with app.worker(pool_size=5):
        while app.jobs.count(state="succeeded") < 300:
            counts.append(app.jobs.count(name="ship", **options))
    assert {*counts, app.jobs.count(name="ship", **options)} == {300}
