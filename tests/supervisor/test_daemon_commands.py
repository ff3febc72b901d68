import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.project import BIN
from tests.support.servers import reserve_port
from tests.support.waiting import wait_for_state, wait_until


def pids(processes):
    return {process.pid for process in processes}


@pytest.fixture
def stranger():
    """Any signal that a daemon command sends would end it."""
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def test_a_daemons_life(daemon):
    assert not daemon.state.exists()
    daemon("start", "--pool-size", 3)
    listed = json.loads(daemon("status", "--json").stdout)
    assert [(one["slot"], one["state"]) for one in listed] == [("supervisor", "running"), ("worker.1", "running")]
    assert {one["pid"] for one in listed} == pids(daemon.processes())
    heartbeat = daemon.state / "worker.1.heartbeat"
    touched = heartbeat.stat().st_mtime_ns
    wait_until(lambda: heartbeat.stat().st_mtime_ns > touched)
    quiet = daemon("watch")
    assert quiet.stdout == quiet.stderr == ""

    daemon("restart")
    assert not pids(daemon.processes()) & {one["pid"] for one in listed}
    assert [worker.pool_size for worker in daemon.app.workers.list()] == [3]

    daemon("stop")
    daemon("watch")
    assert not daemon.processes()
    assert [entry.action for entry in daemon.app.reports.actions()] == ["stop", "restart", "start"]


@pytest.mark.databases("sqlite")
def test_it_says_that_it_runs_an_older_file_and_what_a_stop_waits_for(daemon, project, cli):
    project.write("workhorse.toml", f'include = ["conf.d/*.toml"]\n{project.read("workhorse.toml")}')
    project.write("conf.d/old.toml", '[schedules.old]\ncron = "@yearly"\ncommand = "true"')
    daemon("start")
    assert "older" not in daemon("status").stdout
    project.write("conf.d/new.toml", '[schedules.new]\ncron = "@yearly"\ncommand = "sleep 100"')
    assert "older version" in daemon("status").stdout and "older version" in project.run("check").stdout
    assert "older version" in cli("schedules", "run", "old").err
    daemon("soft-restart")
    wait_until(lambda: "older" not in daemon("status").stdout)
    job = wait_for_state(daemon.app, daemon.app.schedules.run("new"), "started")
    stop = project.start("stop")
    wait_until(lambda: f"#{job.id} command:new" in stop.output())
    daemon.app.jobs.cancel(job.id)
    assert stop.wait(60) == 0


def test_stop_waits_for_jobs_while_watch_and_kill_give_up(daemon, project):
    daemon("start")
    job = daemon.hold()
    stop = project.start("stop")
    wait_until(lambda: "waiting for 1 job" in daemon.log())
    for command in ("watch", "kill"):
        assert f"pid {stop.pid}" in daemon(command, expect=99).stderr
    daemon.release(job)
    assert stop.wait(30) == 0 and not daemon.processes()


def test_kill_ends_all_at_once_even_with_a_mistake_in_the_file(daemon):
    daemon("watch")
    daemon.hold()
    daemon.configure("pool_sise = 2")
    assert "pool_sise" in daemon("restart", expect=99).stderr
    assert len(daemon.processes()) == 2
    daemon("kill")
    assert not daemon.processes() and daemon.notes() == []


def test_start_reports_a_worker_that_cannot_boot(daemon):
    daemon.write_code(prologue="import left_pad")
    result = daemon("start", expect=2)
    assert "No module named 'left_pad'" in result.stderr and result.stdout == ""
    assert not daemon.processes()
    assert [problem.kind for problem in daemon.app.problems()] == ["boot_failed"]


