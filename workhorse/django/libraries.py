"""The two libraries that define tasks: Django 6's `django.tasks`, and its backport, the package `django_tasks`.

They work alike, but each has its own classes, signals and exceptions, and one site may use both. The backport has
also renamed some of these between 0.7 and 0.12.
"""

import dataclasses
import functools
import importlib
import sys
from typing import Any, TypeAlias

from django.core.exceptions import ImproperlyConfigured

NAMES = ("django.tasks", "django_tasks")

# Each stands for the class of either library.
Task: TypeAlias = Any
TaskResult: TypeAlias = Any


class Library:
    def __init__(self, name: str) -> None:
        package, signals, errors, backends = (
            importlib.import_module(name + part) for part in ("", ".signals", ".exceptions", ".backends.base")
        )
        if name == "django_tasks" and tuple(map(int, package.__version__.split(".")[:2])) < (0, 7):
            raise ImproperlyConfigured(f"Workhorse needs django-tasks 0.7 or later, not {package.__version__}")
        self.backends = _named(package, "task_backends", "tasks")
        self.BaseBackend = backends.BaseTaskBackend
        self.Task = self.BaseBackend.task_class
        self.classes = sys.modules[self.Task.__module__]
        self.result_fields = {field.name for field in dataclasses.fields(self.classes.TaskResult)}

        statuses = _named(self.classes, "TaskResultStatus", "ResultStatus")
        self.READY, self.RUNNING = _named(statuses, "READY", "NEW"), statuses.RUNNING
        self.SUCCESSFUL, self.FAILED = _named(statuses, "SUCCESSFUL", "SUCCEEDED"), statuses.FAILED

        self.InvalidTask = _named(errors, "InvalidTask", "InvalidTaskError")
        self.DoesNotExist = _named(errors, "TaskResultDoesNotExist", "ResultDoesNotExist")

        self.task_enqueued, self.task_finished = signals.task_enqueued, signals.task_finished
        self.task_started = getattr(signals, "task_started", None)
        self._own_receivers = 1 if hasattr(signals, "log_task_finished") else 0

    @property
    def has_receivers(self) -> bool:
        """Whether the project hears of tasks that start or finish. The library's own receivers only log."""
        return any(len(one.receivers) > self._own_receivers for one in (self.task_started, self.task_finished) if one)


def _named(holder: object, newer: str, older: str) -> Any:
    return getattr(holder, newer if hasattr(holder, newer) else older)


_library = functools.cache(Library)


def in_use() -> list[Library]:
    """Returns those that the project has imported."""
    return [_library(name) for name in NAMES if name in sys.modules]


def is_task(value: object) -> bool:
    # `isinstance` would evaluate a lazy object.
    return any(issubclass(type(value), one.Task) for one in in_use())


def of_task(task: Task) -> Library:
    return next(one for one in in_use() if isinstance(task, one.Task))


def of_backend(backend: object) -> Library:
    """Each library makes its own instance of a backend, and does not tell it who made it."""
    every = in_use()
    return next((one for one in every if backend in one.backends.all(initialized_only=True)), every[0])
