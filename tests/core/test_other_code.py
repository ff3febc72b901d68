"""Code that a worker did not start with: newer or older jobs, and late declarations."""

import contextlib

import pytest

from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse


@pytest.mark.parametrize("queue", [None, "q"])
def test_a_job_waits_for_a_worker_whose_code_takes_its_arguments(app, url, queue):
    ran = []
    with contextlib.closing(Workhorse(url)) as new:
        old_mail = app.job(lambda user: ran.append(user), name="mail")
        new_mail = new.job(lambda user, language="en": ran.append(language), name="mail", queue=queue)
        newer = new_mail.enqueue(1, language="de")
        with app.worker():
            # On a busy machine, the worker itself may be a problem for a moment.
            wait_until(lambda: [one.kind for one in app.problems()] == ["unserved"])
            (problem,) = [one for one in app.problems() if one.job]
            wait_for_state(app, old_mail.enqueue(2), "succeeded")
            assert problem.kind == "unserved"
            assert (problem.job.id, problem.job.claim, problem.job.attempt) == (newer.id, 1, 0)
            assert "'language'" in problem.cause and "takes its arguments" in app.jobs.detail(newer.id).explanation
            new.worker().drain()
            wait_until(lambda: app.problems() == [])
    assert (ran, app.jobs.get(newer.id).state, app.jobs.get(newer.id).error) == ([2, "de"], "succeeded", None)


def test_a_running_worker_takes_up_what_is_declared_later(app):
    with app.worker():
        late = app.job(lambda: None, name="late")
        app.queue("wide", concurrency=3)
        app.schedule("tick", late, every="0.1s")
        app.command("shell", "true", every="0.1s")
        wait_until(lambda: all(app.jobs.count(schedule=key, state="succeeded") for key in ("tick", "shell")))
        wait_until(lambda: "late" in app.workers.list()[0].job_names)
        wait_until(lambda: (app.queues.get("wide").concurrency, app.problems()) == (3, []))
