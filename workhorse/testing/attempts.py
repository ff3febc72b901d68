"""Runs a sandbox's attempts one at a time, where the test can see them.

All of this is synchronous code. For `run_async` it runs in a portal, which hands its waits to the caller's loop.
"""

import asyncio
import contextlib
import contextvars
import copy
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from workhorse.core.attempt import hooks, leftovers, portal
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.hooks import AsyncHook, HookTask, Steps
from workhorse.core.attempt.job_loop import JobLoop
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.errors import InvalidInput, JobCancelled, JobTimeout
from workhorse.model.retries import signal_in
from workhorse.model.times import SECOND
from workhorse.runners.coroutine import CoroutineRunner

T = TypeVar("T")


class InlineAttempt(Attempt):
    """It keeps its error's frames with their variables, for the test's report and for a debugger."""

    def _fail(self, error: BaseException) -> Outcome:
        frames = signal_in(error).__traceback__
        outcome = super()._fail(error)
        assert self.error is not None
        BaseException.with_traceback(self.error, frames)
        return outcome


class _Inbox(SimpleQueue[Any]):
    """No other thread runs the loop, so the wait for a hook's task must let it go on."""

    def __init__(self, wait: Callable[[Any], object]) -> None:
        self._wait, self._items = wait, asyncio.Queue[Any]()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._items.put_nowait(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._wait(self._items.get())


class Performer:
    """Serves one run. `own_loop` returns the loop for async code, unless the run is on the caller's."""

    def __init__(self, context: Context, own_loop: Callable[[], asyncio.AbstractEventLoop] | None) -> None:
        self._context = context = copy.copy(context)
        job = running.get()
        context.loop, context.variables = JobLoop(), job.context.variables if job else contextvars.Context()
        self._own_loop = own_loop
        self._collector = leftovers.Collector()

    def close(self) -> None:
        self._context.loop.close()
        self._collector.close()

    def call_on_callers_loop(self, work: Callable[[], T]) -> "asyncio.Task[T]":
        loop, variables = self._loop(), contextvars.copy_context()
        variables.run(portal.pacer.set, None)  # The run must not take turns with the tasks of a job that waits for it.
        return asyncio.Task(self._context.loop.portals.call(work), loop=loop, context=variables)

    def check(self, claim: Claim) -> None:
        """Raises if this run cannot perform the job."""
        if self._context.registry.jobs[claim.name].is_async or self._has_async_hook:
            self._loop()

    def perform(self, claim: Claim) -> Attempt:
        """As in a worker, the job sees only those context variables that hooks have set."""
        attempt = InlineAttempt(claim, self._context, time.monotonic())
        assert attempt.definition

        def in_thread() -> None:
            self._context.variables.copy().run(attempt.perform, self._call)

        with _timed(attempt):
            if attempt.definition.is_async:
                self._wait(self._perform_async(attempt))
            elif self._own_loop is None or self._has_async_hook:  # The loop must go on meanwhile.
                self._wait(asyncio.to_thread(in_thread))
            else:
                in_thread()
        return attempt

    @property
    def _has_async_hook(self) -> bool:
        return any(map(inspect.isasyncgenfunction, self._context.registry.around_job))

    async def _perform_async(self, attempt: Attempt) -> None:
        ended: Future[Attempt] = Future()
        runner = CoroutineRunner(ended.set_result, self._collector)
        runner.start([attempt])
        try:
            await asyncio.shield(asyncio.wrap_future(ended))
        except asyncio.CancelledError:
            attempt.stopper.stop(JobCancelled("the sandbox's run was cancelled"))
            raise

    def _call(self, attempt: Attempt) -> None:
        if awaitable := attempt.call():  # A synchronous decorator has returned the job's coroutine.
            wait = partial(CoroutineRunner(lambda _: None, self._collector).wait_in_thread, awaitable, attempt)
            is_loop_running = self._own_loop is None or self._has_async_hook
            wait() if is_loop_running else self._wait(asyncio.to_thread(wait))

    # --- The worker's hooks

    def within_worker_hooks(self, work: Callable[[], T]) -> T:
        """Calls `work` with the caller's context variables. The hooks hear nothing of its failure, as in a worker."""
        context, callers = self._context, contextvars.copy_context()
        results, errors = list[T](), list[BaseException]()
        if not context.registry.around_worker:
            return work()

        def begin() -> None:
            context.variables = contextvars.copy_context()
            try:
                results.append(callers.run(work))
            except BaseException as error:
                errors.append(error)

        context.variables.run(hooks.run_within, context.registry.around_worker, (), begin, lambda _: False, self._steps)
        if errors:
            raise errors.pop()
        return results[0]

    def _steps(self, hook: AsyncHook) -> Steps:
        self._loop()
        return HookTask(hook, self._context.loop, contextlib.nullcontext, inbox=_Inbox(self._wait)).steps()

    # --- The loop

    def _loop(self) -> asyncio.AbstractEventLoop:
        if not self._context.loop.is_borrowed:
            with contextlib.suppress(RuntimeError):
                if self._own_loop and asyncio.get_running_loop():
                    raise InvalidInput("async code cannot run while this call blocks the loop: await run_async()")
            self._context.loop.borrow((self._own_loop or asyncio.get_running_loop)())
        return self._context.loop.get()

    def _wait(self, awaitable: "Coroutine[Any, Any, T] | asyncio.Future[T]") -> T:
        return self._loop().run_until_complete(awaitable) if self._own_loop else portal.wait_for(awaitable)


@contextlib.contextmanager
def _timed(attempt: Attempt) -> Iterator[None]:
    if attempt.claim.timeout is None:
        yield
        return
    seconds = attempt.claim.timeout / SECOND
    timer = threading.Timer(
        seconds, attempt.stopper.stop, [JobTimeout(f"the job ran past its timeout of {seconds:g} s")]
    )
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
