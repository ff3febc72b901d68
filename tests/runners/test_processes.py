import logging
import os
import signal
import subprocess
import sys
import traceback

import psutil
import pytest
from sqlalchemy import create_engine, text

from tests.runners import process_jobs as jobs
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, ProcessFailed, Workhorse

one_database = pytest.mark.databases("sqlite")

SCRIPT = """
import logging, os, sys, time
from workhorse import Workhorse

app = Workhorse("sqlite:///jobs.db", polling_interval=0.05, dead_after=2)

@app.job(process=True)
def work(seconds: float = 0):
    print("pid", os.getpid(), "version 1")
    logging.getLogger("shop").warning("at work")
    time.sleep(seconds)
"""
GUARDED = SCRIPT + '\n{top}\nif __name__ == "__main__":\n    {main}\n    job = work.enqueue(); app.worker().drain()\n'
GUARDED += "    print(app.jobs.get(job.id).state, app.jobs.get(job.id).error, app.jobs.count())"


@pytest.fixture
def app(url):
    engine = create_engine(url)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE payments (id INTEGER PRIMARY KEY)"))
    jobs.app.bind(engine)
    jobs.app.migrate()
    jobs.errors.clear()
    yield jobs.app
    jobs.app.close()
    engine.dispose()


def payments(app):
    with app.engine.connect() as connection:
        return set(connection.scalars(text("SELECT id FROM payments")))


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids_in(folder):
    wait_until((folder / "pids").exists)
    return (folder / "pids").read_text().split()


def attempts(app, job):
    return sorted(app.jobs.detail(job.id).attempts, key=lambda one: one.claim)


