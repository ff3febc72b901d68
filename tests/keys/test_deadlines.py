"""An enqueue that meets a waiting twin is followed by a run, whatever the twin's deadline was."""

from datetime import timedelta

import pytest

from tests.db.tour.tour import FAILURE
from tests.support.exchanges import ByHand
from workhorse import current_job
from workhorse.model.attempts import Outcome
from workhorse.model.times import SECOND
from workhorse.testing import time_travel

both_keys = pytest.mark.parametrize("key", ["debounce_key", "unique_key"])


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(app, ran):
    return app.job(lambda change: ran.append(change), name="work")


def skip(app, seconds):
    app.jobs._store.write(time_travel.skip, seconds * SECOND)


@both_keys
def test_a_twin_past_its_deadline_does_not_swallow_an_enqueue(app, work, ran, key):
    keyed = work.options(**{key: "k"}, expires_after=100)
    keyed.enqueue("old")
    skip(app, 101)
    with app.engine.begin() as connection:
        receipts = [keyed.options(session=connection).enqueue("new") for _ in range(2)]
    app.worker().drain()
    assert ran == ["new"] and receipts[0].id == receipts[1].id


@both_keys
@pytest.mark.parametrize("fresh", [100, None])
def test_a_twin_lasts_as_long_as_the_enqueue_that_it_stands_in_for(app, work, ran, key, fresh):
    first = work.options(**{key: "k"}, expires_after=100).enqueue("old")
    skip(app, 70)
    assert work.options(**{key: "k"}, expires_after=fresh).enqueue("new").id == first.id
    assert work.options(**{key: "k"}, expires_after=1).enqueue("new").id == first.id  # It shortens nothing.
    skip(app, 70)
    app.worker().drain()
    assert ran == ["new" if key == "debounce_key" else "old"]


@both_keys
@pytest.mark.parametrize("is_absolute", [True, False])
def test_a_twin_whose_retry_would_come_too_late_still_runs(app, work, ran, key, is_absolute):
    limit = {"expires_at": app.reports.now() + timedelta(seconds=100)} if is_absolute else {"expires_after": 100}
    keyed, by_hand = work.options(**{key: "k"}, **limit, retries=1), ByHand(app.jobs._store, ["work"])
    first = keyed.enqueue("change")
    by_hand.poll(0, [Outcome(one, "failed", FAILURE, pause=200) for one in by_hand.poll(1).claims])
    assert keyed.enqueue("change").id == first.id
    skip(app, 0 if is_absolute else 200)
    app.worker().drain()
    assert ran == ["change"]


@pytest.mark.databases("mariadb", "postgres")
def test_a_twin_that_is_newer_than_the_callers_snapshot_lasts_too(app, work):
    with app.engine.execution_options(isolation_level="REPEATABLE READ").begin() as connection:
        connection.exec_driver_sql("SELECT * FROM workhorse_jobs")
        first = work.options(unique_key="k", expires_after=100).enqueue("old")
        assert work.options(unique_key="k", session=connection).enqueue("new").id == first.id
    assert app.jobs.get(first.id).expires_at is None


@both_keys
def test_a_deadline_that_a_job_has_moved_outlasts_its_sessions_rollback(app, work, key):
    twin = work.options(**{key: "k"}, delay="1h", expires_after=1).enqueue("old")
    fresh = work.options(**{key: "k"}, expires_after=100)
    app.job(lambda: (fresh.enqueue("new"), current_job().session.rollback()), name="parent").enqueue()
    app.worker().drain()
    twin = app.jobs.get(twin.id)
    assert twin.expires_at - twin.perform_at == timedelta(seconds=100)
