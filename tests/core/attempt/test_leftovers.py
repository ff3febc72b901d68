"""What a job leaves behind: open transactions, thread-local state and threads."""

import asyncio
import contextlib
import contextvars
import threading
import traceback

import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import scoped_session, sessionmaker

from tests.support.tables import create_entries, entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import current_job

# PyMySQL and psycopg complain when they are collected open, which is the very fault that these jobs have.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
increment = entries.update().values(number=entries.c.number + 1)


@pytest.fixture(autouse=True)
def _one_entry(app):
    create_entries(app.engine)
    with app.engine.begin() as connection:
        write(connection, 0)


@pytest.mark.parametrize("ending", ["failed", "succeeded"])
@pytest.mark.parametrize("where", ["local", "thread-local", "driver"])
def test_a_transaction_that_a_job_leaves_open_is_rolled_back(app, ending, where):
    own, errors = create_engine(app.engine.url, poolclass=NullPool), []
    scoped = scoped_session(sessionmaker(own))
    app.on_exception(lambda error, job: errors.append(error))

    @app.job(queue="q")
    def careless():
        connection = scoped() if where == "thread-local" else own.connect()
        if where == "driver":  # No pool knows of it any more.
            connection.detach()

        def decline():
            connection.execute(entries.update().values(number=100))
            if ending == "failed":
                raise RuntimeError("declined")

        decline()

    jobs = [
        careless.enqueue(),
        app.job(lambda: current_job().session.execute(increment), name="next", queue="q").enqueue(),
    ]
    with app.worker():
        wait_for_state(app, jobs[1], "succeeded")
    assert (app.jobs.get(jobs[0].id).state, written(app.engine)) == (ending, [1])
    assert [traceback.extract_tb(error.__traceback__)[-1].name for error in errors] == ["decline"] * (
        ending == "failed"
    )


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("is_async", [False, True], ids=["thread", "executor"])
def test_a_failed_jobs_thread_is_not_used_again(app, is_async):
    local, found = threading.local(), []

    def use(fails):
        found.append(getattr(local, "half_done", False))
        local.half_done = fails
        assert not fails

    async def use_executor(fails):
        await asyncio.to_thread(use, fails)

    app.job(use_executor if is_async else use).enqueue_many([{"fails": True}, {"fails": False}] * 3)
    app.worker(pool_size=1).drain()
    assert found == [False] * 6


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("by", ["timeout", "wait_for"])
def test_a_call_in_the_executor_holds_its_jobs_queue_until_it_returns(app, by):
    events, gave_up = [], threading.Event()

    def export():
        gave_up.wait(30)
        # Another job runs from start to end meanwhile, so the queue would have moved if it were free.
        wait_for_state(app, contextvars.Context().run(other.enqueue), "succeeded")
        events.append("export ends")

    @app.job(queue="q", timeout=0.1 if by == "timeout" else None)
    async def first():
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(export), 0.1 if by == "wait_for" else None)
        finally:
            gave_up.set()

    other = app.job(lambda: None, name="other")
    first.enqueue()
    second = app.job(lambda: events.append("second"), name="second", queue="q").enqueue()
    with app.worker():
        wait_for_state(app, second, "succeeded")
    assert events == ["export ends", "second"]


@pytest.mark.parametrize("through", ["session", "connection"])
def test_async_jobs_without_a_transaction_wait_for_a_row_without_stopping_the_loop(app, through):
    @app.job(transaction=False)
    async def count():
        session = current_job().session
        (session if through == "session" else session.connection()).execute(increment)
        await asyncio.sleep(0.05)

    count.enqueue_many([{}] * 4)
    with app.worker():
        wait_until(lambda: app.jobs.count(state="succeeded") == 4, 20)
    assert written(app.engine) == [4]


@pytest.mark.databases("mariadb", "postgres")
@pytest.mark.parametrize("transaction", [True, False])
def test_a_hung_job_that_is_marked_failed_loses_its_locks_and_does_not_keep_its_worker(app, transaction):
    has_written, released = threading.Event(), threading.Event()

    @app.job(queue="q", transaction=transaction)
    def hang():
        current_job().session.execute(entries.update().values(number=100))
        has_written.set()
        released.wait(60)

    hung = hang.enqueue()
    behind = app.job(lambda: current_job().session.execute(increment), name="next", queue="q").enqueue()
    worker = app.worker().start()
    try:
        assert has_written.wait(30)
        app.jobs.fail(hung.id)
        wait_for_state(app, behind, "succeeded")
        wait_until(lambda: app.workers.list()[0].busy == 1)
        assert worker.shutdown()
    finally:
        released.set()
    assert written(app.engine) == [1]


@pytest.mark.databases("sqlite")
def test_a_failed_attempt_says_how_many_enqueues_were_discarded(app):
    child = app.job(lambda: None, name="child")
    job = app.job(lambda: child.enqueue_many([{}] * 3) and 1 / 0, name="parent").enqueue()
    app.worker().drain()
    assert "3 enqueues discarded" in app.jobs.detail(job.id).attempts[0].log