def python(project, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=project.folder, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


def test_a_job_works_as_in_a_thread_and_its_process_serves_the_next(app, caplog):
    caplog.set_level(logging.INFO, "shop")
    paid, fetched, where = (
        jobs.pay.options(meta={"tenant": "acme"}).enqueue(),
        jobs.fetch.enqueue(),
        jobs.Where.enqueue(),
    )
    declined = jobs.pay.options(retries=3, priority=1).enqueue(fails=True)
    app.worker(pool_size=1).drain()
    pid = app.jobs.get(where.id).result
    assert pid != os.getpid() and is_gone(pid)
    assert app.jobs.get(paid.id).result == {"pid": pid, "tenant": "acme"}
    assert app.jobs.get(fetched.id).result == [True, True]
    assert payments(app) == {0, paid.id} and app.jobs.count(name="follow_up") == 1
    assert (app.jobs.get(declined.id).state, app.jobs.get(declined.id).attempt) == ("failed", 1)
    (attempt,) = attempts(app, paid)
    assert attempt.log.count(f"INFO shop: paying {paid.id}") == 1 and attempt.progress_done == 100
    assert caplog.messages.count(f"paying {paid.id}") == 1


@one_database
def test_an_error_arrives_with_its_frames_and_its_process_flushes_as_it_leaves(app, tmp_path):
    failed, snoozed = jobs.fail.enqueue("raise", str(tmp_path)), jobs.fail.enqueue("snooze", str(tmp_path))
    with app.worker():
        assert wait_for_state(app, failed, "failed").error == "Stubborn: code 7"
        wait_until(lambda: app.jobs.get(snoozed.id).is_snoozed)
    assert (tmp_path / "flushed").exists()
    (error,) = jobs.errors
    assert type(error) is jobs.Stubborn and error.code == 7
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise Stubborn(code=7) from error"
    assert isinstance(error.__cause__, KeyError) and type(error.__cause__).__name__ == "Local"


@pytest.mark.parametrize("how", ["raise", "snooze", "return"])
@one_database
def test_a_process_serves_the_next_job_as_it_was_before_the_last(app, tmp_path, how):
    before, _, after = jobs.surroundings.enqueue(), jobs.litter.enqueue(how, str(tmp_path)), jobs.surroundings.enqueue()
    app.worker(pool_size=1).drain()
    assert app.jobs.get(after.id).result == app.jobs.get(before.id).result
    assert (tmp_path / "littered").exists() and payments(app) == set()


@one_database
def test_a_process_leaves_after_an_exit_or_with_a_connection_that_it_cannot_free(app, tmp_path):
    looks = []
    for how in ("exit", "keep"):
        looks.append(jobs.Where.enqueue())
        jobs.litter.enqueue(how, str(tmp_path))
    looks.append(jobs.Where.enqueue())
    app.worker(pool_size=1).drain()
    assert len({app.jobs.get(job.id).result for job in looks}) == 3 and payments(app) == set()


@one_database
def test_a_look_at_the_stack_does_not_cut_a_call_in_c_short(app, tmp_path):
    job = jobs.pause_in_c.enqueue(str(tmp_path))
    with app.worker() as worker:
        (pid,) = pids_in(tmp_path)
        read_stack = wait_until(lambda: worker.running_jobs[0].read_stack)
        for _ in range(2):
            wait_until(lambda: "pause_in_c" in [name for _, _, name in read_stack()])
        assert app.jobs.get(job.id).state == "started"
        os.kill(int(pid), signal.SIGKILL)


@one_database
def test_a_crash_fails_one_attempt_and_ends_its_programs(app, tmp_path):
    crashed = {how: jobs.crash.enqueue(how, str(tmp_path)) for how in ("segfault", "exit")}
    app.worker().drain()
    assert all(app.jobs.get(job.id).state == "succeeded" for job in crashed.values())
    assert all(is_gone((tmp_path / how).read_text()) for how in crashed)
    segfault, exit = (attempts(app, job)[0] for job in crashed.values())
    assert "SIGSEGV" in segfault.error and "in crash" in segfault.log
    assert "exited with status 3" in exit.error
    assert [type(error) for error in jobs.errors] == [ProcessFailed] * 2


def test_a_crash_after_the_commit_is_a_success(app):
    job = jobs.pay.options(retries=2, meta={"dies_after_commit": True}).enqueue()
    app.worker().drain()
    assert (app.jobs.get(job.id).state, app.jobs.get(job.id).attempt) == ("succeeded", 1)
    assert payments(app) == {job.id} and not jobs.errors


def test_a_timeout_ends_a_statement_and_frees_its_locks(app, tmp_path):
    job = jobs.hang.options(timeout=0.4).enqueue("in SQL", str(tmp_path))
    app.worker().drain()
    assert app.jobs.get(job.id).error_type == "JobTimeout" and "got JobTimeout" in attempts(app, job)[0].log
    with app.engine.begin() as connection:
        connection.execute(text("INSERT INTO payments VALUES (1)"))


@one_database
def test_a_timeout_reaches_an_async_job_whether_it_waits_or_not(app):
    hung = jobs.hang_async.options(timeout=0.1).enqueue_many([{"busy": True}, {"busy": False}])
    app.worker().drain()
    assert all("in hang_async" in attempts(app, job)[0].traceback for job in hung)
    assert [type(error).__name__ for error in jobs.errors] == ["JobTimeout"] * 2


@one_database
def test_c_code_shows_its_stack_and_is_killed_before_its_queue_goes_on(app, tmp_path, monkeypatch):
    monkeypatch.setattr("workhorse.runners.process.runner.GRACE", 0.2)
    job = jobs.hang.options(queue="q").enqueue("in C", str(tmp_path))
    behind = jobs.follow_up.options(queue="q").enqueue()
    with app.worker() as worker:
        pids = pids_in(tmp_path)
        wait_until(lambda: len(psutil.Process(int(pids[0])).children()) == 2)
        assert worker.running_jobs[0].read_stack()[-1][::2] == (jobs.__file__, "hang")
        app.jobs.cancel(job.id)
        wait_for_state(app, behind, "succeeded")
        assert all(map(is_gone, pids)) and app.jobs.get(job.id).state == "cancelled"


@one_database
def test_a_job_is_suspended_is_reset_and_hears_of_a_shutdown(app, tmp_path, monkeypatch):
    job = jobs.hang.enqueue("in Python", str(tmp_path))
    with app.worker() as worker:
        pids = pids_in(tmp_path)
        (attempt,) = worker.running_jobs
        assert "hang" in [name for _, _, name in wait_until(lambda: attempt.read_stack)()]
        for suspended_at in (1.0, None):
            monkeypatch.setattr(attempt.stopper, "resume", lambda: None)
            attempt.stopper.suspended_at = suspended_at
            wait_until(
                lambda: (psutil.Process(int(pids[0])).status() == "stopped") == bool(attempt.stopper.suspended_at)
            )
        (tmp_path / "pids").unlink()
        app.jobs.reset(job.id, force=True)
        wait_until(lambda: all(map(is_gone, pids)))
        assert type(wait_until(lambda: attempt.error)).__name__ == "ClaimLost"
        pids = pids_in(tmp_path)
    assert app.jobs.get(job.id).state == "succeeded" and all(map(is_gone, pids))


@one_database
def test_few_processes_start_at_once_and_a_large_one_is_not_kept(app, monkeypatch):
    monkeypatch.setattr("workhorse.runners.process.pool.MOST_STARTING", 1)
    for limit, count, processes in ((None, 8, (1, 2, 3)), (1, 2, (2,))):
        monkeypatch.setattr("workhorse.worker.health.Health.check", lambda _: None)  # The worker itself is larger.
        receipts = jobs.Where.enqueue_many([{}] * count)
        app.worker(max_worker_memory_mb=limit).drain()
        assert len({app.jobs.get(job.id).result for job in receipts} - {None}) in processes


@one_database
def test_an_idle_process_may_die_and_goes_after_a_while(app, monkeypatch):
    with app.worker():
        first = wait_for_state(app, jobs.Where.enqueue(), "succeeded").result
        os.kill(first, signal.SIGKILL)
        second = wait_for_state(app, jobs.Where.enqueue(), "succeeded").result
        monkeypatch.setattr("workhorse.runners.process.pool.IDLE_FOR", 0)
        wait_until(lambda: is_gone(second))


def test_it_logs_with_its_worker_and_does_not_outlive_it(project):
    project.write("shop.py", SCRIPT.replace('"sqlite:///jobs.db", ', ""))
    options = ("--app", "shop", "--db", "other.db")
    assert project.run(*options, "enqueue", "work", '{"seconds": 60}').returncode == 0
    worker = project.start(*options, "run")
    wait_until(lambda: "job 1 work: shop: at work" in worker.output())
    pid = worker.output().split("pid ")[1].split()[0]
    assert os.getsid(int(pid)) != os.getsid(worker.pid)  # A terminal's keys reach only its own session.
    worker.kill()
    wait_until(lambda: is_gone(pid))
    assert worker.output().count("at work") == 1


@pytest.mark.parametrize(
    ("top", "main", "expected"),
    [
        ("", "pass", "succeeded None 1"),
        ("work.enqueue()", "pass", "the script enqueues when it is imported"),
        ("app.worker().drain()", "pass", "a worker starts when its module is imported"),
        ("assert __name__ == '__main__', 'no GPU'", "pass", "cannot start: AssertionError: no GPU"),
        ("", "app.on_enqueue(id)", "the on_enqueue hook builtins.id was added while the program ran"),
    ],
)
def test_a_script_works_or_says_why_not(project, top, main, expected):
    project.write("script.py", GUARDED.format(top=top, main=main))
    assert expected in python(project, "script.py")


def test_a_process_finds_an_app_that_no_module_has_a_name_for(project):
    code = SCRIPT.replace("app = ", "apps = {}\napps[1] = ").replace("@app.", "@apps[1].")
    project.write("shop.py", code)
    project.write("main.py", "import shop\nshop.work.enqueue()\nshop.apps[1].worker().drain()")
    process = project.start("main.py", program="python")
    assert process.wait(60) == 0 and "version 1" in process.output()


def test_a_job_waits_for_a_new_worker_once_the_code_has_changed(project):
    deploy = "open(__file__, 'a').write('# 2')"
    project.write(
        "script.py", GUARDED.format(top=f"@app.job(priority=-1)\ndef deploy(): {deploy}", main="deploy.enqueue()")
    )
    output = python(project, "script.py")
    assert "waiting it waits for a restarted worker" in output and "version 1" not in output


def test_a_lone_worker_whose_code_has_changed_stops_serving_such_jobs(project):
    project.write("shop.py", SCRIPT)
    script = "import logging, shop; logging.basicConfig(level='INFO'); shop.app.worker().run()"
    worker = project.start("-c", script, program="python")
    wait_until(lambda: "slots" in worker.output())
    project.write("shop.py", SCRIPT.replace("version 1", "the second version"))
    assert '"work"' in project.run("--app", "shop", "workers", "list", "--json").stdout
    assert project.run("--app", "shop", "enqueue", "work").returncode == 0
    wait_until(lambda: '"work"' not in project.run("--app", "shop", "workers", "list", "--json").stdout)


def test_a_supervisor_replaces_a_worker_whose_code_has_changed(project):
    project.write("shop.py", SCRIPT)
    worker = project.start("--app", "shop", "run", "--processes", "1")
    wait_until(lambda: "slots" in worker.output())
    project.write("shop.py", SCRIPT.replace("version 1", "the second version"))
    assert project.run("--app", "shop", "enqueue", "work").returncode == 0
    wait_until(lambda: worker.output().count("slots") == 2)
    before = worker.output().rpartition("slots")[0]
    assert "its files have changed" in before and "the second version" not in before


def test_what_no_process_could_import_is_refused_at_once(project):
    def local(): ...

    for target, reason in (
        (local, "inside a function"),
        (lambda: None, "a lambda"),
        (is_gone, "declared inside|in no file"),
    ):
        with pytest.raises(InvalidInput, match=reason):
            Workhorse().job(target, process=True)
    assert "it is in no file" in python(project, "-c", SCRIPT)
    assert "run this whole script again" in python(project, project.write("script.py", SCRIPT))
