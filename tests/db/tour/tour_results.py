"""The statements of those who wait for a job, and of a sandbox."""

from tests.db.tour.tour_celery import keep_states
from tests.support.exchanges import ByHand
from workhorse import JobFilter
from workhorse.core.enqueue import NewJob
from workhorse.model.attempts import Outcome
from workhorse.model.options import JobOptions
from workhorse.results import endings
from workhorse.testing import time_travel


def wait_for_results(tour):
    app, store = tour.app, tour.store
    id = app.job(lambda: None, name="awaited").enqueue().id
    assert store.read(endings.unfinished, [id]) == {id} and store.read(endings.queue_of, id) is None
    by_hand = ByHand(store, ["awaited"])
    by_hand.poll(0, [Outcome(*by_hand.poll(1).claims, "succeeded", result='{"result":1}')])
    assert store.read(endings.standings, [id])[id].result and app.jobs.get(id).result == 1
    app.jobs.reset(id)
    store.write(time_travel.put_back, *by_hand.poll(1).claims)
    store.write(time_travel.skip, 1)
    app.jobs.cancel(id)
    assert store.read(endings.standings, [id])[id].failed
    app.jobs.delete(id)
    for one in app.job(lambda: None, name="public", result=True).enqueue_many([{}, {}]):
        assert app.jobs.delete(app.jobs.rerun(one.public_id, {}).public_id).rerun_of == one.id
    assert store.write(NewJob("public", JobOptions(is_public=True)).insert, ["{}"])[0].public_id
    app.jobs.apply("delete", JobFilter(name="public", states=("waiting", "finished")))
    keep_states(tour)
