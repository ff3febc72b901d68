"""`manage.py workhorse`: the whole command line, and the console."""

import argparse
import os
import pkgutil
import sys
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import connections

from workhorse.cli.root import invoke
from workhorse.django.application import PROJECT
from workhorse.model.settings_files import DJANGO_PATH


class Command(BaseCommand):
    help = "Runs and operates Workhorse: `workhorse run`, `workhorse tui`, `workhorse --help`."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Leaves all options to Workhorse but these two, which Django has applied by now."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        try:
            sys.exit(_run(parser.parse_known_args(argv[2:])[1], owns_process=True))
        except KeyboardInterrupt:
            sys.exit(130)

    def handle(self, *args: str, **_: Any) -> None:
        """Serves `call_command`."""
        if status := _run(list(args)):
            raise CommandError(f"workhorse {' '.join(args[:1])} ended with status {status}", returncode=status)


def _run(arguments: list[str], *, owns_process: bool = False) -> int:
    os.environ["WORKHORSE_APP"] = f"{PROJECT}:app"
    os.environ[DJANGO_PATH] = os.pathsep.join(map(os.path.abspath, sys.path))
    if arguments[:1] == ["run"]:  # A supervisor would never again use, or close, what the start has opened.
        connections.close_all()
    if arguments[:1] != ["tui"]:
        return invoke(arguments, owns_process=owns_process)
    sys.argv[1:] = arguments[1:]
    pkgutil.resolve_name("workhorse_tui.launch:main")()
    return 0
