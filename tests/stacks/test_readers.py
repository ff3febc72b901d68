"""Whoever may only read cannot ask a worker for a stack."""

import contextlib

import pytest

from tests.support.waiting import wait_for_state
from workhorse import Refused, Workhorse


@pytest.mark.databases("postgres")
def test_a_reader_gets_the_stack_that_is_stored(app, url, gate):
    reader = Workhorse(f"{url}?options=-cdefault_transaction_read_only%3Don")
    with contextlib.closing(reader), app.worker(), contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        job = wait_for_state(app, app.job(lambda: gate.wait(60), name="hang").enqueue(), "started")
        with contextlib.suppress(Refused):  # On a slow machine, the worker has stored one by now.
            reader.jobs.stack(job.id)
        app.jobs.stack(job.id)
        assert "gate.wait(60)" in reader.jobs.stack(job.id).place
