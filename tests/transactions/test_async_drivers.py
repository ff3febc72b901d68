"""Enqueueing in the application's own AsyncSession, on each async driver."""

import asyncio
from importlib.util import find_spec

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from tests.support.waiting import wait_for_state
from workhorse import InvalidInput, Workhorse

DRIVERS = {"sqlite": ["aiosqlite"], "postgres": ["asyncpg", "psycopg"], "mariadb": ["aiomysql"]}


async def enqueue_and_work(url):
    app, engine = Workhorse(url, polling_interval=3600), create_async_engine(url)
    sessions, job, has_polled = (
        async_sessionmaker(engine),
        app.job(lambda n: None, name=url.get_driver_name()),
        asyncio.Event(),
    )
    worker, loop = app.worker(), asyncio.get_running_loop()
    worker.on_poll = lambda: loop.call_soon_threadsafe(has_polled.set)
    async with worker:
        await has_polled.wait()
        async with sessions() as session:
            await job.options(session=session).enqueue_async(0)
        async with sessions.begin() as session:
            keyed = job.options(session=session, unique_key="key", queue="q", meta={"a": 1})
            first, twin = await keyed.enqueue_async(1), await keyed.enqueue_async(1)
            many = await job.options(session=session, queue="q").enqueue_many_async([{"n": 2}, {"n": 3}])
        assert twin.id == first.id
        await asyncio.to_thread(wait_for_state, app, many[-1], "succeeded", 5)
        async with engine.begin() as connection:
            last = await job.options(session=connection).enqueue_async(4)
        await asyncio.to_thread(wait_for_state, app, last, "succeeded", 5)
        async with sessions.begin() as session, app.batch(session=session) as batch:
            await asyncio.gather(job.enqueue_async(5), job.options(session=session).enqueue_async(6))
            with pytest.raises(InvalidInput, match="enqueue_async"):
                job.enqueue(0)
        assert app.batches.get(batch.id).total == 2
    await engine.dispose()
    numbers = sorted(app.jobs.get(one.id).arguments["n"] for one in app.jobs.list() if one.name == job.name)
    app.close()
    return numbers


@pytest.mark.databases(*DRIVERS)
def test_the_commit_makes_the_job_and_wakes_a_worker(app, url, database, require):
    for driver in DRIVERS[database]:
        require(None if find_spec(driver) else f"{driver} is not installed")
        plain = make_url(url)
        numbers = asyncio.run(enqueue_and_work(plain.set(drivername=f"{plain.get_backend_name()}+{driver}")))
        assert numbers == [1, 2, 3, 4, 5, 6]
