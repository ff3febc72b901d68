"""The sandbox inside the test's own transaction."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from sqlalchemy import create_engine, inspect, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from workhorse import InvalidInput, Refused, Workhorse, current_job
from workhorse.testing import sandbox

THINGS = text("SELECT n FROM things ORDER BY n")
ADD = text("INSERT INTO things VALUES (:n)")


@pytest.fixture
def doubles(app):
    app.queue("line", ordered=True)
    with app.engine.begin() as connection:
        connection.execute(text("CREATE TABLE things (n INTEGER PRIMARY KEY)"))

    @app.job(result=True, retries=1, queue="line")
    def doubles(n: int) -> list[int]:
        session = current_job().session
        session.execute(ADD, {"n": 2 * n})
        session.commit()
        if n == 1:
            doubles.enqueue(10)
        if current_job().attempt == 1:
            session.execute(ADD, {"n": 1})  # On PostgreSQL, this error spoils the transaction.
        return list(session.scalars(THINGS))

    return doubles


def test_jobs_see_the_tests_rows_and_go_with_its_rollback(app, doubles):
    with app.engine.connect() as connection:
        with sandbox(app, connection) as jobs:
            with Session(connection, join_transaction_mode="create_savepoint") as session:
                doubles.options(session=session).enqueue(5)
                session.rollback()
                session.execute(ADD, {"n": 1})
                doubles.options(session=session, unique_key="one").enqueue(1)
                session.commit()
            assert [job.result for job in jobs.run(within="1m")] == [[1, 2], [1, 2, 20]]
            assert doubles.wait(doubles.enqueue(2)) == list(connection.scalars(THINGS)) == [1, 2, 4, 20]
            with pytest.raises(Refused, match="worker"):
                app.worker()
        connection.rollback()
        assert list(connection.scalars(THINGS)) == [] and app.jobs.count() == 0


@pytest.mark.databases("sqlite", "postgres")
def test_with_an_async_connection(app, doubles):
    @app.job(result=True)
    async def counts() -> int:
        return len((await current_job().async_session.scalars(THINGS)).all())

    async def main():
        url = app.engine.url
        engine = create_async_engine(url.set(drivername=url.drivername.replace("pysqlite", "aiosqlite")))
        async with engine.connect() as connection, sandbox(app, connection) as jobs:
            await connection.execute(ADD, {"n": 1})
            await doubles.options(session=connection).enqueue_async(3)
            with pytest.raises(InvalidInput, match="_async"):
                jobs.enqueued()
            assert len(await jobs.enqueued_async(doubles)) == 1
            assert [job.result for job in await jobs.run_async(within="1m")] == [[1, 6]]
            assert await counts.wait_async(await counts.enqueue_async()) == 2
        await engine.dispose()

    asyncio.run(main())
    assert app.jobs.count() == 0


@pytest.mark.databases("sqlite", "postgres")
def test_missing_tables_last_as_long_as_the_transaction(url):
    app, engine = Workhorse(), create_engine("sqlite://" if url.startswith("sqlite") else url)
    one = app.job(lambda: 1, name="one", result=True)
    with engine.connect() as connection, sandbox(app, connection):
        assert one.wait(one.enqueue()) == 1
    assert inspect(engine).get_table_names() == []
    engine.dispose()


@pytest.mark.parametrize("year", [2020, 2060])
@pytest.mark.parametrize("has_own_database", [True, False])
def test_a_sandbox_goes_by_the_tests_clock(app, year, has_own_database):
    remind, now = app.job(lambda label: None, name="remind"), datetime(year, 6, 1, tzinfo=UTC)

    def ran(**bounds):
        return [job.arguments["label"] for job in jobs.run(**bounds)]

    with (
        contextlib.nullcontext() if has_own_database else app.engine.connect() as connection,
        time_machine.travel(now, tick=False) as clock,
        sandbox(app, connection) as jobs,
    ):
        remind.options(perform_at=now + timedelta(days=1)).enqueue("tomorrow")
        remind.options(delay="2h", queue="q").enqueue("later")
        urgent = remind.options(expires_at=now + timedelta(hours=1)).enqueue("urgent")
        assert ran() == ["urgent"] and app.jobs.get(urgent.id).finished_at == now
        clock.shift(timedelta(hours=3))
        assert ran() == ["later"]
        assert ran(within="20h") == [] and ran(within="1h") == ["tomorrow"]
