"""LISTEN and NOTIFY."""

import contextlib
import threading
from collections.abc import Callable

from workhorse.db.database import Database
from workhorse.notifiers.base import CHANNEL, BackgroundNotifier, log


class PostgresNotifier(BackgroundNotifier):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def send(self) -> None:
        # It has a transaction of its own, since PostgreSQL serialises the commits that carry a NOTIFY.
        self._database.read(lambda conn: conn.command(f"NOTIFY {CHANNEL}"))

    def listen(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        with contextlib.closing(self._database.connect()) as conn:
            if conn.pooled:
                log.info("a connection pooler cannot LISTEN; workers find jobs by polling")
                return
            conn.command(f"LISTEN {CHANNEL}")
            wake()  # Jobs may have come while nobody listened.
            while not stopped.is_set():
                for _ in conn.raw.notifies(timeout=1):
                    wake()
