"""Lets synchronous code inside an asyncio task wait without stopping the event loop.

A job's session is synchronous, also in an async job. If a call on it stopped the loop, a job that waits for a lock
would keep the job that holds the lock from ever finishing. So each task runs in a greenlet, its *portal*, which can
hand a wait over to the task from any depth of calls. Portals are used again, since a new one costs more than a job.
"""

import asyncio
import contextlib
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from sqlalchemy.util.concurrency import await_only, in_greenlet

T = TypeVar("T")

_MOST_IDLE = 100
_ABORT_EVERY = 0.05  # Seconds. An abort is repeated, since one that comes before its statement has no effect.
_RETURNED = object()

in_greenlet()  # SQLAlchemy 2.1 sets this up at its first call, which fails if two threads make it at once.


class Pacer:
    """Lets the tasks of one job take turns at `blocking` calls, since they share one connection.

    A synchronous call also holds back the job's other tasks, as any such call would. An awaited one does not.
    """

    blocked_on: "asyncio.Future[Any] | None" = None
    awaited_by: "asyncio.Task[Any] | None" = None

    def pause(self) -> Awaitable[object] | None:
        """Returns what a task of this job must wait for before its next step."""
        return asyncio.wait([self.blocked_on]) if self.blocked_on and not self.awaited_by else None

    def executor(self) -> Any:
        """Returns what runs this job's calls of `asyncio.to_thread`, or None for the loop's default."""

    def note_failure_of(self, awaited: object) -> None:
        """Hears of each future that raised into a task of this job."""


pacer: ContextVar[Pacer | None] = ContextVar("workhorse_pacer", default=None)
# The greenlets that are in a `blocking` call. A job's stack is read from here then, as no thread or task leads to it.
blocked: set[greenlet] = set()


class _Portal(greenlet):
    portals: "Portals"
    waiting: greenlet  # Where to go on: this greenlet, or one that SQLAlchemy has started inside it.
    result: Any = None

    def run(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        while True:
            assert self.parent is not None
            self.result = function(*args)
            del function, args
            function, args = self.parent.switch(_RETURNED)


class Portals:
    """The portals of one event loop."""

    def __init__(self) -> None:
        # These threads make the `blocking` calls, one at a time for each job. Their number has no limit, or jobs that
        # wait for a lock could leave its holder without a thread.
        self.threads = ThreadPoolExecutor(sys.maxsize, "workhorse-session")
        self._idle: list[_Portal] = []

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """Calls a synchronous function, which may use `wait_for` and `blocking`."""
        return await self._call(function, args)

    @types.coroutine
    def _call(self, function: Callable[..., T], args: tuple[object, ...]) -> Generator[Any, Any, T]:
        portal = self._idle.pop() if self._idle else _Portal()
        portal.parent = caller = getcurrent()
        portal.portals, portal.gr_context = self, caller.gr_context
        awaited = portal.switch(function, args)
        while awaited is not _RETURNED:
            try:
                raised = yield awaited
            except GeneratorExit:
                raise
            except BaseException as error:
                raised = error
            # The portal must switch back to the greenlet that resumes it now. With `asyncio.eager_task_factory`, a task
            # runs in its creator's greenlet until it first waits, and in the loop's after that.
            portal.parent = getcurrent()
            awaited = portal.waiting.switch(raised)
        result: T = portal.result
        portal.result = portal.gr_context = None
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(portal)
        return result


def _current() -> _Portal | None:
    found: greenlet | None = getcurrent()
    while found is not None and not isinstance(found, _Portal):
        found = found.parent
    return found


def is_inside() -> bool:
    return _current() is not None


def wait_for(awaitable: Awaitable[T], paced_by: Pacer | None = None) -> T:
    """Does what `await` does, for code inside a portal."""
    steps: Any = awaitable if hasattr(awaitable, "send") else awaitable.__await__()
    raised: BaseException | None = None
    while True:
        while paced_by and (pause := paced_by.pause()):
            try:
                wait_for(pause)
            except asyncio.CancelledError as error:
                raised = error
        try:
            awaited = steps.send(None) if raised is None else steps.throw(raised)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        portal = _current()
        assert portal is not None and portal.parent is not None
        portal.waiting = getcurrent()
        raised = portal.parent.switch(awaited)
        if raised is not None and paced_by:
            paced_by.note_failure_of(awaited)


def blocking(call: Callable[[], T], abort: Callable[[], None] | None = None) -> T:
    """Makes a call that may wait. Inside a portal it runs in a thread, and `abort` ends its wait after a cancel."""
    portal, is_awaited = _current(), in_greenlet()  # SQLAlchemy runs the calls of an AsyncSession in a greenlet.
    if is_awaited:
        await_only(_nothing())  # An AsyncConnection refuses a call that has awaited nothing.
    if portal is None:
        return call()
    its_job = pacer.get() or Pacer()
    wait_for_turn(abort)
    its_job.blocked_on = future = asyncio.wrap_future(portal.portals.threads.submit(copy_context().run, call))
    its_job.awaited_by = asyncio.current_task() if is_awaited else None
    try:
        blocked.add(getcurrent())
        return wait_for(asyncio.shield(future))
    except asyncio.CancelledError:
        _outlast(future, abort)
        future.exception()  # This marks the error that the abort has caused as seen, or asyncio would log it.
        raise
    finally:
        blocked.discard(getcurrent())
        its_job.blocked_on = its_job.awaited_by = None


def wait_for_turn(abort: Callable[[], None] | None = None) -> None:
    """Returns when no other task of this job is in a `blocking` call."""
    its_job = pacer.get()
    while its_job and (other := its_job.blocked_on) and is_inside():
        try:
            wait_for(asyncio.wait([other]))
        except asyncio.CancelledError:
            _outlast(other, abort)
            raise


def _outlast(call: "asyncio.Future[Any]", abort: Callable[[], None] | None) -> None:
    """Waits for a call in spite of cancels, since the connection must not be closed while it is in use."""
    while not call.done():
        if abort:
            abort()
        with contextlib.suppress(asyncio.CancelledError):
            wait_for(asyncio.wait([call], timeout=_ABORT_EVERY))


async def _nothing() -> None:
    pass
