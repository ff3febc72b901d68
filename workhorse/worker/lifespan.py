"""What surrounds a worker's run: the application's `around_worker` hooks, and the signals that stop it."""

import asyncio
import contextlib
import contextvars
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial

from workhorse.core.attempt import forked, hooks
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.hooks import HookTask
from workhorse.model.errors import WorkhorseError

log = logging.getLogger("workhorse.worker")


class Lifespan:
    """`on_early_end` is called if an async hook ends while the worker runs."""

    def __init__(self, context: Context, on_early_end: Callable[[], None]) -> None:
        self._context, self._on_early_end = context, on_early_end
        self._starting: asyncio.Task[object] | None = None
        self._has_started = False

    def run(self, work: Callable[[], None]) -> None:
        """Calls `work` within the hooks. Each job gets a copy of the context variables that they have set."""
        context, late_errors = self._context, list[BaseException]()

        def begin() -> None:
            self._has_started, context.variables = True, contextvars.copy_context()
            work()

        def report(error: BaseException) -> bool:
            log.error("an around_worker hook failed at its end", exc_info=error)
            late_errors.append(error)
            return True

        in_task = partial(HookTask, loop=context.loop, starting=self._cancellable, on_early_end=self._on_early_end)
        try:
            hooks.run_within(tuple(context.registry.around_worker), (), begin, report, lambda one: in_task(one).steps())
        except BaseException as error:
            if self._has_started:
                raise
            if not (isinstance(error, asyncio.CancelledError) and context.stopping.is_set()):
                log.exception("an around_worker hook failed at its start")
                raise WorkhorseError(f"an around_worker hook failed, so the worker did not start: {error!r}") from error
        finally:
            context.loop.close()
        if late_errors:
            raise WorkhorseError(f"an around_worker hook failed at its end: {late_errors[0]!r}") from late_errors[0]

    def interrupt_start(self) -> None:
        """Cancels an async hook that has not reached its `yield`. Any thread may call this."""
        if task := self._starting:
            task.get_loop().call_soon_threadsafe(lambda: self._starting is task and task.cancel())

    @contextlib.contextmanager
    def _cancellable(self) -> Iterator[None]:
        self._starting = asyncio.current_task()
        try:
            if self._context.stopping.is_set():
                raise asyncio.CancelledError
            yield
        finally:
            self._starting = None


@contextlib.contextmanager
def stopped_by_signals(request_stop: Callable[..., None]) -> Iterator[None]:
    """For `Worker.run`. Handles those signals for which the application has no handler of its own."""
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
