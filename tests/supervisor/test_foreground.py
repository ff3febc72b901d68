"""A plain `workhorse run`."""

import json
import os
import signal
import sqlite3
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.support.servers import reserve_port
from tests.support.waiting import wait_until

SLOW_IMPORT = """
try:
    (HOME / "importing").write_text("yes")
    time.sleep(60)
except BaseException:
    pass
"""


@pytest.fixture
def port():
    reservation, port = reserve_port()
    with reservation:
        yield port


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def test_term_then_int_finishes_the_running_job_and_claims_no_other(daemon, project):
    process = project.start("run", "--pool-size", 1)
    job = daemon.hold()
    other = daemon.note.enqueue(1)
    process.terminate()
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "waiting for 1 job" in process.output())
    daemon.release(job)
    assert process.wait(30) == 0
    assert daemon.app.jobs.get(other.id).state == "waiting" and daemon.app.workers.list() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_during_a_slow_import_is_a_clean_exit(daemon, project, number):
    daemon.write_code(prologue=SLOW_IMPORT)
    job = daemon.note.enqueue(1)
    process = project.start("run")
    wait_until(lambda: project.read("importing"))
    process.send_signal(number)
    assert process.wait(30) == 0 and "Traceback" not in process.output()
    assert daemon.app.jobs.get(job.id).claim == 0 and not daemon.processes()


def test_term_under_load_leaves_nothing_locked(daemon, project):
    daemon.note.enqueue_many({"number": number} for number in range(5_000))
    process = project.start("run")
    wait_until(lambda: project.read("notes"))
    process.terminate()
    assert process.wait(30) == 0
    assert daemon.app.jobs.count(state="running") == 0
    assert daemon.app.jobs.count(state="succeeded") == len(daemon.notes())


def test_shutdown_timeout_ends_the_process(daemon, project):
    process = project.start("run", "--shutdown-timeout", 0.1)
    daemon.hold()
    process.terminate()
    assert process.wait(30) == 1 and "shutdown_timeout has passed" in process.output()


def test_the_log_names_each_job_and_no_message_can_forge_a_line(daemon):
    text = "\x1b[2J\nERROR forged postgresql://app:hunter2@db/shop"
    job = daemon.talk.enqueue(text)
    plain = daemon("run", "--drain").stderr
    assert f"job {job.id} talk: shop: logged \\x1b[2J\\nERROR forged postgresql://app:***@db/shop\n" in plain
    assert f"job {job.id} talk succeeded (0." in plain
    job = daemon.talk.enqueue(text)
    records = list(map(json.loads, daemon("run", "--drain", "--log-format", "json").stderr.splitlines()))
    said, result = (record for record in records if record.get("job_id") == job.id)
    assert said["message"] == "logged " + text.replace("hunter2", "***")
    assert (result["job_name"], result["outcome"]) == ("talk", "succeeded") and result["duration"] >= 0


def test_usr1_starts_fresh_code_at_once_under_the_same_pid(daemon, project):
    process = project.start("run")
    job = daemon.hold()
    old = daemon.wait_for_workers(1)
    daemon.write_code("new")
    process.send_signal(signal.SIGUSR1)
    (fresh,) = daemon.wait_for_workers(1, other_than=old)
    daemon.note.enqueue(1)
    assert wait_until(daemon.notes) == [(1, "new", fresh)]
    process.terminate()
    daemon.release(job)
    assert process.wait(30) == 0 and not daemon.processes()


def test_the_health_probe_fails_while_polling_has_stopped(daemon, project, port):
    project.start("run", "--metrics-port", port, "--pool-size", 1)
    wait_until(lambda: get(port, "/health") == (200, "ok\n"))
    assert 'workhorse_workers{state="running"} 1.0' in get(port, "/metrics")[1]
    job = daemon.hold()
    blocker = sqlite3.connect(project.folder / "jobs.db", timeout=30)
    blocker.execute("BEGIN IMMEDIATE")
    project.write("gate", "")  # The result cannot be written, so no poll goes through.
    wait_until(lambda: get(port, "/health")[0] == 503)
    blocker.close()
    daemon.release(job)
    wait_until(lambda: get(port, "/health")[0] == 200)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_idle_system_is_one_worker_under_a_supervisor_that_has_loaded_no_database_code(daemon, project):
    daemon.write_code(prologue="print(os.getpid(), file=open(HOME / 'importers', 'a'), flush=True)")
    supervisor = psutil.Process(project.start("run").pid)
    (worker,) = daemon.wait_for_workers(1)
    assert project.read("importers").split() == [str(worker)]
    assert "sqlalchemy" in Path(f"/proc/{worker}/maps").read_text()
    assert "sqlalchemy" not in Path(f"/proc/{supervisor.pid}/maps").read_text()
    for pid in (worker, supervisor.pid):
        assert "pydantic" not in Path(f"/proc/{pid}/maps").read_text()  # Typer would bring it.
    family = [supervisor, *supervisor.children(recursive=True)]
    assert len(family) == 3 and sum(one.memory_full_info().pss for one in family) < 100e6


def test_an_app_that_cannot_be_imported_ends_it_with_the_reason_and_leaves_no_problem(daemon):
    said = daemon("run", "--app", "typo:app", "--log-file", "shop.log", expect=1).stderr
    assert said.count("\n") == 1 and "No module named 'typo'" in said
    assert daemon.app.workers.list() == []


def test_when_the_supervisor_is_killed_its_worker_finishes_its_job_and_exits(daemon, project):
    process = project.start("run")
    job = daemon.hold()
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: "waiting for 1 job" in process.output())
    daemon.release(job)
    wait_until(lambda: not daemon.processes())
    assert daemon.app.workers.list() == []
