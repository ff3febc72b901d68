"""The examples in the README and the docs run, their command lines parse, and their links lead somewhere."""

import contextlib
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest
import typer
from alembic.autogenerate import compare_metadata
from alembic.config import Config as AlembicConfig
from alembic.runtime.environment import EnvironmentContext
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData

from tests.support.django_project import DJANGO_6, DjangoProject
from tests.support.project import BIN
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until
from workhorse import InvalidInput
from workhorse.cli.root import cli
from workhorse.config import Config
from workhorse_tui import launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "examples/invoices/README.md"]
DJANGO_PAGE = ROOT / "docs/guides/django.md"
TUTORIAL = ROOT / "docs/tutorial.md"
COMMANDS = typer.main.get_command(cli)

# Imports take most of an example's time, so each one runs in a fork of a process that has made them.
RUN_EACH_SCRIPT = """
import os, runpy, signal, sys
import sqlalchemy.dialects.sqlite, sqlalchemy.orm, workhorse.app

while script := sys.stdin.readline().strip():
    if not os.fork():
        signal.alarm(60)
        os.chdir(os.path.dirname(script))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        sys.path[0] = os.getcwd()
        runpy.run_path(script, run_name="__main__")
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

# What the Django page takes for granted.
DJANGO_FILES = {
    "documents/__init__.py": "",
    "mysite/urls.py": """
        from django.urls import path
        from documents.views import upload

        urlpatterns = [path("upload", upload)]
    """,
    "documents/test_shell.py": """
        from django.test import TestCase

        class ShellTests(TestCase):
            def test_session(self):
                import shell
    """,
}


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```$", page.read_text(), re.M | re.S)
    return [textwrap.dedent(block) for _, block in found]


def examples(language, wanted=lambda block: True):
    return [
        pytest.param(block, id=f"{name_of(page)}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, language), 1)
        if wanted(block) and (page, language) not in [(DJANGO_PAGE, "python"), (TUTORIAL, "python")]
    ]


def name_of(page):
    return "invoices" if page.parent.name == "invoices" else page.stem


def is_for_alembic(code):
    return "context.configure(" in code


def command_lines(page):
    """Yields the words of each `workhorse` and `workhorse-tui` command in the page's shell, unit and other blocks."""
    start = r"(?:^\s*|\$ |[|&;] |/bin/|manage\.py |^\s*(?:[-\d*/,]+ +){5})"
    for block in blocks(page, "(?!python|toml)\\w*"):
        block = re.sub(r"^CMD \[(.*)\]$", lambda found: found[1].replace('", "', " ").strip('"'), block, flags=re.M)
        for found in re.finditer(rf"{start}(?=(workhorse(?:-tui)? .*))", block.replace("\\\n", " "), re.M):
            words = shlex.shlex(found[1], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(takewhile(lambda word: word[:1] not in tuple("|&;<>"), words))


def parse(words, monkeypatch):
    """Reads a command line as the program does, and runs nothing."""
    if words[:2] == ["workhorse", "tui"]:  # This is the console's name under manage.py.
        words = ["workhorse-tui", *words[2:]]
    if words[0] == "workhorse-tui":
        monkeypatch.setattr(sys, "argv", words)
        launch._parse()
        return
    command, rest = COMMANDS, words[1:]
    while rest and rest[0] in getattr(command, "commands", ()):
        command, rest = command.commands[rest[0]], rest[1:]
    if not hasattr(command, "commands"):
        with contextlib.suppress(typer.Exit):  # --help ends that way.
            command.make_context("workhorse", rest)
        return
    # A group's options act as soon as they are read: --install-completion writes to the home folder.
    if set(rest) - {"--help", *(name for option in command.params for name in option.opts)}:
        raise typer.BadParameter(f"no such command: {rest}")


@pytest.fixture(scope="module")
def run_script():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WORKHORSE_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUN_EACH_SCRIPT], env=environment, **pipes) as runner:

        def run_script(path):
            print(path, file=runner.stdin, flush=True)
            return int(runner.stdout.readline())

        yield run_script


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("code", examples("python", is_for_alembic))
def test_alembic_leaves_our_tables_alone(code, app):
    context, metadata = EnvironmentContext(AlembicConfig(), None), MetaData()
    with app.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata)
        exec(code, {"context": context, "connection": connection, "target_metadata": metadata})
        assert compare_metadata(context.get_context(), metadata) == []


