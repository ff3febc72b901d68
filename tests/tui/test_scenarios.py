"""What an operator on call meets, each from the first screen to the cure."""

import threading
from datetime import timedelta

import pytest
from sqlalchemy import make_url

from tests.support.proxy import Proxy
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse, current_job

on_sqlite = pytest.mark.databases("sqlite")

HANGING_WORKER = """
    import sys, time
    from workhorse import Workhorse

    app = Workhorse(sys.argv[1], dead_after=0.5)
    app.job(lambda: time.sleep(600), name="charge")
    app.worker().run()
"""


def declare_only(app):
    worker = app.worker()
    worker.request_stop()
    worker.start().wait()


def test_a_killed_workers_job_is_named_on_the_first_screen_and_freed_with_r_y(app, url, project, launch):
    charge = app.job(lambda: None, name="charge", queue="billing")
    first, *behind = charge.enqueue_many([{}] * 8)
    process = project.start(project.write("hang.py", HANGING_WORKER), url, program="python")
    owner = wait_for_state(app, first, "started").owner
    process.kill()
    wait_until(lambda: app.workers.list()[0].state == "dead")

    terminal = launch("--db", url)
    terminal.wait_for("> ■ WORKER DOWN", f"#{first.id} charge holds queue billing, 7 behind", owner, "r reset")
    terminal.send("r")
    terminal.wait_for("This frees queue billing", "Its worker is dead", "f mark failed")
    terminal.send("y")
    terminal.wait_for("Reset job #", gone="holds queue")
    terminal.send("q")

    assert terminal.wait_for_exit() == 0
    app.worker().drain()
    assert {app.jobs.get(job.id).state for job in (first, *behind)} == {"succeeded"}


@on_sqlite
def test_each_queue_that_does_not_move_says_why(app, operate):
    release = threading.Event()
    slow = app.job(lambda: release.wait(60), name="slow")
    app.queues.pause("resting", "audit")
    holder = slow.options(queue="serial").enqueue()
    with app.worker(pool_size=1, queues=["serial", "crowded", "resting"]):
        try:
            wait_for_state(app, holder, "started")
            for queue in ("serial", "crowded", "resting", "orphan"):
                slow.options(queue=queue).enqueue()
            operator = operate(size=(120, 30))
            operator.press("3")
            operator.wait_for(f"held by #{holder.id} slow")
            assert f"held by #{holder.id} slow" in operator.row("serial")
            assert "paused by" in operator.row("resting") and "audit" in operator.row("resting")
            assert "slots are busy" in operator.row("crowded")
            assert "no live worker serves" in operator.row("orphan")
        finally:
            release.set()


@on_sqlite
def test_a_flooding_schedule_is_paused_and_emptied_in_four_keys(app, operate):
    job = app.job(lambda: None, name="sync", queue="prices")
    app.schedule("a_quiet_one", job, cron="@yearly")
    app.schedule("flood", job, cron="@yearly", overlap="allow")
    declare_only(app)
    for _ in range(30):
        app.schedules.run("flood")
    bystander = job.enqueue()

    operator = operate()
    operator.press("4")
    operator.wait_until(lambda: "flood" in operator.selected)
    operator.press("p", "enter")
    operator.wait_for("p resume")
    operator.press("x")
    operator.wait_for("30 jobs that are waiting, of schedule flood")
    operator.press("y")
    operator.wait_for("Cancelled 30 jobs.")

    assert app.schedules.get("flood").pause and not app.schedules.get("a_quiet_one").pause
    assert [job.id for job in app.jobs.list(state="waiting")] == [bystander.id]


@on_sqlite
def test_ten_thousand_failures_are_one_line_and_retried_with_r_y(app, operate, monkeypatch, caplog):
    @app.job
    def send_mail():
        raise ConnectionRefusedError("the mail server is down")

    caplog.set_level("CRITICAL", "workhorse")
    send_mail.enqueue_many([{}] * 10_000)
    app.worker(pool_size=100).drain()
    operator = operate()
    operator.wait_for("10,000 x ConnectionRefusedError in send_mail", "1 PROBLEM")
    operator.press("enter")
    operator.wait_for("Traceback (most recent call last)")
    operator.press("G")
    operator.wait_for("Timeline")

    # Hold the work after its first batch, so that the bar is seen on its way.
    go_on, jobs = threading.Event(), type(app.jobs)
    apply = jobs.apply
    monkeypatch.setattr(
        jobs, "apply", lambda *args, progress: apply(*args, progress=lambda n: (progress(n), go_on.wait(30)))
    )
    operator.press("escape", "r", "y")
    operator.wait_for("Retrying", "1,000 of 10,000 jobs")
    go_on.set()
    operator.wait_for("Retried 10,000 jobs.", gone="FAILING")
    assert (app.jobs.count(state="waiting"), app.jobs.count(state="failed")) == (10_000, 0)
    operator.press("6")
    assert "schedule:-" not in operator.wait_for("retry", "failed jobs, named send_mail")


