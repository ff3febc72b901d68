"""Live stacks, of jobs that really hang."""

import asyncio
import contextlib
import itertools
import os
import socket
import threading

import pytest
from sqlalchemy import text, update

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Refused, current_job
from workhorse.core.liveness import worker_rows
from workhorse.db.dialects import lock_waits
from workhorse.stacks import mailboxes
from workhorse.tables import schema

LOCK_THE_ROW = text("UPDATE accounts SET balance = balance + 1 WHERE id = 1")


@contextlib.contextmanager
def working(*workers):
    """Yields a socket on which nothing arrives until the block ends."""
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as stack:
        stack.enter_context(theirs)
        for worker in workers:
            stack.enter_context(worker)
        stack.enter_context(ours)
        yield theirs


def stack_with(app, job, source):
    wait_for_state(app, job, "started")
    return wait_until(lambda: source in (stack := app.jobs.stack(job.id, 20)).place and stack, what=source)


def unasked(app, job):
    return app.jobs._store.read(mailboxes.latest, [app.jobs.get(job.id)]).get(job.id)


def stored(app):
    store = app.jobs._store
    return store.read(mailboxes.mailbox(store.sql).older_than, 2**62)


@pytest.fixture
def accounts(app):
    with app.engine.begin() as conn:
        conn.execute(text("CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER)"))
        conn.execute(text("INSERT INTO accounts VALUES (1, 0)"))


def test_a_job_that_hangs_on_a_socket_shows_its_line_and_no_values(app, operator):
    @app.job
    def post(secret: str):
        silent.makefile("rb").read(1)

    with working(app.worker()) as silent:
        job = post.enqueue("hunter2")
        first = wait_until(lambda: unasked(app, job))
        assert [(one.function, one.is_own) for one in first.frames] == [("post", True), ("readinto", False)]
        shown = operator("jobs", "stack", job.id).out
        assert 'silent.makefile("rb").read(1)' in shown and "hunter2" not in shown
        later = app.jobs.stack(job.id)
        assert later.seen_at > first.seen_at and later.unchanged_since < later.seen_at
        app.jobs.fail(job.id)
        wait_until(lambda: app.workers.list()[0].abandoned)
        assert app.jobs.stack(job.id).own_frame.function == "post"
    wait_until(lambda: not app.workers.list())
    assert not stored(app)
    assert "only a running job" in operator("jobs", "stack", job.id).complaint


@pytest.mark.databases("sqlite")
def test_coroutines_commands_and_deep_stacks(app):
    def receive():
        silent.recv(1)

    async def pause():
        await asyncio.get_running_loop().run_in_executor(None, receive)

    @app.job
    async def awaits():
        await pause()

    @app.job
    async def hands_over():
        await asyncio.to_thread(receive)

    @app.job
    async def blocks_the_loop():
        receive()

    @app.job
    def recurses(depth: int):
        return recurses(depth - 1) if depth else receive()

    app.command("nap", ["sleep", "600"], cron="0 0 1 1 *", timezone="UTC")
    with working(app.worker()) as silent:
        jobs = awaits.enqueue(), hands_over.enqueue(), recurses.enqueue(300), app.schedules.run("nap")
        try:
            assert [one.function for one in stack_with(app, jobs[0], "in_executor").frames] == ["awaits", "pause"]
            assert stack_with(app, jobs[1], "silent.recv").frames[0].function == "hands_over"
            deep = stack_with(app, jobs[2], "silent.recv")
            assert (len(deep.frames), deep.omitted) == (50, 252)
            assert len(stack_with(app, jobs[3], "sleep (pid").processes) == 1
        finally:
            app.jobs.cancel(jobs[3].id)
        blocking = stack_with(app, blocks_the_loop.enqueue(), "silent.recv")
        assert [one.function for one in blocking.frames] == ["blocks_the_loop", "receive"]


