"""`run --reload`: a soft restart whenever a source file changes."""

import contextlib
import importlib.util
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

log = logging.getLogger("workhorse.supervisor")

_LOOK_EVERY = 0.5  # Seconds
_NOT_SOURCES = ("__pycache__", "node_modules", "site-packages")


def restart_on_edits(folder: str, sources: Callable[[], Iterable[str]]) -> None:
    """Watches the folders and the workers' `sources`. If new code does not boot, the old goes on."""
    folders = {os.getcwd(), os.path.abspath(folder)}
    threading.Thread(
        target=_watch, args=(folders, sources, _times(folders, ())), name="workhorse-reload", daemon=True
    ).start()


def _watch(folders: set[str], sources: Callable[[], Iterable[str]], known: dict[str, int]) -> None:
    while True:
        time.sleep(_LOOK_EVERY)
        imported_files = set(sources())
        before, known = known, _times(folders, imported_files)
        # A file that a worker has only just imported is no edit.
        changed = [file for file in before if known.get(file) != before[file]]
        changed += [file for file in known.keys() - before.keys() if file not in imported_files]
        if changed:
            for file in changed:
                # Python judges cached bytecode by the source's size and its time in whole seconds. It would miss a
                # quick edit that keeps the size, so the cache is deleted.
                with contextlib.suppress(OSError):
                    os.unlink(importlib.util.cache_from_source(file))
            log.info("%s has changed", changed[0])
            os.kill(os.getpid(), signal.SIGUSR1)


def _times(folders: set[str], sources: Iterable[str]) -> dict[str, int]:
    times = {}
    for file in {*sources, *(file for folder in folders for file in _sources_in(folder))}:
        with contextlib.suppress(OSError):
            times[file] = os.stat(file).st_mtime_ns
    return times


def imported() -> Iterator[str]:
    """Yields this process's own modules, wherever they are, but no installed ones."""
    for module in sys.modules.copy().values():
        file = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix)):
            yield os.path.abspath(file)


def _sources_in(top: str) -> Iterator[str]:
    """Follows links, but enters no folder twice, and none that lies around `top`."""
    real = Path(top).resolve()
    seen = {str(one) for one in (real, *real.parents)}
    for folder, inner, names in os.walk(top, followlinks=True):
        found, inner[:] = sorted(inner), []
        for name in found:
            path = os.path.realpath(f"{folder}/{name}")
            if not (
                name.startswith(".") or name in _NOT_SOURCES or path in seen or os.path.exists(f"{path}/pyvenv.cfg")
            ):
                seen.add(path)
                inner.append(name)
        yield from (os.path.join(folder, name) for name in names if name.endswith((".py", ".toml")))
