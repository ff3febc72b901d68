import os
import re
import signal

import pytest

from tests.support.waiting import wait_until

HANGS_ONCE = """
if not (HOME / "hung").exists():
    (HOME / "hung").write_text(str(os.getpid()))
    time.sleep(60)
"""


def test_groups_serve_their_own_queues_and_drain(daemon):
    daemon.configure('[workers.mail]\nqueues = ["mail"]\n[workers.rest]\nqueues = ["-"]\nprocesses = 2')
    for number, queue in enumerate(("mail", None, "unserved")):
        daemon.note.options(queue=queue).enqueue(number)
    said = daemon("run", "--drain").stderr
    assert "mail.1, rest.1, rest.2" in said
    pids = {number: pid for number, _, pid in daemon.notes()}
    assert pids.keys() == {0, 1} and pids[0] != pids[1]


def test_a_crashed_and_a_drained_worker_are_replaced(daemon, project):
    supervisor = project.start("run", "--processes", 1)
    (first,) = daemon.wait_for_workers(1)
    os.kill(first, signal.SIGKILL)
    (second,) = daemon.wait_for_workers(1, other_than=[first])
    job = daemon.hold()
    daemon.app.workers.drain(daemon.app.jobs.get(job.id).worker_id)
    (third,) = daemon.wait_for_workers(1, other_than=[first, second])
    daemon.release(job)
    wait_until(lambda: [process.pid for process in daemon.processes("work")] == [third])
    supervisor.terminate()
    assert supervisor.wait(30) == 0 and not daemon.processes()


def test_a_worker_that_cannot_boot_is_a_problem_and_is_retried_with_back_off(daemon, project):
    daemon.write_code(prologue="raise KeyError('SECRET_KEY')")
    supervisor = project.start("run", "--processes", 1)

    def pauses():
        return list(map(float, re.findall(r"cannot boot: .*KeyError.* next starts in (.*) s", supervisor.output())))

    wait_until(lambda: len(pauses()) >= 2)
    assert 0 < pauses()[0] < pauses()[1]
    (problem,) = wait_until(daemon.app.problems)
    assert problem.kind == "boot_failed" and "KeyError" in problem.summary
    daemon.write_code()
    daemon.wait_for_workers(1)
    assert daemon.app.problems() == []


def test_draining_gives_up_on_a_worker_that_cannot_boot(daemon):
    assert "No module named 'typo'" in daemon("run", "--drain", "--processes", 1, "--app", "typo:app", expect=1).stderr


def test_a_worker_that_hangs_in_boot_is_killed_and_replaced(daemon, project):
    daemon.write_code(prologue=HANGS_ONCE)
    daemon.configure("boot_timeout = 4")
    supervisor = project.start("run", "--processes", 1)
    hung = int(wait_until(lambda: project.read("hung")))
    pids = daemon.wait_for_workers(1)
    assert {process.pid for process in daemon.processes("work")} == pids != {hung}
    assert "boot_timeout" in supervisor.output()


@pytest.mark.parametrize("limit_in", ["file", "app"])
def test_a_worker_over_its_memory_limit_is_replaced_without_losing_a_job(daemon, project, limit_in):
    if limit_in == "file":
        daemon.configure("max_worker_memory_mb = 120\nshutdown_timeout = 0")
    else:
        daemon.write_code(options="max_worker_memory_mb=120, shutdown_timeout=0")
    project.start("run")
    (bloated,) = daemon.wait_for_workers(1)
    job = daemon.hold(megabytes=100)
    daemon.note.enqueue_many({"number": number} for number in range(50))
    (fresh,) = daemon.wait_for_workers(1, other_than=[bloated])
    daemon.release(job)
    wait_until(lambda: [process.pid for process in daemon.processes("work")] == [fresh])
    assert sorted(number for number, *_ in daemon.notes()) == list(range(-1, 50))
