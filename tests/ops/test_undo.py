"""tests/core/test_model.py undoes cancels, moves, pauses and limits among all else that can happen."""

import pytest
from sqlalchemy import select

from tests.support.exchanges import ByHand
from workhorse import JobFilter, NotFound, Refused
from workhorse.core import action_log
from workhorse.tables import schema

on_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def work(app):
    @app.job(name="work")
    def work(fails: bool = False):
        if fails:
            raise OSError("no")

    return work


def latest(app):
    return app.reports.actions(limit=1)[0].id


def test_each_job_goes_back_to_how_it_was_and_changed_ones_are_left(app, work):
    failed = work.enqueue(fails=True)
    app.worker().drain()
    earlier, due, later, retried, deleted = (work.options(delay=delay).enqueue() for delay in (0, 0, "1h", 0, 0))
    app.jobs.cancel(earlier.id)
    before = [app.jobs.get(one.id) for one in (failed, due, later)]
    cancel = app.jobs.apply("cancel", JobFilter(states=("waiting", "failed"))).action_id
    app.jobs.reset(retried.id), app.jobs.cancel(retried.id), app.jobs.delete(deleted.id)

    preview = app.actions.preview_undo(cancel)
    assert (preview.total, preview.names) == (3, {"work": 3})
    assert "2 to waiting and 1 to failed" in preview.consequences[0] and "has changed since" in preview.consequences[1]
    assert app.actions.undo(cancel)[:3] == ("3 jobs restored", 3, 2)
    assert [app.jobs.get(one.id) for one in before] == before
    assert {job.id for job in app.jobs.list(state="cancelled")} == {earlier.id, retried.id}
    with pytest.raises(Refused, match=f"action {latest(app)} has undone it already"):
        app.actions.undo(cancel)


@on_sqlite
def test_an_undo_that_was_stopped_goes_on_and_a_queue_keeps_its_order(app, work):
    ids = [one.id for one in work.options(queue="mail").enqueue_many([{}] * 1_500)]
    by_hand = ByHand(app.jobs._store, ["work"])
    by_hand.poll(0)
    cancel = app.jobs.apply("cancel", JobFilter()).action_id

    def stop(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        app.actions.undo(cancel, progress=stop)
    assert [claim.id for claim in by_hand.poll(5).claims] == ids[:1]
    assert app.actions.undo(cancel).changed == 1_499 and not app.jobs.count(state="cancelled")


@on_sqlite
def test_a_failed_job_holds_its_ordered_queue_again(app, work):
    app.queue("ledger", ordered=True)
    failed, behind = (work.options(queue="ledger").enqueue(fails) for fails in (True, False))
    app.worker().drain()
    asked = app.jobs.preview("cancel", JobFilter(states=("failed",))).consequences
    assert asked == ["Ordered queue ledger will go on without the job that has failed there."]
    app.jobs.cancel(failed.id)
    app.actions.undo(latest(app))
    app.worker().drain()
    assert app.queues.get("ledger").status == "held" and app.jobs.get(behind.id).state == "waiting"


@on_sqlite
def test_the_questions_say_what_follows_for_a_batch(app, work):
    with app.batch(then=app.job(lambda: None, name="report").call(), description="import") as batch:
        work.enqueue_many([{"fails": True}, {"fails": True}, {}])
    app.worker().drain()
    skipped = JobFilter(states=("failed",))
    start = f"Batch {batch.id} (import) will start report at once, without 2 members. That start cannot be undone."
    assert app.jobs.preview("cancel", skipped).consequences == [start]
    one = skipped.narrowed({"id": app.jobs.list(skipped)[0].id})
    assert "once its other 1 member is done" in app.jobs.preview("cancel", one).consequences[0]
    cancel = app.jobs.apply("cancel", skipped).action_id
    assert "enqueued report. That cannot be undone." in app.actions.preview_undo(cancel).consequences[-1]


@on_sqlite
def test_what_cannot_be_undone_says_why(app, work):
    running, twin = work.enqueue(), work.options(unique_key="k", delay="1h").enqueue()
    ByHand(app.jobs._store, ["work"]).poll(1)
    assert "cannot be undone" in app.jobs.preview("cancel", JobFilter(states=("running",))).consequences[0]
    app.jobs.cancel(running.id)
    with pytest.raises(Refused, match="it was running"):
        app.actions.preview_undo(latest(app))
    app.jobs.cancel(twin.id)
    taker = work.options(unique_key="k").enqueue()
    assert f"is held by job {taker.id}" in app.actions.undo(latest(app)).first_refusal
    app.jobs.delete(twin.id)
    with pytest.raises(Refused, match="only a cancel, a move"):
        app.actions.undo(latest(app))
    with pytest.raises(NotFound):
        app.actions.undo(999)


def test_a_pause_and_a_limit_come_back_as_they_were(app):
    app.queues.pause("mail", "the partner is down", duration="1h")
    paused, first = app.queues.get("mail").pause, latest(app)
    app.queues.resume("mail")
    with pytest.raises(Refused, match="changed again since"):
        app.actions.undo(first)
    assert "is again paused for another" in app.actions.undo(latest(app)).summary
    assert app.queues.get("mail").pause == paused
    assert app.actions.undo(first).summary == "queue mail is no longer paused" and not app.queues.get("mail").pause

    app.queues.set("mail", concurrency=4, reason="a sale")
    override = app.queues.get("mail").override
    app.queues.set("mail", concurrency=40, rate="5/s")
    assert app.actions.undo(latest(app)).summary == "queue mail is back at concurrency 4"
    assert (app.queues.get("mail").override, app.queues.get("mail").rate) == (override, None)


@on_sqlite
def test_the_notes_go_with_their_entry(app, work):
    app.jobs.cancel(work.enqueue().id)
    store = app.jobs._store
    assert store.write(action_log.prune, -1) == 1
    assert not store.read(lambda conn: conn.execute(select(schema.undo_notes)).all())


@on_sqlite
def test_the_command_line_asks_first(app, work, operator):
    work.enqueue_many([{}] * 3)
    assert operator("jobs", "cancel", "--all", input="y\n").out.startswith("3 work\nCancel 3 jobs")
    id = operator("actions").out.splitlines()[1].split()[0]
    asked = operator("actions", "undo", id, input="n\n")
    assert "3 to waiting" in asked.out and "nothing was changed" in asked.complaint
    assert operator("actions", "undo", id, "--yes") == (0, "3 jobs restored\n", "")
    assert "undone; 3 jobs" in operator("actions").out and "already" in operator("actions", "undo", id).complaint


@on_sqlite
def test_a_schedules_pause_comes_back(app, work):
    app.schedule("nightly", work, cron="@daily")
    app.worker().drain()
    app.schedules.pause("nightly", "a migration")
    paused, first = app.schedules.get("nightly").pause, latest(app)
    app.schedules.resume("nightly")
    app.actions.undo(latest(app))
    assert app.schedules.get("nightly").pause == paused
    assert app.actions.undo(first).summary == "schedule nightly is no longer paused"
    assert app.schedules.get("nightly").pause is None
