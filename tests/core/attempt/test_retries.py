"""How a job steers its own retries. Most tests run once as a function and once as a coroutine."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Fail, InvalidInput, Retry, Snooze, Workhorse, current_job
from workhorse.core import attempt_rows


def both_kinds(app, function, **options):
    """Registers the function as a job in a thread, and as one on the loop."""

    async def coroutine(*args):
        await asyncio.sleep(0)
        function(*args)

    return [
        app.job(lambda *args: function(*args), name="thread", **options),
        app.job(coroutine, name="loop", **options),
    ]


def pause_of(app, job):
    detail = app.jobs.detail(job.id)
    return (detail.job.perform_at - detail.attempts[-1].finished_at).total_seconds()


def test_the_error_decides_whether_another_attempt_follows(app, caplog):
    errors = {
        "listed": (lambda: ConnectionResetError(), 3),
        "other": (lambda: KeyError(), 1),
        "fail": (lambda: Fail("bad request"), 1),
        "retry": (lambda: Retry(), 3),
        "in a group": (lambda: ExceptionGroup("", [Retry()]), 3),
        "listed, in a group": (lambda: ExceptionGroup("", [ConnectionError(), TimeoutError()]), 3),
        "mixed group": (lambda: ExceptionGroup("", [ConnectionError(), KeyError()]), 1),
        "fail, in a mixed group": (lambda: ExceptionGroup("", [ConnectionError(), Fail()]), 1),
    }
    seen = []
    app.on_exception(lambda error, job: seen.append((job.id, job.attempt, job.state, job.will_retry)))

    def work(kind):
        raise errors[kind][0]()

    handles = both_kinds(app, work, retries=2, retry_on=(ConnectionError, TimeoutError))
    tries = {handle.enqueue(kind).id: count for handle in handles for kind, (_, count) in errors.items()}
    app.worker(retry_delay=0).drain()

    assert {job.id: (job.state, job.attempt) for job in app.jobs.list()} == {i: ("failed", n) for i, n in tries.items()}
    assert sorted(seen) == [
        (id, n, "waiting" if n < last else "failed", n < last) for id, last in tries.items() for n in range(1, last + 1)
    ]
    records = [one for one in caplog.records if one.name == "workhorse.jobs" and one.levelno >= logging.WARNING]
    assert len(records) == len(seen) and all(one.exc_info[1] for one in records)


def test_a_retry_says_so_if_the_job_was_given_no_retries(app):
    @app.job
    def ask(text):
        raise Retry(text)

    jobs = [ask.enqueue("busy"), ask.options(retries=1).enqueue("busy"), ask.enqueue("long " * 1_000)]
    app.worker(retry_delay=0).drain()
    none, spent, long = (app.jobs.get(job.id).error for job in jobs)
    assert (none, spent) == ("Retry: busy (but the job has retries=0)", "Retry: busy")
    assert long.endswith(" (but the job has retries=0)")


@pytest.mark.databases("sqlite")
def test_a_logged_traceback_has_the_lines_of_the_job_alone(app, caplog):
    def work():
        return int("many")

    for handle in both_kinds(app, work):
        handle.enqueue()
    app.worker().drain()
    logged = [one.exc_info[1] for one in caplog.records if one.exc_info]
    assert len(logged) == 2
    for error in logged:
        assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}
        assert traceback.format_tb(error.__traceback__)[-1].endswith('in work\n    return int("many")\n')


def test_a_timeout_is_retried_whatever_retry_on_says(app):
    @app.job(retries=1, retry_on=KeyError, timeout=0.1)
    async def hang():
        await asyncio.Event().wait()

    job = hang.enqueue()
    app.worker(retry_delay=0).drain()
    assert [one.error_type for one in app.jobs.detail(job.id).attempts] == ["JobTimeout"] * 2


def test_the_pause_comes_from_the_error_then_the_job_then_the_worker(app, caplog):
    def work(after=None):
        raise Retry(after=after) if after else KeyError(500)

    def declare(name, retry_delay):
        return app.job(lambda after=None: work(after), name=name, retries=1, retry_delay=retry_delay)

    fixed = declare("fixed", "1h")
    jobs = [
        (fixed.enqueue("2m"), 120, 0.01),
        (fixed.enqueue(), 3_600, 0.21),
        (declare("computed", lambda attempt, error: attempt * error.args[0]).enqueue(), 500, 0.01),
        (declare("raises", lambda attempt, error: 1 / 0).enqueue(), 1_000, 0.21),
        (declare("exits", lambda attempt, error: sys.exit(1)).enqueue(), 1_000, 0.21),
        (declare("nonsense", lambda attempt, error: "soon").enqueue(), 1_000, 0.21),
    ]
    app.worker(retry_delay=1_000).drain()
    for job, seconds, spread in jobs:
        assert pause_of(app, job) == pytest.approx(seconds, rel=spread, abs=20)
    assert caplog.text.count("the retry_delay of job") == 3


@pytest.mark.parametrize("signal", [Snooze, Retry])
def test_a_job_that_comes_back_rolls_back_and_keeps_its_key_and_its_ordered_queue(app, signal):
    with app.engine.begin() as connection:
        connection.execute(text("CREATE TABLE notes (n INTEGER)"))
    app.queue("*", ordered=True)
    follower = app.job(lambda: None, name="follower")

    def work():
        current_job().session.execute(text("INSERT INTO notes VALUES (1)"))
        follower.enqueue()
        current_job().progress(1)
        raise signal(after="1h")

    handles = [one.options(queue=one.name, unique_key=one.name) for one in both_kinds(app, work, retries=1)]
    jobs = [handle.enqueue() for handle in handles]
    behind = [follower.options(queue=job.queue).enqueue() for job in jobs]
    app.worker().drain()

    with app.engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM notes")) == 0
    assert [handle.enqueue().id for handle in handles] == [job.id for job in jobs]
    assert app.jobs.count() == app.jobs.count(state="waiting") == 4
    spent = int(signal is Retry)
    for detail in (app.jobs.detail(job.id) for job in jobs):
        assert (detail.job.attempt, len(detail.attempts), detail.job.is_snoozed) == (spent, spent, not spent)
        assert timedelta(minutes=59) < detail.job.perform_at - detail.now <= timedelta(hours=1)
        app.jobs.cancel(detail.job.id)
    app.worker().drain()
    assert [app.jobs.get(job.id).state for job in behind] == ["succeeded"] * 2


def test_snoozes_are_no_failures_and_end_at_the_deadline(app):
    failures, runs = [], []
    app.on_exception(lambda error, job: failures.append(error))

    def work(times, after):
        runs.append((current_job().id, current_job().attempt))
        if runs.count((current_job().id, 1)) <= times:
            raise Snooze(after)

    handles = both_kinds(app, work)
    patient = [handle.enqueue(3, 0) for handle in handles]
    with app.worker():
        bounded = [handle.options(expires_after=1).enqueue(1, "1h") for handle in handles]
        for job in patient:
            done = wait_for_state(app, job, "succeeded")
            assert (done.attempt, done.claim, done.error, app.jobs.detail(job.id).attempts) == (1, 4, None, [])
        for job in bounded:
            wait_for_state(app, job, "expired")
    assert not failures and "failures" not in [problem.kind for problem in app.problems()]


@pytest.mark.databases("postgres")
def test_notes_that_are_written_just_after_a_snooze_leave_no_history(app, monkeypatch):
    is_writing, write_notes = threading.Event(), attempt_rows.write_notes

    def write_late(conn, notes):
        is_writing.set()
        wait_until(lambda: app.jobs.get(job.id).is_snoozed)
        write_notes(conn, notes)

    @app.job
    def nap():
        current_job().progress(1)
        assert is_writing.wait(30)
        raise Snooze("1h")

    monkeypatch.setattr(attempt_rows, "write_notes", write_late)
    job = nap.enqueue()
    app.worker().drain()
    assert app.jobs.get(job.id).is_snoozed and app.jobs.detail(job.id).attempts == []


def test_a_cancel_beats_a_snooze_and_a_retry(app):
    def work(signal):
        app.jobs.cancel(current_job().id)  # The worker has not heard of this when the job ends.
        raise Snooze("1h", queue=True) if signal == "snooze" else Retry()

    for handle in both_kinds(app, work, retries=3):
        handle.enqueue("snooze"), handle.enqueue("retry")
    app.worker(retry_delay=0).drain()
    assert [(job.state, job.claim) for job in app.jobs.list()] == [("cancelled", 1)] * 4
    assert app.types.paused() == {}


@pytest.mark.parametrize("queue", ["partner", None])
def test_a_snooze_can_hold_back_its_queue_or_its_name(app, queue):
    began = []

    @app.job(queue=queue)
    def call():
        began.append(time.time())
        if len(began) == 1:
            raise Snooze(0.5, queue=True)

    jobs = call.enqueue_many([{}] * 3)
    other = app.job(lambda: None, name="other").enqueue()
    with app.worker(pool_size=1, polling_interval=60):
        ended = [wait_for_state(app, job, "succeeded") for job in (other, *jobs)]
    assert began[1] - began[0] >= 0.49
    assert ended[0].started_at < min(job.started_at for job in ended[1:])
    assert app.types.paused() == {} and not app.queues.get("partner").pause


def test_a_snooze_never_ends_an_operators_pause(app):
    @app.job
    def call():
        job = current_job()
        app.queues.pause(job.queue) if job.queue else app.types.pause(job.name)
        raise Snooze(0, queue=True)

    call.options(queue="partner").enqueue()
    app.worker().drain()
    call.enqueue()
    app.worker().drain()
    assert [job.claim for job in app.jobs.list()] == [1, 1]
    assert app.queues.get("partner").pause.until is app.types.paused()["call"].until is None


def test_a_long_job_snoozes_through_a_stop(app):
    began = threading.Event()

    @app.job
    def long():
        if not began.is_set():
            assert not current_job().is_stopping
            began.set()
            wait_until(lambda: current_job().is_stopping)
            raise Snooze(0)

    job = long.enqueue()
    with app.worker():
        assert began.wait(30)
    assert (app.jobs.get(job.id).state, app.jobs.get(job.id).attempt) == ("waiting", 0)
    app.worker().drain()
    assert (app.jobs.get(job.id).state, app.jobs.get(job.id).attempt) == ("succeeded", 1)


def test_defaults_apply_to_the_applications_own_jobs_and_expiry_counts_from_perform_at(app, url):
    shop = Workhorse(url, retries=4, timeout="1m")
    plain = shop.job(lambda: None, name="plain", expires_after="1h")
    own = shop.job(lambda: None, name="own", retries=0, timeout=None)
    shop.command("backup", "true", cron="0 0 1 1 * UTC")
    shop.schedule("tidy", "workhorse.builtin.cleanup_succeeded_jobs", cron="0 0 1 1 * UTC")
    shop.schedule("plain", plain, cron="0 0 1 1 * UTC")
    shop.worker().drain()
    at = datetime.now(UTC) + timedelta(days=1)
    jobs = [plain.options(perform_at=at).enqueue(), plain.options(delay="2h").enqueue(), shop.schedules.run("plain")]
    others = [own.enqueue(), shop.schedules.run("backup"), shop.schedules.run("tidy")]
    shop.close()

    for job in (app.jobs.get(job.id) for job in jobs):
        assert (job.retries, job.timeout, job.expires_at - job.perform_at) == (4, 60, timedelta(hours=1))
    assert {(job.retries, job.timeout) for job in (app.jobs.get(job.id) for job in others)} == {(0, None)}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Workhorse().job(retry_on=KeyError()), "retry_on"),
        (lambda: Workhorse().job(retry_on=("KeyError",)), "retry_on"),
        (lambda: Workhorse().job(retry_delay="soon"), "retry_delay"),
        (lambda: Workhorse().job(retry_delay=lambda attempt: 1), "retry_delay"),
        (lambda: Workhorse().job(retry_delay=asyncio.sleep), "retry_delay"),
        (lambda: Workhorse().job(expires_after=0), "expires_after"),
        (lambda: Workhorse(retries=-1), "retries"),
        (lambda: Snooze(datetime(2030, 1, 1)), "time zone"),
        (lambda: Snooze(None), "Snooze"),
        (lambda: Retry(after=float("nan")), "Retry"),
    ],
)
def test_bad_input_is_named_at_once(make, named):
    with pytest.raises(InvalidInput, match=named):
        make()


def test_a_lost_attempt_is_reported_as_it_was_and_waits_by_its_jobs_own_delay(app):
    seen = []

    @app.on_exception
    def note(error, job):
        wait_for_state(app, quick, "succeeded")  # The rows move on before the next call.
        seen.append((job.name, job.state, job.will_retry, job.error_type))

    def enqueue(name, **options):
        return app.job(lambda: None, name=name, retry_on=KeyError, **options).enqueue()

    _, quick, slow = enqueue("last"), enqueue("quick", retries=1), enqueue("slow", retries=1, retry_delay="1h")
    ByHand(app.jobs._store, ["last", "quick", "slow"]).poll(3)  # This worker has no row, like one that is gone.
    with app.worker(dead_after=1):
        wait_until(lambda: len(seen) == 3)
    assert sorted(seen) == [
        ("last", "failed", False, "WorkerLost"),
        ("quick", "waiting", True, "WorkerLost"),
        ("slow", "waiting", True, "WorkerLost"),
    ]
    assert pause_of(app, slow) == pytest.approx(3_600, rel=0.21)


def test_a_pause_may_be_over_already_or_be_given_by_its_end(app):
    now = datetime.now(UTC)
    pauses = [timedelta(milliseconds=-1), -0.5, now - timedelta(days=1), now + timedelta(hours=1)]
    errors = [lambda pause: Snooze(pause), lambda pause: Retry(after=pause), lambda pause: ConnectionError(pause)]
    refused = set()

    @app.job(retries=1, retry_on=ConnectionError, retry_delay=lambda attempt, error: error.args[0])
    def call(error: int, pause: int):
        if (error, pause) not in refused:
            refused.add((error, pause))
            raise errors[error](pauses[pause])

    enqueued = [call.enqueue(error, pause) for error in range(3) for pause in range(4)]
    app.worker(retry_delay="1d").drain()

    jobs = [app.jobs.get(one.id) for one in enqueued]
    assert [job.state for job in jobs] == (["succeeded"] * 3 + ["waiting"]) * 3
    assert all(abs(job.perform_at - pauses[3]) < timedelta(minutes=1) for job in jobs[3::4])
