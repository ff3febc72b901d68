"""Frees what jobs leave behind, as the end of a program would: above all a connection with an open transaction.

Three things keep such an object alive: an error's traceback, a thread's local variables, and a reference cycle.
"""

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

from sqlalchemy import Pool, PoolProxiedConnection, event

from workhorse.db.idle import kept
from workhorse.model.tracebacks import outline, places_of

EVER = -1  # As a `garbage_age`, it asks for garbage of any age to be freed.
_TIME_TO_END, _TIME_TO_GATHER = 1.0, 0.02  # Seconds
_SHARE_OF_TIME = 0.05  # Full collections may take this share of the time, so that many failures stay fast.


@cache
def watch_pools(running: ContextVar[Any]) -> None:
    """From now on, each job notes the connections that it takes from any of SQLAlchemy's pools."""

    @event.listens_for(Pool, "checkout")
    def note(_raw: object, _record: object, connection: PoolProxiedConnection) -> None:
        if job := running.get():
            job.connections = [*filter(is_open, job.connections), weakref.ref(connection)]


def is_open(taken: "weakref.ref[PoolProxiedConnection]") -> bool:
    connection = taken()
    return connection is not None and connection.is_valid and not (connection.is_detached or connection in kept)


def without_variables(error: BaseException, *, keep_outline: bool) -> BaseException:
    """Cuts an error and its causes loose from the job's variables, which a traceback's frames keep alive.

    With `keep_outline`, each gets a traceback with the same files and lines, and no variables.
    """
    for one in _with_causes(error):
        # The error's class may forbid changes, as a frozen dataclass does. BaseException's own methods get around that.
        BaseException.with_traceback(one, outline(places_of(one.__traceback__)) if keep_outline else None)
        with contextlib.suppress(Exception):
            if isinstance(one, AttributeError):
                BaseException.__setattr__(one, "obj", None)
            vars(one).update({name: repr(value) for name, value in vars(one).items() if may_hold_locks(value)})
            if any(map(may_hold_locks, one.args)):
                harmless = tuple(repr(value) if may_hold_locks(value) else value for value in one.args)
                BaseException.__setattr__(one, "args", harmless)
    return error


def may_hold_locks(value: object) -> bool:
    """Whether it is a connection, a session or a cursor."""
    return hasattr(type(value), "rollback") or hasattr(type(value), "fetchone")


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (one := waiting.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            waiting += [one.__cause__, one.__context__]
            waiting += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            yield one


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Turns garbage collection off, for reading another thread's stack.

    Python 3.11 may collect garbage while it makes a frame object. The frame's thread can then run, and free it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def garbage_age() -> int:
    """Counts the collections that move objects to the oldest generation.

    If the count has not changed since a job began, its garbage is still young, and a cheap collection frees it.
    """
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


class _Request(NamedTuple):
    after: threading.Thread | None
    since: int
    connections: Sequence["weakref.ref[PoolProxiedConnection]"]
    then: Callable[[], object]


class Collector:
    """Collects garbage in a thread of its own, since the poller may be waiting for the very lock that it frees."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[_Request | None] = SimpleQueue()
        self._next_full_at = 0.0
        threading.Thread(target=self._serve, name="workhorse-collector", daemon=True).start()

    def collect(
        self,
        after: threading.Thread | None,
        since: int,
        connections: Sequence["weakref.ref[PoolProxiedConnection]"] = (),
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Once the thread has ended, frees the cycles made since that `garbage_age` (or EVER), and calls back."""
        self._inbox.put(_Request(after, since, connections, then))

    def close(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        for first in iter(self._inbox.get, None):
            if first.since == EVER:  # Idle threads end together, and one full collection will do for all.
                time.sleep(_TIME_TO_GATHER)
            more = [self._inbox.get() for _ in range(self._inbox.qsize())]
            self._collect_for([first, *filter(None, more)])
            if None in more:
                return
            del first, more  # They would keep the last jobs' arguments alive.

    def _collect_for(self, requests: list[_Request]) -> None:
        for thread in filter(None, (request.after for request in requests)):
            thread.join(_TIME_TO_END)
        since, began_at = min(request.since for request in requests), time.monotonic()
        may_be_old = since != garbage_age()
        gc.collect(1)  # Only the two young generations, which is cheap however large the heap is.
        is_needed = since == EVER or any(is_open(one) for request in requests for one in request.connections)
        if is_needed or (may_be_old and began_at > self._next_full_at):
            gc.collect()
            self._next_full_at = began_at + (time.monotonic() - began_at) / _SHARE_OF_TIME
        for request in requests:
            request.then()
