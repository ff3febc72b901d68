"""Keeping the terminal for the console alone, and noticing when it is gone."""

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workhorse.core.attempt import forked
from workhorse_tui.output import Output
from workhorse_tui.stand_ins import has_utf8, in_ascii

if TYPE_CHECKING:
    from textual.driver import Driver

_LOOK_EVERY_MS = 200


class Terminal:
    """Keeps jobs off the terminal: the console uses duplicates of descriptors 0 and 1, and redirects the originals."""

    def __init__(self) -> None:
        self._originals = [os.dup(number) for number in range(3)]
        self._keyboard, self._screen, _ = self._originals
        self._modes = termios.tcgetattr(self._keyboard)
        # SIGHUP is ignored so that jobs' programs survive a dropped link, and blocked so that `watch` still sees it.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        self.output = Output()  # This comes last, since its thread has to inherit the signal mask.

    def take(self) -> None:
        sys.stdout.flush()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        for number in (1, 2):
            os.dup2(self.output.descriptor, number)

    def hide_from_children(self) -> None:
        """Gives up the controlling terminal, so that programs such as ssh and sudo cannot open it as /dev/tty."""
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._keyboard, termios.TIOCNOTTY)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # This discards the SIGHUP that a session's leader just got.

    def give_back(self) -> None:
        for number, original in enumerate(self._originals):
            os.dup2(original, number)

    def restore_modes(self) -> None:
        """Restores the terminal's modes when the UI cannot. It never waits, since the terminal may be stalled."""
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(self._keyboard, termios.TCSANOW, self._modes)

    def driver(self) -> "type[Driver]":
        from textual.drivers.linux_driver import LinuxDriver

        keyboard, screen, is_ascii = self._keyboard, self._screen, not has_utf8()

        class DuplicateDriver(LinuxDriver):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                self._file = open(screen, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
                self.fileno, self.input_tty = keyboard, True

            def write(self, data: str) -> None:
                super().write(in_ascii(data) if is_ascii else data)

            def run_input_thread(self) -> None:
                while True:
                    with contextlib.suppress(UnicodeDecodeError):  # A Latin-1 terminal sends invalid UTF-8.
                        return super().run_input_thread()

            def _get_terminal_size(self) -> tuple[int, int]:
                columns, lines = _size(screen)
                return columns or 80, lines or 24

        return DuplicateDriver

    def watch(self, leave: Callable[[bool], object]) -> None:
        """Calls `leave(has_hung_up)` on a hang-up, TERM or INT.

        It watches from its own thread, since a stalled terminal blocks the UI's loop, and with it any signal handler.
        """
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            forked.handle_here_only(number, lambda *_: None)
        # A job's forked child must not share the pipe, or a signal for that child would end the console.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=lambda: leave(self._wait(signals)), name="console-watch", daemon=True).start()

    def _wait(self, signals: int) -> bool:
        events, size = select.poll(), _size(self._screen)
        events.register(self._screen, select.POLLHUP)
        events.register(signals, select.POLLIN)
        while signal.SIGHUP not in signal.sigpending():
            for descriptor, event in events.poll(_LOOK_EVERY_MS):
                if event & select.POLLNVAL:  # macOS cannot poll a terminal.
                    events.unregister(descriptor)
                elif descriptor != signals:
                    # A dead terminal is always readable. The UI would spin on it, and slow the last jobs down.
                    os.dup2(os.pipe()[0], self._keyboard, inheritable=False)
                    return True
                elif {signal.SIGTERM, signal.SIGINT} & set(os.read(signals, 512)):
                    return False
            if size != (size := _size(self._screen)):  # Only a controlling terminal signals a resize itself.
                os.kill(os.getpid(), signal.SIGWINCH)
        return False


def _size(descriptor: int) -> tuple[int, int]:
    try:
        columns, lines = os.get_terminal_size(descriptor)
    except OSError:
        return 0, 0
    return columns, lines
