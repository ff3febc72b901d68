"""`around_worker` hooks, async `around_job` hooks, and a worker on the caller's loop."""

import asyncio
import contextvars
import sys
import threading

import pytest

from tests.support.tables import create_entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import JobTimeout, WorkhorseError, current_job

on_sqlite = pytest.mark.databases("sqlite")
shared = contextvars.ContextVar("shared", default="")


async def enter_and_leave(app, job):
    async with app.worker():
        await asyncio.to_thread(wait_for_state, app, job, "succeeded")


WAYS = {
    "drain": lambda app, job: app.worker().drain(),
    "drain_async": lambda app, job: asyncio.run(app.worker().drain_async()),
    "async with": lambda app, job: asyncio.run(enter_and_leave(app, job)),
}
each_way = pytest.mark.parametrize("work", WAYS.values(), ids=WAYS)


@on_sqlite
@each_way
def test_hooks_enclose_all_jobs_in_order_and_hand_them_their_variables(app, work):
    events, loops = [], set()

    @app.around_worker
    def outer():
        token = shared.set("outer")
        yield
        events.append(f"left {shared.get()}")
        shared.reset(token)

    @app.around_worker
    async def inner():
        token, task = shared.set(shared.get() + " inner"), asyncio.current_task()
        loops.add(asyncio.get_running_loop())
        yield
        await asyncio.sleep(0)
        events.append(f"left {shared.get()} {task is asyncio.current_task()}")
        shared.reset(token)

    @app.around_job
    async def scope(job):
        loops.add(asyncio.get_running_loop())
        shared.set(f"{shared.get()} {job.name}")
        yield

    @app.job(queue="q")
    async def task():
        loops.add(asyncio.get_running_loop())
        events.append(shared.get())

    task.enqueue()
    work(app, app.job(lambda: events.append(shared.get()), name="thread", queue="q").enqueue())
    assert events == ["outer inner task", "outer inner thread", "left outer inner True", "left outer"]
    assert len(loops) == 1


def raises():
    raise KeyError("no key")
    yield


async def raises_async():
    yield raises().send(None)


async def does_not_yield():
    for _ in ():
        yield


def yields_twice():
    yield from (1, 2)


async def yields_twice_async():
    yield
    yield


@on_sqlite
@each_way
@pytest.mark.parametrize("hook", [raises, raises_async, does_not_yield])
def test_a_hook_that_fails_at_its_start_fails_the_boot(app, work, hook):
    left = []

    @app.around_worker
    async def earlier():
        try:
            yield
        finally:
            left.append(True)

    app.around_worker(hook)
    job = app.job(lambda: None, name="job").enqueue()
    with pytest.raises(WorkhorseError, match=r"around_worker hook failed.*(no key|does_not_yield returned without)"):
        work(app, job)
    assert (left, app.jobs.get(job.id).state, app.workers.list()) == ([True], "waiting", [])


@on_sqlite
@pytest.mark.parametrize("hook", [yields_twice, yields_twice_async])
def test_a_second_yield_is_an_error(app, hook):
    app.around_worker(hook)
    with pytest.raises(WorkhorseError, match=f"{hook.__name__} has a second yield"):
        app.worker().drain()


@on_sqlite
def test_a_worker_stops_when_its_hooks_task_group_fails(app):
    async def crash():
        await asyncio.sleep(0.05)
        raise KeyError

    @app.around_worker
    async def background():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(crash())
            yield

    assert app.worker().start().wait() is False


@on_sqlite
def test_hooks_run_under_the_command(url, project):
    project.write(
        "jobs.py",
        f"from workhorse import Workhorse\napp = Workhorse({url!r})\n"
        "@app.around_worker\nasync def hook():\n    print('in', flush=True)\n    yield\n    print('out', flush=True)\n",
    )
    process = project.start("run", "--app", "jobs:app")
    wait_until(lambda: " slots, queues" in process.output())
    process.terminate()
    assert process.wait() == 0
    assert [line for line in process.output().splitlines() if line in ("in", "out")] == ["in", "out"]


@on_sqlite
@pytest.mark.parametrize("is_async", [True, False], ids=["task", "thread"])
def test_a_timeout_interrupts_a_hook_before_its_yield_and_not_after(app, is_async):
    seen = []

    @app.around_job
    async def cleans_up(job):
        try:
            yield
        except JobTimeout:
            await asyncio.sleep(0.15)
            seen.append(job.name)
            raise

    @app.around_job
    async def hangs(job):
        if job.name == "never_begins":
            await asyncio.Event().wait()
        yield

    async def forever():
        await asyncio.Event().wait()

    app.job(forever if is_async else lambda: None, name="never_begins", timeout=0.1).enqueue()
    app.job(forever if is_async else lambda: forever(), name="never_ends", timeout=0.1).enqueue()
    app.worker().drain()
    assert sorted(seen) == ["never_begins", "never_ends"]
    assert [job.error_type for job in app.jobs.list()] == ["JobTimeout"] * 2


def test_jobs_on_the_callers_loop_keep_their_guarantees_and_leave_the_loop_as_it_was(app):
    create_entries(app.engine)
    threads, made = [], []

    async def add(number):
        write(current_job().session, number)
        await asyncio.sleep(0.01)

    @app.job
    async def job(number: int):
        await asyncio.gather(add(number))
        threads.append(await asyncio.to_thread(lambda: threading.current_thread().name))
        if number % 2:
            await asyncio.create_task(leave())

    async def leave():
        sys.exit(1)

    def factory(loop, coroutine, **options):
        made.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        before = set(vars(loop))
        async with app.worker(), app.worker():
            await asyncio.create_task(own := asyncio.sleep(0))
            assert loop.get_task_factory() is factory and own in made
            assert (await asyncio.to_thread(lambda: threading.current_thread().name)).startswith("asyncio")
            for one in await job.enqueue_many_async([{"number": number} for number in range(6)]):
                await asyncio.to_thread(wait_until, lambda id=one.id: app.jobs.get(id).finished_at)
        assert set(vars(loop)) == before

    asyncio.run(main())
    assert written(app.engine) == [0, 2, 4] and all(name.startswith("workhorse-executor") for name in threads)


@on_sqlite
@pytest.mark.parametrize(("lasts", "state"), [(0.1, "succeeded"), (100, "failed")])
def test_a_cancelled_caller_still_stops_the_worker_gracefully(app, lasts, state):
    @app.job
    async def job():
        began.set()
        await asyncio.sleep(lasts)

    async def serve():
        async with app.worker(shutdown_timeout=1 if lasts > 1 else 20):
            await asyncio.Event().wait()

    async def main():
        server = asyncio.create_task(serve())
        await began.wait()
        while server.cancel():
            await asyncio.sleep(0.01)
        assert server.cancelled() and app.jobs.get(id).state == state

    began, id = asyncio.Event(), job.enqueue().id
    asyncio.run(main())


@on_sqlite
def test_a_cancel_interrupts_a_hook_that_hangs_at_its_start(app):
    @app.around_worker
    async def hangs():
        yield await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(app.worker().__aenter__(), 0.1))
    assert app.workers.list() == []
