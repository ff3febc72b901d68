"""A changed folder, green threads, Windows, and being the first process of a container."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.project import BIN
from tests.support.waiting import wait_for_state, wait_until

WANDERER = """
import sys
sys.path.append("lib")

@app.job
def wander():
    os.chdir(HOME / "elsewhere")
    import late
"""

ORPHANS = """
import subprocess

@app.job
def orphan():
    own = subprocess.Popen("exit 7", shell=True)
    pid = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.01)
    assert own.wait() == 7
"""
AS_WINDOWS = "import os, sys, sqlalchemy; sys.platform = 'win32'; del os.register_at_fork; sys.modules['fcntl'] = None"
AS_SUBREAPER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"


def test_a_job_that_changes_the_folder_breaks_nothing(daemon, project):
    daemon.write_code(prologue=WANDERER)
    (project.folder / "workhorse.toml").unlink()
    project.write("lib/late.py", "")
    project.write("elsewhere/workhorse.toml", "not ours")
    process = project.start("run", "--app", "shop:app", "--db", "jobs.db", "--log-file", "worker.log")
    wait_for_state(daemon.app, daemon.app.job(name="wander")(lambda: None).enqueue(), "succeeded")
    old = daemon.wait_for_workers(1)
    process.send_signal(signal.SIGUSR1)
    (fresh,) = daemon.wait_for_workers(1, other_than=old)
    wait_until(lambda: f"[{fresh}]" in project.read("worker.log"))
    assert [path.name for path in (project.folder / "elsewhere").iterdir()] == ["workhorse.toml"]


def test_green_threads_may_enqueue_but_are_refused_as_a_worker(daemon, project):
    pytest.importorskip("gevent")
    project.write("shop.py", f"import gevent.monkey; gevent.monkey.patch_all()\n{project.read('shop.py')}")
    project.write("web.py", f"import shop\nshop.app.bind({daemon.url!r})\nshop.note.enqueue(1)")
    assert project.start("web.py", program="python").wait(30) == 0
    assert "gevent.monkey.patch_all()" in daemon("run", expect=1).stderr.splitlines()[-1]
    assert "cannot boot: a worker needs real threads" in daemon("run", "--drain", "--processes", 1, expect=1).stderr
    assert daemon.app.jobs.count(state="waiting") == 1


@pytest.mark.parametrize(
    "code",
    [
        "from workhorse import Workhorse",
        "import workhorse.app",
        "from workhorse.cli import main; main()",
        "from workhorse_tui.launch import main; main()",
    ],
)
def test_on_windows_it_says_what_is_supported(code):
    result = subprocess.run([sys.executable, "-c", f"{AS_WINDOWS}\n{code}"], capture_output=True, text=True)
    assert result.returncode and "runs on Linux and macOS" in result.stderr.splitlines()[-1]
    assert "main" not in code or result.stderr.count("\n") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_it_collects_the_orphans_that_it_inherits_and_leaves_a_job_its_own_programs(daemon, project):
    daemon.write_code(prologue=ORPHANS)
    process = project.start("-c", AS_SUBREAPER, BIN / "workhorse", "run", program="python")
    wait_for_state(daemon.app, daemon.app.job(name="orphan")(lambda: None).enqueue(), "succeeded")
    assert len(psutil.Process(process.pid).children()) == 1
    process.terminate()
    assert process.wait(30) == 0 and daemon.app.workers.list() == []
