"""Jobs that fork."""

import pytest

from tests.support.tables import write, written
from tests.support.terminal import has_ended
from tests.support.waiting import wait_for_state, wait_until


@pytest.mark.parametrize("name", ["forking", "forking_coroutine"])
def test_a_child_that_reaches_the_end_of_the_job_exits_and_leaves_its_transaction_alone(shop, name):
    shop.start_worker()
    for ending in ("return", "raise", "exit"):
        wait_for_state(shop.app, shop.app.find_job(name).enqueue(ending), "succeeded")
    assert written(shop.app.engine) == [1, 1, 1, 10, 11, 13]


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("way", ["workhorse run", "worker().run()"])
def test_a_job_can_terminate_its_children(shop, way):
    worker = shop.start_worker()
    if way == "worker().run()":
        worker.terminate(), worker.wait()
        shop.project.write("main.py", "from jobs import app\napp.worker().run()\n")
        worker = shop.project.start("main.py", program="python")
    wait_for_state(shop.app, shop.app.find_job("terminate_children").enqueue(), "succeeded")
    worker.terminate()
    assert worker.wait() == 0


def test_a_child_ends_with_its_worker_and_keeps_no_row_locked(shop):
    with shop.app.engine.begin() as connection:
        write(connection, 0)
    job = shop.app.find_job("increment_and_fork").enqueue()
    victim = shop.start_worker()
    child = int(wait_until(lambda: shop.project.read("child")))
    victim.kill(), victim.wait()
    shop.start_worker()
    wait_for_state(shop.app, job, "succeeded")
    assert has_ended(child) and written(shop.app.engine) == [1]