def test_a_password_is_in_no_command_line_and_no_file(daemon, project):
    daemon.write_code(prologue="print(__import__('sys').argv, file=open(HOME / 'argv', 'a'), flush=True)")
    reservation, port = reserve_port()
    with reservation:
        result = daemon("start", "--db", f"mysql://app:hunter2@127.0.0.1:{port}/shop", expect=2)
    assert "cannot connect" in result.stderr and "worker.1" in project.read("argv")
    assert "hunter2" not in result.stderr + project.read("argv")
    assert not any("hunter2" in path.read_text() for path in daemon.state.iterdir())
    assert "give --db" in daemon("watch", expect=99).stderr


def test_two_starts_at_once_make_one_daemon(daemon, project):
    starts = [project.start("start") for _ in range(2)]
    assert sorted(start.wait(60) for start in starts) == [0, 2]
    assert (len(daemon.processes("supervise")), len(daemon.processes("work"))) == (1, 1)


def test_stale_files_with_a_reused_pid_mislead_nobody(daemon, project, stranger):
    project.write("state/supervisor.pid", str(stranger.pid))
    project.write(f"state/worker.1.{stranger.pid}.worker", str(stranger.pid))
    roster = {"supervisor": stranger.pid, "processes": [{"slot": "worker.1", "pid": stranger.pid, "state": "running"}]}
    project.write("state/processes.json", json.dumps(roster))
    for command in ("status", "soft-restart", "kill"):
        complaint = daemon(command, expect=2).stderr
        assert "not running" in complaint and "`workhorse run` is no daemon" in complaint
    project.write("state/supervisor.pid", str(stranger.pid))
    daemon("start")
    assert len(daemon.processes()) == 2
    project.write("state/supervisor.pid", str(stranger.pid))  # Even under a live daemon, the text is not believed.
    daemon("stop")
    assert not daemon.processes() and stranger.poll() is None


def test_workers_do_not_outlive_a_killed_supervisor_and_watch_starts_anew(daemon):
    daemon("start", "--processes", 2)
    job = daemon.hold()
    old, busy = pids(daemon.processes()), int(daemon.app.jobs.get(job.id).owner.rpartition(":")[2])
    os.kill(daemon.processes("supervise")[0].pid, signal.SIGKILL)
    wait_until(lambda: pids(daemon.processes()) == {busy})
    assert "orphaned" in daemon("status", expect=2).stdout
    daemon("watch")
    daemon.release(job)
    wait_until(lambda: not pids(daemon.processes()) & old)
    assert (len(daemon.processes("supervise")), len(daemon.processes("work"))) == (1, 2)


def test_the_default_log_is_set_aside_once_it_is_big(daemon):
    daemon("start")
    log, old = daemon.state / "workhorse.log", daemon.state / "workhorse.log.old"
    os.truncate(log, 100_000_001)
    wait_until(lambda: old.exists() and log.exists() and "workhorse.log.old" in log.read_text())
    wait_until(lambda: all(file.path != str(old) for process in daemon.processes() for file in process.open_files()))
    assert old.stat().st_size > 100_000_000 > log.stat().st_size


def test_logrotate_moves_every_process_and_its_output_to_the_new_file(daemon, project, require):
    logrotate = shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin")
    require(None if logrotate else "logrotate is not installed")
    log = daemon.state / "workhorse.log"
    rules = f"""
        {log} {{
            rotate 2
            compress
            delaycompress
            postrotate
                {BIN}/workhorse restart-logging --config {project.folder}/workhorse.toml
            endscript
        }}
    """
    project.write("rules", rules).chmod(0o644)
    daemon("start", "--log-level", "debug")
    subprocess.run([logrotate, "--force", "--state", "rotated", "rules"], cwd=project.folder, check=True)

    def writing_to():
        return {file.path for process in daemon.processes() for file in process.open_files() if ".log" in file.path}

    wait_until(lambda: writing_to() == {str(log)})
    wait_for_state(daemon.app, daemon.talk.enqueue("afterwards"), "succeeded")
    assert "printed afterwards" in daemon.log() and "logged afterwards" in daemon.log()
    rotated = project.read("state/workhorse.log.1")
    assert "supervisor started" in rotated and "afterwards" not in rotated
