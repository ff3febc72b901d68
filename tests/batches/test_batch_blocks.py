"""What a batch's block covers, and what its transaction shares with threads, tasks and jobs."""

import asyncio
import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from sqlalchemy import func, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from tests.support.tables import create_entries, write
from tests.support.waiting import wait_until
from workhorse import DatabaseError, InvalidInput, Refused, current_job
from workhorse.tables import schema


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    create_entries(app.engine)
    return app.job(lambda what: ran.append(what), name="note")


def batch_rows(app):
    with app.engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(schema.batches))


@pytest.mark.parametrize("undo", ["rollback", "savepoint", "rollback in the block"])
@pytest.mark.parametrize("is_new", [True, False], ids=["own batch", "more members"])
def test_a_jobs_batches_outlive_its_sessions_rollback(app, note, ran, is_new, undo):
    @app.job
    def work():
        session = current_job().session
        scope = session.begin_nested() if undo == "savepoint" else session
        write(session, 1)
        with app.batch(then=note.call("own then")) if is_new else current_job().batch:
            note.enqueue("first")
            if undo == "rollback in the block":
                scope.rollback()
            note.enqueue("second")
        write(session, 2)
        scope.rollback()

    with app.batch(then=note.call("then")):
        work.enqueue()
    app.worker(pool_size=1).drain()
    then = "own then" if is_new else "then"
    assert sorted(ran) == sorted({"first", "second", then, "then"}) and ran.index(then) > ran.index("second")
    assert sorted(batch.total for batch in app.batches.list()) == ([1, 2] if is_new else [3])


def test_a_batch_that_names_the_jobs_session_goes_with_its_rollback(app, note, ran):
    @app.job
    def work():
        with app.batch(then=note.call("then"), session=current_job().session):
            note.enqueue("member")
        current_job().session.rollback()

    work.enqueue()
    app.worker().drain()
    assert (ran, batch_rows(app), app.jobs.count(state="succeeded")) == ([], 0, 1)


@pytest.mark.parametrize("commits_inside", [False, True])
def test_a_block_that_has_raised_does_not_come_back_with_a_rollback(app, note, ran, commits_inside):
    @app.job
    def work():
        session = current_job().session
        note.enqueue("kept")
        with contextlib.suppress(DBAPIError), app.batch(then=note.call("then")):
            note.enqueue("member")
            if commits_inside:
                session.commit()
            session.execute(text("SELECT * FROM no_such_table"))
        session.rollback()

    work.enqueue()
    app.worker().drain()
    assert (ran, batch_rows(app), app.jobs.count()) == (["kept"], 0, 2)


@pytest.mark.databases("sqlite")
def test_members_follow_their_batch_when_another_has_taken_its_id(app, note):
    def make_another():
        with app.batch(description="other"):
            note.enqueue("stranger")

    @app.job
    def work():
        write(current_job().session, 1)
        with app.batch(description="own"):
            note.enqueue_many([{"what": "member"}] * 2)
        current_job().session.rollback()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(make_another).result()

    work.enqueue()
    app.worker().drain()
    assert {batch.description: batch.succeeded for batch in app.batches.list()} == {"own": 2, "other": 1}


@pytest.mark.parametrize("within", ["nothing", "session", "job"])
def test_threads_join_with_batch_and_a_side_job_stays_out_with_none(app, note, ran, within):
    def fill(**options):
        with app.batch(then=note.call("then"), **options) as batch, ThreadPoolExecutor(4) as pool:
            list(pool.map(note.options(batch=batch).enqueue, ["member"] * 8))
            note.options(batch=None, debounce_key="k", delay="1h").enqueue("side")
        with pytest.raises(Refused, match="has ended"):
            note.options(batch=batch).enqueue("late")

    if within == "session":
        with Session(app.engine) as session, session.begin():
            fill(session=session)
    else:
        fill() if within == "nothing" else app.job(lambda: fill(), name="work").enqueue()
    app.worker().drain()
    assert ran == ["member"] * 8 + ["then"] and [batch.total for batch in app.batches.list()] == [8]
    assert (app.jobs.count(state="waiting"), app.jobs.count(state="failed")) == (1, 0)


@pytest.mark.databases("sqlite")
def test_a_wrong_batch_option_is_named(app, note):
    with pytest.raises(InvalidInput, match="batch takes None"):
        note.options(batch=7)
    with pytest.raises(Refused, match="a block that is open"):
        note.options(batch=app.batch()).enqueue(1)
    with pytest.raises(InvalidInput, match="takes no batch="), app.batch() as batch:
        note.options(batch=batch).call(1)


@pytest.mark.databases("sqlite")
def test_a_locked_database_names_the_likely_cause(app, note):
    with app.batch(), pytest.raises(DatabaseError, match=r"database is locked, .* needs session=, .* needs batch="):
        app.jobs._store.write(lambda conn: None, patience=0)


@pytest.mark.databases("sqlite")
def test_one_call_carries_the_context_of_each_batch(app):
    tenant, seen = ContextVar("tenant"), []
    app.on_enqueue(lambda new: new.meta.update(tenant=tenant.get()))
    last = app.job(lambda: seen.append(current_job().meta), name="last").options(meta={"own": 1}).call()
    for name in ("north", "south"):
        tenant.set(name)
        with app.batch(then=last):
            pass
    app.worker(pool_size=1).drain()
    assert seen == [{"own": 1, "tenant": "north"}, {"own": 1, "tenant": "south"}]


def test_a_block_raises_our_own_error_and_passes_on_the_callers(app, note):
    with pytest.raises(DBAPIError), app.batch(), app.engine.connect() as connection:
        connection.execute(text("SELECT * FROM no_such_table"))
    with app.engine.begin() as connection:
        connection.execute(text("ALTER TABLE workhorse_jobs RENAME COLUMN arguments TO gone"))
    try:
        with pytest.raises(DatabaseError), app.batch():
            note.enqueue(1)
    finally:
        with app.engine.begin() as connection:
            connection.execute(text("ALTER TABLE workhorse_jobs RENAME COLUMN gone TO arguments"))
    assert batch_rows(app) == 0


def test_no_holder_of_a_lock_needs_the_loops_threads(app, note):
    keyed = note.options(unique_key="k")

    async def in_a_batch():
        async with app.batch():
            await keyed.enqueue_async(1)
            await asyncio.gather(*(note.enqueue_async(2) for _ in range(2)))

    async def in_a_session():
        with Session(app.engine) as session:
            await keyed.options(session=session).enqueue_async(1)
            await note.options(session=session).enqueue_async(2)
            await asyncio.to_thread(session.commit)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        calls = [call for _ in range(4) for call in (in_a_batch(), in_a_session(), keyed.enqueue_async(1))]
        await asyncio.wait_for(asyncio.gather(*calls), 20)

    asyncio.run(main())
    assert (app.jobs.count(), len(app.batches.list())) == (13, 4)


@pytest.mark.databases("sqlite")
def test_a_block_that_is_cancelled_while_it_waits_leaves_no_lock(app, note):
    def threads():
        gc.collect()  # The cancel's traceback refers to the block, whose thread ends when it is freed.
        return [one for one in threading.enumerate() if one.name.startswith("workhorse-transaction")]

    async def fill():
        async with app.batch():
            await note.enqueue_async(1)

    before = set(threads())
    with app.engine.begin() as connection:
        write(connection, 1)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(fill(), 0.1))
    wait_until(lambda: set(threads()) <= before)
    note.enqueue(2)
    assert (app.jobs.count(), batch_rows(app)) == (1, 0)
