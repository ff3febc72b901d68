"""The statements of Celery's result backend, and of an attempt's ending."""

import importlib.util
from functools import partial

from tests.support.exchanges import ByHand
from workhorse.model.attempts import Failure, Outcome, Sequel
from workhorse.model.options import JobOptions


def keep_states(tour):
    if not importlib.util.find_spec("celery"):
        return
    from workhorse.celery import state_rows
    from workhorse.celery.endings import Ending, Sent

    app, store = tour.app, tour.store
    id = app.job(lambda: None, name="retried").options(public_id="task", retries=2).enqueue().id
    by_hand = ByHand(store, ["retried"])
    (claim,) = by_hand.poll(1).claims
    ending = Ending(states={"task": "{}"}, retry=Sent("retried", "task", "{}", JobOptions(queue="moved", retries=2)))
    sequel = Sequel(partial(ending.write, claim=claim), makes_jobs=False)
    by_hand.poll(0, [Outcome(claim, "failed", Failure("Retry", "as planned"), pause=60, sequel=sequel)])
    assert app.jobs.get(id).queue == "moved" and store.read(state_rows.read, "task", "task") == "{}"
    store.write(partial(state_rows.rewrite_job, is_moved=False), id, "retried", "{}", JobOptions())
    app.jobs.cancel(id)
    assert store.write(state_rows.remove_old, 2**62, "task", "") is None
    store.write(state_rows.forget, "task")
    assert store.read(state_rows.job_of, "task") is None and store.read(state_rows.read, "task", "task") is None
    app.jobs.delete(id)
