"""Write the fixture of the current revision: python -m tests.tables.write

Run it once for each release that changes the tables. A fixture stands for users' data: never write it again.
"""

import contextlib
import logging
import sqlite3
import tempfile
from datetime import UTC, date, datetime
from pathlib import Path
from unittest import mock

from workhorse import Workhorse, current_job

FAR_AHEAD = datetime(2200, 1, 1, tzinfo=UTC)


def application(url):
    app = Workhorse(url, retry_delay=0)
    app.queue("customer-*", ordered=True)

    @app.job
    def charge(invoice_id: int, due: date | None = None, declined: bool = False):
        current_job().progress(1, 2)
        logging.getLogger("shop").warning("charging %s", invoice_id)
        if declined and app.jobs.get(current_job().id).claim <= 2:
            raise RuntimeError("card declined")

    # So that the stored traceback names no folder of the machine that wrote it.
    charge.__wrapped__.__code__ = charge.__wrapped__.__code__.replace(co_filename="shop.py")
    app.schedule("digest", charge, params={"invoice_id": 0}, cron="0 8 * * 1-5", timezone="Europe/Zurich")
    return app


def fill(app):
    charge = app.find_job("charge")
    charge.enqueue(1, date(2030, 1, 31))
    charge.options(queue="customer-7", retries=1).enqueue(2, declined=True)
    charge.options(queue="customer-7", unique_key="invoice-3").enqueue(3)
    charge.options(perform_at=FAR_AHEAD, priority=-1, description="später 😀").enqueue(4)
    charge.options(expires_at=datetime(2000, 1, 1, tzinfo=UTC)).enqueue(5)
    app.queues.pause("mail", "maintenance")
    charge.options(queue="mail").enqueue(6)
    app.worker().drain()
    app.schedules.run("digest")
    app.worker().drain()
    app.schedules.pause("digest", "holidays")
    app.jobs.cancel(charge.enqueue(8).id)
    charge.options(queue="unsettled").enqueue(9)


def newer_jobs(app):
    """Kept apart, since version 0.1 runs the functions above too."""
    app.queue("partner", rate="100/s")
    app.job(lambda side: side * side, name="square", result=True)
    app.job(lambda: None, name="report")
    return app.find_job("square"), app.find_job("report")


def fill_newer(app):
    square, report = newer_jobs(app)
    with app.batch(then=report.call(), description="squares"):
        square.options(meta={"tenant": "acme"}).enqueue(2)
        square.options(queue="partner").enqueue(3)
        square.options(queue="reports").enqueue(4)
    square.options(debounce_key="side", perform_at=FAR_AHEAD).enqueue(5)
    app.queues.set("partner", concurrency=3, reason="a sale")
    app.types.pause("report", "a bad template")
    app.queues.pause("reports")
    app.worker().drain()


if __name__ == "__main__":
    from workhorse.tables.steps import revision

    target = Path(__file__).with_name(f"revision-{revision()}.db")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("socket.gethostname", return_value="app-1"),
        mock.patch.dict("os.environ", SUDO_USER="ops"),
    ):
        app = application(f"sqlite:///{folder}/jobs.db")
        fill_newer(app)
        fill(app)
        with contextlib.closing(sqlite3.connect(f"{folder}/jobs.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(target)])  # It refuses a file that exists.
