"""Queues and job names take turns, and a worker's slots go to the right kinds of job."""

import asyncio
import threading

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse import JobFilter
from workhorse.core import poller
from workhorse.model.queues import MOST_READY

FLOOD = 400  # More than a survey reads one by one.


@pytest.fixture
def started(app):
    started = []
    for name in ("flood", "quiet"):
        app.job(lambda label=name: started.append(label), name=name)
    app.queue("wide*", concurrency=None)
    return started


@pytest.mark.parametrize("queues", [[None], ["wide"], ["serial"], [f"customer-{n}" for n in range(20)]], ids=len)
def test_quiet_lanes_start_within_a_round_of_a_flood(app, started, queues):
    flood, quiet = app.find_job("flood"), app.find_job("quiet")
    for queue in queues:
        flood.options(queue=queue).enqueue_many([{}] * (FLOOD // len(queues)))
    quiet.enqueue()
    flood.options(queue="quiet").enqueue_many([{"label": "first"}, {"label": "second"}])
    app.worker(pool_size=1).drain()
    one_round = len(queues) + 2
    assert max(started.index("quiet"), started.index("first")) < one_round
    assert started.index("first") < started.index("second") <= 3 * one_round
    assert len(started) == FLOOD + 3


def test_each_lane_keeps_its_order_and_priority_stays_strict(app, started):
    flood = app.find_job("flood")
    for queue in (None, "wide", "serial"):
        flood.options(queue=queue).enqueue_many([{"label": [0, queue, n]} for n in range(150)])
    for n in range(150):  # So many priorities that no survey sees them all.
        flood.options(priority=-n - 1).enqueue([-n - 1, "urgent", -n])
    app.worker(pool_size=1).drain()
    assert [label[0] for label in started] == [*range(-150, 0), *[0] * 450]
    for queue in (None, "wide", "serial"):
        assert [n for _, its_queue, n in started if its_queue == queue] == list(range(150))


def test_an_unlimited_queue_fills_a_large_pool_of_async_jobs_that_take_no_thread(app):
    count, waiting, threads_before = 2 * MOST_READY + 200, [], threading.active_count()
    app.queue("all", concurrency=None)

    @app.job(queue="all")
    async def gather_here():
        waiting.append(asyncio.get_running_loop().create_future())
        await waiting[-1]

    gather_here.enqueue_many([{}] * count)
    with app.worker(pool_size=10_000):
        wait_until(lambda: len(waiting) == count)
        assert threading.active_count() < threads_before + 30
        assert (app.queues.get("all").running, app.queues.get("all").concurrency) == (count, None)
        waiting[0].get_loop().call_soon_threadsafe(lambda: [future.set_result(None) for future in waiting])
    assert app.jobs.count(state="succeeded") == count


@pytest.mark.databases("sqlite")
def test_with_every_thread_taken_a_large_pool_claims_only_async_jobs(app, monkeypatch):
    monkeypatch.setattr(poller, "MAX_THREADS", 2)
    released = threading.Event()

    @app.job
    async def coroutine(): ...

    app.job(lambda: released.wait(30), name="hold").enqueue_many([{}] * 5)
    with app.worker(pool_size=50):
        for job in coroutine.enqueue_many([{}] * 3):
            wait_for_state(app, job, "succeeded")
        assert app.jobs.count(state="started") == 2
        released.set()
        wait_until(lambda: app.jobs.count(state="succeeded") == 8)


def test_a_commands_slot_is_kept_for_it(app):
    released = threading.Event()
    app.command("backup", "true", cron="0 0 1 1 *")
    app.job(lambda: released.wait(30), name="hold", priority=-1).enqueue_many([{}] * FLOOD)
    with app.worker():
        wait_until(lambda: app.jobs.count(state="started") == 10)
        wait_for_state(app, app.schedules.run("backup"), "succeeded")
        assert app.jobs.count(state="started") == 10
        app.jobs.apply("cancel", JobFilter())
        released.set()
