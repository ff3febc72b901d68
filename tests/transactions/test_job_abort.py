"""A job's transaction can be ended from outside, and its connection says whose it is."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, make_url, text

from tests.db.tour.tour import UNDISTURBED_JOB
from tests.support.tables import create_entries, write, written
from tests.support.waiting import wait_until
from workhorse import Workhorse
from workhorse.core.enqueue import NewJob
from workhorse.model.attempts import Claim
from workhorse.model.errors import ClaimLost
from workhorse.model.options import JobOptions
from workhorse.transactions.job_transaction import JobTransaction

ENDLESS = {
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n WHERE begun()",
    "postgres": "SELECT pg_sleep(600)",
    "mariadb": "SELECT BENCHMARK(100000000000, SHA2('x', 256))",
}
RUNNING = {
    "postgres": "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE '%job 12%' AND query LIKE '%sleep%'",
    "mariadb": "SELECT count(*) FROM information_schema.processlist WHERE info LIKE '/* workhorse h:1 job 12 */%SHA%'",
}
ADD_ONE = text("UPDATE entries SET number = number + 1")


def begin(app):
    return contextlib.closing(JobTransaction(app.jobs._store, None, UNDISTURBED_JOB, label="h:1 job 12"))


def scalar(app, query):
    with app.engine.connect() as connection:
        return connection.scalar(text(query))


@pytest.mark.databases(*ENDLESS)
@pytest.mark.parametrize("hangs", ["outside", "in a statement"])
def test_an_abort_frees_the_locks_and_nothing_commits(app, database, hangs):
    create_entries(app.engine)
    with app.engine.begin() as connection:
        write(connection, 1), write(connection, 1)
    with begin(app) as transaction, ThreadPoolExecutor() as pool:
        session, begun = transaction.open_session(), threading.Event()
        session.execute(ADD_ONE)
        half_read = session.execute(text("SELECT * FROM entries"))
        half_read.fetchone()
        if hangs == "in a statement":
            if database == "sqlite":
                session.connection().connection.create_function("begun", 0, lambda: begun.set() or 1)
            statement = pool.submit(session.execute, text(ENDLESS[database]))
            wait_until(begun.is_set if database == "sqlite" else lambda: scalar(app, RUNNING[database]))

        transaction.abort()

        with app.engine.begin() as connection:
            connection.execute(ADD_ONE)
        if hangs == "in a statement":
            assert statement.exception(30)
        else:
            for use in (half_read.fetchone, lambda: session.execute(ADD_ONE)):
                with pytest.raises(ClaimLost):
                    use()
        with pytest.raises(ClaimLost):
            transaction.enqueue(NewJob("child", JobOptions()), ["{}"], in_session=False)
        with pytest.raises(ClaimLost):
            transaction.commit_with_success(Claim(*[1] * len(Claim.__struct_fields__)))
    assert written(app.engine) == [2, 2]


def test_a_late_abort_spares_the_next_user_of_the_connection(app):
    create_entries(app.engine)
    with begin(app) as first:
        write(first.open_session(), 1)
    with app.engine.begin() as connection:
        write(connection, 2)
        first.abort()
    assert written(app.engine) == [2]


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("given", [None, "shop"])
def test_connections_are_named_and_keep_their_isolation_level(app, url, given):
    named = make_url(url).update_query_dict({"application_name": given} if given else {})
    engine, name = create_engine(named, isolation_level="SERIALIZABLE"), text("SHOW application_name")
    with contextlib.closing(Workhorse(engine)) as own:
        with begin(own) as transaction:
            session = transaction.open_session()
            assert session.scalar(name).startswith(f"{given or 'workhorse'} h:1 job 12 #")
            assert session.scalar(text("SHOW transaction_isolation")) == "serializable"
        assert scalar(own, name.text) == (given or "")
        assert own.jobs._store.read(lambda conn: conn.scalar(name)).endswith(given or f":{os.getpid()}")
    engine.dispose()
