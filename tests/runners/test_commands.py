import json
import os
import signal
import socket
import sys

import psutil
import pytest

from tests.support.proxy import Proxy
from tests.support.schedules import (
    DAY,
    EVERY_SECOND,
    age_schedule,
    daily,
    drain,
    is_running,
    runs,
    wait_for_workers,
    write_config,
)
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse
from workhorse.core.liveness.host_threads import HostThread
from workhorse.model.text import MAX_TEXT

on_sqlite = pytest.mark.databases("sqlite")

# A child, one that detaches and loses its parent, and one that ignores TERM. Each notes its id.
FAMILY = """
    sh -c 'echo $$ >> pids; exec sleep 100' &
    (setsid sh -c 'echo $$ >> pids; exec sleep 100' &)
    sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 100' &
    echo $$ >> pids
    wait
"""


@pytest.fixture
def processes(project):
    """Waits until so many have noted their ids. Whatever a failing test leaves of them is killed."""
    seen = {}

    def processes(count, name="pids"):
        wait_until(lambda: project.read(name).count("\n") >= count, what=f"{count} processes")
        pids = project.read(name).split()[:count]
        seen.update({pid: psutil.Process(int(pid)) for pid in pids if pid not in seen and psutil.pid_exists(int(pid))})
        return [seen[pid] for pid in pids if pid in seen]

    yield processes
    for process in filter(is_running, seen.values()):
        process.kill()


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("workhorse.runners.command.GRACE", 0.3)


def start(app, key="task"):
    return wait_for_state(app, app.schedules.run(key), "started")


def run_once(app, command, **options):
    """The finished job, and its attempt."""
    app.command("task", command, cron=daily(), **options)
    drain(app)
    job = app.schedules.run("task")
    drain(app)
    detail = app.jobs.detail(job.id)
    return detail.job, detail.attempts[-1]


def log_of(app, job):
    return "".join(attempt.log or "" for attempt in app.jobs.detail(job.id).attempts)


def guard_of(process):
    return psutil.Process(os.getsid(process.pid))


@on_sqlite
def test_what_a_command_is_given(app, url, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKHORSE_DATABASE_URL", url)
    monkeypatch.setenv("INHERITED", "yes")
    report = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), sys.stdin.read(), os.listdir('/dev/fd'),"
        " {k: v[:40] for k, v in os.environ.items() if k.startswith(('WORKHORSE', 'INHERITED', 'ADDED'))}]))"
    )
    added = {"ADDED": 5, "ADDED_1": "x" * 100_000, "ADDED_2": "x" * 100_000, "ADDED_3": "x" * 100_000}
    job, attempt = run_once(app, [sys.executable, "-c", report, "$HOME; *"], cwd=tmp_path, env=added)

    arguments, folder, given, descriptors, env = json.loads(attempt.log)
    assert (job.state, attempt.exit_status) == ("succeeded", 0)
    assert (arguments, folder, given) == (["$HOME; *"], str(tmp_path), "")
    assert len(descriptors) == 4  # With that of the listing: neither the presence lock nor the guard's socket.
    assert (env["INHERITED"], env["ADDED"], env["WORKHORSE_JOB_ID"]) == ("yes", "5", str(job.id))
    assert env["WORKHORSE_OCCURRENCE"] == job.occurrence.isoformat()
    assert "WORKHORSE_DATABASE_URL" not in env
    assert "HOME" not in repr((job, app.schedules.list(), app.workers.list()))


@on_sqlite
@pytest.mark.parametrize(
    ("command", "options", "status", "error"),
    [
        ("echo fine; echo no space left >&2; exit 3", {}, 3, "exit status 3: no space left"),
        ("kill -KILL $$", {}, 137, "exit status 137 (Killed"),
        (["no-such-program"], {}, 127, "cannot run no-such-program: No such file"),
        ([os.devnull], {}, 126, "Permission denied"),
        ("true", {"cwd": "/no/such/folder"}, 127, "cannot enter the folder /no/such/folder"),
    ],
)
def test_a_failure_tells_its_cause(app, command, options, status, error):
    job, attempt = run_once(app, command, **options)
    assert (job.state, job.error_type, attempt.exit_status) == ("failed", "CommandFailed", status)
    assert error in job.error


