"""Old and new code side by side, with different rules for their queues."""

import contextlib

import pytest
from sqlalchemy import text

from tests.support.shop_app import build
from tests.support.waiting import wait_until
from workhorse import DatabaseError
from workhorse.core.liveness.heartbeat import Heartbeat
from workhorse.core.queues import queue_settings


@pytest.fixture
def version(shop):
    def version(**rule):
        app = stack.enter_context(contextlib.closing(build(shop.url, shop.project.folder)))
        if rule:
            app.queue("customer-*", **rule)
        return app

    with contextlib.ExitStack() as stack:
        yield version


def rules(shop):
    with shop.app.engine.connect() as connection:
        return connection.execute(text("SELECT concurrency, is_ordered FROM workhorse_queue_rules")).all()


def test_an_old_worker_that_starts_again_drops_no_rule_of_a_running_one(shop, version):
    with version(ordered=True).worker():
        _, behind = shop.work.options(queue="customer-1").enqueue_many([{"fails": True}, {}])
        version().worker().drain()
        assert rules(shop) == [(1, 1)]
        wait_until(lambda: shop.app.jobs.count(state="failed"))
    assert shop.app.jobs.get(behind.id).state == "waiting"


def test_a_changed_rule_comes_back_when_the_worker_that_changed_it_has_gone(shop, version):
    with version(concurrency=2).worker():
        with version(concurrency=8).worker():
            wait_until(lambda: rules(shop) == [(8, 0)])
        wait_until(lambda: rules(shop) == [(2, 0)])


def test_an_old_worker_does_not_undo_the_rule_of_one_that_is_slow_to_register(shop, version, monkeypatch):
    def register_late(heartbeat, register=Heartbeat.register):
        wait_until(lambda: rules(shop) == [(2, 0)])
        register(heartbeat)

    with version(concurrency=2).worker():
        monkeypatch.setattr(Heartbeat, "register", register_late)
        with version(concurrency=8).worker():
            assert rules(shop) == [(8, 0)]


def test_a_worker_that_cannot_write_its_rules_leaves_no_row(shop, version, monkeypatch):
    monkeypatch.setattr(queue_settings, "declare", lambda conn, *_, **__: conn.execute(text("SELECT * FROM absent")))
    with pytest.raises(DatabaseError):
        version(concurrency=2).worker().start()
    assert not shop.app.workers.list()


def test_a_removed_rule_goes_with_the_last_worker_that_declares_it(shop, version):
    old = version(concurrency=8).worker().start()
    with version().worker():
        assert rules(shop) == [(8, 0)]
        old.shutdown()
        wait_until(lambda: rules(shop) == [])
