"""The keys that find, sort and steer: the palette, limits, edits, stacks and the mouse."""

import threading
import time
from datetime import UTC, datetime

import pytest

from tests.support.waiting import wait_for_state
from workhorse import Problem

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def greet(app):
    @app.job(name="greet", result=True)
    def greet(to="", password="") -> dict:
        return {"token": "hunter2", "sent": 1}

    return greet


def declare(app):
    worker = app.worker()
    worker.request_stop()
    worker.start().wait()


def test_plus_asks_before_it_ends_a_serial_order_and_the_override_can_be_lifted(app, greet, operate):
    app.queue("ledger", ordered=True)
    declare(app)
    greet.options(queue="mail").enqueue()
    operator = operate(size=(200, 30))
    operator.press("3")
    operator.select(" mail ")
    operator.press("+")
    operator.wait_for("End its serial order?")
    assert app.queues.get("mail").concurrency == 1
    operator.press("escape", "+", "y")
    operator.wait_for("0/2", "concurrency 2, set by", "was 1")
    operator.press("+", "+", "-")
    operator.wait_until(lambda: len(app.reports.actions()) == 4)
    assert app.queues.get("mail").concurrency == 3
    operator.press("u")
    operator.wait_for("its own limit again", gone=", set by")
    operator.select(" ledger ")
    operator.press("+", "y")
    operator.wait_for("Queue ledger is ordered")
    assert [app.queues.get(name).override for name in ("mail", "ledger")] == [None, None]


def test_a_second_plus_counts_although_the_first_has_ended_the_problem(app, operate, monkeypatch):
    backlog = Problem.of("backlog", "queue mail", "mail is behind", "", "", console_remedy="`+`", queue="mail")
    monkeypatch.setattr(app, "problems", lambda: [backlog] * (app.queues.get("mail").concurrency == 2))
    monkeypatch.setattr("workhorse_tui.console._MESSAGE_SECONDS", 60)
    app.queue("mail", concurrency=2)
    declare(app)
    operator = operate()
    operator.wait_for("mail is behind")
    operator.press("+")
    operator.wait_for("now runs 3", gone="mail is behind")
    operator.press("+", "+")
    operator.wait_for("now runs 5")
    operator.press("z", "+")
    operator.wait_for("+ does nothing here")


def test_a_queue_that_falls_behind_comes_before_those_that_keep_up(app, operate, monkeypatch):
    backlog = Problem.of("backlog", "queue sync", "sync is behind", "", "", queue="sync")
    monkeypatch.setattr(app, "problems", lambda: [backlog])
    for name in ("audit", "sync"):
        app.queue(name, concurrency=2)
    declare(app)
    operator = operate()
    operator.wait_for("sync is behind")
    operator.press("3")
    operator.wait_for("audit", "Its next jobs")
    assert "sync" in operator.selected


def test_the_palette_finds_by_name_asks_as_the_keys_do_and_obeys_read_only(app, greet, operate):
    app.schedule("nightly", greet, cron="@yearly")
    declare(app)
    for queue in ("mailing", "mail"):
        greet.options(queue=queue).enqueue()
    operator = operate()
    operator.press(*":pause mail", "enter", "enter")
    operator.wait_for("Paused queue mail until it is resumed.")
    operator.press(*":run nightly", "enter")
    operator.wait_for("Run it now?")
    operator.press("escape", *":queue mailing", "enter")
    operator.wait_until(lambda: "mailing" in operator.selected and "Its next jobs" in operator.screen)
    operator.press(*":timeline", "enter")
    operator.wait_for("Run of nightly")
    assert app.jobs.count(schedule="nightly") == 0

    operator.console.session.read_only = True
    operator.press(*":resume mail", "enter")
    operator.wait_for("Nothing matches.")
    assert app.queues.get("mail").pause


def test_an_edit_changes_one_argument_and_never_shows_or_loses_a_secret(app, greet, operate):
    old = greet.options(meta={"api_key": "hunter2", "tenant": "globex"}).enqueue("wrong", password="hunter2")
    app.worker().drain()
    operator = operate(size=(100, 40))
    operator.press("2")
    operator.wait_for("greet")
    operator.press("enter")
    assert "hunter2" not in operator.wait_for("Result", '"sent": 1', 'tenant = "globex"')
    operator.press("e")
    assert "hunter2" not in operator.wait_for('{"to": "wrong", "password": "***"}')
    operator.press("ctrl+u", *'{"to": right', "enter")
    operator.wait_for("not valid JSON")
    operator.press("ctrl+u", *'{"to": "right", "password": "***"}', "tab", "ctrl+u", *"fast", "enter", "y")
    operator.wait_for("rerun as   #2")
    new = app.jobs.get(2)
    assert (new.arguments, new.queue, new.rerun_of) == ({"to": "right", "password": "hunter2"}, "fast", old.id)
    operator.press("]")
    operator.wait_for("rerun of   #1")


