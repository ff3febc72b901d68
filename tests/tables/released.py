"""Runs with a released version on its path: python -m tests.tables.released URL TASK

The tasks are the functions at the end. Only `tables` and `store` suit version 0.1.
"""

import json
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import msgspec

import workhorse
from tests.tables.write import FAR_AHEAD, application, fill, fill_newer, newer_jobs

STOP = Path("stop")
_MOST_WAITING = 10  # On a crowded machine the backlog would grow without end, and the schedule wait behind it.


def describe(app):
    """Returns what the API shows of the stored data, as JSON values. Every version can run it."""
    jobs = app.jobs.list(limit=None)
    shown = {
        "jobs": {job.id: app.jobs.get(job.id) for job in jobs},
        "attempts": {job.id: app.jobs.detail(job.id).attempts for job in jobs},
        "schedules": {one.key: [one.declaration, one.pause, one.recent, one.next_at] for one in app.schedules.list()},
        "queues": {one.name: [one.concurrency, one.ordered, one.pause] for one in app.queues.list()},
        "actions": app.reports.actions(),
        "totals": app.reports.totals(),
    }
    if hasattr(app, "batches"):
        batches = [app.batches.get(one.id) for one in app.batches.list()]
        shown["batches"] = {one.id: [one.state, one.total, one.succeeded, one.results()] for one in batches}
        shown["limits"] = [app.types.paused(), app.queues.get("partner").override, app.queues.get("partner").rate]
        shown["past"] = [app.schedules.past_runs("digest"), app.reports.deploys()]
        shown["types"] = {one.name: [one.runs, one.failures] for one in app.types.list()}
    return json.loads(msgspec.json.encode(shown, enc_hook=int))


def note_alerts(app, path):
    @app.on_problem
    def note(problem):
        with path.open("a") as file:
            print(problem.key, "ended" if problem.ended else "began", file=file)


def declare_the_rest(app):
    """What `write.application` and `write.newer_jobs` leave out of version 0.2's features."""
    app.command("mirror", "true", cron="0 0 1 1 * UTC", host="elsewhere")
    app.queue("hourly", rate="1/h")
    app.command("warm-up", "true", cron="@reboot")
    app.schedule("yearly", "charge", params={"invoice_id": 10}, cron="@yearly", timezone="UTC", queue="mail", jitter=5)

    @app.job(queue="shop")
    def snooze():
        raise workhorse.Snooze("30d", queue=True)

    @app.job
    def crash(number):
        raise ValueError(number)


def use_every_feature(app):
    fill_newer(app)
    declare_the_rest(app)
    square, report, crash = map(app.find_job, ("square", "report", "crash"))
    with app.batch(then=square.call(7), description="ended"):
        square.enqueue(8)
    with app.batch(then=report.call(), description="held"):
        crash.enqueue(1)
    with app.batch(description="cancelled") as batch:
        square.options(perform_at=FAR_AHEAD).enqueue(9)
    app.batches.cancel(batch.id)
    app.find_job("snooze").enqueue()
    square.options(queue="hourly").enqueue(11)
    failing = crash.enqueue(2)
    app.worker().drain()
    app.jobs.rerun(failing.id)
    fill(app)
    app.schedules.run_range("yearly", datetime(2020, 1, 1, tzinfo=UTC), datetime(2022, 1, 1, tzinfo=UTC))


def lock_a_job(app):
    """A command's job is locked until its program starts. This worker never starts it."""
    from workhorse.store.exchange import Exchange
    from workhorse.store.jobs.claim import Claimer, Room
    from workhorse.store.workers import worker_rows

    from workhorse.model.queues import Served

    store, me = app.jobs._store, worker_rows.Identity("elsewhere", 1, None, 3_600, worker_rows.Profile(revision=31))
    id = store.write(lambda conn: worker_rows.register(conn, me, has_lock=False))
    app.schedules.run("mirror")
    exchange = Exchange(store, Claimer(id, "elsewhere:1", ["command:mirror"], Served()), 0)
    assert exchange.run((), Room(1), is_poll=True).claims


def tables(app):
    """Only creates the tables."""


def store(app):
    """Stores jobs in every state, and writes how they look to stored.json."""
    (use_every_feature if hasattr(app, "batches") else fill)(app)
    Path("stored.json").write_text(json.dumps(describe(app)))


def pause_and_resume(app):
    app.types.pause("charge")
    app.types.resume("charge")


def try_keys(app):
    """Prints whether an enqueue with the unique key "taken", and one with that debounce key, made a job."""
    square, _ = newer_jobs(app)
    later = square.options(perform_at=FAR_AHEAD)
    print(later.options(unique_key="taken").enqueue(1).created, later.options(debounce_key="taken").enqueue(1).created)


def take_keys(app):
    """Once the file `go` exists, enqueues each "NAME KEY" of the file `wanted`, and prints those that it won."""
    handles = {name: app.job(lambda: None, name=name) for name in ("welcome", "invoice")}
    wanted = [line.split() for line in Path("wanted").read_text().splitlines()]
    Path("ready").write_text("yes")
    while not Path("go").exists():
        time.sleep(0.001)
    for name, key in wanted:
        if handles[name].options(unique_key=key).enqueue().created:
            print(name, key)


def alerting(app, address, path):
    """Declares three jobs that fail, and returns a worker that tells an address and a callback of that."""
    app.registry.alerting.set_for_all(address)
    app.registry.max_wait = 1
    note_alerts(app, path)
    for name in ("first", "second", "third"):
        app.job(lambda: 1 / 0, name=name, retry_delay=600)
    return app.worker(polling_interval=0.05, dead_after=2)


def alert(app):
    """Lets a job fail, and works until the file `stop` appears. The file `address` says whom to tell."""
    with alerting(app, Path("address").read_text(), Path("alerts")):
        app.find_job("first").enqueue()
        while not STOP.exists():
            time.sleep(0.05)


def work(app):
    """Enqueues and works until the file `stop` appears, and prints how many jobs it enqueued."""
    use_every_feature(app)
    lock_a_job(app)

    @app.job(queue="held")
    def hold():
        while not STOP.exists():
            time.sleep(0.02)

    traffic = app.job(lambda number: None, name="traffic", queue="traffic")
    app.schedule("traffic", traffic, params={"number": -1}, every=0.1)
    app.on_exception(lambda error, job: Path("errors").write_text(repr(error)))
    note_alerts(app, Path("alerts"))
    hold.enqueue()
    with app.worker(queues=["held", "traffic"], polling_interval=0.05):
        count = 0
        while not STOP.exists():
            if app.jobs.count(queue="traffic", state="waiting") < _MOST_WAITING:
                traffic.enqueue(count)
                count += 1
            time.sleep(0.02)
    app.worker(queues=["traffic"]).drain()
    print(count)


if __name__ == "__main__":
    assert not Path(workhorse.__file__).is_relative_to(Path(__file__).parents[2] / "workhorse")
    app = application(sys.argv[1])
    app.migrate()
    globals()[sys.argv[2]](app)
