"""Finds where running attempts are, from outside, so that a job pays nothing until somebody looks."""

import asyncio
import contextlib
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from greenlet import greenlet

from workhorse.core.attempt import leftovers, portal
from workhorse.core.attempt.attempt import Attempt
from workhorse.host import private_names
from workhorse.model.text import storable, without_passwords
from workhorse.results import waiting
from workhorse.stacks.records import Frame, Sample

CodeLine = tuple[str, int, str]  # A file, a line and a function.

_ENGINE = f"{Path(__file__).parents[1]}{os.sep}"
_BUILT_IN_JOBS = f"{_ENGINE}builtin.py"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_OUTERMOST, _INNERMOST = 10, 40  # A deep stack keeps so many frames at its ends.
_MOST_PROCESSES = 10
_LONGEST_TEXT = 300


class Snapshot:
    """The threads of this process at one moment. It keeps their frames alive, so it must be dropped soon."""

    def sample(self, attempt: Attempt) -> Sample:
        if attempt.definition is None:
            return Sample(processes=self._processes.get(str(attempt.id), [])[-_MOST_PROCESSES:])
        if read_stack := attempt.read_stack:
            return _described(read_stack(), attempt)
        with leftovers.no_collection():
            frames = self._of_coroutine(attempt.coroutine) if attempt.coroutine else self._by_attempt.get(attempt, [])
        return _described([(one.f_code.co_filename, one.f_lineno or 0, one.f_code.co_name) for one in frames], attempt)

    @cached_property
    def _threads(self) -> list[list[FrameType]]:
        innermost = private_names.innermost_frames()
        del innermost[threading.get_ident()]  # Our own frames would tie the snapshot into a cycle.
        return list(map(_with_callers, innermost.values()))

    @cached_property
    def _by_attempt(self) -> dict[Attempt, list[FrameType]]:
        performing = Attempt.perform.__code__
        found = ((frames, at) for frames in self._threads for at, one in enumerate(frames) if one.f_code is performing)
        return {frames[at].f_locals["self"]: frames[at:] for frames, at in found}

    @cached_property
    def _under_way(self) -> dict[FrameType, tuple[list[FrameType], int]]:
        """For each frame in a thread or in a blocked portal: its stack, and its position there."""
        stacks = [*self._threads, *map(_of_greenlet, portal.blocked.copy())]
        return {frame: (frames, at) for frames in stacks for at, frame in enumerate(frames)}

    def _of_coroutine(self, awaited: Any) -> list[FrameType]:
        frames: list[FrameType] = []
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            if frame in self._under_way:
                stack, at = self._under_way[frame]
                return frames + stack[at:]
            frames.append(frame)
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        if frames and frames[-1].f_code is asyncio.to_thread.__code__:
            frames += self._by_call.get(id(frames[-1].f_locals.get("func_call")), [])
        return frames

    @cached_property
    def _by_call(self) -> dict[int, list[FrameType]]:
        """The stacks of the threads that work for `asyncio.to_thread`, by the id of the call that they were given."""
        return {
            id(frame.f_locals.get("call")): frames[at:]
            for frames in self._threads
            for at, frame in enumerate(frames[:_OUTERMOST])
            if "call" in frame.f_code.co_freevars and frame.f_code.co_filename.startswith(_ENGINE)
        }

    @cached_property
    def _processes(self) -> dict[str, list[str]]:
        """The processes of commands, by job id. Their command lines are left out, as they may hold secrets."""
        found: dict[str, list[str]] = {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                words = storable(f"{process.name()} (pid {process.pid}, {process.status()})")
                found.setdefault(process.environ().get("WORKHORSE_JOB_ID", ""), []).append(words)
        return found


def _with_callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _of_greenlet(innermost: greenlet) -> list[FrameType]:
    """Includes the frames of its parents, since a library such as SQLAlchemy may run greenlets within ours."""
    frames: list[FrameType] = []
    one: greenlet | None = innermost
    while one is not None and one.parent is not None:
        frames, one = _with_callers(one.gr_frame) + frames, one.parent
    return frames


def _described(places: list[CodeLine], attempt: Attempt) -> Sample:
    package = _package_of(attempt)
    awaits = waiting.awaited_by(attempt) or ([] if any(place[0] == waiting.__file__ for place in places) else None)
    places = [place for place in places if not place[0].startswith(_ENGINE) or place[0] == _BUILT_IN_JOBS]
    own = [at for at, (file, _, _) in enumerate(places) if _is_own(file, package)]
    shown = range(own[0] if own else 0, len(places))
    kept = sorted({*shown[:_OUTERMOST], *own[-1:], *shown[-_INNERMOST:]})
    frames = list(_frames([places[at] for at in kept], package))
    return Sample(frames=frames, omitted=len(shown) - len(kept), awaits=awaits)


def _frames(places: list[CodeLine], package: str | None) -> Iterator[Frame]:
    for file, line, function in places:
        source = without_passwords(linecache.getline(file, line).strip())
        name, source = storable(function, _LONGEST_TEXT), storable(source, _LONGEST_TEXT)
        yield Frame(storable(file, _LONGEST_TEXT), line, name, source, _is_own(file, package))


def _package_of(attempt: Attempt) -> str | None:
    """Returns the path of the package that defines the job, since the application may be installed like a library."""
    name = getattr(attempt.definition and attempt.definition.target, "__module__", None) or ""
    file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
    return file and file.removesuffix("__init__.py")


def _is_own(file: str, package: str | None) -> bool:
    is_library = file.startswith((_STANDARD_LIBRARY, "<")) or "site-packages" in file or "dist-packages" in file
    return not is_library or bool(package and file.startswith(package))
