import contextlib

import pytest

from tests.support.terminal import TUI, Terminal
from tests.tui.pilot import Operator
from workhorse_tui import refresh
from workhorse_tui.screens import problems
from workhorse_tui.session import Session


@pytest.fixture
def operate(app, monkeypatch):
    """Opens a console under Textual's Pilot. It refreshes quickly, however busy the machine is."""
    monkeypatch.setattr(refresh, "TICK", 0.1)
    monkeypatch.setattr(refresh.Feed, "_pause", lambda feed: 0)
    monkeypatch.setattr(problems, "_TIME_TO_NOTICE", 0)
    monkeypatch.delenv("TMUX", raising=False)
    with contextlib.ExitStack() as stack:

        def operate(size=(100, 30), of=app, **options):
            return stack.enter_context(Operator(Session(of, **options), size))

        yield operate


@pytest.fixture
def launch(project):
    """Starts `workhorse-tui` on a real pty."""
    with contextlib.ExitStack() as stack:

        def launch(*arguments, program=(TUI,), **options):
            return stack.enter_context(Terminal(*program, *arguments, cwd=project.folder, **options))

        yield launch
