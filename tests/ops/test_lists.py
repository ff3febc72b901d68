"""No list of the API is cut unless the caller gives a limit. The command line has limits, and says when it cuts."""

import inspect
from datetime import timedelta

from tests.support.schedules import noop_job
from workhorse import Retry
from workhorse.history.records import Run

MANY = 130


def test_no_operation_has_a_limit_of_its_own(app):
    groups = (app.jobs, app.queues, app.batches, app.schedules, app.workers, app.reports, app.types)
    methods = [method for group in groups for _, method in inspect.getmembers(group, inspect.ismethod)]
    limits = {one.__qualname__: inspect.signature(one).parameters.get("limit") for one in methods}
    defaults = {name: limit.default for name, limit in limits.items() if limit}
    assert "Jobs.list" in defaults and defaults == dict.fromkeys(defaults)


def test_lists_are_whole(app):
    noop = noop_job(app)
    with app.engine.begin() as connection:
        for n in range(MANY):
            with app.batch(session=connection):
                noop.options(queue=f"q{n}", delay="1h").enqueue()

    assert len(app.jobs.list()) == len(app.jobs.list(state="waiting")) == len(app.batches.list()) == MANY
    assert len(app.queues.list()) == len(app.queues.busiest()) == MANY + 1
    assert len(app.jobs.list(limit=3)) == len(app.queues.busiest(limit=3)) == 3


def test_attempts_and_past_runs_are_whole_and_the_command_line_says_when_it_cuts_them(app, operator):
    @app.job(retries=54)
    def stubborn():
        raise Retry(after=0)

    app.schedule("yearly", stubborn, cron="0 0 1 1 *")
    job = stubborn.enqueue()
    app.worker().drain()
    days = [app.reports.now() - timedelta(days=n) for n in range(1, 26)]
    app.reports.record_past(runs=[Run("yearly", day, "succeeded", finished_at=day) for day in days])

    assert len(app.jobs.detail(job.id).attempts) == 55 and len(app.schedules.past_runs("yearly")) == 25
    shown = operator("jobs", "show", job.id, "--json")
    assert [one["claim"] for one in shown.json["attempts"]] == list(range(6, 56))
    assert "more than these 50 attempts" in shown.err
    assert not operator("jobs", "show", job.id, "--limit", 55).err
    assert "more than these 20 runs" in operator("schedules", "show", "yearly").err
    assert "more than these 0 problems" in operator("check", "--limit", 0).err
