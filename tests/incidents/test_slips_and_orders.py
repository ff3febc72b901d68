"""Jobs that must be moved, a slip that must be taken back, and an order that must be found."""

import threading
import time

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse
from workhorse.core import job_search

pytestmark = pytest.mark.databases("sqlite")


def test_a_customers_flood_is_moved_aside(app, on_call):
    app.queue("mail", concurrency=2, max_wait=1)
    mail = app.job(lambda tenant, locale="": time.sleep(0.25), name="send_mail", queue="mail")
    mail.enqueue_many([{"tenant": "globex", "locale": "en"}] * 300)
    others = mail.enqueue_many([{"tenant": "acme", "locale": "en"}] * 6)
    is_over = threading.Event()

    def go_on_flooding():
        while not is_over.wait(0.2):
            mail.enqueue_many([{"tenant": "globex", "locale": "en"}] * 5 + [{"tenant": "initech", "locale": "en"}])

    flooding = threading.Thread(target=go_on_flooding)
    flooding.start()
    try:
        with app.worker():
            operator = on_call()
            operator.reads("queue mail is", '% tenant="globex"', "m move aside")
            operator.press("m")
            operator.type("mail-globex")
            operator.press("enter")
            operator.reads("Move to queue mail-globex?", " send_mail", "Queue mail-globex runs 1 job at a time")
            operator.press("y")
            operator.reads("Moved ")
            wait_for_state(app, others[-1], "succeeded")
    finally:
        is_over.set()
        flooding.join()
    moved = app.jobs.list(queue="mail-globex", state="waiting")
    assert len(moved) > 100 and {job.arguments["tenant"] for job in moved} == {"globex"}


def test_a_renamed_jobs_backlog_runs_under_its_new_name(app, on_call):
    done = []
    app.job(lambda invoice: done.append(invoice), name="billing.charge")
    worker = app.worker().start()
    try:
        old = Workhorse(app.engine).job(lambda invoice: None, name="shop.charge", queue="billing")
        old.enqueue_many([{"invoice": n} for n in range(40)])
        operator = on_call()
        operator.reads("no live worker knows shop.charge", "m rename")
        operator.press("m", "enter")
        operator.reads("Move to the name billing.charge?", "40 shop.charge")
        operator.press("y")
        operator.reads("Moved 40 jobs", "Nothing is wrong")
        wait_until(lambda: done == list(range(40)))
    finally:
        worker.shutdown()


@pytest.mark.timeout(180)
def test_a_bulk_cancel_is_undone_and_earlier_cancels_stay(app, on_call):
    may_end, ran = threading.Event(), []
    export = app.job(lambda row: may_end.wait(170) and ran.append(row), name="export", queue="exports")
    jobs = export.enqueue_many([{"row": n} for n in range(100_006)])
    earlier = [app.jobs.cancel(job.id).id for job in jobs[1:6]]
    with app.worker():
        try:
            wait_for_state(app, jobs[0], "started")
            operator = on_call()
            operator.press("2", "X")
            operator.reads("100,000 jobs that are waiting", "100,000 export")
            operator.press("y")
            operator.reads("Cancelled 100,000 jobs. On the Log, u undoes it.")
            operator.press("6")
            operator.reads("all jobs 100,000 jobs", "u undo")
            operator.press("u")
            operator.reads("Undo this cancel?", "100,000 jobs: 100,000 export", "100,000 to waiting")
            operator.press("y")
            operator.reads("Undone: 100,000 jobs restored.", "undone; 100,000 jobs")
            assert app.jobs.count(state="waiting") == 100_000
        finally:
            may_end.set()
        wait_until(lambda: len(ran) > 3)
    assert ran[:3] == [0, 6, 7] and sorted(job.id for job in app.jobs.list(state="cancelled")) == earlier


def test_an_orders_number_leads_to_the_failed_job_that_it_enqueued(app, on_call, monkeypatch):
    monkeypatch.setattr(job_search, "STRETCH", 10)
    ship = app.job(lambda: None, name="ship")

    @app.job(name="send_receipt")
    def send_receipt(to: str):
        if to.endswith(".invalid"):
            raise ValueError(f"no such mailbox: {to}")

    @app.job(name="place_order")
    def place_order(order: int):
        ship.enqueue()
        send_receipt.enqueue("ann@example" + (".invalid" if order == 4711 else ".com"))

    place_order.enqueue_many([{"order": order} for order in (*range(4700, 4720), 47110)])
    with app.worker():
        wait_until(lambda: app.jobs.count(state="finished") == 63)
        operator = on_call()
        operator.press(":")
        operator.type("4711")
        operator.press("enter")
        operator.reads("place_order", "order=4711", "1 of 1", gone="47110")
        operator.press("enter")
        operator.reads("place_order succeeded", "2 jobs: 1 failed, 1 succeeded", "send_receipt ValueError: no such")
        operator.press(">")
        operator.reads("send_receipt failed", "#12 enqueued it", "no such mailbox: ann@example.invalid", "r retry")


def test_a_search_shows_its_matches_as_it_goes_and_can_be_stopped(app, on_call, monkeypatch):
    step, gate, stretches = job_search.step, threading.Semaphore(0), []

    def held_step(conn, where, first_id):
        if first_id < 40:  # The newest stretch is read again and again, for new matches.
            gate.acquire(timeout=30)
            stretches.append(first_id)
        return step(conn, where, first_id)

    monkeypatch.setattr(job_search, "STRETCH", 10)
    monkeypatch.setattr(job_search, "step", held_step)
    app.job(lambda tenant: None, name="mail").enqueue_many([{"tenant": "ab"[n % 10 == 0]} for n in range(40)])
    operator = on_call()
    operator.press("2", "/")
    operator.type('tenant="b"')
    operator.press("enter")
    operator.reads("1 of 1, searching, 25%", "esc stop searching")
    gate.release()
    operator.reads("1 of 2, searching, 50%")
    operator.press("esc")
    gate.release(3)
    operator.reads("1 of 3, only the newest 75% searched")
    assert stretches == [30, 20]
