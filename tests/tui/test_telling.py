"""What the first screen keeps when it is crowded or stale, and what it shows of applications and restarts."""

import contextlib

import pytest

from workhorse import Problem, Workhorse
from workhorse.model.errors import DatabaseError
from workhorse_tui.screens import problems

pytestmark = pytest.mark.databases("sqlite")


def test_eight_long_problems_fit_the_smallest_screen_with_the_cause_of_the_first(app, operate, monkeypatch):
    found = [Problem.of("failures", n, f"trouble {n} " + "in many words " * 12, f"cause {n}", "") for n in range(8)]
    monkeypatch.setattr(app, "problems", lambda: found)
    operator = operate(size=(80, 24))
    screen = operator.wait_for("cause 0", *(f"trouble {n}" for n in range(8)))
    assert "more with j k" not in screen and "Schedules ─" not in screen and "Workers ─" not in screen


def test_when_the_selected_problem_is_over_the_worst_is_explained_and_spared_the_next_key(app, operate, monkeypatch):
    monkeypatch.setattr(problems, "_TIME_TO_NOTICE", 600)
    app.job(lambda: 1 / 0, name="divide").enqueue()
    app.worker().drain()
    app.queues.pause("mail")
    operator = operate()
    operator.select("PAUSED")
    app.queues.resume("mail")
    operator.wait_for("why  ZeroDivisionError", gone="PAUSED")
    assert "FAILING" in operator.selected and "is gone" not in operator.screen
    operator.press("x", "y", "x")
    operator.wait_for("is over, so nothing was done")
    assert app.jobs.count(state="failed") == 1
    monkeypatch.setattr(problems, "_TIME_TO_NOTICE", 0)
    operator.press("x", "y")
    operator.wait_for("Cancelled 1 job.")


@pytest.mark.parametrize("typed", ["pause thumbs", "pau thumbs"])
def test_the_palette_does_not_resume_what_it_is_asked_to_pause(app, operate, typed):
    app.queues.pause("thumbs")
    operator = operate()
    operator.wait_for("queue thumbs paused")
    operator.press(*f":{typed}", "enter")
    operator.wait_for("Pause queue thumbs")
    operator.press(*"1h", "enter")
    operator.wait_for("for another")
    assert app.queues.get("thumbs").pause.until


def test_nothing_is_green_while_the_database_cannot_be_read(app, operate, monkeypatch):
    def refuse():
        raise DatabaseError("cannot connect to shop")

    def roles():
        return {role for pane in operator.console.query("Pane") for line in pane._lines for _, role in line}

    with app.worker():
        operator = operate()
        operator.wait_for("Nothing is wrong", "running ")
        assert "good" in roles()
        monkeypatch.setattr(type(app.workers), "list", lambda workers: refuse())
        operator.wait_for("DATABASE", "why  cannot connect to shop", gone="Nothing is wrong")
        assert not any("good" in role for role in roles())


def test_a_terminal_without_utf8_gets_only_ascii(app, url, launch):
    app.job(lambda: None, name="grüßen").enqueue()
    terminal = launch("--db", url, env={"LC_ALL": "C"})
    terminal.wait_for("> ! NO WORKER", "+- Problems -")
    terminal.send("2")
    terminal.wait_for("gr??en")
    assert terminal.received.isascii()


def test_workers_and_schedules_name_their_application_only_if_there_are_several(url, app, operate):
    with contextlib.ExitStack() as stack:

        def start(name):
            one = stack.enter_context(contextlib.closing(Workhorse(url, name=name)))
            one.schedule(f"nightly{len(name)}", one.job(lambda: None, name="export"), cron="@yearly")
            stack.enter_context(one.worker())

        start("store")
        operator = operate(size=(80, 24))
        operator.press("4")
        assert "APP" not in operator.wait_for("nightly5")
        start("ledger")
        operator.wait_until(lambda: "store" in operator.row("nightly5") and "ledger" in operator.row("nightly6"))
        operator.press("5")
        operator.wait_for("HOST", "APP", "store", "ledger")
