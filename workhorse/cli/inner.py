"""The commands that only Workhorse itself calls, to start its other processes.

They are parsed by hand, since Typer loads Pydantic, which would add to the memory and the start of each of them.
A supervisor of an older release may call `work`, so its arguments must not change.
"""

import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from workhorse.host import garbage
from workhorse.model.errors import WorkhorseError
from workhorse.model.text import printable, without_passwords

if TYPE_CHECKING:
    from workhorse.config import Config
    from workhorse.supervisor.main_loop import MainLoop
    from workhorse.supervisor.plan import RunOptions

_PARSED_RUN = "WORKHORSE_PARSED_RUN"


def invoke_inner(arguments: Sequence[str]) -> int | None:
    """Runs `[--config FILE] [--app APP] COMMAND ...`, and returns its exit status, or None if it is no such command."""
    if parsed := os.environ.pop(_PARSED_RUN, None):
        return _go_on_with_run(parsed)
    sources: dict[str, Any] = {}
    while len(arguments) > 1 and arguments[0] in ("--config", "--app"):
        flag, value, *arguments = arguments
        sources[flag.removeprefix("--")] = Path(value) if flag == "--config" else value
    match arguments:
        case ["supervise", state_dir]:
            return _be_daemon(sources, Path(state_dir))
        case ["work", seat, descriptor] if descriptor.isdecimal():
            return _work(sources, seat, int(descriptor))
        case ["plan", descriptor] if descriptor.isdecimal():
            return _plan(sources, int(descriptor))
        case ["answer", descriptor] if descriptor.isdecimal():
            return _answer(sources, int(descriptor))
    return None


def start_afresh(arguments: Sequence[str], sources: dict[str, Any], options: "RunOptions") -> NoReturn:
    """Replaces the process that has parsed `run` with a supervisor, under the same pid and with the same arguments.

    It has loaded Typer, and under `manage.py` the whole project. A supervisor would hold on to those for good.
    """
    import msgspec

    from workhorse.supervisor.main_loop import SIGNALS
    from workhorse.supervisor.plan import program_for

    parsed = json.dumps([sources, msgspec.to_builtins(options)], default=str)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # They wait until the supervisor listens.
    os.execve(sys.executable, [*program_for(sys.executable, []).argv, *arguments], os.environ | {_PARSED_RUN: parsed})


def supervise_here(sources: dict[str, Any], options: "RunOptions") -> int:
    """The process of `run`."""
    from workhorse.supervisor import start_up

    return _supervise(partial(start_up.in_foreground, sources, options, warn=_warn))


def _go_on_with_run(parsed: str) -> int:
    import msgspec

    from workhorse.supervisor.plan import RunOptions

    sources, options = json.loads(parsed)
    return supervise_here(sources, msgspec.convert(options, RunOptions))


def _be_daemon(sources: dict[str, Any], state_dir: Path) -> int:
    """The daemon's own process. `start` shows the last line that it has printed."""
    from workhorse.supervisor import start_up

    return _supervise(partial(start_up.as_daemon, sources, state_dir))


def _supervise(run: "Callable[[MainLoop], bool]") -> int:
    from workhorse.supervisor.main_loop import MainLoop

    garbage.set_imports_aside()
    try:
        with MainLoop() as loop:
            loop.was_clean = run(loop)
    except (WorkhorseError, OSError) as error:
        _warn(str(error))
        return 1
    return loop.exit_status


def _warn(text: str) -> None:
    print(f"workhorse: {printable(without_passwords(text))}", file=sys.stderr)


def _work(sources: dict[str, Any], seat: str, descriptor: int) -> int:
    """A supervisor's worker process."""
    from workhorse.supervisor.main_loop import MainLoop

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # No job fails because the terminal lacks a character.
    with MainLoop() as loop:
        from workhorse.supervisor.supervised import SupervisedWorker

        loop.was_clean = SupervisedWorker(seat, descriptor, loop).work(partial(_settings, sources))
    return loop.exit_status


def _plan(sources: dict[str, Any], descriptor: int) -> int:
    """Reads the settings for a supervisor."""
    from workhorse.runners.programs.line import Line
    from workhorse.supervisor.deployment import answer_request

    answer_request(partial(_settings, sources), Line.inherited(descriptor))
    return 0


def _answer(sources: dict[str, Any], descriptor: int) -> int:
    """Reaches the database for a supervisor that has no worker to ask."""
    from workhorse.runners.programs.line import Line
    from workhorse.supervisor.answers import be_deputy

    be_deputy(partial(_settings, sources), Line.inherited(descriptor))
    return 0


def _settings(sources: dict[str, Any]) -> "Config":
    from workhorse.config import Config

    return Config.find(**sources)
