"""Jobs keep failing, a job crashes its worker, or the database takes no work. The first screen says which."""

import contextlib
import random
import threading

import pytest

from tests.chaos import silence
from tests.chaos.silence_stage import Stage, why_no_small_disk
from tests.support.servers import SERVERS
from tests.support.waiting import wait_for_state, wait_until
from workhorse import JobFilter, Workhorse

pytestmark = pytest.mark.databases("sqlite")


def test_a_retry_storm_is_paused_for_a_while_and_goes_on_by_itself(app, url, on_call):
    shop, is_back = Workhorse(url, max_wait=1, polling_interval=0.1), threading.Event()

    @shop.job(name="charge", retries=1_000, retry_delay=lambda attempt, error: 0.5)
    def charge():
        if not is_back.is_set():
            raise ConnectionError("the provider is down")

    with contextlib.closing(shop), shop.worker():
        charge.enqueue_many([{}] * 5)
        operator = on_call()
        operator.reads("FAILING charge has been failing", "p pause", "provider is down", "runs out of retries")
        operator.press("p")
        operator.type("6s")
        operator.press("tab")
        operator.type("their outage")
        operator.press("enter")
        pause = operator.wait_until(lambda: app.types.paused().get("charge"))
        operator.reads("Paused job name charge for 6s, until", "for another", "their outage", gone="FAILING")
        operator.wait_until(lambda: not app.jobs.count(state="running"))
        is_back.set()
        operator.wait_until(lambda: app.jobs.count(state="succeeded") == 5)
        operator.reads("Nothing is wrong", gone="PAUSED")
    assert min(job.started_at for job in app.jobs.list()) >= pause.until
    assert [entry.action for entry in app.reports.actions()] == ["pause"]


SHOP = """
import ctypes, pathlib, resource, time
from workhorse import Workhorse

app = Workhorse(polling_interval=0.1, dead_after=2)

@app.job(name="thumbnail")
def thumbnail():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pathlib.Path("crashed").touch()
    ctypes.string_at(0)

@app.job(name="send_mail")
def send_mail():
    time.sleep(60 * (not pathlib.Path("crashed").exists()))
"""


def test_a_job_that_crashes_its_worker_is_named_apart_from_its_victims(app, url, project, on_call):
    project.write("shop.py", SHOP)
    supervisor = project.start("run", "--processes", 1, "--app", "shop:app", "--db", url)
    try:
        victims = [app.job(lambda: None, name="send_mail").enqueue()]
        victims.append(app.find_job("send_mail").enqueue())
        wait_until(lambda: app.jobs.count(state="started") == 2)
        culprit = app.job(lambda: None, name="thumbnail").enqueue()
        operator = on_call()
        operator.reads(
            f"CRASH #{culprit.id} thumbnail crashed a worker",
            "r retry victims",
            "SIGSEGV",
            f"culprit: #{culprit.id} thumbnail",
            f"victims: #{victims[0].id} send_mail (failed), #{victims[1].id} send_mail (failed)",
        )
        operator.press("r")
        operator.reads("2 jobs")
        operator.press("y")
        operator.wait_until(lambda: app.jobs.count(name="send_mail", state="succeeded") == 2)
        assert app.jobs.get(culprit.id).state == "failed"

        warning, _ = app.jobs.preview("reset", JobFilter()).consequences
        assert warning.startswith("1 job (thumbnail) has crashed a worker")

        operator.reads("Then r retries it")
        operator.press("r")
        operator.reads("has crashed its worker. Unless it was mended")
        operator.press("escape", "x", "y")
        operator.reads(f"Cancelled job #{culprit.id}.", "all is well")

        afterwards = on_call()
        afterwards.press("5")
        afterwards.reads("1 restart:", "SIGSEGV")
    finally:
        supervisor.terminate()
        supervisor.wait(30)


def shows_as_that(operator, stage, fault, summary):
    """The fault is the one problem, and nothing needs a key once the database is mended."""
    provoked = fault(stage, random.Random(0))
    next(provoked)
    said = operator.reads(f"> ■ DATABASE {summary}", "go on by themselves", " 1 PROBLEM")
    assert "Nothing is wrong" not in said
    with contextlib.suppress(StopIteration):
        provoked.send({"remedy": said})
    operator.reads("all is well")
    wait_for_state(stage.app, stage.jobs["sell"].enqueue(), "succeeded")


def test_a_full_disk_shows_as_that(tmp_path, on_call):
    if why_not := why_no_small_disk():
        pytest.skip(why_not)
    with Stage("sqlite", tmp_path / "stage") as stage:
        stage.set_up(on_a_small_disk=True)
        shows_as_that(on_call(of=stage.app), stage, silence.full_disk, "the database's disk is full")


def test_a_read_only_database_and_a_lack_of_connections_each_show_as_that(tmp_path, require, on_call):
    require(SERVERS["postgres"].missing())
    with Stage("postgres", tmp_path) as stage:
        stage.set_up(on_a_small_disk=False)
        operator = on_call(of=stage.app)
        shows_as_that(operator, stage, silence.read_only, "the database is read-only")
        shows_as_that(operator, stage, silence.no_connections, "the database has no connection left")
