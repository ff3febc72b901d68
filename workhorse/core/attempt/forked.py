"""A process that a job forks, itself or through multiprocessing, must not go on as a copy of the worker."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, TypeVar

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

# A fork raises this in the child only. So code that finds it changed after a call knows that it now runs in a child.
generation = 0

_handlers: dict[int, Handler] = {}
_forking = threading.local()


def default_handler(number: int) -> Handler | signal.Handlers:
    return signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL


def handle_here_only(number: int, handler: Handler) -> None:
    """Sets a signal handler that forked children do not inherit.

    The worker's handler of TERM only asks the worker to stop. A child that kept it would ignore the TERM that is meant
    to end it.
    """
    _handlers[number] = handler
    signal.signal(number, handler)


def call_in_parent(function: Callable[..., T], *args: object) -> T:
    """Calls a job's code. A child that it has forked ends here instead of returning."""
    before = generation
    try:
        result = function(*args)
    except BaseException as error:
        if generation != before:
            _leave(error)
        raise
    if generation != before:
        _leave(None)
    return result


def _leave(error: BaseException | None) -> NoReturn:
    """Ends a child that has come to the end of its parent's job, as Python would end a program."""
    status = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(status, BaseException):
            traceback.print_exception(status)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status or 0 if isinstance(status, int | None) else 1)


def _before() -> None:
    # A signal that reached the child before `_in_child` has reset its handlers would be lost. Blocked, it waits.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_handlers))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global generation
    generation += 1
    for number, handler in _handlers.items():
        if signal.getsignal(number) == handler:
            signal.signal(number, default_handler(number))
    _unblock()


os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
