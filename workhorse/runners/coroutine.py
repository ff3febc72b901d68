"""Runs async jobs as tasks on one event loop, so that they can share clients and pools, and take no thread.

What a job has gathered ends with it, and it lasts until its calls in the loop's executor have returned.
Its other tasks go on, since one may serve a client that jobs share.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from workhorse.core.attempt import forked, leftovers, portal
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.job_loop import JobLoop
from workhorse.core.attempt.stopper import SUSPENDED_NAP, Stoppable
from workhorse.host import private_names

T = TypeVar("T")


class CoroutineRunner:
    def __init__(self, finished: Callable[[Attempt], None], collector: leftovers.Collector) -> None:
        self._finished, self._collector = finished, collector
        # asyncio holds its tasks only weakly, so a task that nothing else refers to could be collected.
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}
        self._started = self._ended = 0  # The poller writes the first and the loop the second, so they need no lock.

    @property
    def busy(self) -> int:
        return self._started - self._ended

    def start(self, attempts: Sequence[Attempt]) -> None:
        self._started += len(attempts)
        loop = attempts[0].context.loop
        loop.get().call_soon_threadsafe(self._create_tasks, loop, attempts)

    def wait_in_thread(self, awaitable: Awaitable[Any], attempt: Attempt) -> None:
        """Awaits what a synchronous function has returned, such as a decorator around an async job."""
        loop = attempt.context.loop
        event_loop, ended = loop.get(), loop.inbox()
        awaiting = loop.portals.call(self._await_for_thread, awaitable, attempt)
        asyncio.run_coroutine_threadsafe(awaiting, event_loop).add_done_callback(ended.put)
        if (error := ended.get().result()) is not None:
            raise error

    def _await_for_thread(self, awaitable: Awaitable[Any], attempt: Attempt) -> BaseException | None:
        # A future would turn a cancel or an exit into something else, so the error goes back as a value.
        try:
            _TasksOfJob(attempt).run(awaitable)
        except BaseException as error:
            return error
        return None

    def _create_tasks(self, loop: JobLoop, attempts: Sequence[Attempt]) -> None:
        attempts[0].context.crash_record.note_loop()
        age, call, event_loop = leftovers.garbage_age(), loop.portals.call, loop.get()
        for attempt in attempts:
            variables = attempt.context.variables.copy()  # Nothing that one job sets reaches the next.
            task = asyncio.Task(call(self._perform, attempt, age), loop=event_loop, context=variables)
            self._tasks[attempt] = task
            if loop.is_borrowed:
                task.add_done_callback(partial(self._replace_if_cancelled, attempt))

    def _replace_if_cancelled(self, attempt: Attempt, task: asyncio.Task[None]) -> None:
        """An application may cancel all tasks of its loop. One that had not begun would never end its attempt."""
        if task.cancelled() and attempt.outcome is None:
            self._create_tasks(attempt.context.loop, [attempt])

    def _perform(self, attempt: Attempt, garbage_age: int) -> None:
        attempt.perform(_run)
        del self._tasks[attempt]
        self._ended += 1
        if attempt.leaves_garbage:
            self._collector.collect(None, garbage_age, attempt.connections, partial(self._finished, attempt))
        else:
            self._finished(attempt)

    def close(self) -> None:
        self._tasks.clear()


def _run(attempt: Attempt) -> None:
    if awaitable := attempt.call():
        _TasksOfJob(attempt).run(awaitable)


def _keep_waiting() -> None:
    """An interrupt that does nothing, for the time in which an ended job's last tasks and calls are awaited.

    The poller takes a lost job that has no interrupt for abandoned, and would stop waiting for it.
    """


class _TasksOfJob(portal.Pacer):
    """The tasks of one job, and the threads that work for them. The job's own task makes this."""

    _executor: ThreadPoolExecutor | None = None

    def __init__(self, attempt: Attempt) -> None:
        self.attempt: Attempt | None = attempt  # None once the job's coroutine has ended.
        self._main: Any = asyncio.current_task()
        self._gathered: set[asyncio.Future[Any]] = set()
        self._calls: dict[Future[Any], asyncio.Task[Any] | None] = {}  # Each with the task that made it.
        portal.pacer.set(self)

    def run(self, awaitable: Awaitable[Any]) -> None:
        attempt = self.attempt
        assert attempt
        try:
            with Stoppable(attempt.stopper):
                attempt.coroutine = awaitable
                attempt.keep_result(forked.call_in_parent(portal.wait_for, awaitable, self))
        except BaseException:
            if self.awaited_by:  # Another task is in a statement, which would hold up the rollback.
                self.awaited_by.cancel()
            raise
        finally:
            if self._gathered or self._executor:
                attempt.stopper.interrupt = _keep_waiting
                with contextlib.suppress(asyncio.CancelledError):
                    portal.wait_for(self._end())
            self.attempt = self._main = attempt.stopper.interrupt = attempt.coroutine = None

    def pause(self) -> Awaitable[object] | None:
        if self.attempt and self.attempt.stopper.suspended_at and self.attempt.stopper.is_suspended:
            return asyncio.sleep(SUSPENDED_NAP)
        return self.blocked_on and super().pause()

    def note_failure_of(self, awaited: object) -> None:
        """Notes the children of a `gather` that has failed, so that `_end` cancels them.

        When one child fails, asyncio lets the others run on with nobody to wait for them.
        """
        for child in private_names.gathered_by(awaited):
            self._gathered.add(child)
            child.add_done_callback(self._gathered.discard)

    def executor(self) -> Any:
        return self if self.attempt else None

    def submit(self, call: Callable[..., T], *args: Any) -> Future[T]:
        """Runs a call in a thread of this job's own, so that nothing it leaves there reaches another job."""
        self._executor = self._executor or ThreadPoolExecutor(thread_name_prefix="workhorse-executor")
        # stacks/frames.py finds this thread by the lambda's variable `call`, to show where the job is.
        future = self._executor.submit(lambda: call(*args))
        self._calls[future] = asyncio.current_task()
        future.add_done_callback(self._calls.pop)
        return future

    async def _end(self) -> None:
        main = self._main
        while unfinished := [child for child in self._gathered if child.cancel()]:
            await asyncio.wait(unfinished)
        # Cancelling a task does not stop a call that it has running in a thread, so we wait for such calls here. A task
        # that still lives waits for its own.
        orphans = [call for call, task in self._calls.copy().items() if not task or task is main or task.done()]
        await asyncio.gather(*map(asyncio.wrap_future, orphans), return_exceptions=True)
        if self._executor:
            self._executor.shutdown(wait=not self._calls)
