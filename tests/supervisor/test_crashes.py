"""Jobs that take their worker down, under a plain `workhorse run`."""

import signal

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse.supervisor import deaths

SHOP = """
import ctypes, os, pathlib, signal, time
from workhorse import Workhorse, current_job

app = Workhorse(retry_delay=0.01)

def die(how, company):
    while len(list(pathlib.Path().glob("began-*"))) < company:
        time.sleep(0.01)
    if how == "segfault":
        ctypes.string_at(0)
    os._exit(0) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)

@app.job
def render(how: str = "", company: int = 0):
    if how:
        die(how, company)
    began = pathlib.Path(f"began-{current_job().id}")
    is_retry = began.exists()
    began.touch()
    if not is_retry:
        time.sleep(100)
    with open("retries", "a", buffering=1) as retries:
        print("begins", file=retries)
        time.sleep(0.2)
        print("ends", file=retries)

@app.job
async def render_async(how: str = "", company: int = 0):
    die(how, company)

if "WORKHORSE_IMPORTING" not in os.environ:
    app.job(lambda how, company: die(how, company), name="only_in_workers")
"""

on_sqlite = pytest.mark.databases("sqlite")


@pytest.fixture
def enqueue(app):
    names = ("render", "render_async", "only_in_workers")
    jobs = {name: app.job(lambda how="", company=0: None, name=name) for name in names}
    return lambda name, *arguments, **options: jobs[name].options(**options).enqueue(*arguments)


@pytest.fixture
def run(url, project):
    project.write("shop.py", SHOP)
    project.env |= {"WORKHORSE_APP": "shop:app", "WORKHORSE_DATABASE_URL": url}
    return lambda: project.start("run")


def errors_of(app, job):
    return [one.error for one in sorted(app.jobs.detail(job.id).attempts, key=lambda one: one.claim)]


def crashed_workers(app):
    return sum(one.action == "crash" for one in app.reports.actions())


def test_a_segfault_kills_one_worker_and_is_named(app, operator, enqueue, run):
    patient, once = enqueue("render", retries=1), enqueue("render")
    culprit = enqueue("render", "segfault", 2, retries=3)
    run()
    assert wait_for_state(app, culprit, "failed").attempt == 4
    assert wait_for_state(app, patient, "succeeded").attempt == 1  # The lost one has not counted.
    assert crashed_workers(app) == 1
    assert all("SIGSEGV" in error for job in (culprit, patient, once) for error in errors_of(app, job) if error)
    assert any(" in die" in one.traceback for one in app.jobs.detail(culprit.id).attempts if one.claim == 1)
    assert (app.jobs.get(once.id).state, app.jobs.get(once.id).claim) == ("failed", 1)  # It may run at most once.

    (problem,) = app.problems()
    assert (problem.kind, problem.job.id) == ("crash", culprit.id)
    assert problem.summary.startswith(f"#{culprit.id} render crashed a worker, which was killed by SIGSEGV")
    victims = f"victims: #{patient.id} render (succeeded), #{once.id} render (failed)"
    assert problem.details == (f"culprit: #{culprit.id} render (failed)", victims)
    assert [job.id for job in app.jobs.list(problem.jobs)] == [once.id]
    app.jobs.reset(once.id)
    app.jobs.cancel(culprit.id)
    wait_until(lambda: not app.problems())


@on_sqlite
def test_several_culprits_kill_at_most_one_worker_each(app, enqueue, run):
    culprits = [enqueue("render", "segfault", retries=2) for _ in range(3)]
    run()
    assert [wait_for_state(app, job, "failed", 60).attempt for job in culprits] == [3, 3, 3]
    assert crashed_workers(app) <= 3 and [one.kind for one in app.problems()] == ["crash"]


@on_sqlite
def test_an_async_culprit_is_named_too(app, enqueue, run):
    victim, culprit = enqueue("render"), enqueue("render_async", "segfault", 1, retries=1)
    run()
    assert wait_for_state(app, culprit, "failed").error_type == "ProcessFailed"
    assert f"victim of #{culprit.id} render_async" in app.jobs.get(victim.id).error and crashed_workers(app) == 1


@on_sqlite
@pytest.mark.parametrize(("how", "words"), [("exit", "exited with status 0"), ("kill", "was killed by SIGKILL")])
def test_with_no_known_culprit_the_suspects_are_retried_one_at_a_time(app, project, enqueue, run, how, words):
    innocent = [enqueue("render", retries=1) for _ in range(3)]
    culprit = enqueue("render", how, 3, retries=1)
    run()
    wait_for_state(app, culprit, "failed")
    for job in innocent:
        assert wait_for_state(app, job, "succeeded").attempt == 2 and words in errors_of(app, job)[0]
    assert project.read("retries").split() == ["begins", "ends"] * 3 and crashed_workers(app) == 1
    (problem,) = app.problems()
    assert problem.summary == f"#{culprit.id} render crashed a worker, which {words}; 3 victims"


@on_sqlite
def test_a_suspect_that_no_child_can_run_is_the_culprit_of_the_next_crash(app, enqueue, run):
    culprit = enqueue("only_in_workers", "exit", 0, retries=1)
    run()
    assert wait_for_state(app, culprit, "failed").error.endswith("this job crashed it")
    assert [(one.kind, one.job.id) for one in app.problems()] == [("crash", culprit.id)]


def test_a_kill_is_put_down_to_memory_only_when_the_kernel_has_just_counted_one(tmp_path, monkeypatch):
    monkeypatch.setattr(deaths, "KERNEL_COUNTS", counts := tmp_path / "vmstat")
    counts.write_text("pgfault 9\noom_kill 4\n")
    seen = deaths.Deaths(None)
    assert "memory" not in seen._how(-signal.SIGKILL)
    counts.write_text("pgfault 9\noom_kill 5\n")
    assert "lack of memory" in seen._how(-signal.SIGKILL) and "memory" not in seen._how(-signal.SIGTERM)
