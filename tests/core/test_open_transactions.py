"""On a server, nothing of ours waits for a user's transaction, however empty the tables are."""

import contextlib

import pytest

from tests.db.tour.tour import FAILURE, LONG_AGO, UNDISTURBED_JOB
from tests.support.exchanges import ByHand
from workhorse import JobFilter
from workhorse.batches import batch_rows
from workhorse.batches.closer import Closer
from workhorse.core import exchange, survey, timers
from workhorse.db.database import Database
from workhorse.model.attempts import Notes, Outcome
from workhorse.model.times import SECOND
from workhorse.testing import time_travel
from workhorse.transactions.job_transaction import JobTransaction

pytestmark = pytest.mark.databases("mariadb", "postgres", "external")

KINDS = [{}, {"queue": "q"}, {"queue": "other", "priority": -1}, {"delay": 60}, {"perform_at": LONG_AGO}]
KINDS += [{"expires_at": LONG_AGO}]


@pytest.mark.parametrize("count", [1, 2, 5, 1_000])
def test_no_statement_waits_for_an_uncommitted_enqueue(app, monkeypatch, count):
    work, store = app.job(lambda: None, name="work"), app.jobs._store
    exchange = ByHand(store, ["work"])
    # A lock wait that runs out is normally repeated. Here it is the failure.
    monkeypatch.setattr(Database, "translated", lambda _, error: AssertionError(error))
    few = min(count, 5)

    with app.engine.connect() as caller:

        def leave_open():
            """Uncommitted rows lie before, between and behind those that the worker wants."""
            for options in KINDS:
                work.options(session=caller, **options).enqueue()
            work.options(session=caller, unique_key=f"open {app.jobs.count()}").enqueue()
            work.options(session=caller, queue="q").enqueue_many([{}] * 2)

        work.options(session=caller, queue="q").enqueue()
        for number in range(few):
            work.options(queue=f"q{number}", unique_key=f"key {number}").enqueue()
        first = exchange.poll(few).claims
        assert len(first) == few
        with contextlib.closing(JobTransaction(store, None, UNDISTURBED_JOB)) as transaction:
            transaction.commit_with_success(first[0])
        exchange.poll(0, [Outcome(one, "failed", FAILURE) for one in first[1:]])
        assert app.jobs.apply("delete", JobFilter()).changed == few

        for options in KINDS if count == few else KINDS[:2]:
            work.options(**options).enqueue_many([{}] * count)
            leave_open()
        app.queues.pause("q"), app.queues.resume("q")
        plain = [one for one in exchange.poll(count).claims if one.queue is None]
        exchange.trade([Outcome(one, "succeeded") for one in plain], few)
        noted = exchange.poll(few).claims
        exchange.poll(1, [Outcome(one, "succeeded", notes=Notes("a line")) for one in noted])
        for verb, states in [("fail", "started"), ("cancel", "waiting"), ("reset", "finished"), ("delete", "waiting")]:
            assert app.jobs.apply(verb, JobFilter.parse(f"state:{states}")).changed
        assert app.jobs.count() == 0


# How the jobs that an open transaction has changed stand in the way, by their options.
IN_THE_WAY = {
    "falling due": lambda n: {"delay": 10},
    "ready and urgent": lambda n: {"priority": -1 - n % 2},
    "in one queue": lambda n: {"queue": "theirs", "priority": -1},
    "in many queues": lambda n: {"queue": f"theirs {n}", "priority": -1},
}


@pytest.mark.parametrize("key", ["debounce_key", "unique_key"])
@pytest.mark.parametrize("way", IN_THE_WAY)
def test_any_number_of_twins_that_an_open_transaction_has_changed_hold_up_no_other_job(app, monkeypatch, key, way):
    for module, page in ((timers, "BATCH"), (exchange, "_NUDGES_PER_EXCHANGE"), (survey, "_FRONT")):
        monkeypatch.setattr(module, page, 5)
    monkeypatch.setattr(Database, "translated", lambda _, error: AssertionError(error))
    work, store = app.job(lambda: None, name="work"), app.jobs._store
    by_hand = ByHand(store, ["work"])

    def touch(session, **more):
        options = ({key: str(n), "expires_after": 600, "session": session} | IN_THE_WAY[way](n) for n in range(12))
        return {work.options(**one | more).enqueue().id for one in options}

    def run_all():
        ran, claims = set(), []
        for _ in range(16):
            claims = by_hand.poll(20, [Outcome(one, "succeeded") for one in claims]).claims
            ran |= {one.id for one in claims}
        return ran

    twins = touch(None)
    others = [{}, {"queue": "mail"}, {"delay": 40}, {"delay": 40, "debounce_key": "free"}]
    others = {work.options(**options).enqueue().id for options in others}
    store.write(time_travel.skip, 45 * SECOND)
    with app.engine.connect() as caller:
        assert touch(caller, expires_after=None) == twins
        assert run_all() == others
        caller.commit()
    assert run_all() == twins


def test_nor_do_they_keep_other_jobs_from_expiring(app, monkeypatch):
    monkeypatch.setattr(timers, "BATCH", 5)
    work, by_hand = app.job(lambda: None, name="work"), ByHand(app.jobs._store, ["work"])
    for n in range(6):
        work.options(debounce_key=str(n), expires_at=LONG_AGO).enqueue()
    other = work.options(expires_at=LONG_AGO.replace(year=2021)).enqueue()
    with app.engine.connect() as caller:
        for n in range(6):
            work.options(debounce_key=str(n), session=caller).enqueue()
        assert by_hand.poll(0).expired == [other.id]
        caller.commit()
    assert len(by_hand.poll(10).claims) == 6


def test_nor_does_a_worker_wait_to_cancel_such_a_twin_with_its_batch(app, monkeypatch):
    monkeypatch.setattr(Database, "translated", lambda _, error: AssertionError(error))
    store, keyed = app.jobs._store, app.job(lambda: None, name="work").options(unique_key="k", expires_after=600)
    with app.batch() as batch:
        member = keyed.enqueue()
    store.write(batch_rows.mark_cancelled, batch.id, "someone")
    with app.engine.begin() as caller:
        assert keyed.options(session=caller).enqueue().id == member.id
        Closer(store).close_complete()
    Closer(store).close_complete()
    assert app.batches.get(batch.id).state == "cancelled"


def test_nor_does_it_wait_to_refuse_an_attempt_of_a_twin_that_was_reset(app, monkeypatch):
    monkeypatch.setattr(Database, "translated", lambda _, error: AssertionError(error))
    debounced, by_hand = app.job(lambda: None, name="work").options(debounce_key="k"), ByHand(app.jobs._store, ["work"])
    twin = debounced.enqueue()
    (claim,) = by_hand.poll(1).claims
    app.jobs.reset(twin.id, force=True)
    with app.engine.begin() as caller:
        assert debounced.options(session=caller).enqueue().id == twin.id
        assert by_hand.poll(1, [Outcome(claim, "failed", FAILURE)]).verdicts == {claim.key: "refused"}
