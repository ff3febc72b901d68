"""The statements of Celery's result backend, and of an attempt's ending."""

import importlib.util
from functools import partial

from tests.support.exchanges import ByHand
from workhorse import Workhorse
from workhorse.model.attempts import Failure, Outcome, Sequel
from workhorse.model.options import JobOptions


def keep_states(tour):
    if not importlib.util.find_spec("celery"):
        return
    from celery import Celery

    from workhorse.celery import install, state_rows
    from workhorse.celery.endings import Ending, Sent

    app, store = Workhorse(), tour.store  # The tour's own application must not get Celery's tasks and schedules.
    app._connected = tour.app._connect()
    install(app, celery := Celery(set_as_current=False, fixups=[]))
    app.route("retried", queue=None)
    id = app.jobs.get(celery.send_task("retried", task_id="task").id).id
    by_hand = ByHand(store, ["retried"])
    (claim,) = by_hand.poll(1).claims
    ending = Ending(states={"task": "{}"}, retry=Sent("retried", "task", "{}", JobOptions(queue="moved", retries=2)))
    ending.steps = [Sent("next", "step", "{}", JobOptions())]
    sequel = Sequel(partial(ending.write, claim=claim), makes_jobs=True)
    by_hand.poll(0, [Outcome(claim, "failed", Failure("Retry", "as planned"), pause=60, sequel=sequel)])
    assert app.jobs.get(id).queue == "moved" and store.read(state_rows.read, "task", "task") == "{}"
    store.write(partial(state_rows.rewrite_job, is_moved=False), id, "retried", "{}", JobOptions())
    app.jobs.cancel(id)
    assert store.write(state_rows.remove_old, 2**62, "task", "a") is None
    store.write(state_rows.forget, "task")
    assert store.read(state_rows.job_of, "task") is None and store.read(state_rows.read, "task", "task") is None
    app.jobs.delete(id), app.jobs.delete("step")
