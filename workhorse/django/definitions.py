"""A task of Django's as a job: its arguments are plain JSON, and its signals are sent around each attempt."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from django.apps import apps
from django.utils import timezone

from workhorse.arguments.annotations import as_text
from workhorse.arguments.signatures import CallShape, shape_of
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.django import libraries, options, results
from workhorse.django.application import app
from workhorse.django.libraries import Library, Task, TaskResult
from workhorse.django.transactions import in_orm_thread
from workhorse.model.definitions import JobDefinition
from workhorse.model.options import JobOptions

_current: ContextVar[TaskResult] = ContextVar("workhorse_task_result")


def plain(value: Any) -> Any:
    """Returns the value as JSON gives it back. Raises `TypeError` or `ValueError`, as Django's backends do."""
    return json.loads(json.dumps(_normalized(value), allow_nan=False))


def _normalized(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if (text := as_text(value)) is not None:
        return text
    if isinstance(value, Mapping):
        return {_normalized(key): _normalized(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return list(map(_normalized, value))
    raise TypeError(f"Unsupported type: {type(value)}")


class TaskDefinition(JobDefinition):
    def __init__(self, task: Task, alias: str) -> None:
        self.task, self.alias, self.library = task, alias, libraries.of_task(task)
        self.takes_context: bool = getattr(task, "takes_context", False)
        given = options.Options.of(alias, options.backends().get(alias, {}))
        of_job = JobOptions().updated({**given.of_jobs, "queue": task.queue_name, "priority": -int(task.priority)})
        super().__init__(task.module_path, _runner(self), of_job, True, has_result=True)
        self.is_atomic = given.atomic

    @functools.cached_property
    def _shape(self) -> CallShape:
        """The task's parameters, without its context. Django gives annotations no meaning."""
        shape = shape_of(self.task.func)
        parameters = [one.replace(annotation=one.empty) for one in shape.signature.parameters.values()]
        signature = inspect.Signature(parameters[self.takes_context :])
        return dataclasses.replace(shape, signature=signature, body=self.target, is_wrapped=True)

    def encode_result(self, value: object) -> str | None:
        return None if value is None else super().encode_result(value)

    def call_of(self, arguments: str | bytes) -> results.Arguments:
        """Returns the stored arguments as they were given."""
        if arguments in ("{}", b"{}"):  # The codec would fill in the defaults of a function that takes `*args`.
            return [], {}
        return self.codec.call(lambda *args, **kwargs: (list(args), kwargs), arguments)  # type: ignore[no-any-return]


def _runner(definition: TaskDefinition) -> Callable[..., Any]:
    task, classes = definition.task, definition.library.classes

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = [classes.TaskContext(task_result=_current.get())] if definition.takes_context else []
        return task.func(*context, *args, **kwargs)

    def keep(value: Any) -> Any:
        value = None if value is None else plain(value)
        object.__setattr__(_current.get(), "_return_value", value)
        return value

    def run(*args: Any, **kwargs: Any) -> Any:
        return keep(call(args, kwargs))

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return keep(await call(args, kwargs))

    runner = run_async if inspect.iscoroutinefunction(task.func) else run
    runner.__name__, runner.__module__ = task.name, task.func.__module__
    return runner


def declare(task: Task, alias: str) -> TaskDefinition:
    """Returns the task's job, which the first of its variants declares."""
    known = app.registry.jobs.get(task.module_path)
    if isinstance(known, TaskDefinition) and known.task.func is task.func:
        return known
    with app.registry.changing():
        if isinstance(known, TaskDefinition):  # Its module was imported again.
            del app.registry.jobs[known.name]
        app.registry.add(definition := TaskDefinition(task, alias))
    return definition


def tasks_of_apps() -> list[Task]:
    """Returns the tasks in each installed app's `tasks.py`, whatever their backend."""
    modules = filter(None, (sys.modules.get(f"{config.name}.tasks") for config in apps.get_app_configs()))
    return [value for module in modules for value in list(vars(module).values()) if libraries.is_task(value)]


# --- Signals


def _running_result(attempt: Attempt, definition: TaskDefinition) -> TaskResult:
    """Reads the job's row and history only if the project's code will see them."""
    task, alias, claim = definition.task, definition.alias, attempt.claim
    call = definition.call_of(claim.arguments)
    if definition.takes_context or definition.library.has_receivers:
        stored = attempt.blocking(lambda: attempt.context.store.read(results.read, claim.id))
        if stored:
            return results.task_result(task, definition.options, alias, stored, call)
    return results.unread_result(task, alias, claim, call, attempt.context.label)


def _send(library: Library, signal: Any, result: TaskResult) -> None:
    """A receiver's error is logged, and does not change how the task has ended."""
    send = functools.partial(signal.send_robust, type(library.backends[result.backend]), task_result=result)
    in_orm_thread(send) if library.has_receivers else send()


def _finish(library: Library, result: TaskResult, status: object) -> None:
    object.__setattr__(result, "status", status)
    object.__setattr__(result, "finished_at", timezone.now())
    _send(library, library.task_finished, result)


def _with_signals(job: CurrentJob) -> Iterator[None]:
    attempt = running.get()
    if attempt is None or not isinstance(definition := attempt.definition, TaskDefinition):
        yield
        return
    library = definition.library
    _current.set(result := _running_result(attempt, definition))
    if library.task_started:
        _send(library, library.task_started, result)
    try:
        yield
    except BaseException as error:
        if not job.will_retry(error):
            results.add_error(library, result, *results.error_of(error))
            _finish(library, result, library.FAILED)
        raise
    _finish(library, result, library.SUCCESSFUL)


app.around_job(_with_signals)