@pytest.mark.databases("postgres", "mariadb")
def test_a_wait_for_a_row_names_the_job_or_session_that_holds_it(app, accounts):
    has_locked = threading.Event()

    @app.job(queue="elsewhere")
    def holds():
        with app.engine.begin() as conn:
            conn.execute(LOCK_THE_ROW)
            has_locked.set()
            silent.recv(1)

    @app.job(queue="here")
    async def waits():
        current_job().session.execute(LOCK_THE_ROW)

    with working(app.worker(queues=["elsewhere"]), app.worker(queues=["here"])) as silent:
        with app.engine.begin() as conn:
            conn.execute(LOCK_THE_ROW)
            holder = holds.enqueue()
            assert wait_until(lambda: getattr(unasked(app, holder), "waits_for", None)).startswith("session ")
        assert has_locked.wait(30)
        waiter = waits.enqueue()
        assert stack_with(app, waiter, "session.execute").own_frame.function == "waits"
        wait_until(lambda: app.jobs.stack(waiter.id).waits_for == holder.id)
        assert app.jobs.stack(holder.id).waits_for is None


@pytest.mark.databases("sqlite")
def test_the_job_that_holds_the_write_lock_is_found_while_nothing_can_be_written(app, accounts):
    has_locked, have_begun = threading.Event(), threading.Barrier(2)

    @app.job
    def waits():
        have_begun.wait(30)
        has_locked.wait(30)
        with app.engine.begin() as conn:
            conn.execute(LOCK_THE_ROW)

    @app.job
    def holds():
        have_begun.wait(30)
        current_job().session.execute(LOCK_THE_ROW)
        has_locked.set()
        silent.recv(1)

    waiter, holder = waits.enqueue(), holds.enqueue()
    with working(app.worker()) as silent:
        assert not stack_with(app, waiter, "conn.execute").holds_write_lock
        assert stack_with(app, holder, "silent.recv").holds_write_lock
        wait_until(lambda: unasked(app, waiter).seen_at > unasked(app, holder).unchanged_since)
        assert not unasked(app, waiter).holds_write_lock


@pytest.mark.databases("sqlite")
def test_a_short_write_of_the_worker_is_not_put_down_to_a_job_that_waits(app, accounts, monkeypatch):
    has_begun, is_locked = threading.Event(), threading.Event()

    @app.job
    def waits():
        has_begun.set()
        is_locked.wait(30)
        with app.engine.begin() as conn:
            conn.execute(LOCK_THE_ROW)

    waiter, holders = waits.enqueue(), itertools.cycle([os.getpid(), None])
    monkeypatch.setattr(lock_waits, "writing_process", lambda sql: next(holders))
    with app.worker(), app.engine.begin() as outside:
        has_begun.wait(30)
        outside.execute(LOCK_THE_ROW)
        is_locked.set()
        assert not any(stack_with(app, waiter, "conn.execute").holds_write_lock for _ in range(2))


@pytest.mark.databases("sqlite")
def test_a_worker_that_cannot_answer_says_why(app):
    job, store = app.job(name="work")(lambda: None).enqueue(), app.jobs._store
    me = worker_rows.Identity("host", 1, None, 3_600, worker_rows.Profile())
    me.id = store.write(lambda conn: worker_rows.register(conn, me, has_lock=False))
    ByHand(store, ["work"], worker_id=me.id).poll(1)
    for change, answer in (
        ({"pid": 1}, "has not answered"),
        ({"heartbeat_at": 1}, "is stalled"),
        ({"state": "dead"}, "is dead"),
    ):
        store.write(lambda conn, change=change: conn.execute(update(schema.workers).values(change)))
        with pytest.raises(Refused, match=answer):
            app.jobs.stack(job.id, timeout=0.1)
    assert not stored(app)


IN_A_PROCESS = """
import os, time
from sqlalchemy import text
from workhorse import Workhorse, current_job

app = Workhorse(polling_interval=0.1, dead_after=2)

@app.job(process=True)
def locks():
    current_job().session.execute(text("UPDATE accounts SET balance = 1 WHERE id = 1"))
    while not os.path.exists("gate"): time.sleep(0.05)
"""


def test_a_job_in_a_process_shows_its_line_and_its_locks(app, url, database, project, accounts):
    project.write("shop.py", IN_A_PROCESS)
    job = app.job(name="locks")(lambda: None).enqueue()
    with app.engine.begin() as conn:
        if database != "sqlite":
            conn.execute(LOCK_THE_ROW)
        worker = project.start("run", "--drain", "--app", "shop:app", "--db", url)
        if database != "sqlite":
            assert wait_until(lambda: getattr(unasked(app, job), "waits_for", None)).startswith("session ")
    assert stack_with(app, job, "time.sleep").frames[0].function == "locks"
    assert app.jobs.stack(job.id).holds_write_lock == (database == "sqlite")
    project.write("gate", "")
    assert worker.wait(30) == 0
