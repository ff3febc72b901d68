import asyncio
import logging
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse import JobTimeout, NotFound, Refused, Workhorse, current_job


def test_functions_classes_and_coroutines_run(app):
    ran = []

    @app.job
    def function(number: int):
        ran.append((number, current_job().id, current_job().attempt))

    @app.job
    async def coroutine(number: int):
        await asyncio.sleep(0)
        ran.append((number, current_job().id, current_job().attempt))

    @app.job
    class WithConstructor:
        def __init__(self, number: int):
            self.number = number

        def perform(self):
            function(self.number)

    @app.job
    class WithoutConstructor:
        async def perform(self, number: int):
            await coroutine(number)

    jobs = [one.enqueue(n) for n, one in enumerate((function, coroutine, WithConstructor, WithoutConstructor))]
    app.worker().drain()

    assert sorted(ran) == [(number, job.id, 1) for number, job in enumerate(jobs)]
    assert app.jobs.count(state="succeeded") == 4
    assert app.workers.list() == []
    with pytest.raises(NotFound):
        current_job()


def test_priority_then_enqueue_order_across_queues(app):
    ran = []
    note = app.job(lambda label: ran.append(label), name="note")
    plan = [
        ("c", 0, None),
        ("d", 0, "q"),
        ("a", -5, "q"),
        ("e", 0, None),
        ("g", 3, "r"),
        ("b", -5, None),
        ("f", 0, "q"),
    ]
    for label, priority, queue in plan:
        note.options(priority=priority, queue=queue).enqueue(label)
    app.worker(pool_size=1).drain()
    assert "".join(ran) == "abcdefg"


def test_an_urgent_job_in_a_queue_overtakes_a_running_backlog(app):
    ran = []

    @app.job(transaction=False)
    def note(label):
        ran.append(label)
        if label == 2:
            note.options(queue="q", priority=-1).enqueue("urgent")

    note.enqueue_many({"label": number} for number in range(5))
    app.worker(pool_size=1).drain()
    assert ran == [0, 1, 2, "urgent", 3, 4]


def test_a_job_never_starts_before_its_time(app):
    noop = app.job(lambda: None, name="noop")
    soon = noop.options(delay=0.3, queue="q").enqueue()
    tomorrow = noop.options(perform_at=datetime.now(UTC) + timedelta(days=1), queue="q", priority=-1).enqueue()
    with app.worker(polling_interval=60):
        job = wait_for_state(app, soon, "succeeded")
    assert job.started_at >= job.perform_at == job.created_at + timedelta(seconds=0.3)
    assert app.jobs.get(tomorrow.id).state == "waiting"
    assert "not due before" in app.jobs.detail(tomorrow.id).explanation


def test_no_retry_by_default_and_each_error_is_kept(app):
    errors = []
    app.on_exception(lambda error, job: errors.append((str(error), job.id)))

    @app.job
    def fail():
        raise ValueError(f"try {current_job().attempt}")

    once, thrice = fail.enqueue(), fail.options(retries=2).enqueue()
    with app.worker():
        job = wait_for_state(app, thrice, "failed")

    assert (job.attempt, job.error) == (3, "ValueError: try 3")
    history = app.jobs.detail(thrice.id).attempts
    assert [attempt.error for attempt in history] == [f"ValueError: try {n}" for n in (1, 2, 3)]
    assert "raise ValueError" in history[0].traceback
    assert sorted(errors) == [("try 1", once.id), *((f"try {n}", thrice.id) for n in (1, 2, 3))]


@pytest.mark.parametrize("kind", ["function", "coroutine"])
def test_a_job_that_exits_only_fails(app, kind):
    async def coroutine():
        sys.exit(3)

    leave = app.job(coroutine if kind == "coroutine" else lambda: sys.exit(3), name="leave")
    leave.enqueue_many([{}, {}])
    app.worker(pool_size=1).drain()
    assert [job.error for job in app.jobs.list()] == ["SystemExit: 3"] * 2


