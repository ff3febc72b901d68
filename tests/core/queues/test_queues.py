import threading
from collections import Counter

import pytest
from sqlalchemy import text

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Workhorse, current_job
from workhorse.core import transitions
from workhorse.core.polls import PollClock
from workhorse.core.queues import nudges
from workhorse.model.attempts import Failure, Outcome
from workhorse.worker import duties


def test_a_limit_is_reached_and_never_passed(app):
    app.queue("mail", concurrency=3)
    lock, running, peaks = threading.Lock(), Counter(), Counter()
    three_at_once = threading.Barrier(3)

    @app.job
    def work():
        queue = current_job().queue
        with lock:
            running[queue] += 1
            peaks[queue] = max(peaks[queue], running[queue])
        if queue == "mail":
            three_at_once.wait(30)
        with lock:
            running[queue] -= 1

    for queue in ("mail", "serial"):
        work.options(queue=queue).enqueue_many([{}] * 30)
    with app.worker(), app.worker():
        wait_until(lambda: app.jobs.count(state="succeeded") == 60)
    assert peaks == {"mail": 3, "serial": 1}


@pytest.fixture
def failing(app):
    """Job "a" fails while "a" is in `failing.labels`."""

    def work(label):
        job.ran.append(label)
        if label in job.labels:
            raise RuntimeError(label)

    job = app.job(work, name="work", queue="customer-7")
    job.ran, job.labels = [], {"a"}
    return job


def test_a_retrying_or_failed_job_does_not_hold_a_plain_queue(app, failing):
    failing.options(retries=1).enqueue("a"), failing.enqueue("a"), failing.enqueue("b")
    app.worker(retry_delay="1h").drain()
    assert failing.ran == ["a", "a", "b"]


@pytest.mark.parametrize("remedy", ["reset", "cancel", "delete"])
def test_an_ordered_queue_waits_behind_a_failure(app, failing, remedy):
    app.queue("customer-*", ordered=True)
    first, second = failing.options(retries=2).enqueue("a"), failing.enqueue("b")
    with app.worker():
        wait_for_state(app, first, "failed")
    failing.options(priority=-1).enqueue("urgent")
    app.worker().drain()
    assert failing.ran == ["a"] * 3
    assert f"held by #{first.id}" in app.jobs.detail(second.id).explanation

    failing.labels.clear()
    getattr(app.jobs, remedy)(first.id)
    app.worker().drain()
    assert failing.ran[3:] == ["a"] * (remedy == "reset") + ["urgent", "b"]


def test_a_pause_lets_the_running_job_finish_and_starts_no_other(app):
    release = threading.Event()
    hold = app.job(lambda: release.wait(30), name="hold", queue="q")
    first, second = hold.enqueue_many([{}, {}])
    with app.worker():
        wait_for_state(app, first, "started")
        app.queues.pause("q", "maintenance")
        release.set()
        wait_for_state(app, hold.options(queue=None).enqueue(), "succeeded")
        wait_for_state(app, first, "succeeded")
        app.worker().drain()
        assert "maintenance" in app.jobs.detail(second.id).explanation
        app.queues.resume("q")
        wait_for_state(app, second, "succeeded")
    assert [action.action for action in app.reports.actions()] == ["resume", "pause"]


def test_names_are_compared_exactly(app):
    names = ["mail", "Mail", "mail ", "maíl", "ma%l", "m'\"\\{,}", "😀", "😁"]
    noop = app.job(lambda: None, name="noop")
    for name in names:
        noop.options(queue=name, unique_key=name).enqueue()
    app.queues.pause("mail"), app.queues.pause("😀")
    assert [queue.name for queue in app.queues.list()] == ["-", *sorted(names)]
    app.worker().drain()
    assert sorted(job.queue for job in app.jobs.list(state="waiting")) == ["mail", "😀"]
    assert [app.jobs.count(queue=name) for name in names] == [1] * len(names)


def test_a_rule_goes_with_its_declaration_but_not_with_another_app(app, url):
    app.job(lambda: None, name="noop")
    app.queue("mail", concurrency=8)
    app.worker().drain()
    for job_name, expected in (("unrelated", 8), ("noop", 1)):
        other = Workhorse(url)
        other.job(lambda: None, name=job_name)
        other.worker().drain()
        other.close()
        assert app.queues.get("mail").concurrency == expected


def test_many_jobs_that_become_due_at_once_keep_their_order(app):
    ran = []
    note = app.job(lambda n: ran.append(n), name="note", queue="q")
    # The last to become due is the first in line.
    note.options(delay=0.002).enqueue_many({"n": 1} for _ in range(2_500))
    app.jobs.get(note.options(delay=0.003, priority=-1).enqueue(0).id)
    due_at = max(job.perform_at for job in app.jobs.list(limit=1))
    wait_until(lambda: app.reports.now() > due_at)
    with app.worker():
        wait_until(lambda: ran)
    assert ran[0] == 0


def test_the_sweep_finds_a_queue_that_was_changed_by_hand(app, monkeypatch):
    monkeypatch.setattr(duties, "_TIDY_EVERY", 0.1)
    job = app.job(lambda: None, name="noop", queue="q").enqueue()
    with app.engine.begin() as connection:
        connection.execute(text("DELETE FROM workhorse_nudges"))
    with app.worker():
        wait_for_state(app, job, "succeeded")


@pytest.mark.databases("sqlite")
def test_bad_declarations(app):
    for name, options in [("-", {}), (" ", {}), ("q", {"concurrency": 0}), ("q" * 191, {})]:
        with pytest.raises(InvalidInput):
            app.queue(name, **options)


@pytest.mark.databases("mariadb", "postgres")
def test_a_slot_is_not_given_away_while_an_enqueue_holds_the_job_that_still_has_it(app):
    noop, store = app.job(lambda: None, name="noop", queue="q"), app.jobs._store
    first, second = noop.options(debounce_key="k").enqueue(), noop.enqueue()
    worker = ByHand(store, {"noop"})
    (claim,) = worker.poll(1).claims

    def retry_while_another_settles_the_queue(conn):
        conn.run(transitions.retry, ids=[first.id], fence=claim.number, pause=10**9, kind=None, message=None)
        nudges.add(conn, ["q"])

    store.write(retry_while_another_settles_the_queue)
    with app.engine.begin() as connection:
        assert not noop.options(debounce_key="k", session=connection).enqueue().created
        assert worker.poll(1).claims == []
    assert [one.id for one in worker.poll(1).claims] == [second.id]


@pytest.mark.parametrize("ordered", [True, False])
def test_the_exchange_that_writes_a_failure_starts_no_further_job_of_a_wide_ordered_queue(app, ordered, monkeypatch):
    monkeypatch.setattr(PollClock, "due_in", lambda *_: 60)
    app.queue("wide", concurrency=10, ordered=ordered)
    app.worker().drain()
    app.job(lambda: None, name="work", queue="wide").enqueue_many([{}] * 10)
    worker = ByHand(app._connect().store, ["work"])
    (first,) = worker.poll(1).claims
    reply = worker.trade([Outcome(first, "failed", Failure("Oops", "no"))], 1)
    assert len(reply.claims) == (0 if ordered else 1)
