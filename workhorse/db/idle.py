"""Connections that nobody uses are closed, so that a burst of work does not leave the server full."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from sqlalchemy import PoolProxiedConnection, QueuePool
from sqlalchemy.pool import ConnectionPoolEntry

from workhorse.db.on_demand import OnDemandThread

T = TypeVar("T")

IDLE_FOR = 3.0  # Seconds

# Workhorse's own connections stay checked out between uses. So a job in which one was opened has not leaked it.
kept: "WeakSet[PoolProxiedConnection]" = WeakSet()


class Idle(Generic[T]):
    """A stack of idle connections. Each is closed after `IDLE_FOR`, but one stays for a process that is seldom busy."""

    def __init__(self, close: Callable[[T], None]) -> None:
        self._close = close
        self._stack: deque[tuple[float, T]] = deque()
        self._closer = OnDemandThread("workhorse-idle", self._close_old, lambda: len(self) > 1)

    def __len__(self) -> int:
        return len(self._stack)

    def take(self) -> T | None:
        try:
            return self._stack.pop()[1]
        except IndexError:
            return None

    def put(self, connection: T) -> None:
        self._stack.append((time.monotonic(), connection))
        if len(self._stack) > 1:
            self._closer.start()

    def close_all(self) -> None:
        while (connection := self.take()) is not None:
            self._close(connection)

    def _close_old(self) -> None:
        time.sleep(IDLE_FOR / 3)
        with contextlib.suppress(IndexError):  # Other threads may take them all meanwhile.
            while len(self._stack) > 1 and time.monotonic() - self._stack[0][0] > IDLE_FOR:
                self._close(self._stack.popleft()[1])


logging.getLogger(f"{__name__}.ShrinkingPool").setLevel(logging.WARNING)  # SQLAlchemy quiets its own pools too.


class ShrinkingPool(QueuePool):
    """The pool of an Engine that we make. SQLAlchemy's own pools never close a connection for being idle."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._idle = Idle(self._discard)

    def _do_get(self) -> ConnectionPoolEntry:
        return self._idle.take() or super()._do_get()

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        self._idle.put(record)

    def _discard(self, record: ConnectionPoolEntry) -> None:
        record.close()
        super()._do_return_conn(record)  # The entry connects again when it is next taken.

    def dispose(self) -> None:
        self._idle.close_all()
        super().dispose()

    def checkedin(self) -> int:
        return len(self._idle)

    def checkedout(self) -> int:
        return super().checkedout() - len(self._idle)
