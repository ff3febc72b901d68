"""The signals of `app.worker().run()`."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from workhorse.core.attempt import forked


@contextlib.contextmanager
def stopped_by_signals(request_stop: Callable[..., None]) -> Iterator[None]:
    """Handles those signals for which the application has no handler of its own."""
    handlers: dict[int, forked.Handler] = {
        signal.SIGTERM: lambda *_: request_stop(),
        signal.SIGINT: lambda *_: request_stop(),
        signal.SIGUSR1: lambda *_: request_stop(patient=True),
        signal.SIGHUP: lambda *_: None,  # With SIG_IGN, the programs of jobs would ignore it too.
    }
    defaults = {number: forked.default_handler(number) for number in handlers}
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number, default in defaults.items() if is_main and signal.getsignal(number) == default]
    for number in ours:
        forked.handle_here_only(number, handlers[number])
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, defaults[number])
