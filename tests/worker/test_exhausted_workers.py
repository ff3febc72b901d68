"""Workers that run out of threads or descriptors, or that their jobs keep crashing."""

from tests.support.waiting import wait_for_state, wait_until

# No system has room for such a stack.
REFUSES_THREADS = """
import threading

@app.job
def refuse_threads():
    threading.stack_size(1 << 60)
    (HOME / "refusing").write_text("yes")
    while not (HOME / "gate").exists():
        time.sleep(0.01)
"""

LEAKS = """
import resource

@app.job
def leak():
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
"""

CRASHES = """
@app.job
def crash():
    os._exit(1)
"""


def declare(daemon, name):
    return daemon.app.job(name=name)(lambda: None)


def test_jobs_that_get_no_thread_of_their_own_wait_for_a_free_one(daemon, project):
    daemon.write_code(prologue=REFUSES_THREADS)
    process = project.start("run")
    daemon.wait_for_workers(1)
    declare(daemon, "refuse_threads").enqueue()
    wait_until(lambda: project.read("refusing"))
    job = daemon.note.enqueue(1)
    wait_until(lambda: "jobs wait for a thread" in process.output())
    daemon.release(job)


def test_a_worker_without_descriptors_makes_way(daemon, project):
    daemon.write_code(prologue=LEAKS)
    process = project.start("run")
    starved = daemon.wait_for_workers(1)
    declare(daemon, "leak").enqueue()
    wait_until(lambda: "it is out of file descriptors" in process.output())
    daemon.wait_for_workers(1, other_than=starved)


def test_jobs_that_crash_every_worker_end_up_failed_and_free_their_queue(daemon, project):
    daemon.write_code(prologue=CRASHES)
    crash = declare(daemon, "crash")
    first = crash.options(queue="mail", priority=-2).enqueue()
    behind = daemon.note.options(queue="mail", priority=-1).enqueue(1)
    crash.enqueue_many([{}] * 100)  # Each worker that boots finds one due.
    project.start("run", "--processes", 1, "--pool-size", 1)
    assert "worker lost" in wait_for_state(daemon.app, first, "failed", timeout=90).error
    wait_for_state(daemon.app, behind, "succeeded")
