"""Keys act on what was shown, and only on purpose."""

import threading

import pytest

from tests.support.waiting import wait_for_state
from workhorse import current_job
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.paged import WINDOW

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def greet(app):
    return app.job(lambda to="", password="": None, name="greet")


def states(app):
    return [job.state for job in reversed(app.jobs.list())]


def open_jobs(operate, **options):
    operator = operate(**options)
    operator.press("2")
    operator.wait_until(lambda: "greet" in operator.selected)
    return operator


def test_only_y_confirms(app, greet, operate):
    greet.enqueue()
    operator = open_jobs(operate)
    operator.paste("xy")
    operator.press("x", "enter", "space", "Y")
    operator.paste("y")
    operator.wait_for("Cancel job #1?")
    operator.press("escape", "y")
    operator.wait_for(gone="Cancel job #1?")
    assert states(app) == ["waiting"]
    operator.press("x", "y")
    operator.wait_for("Cancelled job #1.")
    assert states(app) == ["cancelled"]


def test_a_job_that_changed_since_it_was_shown_is_left_alone(app, greet, operate):
    greet.enqueue()
    operator = open_jobs(operate)
    operator.press("x")
    app.worker().drain()
    operator.wait_for("succeeded")
    operator.press("y")
    operator.wait_for("has changed since it was shown")
    assert states(app) == ["succeeded"]


def test_an_untouched_cursor_stays_on_top_and_a_moved_one_follows_its_job(greet, operate):
    greet.enqueue("first")
    operator = open_jobs(operate)
    greet.options(priority=-1).enqueue("urgent")
    operator.wait_for("urgent")
    assert "urgent" in operator.selected
    operator.press("j")
    greet.options(priority=-2).enqueue("hotter")
    operator.wait_for("hotter")
    assert "first" in operator.selected


def test_when_the_selection_vanishes_the_next_key_spares_its_neighbour(app, greet, operate):
    gone = greet.options(queue="a").enqueue()
    greet.options(queue="b").enqueue()
    operator = operate()
    operator.press("3")
    operator.select(" a  ")
    app.jobs.delete(gone.id)
    operator.wait_until(lambda: not operator.selected)
    operator.press("p")
    operator.wait_for("is gone, so nothing was done")
    assert app.queues.get("b").pause is None
    operator.press("p", "enter")
    operator.wait_for("Paused queue b ")


def test_marked_jobs_are_acted_on_together(app, greet, operate):
    greet.enqueue_many([{}] * 3)
    operator = open_jobs(operate)
    operator.press("space", "j", "space", "x")
    operator.wait_for("Cancel 2 marked jobs?")
    operator.press("y")
    operator.wait_for("Cancelled 2 jobs.")
    assert states(app) == ["cancelled", "waiting", "cancelled"]


def test_the_filter_runs_in_the_database_and_bounds_a_bulk_action(app, greet, operate):
    greet.enqueue_many([{"to": "hay"}] * (WINDOW + 50) + [{"to": "needle"}] * 2)
    operator = open_jobs(operate)
    operator.press(*"/state:waitin", "enter")
    operator.wait_for("did you mean 'waiting'")
    operator.press("ctrl+u", *"needle", "enter")
    operator.wait_for("1 of 2", gone="hay")
    operator.press("X")
    operator.wait_for("2 jobs that are waiting matching needle")
    latecomer = greet.enqueue("needle")
    operator.press("y")
    operator.wait_for("Cancelled 2 jobs.")
    assert [job.id for job in app.jobs.list(state="waiting", text="needle")] == [latecomer.id]


def test_retry_all_without_a_state_leaves_succeeded_jobs(app, greet, operate):
    greet.enqueue()
    app.worker().drain()
    operator = open_jobs(operate)
    operator.press("R", "y")
    operator.wait_for("There is no job to retry.")
    assert states(app) == ["succeeded"]


def test_a_long_list_is_paged_through_and_back_in_a_bounded_window(greet, operate, monkeypatch):
    total = 7 * WINDOW + 30
    monkeypatch.setattr(Jobs, "stride", 3 * WINDOW)
    greet.enqueue_many({"to": f"<{n + 1}>"} for n in range(total))
    operator = open_jobs(operate)
    operator.press("G")
    operator.wait_for(f"{total:,} of {total:,}")
    assert f"<{total}>" in operator.selected
    operator.wait_until(lambda: operator.press("pageup") or len(operator.console.view.table.rows) == WINDOW)
    operator.press("g")
    operator.wait_for(f" 1 of {total:,}", "<1>")


def test_read_only_offers_no_change_and_makes_none(app, greet, operate):
    greet.enqueue()
    operator = open_jobs(operate, read_only=True)
    assert "cancel" not in operator.screen.splitlines()[-1]
    operator.press("X", "y", "x")
    operator.wait_for("This console is read-only.")
    operator.press("y")
    assert (states(app), app.reports.actions()) == (["waiting"], [])


def test_a_frozen_screen_keeps_its_data_until_it_is_let_go(greet, operate):
    greet.enqueue()
    operator = open_jobs(operate)
    operator.press("f")
    operator.wait_for("FROZEN")
    operator.wait_until(lambda: not operator.console.refresher.read_next())
    greet.enqueue("newcomer")
    assert "newcomer" not in operator.wait_for("FROZEN 1s")
    operator.press("f")
    operator.wait_for("newcomer", "● live")


def test_detail_masks_secrets_says_why_a_job_waits_and_shows_what_was_copied(greet, operate):
    greet.enqueue("postgresql://app:hunter2@db/shop", password="hunter2")
    operator = open_jobs(operate)
    assert "hunter2" not in operator.screen
    operator.press("enter")
    assert "hunter2" not in operator.wait_for('password = "***"', "no worker is running", "Timeline")
    operator.press("c")
    assert operator.wait_for("Copied to the clipboard").splitlines()[-2].strip() == "1"
    assert operator.console.clipboard == "1"


def test_a_running_job_shows_its_progress_and_can_be_marked_failed_and_its_worker_drained(app, operate):
    release = threading.Event()

    @app.job(queue="reports")
    def greet():
        current_job().progress(3, 10)
        current_job()._attempt.notebook.add_to_log("page three\n")
        release.wait(60)

    with app.worker():
        try:
            job = wait_for_state(app, greet.enqueue(), "started")
            operator = open_jobs(operate)
            operator.press("enter")
            operator.wait_for("3 of 10", "page three", "workers 1")
            operator.press("r")
            operator.wait_for("its worker is alive", "frees queue reports")
            operator.press("f")
            operator.wait_for("Marked job")
            assert app.jobs.get(job.id).state == "failed"

            operator.press("5")
            operator.wait_for("d drain")
            operator.press("d", "y")
            operator.wait_for("draining")
            operator.press("6")
            operator.wait_for("drain", f"job {job.id} greet")
        finally:
            release.set()


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (30, 8)])
def test_every_screen_keeps_the_keys_in_view_and_an_empty_one_says_what_to_do(operate, size):
    operator = operate(size=size)
    advice = [
        "workhorse run",
        "workhorse enqueue",
        "(no queue)",
        "app.schedule()",
        "--workers 4",
        "recorded here",
        "No job names",
        "No schedules",
        "Act",
    ]
    for key, text in zip("12345678?", advice, strict=True):
        operator.press(key)
        screen = operator.wait_for(*[text] * (size[0] >= 80), "q quit")
        assert {strip.cell_length for strip in operator.strips} == {size[0]}
        assert "q quit" in screen.splitlines()[-1]