def test_expiry_even_in_a_paused_queue(app, caplog):
    expired = []
    app.on_job_expired(lambda job: expired.append((job.id, job.state)))
    noop = app.job(lambda: None, name="noop")
    app.queues.pause("q")
    deadline = app.reports.now() + timedelta(seconds=0.2)
    parked = noop.options(queue="q", expires_at=deadline).enqueue()
    overdue = noop.options(expires_at=deadline - timedelta(hours=1)).enqueue()
    with app.worker(polling_interval=60):
        wait_for_state(app, parked, "expired")
    assert sorted(expired) == [(parked.id, "expired"), (overdue.id, "expired")]
    assert f"job {parked.id} expired" in caplog.text

    assert app.jobs.reset(overdue.id).expires_at is None
    app.worker().drain()
    assert app.jobs.get(overdue.id).state == "succeeded"


def test_a_late_job_still_runs_and_is_reported(app):
    late = []
    app.on_job_late(lambda job, lateness: late.append((job.id, lateness)))
    noop = app.job(lambda: None, name="noop", max_lateness="1m")
    job = noop.options(perform_at=app.reports.now() - timedelta(minutes=5)).enqueue()
    noop.enqueue()
    app.worker().drain()
    assert late == [(job.id, app.jobs.get(job.id).lateness)]
    assert late[0][1] >= timedelta(minutes=5)
    assert app.jobs.count(state="succeeded") == 2


def test_what_a_callback_raises_is_passed_on_and_harms_nothing(app):
    passed = []
    app.on_job_late(lambda job, lateness: 1 / 0)
    app.on_exception(lambda error, job: passed.append(type(error)) or [][0])
    noop = app.job(lambda: None, name="noop", max_lateness=0)
    job = noop.options(perform_at=app.reports.now() - timedelta(seconds=5)).enqueue()
    app.worker().drain()
    assert passed == [ZeroDivisionError]
    assert app.jobs.get(job.id).state == "succeeded"


@pytest.fixture(params=["thread", "coroutine"])
def endless(app, request):
    def thread():
        while True:
            current_job().raise_if_cancelled()
            threading.Event().wait(0.01)

    async def coroutine():
        await asyncio.Event().wait()

    return app.job(thread if request.param == "thread" else coroutine, name="endless")


def test_timeout(app, endless):
    job = endless.options(timeout=0.1, retries=1).enqueue()
    with app.worker():
        job = wait_for_state(app, job, "failed")
    assert (job.attempt, job.error_type) == (2, JobTimeout.__name__)


def test_cancel_stops_a_running_job_for_good(app, endless):
    job = endless.options(retries=5).enqueue()
    with app.worker():
        wait_for_state(app, job, "started")
        app.jobs.cancel(job.id)
        assert wait_for_state(app, job, "cancelled").attempt == 1


def test_a_thread_that_overruns_keeps_its_queue(app):
    release = threading.Event()
    stubborn = app.job(lambda: release.wait(30), name="stubborn", queue="q", timeout=0.05)
    first, second = stubborn.enqueue_many([{}, {}])
    with app.worker():
        wait_until(lambda: "overrunning" in app.jobs.detail(first.id).explanation)
        assert app.jobs.get(second.id).state == "waiting"
        release.set()
        wait_for_state(app, second, "succeeded")


def test_progress_and_log_show_while_it_runs_and_stay(app, caplog):
    caplog.set_level(logging.INFO)
    release = threading.Event()

    @app.job
    def talk():
        logging.getLogger("shop").info("step %d", 1, extra={"asset": 1})
        current_job().progress(1, 4)
        release.wait(30)
        for number in range(5_000):
            logging.getLogger("shop").warning("line %d", number)

    job = talk.enqueue()
    with app.worker():
        (live,) = wait_until(lambda: [a for a in app.jobs.detail(job.id).attempts if a.progress_total])
        release.set()
    assert (live.progress_done, live.progress_total, live.outcome) == (1, 4, None)
    assert "INFO shop: step 1" in live.log
    (kept,) = app.jobs.detail(job.id).attempts
    assert kept.outcome == "succeeded"
    assert kept.log.endswith("line 4999\n") and "characters cut" in kept.log and len(kept.log) <= 32_000


