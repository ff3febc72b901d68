"""An attempt inside a child: its notes go to the worker, and a stop is raised in whatever code it runs."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from workhorse.core.attempt import forked, leftovers, portal
from workhorse.core.attempt.attempt import Attempt, GuestDefinition
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.notebook import Notebook
from workhorse.host import private_names
from workhorse.model.attempts import Claim
from workhorse.model.errors import JobCancelled
from workhorse.runners.process.messages import INTERRUPT
from workhorse.runners.programs.line import Line

T = TypeVar("T")

PROGRESS_EVERY = 0.2  # Seconds


class _SentNotebook(Notebook):
    """The worker keeps the notes, since they must outlast a crash."""

    _progress_at = 0.0

    def __init__(self, say: Callable[..., None]) -> None:
        self._say = say

    def add_to_log(self, text: str) -> None:
        self._say("log", text)

    def note(self, **values: Any) -> None:
        super().note(**values)
        if time.monotonic() > self._progress_at + PROGRESS_EVERY:
            self.send_progress()

    def send_progress(self) -> None:
        if self.has_news and (notes := self.notes):
            self.has_news, self._progress_at = False, time.monotonic()
            self._say("progress", notes.progress_done, notes.progress_total)


class ChildAttempt(Attempt):
    _is_in_plain_code = _has_raised = False
    can_be_interrupted = True
    _shields = 0
    _interruption: BaseException | None = None
    _abort_statement: Callable[[], None] | None = None

    def __init__(self, claim: Claim, context: Context, line: Line) -> None:
        """Only the main thread may make one."""
        super().__init__(claim, context, time.monotonic())
        self._line = line
        notebook = self._notebook = _SentNotebook(self.say)
        self.send_progress = notebook.send_progress
        forked.handle_here_only(INTERRUPT, lambda *_: self._raise_if_due())

    def call(self) -> Awaitable[Any] | None:
        try:
            self._is_in_plain_code = True
            self._raise_if_due()
            return super().call()
        finally:
            self._is_in_plain_code = False

    def stop(self, reason: JobCancelled) -> None:
        self.stopper.stop(reason)
        if self._is_in_plain_code and (abort := self._abort_statement):
            abort()
        signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)

    def interrupt(self, error: BaseException) -> None:
        self._interruption = error
        signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)

    def _guest(self) -> None:
        """Returns None: a guest's `admit` and `conclude` run in the worker, and must not run again in the child."""

    def _raise_if_due(self) -> None:
        """Raises the stop once, and only in the job's own code. A coroutine that waits is cancelled instead."""
        is_in_code = self._is_in_plain_code or getattr(self.coroutine, "cr_running", False)
        if not is_in_code or self._shields:
            return
        if (reason := self.stopper.reason) and not self._has_raised:
            self._has_raised = True
            raise self.definition.stop_error(reason) if isinstance(self.definition, GuestDefinition) else reason
        if error := self._interruption:
            self._interruption = None
            raise error

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        """Keeps a stop from being raised in the middle of a message."""
        is_main = threading.current_thread() is threading.main_thread()
        self._shields += is_main
        try:
            yield
        finally:
            self._shields -= is_main
            if is_main:
                self._raise_if_due()

    def blocking(self, call: Callable[[], T], abort: Callable[[], None] | None = None) -> T:
        """Makes a call that may wait. A stop calls `abort`, or the server would go on with it and keep its locks."""
        if abort is None or portal.is_inside():
            return portal.blocking(call, abort)
        with self._shielded():
            outer, self._abort_statement = self._abort_statement, abort
            try:
                return call()
            finally:
                self._abort_statement = outer

    def say(self, *message: object) -> None:
        with self._shielded():
            self._line.say(*message)

    @leftovers.no_collection()
    def frames(self) -> list[tuple[str, int, str]]:
        """Says where the job is now, with the innermost frame last."""
        frames, awaited = [], self.coroutine
        while (frame := getattr(awaited, "cr_frame", None)) and not getattr(awaited, "cr_running", False):
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None)
        frames = (
            frames
            or [*traceback.walk_stack(private_names.innermost_frames()[threading.main_thread().ident or 0])][::-1]
        )
        return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
