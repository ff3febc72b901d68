"""Runs the application's generator hooks, `around_job` and `around_worker`, around a piece of work.

An async hook is first made into a plain generator, so that `run_within` treats both kinds alike. It always runs on the
jobs' loop, where the shared clients are, and in one task from its start to its end.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import AsyncGeneratorType
from typing import Any

from workhorse.core.attempt import portal
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.core.attempt.job_loop import JobLoop
from workhorse.core.attempt.stopper import Stoppable
from workhorse.model.errors import InvalidInput
from workhorse.registry import Registry

Hook = Callable[..., Any]

_RETURNED = object()

AsyncHook = AsyncGenerator[object, None]
Steps = Generator[None, None, None]
Scope = Callable[[], contextlib.AbstractContextManager[None]]


def around_attempts(registry: Registry) -> Callable[..., None]:
    """Returns what runs an attempt's work within the `around_job` hooks."""

    def enclose(attempt: Attempt, work: Callable[[], None], report: Callable[[BaseException], bool]) -> None:
        run_within(registry.around_job, (CurrentJob(attempt),), work, report)

    return enclose


def _as_plain(hook: AsyncHook) -> Steps:
    """Makes a plain generator of an async hook.

    The hook runs in the caller's task if there is one, and else in a new task. A job's timeout interrupts it only
    before its `yield`, so that its clean-up is not cut short.
    """
    attempt = running.get()
    if attempt is None:
        return _in_this_task(hook, contextlib.nullcontext)
    starting = partial(_start_for_job, attempt)
    return (
        _in_this_task(hook, starting) if portal.is_inside() else HookTask(hook, attempt.context.loop, starting).steps()
    )


def run_within(
    hooks: Sequence[Hook],
    args: tuple[object, ...],
    work: Callable[[], None],
    report: Callable[[BaseException], bool],
    as_plain: Callable[[Any], Iterator[object]] = _as_plain,
) -> None:
    """Calls `work` at the `yield` of each hook, the first outermost. Its error is raised there, and then again here.

    `report` gets what a hook raises after its `yield`. If it returns True, the error goes no further.
    `as_plain` makes a plain generator of an async one.
    """
    entered: list[tuple[Hook, Any]] = []
    error: BaseException | None = None
    try:
        for hook in hooks:
            steps = hook(*args)
            if type(steps) is AsyncGeneratorType:
                steps = as_plain(steps)
            if next(steps, _RETURNED) is _RETURNED:
                raise InvalidInput(f"the hook {_name(hook)} returned without a yield")
            entered.append((hook, steps))
        work()
    except BaseException as raised:
        error = raised
    while entered:
        hook, steps = entered.pop()
        try:
            if (next(steps, _RETURNED) if error is None else _throw(steps, error)) is not _RETURNED:
                steps.close()
                raise InvalidInput(f"the hook {_name(hook)} has a second yield")
        except BaseException as raised:
            if not _is_passed_on(error, raised) and not report(raised):
                error = raised
    if error is not None:
        try:
            raise error
        finally:
            del error  # This frame is in its traceback, and the cycle would keep the job's objects alive.


def _throw(steps: Any, error: BaseException) -> object:
    try:
        return steps.throw(error)
    except StopIteration:
        return _RETURNED


def _is_passed_on(error: BaseException | None, raised: BaseException) -> bool:
    """Whether a hook has only let the work's `error` through, and has not raised one of its own."""
    # A `contextmanager` sets the traceback of an error that passes through it, which a frozen class refuses.
    if isinstance(raised, AttributeError) and raised.__context__ is error and "__traceback__" in str(raised):
        return error is not None
    # Python wraps a StopIteration that passes through a generator.
    return raised is error or (isinstance(error, StopIteration | StopAsyncIteration) and raised.__cause__ is error)


def _name(hook: Hook) -> str:
    return str(getattr(hook, "__name__", hook))


def _start_for_job(attempt: Attempt) -> Stoppable:
    portal.pacer.set(portal.pacer.get() or portal.Pacer())  # The tasks that the hook creates are the job's too.
    return Stoppable(attempt.stopper)


async def _start(hook: AsyncHook) -> bool:
    """Runs the hook up to its `yield`. Returns whether it has one."""
    return await anext(hook, hook) is not hook


async def _finish(hook: AsyncHook, error: BaseException | None) -> bool:
    """Runs the rest of the hook. Returns whether it has a second `yield`."""
    try:
        await (anext(hook) if error is None else hook.athrow(error))
    except StopAsyncIteration:
        return False
    await hook.aclose()
    return True


def _in_this_task(hook: AsyncHook, starting: Scope) -> Steps:
    with starting():
        if not portal.wait_for(_start(hook)):
            return
    try:
        yield
    except BaseException as error:
        yields_again = portal.wait_for(_finish(hook, error))
    else:
        yields_again = portal.wait_for(_finish(hook, None))
    if yields_again:
        yield


class HookTask:
    """Runs a hook in a task of its own, for a thread that waits for each of its two halves.

    `on_early_end` is called if the task is cancelled at the `yield`, as by a TaskGroup in the hook. The thread waits on
    `inbox`, which by default comes from `JobLoop.inbox`.
    """

    def __init__(
        self,
        hook: AsyncHook,
        loop: JobLoop,
        starting: Scope,
        on_early_end: Callable[[], None] = lambda: None,
        inbox: SimpleQueue[Any] | None = None,
    ) -> None:
        self._hook, self._loop, self._starting, self._on_early_end = hook, loop, starting, on_early_end
        self._halves: SimpleQueue[bool | BaseException] = loop.inbox() if inbox is None else inbox
        self._work_ended: Future[BaseException | None] = Future()
        self._work_ended.set_running_or_notify_cancel()

    def steps(self) -> Steps:
        self._loop.get().call_soon_threadsafe(self._create_task)
        if not self._wait_for_half():
            return
        # The work runs in this thread, and must see the context variables that the hook has set in its task.
        tokens = [one.set(value) for one, value in self._variables.items() if one.get(self) is not value]
        try:
            yield
        except BaseException as error:
            self._work_ended.set_result(error)
        else:
            self._work_ended.set_result(None)
        try:
            yields_again = self._wait_for_half()
        finally:
            del self._work_ended  # It holds the error, whose traceback holds this object: a cycle.
            for token in tokens:
                token.var.reset(token)
        if yields_again:
            yield

    def _wait_for_half(self) -> bool:
        if isinstance(outcome := self._halves.get(), bool):
            return outcome
        try:
            raise outcome
        finally:
            del outcome

    def _create_task(self) -> None:
        self._task = asyncio.Task(self._loop.portals.call(lambda: portal.wait_for(self._run())))
        self._task.add_done_callback(self._note_if_never_began)

    def _note_if_never_began(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._halves.put(asyncio.CancelledError())

    async def _run(self) -> None:
        try:
            with self._starting():
                has_yield = await _start(self._hook)
            self._variables = contextvars.copy_context()
            work_ended = asyncio.wrap_future(self._work_ended)
            self._halves.put(has_yield)
            if has_yield:
                self._halves.put(await _finish(self._hook, await self._error_of(work_ended)))
        except BaseException as error:
            self._halves.put(error)

    async def _error_of(self, work_ended: "asyncio.Future[BaseException | None]") -> BaseException | None:
        try:
            return await work_ended
        except asyncio.CancelledError as cancel:
            self._on_early_end()
            return cancel
