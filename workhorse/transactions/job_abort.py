"""Who may still use a job's connection, and how another thread ends its transaction."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from workhorse.db.database import PATIENCE, Database
from workhorse.model.errors import ClaimLost, DatabaseError


class Gate:
    """Keeps out the tasks and threads that outlive the job, once what they have begun is done.

    After an abort it keeps out everybody.
    """

    def __init__(self, refuse_if_left_behind: Callable[[], None]) -> None:
        self._refuse_if_left_behind = refuse_if_left_behind
        self._counting = threading.Lock()
        self._inside = 0
        self._is_shut = False
        self.is_aborted = False

    def refuse_if_aborted(self) -> None:
        if self.is_aborted:
            raise ClaimLost("the job was taken from this worker while it ran; its transaction was rolled back")

    def __enter__(self) -> None:
        with self._counting:
            self.refuse_if_aborted()
            if self._is_shut or not self._inside:
                self._refuse_if_left_behind()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._inside -= 1

    def shut(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Waits until nobody is inside, and calls `meanwhile` during the wait."""
        while True:
            with self._counting:
                self._is_shut = not self._inside
            if self._is_shut:
                return
            meanwhile()
            time.sleep(0.001)


log = logging.getLogger("workhorse.worker")

# Seconds
_PAUSE = 0.5
_WAIT_FOR_SERVER = 2


def interrupt(database: Database, raw: Any) -> None:
    """Makes the connection's running statement fail. Any thread may call this."""
    database.sql.cut(raw)
    with contextlib.suppress(*database.errors):
        database.sql.interrupt(raw)


class Abort:
    """Ends a job's transaction from outside, and so frees its locks.

    It works in a thread of its own, since the server or the job's statement may be slow to answer.
    """

    def __init__(self, database: Database, raw: Any, gate: Gate, cursors: Iterable[Any], mark: str | None) -> None:
        self._database, self._raw, self._gate, self._cursors, self._mark = database, raw, gate, cursors, mark
        self._can_cut = database.sql.can_end_sessions
        database.sql.cut(raw)
        work = self._end_session if self._can_cut else self._roll_back
        self._thread = threading.Thread(target=work, name="workhorse-abort", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is out of threads. Closing will still roll back.
            self._thread.start()

    def wait(self) -> None:
        """Returns when the connection may be closed."""
        if self._thread.is_alive():
            self._thread.join(_WAIT_FOR_SERVER if self._can_cut else None)

    def _end_session(self) -> None:
        """Has the server end the job's session.

        Cutting our end of the socket is not enough. The server does not notice that while it runs a statement or waits
        for a lock, and would keep the job's locks meanwhile.
        """
        give_up_at = time.monotonic() + PATIENCE
        while self._mark:
            try:
                return self._database.write(self._database.sql.end_session, self._mark)
            except DatabaseError as error:
                if time.monotonic() > give_up_at:
                    return log.warning("the database session of a lost job could not be ended: %s", error)
            time.sleep(_PAUSE)

    def _roll_back(self) -> None:
        sql, raw = self._database.sql, self._raw
        # The job may be running a statement straight on the driver's connection, which the gate does not count.
        interrupt(self._database, raw)
        self._gate.shut(lambda: interrupt(self._database, raw))
        for cursor in list(self._cursors):  # While a result is open, SQLite would interrupt the rollback too.
            cursor.close()
        with contextlib.suppress(*self._database.errors):  # A broken connection has no transaction.
            raw.rollback()
        sql.transaction_is_over(raw)
