"""Puts the commands together, and turns every error into one line and an exit status."""

import contextlib
import functools
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from workhorse.cli import (
    actions,
    alerts,
    batches,
    crontabs,
    daemon,
    enqueue,
    jobs,
    monitoring,
    output,
    queues,
    run,
    schedules,
    setup,
    types,
    workers,
)
from workhorse.cli.common import Commands
from workhorse.model.errors import WorkhorseError
from workhorse.model.text import MAX_SUMMARY, storable

cli = Commands(
    "A job engine and cron replacement that lives in your SQL database.",
    "init",
    "run --app shop.jobs:app",
    "jobs list --state failed --db postgresql://app@db/shop",
    "jobs reset --help",
)
for _module in (setup, crontabs, run, enqueue, monitoring):
    cli.add_typer(_module.commands)
cli.add_typer(jobs.commands, name="jobs")
cli.add_typer(queues.commands, name="queues")
cli.add_typer(batches.commands, name="batches")
cli.add_typer(schedules.commands, name="schedules")
cli.add_typer(types.commands, name="types")
cli.add_typer(workers.commands, name="workers")
cli.add_typer(actions.commands, name="actions")
cli.add_typer(alerts.commands, name="alerts")
cli.add_typer(setup.db, name="db")
cli.add_typer(daemon.commands)

# This is Click's class, which typer does not export, and which newer releases take from a copy of their own.
_UsageError: Any = typer.BadParameter.__base__

# For these commands 1 and 2 mean something else, so every error has a status of its own.
_ERROR_STATUS = {"check": monitoring.UNKNOWN} | {one.name: daemon.ERROR for one in daemon.commands.registered_commands}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"workhorse {version('workhorse')}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None: ...


@functools.cache
def _root() -> Any:
    return typer.main.get_command(cli)


def invoke(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Runs a command line, and returns its exit status. With `owns_process`, `run` replaces this process."""
    sys.stdout = sys.stdout or io.StringIO()  # It is None if the caller closed it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may know fewer characters than a job's name.
    root = _root()
    command = next((word for word in arguments if word in getattr(root, "commands", ())), None)
    try:
        status = root.main(arguments, "workhorse", standalone_mode=False, obj=arguments if owns_process else None)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except Exception as error:
        if command == "check" and "--json" not in arguments:
            _print_status_line(error)
        _report(error)
        status = error.exit_code if isinstance(error, _UsageError) else 1
    return _ERROR_STATUS.get(command, status)


def _print_status_line(error: Exception) -> None:
    """Prints the error to stdout, which is all that a monitoring system shows of a check."""
    message = error.format_message() if isinstance(error, _UsageError) else str(error) or repr(error)
    with contextlib.suppress(OSError):
        output.say(f"UNKNOWN: {storable(message, MAX_SUMMARY)}")


def _report(error: Exception) -> None:
    if isinstance(error, _UsageError):
        message, context = error.format_message(), getattr(error, "ctx", None)
        if message.startswith("Usage:"):  # A group without a command answers with its help.
            print(message, file=sys.stderr)
        elif message.startswith("No such command 'reload'"):
            output.warn("there is no `reload`: `workhorse soft-restart` applies new settings and code")
        else:
            hint = f" (see `{context.command_path} --help`)" if context else ""
            output.warn(storable(message, MAX_SUMMARY) + hint)
    elif isinstance(error, WorkhorseError):
        output.warn(error)
    elif isinstance(error, OSError) and error.strerror:
        output.warn(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    else:
        print(output.harmless("".join(traceback.format_exception(error)), multiline=True), end="", file=sys.stderr)
