"""Sets the demo up through the public operations, and clears it away."""

import contextlib
import logging
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial

import psutil

from workhorse.model.errors import WorkhorseError
from workhorse_tui.demo.history import invent_past, invent_runs, with_invented_depth
from workhorse_tui.demo.shop import CUSTOMERS, HANGING_ORDER, Shop
from workhorse_tui.demo.worker import DOOMED
from workhorse_tui.session import Session

_BACKLOG = 418
_BLOCKED = 186
_LOST_MAILS = 230
_PRODUCTS = 240
_PATIENCE = 60.0


@contextlib.contextmanager
def demo_session(pool_size: int | None, output: int) -> Iterator[Session]:
    """Yields the demo's session, whose worker the caller starts. The other workers print to descriptor `output`."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="workhorse-demo-", ignore_cleanup_errors=True))
        url = f"sqlite:///{folder}/shop.db"
        shop = Shop(url)
        app = shop.app
        stack.callback(app.close)
        app.migrate()
        invent_past(shop, opened_at := app.reports.now())
        hanging, *_ = shop.post_ledger.enqueue_many({"order": HANGING_ORDER + n} for n in range(_BLOCKED + 1))
        first = shop.charge.enqueue(51_500, "tok_4242")
        doomed = stack.enter_context(_worker_process(url, DOOMED, output))
        _lose_mails(shop)
        invent_runs(shop, opened_at)
        _until(lambda: app.jobs.get(first.id).state == "started")
        _suspend(doomed, lambda: app.queues.pause("newsletter", "waiting for the new template"))
        stack.enter_context(_worker_process(url, "healthy", output))
        _pile_up_work(shop)
        _until(lambda: app.jobs.get(hanging.id).state == "started")
        _until(lambda: any(problem.kind == "stuck" for problem in app.problems()))

        shop.declare_schedules()
        orders = threading.Thread(target=shop.take_orders, name="demo-orders", daemon=True)
        orders.start()
        stack.callback(orders.join)
        stack.callback(shop.closing.set)
        yield Session(
            app,
            worker=app.worker(pool_size=pool_size or 8),
            title="demo shop",
            amend_history=partial(with_invented_depth, app.reports.now(), _BACKLOG),
            on_drain=shop.closing.set,
        )


@contextlib.contextmanager
def _worker_process(url: str, role: str, output: int) -> Iterator["subprocess.Popen[bytes]"]:
    # The worker gets its own process group, so that the kernel wakes a stopped one to exit if the demo is killed.
    command = [sys.executable, "-P", "-m", "workhorse_tui.demo.worker", url, role]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def _until(has_happened: Callable[[], bool]) -> None:
    give_up_at = time.monotonic() + _PATIENCE
    while not has_happened():
        if time.monotonic() > give_up_at:
            raise WorkhorseError("the demo's worker process did not start")
        time.sleep(0.03)


def _suspend(process: "subprocess.Popen[bytes]", write: Callable[[], object]) -> None:
    """Stops a worker's process, so that its job stays stuck.

    A killed worker's job would be recovered too soon. `write` changes the database, which proves that the stopped
    process does not hold the write lock.
    """
    with ThreadPoolExecutor(1) as pool:
        while True:
            process.send_signal(signal.SIGSTOP)
            _until(lambda: process.poll() is not None or psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            writing = pool.submit(write)
            if wait([writing], timeout=0.3).done:
                return
            process.send_signal(signal.SIGCONT)  # It was stopped with SQLite's write lock, so let it release that.
            writing.result()


def _lose_mails(shop: Shop) -> None:
    shop.send_mail.enqueue_many({"to": f"customer-{n}@example.com", "template": "receipt"} for n in range(_LOST_MAILS))
    shop.is_mail_down = True
    logging.disable()  # The failures' tracebacks are kept with the jobs, and would bury the log.
    try:
        shop.app.worker(queues=["mail"]).drain()
    finally:
        logging.disable(logging.NOTSET)
        shop.is_mail_down = False


def _pile_up_work(shop: Shop) -> None:
    shop.charge.enqueue_many({"order": 51_501 + n, "card_token": "tok_4242"} for n in range(_BACKLOG))
    newsletter = shop.send_mail.options(queue="newsletter")
    newsletter.enqueue_many({"to": f"reader{n}@example.com", "template": "news"} for n in range(64))
    shop.send_mail.options(delay=timedelta(days=1)).enqueue_many(
        {"to": f"{name}@example.com", "template": "review"} for name in CUSTOMERS
    )
    shop.rebuild_index.enqueue()
    with shop.app.batch(then=shop.export.call("stock"), description="stock count"):
        shop.export.enqueue_many({"report": f"shelf {n}"} for n in range(1, 7))
    with shop.app.batch(then=shop.export.call("catalogue"), description="French catalogue"):
        shop.translate.enqueue_many({"product": n} for n in range(_PRODUCTS))
