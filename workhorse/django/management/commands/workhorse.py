"""`manage.py workhorse`: the whole command line, and the console."""

import argparse
import os
import pkgutil
import sys
from typing import Any, NoReturn

from django.core.management import BaseCommand, CommandError
from django.db import connections

from workhorse.cli.root import invoke
from workhorse.django.application import PROJECT
from workhorse.supervisor.plan import program_for


class Command(BaseCommand):
    help = "Runs and operates Workhorse: `workhorse run`, `workhorse tui`, `workhorse --help`."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Leaves all options to Workhorse but these two, which Django has applied by now."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        arguments = parser.parse_known_args(argv[2:])[1]
        if arguments[:1] == ["run"]:
            _become_plain_workhorse(arguments)
        try:
            sys.exit(_run(arguments))
        except KeyboardInterrupt:
            sys.exit(130)

    def handle(self, *args: str, **_: Any) -> None:
        """Serves `call_command`."""
        if status := _run(list(args)):
            raise CommandError(f"workhorse {' '.join(args[:1])} ended with status {status}", returncode=status)


def _become_plain_workhorse(arguments: list[str]) -> NoReturn:
    """Replaces this process, under the same pid. It has loaded the project, which a supervisor must not hold on to."""
    _name_the_project()
    connections.close_all()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os.execv(sys.executable, [*program_for(sys.executable, []).argv, *arguments])


def _name_the_project() -> None:
    os.environ["WORKHORSE_APP"] = f"{PROJECT}:app"
    os.environ["WORKHORSE_DJANGO_PATH"] = os.pathsep.join(map(os.path.abspath, sys.path))


def _run(arguments: list[str]) -> int:
    _name_the_project()
    if arguments[:1] == ["run"]:  # A supervisor would never again use, or close, what the start has opened.
        connections.close_all()
    if arguments[:1] != ["tui"]:
        return invoke(arguments)
    sys.argv[1:] = arguments[1:]
    pkgutil.resolve_name("workhorse_tui.launch:main")()
    return 0
