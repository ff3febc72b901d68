import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from workhorse.cli.root import cli as application

ROOT = typer.main.get_command(application)
REFERENCE = Path(__file__).parents[2] / "docs/reference/cli.md"


def walk(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from walk(inner, (*path, name))


COMMANDS = dict(walk(ROOT))


def test_every_command_has_help_that_fits_with_examples(cli):
    for path in COMMANDS:
        result = cli(*path, "--help")
        text, _, examples = result.out.partition("Examples:")
        assert result.status == 0 and "--db URL" in text
        assert max(map(len, text.splitlines())) <= 80
        assert f"  workhorse {' '.join(path)}" in examples, path


def test_every_example_parses():
    for command in COMMANDS.values():
        for example in command.epilog.splitlines():
            words = shlex.split(example.partition(" > ")[0].partition(" < ")[0].removesuffix(" --help"))
            path = tuple(words[:2]) if tuple(words[:2]) in COMMANDS else tuple(words[:1])
            context = COMMANDS[path].make_context(path[-1], words[len(path) :])
            assert not context.args, example


def test_the_reference_names_every_command_and_option():
    text = REFERENCE.read_text()
    for path, command in COMMANDS.items():
        assert f"`{' '.join(path)}" in text, path
        for option in (max(param.opts, key=len) for param in command.params):
            assert not option.startswith("-") or option in text, (path, option)


def test_help_imports_nothing_heavy():
    script = "import sys; from workhorse.cli.root import invoke; invoke(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded
    assert not {"sqlalchemy", "rich", "textual", "msgspec", "psutil", "croniter", "prometheus_client"} & set(loaded)


def test_the_shell_completes_commands(project):
    project.env = {"_WORKHORSE_COMPLETE": "complete_bash", "COMP_WORDS": "workhorse jobs re", "COMP_CWORD": "2"}
    assert project.run().stdout.split() == ["rerun", "reset"]


@pytest.mark.parametrize(
    ("line", "status"),
    [("jobs list --bogus", 2), ("jbos", 2), ("check --bogus", 3), ("--bogus check", 3), ("stop --bogus", 99)],
)
def test_a_usage_error_is_one_line_with_the_status_that_its_command_keeps_for_errors(cli, line, status):
    result = cli(*line.split())
    assert "--help" in result.complaint and result.status == status


def test_version(cli):
    assert cli("--version").out.startswith("workhorse 0.")
