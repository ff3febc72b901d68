"""A rate against a plain bucket of tokens, under random waits, pauses and retries, with three workers."""

import random

import pytest
from sqlalchemy import update

from tests.core.model_run import START, clock, with_own_clock
from tests.core.plain_model import Bucket
from tests.support.exchanges import ByHand
from workhorse.core.queues import queue_settings
from workhorse.model.attempts import Failure, Outcome
from workhorse.model.queues import QueueRule
from workhorse.model.times import SECOND

FAILURE = Failure("Error", "as planned")


@pytest.mark.parametrize("burst", [1, 3])
def test_exactly_as_many_start_as_the_bucket_allows(app, burst):
    store, dice, bucket, now = with_own_clock(app, {}), random.Random(burst), Bucket(SECOND, burst), START
    rules = {"api": QueueRule(10, rate="1/s", burst=burst)}
    store.write(lambda conn: queue_settings.declare(conn, rules, ["work"], rewrite=True))
    app.job(lambda: None, name="work", retries=99).options(queue="api").enqueue_many([{}] * 99)
    workers, is_paused = [ByHand(store, ["work"], worker_id=n) for n in range(3)], False
    for _ in range(40):
        waited, wanted, worker = (
            dice.choice([0, 3, 5, 10, 14, 60]) * SECOND // 10,
            dice.randrange(4),
            dice.choice(workers),
        )
        now += waited
        store.write(lambda conn, moment: conn.execute(update(clock).values(moment=moment)), now)
        if dice.random() < (0.5 if is_paused else 0.1):
            (app.queues.resume if is_paused else app.queues.pause)("api")
            is_paused = not is_paused
        claims = worker.poll(wanted).claims
        assert len(claims) == bucket.take(0 if is_paused else wanted, waited)
        worker.poll(0, [Outcome(one, *dice.choice([("succeeded",), ("failed", FAILURE)])) for one in claims])
