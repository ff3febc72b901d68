"""Likely mistakes in commands. They are only warnings: what is missing may exist later, or on another host."""

import os
import re
import shutil
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator

from workhorse.app import Workhorse
from workhorse.config import Config
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.schedules.commands import Command


def find(config: Config, app: Workhorse) -> list[str]:
    declared = app.registry.shared_commands()
    commands = {f"schedule {name.removeprefix(COMMAND_PREFIX)}": one for name, one in declared.items()}
    if alert_command := config.alert_command:
        commands["alert_command"] = alert_command
    names_by_warning = defaultdict(list)  # One mistake in the defaults is one in every command.
    for name, command in commands.items():
        for warning in _about(command):
            names_by_warning[warning].append(name)
    return [
        f"{first} and {len(more):,} more: {warning}" if more else f"{first}: {warning}"
        for warning, (first, *more) in names_by_warning.items()
    ]


def show(config: Config, app: Workhorse, warn: Callable[[str], None]) -> None:
    for warning in find(config, app):
        warn(f"warning: {warning}")


def _about(command: Command) -> Iterator[str]:
    if any("\\%" in word for word in command.argv):
        yield "only a crontab needs \\%: write a plain %"
    if any("\N{NO-BREAK SPACE}" in word for word in command.argv):
        yield "the command holds a no-break space, as from a web page, which does not part words: type a plain one"
    for name, value in command.env.items():
        # Only the names of real variables count, since a password may hold a $ too.
        if used := [word for word in re.findall(r"\$\{?(\w+)", value) if word in ("PATH", name, *os.environ)]:
            yield f"env {name} holds ${used[0]}, which is not expanded: spell the value out in full"
    if not command.runs_here():
        yield f"host is {command.host!r}, but this is {socket.gethostname()!r}, so no worker here runs it"
    elif command.cwd and not os.path.isdir(command.cwd):
        yield f"cwd {command.cwd} does not exist, or is not a folder"
    elif missing := _missing_program(command):
        yield missing


def _missing_program(command: Command) -> str | None:
    program = command.shell() if command.text else command.argv[0]
    search_path = os.get_exec_path(command.environment())
    folders = [""] if os.sep in program else search_path
    if any(shutil.which(os.path.join(command.cwd or os.curdir, folder, program)) for folder in folders):
        return None
    first, *more = program.split()
    if more:
        return f"no program is named '{first} ...', spaces and all: give the command as a text, or split it into words"
    if os.sep in program:
        return f"program {program!r} does not exist, or is not executable"
    return f"program {program!r} is not found on its PATH ({os.pathsep.join(search_path)})"
