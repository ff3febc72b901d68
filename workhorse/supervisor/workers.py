"""How a supervisor starts a worker process, and what the two tell each other.

After a soft restart the two may be of different releases, so the names in the messages must not change.
"""

import contextlib
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.core.liveness.deaths import Death
from workhorse.runners.programs import sweep
from workhorse.runners.programs.guard import GRACE
from workhorse.runners.programs.line import Line, readable
from workhorse.supervisor.main_loop import SIGNALS, MainLoop, in_background
from workhorse.supervisor.relay import Relay

log = logging.getLogger("workhorse.supervisor")

_LOOK_EVERY_MS = 500


class Program(msgspec.Struct, frozen=True):
    """Starts `workhorse` with the settings of this run. Each start is a new interpreter, which loads fresh code."""

    argv: list[str]
    folders: list[str]  # The process starts in the first of these that still exists.
    env: dict[str, str]  # These add to ours. The database's URL goes here, since anyone can read a command line.

    def start(self, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        folder = next(filter(os.path.isdir, self.folders), os.sep)
        # The child inherits the mask, so a signal waits until its handlers are in place.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            return subprocess.Popen(
                [*self.argv, *arguments],
                cwd=folder,
                env=os.environ | self.env | {"PWD": folder},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C and the terminal are for the supervisor, not for the jobs' programs.
                **options,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start_with_line(self, *arguments: str, pass_fds: Sequence[int] = ()) -> "tuple[subprocess.Popen[bytes], Line]":
        """Starts a command whose last argument is the descriptor of its end of the line."""
        line, theirs = Line.pair()
        with theirs:
            try:
                return self.start(*arguments, str(theirs.fileno()), pass_fds=[theirs.fileno(), *pass_fds]), line
            except BaseException:
                line.close()
                raise


class Assignment(msgspec.Struct, frozen=True):
    """The first message to a worker. All later ones are orders."""

    options: dict[str, Any]
    drain: bool
    state_dir: str | None
    is_daemon: bool
    log: dict[str, Any]
    relays: list[tuple[int, int]] = []  # The worker inherits these descriptors, and relays if the supervisor is gone.
    reload: bool = False
    crash_record: int | None = None  # The worker inherits this descriptor too.
    may_grow: bool = False  # Whether it will be asked if extra workers should join it.
    is_extra: bool = False
    sqlite_file: str | None = None  # The database that the earlier workers have served, if it is a file.
    restarts: dict[str, int] = {}  # How often the seat has been filled anew, by cause.


class Begin(msgspec.Struct, frozen=True, tag=True):
    """Answers `Booted`: the worker's predecessor claims no more."""


class Ask(msgspec.Struct, frozen=True, tag=True):
    """Asks for the result of the method of `Answers` that `question` names."""

    number: int
    question: str
    arguments: list[Any]


Order = Begin | Ask


class Booted(msgspec.Struct, frozen=True, tag=True):
    """The worker has loaded the application and registered, so its predecessor may stop claiming."""

    worker_id: int = 0


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The worker has polled for the first time."""

    database: str
    shutdown_timeout: float | None
    stalled_after: float = msgspec.field(name="longest_silence")
    settings: tuple[str, str] | None = None  # As in `Config.version`.
    side_folder: str | None = None  # Requests to replace a worker may come as files there.
    sources: list[str] = []  # With `--reload`, the files that it has imported.
    has_pool_size: bool = False  # Whether the user has chosen one.
    sqlite_file: str | None = None


class Polled(msgspec.Struct, frozen=True, tag=True):
    """The worker has polled again."""


class Retiring(msgspec.Struct, frozen=True, tag=True):
    """The worker claims no more, so its successor may start."""

    reason: str | None = None  # As `Worker.on_retire` gives it. None if it was told to by a signal.


class Overrun(msgspec.Struct, frozen=True, tag=True):
    """The worker has given up jobs that do not stop. With `is_leaving`, its other jobs are done, and it exits."""

    jobs: list[int]
    is_leaving: bool


class BootFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


class Answer(msgspec.Struct, frozen=True, tag=True):
    number: int
    value: Any = None
    error: str | None = None


News = Booted | Ready | Polled | Retiring | Overrun | BootFailed | Answer
Hear = Callable[["WorkerProcess", News | None], None]


class WorkerProcess:
    """A worker process, as its supervisor sees it. The main loop calls `hear` with its news, and last with None."""

    def __init__(self, program: Program, seat: str, assignment: Assignment, loop: MainLoop, hear: Hear) -> None:
        self.seat = seat
        self.started_at = self.heard_at = time.monotonic()
        self.retired_at = math.inf
        self.has_booted = self.is_replaced = self.is_killed = False
        self.ready: Ready | None = None
        self.error: str | None = None
        self.kill_at: float | None = None
        self.worker_id = 0  # The id of its row in the database, once it has booted.
        self.given_up: list[int] = []
        self.death: Death | None = None  # It is set if the worker is ended because a job does not stop.
        self.record = CrashRecord.create()
        assignment = msgspec.structs.replace(assignment, crash_record=self.record.descriptor)
        self._answers: dict[int, SimpleQueue[Answer]] = {}
        passed = [descriptor for ends in assignment.relays for descriptor in ends]
        passed += [] if assignment.crash_record is None else [assignment.crash_record]
        self.process, self._line = program.start_with_line("work", seat, pass_fds=passed)
        self.pid = self.process.pid
        try:
            threading.Thread(target=self._listen, args=(assignment, loop, hear), daemon=True).start()
        except RuntimeError as error:
            with contextlib.closing(self._line), self.process:
                self.process.kill()
            raise OSError(str(error)) from None

    @property
    def is_silent(self) -> bool:
        """Whether it has missed a poll, by a wide margin."""
        return self.ready is not None and time.monotonic() - self.heard_at > self.ready.stalled_after / 2

    @property
    def is_leaving(self) -> bool:
        return self.retired_at < math.inf

    @contextlib.contextmanager
    def asking(self, asked: Ask) -> Iterator[Callable[[float], Answer | None]]:
        """Sends the question, and yields a function that waits so many seconds for the answer."""
        answers = self._answers[asked.number] = SimpleQueue()

        def wait(seconds: float) -> Answer | None:
            with contextlib.suppress(Empty):
                return answers.get(timeout=seconds)
            return None

        try:
            self.order(asked)
            yield wait
        finally:
            del self._answers[asked.number]

    def send(self, number: signal.Signals) -> None:
        log.debug("%s: sending %s to pid %s", self.seat, number.name, self.pid)
        self.process.send_signal(number)

    def order(self, order: Order) -> None:
        self._line.send(msgspec.to_builtins(order))

    def let_begin(self) -> None:
        self.order(Begin())

    def ending(self) -> str:
        if self.death and self.death.overdue:  # This end was planned, so its exit status would only mislead.
            return self.death.how
        status = self.process.returncode
        return f"ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"

    def _listen(self, assignment: Assignment, loop: MainLoop, hear: Hear) -> None:
        with contextlib.closing(self._line):
            self._line.send(msgspec.to_builtins(assignment))
            for message in self._messages():
                with contextlib.suppress(msgspec.ValidationError):  # A newer worker may have other news.
                    news: News = msgspec.convert(message, News)
                    if not isinstance(news, Answer):
                        loop.call_soon(partial(hear, self, news))
                    elif answers := self._answers.get(news.number):
                        answers.put(news)
            self.process.wait()
        with contextlib.suppress(OSError):
            sweep.end_session(self.pid, grace=0)  # This finds something only if the worker had no keeper at its end.
        loop.call_soon(partial(hear, self, None))

    def _messages(self) -> Iterator[Any]:
        """Yields until the worker has ended, and its keeper, which holds the line too, has ended the jobs' programs.

        A process that C code has forked may hold the line for ever, so the keeper gets only as long as it could need.
        """
        line, give_up_at = self._line, math.inf
        while line.is_open and time.monotonic() < give_up_at:
            if line.has_message:
                yield line.receive()
            elif readable(line.fileno(), within_ms=_LOOK_EVERY_MS):
                line.read()
            elif self.process.poll() is not None:
                give_up_at = min(give_up_at, time.monotonic() + GRACE)


class SupervisorProcess:
    """The supervisor, as a worker process sees it. When it is gone, this process gets TERM."""

    def __init__(self, descriptor: int) -> None:
        self.line = Line.inherited(descriptor)
        if not (first := self.line.receive()):
            raise SystemExit(0)
        self.assignment = msgspec.convert(first, Assignment)
        for ends in self.assignment.relays:
            for end in ends:
                os.set_inheritable(end, False)
        self.may_begin = threading.Event()
        self.answer: Callable[[Ask], Answer] = lambda asked: Answer(asked.number, error="the worker has not booted")
        threading.Thread(target=self._listen, name="workhorse-lifeline", daemon=True).start()

    def tell(self, news: News) -> None:
        # A suspended supervisor must not block the poller, so `Polled` is left out while the line is crowded.
        send = self.line.offer if isinstance(news, Polled) else self.line.send
        send(msgspec.to_builtins(news))

    def _listen(self) -> None:
        for message in iter(self.line.receive, None):
            with contextlib.suppress(msgspec.ValidationError):  # A supervisor of another release may have other orders.
                self._obey(msgspec.convert(message, Order))
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        for source, destination in self.assignment.relays:  # The jobs that it now finishes may still print.
            Relay(source, destination, self.assignment.log["format"]).start()

    def _obey(self, order: Order) -> None:
        match order:
            case Begin():
                self.may_begin.set()
            case Ask():  # The database may hang, and this thread must notice if the supervisor goes meanwhile.
                in_background(lambda: self.tell(self.answer(order)))
