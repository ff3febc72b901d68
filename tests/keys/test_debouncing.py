"""Debounce keys, and a job that hands its own unique key over."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from sqlalchemy import select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from tests.support.exchanges import ByHand
from tests.support.tables import create_entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import DatabaseError, InvalidInput, JobFilter, Refused, current_job
from workhorse.model.attempts import Failure, Outcome
from workhorse.tables import schema

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
WAVES = int(os.environ.get("WORKHORSE_STORM_WAVES", 8))


def test_an_enqueue_merges_into_its_waiting_twin_which_keeps_its_time(app):
    one, other = (app.job(lambda n: None, name=name).options(debounce_key="k", delay="1h") for name in "ab")
    first = one.enqueue(1)
    due_at = app.jobs.get(first.id).perform_at
    with Session(app.engine) as session, session.begin():
        merged = [one.options(session=session, delay=0).enqueue(n) for n in (2, 3)]
    assert [(job.id, job.created) for job in merged] == [(first.id, False)] * 2 and other.enqueue(1).created
    assert (app.jobs.get(first.id).arguments, app.jobs.get(first.id).perform_at) == ({"n": 3}, due_at)
    with pytest.raises(InvalidInput, match="not both"):
        one.options(unique_key="k")


def test_a_running_twin_gets_one_successor_which_waits_through_its_retry(app):
    gate, ran = threading.Event(), []

    @app.job(retries=1)
    def recompute(n):
        ran.append(n)
        assert gate.wait(30) and (n > 1 or current_job().attempt == 2)

    debounced = recompute.options(debounce_key="k")
    with app.worker():
        first = debounced.enqueue(1)
        wait_until(lambda: ran)
        app.jobs.cancel(debounced.enqueue(2).id)
        successors = [debounced.enqueue(n) for n in (3, 4)]
        wait_for_state(app, app.job(lambda: None, name="later").options(delay=0.1).enqueue(), "succeeded")
        assert ran == [1] and [one.created for one in successors] == [True, False]
        gate.set()
        wait_for_state(app, successors[0], "succeeded")
    assert ran == [1, 1, 4]
    debounced.enqueue(5)
    with pytest.raises(Refused, match="debounce key"):
        app.jobs.reset(first.id)


@pytest.mark.databases("mariadb", "postgres")
def test_a_twin_that_an_open_transaction_has_changed_waits_and_holds_up_nothing_else(app):
    ran = []
    work = app.job(lambda n: ran.append(n), name="work")
    twin = work.options(queue="q", debounce_key="k").enqueue(1)
    with Session(app.engine) as session:
        work.options(queue="q", debounce_key="k", session=session).enqueue(2)
        with app.worker():
            wait_for_state(app, work.options(queue="other").enqueue(0), "succeeded")
            session.commit()
            wait_for_state(app, twin, "succeeded")
    assert ran == [0, 2]


def test_an_enqueue_merges_into_a_twin_that_waits_for_its_retry_after_a_successor_was_cancelled(app):
    debounced = app.job(lambda n: None, name="work", retries=1).options(debounce_key="k")
    first, by_hand = debounced.enqueue(1), ByHand(app.jobs._store, ["work"])
    (claim,) = by_hand.poll(1).claims
    app.jobs.cancel(debounced.enqueue(2).id)
    by_hand.poll(0, [Outcome(claim, "failed", Failure("Error", "as planned"), pause=60)])
    assert debounced.enqueue(3).id == first.id and app.jobs.get(first.id).arguments == {"n": 3}


def test_a_jobs_merge_outlasts_its_sessions_rollback(app):
    debounced = app.job(lambda n: None, name="work").options(debounce_key="k", delay="1h")
    twin = debounced.enqueue(1)
    app.job(lambda: (debounced.enqueue(2), current_job().session.rollback()), name="parent").enqueue()
    app.worker().drain()
    assert app.jobs.get(twin.id).arguments == {"n": 2}


@pytest.mark.parametrize("transaction", [True, False])
def test_a_job_hands_its_own_unique_key_to_one_successor(app, transaction):
    receipts = []

    @app.job(transaction=transaction)
    def poll(n):
        if n < 3:
            receipts.extend(poll.options(unique_key="k", delay=3_600 * (n == 2)).enqueue(n + 1) for _ in range(2))

    poll.options(unique_key="k").enqueue(1)
    with app.worker():
        wait_until(lambda: app.jobs.count(state="succeeded") == 2)
    assert [one.created for one in receipts] == [True, False] * 2
    assert poll.options(unique_key="k").enqueue(0).id == receipts[-1].id


def test_a_running_job_keeps_its_key_when_its_successor_is_cancelled_or_deleted(app):
    receipts, keyed = [], {"unique_key": "k", "delay": "1h"}

    @app.job(transaction=False)
    def poll():
        for remove in (app.jobs.cancel, app.jobs.delete):
            successor = poll.options(**keyed).enqueue()
            remove(successor.id)
            with ThreadPoolExecutor(1) as outsider:
                receipts.append((successor.created, outsider.submit(poll.options(**keyed).enqueue).result().id))

    first = poll.options(unique_key="k").enqueue()
    app.worker().drain()
    assert receipts == [(True, first.id)] * 2 and poll.options(**keyed).enqueue().created


@pytest.mark.databases("mariadb", "postgres")
@pytest.mark.parametrize("is_due", [True, False], ids=["parked", "becoming due"])
def test_a_wide_queue_goes_on_past_a_twin_that_an_open_transaction_has_changed(app, is_due):
    app.queue("q", concurrency=3)
    work = app.job(lambda: None, name="work").options(queue="q")
    twin = work.options(debounce_key="k", delay=0 if is_due else 0.001).enqueue()
    with Session(app.engine) as session:
        work.options(debounce_key="k", session=session).enqueue()
        with app.worker():
            wait_for_state(app, work.enqueue(), "succeeded")
            assert app.jobs.get(twin.id).state == "waiting"
            session.commit()
            wait_for_state(app, twin, "succeeded")


@pytest.mark.databases("postgres")
def test_a_storm_from_old_snapshots_misses_nothing_either(app):
    test_in_a_storm_each_change_is_seen_and_no_runs_overlap(app, "REPEATABLE READ")


def test_in_a_storm_each_change_is_seen_and_no_runs_overlap(app, isolation=None):
    create_entries(app.engine)
    engine = app.engine.execution_options(isolation_level=isolation) if isolation else app.engine
    seen, alone = set(), threading.Lock()

    @app.job
    def recompute():
        assert alone.acquire(blocking=False)
        seen.update(written(app.engine))
        alone.release()

    def change(n):
        try:
            with engine.begin() as connection:
                write(connection, n)
                connection.execute(select(schema.jobs.c.id)).all()  # Its snapshot is older than its enqueue.
                recompute.options(debounce_key="k", session=connection).enqueue()
        except (DBAPIError, DatabaseError):
            assert isolation  # At this level, an application must repeat a transaction that has lost a race.
            change(n)

    with app.worker(), app.worker(), ThreadPoolExecutor(4) as pool:
        for wave in range(0, 4 * WAVES, 4):
            list(pool.map(change, range(wave, wave + 4)))
            wait_until(lambda: len(seen) == wave + 4)  # noqa: B023
    assert app.jobs.count(state="failed") == 0


@pytest.mark.databases("sqlite")
def test_a_drain_runs_the_successor_of_a_long_twin(app):
    @app.job(transaction=False)
    def recompute(is_first):
        if is_first:
            successor = recompute.options(debounce_key="k", perform_at=LONG_AGO).enqueue(False)
            wait_for_state(app, marker.options(delay=0.001).enqueue(), "succeeded")
            assert app.jobs.get(successor.id).state == "waiting"

    marker = app.job(lambda: None, name="marker")
    recompute.options(debounce_key="k").enqueue(True)
    app.worker().drain()
    assert app.jobs.count(name="recompute", state="succeeded") == 2


@pytest.mark.databases("sqlite")
def test_a_bulk_reset_takes_only_the_latest_job_of_a_key(app):
    debounced = app.job(lambda: None, name="work").options(debounce_key="k")
    jobs = [app.jobs.cancel(debounced.enqueue().id) for _ in range(2)]
    assert app.jobs.apply("reset", JobFilter())[:2] == (1, 1)
    assert [app.jobs.get(job.id).state for job in jobs] == ["cancelled", "waiting"]
