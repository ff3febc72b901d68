"""The programs that a job starts end with its worker, and are apart from its terminal."""

import os
import pty
import re
import signal
import sys

import pytest

from tests.support.project import BIN, Started
from tests.support.terminal import has_ended
from tests.support.waiting import wait_until

# It notes its pid and what it could reach, and ignores TERM.
PROGRAM = """
import os, signal, sys, time

def main(way):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        reach = "terminal" if open("/dev/tty") else ""
    except OSError:
        reach = "nothing" if os.path.samestat(os.fstat(0), os.stat(os.devnull)) else "input"
    with open("programs", "a") as programs:
        print(way, os.getpid(), reach, file=programs)
    time.sleep(60)
    os._exit(0)

def orphan(way):
    os._exit(0) if os.fork() else main(way)

if __name__ == "__main__":
    main(sys.argv[1])
"""

STARTER = """
import asyncio, multiprocessing, subprocess, sys, threading, program
from os import system

def argv(way):
    return [sys.executable, "-S", "program.py", way]

@app.job
async def start_programs():
    subprocess.Popen(argv("plain"))
    subprocess.Popen(argv("setsid"), start_new_session=True)
    subprocess.Popen(argv("group"), process_group=0)
    subprocess.Popen(["sh", "-c", 'env -i "$@" &', "sh", *argv("background")])
    assert system(" ".join(argv("system")) + " & exit 3") == 3 << 8
    os.posix_spawn(sys.executable, argv("posix_spawn"), {})
    await asyncio.create_subprocess_exec(*argv("asyncio"))
    for method in ("fork", "spawn", "forkserver"):
        multiprocessing.get_context(method).Process(target=program.main, args=[method]).start()
    if os.fork() == 0:
        program.orphan("orphan")
    thread = threading.Thread(target=subprocess.Popen, args=[argv("thread")])
    thread.start(), thread.join()
    while not (HOME / "gate").exists():
        await asyncio.sleep(0.01)
"""
WAYS = 12

IN_A_TERMINAL = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture
def programs(daemon, project):
    """Returns a function that waits for the programs, and gives the pid and the reach of each."""
    project.write("program.py", PROGRAM)
    daemon.write_code(prologue=STARTER)

    def found():
        return {way: (int(pid), reach) for way, pid, reach in map(str.split, project.read("programs").splitlines())}

    yield lambda: wait_until(lambda: len(found()) >= WAYS and found(), what="all programs")
    for pid, _ in found().values():
        if not has_ended(pid):
            os.kill(pid, signal.SIGKILL)


def survivors(started):
    return [way for way, (pid, _) in started.items() if not has_ended(pid)]


def keepers(worker):
    return {one for one in worker.children() if not has_ended(one.pid) and "keeper" in one.cmdline()}


def test_they_end_before_the_worker_counts_as_dead_even_if_supervisor_and_first_keeper_were_killed(
    app, url, project, programs
):
    app.job(name="start_programs")(lambda: None).enqueue()
    supervisor = project.start("run", "--db", url)
    started = programs()
    (worker,) = supervisor.workers()
    (first,) = keepers(worker)
    assert not {"workhorse", "python"} & set(re.findall(r"\w+", str(first.cmdline())))
    first.kill()
    wait_until(lambda: keepers(worker) - {first})
    supervisor.kill()
    wait_until(lambda: [one.state for one in app.workers.list()] == ["dead"])
    assert survivors(started) == ["setsid"]


@pytest.mark.parametrize("with_keeper", [False, True])
def test_they_end_before_a_killed_worker_is_replaced(daemon, project, programs, with_keeper):
    daemon.app.job(name="start_programs")(lambda: None).enqueue()
    supervisor = project.start("run")
    started = programs()
    (worker,) = supervisor.workers()
    worker.suspend()
    for process in (*(keepers(worker) if with_keeper else ()), worker):
        process.kill()
    wait_until(lambda: set(supervisor.workers()) - {worker})
    assert survivors(started) == ["setsid"]


def test_they_get_neither_the_terminal_nor_ctrl_c_and_are_gone_when_run_returns(daemon, project, programs):
    job = daemon.app.job(name="start_programs")(lambda: None).enqueue()
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-c", IN_A_TERMINAL, BIN / "workhorse", "run", "--log-file", "log"]
    with Started(command, cwd=project.folder, stdin=terminal, start_new_session=True) as supervisor:
        try:
            started = programs()
            assert {reach for _, reach in started.values()} == {"nothing"}
            os.write(keyboard, b"\x03")
            wait_until(lambda: "waiting for 1 job" in project.read("log"))
            assert len(survivors(started)) == WAYS
            for way in ("fork", "spawn", "forkserver"):  # Python would wait for these at its exit.
                os.kill(started[way][0], signal.SIGKILL)
            daemon.release(job)
            assert supervisor.wait(30) == 0 and survivors(started) == ["setsid"]
        finally:
            supervisor.kill()
    os.close(keyboard), os.close(terminal)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this policy")
def test_they_are_scheduled_as_batch_work(daemon, project):
    asks = "import os; open('policy', 'w').write(str(os.sched_getscheduler(0)))"
    ask = f"app.job(name='ask')(lambda: subprocess.run([sys.executable, '-S', '-c', {asks!r}]))"
    daemon.write_code(prologue=f"import subprocess, sys\n{ask}")
    daemon.app.job(name="ask")(lambda: None).enqueue()
    daemon("run", "--drain")
    assert int(project.read("policy")) == (os.sched_getscheduler(0) or os.SCHED_BATCH)
