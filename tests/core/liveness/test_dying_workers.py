"""Workers that are killed, stopped or too busy to beat."""

import os
import signal
import time

import pytest

from tests.support.shop_app import DEAD_AFTER
from tests.support.tables import written
from tests.support.waiting import wait_for_state, wait_until


@pytest.mark.parametrize("retries", [0, 1])
def test_after_kill_9_another_worker_frees_the_queue(shop, retries):
    errors = []
    shop.app.on_exception(lambda error, job: errors.append((type(error).__name__, job.id)))
    # It forks a child that must not keep the worker's lock alive.
    held = shop.work.options(queue="q", retries=retries).enqueue(gate=True, fork=not retries)
    behind = shop.work.options(queue="q").enqueue()
    victim = shop.start_worker()
    wait_until(shop.events)
    victim.kill(), victim.wait()
    shop.open_gate()
    with shop.app.worker():
        wait_for_state(shop.app, behind, "succeeded")
        wait_for_state(shop.app, held, "succeeded" if retries else "failed")
    assert "worker lost" in shop.app.jobs.detail(held.id).attempts[0].error
    assert errors == [("WorkerLost", held.id)]
    assert [action.action for action in shop.app.reports.actions()] == ["recover"]


def test_drain_stays_to_recover_a_dead_workers_queue(shop):
    _, behind = shop.work.options(queue="q").enqueue_many([{"gate": True}, {}])
    victim = shop.start_worker()
    wait_until(shop.events)
    victim.kill(), victim.wait()
    wait_until(lambda: shop.app.workers.list()[0].state == "dead")
    shop.app.worker().drain()
    assert shop.app.jobs.get(behind.id).state == "succeeded"


def test_a_stopped_worker_keeps_its_job_until_a_reset_and_then_its_writes_roll_back(shop):
    held, behind = shop.work.options(queue="q").enqueue_many([{"gate": True, "writes": True}, {}])
    first = shop.start_worker()
    wait_until(shop.events)
    stop_outside_a_transaction(shop, first)
    second = shop.start_worker()
    wait_until(lambda: [problem for problem in shop.app.problems() if problem.kind == "stuck"])
    assert shop.app.jobs.get(held.id).state == "started"

    shop.app.jobs.reset(held.id, force=True)
    wait_until(lambda: len(shop.events("begin")) == 2)
    first.send_signal(signal.SIGCONT)
    shop.open_gate(first)
    wait_until(lambda: "result was dropped" in first.output())
    assert (written(shop.app.engine), shop.app.jobs.get(behind.id).state) == ([], "waiting")

    shop.open_gate(second)
    wait_for_state(shop.app, behind, "succeeded")
    assert written(shop.app.engine) == [second.pid]


@pytest.mark.databases("mariadb", "postgres")
@pytest.mark.not_on_mysql("it cannot take the last update and the commit in one message")
def test_a_worker_stopped_at_a_jobs_commit_is_not_in_the_way_of_a_reset(shop):
    held = shop.work.options(queue="q").enqueue(writes=True)
    first = shop.start_worker(fault="stop in commit")
    first.wait_until_stopped()
    shop.app.jobs.reset(held.id, force=True)
    with shop.app.worker():
        wait_for_state(shop.app, held, "succeeded")
    first.send_signal(signal.SIGCONT)
    wait_until(lambda: "result was dropped" in first.output())
    assert written(shop.app.engine) == [os.getpid()]


def test_abandon_after_gives_up_a_stalled_workers_job(shop):
    held = shop.work.enqueue(gate=True)
    stalled = shop.start_worker()
    wait_until(shop.events)
    stop_outside_a_transaction(shop, stalled)
    with shop.app.worker(abandon_after=3):
        assert "stalled" in wait_for_state(shop.app, held, "failed").error


def stop_outside_a_transaction(shop, process):
    """On SQLite, a process that is stopped while it writes stops every other writer too."""
    with shop.app.engine.connect() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
        process.wait_until_stopped()


@pytest.mark.parametrize("what", ["gil", "loop and pool"])
def test_a_job_that_starves_its_worker_does_not_start_twice(shop, what):
    hog = shop.app.find_job("hog").options(retries=3)
    if what == "gil":
        jobs = [shop.app.find_job("awaiting").options(retries=3).enqueue(), hog.enqueue("gil")]
    else:
        jobs = [hog.enqueue("pool"), shop.app.find_job("block_the_loop").options(retries=3).enqueue()]
    with shop.app.worker(queues=["nothing"]):
        shop.start_worker(fault="small pool")
        if what == "gil":
            wait_until(lambda: "stalled" in [worker.state for worker in shop.app.workers.list()])
            time.sleep(DEAD_AFTER / 2)  # The other worker looks many times meanwhile.
        else:
            wait_until(lambda: len(shop.events("begin")) == 2)
            time.sleep(1.5 * DEAD_AFTER)  # The length is the fault itself.
        shop.open_gate()
        assert [wait_for_state(shop.app, job, "succeeded").claim for job in jobs] == [1, 1]
    assert len(shop.events("begin")) == 2


@pytest.mark.databases("sqlite")
def test_a_job_that_holds_sqlites_write_lock_makes_others_wait_and_no_more(shop):
    writer = shop.work.options(queue="other").enqueue(2, gate=True, writes=True)
    other, _ = shop.start_worker("--queue", "other", wait=False), shop.start_worker("--queue", "-")
    wait_until(shop.events)
    hog = shop.app.find_job("hog").options(retries=3).enqueue("write lock")
    wait_until(lambda: len(shop.events("begin")) == 2)
    shop.open_gate(other)
    states, long_enough = set(), time.monotonic() + 1.5 * DEAD_AFTER

    def watch_until(condition):
        wait_until(lambda: states.update(one.state for one in shop.app.workers.list()) or condition())

    watch_until(lambda: time.monotonic() > long_enough)
    shop.open_gate()
    watch_until(lambda: len(written(shop.app.engine)) == 2)

    assert [wait_for_state(shop.app, job, "succeeded").claim for job in (hog, writer)] == [1, 1]
    assert states == {"running"}
    assert shop.app.reports.actions() == []


def test_wrong_clocks_change_nothing(shop):
    workers = [shop.start_worker(fault=f"clock {offset}", schedule=True, wait=False) for offset in (600, -600)]
    early = shop.work.options(delay="5m").enqueue()
    held = shop.work.enqueue_many([{"gate": True}] * 12)  # More than one worker takes.
    wait_until(lambda: shop.app.jobs.count(schedule="tick", state="succeeded") >= 5)
    shop.open_gate()

    assert [wait_for_state(shop.app, job, "succeeded").claim for job in held] == [1] * 12
    assert shop.app.jobs.get(early.id).state == "waiting"
    ticks = shop.app.jobs.list(schedule="tick")
    assert len({job.occurrence for job in ticks}) == len(ticks)
    assert all(job.occurrence <= job.created_at for job in ticks)
    assert not any("ERROR" in worker.output() for worker in workers)
