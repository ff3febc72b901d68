"""A schedule that its application runs without, and that may come back."""

from datetime import timedelta

import pytest

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job
from tests.support.waiting import wait_until

_TIMES = ("due_at", "next_at", "declared_at")


@pytest.mark.parametrize("when", [{"cron": daily()}, {"every": "12h"}])
@pytest.mark.parametrize("was_due", [False, True])
def test_only_what_was_due_before_its_removal_runs_when_it_is_put_back(app, other_app, when, was_due):
    app.schedule("nightly", noop_job(app), **when, catch_up="run")
    drain(app)
    age_schedule(app, "nightly", DAY * 3 / 4 * was_due, *_TIMES) if was_due else None
    noop_job(other_app)
    drain(other_app)
    age_schedule(app, "nightly", DAY * 3 if was_due else timedelta(hours=20), *_TIMES, "undeclared_at")
    notices = [] if was_due else [("schedule_removed", "notice")]
    assert [(problem.kind, problem.severity) for problem in app.problems()] == notices

    drain(app)
    back = app.schedules.get("nightly")
    assert app.jobs.count() == was_due and back.next_at > app.reports.now() and back.removed_at is None
    assert not [problem for problem in app.problems() if problem.kind.startswith("schedule")]


@pytest.mark.databases("sqlite")
def test_it_counts_as_removed_once_the_old_workers_have_left(app, other_app):
    app.schedule("nightly", noop_job(app), cron=daily())
    noop_job(other_app)
    with app.worker() as old, other_app.worker():
        assert app.schedules.get("nightly").removed_at is None
        old.shutdown()
        wait_until(lambda: app.schedules.get("nightly").removed_at)