@on_sqlite
def test_an_application_that_ignores_its_children_still_learns_of_a_failure(app):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert run_once(app, "exit 3")[1].exit_status == 3
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_huge_and_binary_output_keeps_its_tail(app):
    job, attempt = run_once(app, r"head -c 30000000 /dev/zero; printf '\377\033[2J caf\303\251 \303'; exit 1")
    assert job.state == "failed"
    assert len(attempt.log) <= MAX_TEXT and "earlier characters cut" in attempt.log
    assert attempt.log.endswith("\\x00\ufffd\x1b[2J café \ufffd")


@on_sqlite
def test_a_run_lasts_while_its_process_group_does(app, project, processes):
    text = "setsid sleep 100 & echo $! >> pids; setsid yes & (sleep 0.3; touch late) &"
    job, attempt = run_once(app, text, cwd=project.folder)
    assert (project.folder / "late").exists()
    assert (job.state, attempt.exit_status) == ("succeeded", 0)
    assert [is_running(process) for process in processes(1)] == [True]


@on_sqlite
def test_output_shows_while_it_runs_and_a_cancel_ends_all_its_children(app, project, processes, short_grace):
    app.command("task", f"echo working; {FAMILY}", cron=daily(), cwd=project.folder)
    with app.worker():
        job, family = start(app), processes(4)
        wait_until(lambda: log_of(app, job) == "working\n")
        assert [is_running(process) for process in family] == [True] * 4
        app.jobs.cancel(job.id)
        wait_for_state(app, job, "cancelled")
        assert not any(map(is_running, family))


@on_sqlite
def test_a_command_gets_time_to_clean_up(app):
    command = "trap 'sleep 0.3 && echo cleaned up; exit 0' TERM; echo working; sleep 100 & wait"
    app.command("task", command, cron=daily())
    with app.worker():
        job = start(app)
        wait_until(lambda: log_of(app, job))
        app.jobs.cancel(job.id)
        wait_for_state(app, job, "cancelled")
    assert log_of(app, job) == "working\ncleaned up\n"


@on_sqlite
@pytest.mark.parametrize("timeout", [0.001, 0.6])
def test_a_timeout_fails_the_job_even_if_term_is_ignored(app, short_grace, timeout):
    app.command("task", "trap '' TERM; sleep 100", cron=daily(), timeout=timeout)
    with app.worker():
        assert wait_for_state(app, app.schedules.run("task"), "failed").error_type == "JobTimeout"


@on_sqlite
def test_a_guard_that_cannot_start_fails_the_job_with_its_reason(app, project, monkeypatch):
    project.write("psutil.py", "raise ImportError('the deploy has removed it')")
    monkeypatch.setenv("PYTHONPATH", str(project.folder))
    job, _ = run_once(app, "touch ran", cwd=project.folder)
    assert job.error.endswith("the deploy has removed it")
    assert not (project.folder / "ran").exists()


@on_sqlite
def test_a_killed_guard_takes_the_whole_command_with_it(app, project, processes):
    app.command("task", FAMILY, cron=daily(), cwd=project.folder)
    with app.worker():
        job, family = start(app), processes(4)
        guard_of(next(process for process in family if "wait" in process.cmdline()[-1])).kill()
        assert "guard ended early" in wait_for_state(app, job, "failed").error
        assert not any(map(is_running, family))


@on_sqlite
def test_a_command_outlives_neither_worker_nor_guard_killed_together(app, url, project, processes):
    write_config(project, url, '[schedules.task]\nevery = 0.1\ncommand = "sleep 100 & echo $! >> pids; wait"')
    worker = project.start("run")
    (grandchild,) = processes(1)
    guard = guard_of(grandchild)
    worker.workers()[0].suspend()
    guard.kill()
    worker.kill()
    wait_until(lambda: not is_running(grandchild))


@on_sqlite
def test_a_child_forked_by_the_worker_does_not_keep_the_command_alive(url, project, processes):
    project.write(
        "shop.py",
        f"""
        import os, time
        from workhorse import Workhorse

        app = Workhorse({url!r}, polling_interval=0.1)
        app.command("task", "echo $$ >> pids; exec sleep 100", every=0.1)
        app.worker().start()
        while not os.path.exists("pids"):
            time.sleep(0.01)
        if os.fork() == 0:
            os.system("echo $PPID >> pids")
        time.sleep(100)
        """,
    )
    worker = project.start("shop.py", program="python")
    (command,) = [process for process in processes(2) if process.ppid() != worker.pid]
    worker.kill()
    wait_until(lambda: not is_running(command))


