"""The commands that only Workhorse itself calls, to start its other processes.

They are parsed by hand, since Typer loads Pydantic, which would add to the memory and the start of every worker.
A supervisor of an older release may call `work`, so its arguments must not change.
"""

import io
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workhorse.config import Config


def invoke_inner(arguments: Sequence[str]) -> int | None:
    """Runs `[--config FILE] [--app APP] COMMAND ...`, and returns its exit status, or None if it is no such command."""
    sources: dict[str, Any] = {}
    while len(arguments) > 1 and arguments[0] in ("--config", "--app"):
        flag, value, *arguments = arguments
        sources[flag.removeprefix("--")] = Path(value) if flag == "--config" else value
    match arguments:
        case ["supervise", state_dir]:
            return _supervise(sources, Path(state_dir))
        case ["work", seat, descriptor] if descriptor.isdecimal():
            return _work(sources, seat, int(descriptor))
        case ["plan", descriptor] if descriptor.isdecimal():
            return _plan(sources, int(descriptor))
        case ["answer", descriptor] if descriptor.isdecimal():
            return _answer(sources, int(descriptor))
    return None


def _supervise(sources: dict[str, Any], state_dir: Path) -> int:
    """The daemon's own process. `start` shows the last line that it has printed."""
    from workhorse.model.errors import WorkhorseError
    from workhorse.model.text import printable, without_passwords
    from workhorse.supervisor.main_loop import MainLoop

    try:
        with MainLoop() as loop:
            from workhorse.supervisor import start_up

            loop.was_clean = start_up.as_daemon(sources, state_dir, loop)
    except (WorkhorseError, OSError) as error:
        sys.exit(f"workhorse: {printable(without_passwords(str(error)))}")
    return loop.exit_status


def _work(sources: dict[str, Any], seat: str, descriptor: int) -> int:
    """A supervisor's worker process."""
    from workhorse.supervisor.main_loop import MainLoop

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # No job fails because the terminal lacks a character.
    with MainLoop() as loop:
        from workhorse.supervisor.worker_process import SupervisedWorker

        loop.was_clean = SupervisedWorker(seat, descriptor, loop).work(partial(_settings, sources))
    return loop.exit_status


def _plan(sources: dict[str, Any], descriptor: int) -> int:
    """Reads the settings for a supervisor."""
    from workhorse.supervisor.deployment import answer_question
    from workhorse.worker.programs.line import Line

    answer_question(partial(_settings, sources), Line.inherited(descriptor))
    return 0


def _answer(sources: dict[str, Any], descriptor: int) -> int:
    """Reaches the database for a supervisor that has no worker to ask."""
    from workhorse.supervisor.answers import be_deputy
    from workhorse.worker.programs.line import Line

    be_deputy(partial(_settings, sources), Line.inherited(descriptor))
    return 0


def _settings(sources: dict[str, Any]) -> "Config":
    from workhorse.config import Config

    return Config.find(**sources)
