"""Jobs that do not stop at their timeout or cancel, under a plain `workhorse run`."""

import psutil
import pytest
from sqlalchemy import text

from tests.support.waiting import wait_for_state, wait_until

SHOP = """
import asyncio, ctypes, os, pathlib, re, socket, sqlite3, time
from sqlalchemy import text
from workhorse import Workhorse, current_job

app = Workhorse()

@app.on_exception
def hear(error, job):
    with open("heard", "a") as heard:
        print(job and job.name, type(error).__name__, file=heard)

@app.job
def hang(how: str):
    if how in ("socket", "GIL"):
        current_job().session.execute(text("INSERT INTO payments VALUES (1)"))
    elif how == "lock":
        unknown = sqlite3.connect(app.engine.url.database, timeout=30)
        unknown.execute("INSERT INTO payments VALUES (1)")
    pathlib.Path("hangs").touch()
    if how == "GIL":
        ctypes.PyDLL(None).sleep(100)
    ours, theirs = socket.socketpair()
    ours.recv(1)

@app.job
def beside(until: str = "."):
    while not os.path.exists(until):
        time.sleep(0.01)

@app.job
def compute():
    re.match("(a+)+b", "a" * 60)

@app.job
def sleep():
    pathlib.Path("sleeps").touch()
    time.sleep(100)

@app.job
async def compute_async():
    re.match("(a+)+b", "a" * 60)

@app.job
async def block_the_loop():
    pathlib.Path("hangs").touch()
    time.sleep(100)

@app.job
async def beside_async():
    await asyncio.sleep(100)
"""

on_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def run(app, url, project):
    project.write("shop.py", SHOP)
    project.env |= {"WORKHORSE_APP": "shop:app", "WORKHORSE_DATABASE_URL": url}
    pay(app, "CREATE TABLE payments (id INTEGER PRIMARY KEY)")
    yield lambda *options: project.start("run", *options)
    for worker in app.workers.list():  # A hung one would outlast its supervisor.
        if psutil.pid_exists(worker.pid):
            psutil.Process(worker.pid).kill()


def pay(app, statement="INSERT INTO payments VALUES (1)"):
    with app.engine.begin() as connection:
        connection.execute(text(statement))


def enqueue(app, name, *arguments, **options):
    shapes = {"hang": lambda how: None, "beside": lambda until=".": None}
    job = app.find_job(name) if name in app.registry.jobs else app.job(shapes.get(name, lambda: None), name=name)
    return job.options(**options).enqueue(*arguments)


def test_a_hung_function_loses_its_locks_and_ends_with_its_worker(app, project, run):
    slow = enqueue(app, "beside", "gate")
    hung, behind = enqueue(app, "hang", "socket", queue="q", timeout=0.1), enqueue(app, "beside", queue="q")
    run()
    wait_until((project.folder / "hangs").exists)
    (old,) = app.workers.list()
    wait_until(lambda: any(one.overrunning == (hung.id,) for one in app.workers.list()))
    pay(app)
    assert wait_for_state(app, enqueue(app, "beside"), "succeeded").owner != old.label
    assert [app.jobs.get(job.id).state for job in (slow, hung, behind)] == ["started", "started", "waiting"]
    assert [(one.kind, one.job.id) for one in app.problems() if one.job] == [("overrunning", hung.id)]

    project.write("gate", "")
    wait_for_state(app, behind, "succeeded")
    assert not psutil.pid_exists(old.pid)
    assert (app.jobs.get(slow.id).state, app.jobs.get(slow.id).claim) == ("succeeded", 1)
    (attempt,) = app.jobs.detail(hung.id).attempts
    assert (attempt.outcome, attempt.error_type) == ("failed", "JobTimeout") and "ours.recv(1)" in attempt.traceback
    wait_until(lambda: project.read("heard") == "hang JobTimeout\n")


@pytest.mark.databases("sqlite", "postgres")
def test_a_worker_that_the_job_has_stalled_is_killed(app, run):
    slow = enqueue(app, "beside", "never", retries=1)
    hung, behind = enqueue(app, "hang", "GIL", queue="q", timeout=0.1), enqueue(app, "beside", queue="q")
    run()
    wait_for_state(app, behind, "succeeded")
    assert app.jobs.get(hung.id).error_type == "JobTimeout"
    assert f"victim of #{hung.id} hang" in app.jobs.get(slow.id).error
    pay(app)


@on_sqlite
@pytest.mark.parametrize("cause", [["compute"], ["hang", "GIL"]], ids=["computing", "asleep"])
def test_a_worker_is_not_killed_for_a_job_that_only_waits_for_the_gil(app, run, cause):
    waits, computes = enqueue(app, "beside", "never", timeout=1), enqueue(app, *cause, timeout=4)
    run()
    assert wait_for_state(app, computes, "failed").error_type == "JobTimeout"
    assert f"victim of #{computes.id} {cause[0]}" in app.jobs.get(waits.id).error


@on_sqlite
def test_an_async_job_that_keeps_the_gil_is_blamed_beside_a_job_that_sleeps(app, project, run):
    sleeps = enqueue(app, "sleep")
    run()
    wait_until((project.folder / "sleeps").exists)
    computes = enqueue(app, "compute_async", timeout=0.1)
    assert wait_for_state(app, computes, "failed").error_type == "JobTimeout"
    assert f"victim of #{computes.id} compute_async" in app.jobs.get(sleeps.id).error


@on_sqlite
def test_a_drain_goes_on_behind_a_job_that_keeps_the_write_lock(app, run):
    hung, behind = enqueue(app, "hang", "lock", queue="q", timeout=0.1), enqueue(app, "beside", queue="q")
    assert run("--drain").wait(60) == 0
    assert (app.jobs.get(hung.id).error_type, app.jobs.get(behind.id).state) == ("JobTimeout", "succeeded")


@on_sqlite
def test_a_cancel_holds_for_an_async_job_that_blocks_the_loop(app, project, run):
    waits, blocks = enqueue(app, "beside_async"), enqueue(app, "block_the_loop", retries=3)
    run()
    wait_until((project.folder / "hangs").exists)
    app.jobs.cancel(blocks.id)
    assert wait_for_state(app, blocks, "cancelled").error_type == "JobCancelled"
    assert f"victim of #{blocks.id}" in app.jobs.get(waits.id).error
