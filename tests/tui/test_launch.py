"""The command itself: bad input, crashes, plain terminals and the demo."""

import re
import subprocess
import sys

import psutil
import pytest

from tests.support.servers import HOST, reserve_port
from tests.support.terminal import TUI, has_ended
from tests.support.waiting import wait_until

CRASH = """
    from workhorse_tui import launch, vitals

    def broken(self, job):
        url = "postgresql://app:hunter2@db/shop"
        raise RuntimeError("a bug")

    vitals.Vitals.state_of = broken
    launch.main()
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no database is named"),
        (["--db", "sqlite:///missing.db"], "there is no database at"),
        (["--db", "postgresql://app:hunter2@HOST/shop"], "cannot connect"),
        (["--db", "sqlite:///missing.db", "--workers", "2"], "--workers needs jobs to run"),
        (["--workers", "0"], "--workers must be from 1"),
        (["--workers", "2", "--read-only"], "cannot go with"),
        (["--colour"], "unrecognized arguments"),
    ],
)
def test_bad_input_gets_one_line(project, launch, arguments, message):
    reservation, closed_port = reserve_port()
    with reservation:
        terminal = launch(*(argument.replace("HOST", f"{HOST}:{closed_port}") for argument in arguments))
        assert terminal.wait_for_exit() == 2
    (line,) = terminal.received.decode().splitlines()
    assert message in line and "hunter2" not in line
    assert not list(project.folder.iterdir())


def test_without_a_terminal_it_says_so():
    result = subprocess.run([TUI, "--demo"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "needs a terminal" in result.stderr


@pytest.mark.databases("sqlite")
def test_a_crash_shows_no_locals_and_is_no_success(app, url, project, launch):
    app.job(lambda: None, name="any").enqueue()
    terminal = launch("--db", url, program=(sys.executable, project.write("crash.py", CRASH)))
    terminal.wait_for("Problems")
    terminal.send("2")
    assert terminal.wait_for_exit() == 1
    assert b"RuntimeError: a bug" in terminal.received and b"hunter2" not in terminal.received


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(("env", "colours"), [({"TERM": "xterm"}, {94, 91}), ({"NO_COLOR": "1"}, set())])
def test_a_plain_terminal_gets_words_a_reverse_cursor_and_only_its_own_colours(app, url, launch, env, colours):
    app.job(lambda: None, name="any").enqueue()
    terminal = launch("--db", url, env=env)
    terminal.wait_for("> ■ NO WORKER")
    codes = {int(code) for codes in re.findall(rb"\x1b\[([\d;]+)m", terminal.received) for code in codes.split(b";")}
    used = {code for code in codes if code >= 30} - {39, 49}
    assert 7 in codes and not {38, 48} & codes
    assert used >= colours and bool(used) == bool(colours)


@pytest.mark.databases("sqlite")
def test_a_key_that_is_not_utf8_is_ignored(app, url, launch):
    terminal = launch("--db", url)
    terminal.wait_for("Problems")
    terminal.send("\udcff")
    # What is read together with that byte is lost with it.
    wait_until(lambda: terminal.send("5") or (terminal.read(0.1) and "No workers" in terminal.screen))


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("options", [[], ["--mouse"]])
def test_the_terminal_keeps_the_mouse_unless_it_is_asked_for(app, url, launch, options):
    terminal = launch("--db", url, *options)
    terminal.wait_for("Problems")
    assert (b"\x1b[?1000h" in terminal.received) == bool(options)


@pytest.mark.parametrize("ending", ["quit", "kill"])
def test_the_demo_has_a_stuck_job_to_reset_and_leaves_no_process(launch, tmp_path, ending):
    terminal = launch("--demo", size=(120, 40), env={"TMPDIR": str(tmp_path)})
    terminal.wait_for("> ■ WORKER DOWN", "holds queue billing", "x SMTPConnectError", "deploy", "████", timeout=60)
    children = psutil.Process(terminal.process.pid).children(recursive=True)
    assert psutil.STATUS_STOPPED in {child.status() for child in children}
    if ending == "quit":
        terminal.send("ry")
        terminal.wait_for("Reset job #", gone="holds queue billing")
        terminal.send("q")
        assert terminal.wait_for_exit() == 0
        assert not list(tmp_path.glob("workhorse-demo-*"))
    else:
        terminal.process.kill()
    wait_until(lambda: all(has_ended(child.pid) for child in children))
