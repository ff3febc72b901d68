"""How a supervisor gets what needs the database: it asks a worker, which connects in the application's own way.

When no worker can answer, because they are stalled or cannot boot, it starts a deputy: a process that only answers.
answers.py has the questions that can be asked.
"""

import contextlib
import itertools
import logging
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from workhorse.model.errors import DatabaseError, WorkhorseError
from workhorse.runners.programs.line import Line
from workhorse.supervisor.main_loop import in_background
from workhorse.supervisor.workers import Answer, Ask, Program, WorkerProcess

log = logging.getLogger("workhorse.supervisor")

# Seconds
_LONGEST_WAIT = 90
_LOOK_EVERY = 0.1
_DEPUTY_STAYS_FOR = 30.0
_WAIT_AT_EXIT = 3.0


class _NoAnswer(DatabaseError):
    pass


class Questions:
    """Asking waits for the answer, so it is never done in the main thread."""

    def __init__(self, program: Program, url: str | None, workers: Callable[[], Sequence[WorkerProcess]]) -> None:
        self._program, self._url, self._workers = program, url, workers
        self._numbers = itertools.count()
        self._deputy: tuple[subprocess.Popen[bytes], Line] | None = None
        self._deputy_asked_at = 0.0
        self._one_at_a_time = threading.Lock()
        self._last_told: threading.Thread | None = None

    def learn_url(self, url: str) -> None:
        self._url = self._url or url

    def ask(self, question: str, *arguments: object, besides: WorkerProcess | None = None) -> Any:
        """`besides` is a worker that is known to be stalled."""
        for worker in reversed(self._workers()):
            if worker.ready and not worker.is_silent and worker is not besides:
                with contextlib.suppress(_NoAnswer):
                    return self.ask_worker(worker, question, *arguments)
        with self._one_at_a_time:
            return self._ask_deputy(Ask(0, question, list(arguments)))

    def ask_worker(self, worker: WorkerProcess, question: str, *arguments: object) -> Any:
        asked, give_up_at = Ask(next(self._numbers), question, list(arguments)), time.monotonic() + _LONGEST_WAIT
        with worker.asking(asked) as wait_for_answer:
            while not (answer := wait_for_answer(_LOOK_EVERY)):
                if worker.is_silent or worker.process.returncode is not None or time.monotonic() > give_up_at:
                    raise _NoAnswer(f"worker {worker.seat} does not answer")
        return _value_of(answer)

    def tell(self, question: str, *arguments: object) -> None:
        """Asks in a thread of its own, for the sake of what the question writes. The database may well be down."""

        def ask() -> None:
            try:
                self.ask(question, *arguments)
            except WorkhorseError as error:
                log.debug("%s is not in the database: %s", question, error)

        self._last_told = in_background(ask) or self._last_told

    def dismiss_idle_deputy(self) -> None:
        """It stays for a while only if a worker is in trouble, so that a further question may need it."""
        is_calm = bool(workers := self._workers()) and all(one.ready and not one.is_silent for one in workers)
        is_idle = is_calm or time.monotonic() - self._deputy_asked_at > _DEPUTY_STAYS_FOR
        if is_idle and self._one_at_a_time.acquire(blocking=False):
            self._dismiss_deputy()
            self._one_at_a_time.release()

    def close(self) -> None:
        if self._last_told:
            self._last_told.join(_WAIT_AT_EXIT)
        if deputy := self._deputy:
            deputy[0].kill()

    def _ask_deputy(self, asked: Ask) -> Any:
        if self._url is None:
            raise DatabaseError("only the application knows the database, and no worker has booted yet")
        if self._deputy is None:
            try:
                self._deputy = self._program.start_with_line("answer")
            except OSError as error:
                raise DatabaseError(f"cannot start a process to reach the database: {error}") from None
            self._deputy[1].send(self._url)
        line = self._deputy[1]
        line.send(msgspec.to_builtins(asked))
        answer = line.receive_within(_LONGEST_WAIT)
        self._deputy_asked_at = time.monotonic()
        if answer is None:
            self._dismiss_deputy()
            raise DatabaseError("the process that was to reach the database gave no answer")
        return _value_of(msgspec.convert(answer, Answer))

    def _dismiss_deputy(self) -> None:
        if self._deputy:
            (process, line), self._deputy = self._deputy, None
            with process, contextlib.closing(line):
                process.kill()


def _value_of(answer: Answer) -> Any:
    if answer.error is not None:
        raise DatabaseError(answer.error)
    return answer.value
