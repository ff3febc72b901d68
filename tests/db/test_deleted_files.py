"""SQLite's files, and those beside them, are deleted or replaced under a running worker."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.core.liveness.test_dying_workers import stop_outside_a_transaction
from tests.support.waiting import wait_for_state, wait_until
from workhorse.core.liveness import worker_rows
from workhorse.model.errors import DatabaseError

pytestmark = pytest.mark.databases("sqlite")


def locks(app):
    return list(Path(f"{app.database_name}-workhorse").glob("*.lock"))


def test_a_missing_lock_file_is_no_proof_of_death_and_comes_back(shop):
    app, held = shop.app, shop.work.enqueue(gate=True)
    worker = shop.start_worker()
    wait_until(shop.events)
    stop_outside_a_transaction(shop, worker)
    shutil.rmtree(f"{app.database_name}-workhorse")
    wait_until(lambda: not app.workers.list()[0].alive)
    assert app.workers.list()[0].state == "stalled"

    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: locks(app))
    stop_outside_a_transaction(shop, worker)
    wait_until(lambda: not app.workers.list()[0].alive)
    assert (app.workers.list()[0].state, app.jobs.get(held.id).state) == ("stalled", "started")
    worker.kill()
    wait_until(lambda: app.workers.list()[0].state == "dead")


def test_a_worker_leaves_its_lock_file_only_with_its_row(app, monkeypatch):
    def refuse(link, worker_id):
        raise DatabaseError("the disk is full")

    app.worker().drain()
    assert app.workers.list() or not locks(app)
    monkeypatch.setattr(worker_rows, "remove", refuse)
    app.worker(dead_after=0.5).drain()
    wait_until(lambda: app.workers.list()[-1].state == "dead")


@pytest.mark.parametrize("endings", [["-wal", "-shm"], ["", "-wal", "-shm"]], ids=["journal", "all"])
def test_a_worker_whose_database_is_deleted_says_so_and_stops(shop, endings):
    worker = shop.start_worker()
    wait_for_state(shop.app, shop.work.enqueue(), "succeeded")
    for ending in endings:
        os.unlink(shop.app.database_name + ending)
    wait_until(lambda: f"pid {worker.pid}: exit status 1" in worker.output(), what="the worker to stop")
    assert "deleted or replaced while in use" in worker.output()


def test_a_worker_whose_database_is_replaced_finishes_its_job_and_stops(shop):
    shop.work.enqueue(gate=True)
    worker = shop.start_worker()
    wait_until(shop.events)
    os.replace(shop.project.folder / shop.project.write("empty.db", ""), shop.app.database_name)
    wait_until(lambda: "deleted or replaced while in use" in worker.output())
    shop.open_gate()
    wait_until(lambda: f"pid {worker.pid}: exit status 1" in worker.output(), what="the worker to stop")
    assert shop.events("end")
