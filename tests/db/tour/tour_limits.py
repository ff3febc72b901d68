"""The tour's part for snoozes, overrides, rates, debounce keys and batches."""

from unittest.mock import patch

from tests.support.exchanges import ByHand
from workhorse.batches import batch_rows
from workhorse.core import attempt_rows, job_queries, survey, timers
from workhorse.core.enqueue import NewJob, NewJobsWithMeta
from workhorse.keys import debouncing
from workhorse.limits import budgets
from workhorse.model.attempts import Notes, Outcome
from workhorse.model.options import JobOptions
from workhorse.testing import time_travel

HOUR = 3_600_000_000


def use_limits(tour):
    app, store = tour.app, tour.store
    job = app.job(lambda: None, name="limited")
    for part in (_hold, _keep_a_rate, _debounce, _hand_a_key_over, _extend_deadlines, _fill_batches):
        part(app, store, job, ByHand(store, ["limited"]))
    assert store.write(lambda conn: NewJobsWithMeta("limited", JobOptions(), ["{}", None]).insert(conn, ["{}"] * 2))


def _succeed(by_hand, claims):
    by_hand.poll(0, [Outcome(one, "succeeded", result='{"result":1}') for one in claims])


def _hold(app, store, job, by_hand):
    job.enqueue(), job.options(queue="held").enqueue()
    claims = by_hand.poll(2).claims
    by_hand.poll(0, [Outcome(one, "snoozed", pause=60, holds_lane=True) for one in claims])
    store.write(attempt_rows.forget, claims[0])
    store.write(time_travel.skip, HOUR)
    by_hand.poll(0)
    app.types.pause("limited"), app.types.resume("limited")
    _succeed(by_hand, by_hand.poll(2).claims)


def _keep_a_rate(app, store, job, by_hand):
    app.queues.set("api", concurrency=None, rate="1/h")
    job.options(queue="api").enqueue_many([{}] * 2)
    _succeed(by_hand, by_hand.poll(2).claims)
    assert store.read(budgets.throttled, ["api"]) and app.queues.get("api")
    store.write(time_travel.skip, HOUR)
    _succeed(by_hand, by_hand.poll(2).claims)
    store.write(time_travel.skip, HOUR)
    by_hand.poll(0)
    app.queues.unset("api")


def _debounce(app, store, job, by_hand):
    debounced = job.options(debounce_key="key")
    first, _ = debounced.enqueue(), debounced.enqueue()
    claims, successor = by_hand.poll(1).claims, debounced.enqueue()
    store.write(time_travel.skip, HOUR)
    assert not by_hand.poll(1).claims and store.read(job_queries.stored_arguments, successor.id)
    app.jobs.list(state="waiting", after=app.jobs.get(successor.id))
    _succeed(by_hand, claims)
    assert by_hand.poll(0).left_ready
    app.jobs.delete(first.id), app.jobs.delete(successor.id)


def _hand_a_key_over(app, store, job, by_hand):
    keyed = job.options(unique_key="handed", delay="1h")
    first = keyed.enqueue()
    (successor,) = store.write(NewJob(first.name, JobOptions(unique_key="handed", waits_for=first.id)).insert, ["{}"])
    app.jobs.cancel(successor.id)
    assert keyed.enqueue().id == first.id
    (beside,) = store.write(NewJob("another name", JobOptions(unique_key="handed")).insert, ["{}"])
    app.jobs.delete(beside.id), app.jobs.delete(successor.id), app.jobs.delete(first.id)


def _extend_deadlines(app, store, job, by_hand):
    far = app.reports.now().replace(year=2100, day=1)
    for key in ("unique_key", "debounce_key"):
        for times in ({"expires_after": 60}, {"expires_after": 90, "delay": 1}, {"expires_at": far}, {}):
            job.options(**{key: "lasting"}, **times).enqueue()
    assert store.read(debouncing.holder, "limited", "lasting")
    job.options(queue="less urgent", priority=1).enqueue(), job.options(debounce_key="due", delay=1).enqueue()
    assert store.write(timers._first_free_shared, "due", 2**62)
    with patch.object(survey, "_FRONT", 1):  # It looks past each first job, as if that were locked.
        by_hand.poll(0)
        store.read(by_hand.claimer.surveyor.survey, range(2**62))
    store.write(time_travel.skip, HOUR)
    claims = by_hand.poll(9).claims
    _succeed(by_hand, claims)
    app.jobs.reset(claims[0].id), app.jobs.cancel(claims[0].id)
    by_hand.poll(0, [Outcome(one, "succeeded", notes=Notes("a line"), committed=True) for one in claims])


def _fill_batches(app, store, job, by_hand):
    with app.batch(then=job.call(), description="all") as batch:
        job.enqueue()
    store.read(batch_rows.refuse_if_over, batch.id)
    assert app.batches.list(unfinished=True) and not store.read(batch_rows.listing, 1, only="held")
    _succeed(by_hand, by_hand.poll(1).claims)
    store.write(batch_rows.end_if_complete, store.read(batch_rows.complete))
    assert app.batches.get(batch.id).results() and store.read(batch_rows.in_use, [batch.id])
    app.jobs.delete(app.jobs.rerun(app.batches.get(batch.id).then_id).rerun_of)
    app.batches.cancel(batch.id)
    for id in (app.batches.get(batch.id).then_id, *(one.id for one in app.jobs.list(batch=batch.id))):
        app.jobs.delete(id)
    with app.batch() as batch:
        member = job.enqueue()
    store.write(batch_rows.mark_cancelled, batch.id, "someone")
    assert store.read(batch_rows.missed) == {"someone": [member.id]}
    store.write(batch_rows.prune_empty, 0)
    store.write(lambda conn: batch_rows.take_back(conn, batch.id, [member.id], is_new=True))  # It is not being filled.
    filling = store.write(lambda conn: batch_rows.begin(conn, None, None, goes_on=False, id=batch.id + 100))
    store.write(lambda conn: batch_rows.take_back(conn, filling, [member.id], is_new=True))
    store.write(lambda conn: batch_rows.take_back(conn, batch.id, [member.id], is_new=False))