def test_a_slow_command_never_runs_twice_at_once_also_across_kill_9(app, url, project, processes):
    project.write(
        "slow.py",
        """
        import fcntl, os, signal, time

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        lock = open("lock", "w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            open("overlap", "w")
        with open("pids", "a") as pids:
            print(os.getpid(), file=pids)
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    write_config(project, url, f'[schedules.slow]\ncron = "{EVERY_SECOND}"\ncommand = "{sys.executable} slow.py; true"')
    supervisors = project.start("run"), project.start("run")
    wait_for_workers(app, 2)
    workers = {worker.pid: supervisor for supervisor in supervisors for worker in supervisor.workers()}
    (first,) = processes(1)
    wait_until(lambda: "held back" in str(app.problems()))
    (job,) = runs(app, "slow")

    workers.pop(int(job.owner.rpartition(":")[2])).kill()
    assert wait_for_state(app, job, "failed").error_type == "WorkerLost"
    assert not is_running(first)
    processes(2)
    project.write("go", "")
    wait_until(lambda: app.jobs.count(state="succeeded") >= 2)
    assert not (project.folder / "overlap").exists()


def test_a_job_is_not_recovered_while_its_guard_lives(app, other_app, url, project, processes):
    write_config(project, url, '[schedules.task]\nevery = 0.1\ncommand = "echo $$ >> pids; exec sleep 100"', 1)
    worker = project.start("run")
    (command,) = processes(1)
    guard, (job,) = guard_of(command), runs(app, "task")
    with other_app.worker(dead_after=1):
        guard.suspend()
        try:
            worker.kill()
            wait_until(lambda: "stalled" in [worker.state for worker in app.workers.list()])
            assert app.jobs.get(job.id).state == "started"
        finally:
            guard.resume()
        wait_for_state(app, job, "failed")
    assert not is_running(command)


@pytest.mark.databases("mariadb", "postgres")
def test_a_cancelled_command_of_a_cut_off_worker_is_gone_before_its_job_is_recovered(
    app, url, project, processes, monkeypatch
):
    """Its long grace is cut short. A command that nobody cancelled is only suspended, until its worker hears more."""
    monkeypatch.setattr("workhorse.runners.command.GRACE", 100)
    monkeypatch.setattr(HostThread, "current", lambda: None)  # A worker that is seen on this host is never dead.
    with Proxy(app.engine.url.port) as proxy:
        remote = Workhorse(proxy.url_for(url), polling_interval=0.1, dead_after=3)
        for key in ("running", "cancelled"):
            command = f"trap 'echo $$ >> warned' TERM; echo $$ >> {key}; while :; do sleep 100 & wait; done"
            remote.command(key, command, cron=daily(), cwd=project.folder)
        with remote.worker(), app.worker():
            _, job = start(app, "running"), start(app, "cancelled")
            (running,), (cancelled,) = processes(1, "running"), processes(1, "cancelled")
            app.jobs.cancel(job.id)
            assert processes(1, "warned") == [cancelled]
            proxy.refuse()
            try:
                wait_until(lambda: app.jobs.count(state="started") < 2)
                assert (is_running(cancelled), running.status()) == (False, psutil.STATUS_STOPPED)
                wait_until(lambda: app.jobs.count(state="started") == 0)
            finally:
                proxy.accept()
            wait_until(lambda: not is_running(running))
        remote.close()


@on_sqlite
def test_a_pinned_command_runs_only_on_its_host(app, project):
    app.command("here", "touch here", cron=daily(), cwd=project.folder, host=socket.gethostname().upper())
    app.command("there", "touch there", cron=daily(), cwd=project.folder, host="another-host")
    drain(app)
    for key in ("here", "there"):
        age_schedule(app, key, DAY)
    with app.worker():
        wait_until(lambda: app.jobs.count(state="succeeded") and runs(app, "there"))
        assert "pinned to a host" in next(problem.cause for problem in app.problems() if problem.kind == "unserved")
    assert [path.name for path in project.folder.iterdir()] == ["here"]
    assert [job.state for job in runs(app, "there")] == ["waiting"]


@on_sqlite
def test_each_command_adds_a_slot_to_the_default_pool(app):
    for key in ("one", "two"):
        app.command(key, "true", cron=daily())
    with app.worker():
        assert app.workers.list()[0].pool_size == 12
