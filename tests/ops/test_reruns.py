"""Running a job again with changes."""

from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_until
from workhorse import InvalidInput, Refused, current_job

AT = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Zurich"))
LOGIN = {"user": "ann", "password": "hunter2", "urls": ["https://ann:hunter2@example.com/"]}


@pytest.fixture
def post(app):
    @app.job(queue="ledger")
    def post(at: datetime, tenant: str, amount: Decimal, login: dict, token: str = ""):
        if tenant == "typo":
            raise LookupError(tenant)
        post.calls.append((at.tzinfo, tenant, amount, login, token, current_job().meta))

    app.queue("ledger", ordered=True)
    post.calls = []
    post.typo = lambda **options: post.options(**options).enqueue(AT, "typo", Decimal("1.10"), LOGIN, "t0ken")
    return post


def test_a_rerun_changes_only_what_it_names_and_frees_the_queue(app, operator, post):
    old = post.typo(unique_key="one", timeout=60, meta={"api_key": "k3y"})
    post.enqueue(AT, "behind", Decimal(1), {})
    app.worker().drain()
    assert not post.calls
    shown = '"token": "***", "login": {"user": "bob", "password": "***", "urls": ["https://ann:***@example.com/"]}'
    assert operator("jobs", "rerun", old.id, f'{{"tenant": "globex", {shown}}}', "--priority", -1).status == 0
    old = app.jobs.get(old.id)
    new = app.jobs.get(old.rerun_as)
    assert (old.state, new.rerun_of, new.unique_key, new.timeout, new.priority) == ("cancelled", old.id, "one", 60, -1)
    assert "already being run again" in operator("jobs", "rerun", old.id).complaint
    app.worker().drain()
    assert post.calls[0] == (AT.tzinfo, "globex", Decimal("1.10"), LOGIN | {"user": "bob"}, "t0ken", {"api_key": "k3y"})
    assert len(post.calls) == 2 and not [one for one in app.problems() if one.job_id]
    for command in (("jobs", "show", new.id), ("jobs", "show", new.id, "--json"), ("jobs", "list", "--json")):
        assert "k3y" not in (out := operator(*command).out) and "api_key" in out
    assert f"job {old.id}" in operator("jobs", "show", new.id).out
    action = app.reports.actions()[0]
    assert (action.action, action.detail) == (
        "rerun",
        f"was failed; as job {new.id}; changed tenant, login, priority to -1",
    )


@pytest.mark.databases("sqlite")
def test_a_refused_rerun_changes_nothing(app, operator, post):
    old = post.typo(unique_key="one")
    app.worker().drain()
    for arguments, cause in (
        ({"tennant": "x"}, "did you mean 'tenant'"),
        ({"amount": []}, "'amount' does not fit"),
        ({"amount": float("nan")}, "plain JSON"),
        ({"login": {"urls": ["https://ann:***@example.org/"]}}, "give it in full"),
        ({"tenant": "x" * 2_000_000}, "too big"),
        ("[1]", "by name"),
        ("{", "not valid JSON"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            app.jobs.rerun(old.id, arguments)
    with app.worker():  # The command has no application here, so it goes by what the worker says.
        wait_until(app.workers.list)
        assert "did you mean 'tenant'" in operator("jobs", "rerun", old.id, '{"tennant": "x"}').complaint
    twin = post.typo(unique_key="one")
    with pytest.raises(Refused, match=f"held by job {twin.id}"):
        app.jobs.rerun(old.id)
    assert (app.jobs.get(old.id).state, app.jobs.count()) == ("failed", 2)
    moved = app.jobs.rerun(twin.id, {"at": "2027-01-01T00:00:00Z", "tenant": "acme"}, queue="-")
    app.worker().drain()
    assert moved.queue is None and str(post.calls[0][0]) == "UTC"


def test_a_rerun_takes_the_place_of_a_member_and_of_then(app):
    totals = []
    part = app.job(lambda n: 10 // n, name="part", result=True)
    total = app.job(lambda by: totals.append(sum(app.batches.results(current_job().batch.id)) // by), name="total")
    with app.batch(then=total.call(0)) as batch:
        good, bad = part.enqueue(10), part.enqueue(0)
    app.worker().drain()
    app.jobs.rerun(good.id, {"n": 5})
    mended = app.jobs.rerun(bad.id, {"n": 1})
    assert app.batches.get(batch.id).state == "running"
    app.worker().drain()
    for verb in (app.jobs.reset, app.jobs.rerun):
        with pytest.raises(Refused, match=f"job {mended.id}, has taken its place in batch"):
            verb(bad.id)
    then = app.jobs.rerun(app.batches.get(batch.id).then_id, {"by": 1})
    app.worker().drain()
    ended = app.batches.get(batch.id)
    assert totals == [12] and (ended.total, ended.succeeded, ended.then_id) == (2, 2, then.id)


def test_a_rerun_keeps_its_debounce_key(app):
    debounced, by_hand = (
        app.job(lambda n: None, name="work").options(debounce_key="k"),
        ByHand(app.jobs._store, ["work"]),
    )
    old = app.jobs.cancel(debounced.enqueue(1).id)
    running = debounced.enqueue(2)
    with pytest.raises(Refused, match=f"job {running.id} has its debounce key"):
        app.jobs.rerun(old.id)
    assert app.jobs.get(running.id).arguments == {"n": 2} and by_hand.poll(1).claims
    new = app.jobs.rerun(old.id)
    assert not by_hand.poll(1).claims and new.waits_for == running.id and debounced.enqueue(3).id == new.id
