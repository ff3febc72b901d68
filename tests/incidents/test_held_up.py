"""A job or a worker stands still. The first screen says why, and its key ends that."""

import contextlib
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
from sqlalchemy import update

from tests.support.schedules import age_job
from tests.support.tables import create_entries, entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse, current_job


@pytest.mark.databases("sqlite")
def test_a_job_hangs_on_a_socket_and_holds_a_serial_queue(app, on_call):
    app.queue("ledger", max_wait=1)
    (sock, bank), has_hung = socket.socketpair(), threading.Event()

    @app.job(name="post_ledger", queue="ledger")
    def post_ledger(entry: int):
        if not has_hung.is_set():
            has_hung.set()
            sock.recv(1)

    with sock, app.worker(), bank:
        hung, *_ = post_ledger.enqueue_many([{"entry": entry} for entry in range(13)])
        operator = on_call()
        operator.reads(
            "STUCK",
            "ledger has not moved",
            "12 wait",
            f"#{hung.id} post_ledger",
            "test_held_up.py:",
            "sock.recv(1)",
            "r reset",
        )
        operator.press("r")
        operator.reads(f"#{hung.id} post_ledger has been held by")
        operator.press("y")
        operator.wait_until(lambda: app.jobs.count(state="succeeded") == 13)
        operator.reads(f"still runs #{hung.id}", gone="has not moved")


@pytest.mark.databases("postgres")
def test_a_job_waits_for_the_row_lock_of_another(app, url, on_call, gate):
    shop, has_lock = Workhorse(url, max_wait=1, polling_interval=0.1, dead_after=2), threading.Event()
    create_entries(shop.engine)
    with shop.engine.begin() as connection:
        write(connection, 0)

    def add(amount):
        current_job().session.execute(update(entries).values(number=entries.c.number + amount))

    @shop.job(name="close_books")
    def close_books():
        add(100)
        if not has_lock.is_set():
            has_lock.set()
            gate.wait(60)

    refund = shop.job(lambda: add(1), name="refund")
    with contextlib.closing(shop), shop.worker(), contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        holder = close_books.enqueue()
        assert has_lock.wait(30)
        waiter = refund.enqueue()
        operator = on_call()
        operator.reads(
            f"#{waiter.id} refund has waited", f"#{holder.id} close_books", "holds", "gate.wait(60)", "r reset"
        )
        operator.press("r")
        operator.reads(f"#{holder.id} close_books has been held by")
        operator.press("y")
        operator.wait_until(lambda: app.jobs.count(state="succeeded") == 2)
        operator.reads(gone="has waited")
    assert written(app.engine) == [101]


@pytest.mark.databases("sqlite")
def test_a_hung_backup_that_is_cancelled_has_still_to_be_run(app, on_call):
    @app.job(name="dump")
    def dump():
        while current_job().id == 1:
            current_job().raise_if_cancelled()
            time.sleep(0.05)

    app.schedule("backup", dump, cron="@yearly")
    with app.worker():
        wait_until(app.schedules.list)
        age_job(app, wait_for_state(app, app.schedules.run("backup"), "started"), timedelta(hours=2), "started_at")
        operator = on_call()
        operator.reads("STUCK #1 backup has run 2h")
        operator.press("x", "y")
        operator.reads("NOT RUN backup did not finish", "! run now", "half done")
        operator.press("!", "y")
        operator.reads("all is well")
        operator.wait_until(lambda: app.jobs.count(schedule="backup", state="succeeded"))


SHOP = """
import pathlib, time
from workhorse import Workhorse, current_job

app = Workhorse(polling_interval=0.1, dead_after=2, retry_delay=0.01)

@app.job(name="export")
def export():
    pathlib.Path("began").touch()
    time.sleep(60 * (current_job().attempt == 1))
"""


@pytest.mark.databases("postgres")
def test_a_worker_is_stopped_by_a_signal(app, url, project, on_call):
    project.write("shop.py", SHOP)
    supervisor = project.start("run", "--processes", 1, "--app", "shop:app", "--db", url)
    job = app.job(lambda: None, name="export", retries=1).enqueue()
    wait_until((project.folder / "began").exists)
    (stopped,) = app.workers.list()
    os.kill(stopped.pid, signal.SIGSTOP)
    try:
        operator = on_call()
        operator.reads("stalled", f"#{job.id} export", str(stopped.pid), "D replace")
        operator.press("D")
        operator.reads("Replace", "kill")
        operator.press("y")
        operator.reads("all is well")
        assert wait_for_state(app, job, "succeeded").attempt == 2
        assert [(one.state, one.pid == stopped.pid) for one in app.workers.list()] == [("running", False)]
    finally:
        if any(one.id == stopped.id and one.state != "dead" for one in app.workers.list()):
            os.kill(stopped.pid, signal.SIGKILL)
        supervisor.terminate()
        supervisor.wait(30)
