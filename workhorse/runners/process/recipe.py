"""What a child is told as it starts, so that it becomes like its worker."""

import logging
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from workhorse.core.attempt.context import Context
from workhorse.host import log_tap
from workhorse.model.homes import SCRIPT_IN_CHILD
from workhorse.registry import Registry

HOOKS = ("on_enqueue", "around_job", "around_worker")


class Module(msgspec.Struct):
    name: str
    file: str | None
    package: str | None


class Recipe(msgspec.Struct):
    path: list[str]
    argv: list[str]
    modules: list[Module]
    needs_script: bool  # Whether the worker's `__main__` declares one of the jobs.
    apps: list[str]  # As module:attribute, the places that may hold the application, or else one of its jobs.
    jobs: list[str]
    hooks: dict[str, list[str]]
    database: str  # It holds the password.
    has_engine: bool
    label: str
    log: dict[str, Any] | None
    log_levels: dict[str, int]

    @classmethod
    def of(cls, context: Context, also: str | None) -> "Recipe":
        registry, loggers = context.registry.snapshot(), [logging.root, *logging.root.manager.loggerDict.values()]
        homes = {name: job.home for name, job in registry.jobs.items() if job.home}
        if also:
            homes[also] = str(getattr(registry.jobs[also].target, "__module__", ""))
        modules = _modules(context.registry, set(homes.values()))
        return cls(
            [entry for entry in sys.path if isinstance(entry, str)],
            sys.argv,
            modules,
            "__main__" in homes.values(),
            _places_of_app(context.registry, modules),
            list(homes),
            {kind: [hook_name(hook) for hook in getattr(registry, kind)] for kind in HOOKS},
            context.store.url.render_as_string(hide_password=False),
            context.store._given is not None,
            context.label,
            log_tap.process_log,
            {one.name: one.level for one in loggers if isinstance(one, logging.Logger) and one.level},
        )


def hook_name(hook: Callable[..., object]) -> str:
    module = str(getattr(hook, "__module__", "")).replace(SCRIPT_IN_CHILD, "__main__")
    return f"{module}.{getattr(hook, '__qualname__', type(hook).__name__)}"


def _modules(registry: Registry, homes: set[str]) -> list[Module]:
    """Lists the modules that declare the jobs and hooks, or hold the application and so may set it up."""
    hooks = [hook for kind in HOOKS for hook in getattr(registry, kind)]
    wanted = homes | {getattr(hook, "__module__", "") for hook in hooks}
    found = []
    # Python lists a module once its import has ended, so this order has each one ahead of those that it imports.
    for name, module in reversed(sys.modules.copy().items()):
        if type(module) is type(sys) and name != SCRIPT_IN_CHILD:
            names = vars(module).copy()
            if name in wanted or (names.get("__file__") and any(_is_app(one, registry) for one in names.values())):
                found.append(Module(name, names.get("__file__"), names.get("__package__")))
    return sorted(found, key=lambda module: module.name != registry.first_module)


def _places_of_app(registry: Registry, modules: list[Module]) -> list[str]:
    """Lists where the child may find the application, as module:attribute.

    It gets all that we know of, since a variable that the program has set while it ran will not exist in the child.
    """
    variables = [
        f"{module.name}:{name}"
        for module in modules
        for name, value in vars(sys.modules[module.name]).copy().items()
        if _is_app(value, registry)
    ]
    jobs = registry.snapshot().jobs.values()
    return variables + [f"{job.home}:{getattr(job.target, '__qualname__', '')}" for job in jobs if job.home]


def _is_app(value: Any, registry: Registry) -> bool:
    return hasattr(type(value), "around_job") and getattr(value, "registry", None) is registry


class Sources:
    """The Python files that this process has imported, as they are when this is made.

    Python's own are left out, since the system may patch them at any time.
    """

    def __init__(self) -> None:
        modules = [one for name, one in sys.modules.copy().items() if name.split(".")[0] not in sys.stdlib_module_names]
        files = (vars(module).get("__file__") for module in modules if type(module) is type(sys))
        self._known = {file: (_stamp(file), _checksum(file)) for file in files if str(file).endswith(".py")}

    def changed(self) -> str | None:
        """Returns a file whose content is no longer the same, if there is one."""
        for file, (stamp, checksum) in self._known.items():
            if _stamp(file) != stamp and _checksum(file) != checksum:
                return str(file)
        return None


def _stamp(file: Any) -> tuple[int, int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _checksum(file: Any) -> int | None:
    try:
        return zlib.crc32(Path(file).read_bytes())
    except OSError:
        return None
