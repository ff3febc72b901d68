"""The backend of `django.tasks`, and of its backport."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.core import checks
from django.utils import timezone

from workhorse.core.enqueue import NewJob
from workhorse.django import libraries, results
from workhorse.django.application import app
from workhorse.django.definitions import TaskDefinition, declare, plain
from workhorse.django.libraries import Library, Task, TaskResult
from workhorse.django.options import Options
from workhorse.handles import Enqueuer
from workhorse.model.errors import InvalidInput


# It inherits from neither library's base class, since it serves both and either may be missing.
class Backend:
    """The backend to name in `TASKS`, for `django.tasks` and for its backport `django-tasks`."""

    is_workhorse = True
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        Options.of(alias, params)
        self.alias, self.options = alias, params.get("OPTIONS", {})
        self.queues = set(params.get("QUEUES", ["default"]))
        for library in libraries.in_use():
            library.BaseBackend.register(Backend)

    @functools.cached_property
    def _library(self) -> Library:
        return libraries.of_backend(self)

    @functools.cached_property
    def task_class(self) -> Any:
        return self._library.Task

    def validate_task(self, task: Task) -> None:
        """Django calls this for each task that is defined, which is how a worker comes to know it."""
        library = libraries.of_task(task)
        library.BaseBackend.validate_task(self, task)
        try:
            _enqueuer(declare(task, self.alias), task.queue_name, task.priority)
        except InvalidInput as error:
            raise library.InvalidTask(str(error)) from None

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult:
        self.validate_task(task)
        args, kwargs = plain([args, kwargs])
        definition = declare(task, self.alias)
        enqueuer = _enqueuer(definition, task.queue_name, task.priority)
        if (moment := task.run_after) is not None:
            enqueuer = enqueuer.options(perform_at=moment if timezone.is_aware(moment) else timezone.make_aware(moment))
        result = results.unread_result(task, self.alias, enqueuer.enqueue(*args, **kwargs), (args, kwargs))
        definition.library.task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(self, task: Task, args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult:
        return await sync_to_async(self.enqueue)(task, args, kwargs)

    def get_result(self, result_id: str) -> TaskResult:
        """Reads on Django's connection, which also sees what its open transaction has enqueued."""
        link = app._connect()
        if link.foreign:
            with link.foreign.borrow(writes=False) as conn:
                stored = results.find(conn, str(result_id))
        else:
            stored = link.store.read(results.find, str(result_id))
        if stored is None or not isinstance(definition := app.registry.jobs.get(stored.job.name), TaskDefinition):
            raise self._library.DoesNotExist(result_id)
        try:
            call = definition.call_of(stored.arguments)
        except InvalidInput:  # The task's parameters have changed since.
            call = [], stored.job.arguments or {}
        return results.task_result(definition.task, definition.options, self.alias, stored, call)

    async def aget_result(self, result_id: str) -> TaskResult:
        return await sync_to_async(self.get_result)(result_id)

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        if not apps.is_installed("workhorse.django"):
            hint = 'Add "workhorse.django" to INSTALLED_APPS.'
            yield checks.Error(f"TASKS[{self.alias!r}] needs Workhorse's app.", hint=hint, id="workhorse.E001")


@functools.lru_cache(1_000)
def _enqueuer(definition: TaskDefinition, queue: str, priority: int) -> Enqueuer[...]:
    """Only what `using` has changed overrides a route. In Django a higher priority runs first, here a lower one."""
    enqueuer: Enqueuer[...] = Enqueuer(app._connect, definition, NewJob(definition.name, definition.options))
    if queue != definition.task.queue_name:
        enqueuer = enqueuer.options(queue=queue)
    return enqueuer if priority == definition.task.priority else enqueuer.options(priority=-int(priority))
