"""What the TASKS setting says about Workhorse. It is read even where no library of tasks is installed."""

import functools
import itertools
from typing import Any, Literal

import msgspec
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from workhorse.django import libraries
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions
from workhorse.model.queues import checked_pattern
from workhorse.model.routes import Route
from workhorse.model.text import refuse_unknown

BACKEND = "workhorse.django.Backend"


class Options(msgspec.Struct, frozen=True):
    """The OPTIONS of one backend."""

    database: str = "default"
    atomic: bool = False
    retries: int = 0
    timeout: Any = None
    routes: dict[str, dict[str, Any]] = {}
    pool_mode: Literal["session", "transaction"] | None = None

    @classmethod
    def of(cls, alias: str, params: dict[str, Any]) -> "Options":
        try:
            given = msgspec.convert(params.get("OPTIONS", {}), dict[str, Any])
            refuse_unknown("option", given, cls.__struct_fields__)
            options = msgspec.convert(given, cls)
            refuse_unknown("database", [options.database], list(settings.DATABASES))
            JobOptions().updated(options.of_jobs)
        except (InvalidInput, msgspec.ValidationError) as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]['OPTIONS']: {str(error).replace('`$.', '`')}") from None
        return options

    @property
    def of_jobs(self) -> dict[str, Any]:
        return {"retries": self.retries, "timeout": self.timeout}


def backends() -> dict[str, dict[str, Any]]:
    every = getattr(settings, "TASKS", {})
    return {alias: params for alias, params in every.items() if _is_ours(params.get("BACKEND", ""))}


@functools.cache
def _is_ours(path: str) -> bool:
    """Whether the path leads to our backend, or to a subclass of it."""
    if "." not in path or path.startswith(tuple(f"{name}." for name in libraries.NAMES)):
        return False
    try:
        return hasattr(import_string(path), "is_workhorse")
    except ModuleNotFoundError:  # Django says so, where that backend is used.
        return False


def shared() -> Options:
    """Returns the options of the first backend, which `@app.job` follows. All backends have one database."""
    every = [Options.of(alias, params) for alias, params in backends().items()] or [Options()]
    if len(databases := {one.database for one in every}) > 1:
        raise ImproperlyConfigured(f"TASKS: Workhorse's backends must share a database, not use {sorted(databases)}")
    return every[0]


def routes() -> list[Route]:
    """Returns those of all backends. Like any route, each applies to all jobs and tasks whose name matches."""
    found: list[Route] = []
    for alias, params in backends().items():
        try:
            found += itertools.starmap(Route, Options.of(alias, params).routes.items())
        except InvalidInput as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]['OPTIONS']: {error}") from None
    return found


def queues() -> set[str]:
    """Returns the names of Django's queues. An empty QUEUES allows every name, and gives "*"."""
    names: set[str] = set()
    for alias, params in backends().items():
        try:
            listed = msgspec.convert(params.get("QUEUES", ["default"]), list[str])
            names.update(map(checked_pattern, listed or ["*"]))
        except (InvalidInput, msgspec.ValidationError) as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]['QUEUES']: {error}") from None
    return names