@on_sqlite
def test_a_missed_run_shows_its_lateness_and_runs_with_bang_y(app, url, operate):
    app.schedule("nightly", app.job(lambda: None, name="export"), every=0.001, max_lateness=0.1)
    declare_only(app)
    due_at = app.schedules.get("nightly").next_at

    with Workhorse(url).worker():
        operator = operate()
        operator.wait_for("NOT RUN", "nightly was due", "s ago; no ", "! run now")
        operator.select("NOT RUN")
        operator.press("!", "y")
        operator.wait_for("runs now, as job #")
    assert [job.occurrence for job in app.jobs.list(schedule="nightly")] == [due_at]


@on_sqlite
def test_an_expired_run_shows_and_runs_with_bang_y(app, operate):
    app.schedule(
        "nightly", app.job(lambda: None, name="export"), cron="@yearly", expires_after=timedelta(microseconds=1)
    )
    declare_only(app)
    run = app.schedules.run("nightly")
    with app.worker():
        wait_for_state(app, run, "expired")
        wait_until(lambda: app.schedules.get("nightly").recent)

    operator = operate()
    operator.wait_for("NOT RUN", "nightly was due", "ago")
    operator.press("!", "y")
    operator.wait_for("runs now, as job #")
    assert app.jobs.count(schedule="nightly", state="waiting") == 1


@on_sqlite
@pytest.mark.parametrize(("key", "is_still_due"), [("y", True), ("s", False)])
def test_resuming_says_what_catch_up_will_do_and_can_skip_it(app, operate, key, is_still_due):
    app.schedule("nightly", app.job(lambda: None, name="export"), cron="* * * * * *")
    declare_only(app)
    app.schedules.pause("nightly")
    missed = app.schedules.get("nightly").next_at
    wait_until(lambda: app.reports.now() > missed)

    operator = operate()
    operator.select("PAUSED")
    operator.press("p")
    operator.wait_for("catch-up will enqueue 1 job", "s resume and skip")
    operator.press(key)
    operator.wait_for("Resumed schedule nightly.")
    schedule = app.schedules.get("nightly")
    assert (schedule.pause, schedule.next_at == missed) == (None, is_still_due)


@pytest.mark.databases("mariadb", "postgres")
def test_in_an_outage_data_is_marked_stale_keys_answer_and_it_recovers(app, url, operate):
    job = app.job(lambda: None, name="before")
    job.enqueue()
    with Proxy(make_url(url).port) as proxy:
        operator = operate(of=Workhorse(proxy.url_for(url)))
        operator.press("2")
        operator.wait_for("before", "● live")

        proxy.refuse()
        screen = operator.wait_for("STALE", "trying again")
        assert "before" in screen and "due 1" in screen
        operator.press("x", "y")
        operator.wait_for("cannot connect", gone="Working")
        operator.press("?")
        operator.wait_for("Help")
        operator.press("escape")

        app.job(lambda: None, name="afterwards").enqueue()
        proxy.accept()
        operator.wait_for("afterwards", "● live", "due 2", gone="STALE")


@on_sqlite
def test_markup_escapes_and_wide_characters_show_as_harmless_text(app, url, launch):
    nasty = "[/]漢字\x1b]0;x\x07\x1b[2J\u202elist[int]"
    shown = r"[/]漢字\x1b]0;x\x07\x1b[2J\u202elist[int]"

    @app.job(name=nasty, queue=nasty, description=nasty)
    def fail(text):
        current_job()._attempt.notebook.add_to_log(f"logged {text}")
        raise ValueError(text)

    app.schedule(nasty, fail, params={"text": nasty}, cron="@yearly")
    fail.enqueue(nasty)
    app.worker().drain()
    app.queues.pause(nasty, nasty)

    terminal = launch("--db", url, size=(200, 60))
    for keys, *texts in [
        ("", f"ValueError in {shown}"),
        ("\r", f"logged {shown}", "Traceback"),
        ("c", "Copied to the clipboard", "Traceback"),
        ("2", "Selected job", f"about      {shown}"),
        ("r", "Retry job", f"ValueError: {shown}"),
        ("n3", "Its next jobs", f": {shown}"),
        ("4", f"runs       {shown}"),
        ("p\r", f"Paused schedule {shown}"),
        ("6", f"queue {shown}"),
    ]:
        terminal.send(keys)
        terminal.wait_for(*texts)
    terminal.send("q")

    assert terminal.wait_for_exit() == 0
    assert not any(raw.encode() in terminal.received for raw in ("\x1b]0;", "\x1b[2J", "\u202e"))
