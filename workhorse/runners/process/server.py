"""What a child does once it has imported the application: it performs one attempt after another."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import msgspec
from msgspec.structs import replace

from workhorse.core.attempt import leftovers
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.job_loop import JobLoop
from workhorse.host import log_tap
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.errors import ClaimLost, JobCancelled, JobTimeout, WorkhorseError
from workhorse.notifiers.base import Notifier
from workhorse.runners.coroutine import CoroutineRunner
from workhorse.runners.process import errors, records
from workhorse.runners.process.child_attempt import PROGRESS_EVERY, ChildAttempt
from workhorse.runners.process.messages import DUMP_STACK
from workhorse.runners.process.tidying import Tidying
from workhorse.runners.programs.line import Line, readable
from workhorse.worker.lifespan import Lifespan

_REASONS = {kind.__name__: kind for kind in (JobCancelled, JobTimeout, ClaimLost)}


class Server(Notifier):
    """Performs what the worker sends. It also passes wake-ups to the worker, which has the settings' notifier."""

    def __init__(self, line: Line) -> None:
        """Make it before the application is imported.

        It blocks the signal that asks for a stack, and threads that the import starts must inherit that. Only the
        thread in `_listen` may receive the signal.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_STACK])
        self._line = line
        self._pid = os.getpid()
        self._claims: SimpleQueue[Claim | None] = SimpleQueue()
        self._attempt: ChildAttempt | None = None
        self._is_dismissed = False

    def notify(self) -> None:
        self.say("announce")

    def say(self, *message: object) -> None:
        """Sends a message, unless nobody would read it: between attempts, or in a fork."""
        if (attempt := self._attempt) and os.getpid() == self._pid:
            attempt.say(*message)

    def serve(self, context: Context, jobs: list[str]) -> None:
        """Returns when the worker has dismissed this child."""
        self._context, context.loop = context, ChildLoop()
        self._ended = context.loop.inbox()
        self._coroutines = CoroutineRunner(self._ended.put, leftovers.Collector())
        context.callbacks = _WorkersCallbacks(context, self)
        leftovers.watch_pools(running)
        log_tap.add_reader(self._send_record)
        if logging.lastResort:
            # During an attempt, records go to the worker, which may have a handler for them. Python's fallback to
            # stderr would then print them a second time.
            logging.lastResort.addFilter(lambda _: self._attempt is None or os.getpid() != self._pid)
        Lifespan(context, lambda: self._claims.put(None)).run(lambda: self._work(jobs))

    def _send_record(self, passage: log_tap.Passage) -> None:
        if self._attempt and not passage.is_dropped:
            self.say("record", records.describe(passage))

    def _work(self, jobs: list[str]) -> None:
        self._tidying = Tidying()
        threading.Thread(target=self._listen, name="workhorse-line", daemon=True).start()
        self._line.say("ready", self._pid, jobs)
        for claim in iter(self._claims.get, None):
            self._perform(claim)

    def _perform(self, claim: Claim) -> None:
        attempt = self._attempt = ChildAttempt(replace(claim, max_lateness=None), self._context, self._line)
        if self._is_dismissed:
            return
        attempt.say("began")
        if attempt.definition and attempt.definition.is_coroutine:
            self._coroutines.start([attempt])
            self._ended.get()
        else:
            self._context.variables.copy().run(attempt.perform, self._call)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        attempt.send_progress()
        self._attempt = None
        assert attempt.outcome
        fields = msgspec.to_builtins(msgspec.structs.asdict(attempt.outcome) | {"claim": None, "notes": None})
        error = None if attempt.error is None else _described(attempt.error, attempt.outcome)
        self._line.say("ended", fields, error, self._tidying.after(attempt))

    def _call(self, attempt: Attempt) -> None:
        if awaitable := attempt.call():
            self._coroutines.wait_in_thread(awaitable, attempt)

    def _listen(self) -> None:
        """Reads the line in a thread of its own, as the job has the main one."""
        line = self._line
        # Only this thread takes the request for a stack. In the job's, it would cut a call such as `sleep` short.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_STACK])
        while line.is_open:
            if line.has_message or readable(line.fileno(), within_ms=round(PROGRESS_EVERY * 1_000)):
                self._hear(line.receive())
            elif attempt := self._attempt:
                attempt.send_progress()
        self._is_dismissed = True
        self._context.stopping.set()
        self._claims.put(None)
        if attempt := self._attempt:
            attempt.stop(ClaimLost("the job's worker has ended"))
            attempt.lose_claim()

    def _hear(self, message: Any) -> None:
        attempt = self._attempt
        match message:
            case ["job", claim]:
                self._claims.put(Claim(*claim))
            case ["stopping"]:
                self._context.stopping.set()
            case ["stop", kind, text] if attempt:
                attempt.stop(_REASONS[kind](text))
                if kind == ClaimLost.__name__:
                    attempt.lose_claim()
            case ["stack"]:
                self._line.say("stack", attempt.frames() if attempt else [])


def _described(error: BaseException, outcome: Outcome) -> dict[str, Any]:
    try:
        return errors.describe(error)
    except BaseException:  # The error's own code has raised.
        return errors.describe(WorkhorseError(outcome.failure and outcome.failure.message))


class _WorkersCallbacks(Callbacks):
    """Leaves `on_exception` to the worker."""

    def __init__(self, context: Context, server: Server) -> None:
        super().__init__(context.store, context.registry)
        self._server = server

    def report(self, job_ids: Sequence[int], error: BaseException) -> None:
        self._server.say("error", errors.describe(error))


class ChildLoop(JobLoop):
    """A child's event loop. It runs in the main thread, for as long as that waits for an async job or hook."""

    def __init__(self) -> None:
        super().__init__()
        self.borrow(asyncio.new_event_loop())

    def inbox(self) -> SimpleQueue[Any]:
        return _LoopingInbox(self.get())


class _LoopingInbox(SimpleQueue[Any]):
    """Runs the loop while it waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(item)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        while self.empty():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # A task that exits must not end the child.
                self._loop.run_forever()
        return super().get()
