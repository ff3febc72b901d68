import signal

import pytest

from tests.support.schedules import noop_job, wait_for_workers, write_config
from tests.support.waiting import wait_for_state, wait_until

SHOP = """
    import time
    from workhorse import Workhorse

    app = Workhorse(polling_interval=0.1, dead_after=0.6)
    app.job(lambda: time.sleep(100), name="charge")

    if __name__ == "__main__":
        app.worker().run()
"""


@pytest.fixture
def worker(project, url):
    project.env["WORKHORSE_DATABASE_URL"] = url
    return project.start(project.write("shop.py", SHOP), program="python")


def test_a_stalled_then_dead_worker_and_the_queue_that_its_job_blocks(app, operator, worker):
    charge = noop_job(app, "charge").options(queue="billing")
    job, behind = wait_for_state(app, charge.enqueue(), "started"), charge.enqueue()
    worker.send_signal(signal.SIGSTOP)
    operator.is_left_with("stuck")
    stuck = app.problems()[0]
    assert (stuck.job.id, stuck.queue, stuck.count) == (job.id, "billing", 1)
    assert "may still be running" in stuck.cause and stuck.details == ("no worker is running; 1 due",)
    assert f"process {job.owner}" in stuck.remedy

    worker.send_signal(signal.SIGCONT)
    operator.is_left_with()

    worker.kill()
    wait_until(lambda: app.workers.list()[0].state == "dead")
    operator.is_left_with("stuck")
    assert "counts as a failed attempt" in operator.finds("stuck").remedy
    operator.applies(operator.finds("stuck"), "jobs reset")
    assert operator.finds("worker_dead").severity == "critical"
    operator.applies(operator.finds("worker_dead"), "workers drain")
    with app.worker():
        wait_for_state(app, behind, "succeeded")
        operator.is_left_with()


@pytest.mark.databases("sqlite")
def test_a_new_worker_takes_the_place_of_a_dead_one(app, operator, worker):
    job = wait_for_state(app, noop_job(app, "charge").options(retries=1).enqueue(), "started")
    worker.kill()
    wait_until(lambda: app.workers.list()[0].state == "dead")
    operator.is_left_with("stuck")
    with app.worker(dead_after=0.6):
        wait_for_state(app, job, "succeeded")
        operator.is_left_with()


def test_a_worker_that_beats_but_does_not_poll(app, operator):
    def rename(old, new):
        with app.engine.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    with app.worker(dead_after=0.5):
        rename("workhorse_nudges", "elsewhere")
        try:
            # At first the cause may be the renaming's own lock.
            wait_until(lambda: "table is missing" in operator.finds("not_polling").cause)
        finally:
            rename("elsewhere", "workhorse_nudges")
        operator.is_left_with()


def test_a_worker_that_fails_to_boot(app, url, operator, project):
    write_config(project, url, 'app = "shop:app"')
    project.write("shop.py", SHOP)
    supervisor = project.start("run", "--processes", 1)
    wait_for_workers(app, 1)
    project.write("shop.py", "import a_missing_library")
    app.workers.drain(app.workers.list()[0].id)
    assert "a_missing_library" in operator.finds("boot_failed").cause

    project.write("shop.py", SHOP)
    operator.is_left_with()
    supervisor.terminate()
    assert supervisor.wait() == 0