def test_s_shows_a_running_jobs_line_without_values_and_then_its_abandoned_thread(app, operate):
    release = threading.Event()

    @app.job
    def hang(secret):
        release.wait(60)

    with app.worker():
        try:
            job = wait_for_state(app, hang.enqueue("hunter2"), "started")
            operator = operate()
            operator.press("2")
            operator.wait_for("s stack")
            operator.press("s")
            assert "hunter2" not in operator.wait_for("test_steering.py", "hang: release.wait(60)")
            operator.press("D")
            operator.wait_for("has no supervisor", "run `kill")
            operator.press("r", "f")
            operator.wait_for("hang is now failed, but its thread goes on", "r retry", gone="r reset")
            operator.press("5")
            operator.wait_for(f"1 abandoned thread: #{job.id}")
            operator.press("s")
            operator.wait_for("The abandoned thread", "hang: release.wait(60)")
        finally:
            release.set()


def test_o_sorts_by_each_column_in_turn_and_the_mouse_picks_rows_and_keys(greet, operate):
    for queue, depth in (("a", 2), ("b", 10), ("c", 1)):
        greet.options(queue=queue).enqueue_many([{}] * depth)
    operator = operate()
    operator.click("Queues")
    operator.wait_for("Its next jobs")
    operator.press("o", "o")
    operator.wait_until(lambda: "DUE↓" in operator.screen and " b " in operator.selected)
    operator.press("O", "j")
    operator.wait_until(lambda: " c " in operator.selected)
    operator.click("   a  ")
    operator.click("pause")
    operator.press("enter")
    operator.wait_for("Paused queue a ")


def test_tab_enters_the_overviews_panes(greet, operate):
    greet.options(queue="mail").enqueue()
    operator = operate()
    operator.wait_for("QUEUE")
    operator.press("tab", "enter")
    operator.wait_until(lambda: "Its next jobs" in operator.screen and "mail" in operator.selected)


def test_times_start_in_the_zone_of_tz_and_z_turns_to_utc(greet, operate, monkeypatch, request):
    request.addfinalizer(time.tzset)
    greet.options(perform_at=datetime(2100, 1, 1, tzinfo=UTC)).enqueue()
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        operator = operate()
        operator.press("2")
        operator.wait_for("greet")
        operator.press("enter")
        operator.wait_for("2100-01-01 05:30:00", "Timeline  IST")
        operator.press("z")
        operator.wait_for("2100-01-01 00:00:00", "Timeline  UTC")


def test_a_filter_is_completed_and_a_slow_listing_is_stopped_by_esc(app, greet, operate, monkeypatch):
    greet.enqueue()
    release, jobs = threading.Event(), type(app.jobs)
    listing = jobs.list

    def slow_search(self, where, **options):
        return release.wait(60) and [] if where.words else listing(self, where, **options)

    monkeypatch.setattr(jobs, "list", slow_search)
    operator = operate()
    operator.press("2")
    operator.wait_for("greet")
    try:
        operator.press("/", *"queue:q n", "tab", "tab", *"needle", "enter")
        operator.wait_for("/queue:q name:greet needle", "esc stop searching")
        operator.press("escape")
        operator.wait_for("1 of 1", gone="needle")
    finally:
        release.set()


def test_a_failed_commands_error_shows_once(app, operate):
    app.command("dump", "echo disk is $((50 * 2))% full; exit 3", cron="@yearly")
    with app.worker():
        wait_for_state(app, app.schedules.run("dump"), "failed")
    operator = operate(size=(100, 40))
    operator.press("2")
    operator.wait_for("Jobs ─", "1 of 1")
    operator.press("enter")
    screen = operator.wait_for("Attempt 1")
    assert (screen.count("disk is 100% full"), screen.count("exit status 3")) == (1, 1)


def test_a_pause_can_be_given_an_end_and_shows_it(app, greet, operate):
    greet.options(queue="mail").enqueue()
    operator = operate(size=(140, 30))
    operator.press("3")
    operator.select(" mail ")
    operator.press("p", *"soon", "enter")
    operator.wait_for("must be a duration")
    operator.press("ctrl+u", *"2h", "tab", *"moving", "enter")
    operator.wait_for("paused for another", "moving", "Paused queue mail for 2h, until ")
    pause = app.queues.get("mail").pause
    assert (pause.until - pause.at).total_seconds() == 7200
