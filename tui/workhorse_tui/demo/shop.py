"""The shop's jobs, queues and schedules. The work is sleep; the failures are real exceptions."""

import logging
import random
import socket
import threading
import time
from functools import partial
from smtplib import SMTPConnectError

from workhorse import Workhorse, current_job

log = logging.getLogger("shop")

CUSTOMERS = tuple(f"customer-{number}" for number in (17, 23, 42, 58, 71, 96))
RELEASE = "v42"
USUAL_SECONDS = {
    "charge": 0.05,
    "send_mail": 0.1,
    "resize_image": 0.15,
    "ship_order": 1,
    "call_webhook": 0.3,
    "post_ledger": 0.1,
}
HANGING_ORDER = 51_000


class Shop:
    def __init__(self, url: str) -> None:
        self.app = app = Workhorse(url, polling_interval=0.5, release=RELEASE)
        self.is_mail_down = False
        self.is_gateway_hanging = False
        self.is_bank_silent = False
        self.closing = threading.Event()
        app.queue("mail", concurrency=4)
        app.queue("images", concurrency=2)
        app.queue("customer-*", ordered=True)
        app.queue("ledger", max_wait="2s")
        app.queue("prices", max_wait="10s")
        app.queue("translations", concurrency=4, rate="30/m")
        self.translate = app.job(self._translate, name="translate", queue="translations")
        self.post_ledger = app.job(self._post_ledger, name="post_ledger", queue="ledger")
        self.charge = app.job(self._charge, name="charge", queue="billing")
        self.send_mail = app.job(self._send_mail, name="send_mail", queue="mail")
        self.resize_image = app.job(self._resize_image, name="resize_image", queue="images", timeout=30)
        self.ship_order = app.job(self._ship_order, name="ship_order")
        self.call_webhook = app.job(self._call_webhook, name="call_webhook", retries=5)
        self.rebuild_index = app.job(self._rebuild_index, name="rebuild_index", timeout="5m")
        self.sync_prices = app.job(self._sync_prices, name="sync_prices", queue="prices")
        self.export = app.job(self._export, name="export")

    def declare_schedules(self) -> None:
        app = self.app
        app.schedule("search_index", self.rebuild_index, every="5s")
        # This schedule is due more often than its job can run, so its queue slowly floods.
        app.schedule(
            "price_feed", self.sync_prices, cron="*/2 * * * * *", overlap="allow", max_lateness="1h", timezone="UTC"
        )
        app.schedule("stock_report", self.export, params={"report": "stock"}, cron="*/5 * * * * *", timezone="UTC")
        app.schedule(
            "morning_digest", self.export, params={"report": "digest"}, cron="0 8 * * 1-5", timezone="Europe/Zurich"
        )
        app.schedule(
            "cleanup",
            "workhorse.builtin.cleanup_succeeded_jobs",
            params={"max_age": "1h"},
            cron="*/10 * * * *",
            timezone="UTC",
        )

    def declare_night(self, hour: int) -> None:
        declare = partial(self.app.schedule, job=self.export, timezone="UTC")
        # A backup by day would slow the shop down, so one that is missed is not made up by itself.
        declare("backup", params={"report": "backup"}, cron=f"30 {hour} * * *", catch_up="skip", grace="10m")
        declare("sales_report", params={"report": "sales"}, cron=f"15 {hour} * * *")
        declare("sitemap", params={"report": "sitemap"}, cron=f"0 {(hour + 1) % 3}-23/3 * * *")

    def take_orders(self) -> None:
        """Enqueues the jobs of one order after another, until the shop closes."""
        order = 52_000
        while not self.closing.wait(random.uniform(1, 4)):
            order, customer = order + 1, random.choice(CUSTOMERS)
            self.charge.enqueue(order, "tok_4242")
            self.ship_order.options(queue=customer).enqueue(order)
            self.send_mail.enqueue(f"{customer}@example.com", "receipt")
            self.resize_image.enqueue(f"products/{order % 997}.jpg", 640)
            self.call_webhook.enqueue(order)
            self.post_ledger.enqueue(order)

    def _work(self, seconds: float) -> None:
        self.closing.wait(random.uniform(0.5, 1.5) * seconds)

    def _charge(self, order: int, card_token: str) -> None:
        while self.is_gateway_hanging:
            time.sleep(1)
        self._work(USUAL_SECONDS["charge"])

    def _post_ledger(self, order: int) -> None:
        if order == HANGING_ORDER and self.is_bank_silent:
            self.is_bank_silent = False
            bank, other_end = socket.socketpair()
            with bank, other_end:
                bank.recv(1)
        self._work(USUAL_SECONDS["post_ledger"])

    def _send_mail(self, to: str, template: str) -> None:
        if self.is_mail_down:
            raise SMTPConnectError(421, "mail.example.com is not available")
        self._work(USUAL_SECONDS["send_mail"])

    def _resize_image(self, path: str, width: int) -> None:
        self._work(10 * USUAL_SECONDS["resize_image"])  # The latest release has made it slower.

    def _ship_order(self, order: int) -> None:
        self._work(USUAL_SECONDS["ship_order"])
        log.info("order %s is on its way", order)

    def _call_webhook(self, order: int) -> None:
        self._work(USUAL_SECONDS["call_webhook"])
        if random.random() < 0.08:
            raise TimeoutError("partner.example.com did not answer in time")

    def _rebuild_index(self) -> None:
        job, shelves = current_job(), 40
        for shelf in range(1, shelves + 1):
            job.raise_if_cancelled()
            self._work(1)
            job.progress(shelf, shelves)
            log.info("indexed shelf %s of %s", shelf, shelves)

    def _translate(self, product: int) -> None:
        self._work(0.3)

    def _sync_prices(self) -> None:
        self._work(6)

    def _export(self, report: str) -> None:
        self._work(0.5)
        log.info("exported the %s report", report)
