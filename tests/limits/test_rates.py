"""Rate limits. Starts are compared by the database's own times, so a slow machine cannot fail these."""

import itertools
from functools import partial

import pytest

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Workhorse
from workhorse.core.queues import queue_settings
from workhorse.limits.rates import checked_rate, interval_of
from workhorse.model.attempts import Outcome
from workhorse.model.queues import QueueRule


def states(app, queue):
    return [job.state for job in reversed(app.jobs.list()) if job.queue == queue]


def test_each_queue_of_a_pattern_starts_its_burst_and_retries_count(app):
    app.queue("api-*", concurrency=None, rate="1/h", burst=3)
    work, fail = app.job(lambda: None, name="work"), app.job(lambda: 1 / 0, name="fail", retries=9, retry_delay=0)
    work.options(queue="api-a").enqueue_many([{}] * 5)
    failing = fail.options(queue="api-b").enqueue()
    app.worker().drain()
    assert states(app, "api-a") == ["succeeded"] * 3 + ["waiting"] * 2 and app.jobs.get(failing.id).attempt == 3
    app.queues.set("api-a", rate=None)
    app.worker().drain()
    assert states(app, "api-a") == ["succeeded"] * 5


def test_a_deploy_that_lifts_a_rate_frees_the_queue_at_once(app):
    store, by_hand = app.jobs._store, ByHand(app.jobs._store, ["work"])
    app.job(lambda: None, name="work").options(queue="api").enqueue_many([{}] * 2)
    for rule in (QueueRule(rate="1/h"), QueueRule()):
        store.write(partial(queue_settings.declare, rewrite=True), {"api": rule}, ["work"])
        (claim,) = by_hand.poll(2).claims
        by_hand.poll(0, [Outcome(claim, "succeeded")])


def test_starts_are_spread_across_workers(app):
    app.queue("api", concurrency=8, rate="50/s")
    last = app.job(lambda: None, name="work").options(queue="api").enqueue_many([{}] * 30)[-1]
    with app.worker(), app.worker():
        wait_for_state(app, last, "succeeded")
    starts = sorted(job.started_at for job in app.jobs.list() if job.started_at)
    for (i, first), (j, later) in itertools.combinations(enumerate(starts), 2):
        assert j - i <= 50 * (later - first).total_seconds() + 4


def test_jobs_that_were_let_through_and_not_started_save_up_nothing(app):
    app.queue("api", concurrency=None, rate="5/s", burst=2)
    app.job(lambda: None, name="work").options(queue="api").enqueue_many([{}] * 9)
    app.worker(queues=["other"]).drain()
    by_hand, began = ByHand(app.jobs._store, ["work"]), app.reports.now()
    wait_until(lambda: by_hand.poll(0) and (app.reports.now() - began).total_seconds() > 0.7)
    assert len(by_hand.poll(9).claims) == 2


@pytest.mark.parametrize("text", ["20/s", " 20 / s ", "20/1s", "20 per second", "1200/min", "6000/5m"])
def test_a_rate_as_people_write_it(text):
    assert interval_of(checked_rate(text)) == 50_000


@pytest.mark.parametrize("rate", [20, "20", "0/s", "-1/s", "1.5/s", "5/0s", "5/M", "5/month", "1/s/s", "99999/s", ""])
def test_a_malformed_rate_is_named(rate):
    with pytest.raises(InvalidInput, match="rate must be"):
        Workhorse().queue("api", rate=rate)


def test_a_burst_needs_a_rate():
    with pytest.raises(InvalidInput, match="burst goes with a rate"):
        Workhorse().queue("api", burst=5)
