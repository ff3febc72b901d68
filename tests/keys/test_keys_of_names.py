"""A unique key belongs to one job name."""

import pytest
from sqlalchemy import select

from tests.support.waiting import wait_for_state
from workhorse import Refused
from workhorse.cleanup import deleting
from workhorse.tables import schema


@pytest.fixture
def take(app):
    handles = {name: app.job(lambda: None, name=name) for name in "abc"}
    return lambda name, **options: handles[name].options(unique_key="user-7", **options).enqueue()


def test_each_name_holds_the_key_by_itself_and_waits_for_no_other(app, take):
    first = [take("a", delay="1d"), take("b", delay=0.01), take("c", delay="1d")]
    assert all(job.created for job in first) and [take(name).id for name in "abc"] == [job.id for job in first]
    assert {job.waits_for for job in app.jobs.list()} == {None}
    with app.worker():
        wait_for_state(app, first[1], "succeeded")
    assert [take(name).created for name in "abc"] == [False, True, False]
    with pytest.raises(Refused, match="unique key"):
        app.jobs.reset(first[1].id)


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_deleting_one_holder_leaves_the_others_and_the_last_takes_the_row(app, take, order):
    with app.engine.begin() as connection:
        jobs = {name: take(name, session=connection) for name in "abc"}
        assert not any(take(name, session=connection).created for name in "abc")
    for name in order:
        app.jobs.delete(jobs.pop(name).id)
        if jobs:
            sum(deleting.delete_leftovers(app.jobs._store, 60))
        assert [take(other).id for other in jobs] == [job.id for job in jobs.values()]
    with app.engine.connect() as connection:
        assert not connection.execute(select(schema.unique_keys)).all()


def test_a_job_hands_its_key_only_to_its_own_name(app, take):
    made = []
    app.job(lambda: made.extend([take("a"), take("a")]), name="parent").options(unique_key="user-7").enqueue()
    app.worker().drain()
    assert [job.created for job in made] == [True, False] and app.jobs.get(made[0].id).waits_for is None
