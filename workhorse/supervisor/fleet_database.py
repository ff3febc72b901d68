"""The database as a supervisor reaches it, for metrics and failed boots, without importing the application."""

import contextlib
import logging
import threading
from typing import TYPE_CHECKING

from workhorse.model.errors import DatabaseError, WorkhorseError

if TYPE_CHECKING:
    from workhorse.app import Workhorse

log = logging.getLogger("workhorse.supervisor")

_WAIT_AT_EXIT = 3.0  # Seconds


class FleetDatabase:
    def __init__(self, url: str | None) -> None:
        self._url = url
        self._app: Workhorse | None = None
        self._last_report: threading.Thread | None = None

    def learn_url(self, url: str) -> None:
        self._url = self._url or url

    def open(self) -> "Workhorse":
        if self._url is None:
            raise DatabaseError("only the application knows the database, and no worker has booted yet")
        if self._app is None:
            try:
                from workhorse.app import Workhorse  # Only a supervisor that needs it pays for its memory.
            except ImportError as error:  # A deploy may have removed this process's release.
                raise DatabaseError(f"the supervisor cannot open the database: {error}") from None
            self._app = Workhorse(self._url)
        return self._app

    def report_boot_failure(self, seat: str, reason: str, pid: int | None) -> None:
        """Records the failure in a thread, since its reason may well be a database that does not answer."""

        def report() -> None:
            try:
                self.open().workers.report_boot_failure(seat, reason, pid)
            except WorkhorseError as error:
                log.debug("%s: its failed boot is not in the database: %s", seat, error)

        with contextlib.suppress(RuntimeError):  # The system may grant no more threads.
            thread = threading.Thread(target=report, daemon=True)
            thread.start()
            self._last_report = thread

    def wait_for_report(self) -> None:
        if self._last_report:
            self._last_report.join(_WAIT_AT_EXIT)
