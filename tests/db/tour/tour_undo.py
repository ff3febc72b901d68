"""The statements of searching, moving and undoing."""

from tests.support.exchanges import ByHand
from workhorse import JobFilter
from workhorse.core import job_queries
from workhorse.core.queues import queue_settings
from workhorse.model.attempts import Failure, Outcome
from workhorse.model.queues import QueueRule
from workhorse.ops.jobs import Move


def move_and_undo(tour):
    app, store, jobs = tour.app, tour.store, tour.app.jobs
    slip, these = app.job(lambda order=0: None, name="slip"), JobFilter(name="slip*")

    def undo():
        id = app.reports.actions(limit=1)[0].id
        assert app.actions.preview_undo(id).consequences
        return app.actions.undo(id)

    store.write(lambda conn: queue_settings.declare(conn, {"slips": QueueRule(1, True)}, ["slip"], rewrite=False))
    with app.batch(then=slip.call()):
        first, _ = slip.options(queue="slips").enqueue_many([{"order": 4711}, {}])
    for options in ({"unique_key": "slip"}, {"debounce_key": "slip"}):
        slip.options(delay=60, **options).enqueue()
    by_hand = ByHand(store, ["slip"])
    by_hand.poll(0, [Outcome(*by_hand.poll(1).claims, "failed", Failure("Error", "as planned"))])

    for where in (JobFilter(about=str(first.id)), JobFilter(states=("failed",), about="4711")):
        assert next(jobs.search(where, after=None)).found
    now = app.reports.now()
    assert not next(jobs.search(JobFilter(worker_id=1, finished_since=now, finished_before=now))).found
    assert not jobs.list(parent=first.id) and not jobs.count(parent=first.id) and not jobs.detail(first.id).children

    assert store.read(job_queries.ends, JobFilter(queue="slips"), "parked", 5)
    failed = JobFilter(name="slip", states=("failed",))
    assert jobs.preview("cancel", failed, cap=10).consequences and jobs.apply("cancel", failed).changed
    assert undo().changed == 1
    assert jobs.preview(Move(queue="-"), JobFilter(arguments=("order=0",))).total == 0
    assert jobs.move(these, name="slipped", queue="aside", priority=1).changed == 3 == undo().changed
    assert jobs.apply("cancel", these).changed == 3 == undo().changed
    app.queues.set("slips", rate="1/s"), undo()

    jobs.apply("cancel", JobFilter(name="slip", states=("waiting", "failed")))
    jobs.apply("cancel", these), jobs.apply("delete", these)
