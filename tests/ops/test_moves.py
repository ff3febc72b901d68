"""tests/core/test_model.py moves jobs with every option, among all else that can happen."""

import pytest

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state
from workhorse import InvalidInput, JobFilter
from workhorse.core.claim import Claimer
from workhorse.ops.jobs import Move

on_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def mail(app):
    return app.job(lambda tenant="": None, name="mail")


def test_a_flood_reaches_its_new_queue_in_order_and_comes_back(app, mail):
    flood = mail.options(queue="mail").enqueue_many([{"tenant": "globex"}] * 1_200)
    other = mail.options(queue="mail").enqueue("acme")
    by_hand, started = ByHand(app.jobs._store, ["mail"]), []
    by_hand.poll(0)
    where = JobFilter.parse('queue:mail tenant="globex"')
    result = app.jobs.move(where, queue="aside", progress=lambda _: started.extend(by_hand.poll(1).claims))
    assert flood[0].id in [claim.id for claim in started if claim.queue == "aside"]
    assert result.changed + len([one for one in started if one.queue == "mail" and one.id != other.id]) == 1_200
    assert app.actions.undo(result.action_id)[1:3] == (result.changed - 1, 1)
    assert not app.jobs.count(state="waiting", queue="aside")


@on_sqlite
def test_each_name_keeps_its_own_keys(app, mail):
    old = app.job(lambda tenant="": None, name="old")
    taken, unique = (old.options(unique_key=key).enqueue() for key in ("a", "b"))
    debounced, holder = old.options(debounce_key="d").enqueue("first"), mail.options(unique_key="a").enqueue()
    result = app.jobs.move(JobFilter(name="old"), name="mail")
    assert result[:3] == (2, 1, f"job {taken.id}: its unique key 'a' is held by job {holder.id}")
    assert mail.options(unique_key="b").enqueue().id == unique.id
    assert mail.options(debounce_key="d").enqueue("second").id == debounced.id
    assert old.options(unique_key="b").enqueue().created and old.options(debounce_key="d").enqueue().created


@pytest.mark.databases("mariadb", "postgres")
def test_a_job_that_an_application_has_locked_is_left_without_waiting(app, mail):
    locked, free = mail.options(debounce_key="d").enqueue(), mail.enqueue()
    with app.engine.begin() as session:
        mail.options(debounce_key="d", session=session).enqueue("later")
        result = app.jobs.move(JobFilter(), priority=5)
    assert result.first_refusal.startswith(f"job {locked.id}: an open") and app.jobs.get(free.id).priority == 5


@on_sqlite
def test_a_worker_puts_back_a_job_that_is_renamed_just_before_its_claim(app, mail, monkeypatch):
    job, take = mail.enqueue(), Claimer._take

    def rename_first(claimer, conn, variant, values):
        conn.raw.execute("UPDATE workhorse_jobs SET name = 'new', lane = '-new' WHERE name = 'mail'")
        return take(claimer, conn, variant, values)

    with monkeypatch.context() as patch:
        patch.setattr(Claimer, "_take", rename_first)
        app.worker().drain()
    assert (app.jobs.get(job.id).state, app.jobs.get(job.id).claim, app.jobs.get(job.id).attempt) == ("waiting", 1, 0)
    app.job(lambda tenant="": None, name="new")
    app.worker().drain()
    wait_for_state(app, job, "succeeded")


@on_sqlite
def test_the_question_says_what_follows(app, mail):
    app.queue("ledger", ordered=True, rate="5/s")
    app.queues.pause("ledger")
    mail.options(queue="ledger").enqueue()
    with app.worker():
        assert app.jobs.preview(Move(queue="aside", name="mial"), JobFilter()).consequences == [
            "No running worker knows mial, so they will wait.",
            "Ordered queue ledger will lose the order of these jobs, also while they are being moved.",
            "The rate of ledger will no longer hold them back.",
            "Queue aside runs 1 job at a time.",
        ]


@on_sqlite
def test_bad_moves_are_refused(app):
    for to in ({}, {"queue": ""}, {"queue": "a*"}, {"priority": 2**31}, {"name": "command:backup"}, {"name": ""}):
        with pytest.raises(InvalidInput):
            app.jobs.move(JobFilter(), **to)
    with pytest.raises(InvalidInput, match="only waiting jobs"):
        app.jobs.move(JobFilter(states=("failed",)), priority=1)


@on_sqlite
def test_the_command_line(app, mail, operator):
    first, second = mail.enqueue_many([{"tenant": "globex"}, {"tenant": "acme"}])
    assert "say which jobs" in operator("jobs", "move", "--to-queue", "x").complaint
    assert "say where" in operator("jobs", "move", "--all").complaint
    moved = operator("jobs", "move", "--arg", "tenant=globex", "--to-queue", "aside", input="y\n")
    assert "1 mail\nQueue aside runs 1 job at a time.\nMove 1 job" in moved.out and moved.out.endswith("1 job moved\n")
    assert operator("jobs", "move", second.id, "--to-priority", "-3").status == 0
    assert [(job.queue, job.priority) for job in app.jobs.list()] == [(None, -3), ("aside", 0)]
    app.jobs.cancel(first.id)
    assert "nothing was changed" in operator("jobs", "move", first.id, second.id, "--to-priority", "1").complaint
