"""The event loop of a worker's async jobs: the caller's, or one that starts with the first job that needs it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from workhorse.core.attempt import portal

_WRAPPED = ("create_task", "run_in_executor")
_wrapping = threading.Lock()
_wrappers: dict[asyncio.AbstractEventLoop, "_LoopWrapper"] = {}  # Several workers may share the caller's loop.


class JobLoop:
    portals: portal.Portals  # It is set once there is a loop.

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.is_borrowed = self._is_closing = False

    def borrow(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_borrowed = True
        self._adopt(loop)

    def get(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            return self._loop or self._start()

    def inbox(self) -> SimpleQueue[Any]:
        """Makes a queue on which a thread waits for a result from the loop.

        A job's child process has no thread for the loop. Its subclass returns a queue that runs the loop meanwhile.
        """
        return SimpleQueue()

    @property
    def runs_here(self) -> bool:
        """Whether the caller is on this loop, and so must not wait for it."""
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def close(self) -> None:
        if loop := self._loop:
            with _wrapping:
                _wrappers[loop].workers -= 1
                if not _wrappers[loop].workers:
                    _wrappers.pop(loop).remove()
            if not self.is_borrowed:
                loop.call_soon_threadsafe(self._stop, loop)

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, args=(loop,), name="workhorse-loop", daemon=True).start()
        self._adopt(loop)
        return loop

    def _adopt(self, loop: asyncio.AbstractEventLoop) -> None:
        with _wrapping:
            wrapper = _wrappers[loop] = _wrappers.get(loop) or _LoopWrapper(loop, self.is_borrowed)
            wrapper.workers += 1
        self._loop, self.portals = loop, wrapper.portals

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            while not self._is_closing:
                # A task that exits, or stops the loop, must not end it for all.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_closing = True
        loop.stop()


async def wait_aside(wait: Callable[[], object], on_cancel: Callable[[], None]) -> None:
    """Calls `wait` in a thread of its own. A cancel is raised only once that has returned."""
    thread, cancel = ThreadPoolExecutor(1, "workhorse-waiting"), None
    waiting = asyncio.wrap_future(thread.submit(wait))
    thread.shutdown(wait=False)
    while not waiting.done():
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError as error:
            cancel = error
            on_cancel()
    if raised := cancel or waiting.exception():
        raise raised


class _LoopWrapper:
    """Wraps two methods of a loop, to see what jobs start on it. All other callers pass straight through.

    A task factory and a default executor cannot serve: they are the application's to set, at any time.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, is_borrowed: bool) -> None:
        self.portals, self.workers = portal.Portals(), 0
        self._loop, self._is_borrowed = loop, is_borrowed
        self._create_task, self._run_in_executor = loop.create_task, loop.run_in_executor
        self._earlier = {name: vars(loop)[name] for name in _WRAPPED if name in vars(loop)}
        vars(loop).update({name: getattr(self, name) for name in _WRAPPED})

    def remove(self) -> None:
        for name in _WRAPPED:
            vars(self._loop).pop(name, None)
        vars(self._loop).update(self._earlier)
        self.portals.threads.shutdown(wait=False)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        """Gives each task that a job creates a portal too, since it may use the job's session."""
        if (self._is_borrowed and portal.pacer.get() is None) or not asyncio.iscoroutine(coro):
            return self._create_task(coro, **options)
        task = self._create_task(self.portals.call(self._await, coro), **options)
        # A task that is cancelled before its first step never starts `coro`. Unless that is closed, Python warns that
        # it was never awaited.
        task.add_done_callback(lambda _: coro.close())
        return task

    def _await(self, coroutine: Any) -> Any:
        try:
            return portal.wait_for(coroutine, portal.pacer.get())
        except SystemExit as error:
            if not self._is_borrowed:
                raise
            # asyncio lets a task's SystemExit stop the whole loop. `_serve` starts our own loop again, but a loop that
            # we borrowed from the application would stay stopped.
            raise RuntimeError(f"a task of the job raised {error!r}") from error

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        """Runs a job's call of `asyncio.to_thread` in that job's own executor."""
        if executor is None and (job := portal.pacer.get()):
            executor = job.executor()
        return self._run_in_executor(executor, func, *args)
