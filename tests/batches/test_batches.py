"""Batches: all members or none, and `then` exactly once, after the last."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest
from sqlalchemy import update
from sqlalchemy.orm import Session

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_until
from workhorse import InvalidInput, NotFound, Refused, builtin, current_job
from workhorse.batches import batch_rows
from workhorse.model.attempts import Outcome
from workhorse.tables import schema
from workhorse.testing import sandbox


@pytest.fixture
def shop(app):
    class Shop:
        ran, broken = [], set()

        @app.job(result=True)
        def part(n: int, children: int = 0) -> int:
            if children:
                with current_job().batch:
                    Shop.part.enqueue_many({"n": 100 + child} for child in range(children))
                Shop.stranger.enqueue()
            if n in Shop.broken:
                raise ValueError(n)
            Shop.ran.append(n)
            return n

        @app.job
        def stranger():
            pass

        @app.job
        def summarise(label: str):
            Shop.ran.append((label, app.batches.get(current_job().batch.id).results()))

    return Shop


def fill(app, shop, count=3, **options):
    with app.batch(then=shop.summarise.call("done"), **options) as batch:
        return batch, shop.part.enqueue_many({"n": n} for n in range(count))


def counts(app, batch):
    found = app.batches.get(batch.id)
    return found.state, found.total, found.succeeded, found.failed, found.cancelled


def test_then_runs_once_after_the_members_and_those_that_they_add(app, shop):
    with app.batch(then=shop.summarise.options(queue="last").call("done"), description="import 7") as batch:
        shop.part.options(queue="llm").enqueue(1, children=2)
        shop.part.enqueue(2)
    assert counts(app, batch) == ("running", 2, 0, 0, 0)
    app.worker().drain()
    assert sorted(shop.ran[:-1]) == [1, 2, 100, 101] and shop.ran[-1] == ("done", [1, 2, 100, 101])
    assert counts(app, batch) == ("finished", 4, 4, 0, 0) and app.jobs.count(batch=batch.id) == 4
    app.jobs.reset(app.jobs.list(batch=batch.id)[0])
    app.worker().drain()
    assert app.jobs.count(name="summarise") == 1


def test_an_empty_batch_fires_at_once(app, shop):
    batch, _ = fill(app, shop, 0)
    assert app.jobs.get(app.batches.get(batch.id).then_id).name == "summarise"


@pytest.mark.parametrize("remedy", ["reset", "cancel", "delete"])
def test_a_failed_member_holds_the_batch_until_an_operator_acts(app, shop, remedy):
    shop.broken.add(1)
    batch, members = fill(app, shop)
    app.worker().drain()
    assert counts(app, batch) == ("held", 3, 2, 1, 0)
    shop.broken.clear()
    getattr(app.jobs, remedy)(members[1].id)
    app.worker().drain()
    assert shop.ran[-1] == ("done", [0, 1, 2] if remedy == "reset" else [0, 2])


def test_it_can_go_on_without_failed_and_expired_members(app, shop):
    shop.broken.add(1)
    with app.batch(then=shop.summarise.call("done"), on_failure="continue") as batch:
        shop.part.enqueue(1)
        shop.part.options(expires_at=datetime(2020, 1, 1, tzinfo=UTC)).enqueue(2)
    app.worker().drain()
    assert shop.ran == [("done", [])] and counts(app, batch) == ("finished", 2, 0, 2, 0)


@pytest.mark.parametrize("count", [0, 3], ids=["then waits", "members wait"])
def test_cancelling_ends_the_members_and_then(app, shop, count):
    batch, _ = fill(app, shop, count)
    app.batches.cancel(batch.id)
    app.worker().drain()
    assert shop.ran == [] and counts(app, batch) == ("cancelled", count, 0, 0, count)
    with pytest.raises(Refused, match="it is cancelled"):
        app.batches.cancel(batch.id)


def test_clean_up_spares_the_members_until_then_has_finished(app, shop):
    def clean_up():
        app.find_job(builtin.cleanup_succeeded_jobs).options(queue="tidy").enqueue("0s")
        app.worker(queues=["tidy"]).drain()

    with app.batch(then=shop.summarise.options(queue="last").call("done")) as batch:
        shop.part.enqueue(1)
    app.worker(queues=["-"]).drain()
    clean_up()
    app.worker().drain()
    assert shop.ran[-1] == ("done", [1])
    clean_up()
    with pytest.raises(NotFound):
        app.batches.get(batch.id)


def test_it_exists_whole_or_not_at_all(app, shop):
    def fill_and_fail(**options):
        with pytest.raises(KeyError), app.batch(then=shop.summarise.call("never"), **options):
            shop.part.enqueue(9)
            raise KeyError

    fill_and_fail()
    with Session(app.engine) as session:
        fill(app, shop, session=session)
        session.rollback()
        fill_and_fail(session=session)
        session.commit()
    app.job(lambda: fill_and_fail(), name="catches").enqueue()
    app.job(lambda: fill(app, shop) and 1 / 0, name="fails").enqueue()
    app.worker().drain()
    assert shop.ran == [] and app.batches.list() == [] and app.jobs.count() == 2
    app.job(lambda: fill(app, shop, 1), name="fans out").enqueue()
    app.worker().drain()
    assert shop.ran == [0, ("done", [0])]


def test_async_code_fills_one_too(app, shop):
    @app.job
    async def fan_out():
        async with app.batch(then=shop.summarise.call("done")):
            await asyncio.gather(*(shop.part.enqueue_async(7) for _ in range(3)))

    asyncio.run(fan_out())
    fan_out.enqueue()
    app.worker().drain()
    assert shop.ran.count(("done", [7, 7, 7])) == 2


@pytest.mark.databases("sqlite")
def test_misuse_is_named_and_enqueues_nothing(app, shop):
    used, _ = fill(app, shop, 0)
    with pytest.raises(Refused, match="has ended"), used:
        pass
    for misuse, named in [
        (lambda: app.batch(then=shop.summarise), "takes a call"),
        (lambda: app.batch(on_failure="ignore"), "on_failure"),
        (lambda: app.batch(then=shop.stranger.options(unique_key="k").call()), "exactly once"),
        (lambda: app.batch().__enter__(), "nested"),
        (lambda: shop.part.options(debounce_key="k").enqueue(1), "debounce_key"),
        (lambda: shop.part.options(session=Session(app.engine)).enqueue(1), "one transaction"),
    ]:
        with pytest.raises((InvalidInput, Refused), match=named), app.batch():
            shop.part.enqueue(1)
            misuse()
    assert app.jobs.count(name="part") == 0


def test_workers_finish_a_cancel_that_was_interrupted(app, shop):
    batch, _ = fill(app, shop)
    app.jobs._store.write(batch_rows.mark_cancelled, batch.id, "someone")
    app.worker().drain()
    assert shop.ran == [] and counts(app, batch) == ("cancelled", 3, 0, 0, 3)


@pytest.mark.databases("mariadb", "postgres")
def test_members_that_commit_after_the_cancel_are_cancelled_too(app, shop):
    has_added, is_cancelled = threading.Event(), threading.Event()

    @app.job
    def add():
        with current_job().batch:
            shop.part.options(delay="1h").enqueue(1)
        has_added.set()
        assert is_cancelled.wait(30)

    with app.batch(then=shop.summarise.call("never")) as batch:
        add.enqueue()
    with app.worker():
        assert has_added.wait(30) and app.batches.cancel(batch.id).state == "cancelling"
        is_cancelled.set()
        wait_until(lambda: counts(app, batch) == ("cancelled", 2, 1, 0, 1))


@pytest.mark.databases("sqlite")
def test_an_old_batch_without_jobs_is_pruned(app, shop):
    with app.batch():
        pass
    kept, _ = fill(app, shop, 0)
    app.jobs._store.write(lambda conn: conn.execute(update(schema.batches).values(ended_at=1)))
    app.jobs._store.write(batch_rows.prune_empty, 60)
    assert [one.id for one in app.batches.list()] == [kept.id]


@pytest.mark.databases("sqlite")
def test_a_sandbox_runs_a_batch_through_a_rate(app, shop):
    app.queue("api", rate="1/h")
    with sandbox(app) as box:
        with app.batch(then=shop.summarise.call("done")):
            shop.part.options(queue="api").enqueue_many({"n": n} for n in range(3))
        assert [len(box.run(within=within)) for within in (0, "90m", "1h")] == [1, 1, 2]
    assert shop.ran[-1] == ("done", [0, 1, 2])


def test_then_does_not_wait_for_the_next_sweep_through_all_batches(app, shop):
    batch, _ = fill(app, shop, 2)
    worker = ByHand(app.jobs._store, set(app.registry.jobs))
    closer = worker.exchange.closer
    closer.spacing = 10**9  # So it is when very many open batches have made a sweep costly.
    claims = worker.poll(2).claims
    closer.spacing = 0

    for claim in claims:
        assert app.batches.get(batch.id).then_id is None
        assert worker.trade([Outcome(claim, "succeeded")], 0).poll_in < 1
        worker.poll(0)
    assert app.batches.get(batch.id).then_id