def test_reset_keeps_the_place_and_the_history(app):
    ran = []

    @app.job(retries=1)
    def flaky(label):
        ran.append((label, current_job().attempt))
        if label == "old" and len(ran) < 4:
            raise OSError("down")

    old = flaky.enqueue("old")
    with app.worker():
        owner = wait_for_state(app, old, "failed").owner
    flaky.enqueue("new")
    job = app.jobs.reset(old.id)
    assert (job.state, job.attempt, job.error, job.owner) == ("waiting", 0, None, None)
    app.worker(pool_size=1, retry_delay=0).drain()

    assert ran[2:] == [("old", 1), ("old", 2), ("new", 1)]
    assert [(a.error, a.owner) for a in app.jobs.detail(old.id).attempts] == [("OSError: down", owner)] * 3


def test_a_held_job_needs_force_and_its_old_result_is_refused(app):
    releases = [threading.Event(), threading.Event()]
    begun = []

    @app.job
    def hold():
        begun.append(True)
        releases[len(begun) - 1].wait(30)

    job = hold.enqueue()
    with app.worker() as worker:
        wait_until(lambda: begun)
        with pytest.raises(Refused, match="--force"):
            app.jobs.reset(job.id)
        app.jobs.reset(job.id, force=True)
        wait_until(lambda: len(begun) == 2)
        releases[0].set()
        wait_until(lambda: len(worker.running_jobs) == 1)
        assert app.jobs.get(job.id).state == "started"
        app.jobs.fail(job.id)
        releases[1].set()
    assert app.jobs.get(job.id).state == "failed"
    assert [attempt.outcome for attempt in app.jobs.detail(job.id).attempts] == ["reset", "failed"]


def test_unknown_names_and_other_queues_are_left_in_place(app, url):
    newer = Workhorse(url)
    novel = newer.job(lambda: None, name="novel")
    known = app.job(lambda: None, name="known")
    left = [*novel.enqueue_many([{}] * 50), novel.options(queue="q").enqueue(), known.options(queue="q").enqueue()]
    left.append(known.options(queue="other").enqueue())
    done = [known.options(queue=queue).enqueue() for queue in (None, "r", "customer-1")]

    app.worker(queues=["q", "r", "customer-*", "-"]).drain()
    assert {job.id for job in app.jobs.list(state="succeeded")} == {job.id for job in done}

    app.worker().drain()
    assert {job.id for job in app.jobs.list(state="waiting")} == {job.id for job in left[:-1]}
    newer.close()


def test_shutdown_waits_for_jobs_and_claims_no_more(app):
    release = threading.Event()
    hold = app.job(lambda: release.wait(30), name="hold")
    first, second = hold.enqueue_many([{}, {}])
    assert app.worker().shutdown()  # It never started.

    worker = app.worker(pool_size=1).start()
    wait_for_state(app, first, "started")
    states = []
    callers = [
        threading.Thread(target=lambda: (worker.shutdown(), states.append(app.jobs.get(first.id).state))) for _ in "ab"
    ]
    for caller in callers:
        caller.start()
    wait_until(lambda: app.workers.list()[0].state == "draining")
    release.set()
    for caller in callers:
        caller.join()
    assert states == ["succeeded", "succeeded"]
    assert app.jobs.get(second.id).state == "waiting"


def test_shutdown_timeout_stops_what_can_be_stopped(app, endless):
    job = endless.enqueue()
    worker = app.worker(shutdown_timeout=0.1).start()
    wait_for_state(app, job, "started")
    assert not worker.shutdown()
    assert "shutdown_timeout" in wait_for_state(app, job, "failed").error
