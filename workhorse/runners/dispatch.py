"""Hands each attempt to the runner for its kind of job."""

from collections.abc import Callable, Sequence

from workhorse.arguments.codec import ArgumentsDoNotFit
from workhorse.core.attempt import leftovers
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.runners.command import CommandRunner
from workhorse.runners.coroutine import CoroutineRunner
from workhorse.runners.process.runner import ProcessRunner
from workhorse.runners.suspects import Suspects
from workhorse.runners.thread import ThreadRunner


class Runners:
    """Only the poller's thread calls its methods. `finished` gets each attempt once it has its outcome."""

    def __init__(self, commands: CommandRunner, finished: Callable[[Attempt], None]) -> None:
        leftovers.watch_pools(running)
        self._collector = leftovers.Collector()
        self._commands = commands
        self._processes = ProcessRunner(commands.context, commands.presence)
        self._suspects = Suspects(commands.context, commands.presence)
        self._crash_record = commands.context.crash_record
        self._coroutines = CoroutineRunner(finished, self._collector)
        self._threads = ThreadRunner(self._perform_in_thread, finished, self._collector, self._crash_record)

    def threads_among(self, busy: int) -> int:
        """How many of so many unfinished attempts have a thread, at most."""
        return busy - self._coroutines.busy

    def start(self, attempts: Sequence[Attempt], busy: int) -> None:
        """Starts async jobs on the loop, and all others in threads. `busy` counts all under way, these too."""
        coroutines, others = list[Attempt](), list[Attempt]()
        for attempt in attempts:
            if attempt.claim.loss:
                attempt.runner = self._suspects.runner_for(attempt)
            is_async = attempt.definition and attempt.definition.is_async and not attempt.runner
            (coroutines if is_async else others).append(attempt)
        if coroutines:
            self._coroutines.start(coroutines)
        self._threads.start(others, self.threads_among(busy))

    def release_leftovers(self, busy: int) -> None:
        """Frees all that ended jobs have left, in idle threads and in reference cycles."""
        self._threads.keep_only(self.threads_among(busy))
        self._collector.collect(None, leftovers.EVER)

    def close(self) -> None:
        self._processes.close()
        self._collector.close()
        self._threads.keep_only(0)
        self._coroutines.close()

    def _perform_in_thread(self, attempt: Attempt) -> None:
        if attempt.definition and (attempt.runner or attempt.definition.in_process):
            self._crash_record.note_apart(attempt.id)
            attempt.delegate(attempt.runner or self._processes.run)
        else:
            attempt.perform(self._run_in_thread)

    def _run_in_thread(self, attempt: Attempt) -> None:
        """Runs the job's code, for `Attempt.perform`. A job without a definition is a command."""
        if attempt.definition is None:
            if not attempt.name.startswith(COMMAND_PREFIX):
                # An operator renamed it between this worker's survey and its claim. It is put back for another.
                raise ArgumentsDoNotFit(f"this worker has no job named {attempt.name}")
            self._crash_record.note_apart(attempt.id)
            self._commands.run(attempt)
        elif awaitable := attempt.call():
            self._coroutines.wait_in_thread(awaitable, attempt)
