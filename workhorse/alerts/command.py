"""`alert_command`: a program that is told of each problem."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from typing import IO

import msgspec

from workhorse.model.errors import CommandFailed
from workhorse.model.scratch_files import scratch_file
from workhorse.model.text import masked
from workhorse.problems.kinds import Problem
from workhorse.schedules.declaration import Command

COMMAND_TIMEOUT = 30.0  # Seconds


def as_json(problem: Problem) -> bytes:
    fields = masked(msgspec.to_builtins(problem))
    return msgspec.json.encode({"status": "ended" if problem.ended else "began", **fields})


def command_callback(command: Command) -> Callable[[Problem], None]:
    """An `on_problem` callback that runs a command with the problem as JSON on its standard input."""

    def alert_command(problem: Problem) -> None:
        # Files, not pipes: a mailer that goes into the background would keep a pipe open.
        with scratch_file() as given, scratch_file() as said:
            given.write(as_json(problem) + b"\n")
            given.seek(0)
            if status := _run(command, given, said):
                said.seek(max(said.seek(0, os.SEEK_END) - 200, 0))
                last_words = " ".join(said.read().decode(errors="replace").split())
                raise CommandFailed(f"alert_command ended with exit status {status}: {last_words}".rstrip(": "))

    return alert_command


def _run(command: Command, given: IO[bytes], said: IO[bytes]) -> int:
    try:
        process = subprocess.Popen(
            command.argv,
            cwd=command.cwd,
            env=command.environment(),
            stdin=given,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
    except OSError as error:
        raise CommandFailed(f"alert_command cannot be run: {error}") from None
    try:
        return process.wait(COMMAND_TIMEOUT)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise CommandFailed(f"alert_command was killed after {COMMAND_TIMEOUT:g} s") from None
