"""`current_job().async_session`."""

import asyncio
import contextlib

import pytest
from sqlalchemy import ForeignKey, event, insert, select, text, update
from sqlalchemy.ext.asyncio import AsyncAttrs, AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from tests.support.tables import create_entries, entries, write, written
from tests.support.waiting import wait_for_state
from workhorse import InvalidInput, JobTimeout, Retry, Snooze, Workhorse, current_job
from workhorse.testing import sandbox

both_kinds = pytest.mark.parametrize("transaction", [True, False], ids=["transaction", "plain"])
ENDLESS = {
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
    "postgres": "SELECT pg_sleep(100)",
    "mariadb": "SELECT sleep(100)",
}


class Base(AsyncAttrs, DeclarativeBase):
    pass


class Node(Base):
    __tablename__ = "nodes"
    id: Mapped[int] = mapped_column(primary_key=True)
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("nodes.id"))
    children: Mapped[list["Node"]] = relationship()


@pytest.fixture(autouse=True)
def _tables(app):
    create_entries(app.engine)


def add(session, number):
    return session.execute(insert(entries).values(number=number))


def run(app, job):
    id = job.enqueue().id
    app.worker().drain()
    assert (done := app.jobs.get(id)).state == "succeeded", done.error


@both_kinds
def test_it_does_what_an_async_session_does(app, transaction):
    Base.metadata.create_all(app.engine)
    child = app.job(lambda: write(current_job().session, 9), name="child")

    @app.job(transaction=transaction)
    async def job():
        session, numbers = current_job().async_session, select(entries.c.number).order_by(entries.c.number)
        assert isinstance(session, AsyncSession) and session is current_job().async_session
        async with session.begin():
            session.add(root := Node(children=[Node(), Node()]))
        assert len(await root.awaitable_attrs.children) == 2
        session.expire_all()
        assert len(root.children) == 2
        await add(session, 0)
        assert (await session.execute(update(entries).values(number=1))).rowcount == 1
        with contextlib.suppress(KeyError):
            async with session.begin_nested():
                await add(session, 99)
                raise KeyError
        await session.run_sync(write, 2)
        await add(connection := await session.connection(), 3)
        assert (await connection.scalars(numbers)).all() == (await session.scalars(numbers)).all() == [1, 2, 3]
        assert [number async for number in await session.stream_scalars(numbers)] == [1, 2, 3]
        nodes = await session.stream_scalars(select(Node).execution_options(yield_per=2))
        assert [len(part) async for part in nodes.partitions()] == [2, 1]
        await child.options(session=session).enqueue_async()
        await session.commit()
        await child.options(session=session).enqueue_async()
        await session.rollback()
        await add(session, 4)

    run(app, job)
    assert written(app.engine) == [1, 2, 3, 4, 9]


def test_the_tasks_of_a_job_take_turns(app):
    child = app.job(lambda: None, name="child")

    @app.job
    async def job():
        session = current_job().async_session
        steps = (
            (add(session, n), child.options(session=session).enqueue_async(), child.enqueue_async()) for n in range(10)
        )
        await asyncio.gather(*[one for three in steps for one in three])

    run(app, job)
    assert (written(app.engine), len(app.jobs.list(limit=None))) == (list(range(10)), 21)


def test_only_a_success_commits(app):
    endings = [None, Snooze(0.001), Retry(after=0), KeyError()]

    @app.job(retries=2)
    async def job():
        await add(current_job().async_session, len(endings))
        await current_job().async_session.commit()
        if error := endings.pop():
            raise error

    with app.worker():
        wait_for_state(app, job.enqueue(), "succeeded")
    assert written(app.engine) == [1]


@pytest.mark.databases("mariadb", "postgres")
def test_a_job_that_lost_its_claim_commits_nothing(app):
    @app.job
    async def job():
        await add(current_job().async_session, len(runs))
        runs.append(current_job().id)
        if len(runs) == 1:
            app.jobs.reset(runs[0], force=True)

    runs = []
    with app.worker():
        wait_for_state(app, job.enqueue(), "succeeded")
    assert written(app.engine) == [1]


@both_kinds
@pytest.mark.databases(*ENDLESS)
def test_a_timeout_ends_a_statement_while_the_jobs_other_tasks_go_on(app, database, transaction):
    worker = app.worker()

    @app.job(transaction=transaction)
    async def job():
        await add(session := current_job().async_session, 1)
        statement = asyncio.create_task(session.execute(text(ENDLESS[database])))
        await asyncio.sleep(0.05)
        worker.running_jobs[0].stopper.stop(JobTimeout("as the watchdog would"))
        await asyncio.wait([statement])

    id = job.enqueue().id
    worker.drain()
    assert (app.jobs.get(id).error_type, written(app.engine)) == ("JobTimeout", [])


@pytest.mark.databases(*ENDLESS)
def test_a_job_that_gives_up_on_a_statement_frees_its_locks_and_cannot_succeed(app, database):
    @app.job
    async def job():
        await (session := current_job().async_session).execute(update(entries).values(number=2))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(session.execute(text(ENDLESS[database])), 0.1)

    with app.engine.begin() as connection:
        write(connection, 1)
    id = job.enqueue().id
    app.worker().drain()
    with app.engine.begin() as connection:
        connection.execute(update(entries).values(number=entries.c.number + 10))
    assert (app.jobs.get(id).state, written(app.engine)) == ("failed", [11])


@both_kinds
@pytest.mark.databases("sqlite")
def test_an_async_sessionmaker_gives_its_options(app, url, transaction):
    class Inner(Session):
        pass

    class Outer(AsyncSession):
        pass

    engine, commits = create_async_engine(url.replace("sqlite", "sqlite+aiosqlite", 1)), []
    event.listen(Inner, "after_commit", commits.append)
    factory = async_sessionmaker(engine, class_=Outer, sync_session_class=Inner, autoflush=False, info={"a": 1})
    own = Workhorse(engine.url, session_factory=factory, transaction=transaction)

    @own.job
    async def job():
        await add(session := current_job().async_session, 1)
        assert isinstance(session, Outer) and (session.autoflush, session.info) == (False, {"a": 1})
        assert session.bind.dialect.name == "sqlite"

    run(own, job)
    with sandbox(own) as jobs:
        create_entries(own.engine)
        job.enqueue()
        jobs.run()
        assert written(own.engine) == [1]
    own.close()
    assert (written(app.engine), len(commits)) == ([1], 2)
    for given in (engine, engine.sync_engine):
        with pytest.raises(InvalidInput, match=r"give Workhorse its \.url"):
            Workhorse(given)
