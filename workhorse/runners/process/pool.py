"""A worker's children: it starts them as they are needed, and keeps the idle ones for a while."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import msgspec

from workhorse.core.attempt.attempt import GuestDefinition
from workhorse.core.attempt.context import Context
from workhorse.model.errors import ProcessFailed, Refused
from workhorse.runners.process.child import Child
from workhorse.runners.process.recipe import Recipe, Sources
from workhorse.runners.programs.guard import current_folder, hurried_grace

MOST_STARTING = os.cpu_count() or 1
# Seconds
IDLE_FOR = 60.0
LONGEST_START = 120.0
_LOOK_EVERY = 0.1


class CodeChanged(Refused):
    """A new child would run other code than its worker does."""


class Pool:
    """Any thread may call its methods."""

    def __init__(self, context: Context, presence: Callable[[], int | None], also: str | None = None) -> None:
        """Its children run the jobs that have `process=True`, and the one that `also` names."""
        self._context, self._presence, self._also = context, presence, also
        # Celery's users expect a task to start at once, however seldom one comes.
        self._keeps_one = any(isinstance(job, GuestDefinition) for job in context.registry.jobs.copy().values())
        self._sources = Sources()
        self._folder = current_folder()  # Children begin here, even after a job has changed the folder.
        self._changed = threading.Condition()
        self._idle: list[Child] = []
        self._starting = 0
        self._closed = threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="workhorse-children", daemon=True)
        self._reaper.start()

    def take(self, raise_if_unwanted: Callable[[], None]) -> Child:
        """Returns an idle child, or else a new one. It calls `raise_if_unwanted` for as long as it waits."""
        with self._changed:
            while True:
                raise_if_unwanted()
                # The child that worked last is preferred, so that spare ones stay idle long enough to be ended.
                if child := next(filter(self._is_usable, reversed(self._idle)), None):
                    self._idle.remove(child)
                    return child
                if self._starting < MOST_STARTING:
                    self._starting += 1
                    break
                self._changed.wait(_LOOK_EVERY)
        try:
            return self._start(raise_if_unwanted)
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify()

    def give_back(self, child: Child) -> None:
        with self._changed:
            child.idle_since = time.monotonic()
            self._idle.append(child)
            self._changed.notify()

    def close(self) -> None:
        self._closed.set()
        self._reaper.join()

    def _circumstances(self) -> object:
        """Returns what must stay the same for a child to be used again.

        A child does not know jobs that were declared after it started. And its guard holds a copy of the presence
        lock, which protects nothing once the worker has reconnected and taken a new one.
        """
        presence, lock_file = self._presence(), None
        with contextlib.suppress(OSError):  # The heartbeat may just have closed it.
            lock_file = presence and os.fstat(presence).st_ino
        return self._context.registry.version, presence, lock_file

    def _is_usable(self, child: Child) -> bool:
        return child.circumstances == self._circumstances() and child.is_alive

    def _start(self, raise_if_unwanted: Callable[[], None]) -> Child:
        self._refuse_other_code()
        circumstances = self._circumstances()
        try:
            child = Child(self._presence(), self._folder, hurried_grace(self._context.settings.dead_after))
        except OSError as error:
            raise ProcessFailed(f"the job's process cannot start: {error}") from None
        try:
            obstacle = self._boot(child, raise_if_unwanted)
            # Files may have changed while the child started. It would then run other code, or have failed for that
            # reason, so this check comes before its own error.
            self._refuse_other_code()
            if obstacle:
                raise ProcessFailed(f"the job's process cannot start: {obstacle}")
        except BaseException:
            child.dismiss(0)
            child.close()
            raise
        child.circumstances = circumstances
        return child

    def _boot(self, child: Child, raise_if_unwanted: Callable[[], None]) -> str | None:
        """Waits until the child is ready. Otherwise it returns what is in the way."""
        give_up_at, is_launched = time.monotonic() + LONGEST_START, False
        while time.monotonic() < give_up_at:
            raise_if_unwanted()
            if not is_launched:
                if is_launched := child.launch():
                    child.line.say("recipe", msgspec.to_builtins(Recipe.of(self._context, self._also)))
                continue
            match child.receive():
                case ["ready", pid, jobs]:
                    child.pid, child.jobs = pid, jobs
                    return None
                case ["unfit", reason]:
                    child.close()
                    return str(reason)
                case None:
                    child.close()
                    return f"it {child.cause_of_death()}"
        return f"its imports and around_worker hooks took more than {LONGEST_START:g} s"

    def _refuse_other_code(self) -> None:
        if file := self._sources.changed():
            raise CodeChanged(f"{file} has changed since the worker started, so a new process would run other code")

    def _reap(self) -> None:
        is_last = False
        while not is_last:
            is_last, long_ago = self._closed.wait(_LOOK_EVERY), time.monotonic() - IDLE_FOR
            with self._changed:
                old = [one for one in self._idle[: -1 if self._keeps_one else None] if one.idle_since < long_ago]
                spent = [one for one in self._idle if is_last or one in old or not self._is_usable(one)]
                self._idle = [one for one in self._idle if one not in spent]
            for child in spent:
                child.dismiss()
            for child in spent:
                child.close()
