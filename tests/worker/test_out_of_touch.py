"""A worker that cannot reach the database, or whose jobs keep it from beating."""

import contextlib
import threading
import time
from collections import Counter

import pytest

from tests.support.shop_app import DEAD_AFTER
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse
from workhorse.worker.watchdog import Watchdog

pytestmark = pytest.mark.databases("mariadb", "postgres")


def ticks(shop):
    return Counter(event.job for event in shop.events("tick"))


def test_an_outage_ends_nothing_and_suspends_only_what_could_overlap(shop, proxy):
    ticking = shop.app.find_job("ticking")
    worker = shop.start_worker(url=proxy.url_for(shop.url), command=True)
    free, queued, command = ticking.enqueue(), ticking.options(queue="q").enqueue(), shop.app.schedules.run("backup")
    wait_until(lambda: len(ticks(shop)) == 3)
    proxy.refuse()
    wait_until(lambda: worker.output().count("is suspended") == 2)

    def only_the_free_one_ticks():
        before = ticks(shop)
        wait_until(lambda: ticks(shop)[free.id] > before[free.id] + 20)
        return (ticks(shop) - before).keys() == {free.id}

    wait_until(only_the_free_one_ticks)
    before = ticks(shop)
    proxy.accept()
    wait_until(lambda: len(ticks(shop) - before) == 3)
    shop.open_gate()
    assert [wait_for_state(shop.app, job, "succeeded").claim for job in (free, queued, command)] == [1, 1, 1]


@pytest.mark.parametrize("option", ["queue", "debounce_key"])
def test_an_outage_right_after_a_beat_suspends_too(app, url, proxy, monkeypatch, caplog, option):
    may_look, has_begun, may_end, look = threading.Event(), threading.Event(), threading.Event(), Watchdog.look
    monkeypatch.setattr(Watchdog, "look", lambda self: may_look.is_set() and look(self))
    with contextlib.closing(Workhorse(proxy.url_for(url), dead_after=2)) as far:
        far.job(lambda: (has_begun.set(), may_end.wait(60)), name="work").options(**{option: "q"}).enqueue()
        with far.worker() as worker:
            try:
                assert has_begun.wait(30)
                proxy.refuse()
                wait_until(lambda: not worker._heartbeat.has_lock)
                may_look.set()
                wait_until(lambda: "is suspended" in caplog.text, timeout=15)
            finally:
                proxy.accept(), may_end.set()


def test_work_that_was_taken_over_meanwhile_never_wakes_up(shop, proxy):
    lonely = shop.start_worker(url=proxy.url_for(shop.url), command=True, fault="on another host")
    jobs = [shop.app.find_job("ticking").options(retries=1).enqueue(), shop.app.schedules.run("backup")]
    wait_until(lambda: len(ticks(shop)) == 2)
    first_pids = {event.pid for event in shop.events("tick")}
    shop.start_worker(command=True)
    proxy.refuse()
    wait_until(lambda: len({event.pid for event in shop.events("tick")}) == 4)
    proxy.accept()
    wait_until(lambda: lonely.output().count("result was dropped") == 2)
    wait_until(lambda: [worker.state for worker in shop.app.workers.list()] == ["running"] * 2)
    shop.open_gate()

    assert [wait_for_state(shop.app, job, "succeeded").claim for job in jobs] == [2, 2]
    for job in jobs:
        is_first = [event.pid in first_pids for event in shop.events("tick") if event.job == job.id]
        assert is_first == sorted(is_first, reverse=True)


def test_a_worker_that_is_seen_on_this_host_is_never_dead(shop, proxy):
    job = shop.work.options(retries=1).enqueue(gate=True)
    lonely = shop.start_worker(url=proxy.url_for(shop.url))
    wait_until(shop.events)
    wait_until(lambda: shop.app.workers.list()[0].polled_at)
    with shop.app.worker():
        proxy.refuse()
        wait_until(lambda: shop.app.workers.list()[0].state == "stalled")
        time.sleep(DEAD_AFTER / 2)  # The other worker looks five times meanwhile.
        assert shop.app.jobs.get(job.id).claim == 1
        lonely.kill()  # Not collected, so it stays as a zombie.
        wait_until(lambda: shop.app.jobs.get(job.id).claim == 2)
        shop.open_gate()


def test_a_job_that_holds_the_gil_again_and_again_never_costs_its_worker_the_presence_lock(shop):
    job, states = shop.app.find_job("hog").options(retries=1).enqueue("gil in turns"), set()
    worker = shop.start_worker(fault="on another host")
    with shop.app.worker(queues=["nothing"]):
        wait_until(
            lambda: states.update(one.state for one in shop.app.workers.list()) or shop.app.jobs.get(job.id).finished_at
        )
    assert "dead" not in states
    assert (shop.app.jobs.get(job.id).claim, worker.poll()) == (1, None)