@pytest.mark.parametrize("code", examples("python", lambda code: not is_for_alembic(code)))
def test_python_example(code, project, run_script, require):
    require("workhorse.celery" in code and not importlib.util.find_spec("celery") and "Celery is not installed")
    assert run_script(project.write("example.py", code)) == 0, project.read("output")


def test_the_django_examples_make_a_project_whose_tests_pass(require, tmp_path):
    """Each example begins with the name of the file that it goes into."""
    require(not DJANGO_6.exists() and "Django 6 needs Python 3.12 or newer; with one, `make test` installs it")
    with DjangoProject(tmp_path / "site", DJANGO_6, f"sqlite:///{tmp_path}/site.db") as site:
        for name, text in DJANGO_FILES.items():
            site.write(name, text)
        for code in blocks(DJANGO_PAGE, "python"):
            name = re.match(r"# (\S+\.py)\n", code.replace("python manage.py shell", "shell.py"))[1]
            site.write(name, f"{site.read(name)}\n{code}")
        assert "Ran 2 tests" in site.manage("test")


def test_the_tutorial_leads_to_a_stuck_job_and_out_again(project):
    first_job, checkout, shipping, orders = blocks(TUTORIAL, "python")
    [settings], [fix] = blocks(TUTORIAL, "toml"), blocks(TUTORIAL, "diff")
    project.write("workhorse.toml", settings)

    def run(script):
        assert project.start(project.write("script.py", script), program="python").wait(60) == 0

    def work_until(line):
        worker = project.start("run")
        wait_until(lambda: line in worker.output(), what=line)
        return worker

    def stop(worker):
        worker.send_signal(signal.SIGINT)
        assert worker.wait(30) == 0

    project.write("shop.py", first_job)
    run(checkout)
    stop(work_until("sent the receipt for order 1"))

    project.write("shop.py", first_job + shipping.replace('"10s"', '"1s"'))  # The test is less patient.
    run(orders)
    worker = work_until("sent the receipt for order 15")
    with Terminal(BIN / "workhorse-tui", cwd=project.folder) as console:
        console.wait_for("STUCK", "customer-ada has not moved", "book_courier: time.sleep(3600)")
        console.wait_for("x cancels it", "is still busy with it")
        console.send("x")
        console.wait_for("Cancel job #3?", "If it has not after 5 s")
        console.send("y")
        wait_until(lambda: "sent the receipt for order 14" in worker.output())
        console.wait_for("Nothing is wrong.")
        stop(worker)
        assert "was ended for a job that did not stop; took back 1 job: 3" in worker.output()
        assert not re.search("is dead|exit status", worker.output())

        before, after = (re.sub(rf"^(\{drop}.*\n|.)", "", fix, flags=re.M) for drop in "+-")
        project.write("shop.py", (first_job + shipping).replace(before, after))
        console.send("2")
        console.wait_for("3  cancelled")
        console.send("r")
        console.wait_for("Retry job #3?")
        console.send("y")
        stop(work_until("sent the receipt for order 13"))


@pytest.mark.parametrize(
    "words", [pytest.param(words, id=name_of(page)) for page in PAGES for words in command_lines(page)]
)
def test_command_line(words, monkeypatch):
    parse(words, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_and_options_that_the_text_names_exist(page, monkeypatch):
    for line in re.findall(r"`(workhorse(?:-tui)? [a-z-][^`…]*)`", page.read_text()):
        with contextlib.suppress(typer.BadParameter):  # A sentence may leave a value out, or put NAME in its place.
            parse(shlex.split(line), monkeypatch)


@pytest.mark.parametrize(
    "block",
    [
        "workhorse job list",
        "$ workhorse jobs lsit",
        "crontab -l | workhorse import-crontab --bogus > workhorse.toml",
        "*/5 * * * * workhorse watch; /opt/bin/workhorse check --bogus",
        "python manage.py workhorse tui --bogus",
        'CMD ["workhorse", "run", "--pool-size", "many"]',
    ],
)
def test_a_wrong_command_line_is_noticed(block, project, monkeypatch):
    *_, words = command_lines(project.write("page.md", f"```sh\n{block}\n```\n"))
    with pytest.raises((typer.BadParameter.__base__, InvalidInput)):
        parse(words, monkeypatch)


@pytest.mark.parametrize("text", examples("toml"))
def test_settings_example(text, project):
    config = Config.find(config=project.write("workhorse.toml", text), database=f"sqlite:///{project.folder}/x.db")
    config.app = None  # The reader's own application.
    assert {key.partition("@")[0] for key in config.full_app().registry.schedules} == config.file.schedules.keys()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
