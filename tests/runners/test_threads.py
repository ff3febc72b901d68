"""Very quick jobs share a thread. That must never keep a job waiting behind a slow one."""

import threading

import pytest

pytestmark = pytest.mark.databases("sqlite")


def test_jobs_that_need_each_other_all_run_among_quick_ones(app):
    together = threading.Barrier(5)

    @app.job
    def work(waits: bool):
        if waits:
            together.wait(30)

    work.enqueue_many(([{"waits": False}] * 300 + [{"waits": True}] * 5) * 3)
    app.worker(pool_size=10).drain()
    assert app.jobs.count(state="succeeded") == 915


def test_quick_jobs_go_on_when_the_thread_that_they_share_ends_with_a_failure(app):
    @app.job
    def work(number: int):
        assert number % 97

    work.enqueue_many({"number": number} for number in range(1_000))
    app.worker(pool_size=10).drain()
    assert (app.jobs.count(state="succeeded"), app.jobs.count(state="failed")) == (989, 11)
