"""Jobs arrive faster than they are done."""

import contextlib
import threading
import time

import pytest

from tests.support.waiting import wait_until
from workhorse.problems.trends import Meter

pytestmark = pytest.mark.databases("sqlite")


@contextlib.contextmanager
def flood(app, queue, *, every, takes):
    """Enqueues a job at each interval. It keeps to the clock, so that a busy machine does not thin the flood."""
    job, is_over = app.job(lambda: time.sleep(takes), name="send_mail", queue=queue), threading.Event()

    def produce():
        began, sent = time.monotonic(), 0
        while not is_over.wait(every):
            sent += len(job.enqueue_many([{}] * (int((time.monotonic() - began) / every) - sent)))

    producer = threading.Thread(target=produce)
    producer.start()
    try:
        yield
    finally:
        is_over.set()
        producer.join()


def test_a_limit_is_the_cause_and_plus_ends_the_backlog(app, on_call):
    app.queue("mail", max_wait=1.5)
    with flood(app, "mail", every=0.25, takes=0.35), app.worker():
        wait_until(lambda: app.jobs.count(state="waiting") > 8)  # At the very edge, the problem comes and goes.
        operator = on_call()
        operator.reads("queue mail is", "grows", "out a minute", "limit of 1 is the cause, not the pool", "+ raise")
        operator.press("+")
        operator.reads("End its serial order?")
        operator.press("y")
        operator.wait_until(lambda: app.queues.get("mail").concurrency == 2)
        operator.reads("done in about", gone="is the cause")


def test_a_limit_that_the_pool_cannot_serve_is_not_said_to_be_enough(app, on_call):
    app.queue("mail", max_wait=1)
    with flood(app, "mail", every=0.1, takes=0.35), app.worker(pool_size=2):
        operator = on_call()
        said = operator.reads("limit of 1 is the cause", "have 2 slots, so start more workers")
        operator.press("3")
        operator.reads("growing")
    assert "should do" not in said


def test_the_pool_is_the_cause(app, on_call):
    app.queue("mail", concurrency=10, max_wait=1)
    with flood(app, "mail", every=0.1, takes=0.5), app.worker(pool_size=2):
        said = on_call().reads("grows", "pool of 2 is the cause", "2 x send_mail", "Start more workers")
    assert "+ raise" not in said and "pause" not in said  # Neither would help.


def test_a_young_flood_is_not_taken_for_a_shrinking_backlog(app):
    with flood(app, "mail", every=0.1, takes=0.25), app.worker():
        wait_until(lambda: app.jobs.count(state="waiting") > 12)
        rates = app.jobs._store.read(lambda conn: Meter(conn, app.reports.now()).rates("mail", 900, None))
    assert rates.arriving > rates.leaving > 0
