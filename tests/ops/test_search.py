"""From an order's number to its job, and on to the jobs that it has enqueued."""

import pytest

from workhorse import Workhorse
from workhorse.core import job_search

on_sqlite = pytest.mark.databases("sqlite")


def test_a_search_goes_newest_first_in_short_steps(app, monkeypatch):
    monkeypatch.setattr(job_search, "STRETCH", 4)
    order = app.job(lambda order=None, token=None: None, name="order")
    matches, others = ["ORD-7", 7, {"lines": [7]}], [77, 0.7, "x7", None]
    jobs = order.enqueue_many([*({"order": one} for one in matches + others * 3), {"token": "7"}, {"order": "7"}])
    steps = list(app.jobs.search(about=7))
    found = [job.id for step in steps for job in step.found]
    assert found == [7, jobs[-1].id, 3, 2, 1] and len(steps[0].found) == 2  # The job with that id comes at once.
    assert [step.done for step in steps] == sorted({step.done for step in steps}) and steps[-1].done == 1
    assert sorted(found, reverse=True) == [job.id for job in app.jobs.list(about=7)]
    for n, id in enumerate(found, 1):
        assert [job.id for step in app.jobs.search(about=7, after=app.jobs.get(id)) for job in step.found] == found[n:]
    app.jobs.cancel(2)
    assert [job.id for step in app.jobs.search(argument="order=7", state="cancelled") for job in step.found] == [2]


def test_a_job_knows_its_parent_and_its_children(app, tmp_path):
    other = Workhorse(f"sqlite:///{tmp_path}/other.db")
    elsewhere, ship = other.job(lambda: None, name="elsewhere"), app.job(lambda: None, name="ship")
    receipt = app.job(lambda: 1 / 0, name="receipt")

    @app.job
    def order():
        elsewhere.enqueue()
        with app.batch(then=ship.call()):
            ship.enqueue_many([{}, {}])
        receipt.options(unique_key="r", queue="mail").enqueue()

    parent = order.enqueue()
    app.worker().drain()
    children = app.jobs.detail(parent.id).children
    assert str(children) == "4 jobs: 1 failed, 3 succeeded" and children.first[0].name == "receipt"
    assert [job.parent_id for job in app.jobs.list()] == [parent.id] * 4 + [None]
    assert app.jobs.list(parent=parent.id, state="failed") == children.first[:1]
    assert app.jobs.count(parent=parent.id) == 4 and app.jobs.detail(children.first[0].id).children is None
    assert app.jobs.rerun(children.first[0].id).parent_id == parent.id
    assert other.jobs.list()[0].parent_id is None
    other.close()


@on_sqlite
def test_the_command_line(app, operator):
    receipt = app.job(lambda: 1 / 0, name="receipt")
    parent = app.job(lambda number: receipt.enqueue() and None, name="order").enqueue(4711)
    app.worker().drain()
    assert [job["id"] for job in operator("jobs", "list", "--about", "4711", "--json").json] == [parent.id]
    assert "1 job: 1 failed\n             job 2 receipt: failed" in operator("jobs", "show", parent.id).out
    assert "failed  receipt" in operator("jobs", "list", "--parent", parent.id).out
    assert f"enqueued by  job {parent.id}" in operator("jobs", "show", 2).out
    assert "a job's id" in operator("jobs", "list", "--parent", "x").complaint
