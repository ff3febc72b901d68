"""One worker leads, and does what would be the same in all."""

import threading

from sqlalchemy import select

from tests.support.waiting import wait_until
from workhorse.core.liveness import leases
from workhorse.core.queues.sweep import Sweep
from workhorse.history import summaries
from workhorse.history.tallies import Tally
from workhorse.tables import rows, schema
from workhorse.worker import duties


def test_one_worker_leads_and_another_takes_over(app, monkeypatch):
    for name in ("_ELECT_EVERY", "_TIDY_EVERY", "_CHECK_LEAD_EVERY"):
        monkeypatch.setattr(duties, name, 0.02)
    sweepers, lease = [], select(schema.meta.c.holder).where(schema.meta.c.name == "tidying_lease")
    monkeypatch.setattr(Sweep, "nudge_forgotten", lambda self: sweepers.append(threading.current_thread()))
    with app.worker() as first, app.worker() as second:
        wait_until(lambda: len(sweepers) > 10)
        assert len(set(sweepers)) == 1
        holder = app.jobs._store.read(lambda conn: conn.scalar(lease))
        (leader,) = (one for one in (first, second) if one._heartbeat.me.token == holder)
        leader.shutdown()
        wait_until(lambda: len(set(sweepers)) == 2)


def test_a_follower_writes_its_counts_and_leaves_the_fold_to_the_leader(app):
    store = app.jobs._store
    assert store.write(leases.take, "tidying_lease", 1, 90)  # As a worker of version 0.2 takes it.
    app.job(lambda: None, name="work").enqueue()
    app.worker().drain()
    assert app.reports.totals() == (1, 0) and app.types.list()[0].runs == 1 and store.read(summaries.has_fresh)

    store.write(leases.release, 1)
    app.worker().drain()
    assert app.reports.totals() == (1, 0) and app.types.list()[0].runs == 1 and not store.read(summaries.has_fresh)


def test_counts_that_are_sent_again_after_a_lost_reply_count_once(app):
    store = app.jobs._store
    now = store.read(rows.now)
    for _ in range(2):
        store.write(summaries.add, now, 1, {"work": Tally.of([1, 2], [0.1, 0.1], [0, 0], now, failed=False)}, 3)
    assert app.reports.totals() == (2, 3) and app.types.list()[0].runs == 2
