"""The library that defines the shop's tasks: the one that the variable TASKS_LIBRARY names, or Django's own."""

import importlib
import os

NAME = os.environ.get("TASKS_LIBRARY", "django.tasks")
package, signals, errors = (importlib.import_module(NAME + part) for part in ("", ".signals", ".exceptions"))

task, backend = package.task, package.default_task_backend
InvalidTask = getattr(errors, "InvalidTask", None) or errors.InvalidTaskError
