"""The ids that are meant for clients."""

import asyncio
import uuid

import pytest
from sqlalchemy.orm import Session

from workhorse import InvalidInput, NotFound, Workhorse, current_job
from workhorse.core import enqueue
from workhorse.core.enqueue import NewJob
from workhorse.model.options import JobOptions
from workhorse.testing import sandbox


@pytest.fixture
def echo(app):
    return app.job(lambda value=None: [value, current_job().public_id], name="echo", result=True)


def test_every_way_to_enqueue_gives_each_job_its_own(app, echo):
    receipts = {"alone": echo.enqueue("alone")}

    def many(*values):
        receipts.update(zip(values, echo.enqueue_many([{"value": one} for one in values]), strict=True))

    many("é😀", "listed")
    with Session(app.engine) as session, session.begin():
        receipts["session"] = echo.options(session=session, queue="mail").enqueue("session")
    receipts["keyed"] = echo.options(unique_key="key").enqueue("keyed")

    @app.job
    def parent():
        many("child", "sibling")
        current_job().session.rollback()  # They are inserted again, and must keep the ids that were handed out.

    parent.enqueue()
    app.on_enqueue(lambda new: new.meta.update(new.arguments))
    with app.batch(then=echo.call("then")) as batch:
        many("member", "other member")
    app.schedule("nightly", echo, cron="0 3 * * *", params={"value": "scheduled"})
    app.worker().drain()
    receipts["scheduled"] = app.jobs.get(app.schedules.run("nightly").id)
    receipts["then"] = app.jobs.get(app.batches.get(batch.id).then_id)
    app.worker().drain()

    assert len({one.public_id for one in receipts.values()}) == 11
    for value, one in receipts.items():
        assert uuid.UUID(one.public_id).version == 7 and str(uuid.UUID(one.public_id)) == one.public_id
        assert echo.wait(one.public_id, timeout=0) == [value, one.public_id]
    assert app.jobs.list(name="parent")[0].public_id is None


def test_enqueues_that_share_a_commit_keep_their_own(app, echo):
    given = ["a", "b", "longer", None, None, "😀", "é"]
    calls = [(NewJob("echo", JobOptions(), [one] if one else ()), f'{{"value":{n}}}') for n, one in enumerate(given)]
    echo.enqueue()
    receipts = app._connect().store.write(enqueue._insert_group, calls)
    assert [one.public_id for one in receipts] == given
    stored = [app.jobs.get(one.id) for one in receipts]
    assert [(one.public_id, one.arguments["value"]) for one in stored] == [(one, n) for n, one in enumerate(given)]


def test_an_absorbed_enqueue_returns_its_twins(app, echo):
    for key in ("unique_key", "debounce_key"):
        first, second = (echo.options(**{key: "key"}).enqueue() for _ in range(2))
        assert not second.created and second.public_id == first.public_id == app.jobs.get(first.id).public_id


def test_a_given_id_means_its_latest_job_and_nothing_else(app, echo):
    named = echo.options(public_id="Order 7").options(priority=1)
    named.enqueue("first"), named.enqueue("second")
    app.worker().drain()
    assert asyncio.run(echo.wait_async("Order 7")) == ["second", "Order 7"]
    for other in ("order 7", "Order 7 ", "Order%", "", "\0", "\ud800", "x" * 5_000):
        with pytest.raises(NotFound, match="no job has the public id"):
            echo.wait(other)


def test_a_sandbox_runs_the_job_of_a_public_id():
    app = Workhorse()
    double = app.job(lambda n: 2 * n, name="double", result=True)
    with sandbox(app):
        receipt = double.enqueue(4)
        assert double.wait(receipt.public_id) == 8
        with pytest.raises(NotFound, match="give a job's number as an int"):
            double.wait(str(receipt.id))


def test_an_id_that_cannot_name_one_job_is_refused():
    job = Workhorse().job(lambda: None, name="job")
    for bad in ("", 7, "x" * 191):
        with pytest.raises(InvalidInput, match="public_id"):
            job.options(public_id=bad)
    with pytest.raises(InvalidInput, match="names one job"):
        job.options(public_id="one").enqueue_many([{}, {}])
    with pytest.raises(InvalidInput, match="takes no public_id"):
        job.options(public_id="one").call()


def test_operators_take_one_and_a_text_is_never_a_number(app, echo):
    receipt = echo.enqueue()
    ticket = receipt.public_id
    for action in (app.jobs.get, app.jobs.cancel, app.jobs.rerun):
        with pytest.raises(NotFound, match=f"no job has the public id '{receipt.id}'"):
            action(str(receipt.id))
    assert not app.jobs.detail(ticket).job.is_finished and app.jobs.cancel(ticket).is_finished
    assert app.jobs.reset(ticket).public_id == ticket
    echo.enqueue()
    assert [one.id for one in app.jobs.list(text=ticket)] == [receipt.id]
    assert app.jobs.delete(ticket).id == receipt.id
    with pytest.raises(NotFound, match=ticket):
        app.jobs.get(ticket)


def test_a_client_follows_a_rerun_only_with_its_own_arguments(app, echo):
    ticket = echo.enqueue("acme").public_id
    same = app.jobs.rerun(ticket, {"value": "acme"}, priority=3)
    other = app.jobs.rerun(ticket, {"value": "globex"})
    assert app.jobs.get(ticket).id == same.id == other.rerun_of and other.public_id not in (None, ticket)
    assert app.jobs.rerun(app.job(lambda: None, name="plain").enqueue().id).public_id is None
