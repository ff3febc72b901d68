"""Paused names and overridden limits, under a running worker. The model test has their finer points."""

import threading

import pytest

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Refused
from workhorse.core.exchange import Exchange
from workhorse.model.attempts import Failure, Outcome


def test_a_paused_name_waits_and_holds_the_queue_that_it_heads(app):
    mail, other = app.job(lambda: None, name="mail"), app.job(lambda: None, name="other")
    with app.worker(polling_interval=60):
        app.types.pause("mail", "the relay is down")
        waiting = [mail.enqueue(), mail.options(queue="q").enqueue(), other.options(queue="q").enqueue()]
        wait_for_state(app, other.options(priority=1).enqueue(), "succeeded")
        assert [app.jobs.get(job.id).claim for job in waiting] == [0, 0, 0]
        assert app.types.paused()["mail"].reason == "the relay is down"
        app.types.resume("mail")
        for job in waiting:
            wait_for_state(app, job, "succeeded")
    with pytest.raises(Refused, match="not paused"):
        app.types.resume("mail")


def test_an_override_applies_at_once_and_lasts_until_it_is_unset(app):
    running, may_end = set(), threading.Semaphore(0)
    app.queue("ordered", ordered=True)

    @app.job(queue="q")
    def work(n):
        running.add(n)
        may_end.acquire(timeout=30)
        running.remove(n)

    jobs = work.enqueue_many({"n": n} for n in range(5))
    with app.worker(pool_size=5, polling_interval=60):
        wait_until(lambda: running == {0})
        app.queues.set("q", concurrency=3, reason="a backlog")
        wait_until(lambda: running == {0, 1, 2})
        app.queues.unset("q")
        may_end.release(3)
        wait_until(lambda: running == {3})
        assert app.jobs.get(jobs[4].id).phase == "parked"
        may_end.release(2)
    for name, limit in (("q", 0), ("q", "many"), ("q*", 2), ("-", 2), ("ordered", 2)):
        with pytest.raises((InvalidInput, Refused)):
            app.queues.set(name, concurrency=limit)
    with pytest.raises(Refused, match="no override"):
        app.queues.unset("q")


@pytest.mark.parametrize("queue", [None, "wide"])
def test_a_paused_name_stops_a_busy_worker_at_its_next_claim(app, queue, monkeypatch):
    monkeypatch.setattr(Exchange, "_poll_due_in", lambda self: 60)
    app.queue("wide", concurrency=None)
    app.worker().drain()
    app.job(lambda: None, name="mail", queue=queue).enqueue_many([{}] * 10)
    busy, other = (ByHand(app.jobs._store, ["mail"], worker_id=id) for id in (998, 999))
    assert busy.poll(1).claims and busy.trade([], 1).claims

    app.types.pause("mail")
    assert not other.poll(1).claims and not busy.trade([], 1).claims and not busy.poll(1).claims
    app.types.resume("mail")
    assert busy.poll(1).claims


def test_a_resume_is_not_missed_after_a_snooze_that_was_rolled_back(app, monkeypatch):
    work, worker = app.job(lambda: None, name="work"), ByHand(app.jobs._store, ["work"])
    work.options(queue="snoozing").enqueue()
    app.queues.pause("paused")
    (claim,) = worker.poll(1).claims
    snooze = Outcome(claim, "snoozed", Failure("Snooze", "snoozed"), pause=60, holds_lane=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(worker.claimer, "claim", lambda *_, **__: 1 / 0)
        worker.poll(1, [snooze])

    app.queues.resume("paused")
    job = work.options(queue="paused").enqueue()
    assert [claim.id for claim in worker.poll(1).claims] == [job.id]
