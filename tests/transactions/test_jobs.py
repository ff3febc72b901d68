"""A job's writes, its enqueues and its success commit together."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, event, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import registry, sessionmaker

from tests.support.tables import create_entries, entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse, current_job


@pytest.fixture(autouse=True)
def _entries(app):
    create_entries(app.engine)


@pytest.fixture
def noop(app):
    return app.job(lambda: None, name="noop")


COMMITS = {
    "none": lambda session: None,
    "session": lambda session: session.commit(),
    "connection": lambda session: session.connection().commit(),
    "driver": lambda session: session.connection().connection.commit(),
}


@pytest.mark.parametrize("commit", COMMITS)
def test_writes_enqueues_and_success_commit_together(app, noop, commit):
    @app.job
    def work(number: int, fail: bool):
        session = current_job().session
        noop.options(description=f"child of {number}").enqueue()
        write(session, number)
        COMMITS[commit](session)
        if fail:
            raise RuntimeError("after the commit")

    work.enqueue(1, False), work.enqueue(2, True)
    app.worker().drain()
    assert written(app.engine) == [1]
    assert [job.description for job in app.jobs.list(name="noop", state="succeeded")] == ["child of 1"]
    assert (app.jobs.count(), app.jobs.count(state="failed")) == (3, 1)


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_rollback_goes_back_to_the_last_commit(app, noop, writes_first):
    @app.job
    def work():
        session = current_job().session
        if writes_first:
            write(session, 0)
            session.rollback()
            write(session, 1)
        noop.options(description="kept", session=session).enqueue()
        session.commit()
        noop.options(description="dropped", session=session).enqueue()
        write(session, 2)
        session.rollback()
        with contextlib.suppress(ValueError), session.begin_nested():
            write(session, 3)
            raise ValueError
        write(session, 4)

    work.enqueue()
    app.worker().drain()
    assert written(app.engine) == [1] * writes_first + [4]
    assert [job.description for job in app.jobs.list(name="noop")] == ["kept"]


def test_after_a_forced_reset_the_old_attempt_rolls_back(app):
    begun, release = threading.Event(), threading.Event()

    @app.job(queue="q")
    def work():
        is_first = not begun.is_set()
        begun.set()
        if is_first:
            release.wait(30)
        write(current_job().session, 1 if is_first else 2)

    job = work.enqueue()
    with app.worker():
        begun.wait(30)
        app.jobs.reset(job.id, force=True)
        wait_for_state(app, job, "succeeded")
        release.set()
    assert written(app.engine) == [2]


def test_a_statement_that_would_commit_is_refused(app, database):
    statement = "CREATE TABLE extra (a INTEGER)" if database == "mariadb" else "COMMIT"

    @app.job
    def work():
        write(current_job().session, 1)
        current_job().session.execute(text(statement))

    job = work.enqueue()
    app.worker().drain()
    assert "transaction=False" in app.jobs.get(job.id).error
    assert written(app.engine) == []


def test_opting_out(app, noop):
    @app.job(transaction=False)
    def work():
        write(current_job().session, 1)
        current_job().session.commit()
        noop.enqueue()
        write(current_job().session, 2)
        raise RuntimeError

    work.enqueue()
    app.worker().drain()
    assert written(app.engine) == [1]
    assert app.jobs.count(name="noop") == 1


def test_the_applications_engine_and_sessionmaker(app, url):
    class Entry:
        pass

    registry().map_imperatively(Entry, entries, primary_key=[entries.c.number])
    engine = create_engine(url)
    factory, seen_after_commit = sessionmaker(binds={Entry: engine}), []
    event.listen(factory, "after_commit", lambda session: seen_after_commit.append(written(engine)))
    own = Workhorse(engine, session_factory=factory)

    @own.job
    def work(number: int):
        entry = Entry()
        entry.number = number
        current_job().session.add(entry)
        if number == 2:
            current_job().session.flush()
            raise RuntimeError

    with factory() as session:
        work.options(session=session).enqueue_many([{"number": 1}, {"number": 2}])
        session.commit()
    own.worker(pool_size=1).drain()
    assert written(engine) == [1]
    assert seen_after_commit == [[], [1]]
    own.close()
    engine.dispose()


def test_after_a_reset_the_session_commits_in_no_other_database_either(app, url, tmp_path):
    other = create_engine(f"sqlite:///{tmp_path}/other.db")
    create_entries(other)
    own = Workhorse(url, session_factory=sessionmaker(binds={entries: other}))

    @own.job
    def work():
        write(current_job().session, 1)
        app.jobs.fail(current_job().id)

    job = work.enqueue()
    own.worker().drain()
    assert (app.jobs.get(job.id).state, written(other)) == ("failed", [])
    own.close()
    other.dispose()


@pytest.mark.parametrize("rolls_back", [False, True])
def test_what_a_before_commit_hook_does_belongs_to_the_job(app, rolls_back):
    @app.job
    def work():
        session = current_job().session
        write(session, 1)
        event.listen(session, "before_commit", lambda _: session.rollback() if rolls_back else write(session, 2))

    job = work.enqueue()
    app.worker().drain()
    assert (app.jobs.get(job.id).state, written(app.engine)) == (
        ("failed", []) if rolls_back else ("succeeded", [1, 2])
    )


def test_coroutines_that_wait_for_each_others_locks_go_on(app):
    with app.engine.begin() as connection:
        write(connection, 0)

    @app.job
    async def increment():
        current_job().session.execute(entries.update().values(number=entries.c.number + 1))
        await asyncio.sleep(0.01)

    increment.enqueue_many([{}] * 8)
    app.worker().drain()
    assert written(app.engine) == [8]


@pytest.mark.databases("mariadb", "postgres")
def test_a_job_that_swallows_a_deadlock_does_not_succeed_by_half(app):
    with app.engine.begin() as connection:
        connection.execute(text("CREATE TABLE pair (id INTEGER PRIMARY KEY, n INTEGER)"))
        connection.execute(text("INSERT INTO pair VALUES (0, 0), (1, 0)"))
    both_hold_one = threading.Barrier(2)

    @app.job
    def cross(first: int):
        session = current_job().session
        write(session, first)
        session.execute(text("UPDATE pair SET n = 1 WHERE id = :id"), {"id": first})
        both_hold_one.wait(30)
        with contextlib.suppress(DBAPIError):
            session.execute(text("UPDATE pair SET n = 1 WHERE id = :id"), {"id": 1 - first})

    cross.enqueue_many([{"first": 0}, {"first": 1}])
    app.worker().drain()
    (winner,) = app.jobs.list(state="succeeded")
    assert written(app.engine) == [winner.arguments["first"]]


@pytest.mark.databases("sqlite")
def test_on_sqlite_reading_and_enqueueing_leave_the_write_lock_free(app, noop):
    with app.engine.begin() as connection:
        write(connection, 1), write(connection, 2), write(connection, 3)
    children, release = [], threading.Event()

    @app.job
    def read_then_write():
        session = current_job().session
        for number in session.execute(select(entries.c.number)).scalars():
            if number == 1:
                children.append(noop.enqueue())
                release.wait(30)
            write(session, number * 10)

    job = read_then_write.enqueue()
    with app.worker():
        wait_until(lambda: children)
        wait_for_state(app, noop.enqueue(), "succeeded")
        release.set()
        wait_for_state(app, job, "succeeded")
        wait_for_state(app, children[0], "succeeded")
    assert written(app.engine) == [1, 2, 3, 10, 20, 30]


def test_of_jobs_that_enqueue_one_key_only_one_is_told_that_it_created_it(app, noop):
    receipts, all_began = [], threading.Barrier(4)

    @app.job
    def parent():
        all_began.wait(30)
        receipts.append(noop.options(unique_key="k", delay="1h").enqueue())

    parent.enqueue_many([{}] * 4)
    app.worker(pool_size=4).drain()
    (child,) = app.jobs.list(name="noop")
    assert sorted((one.id, one.created) for one in receipts) == [(child.id, False)] * 3 + [(child.id, True)]


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("twin_has_ended", [False, True])
def test_a_key_taken_since_the_snapshot_rolls_nothing_back(app, noop, twin_has_ended):
    keyed = noop.options(unique_key="k")
    with ThreadPoolExecutor() as pool, app.engine.connect() as second, app.engine.connect() as first:
        for number, connection in enumerate((first, second)):
            if connection.dialect.is_mariadb:
                connection.execute(text("SET innodb_snapshot_isolation = ON"))  # The default from 11.6.
            connection.execute(select(entries)), write(connection, number)
        job = keyed.options(session=first).enqueue()
        if twin_has_ended:
            first.commit(), app.jobs.cancel(job.id)
        receipt = pool.submit(keyed.options(session=second).enqueue)
        waits = text("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'")
        wait_until(lambda: receipt.done() or int(first.execute(waits).one()[1]))
        first.commit()
        assert receipt.result().created == twin_has_ended
        second.commit()
    assert written(app.engine) == [0, 1]
    assert [one.id for one in app.jobs.list(state="waiting")] == [receipt.result().id]


@pytest.mark.parametrize("undo", ["rollback", "close", "savepoint", "rollback after commit"])
@pytest.mark.parametrize("writes_first", [True, False])
def test_what_a_job_enqueues_outlives_its_sessions_rollback(app, noop, undo, writes_first):
    @app.job
    def work():
        session = current_job().session
        if undo == "rollback after commit":
            write(session, 1)
            session.commit()
        scope = session.begin_nested() if undo == "savepoint" else session
        if writes_first:
            write(session, 2)
        noop.options(queue="q", unique_key="k").enqueue(), noop.enqueue_many([{}, {}])
        write(session, 3)
        scope.close() if undo == "close" else scope.rollback()

    work.enqueue()
    app.worker().drain()
    assert app.jobs.count(name="noop", state="succeeded") == app.jobs.count(name="noop") == 3
    assert written(app.engine) == [1] * (undo == "rollback after commit")


def test_a_jobs_tasks_and_threads_share_its_transaction(app, noop):
    with app.engine.begin() as connection:
        write(connection, 0)

    async def increment():
        current_job().session.execute(entries.update().values(number=entries.c.number + 1))
        await asyncio.sleep(0.01)

    @app.job
    async def fan_out():
        await asyncio.gather(*(asyncio.to_thread(noop.enqueue) for _ in range(4)))
        await asyncio.gather(*(noop.enqueue_async() for _ in range(4)), increment(), increment())

    fan_out.enqueue_many([{}] * 3)
    app.worker().drain()
    assert (app.jobs.count(state="succeeded"), written(app.engine)) == (27, [6])


@pytest.mark.databases("sqlite")
def test_a_job_that_would_wait_for_its_own_write_lock_is_told_so(app, noop):
    @app.job(transaction=False)
    def work():
        write(current_job().session, 1)
        noop.enqueue()

    job = work.enqueue()
    app.worker().drain()
    assert "commit it" in app.jobs.get(job.id).error


def test_a_job_may_enqueue_while_it_streams_a_result(app, noop):
    with app.engine.begin() as connection:
        connection.execute(entries.insert(), [{"number": number} for number in range(50)])

    @app.job
    def fan_out():
        for _ in current_job().session.execute(select(entries).execution_options(yield_per=10)):
            noop.enqueue()

    fan_out.enqueue()
    app.worker().drain()
    assert app.jobs.count(name="noop") == 50


def test_an_enqueue_after_the_real_commit_is_kept(app, noop):
    @app.job
    def parent():
        event.listen(current_job().session, "after_commit", lambda _: noop.enqueue())
        write(current_job().session, 1)

    parent.enqueue()
    app.worker().drain()
    assert app.jobs.count(name="noop") == 1


@pytest.mark.databases("postgres")
def test_a_commit_for_each_row_holds_no_lock_for_each_row(app):
    @app.job
    def load():
        session = current_job().session
        for number in range(100):
            write(session, number)
            session.commit()
        assert session.scalar(text("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()")) < 20

    job = load.enqueue()
    app.worker().drain()
    assert (app.jobs.get(job.id).error, len(written(app.engine))) == (None, 100)


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("past_sqlalchemy", [False, True])
def test_a_copy_obeys_commit_and_rollback(app, past_sqlalchemy):
    @app.job
    def load():
        session = current_job().session
        connection = session.connection().connection
        connection = connection.driver_connection if past_sqlalchemy else connection
        for number, end in enumerate((session.commit, session.rollback, session.commit)):
            session.connection()
            with connection.cursor() as cursor, cursor.copy("COPY entries FROM STDIN") as copy:
                copy.write_row([number])
            end()

    load.enqueue()
    app.worker().drain()
    assert written(app.engine) == [0, 2]


@pytest.mark.parametrize("level", ["SERIALIZABLE", "AUTOCOMMIT"])
def test_no_change_of_isolation_level_commits_early(app, level):
    @app.job
    def switch():
        session = current_job().session
        write(session, 1)
        session.commit()
        session.connection(execution_options={"isolation_level": level})

    job = switch.enqueue()
    app.worker().drain()
    assert "transaction=False" in app.jobs.get(job.id).error
    assert written(app.engine) == []


@pytest.mark.databases("mariadb")
def test_the_first_debounce_key_since_the_snapshot_rolls_nothing_back(app, noop):
    with app.engine.connect() as connection:
        if connection.dialect.is_mariadb:
            connection.execute(text("SET innodb_snapshot_isolation = ON"))
        connection.execute(select(entries)), write(connection, 1)
        noop.options(debounce_key="first").enqueue()
        noop.options(debounce_key="second", session=connection).enqueue()
        connection.commit()
    assert (written(app.engine), app.jobs.count()) == ([1], 2)


def test_no_job_is_the_first_to_import_the_orm(tmp_path):
    """Other jobs would fail while it is half imported. A program that only enqueues does not pay for it."""
    code = """if True:
        import sys, workhorse
        app = workhorse.Workhorse("sqlite:///jobs.db")
        app.job(lambda: print("sqlalchemy.orm" in sys.modules), name="look").enqueue()
        print("sqlalchemy.orm" in sys.modules)
        app.worker().drain()"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["False", "True"]
