"""Puts a child back as it was before a job, so that it can serve the next one.

A worker's thread ends when its job fails, and takes its thread-local variables along. A child's jobs all run in its
main thread, which cannot end, so those variables are reset one by one.
"""

import contextlib
import gc
import inspect
import os
import signal
import threading
import time

from workhorse.core.attempt import leftovers
from workhorse.core.attempt.attempt import Attempt
from workhorse.host import private_names
from workhorse.runners.programs.guard import current_folder


class Tidying:
    """The main thread makes it once the imports and the `around_worker` hooks have run."""

    def __init__(self) -> None:
        self._folder = current_folder()
        self._environment, self._raw_environment = dict(os.environ), dict(private_names.raw_environment())
        gc.unfreeze()  # `gc.get_objects` leaves out frozen objects, and all that the imports have made is frozen.
        self._locals = {id(one): (one, _harmless_values(one)) for one in _thread_locals()}
        gc.freeze()

    def after(self, attempt: Attempt) -> bool:
        """Returns whether the child is fit for another job."""
        signal.alarm(0)  # The job's alarm would hit the next one.
        error = attempt.error
        if error is not None and (isinstance(error, MemoryError) or not isinstance(error, Exception)):
            return False
        try:
            self._restore_surroundings()
            if attempt.leaves_garbage:
                self._reset_thread_locals()
                gc.collect()
        except Exception:
            return False
        return not any(map(leftovers.is_open, attempt.connections))

    def _restore_surroundings(self) -> None:
        if self._folder:
            os.chdir(self._folder)
        if private_names.raw_environment() != self._raw_environment:
            for name in os.environ.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
            time.tzset()

    def _reset_thread_locals(self) -> None:
        """Raises if a class needs the arguments that it was made with, which Python does not give out."""
        for one, at_start in ({id(one): (one, {}) for one in _thread_locals()} | self._locals).values():
            set_up = type(one).__init__
            vars(one).clear()
            if set_up is threading.local.__init__:
                vars(one).update(at_start)  # A module may have set these up for the main thread alone.
            elif len(inspect.signature(set_up).parameters) == 1:
                set_up(one)
            else:
                raise TypeError(f"{type(one).__name__} cannot be set up again")


def _thread_locals() -> list[threading.local]:
    return [one for one in gc.get_objects() if issubclass(type(one), threading.local)]


def _harmless_values(local: threading.local) -> dict[str, object]:
    with contextlib.suppress(Exception):
        # Reading a thread-local for the first time in a thread runs its `__init__`, which may raise.
        return {name: value for name, value in vars(local).items() if not leftovers.may_hold_locks(value)}
    return {}
