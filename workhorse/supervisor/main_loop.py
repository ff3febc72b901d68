"""The main thread of a worker or a supervisor. It answers signals and other threads' calls, one at a time."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Self

from workhorse.core.attempt import forked

log = logging.getLogger("workhorse.signals")

STOP, SOFT_RESTART, REOPEN_LOG = signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
SIGNALS = (STOP, signal.SIGINT, SOFT_RESTART, REOPEN_LOG)

# Seconds. The kernel may hand a signal to another thread, and then nothing wakes this one.
_TICK = 0.5
# Seconds. Python waits for the application's threads at exit, and one of them may never end.
_TIME_TO_EXIT = 5.0


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread | None:
    """Runs work that may hang, such as a call to the database. Returns None if the system grants no more threads."""
    thread = threading.Thread(target=work, args=arguments, name="workhorse-background", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


class Interrupted(BaseException):
    """TERM or INT came while there was nothing to finish."""


class MainLoop:
    """A process spends its life in this `with` block. Slow imports belong inside, where the handlers are in place."""

    def __init__(self) -> None:
        self.on_stop: Callable[[], None] = lambda: None
        self.on_soft_restart: Callable[[], None] = lambda: None
        self.on_reopen_log: Callable[[], None] = lambda: None
        self.is_stopping = self.was_clean = self._may_interrupt = False
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def __enter__(self) -> Self:
        self._listen()
        return self

    def __exit__(self, kind: object, *_: object) -> bool:
        for number in SIGNALS:  # At exit Python would restore the defaults, and a late TERM would kill the process.
            signal.signal(number, signal.SIG_IGN)
        self.exit_status = 0 if self.was_clean or kind is Interrupted else 1
        last_resort = threading.Timer(_TIME_TO_EXIT, os._exit, [self.exit_status])
        last_resort.daemon = True
        last_resort.start()
        return kind is Interrupted

    def call_soon(self, call: Callable[[], object] = lambda: None) -> None:
        """Has the main thread make a call. Any thread and any signal handler may use this."""
        self._calls.put(call)

    def step(self, timeout: float = _TICK) -> None:
        try:
            call = self._calls.get(timeout=min(max(timeout, 0), _TICK))
        except Empty:
            return
        call()

    def answer_waiting(self) -> None:
        while not self._calls.empty():
            self.step()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets a stop interrupt the application's import, which may be slow, swallow errors, or set signal handlers."""
        self._may_interrupt = True
        try:
            if self.is_stopping:
                raise Interrupted
            yield
        finally:
            self._may_interrupt = False
            self._listen()
            if self.is_stopping:
                raise Interrupted from None

    def _listen(self) -> None:
        for number in SIGNALS:
            forked.handle_here_only(number, self._receive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def _receive(self, number: int, _frame: object) -> None:
        self.is_stopping |= number in (STOP, signal.SIGINT)
        self.call_soon(lambda: self._answer(signal.Signals(number)))
        if self.is_stopping and self._may_interrupt:
            self._may_interrupt = False
            raise Interrupted

    def _answer(self, received: signal.Signals) -> None:
        # This import is slow, so it must wait until the handlers are in place.
        from workhorse.supervisor import logs

        log.debug("received %s", received.name)
        if received == REOPEN_LOG:
            logs.reopen()
            self.on_reopen_log()
        elif received != SOFT_RESTART:
            self.on_stop()
        elif not self.is_stopping:
            self.on_soft_restart()
