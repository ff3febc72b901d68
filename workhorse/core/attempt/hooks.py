"""Runs the application's generator hooks around a piece of work."""

from collections.abc import Callable, Iterator, Sequence
from types import AsyncGeneratorType
from typing import Any

from workhorse.core.attempt import async_hooks
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.model.errors import InvalidInput
from workhorse.registry import Registry

Hook = Callable[..., Any]

_RETURNED = object()


def around_attempts(registry: Registry) -> Callable[..., None]:
    """Returns what runs an attempt's work within the `around_job` hooks."""

    def enclose(attempt: Attempt, work: Callable[[], None], report: Callable[[BaseException], bool]) -> None:
        run_within(registry.around_job, (CurrentJob(attempt),), work, report)

    return enclose


def run_within(
    hooks: Sequence[Hook],
    args: tuple[object, ...],
    work: Callable[[], None],
    report: Callable[[BaseException], bool],
    as_plain: Callable[[Any], Iterator[object]] = async_hooks.as_plain,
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
    # A `contextmanager` sets the traceback of an error that passes through it, which a frozen class refuses.
    if isinstance(raised, AttributeError) and raised.__context__ is error and "__traceback__" in str(raised):
        return error is not None
    # Python wraps a StopIteration that passes through a generator.
    return raised is error or (isinstance(error, StopIteration | StopAsyncIteration) and raised.__cause__ is error)


def _name(hook: Hook) -> str:
    return str(getattr(hook, "__name__", hook))
