"""Measure what schedules cost, on throw-away servers with fsync on.

    python -m benchmarks.schedules [--db sqlite] [--json FILE]

catch-up  One step of the scheduler, with its commit, for a per-minute schedule that was down for a year.
idle      The scheduler's part of a poll, with 1,000 schedules that are not due. It is all that they add.
problems  One look for problems among those 1,000.
many      With 0, 1,000 and 100,000 schedules that were set at run time, each with a past run, and a tenth paused and
          overdue: a poll, a worker's start, a check, and the reads of the console's list and of its Timeline.
burst     10,000 of those fall due at once: how long one worker takes to enqueue them all, while it also runs them.
clean-up  Deleting old jobs beside a running worker, and how long its other jobs wait meanwhile.
"""

import argparse
import contextlib
import itertools
import json
import logging
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import func, insert, select, update

from tests.support.servers import SERVERS
from workhorse import Workhorse
from workhorse.builtin import cleanup_succeeded_jobs
from workhorse.core.attempt.context import Context
from workhorse.db.connection import batches
from workhorse.model.times import to_micros
from workhorse.notifiers import notifier_for
from workhorse.notifiers.hub import Hub
from workhorse.schedules.scheduler import Scheduler
from workhorse.tables import schema
from workhorse.tables.store import Store

DATABASES = ("sqlite", *SERVERS)
# With the number of jobs that each must give.
POLICIES = {
    "run_once": ({}, 1),
    "run": ({"catch_up": "run", "overlap": "allow"}, 10),
    "skip": ({"catch_up": "skip", "grace": "1m"}, 1),
}
IDLE_SCHEDULES = 1_000
_REALLY_SET = 1_000
_ROWS_PER_INSERT = 20_000


@contextlib.contextmanager
def empty_databases(kind):
    """Gives a function from a name to the URL of a new database."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield lambda name: f"sqlite:///{folder}/{name}.db"
    else:
        with SERVERS[kind](durable=True) as server:
            yield server.create_database


@contextlib.contextmanager
def application(url):
    with contextlib.closing(Workhorse(url)) as app:
        app.job(lambda: None, name="noop")
        app.migrate()
        yield app


@contextlib.contextmanager
def scheduler_of(app, url):
    """As in a worker's poller, but with nothing else going on."""
    app.worker().start().shutdown()  # This writes the declarations.
    with contextlib.closing(Store(url)) as store:
        context = Context(store, app.registry, app.worker_settings, Hub(notifier_for(store, None)), None)
        scheduler = Scheduler(context, frozenset(app.registry.schedules), "benchmark")
        scheduler.fire()  # It connects.
        yield scheduler


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_ms(samples):
    return {"median_ms": round(statistics.median(samples) * 1e3, 3), "max_ms": round(max(samples) * 1e3, 3)}


def catch_up(url, options, expected, repeats=20):
    samples = []
    with application(url) as app:
        app.schedule("minutely", "noop", cron="* * * * *", timezone="Europe/Zurich", **options)
        with scheduler_of(app, url) as scheduler:
            for _ in range(repeats):
                year_ago = to_micros(datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(days=365))
                with app.engine.begin() as connection:
                    connection.execute(schema.jobs.delete())
                    connection.execute(update(schema.schedules).values(due_at=year_ago, next_at=year_ago))
                samples.append(timed(scheduler.fire))
                if (made := app.jobs.count()) != expected:
                    raise SystemExit(f"{options} gave {made} jobs, not {expected}")
    return in_ms(samples)


def idle(url, polls=500):
    with application(url) as app:
        hour = (datetime.now(UTC).hour + 12) % 24
        for number in range(IDLE_SCHEDULES):
            app.schedule(f"report-{number}", "noop", cron=f"{number % 60} {hour} * * *", timezone="UTC")
        with scheduler_of(app, url) as scheduler:
            poll = in_ms([timed(scheduler.fire) for _ in range(polls)])
        return {"idle": poll, "problems": in_ms([timed(app.problems) for _ in range(10)])}


def cost(work, repeats):
    """The CPU time is this process's, so on SQLite it includes the database's. It varies less on a busy machine."""
    work()
    cpu_before = time.process_time()
    samples = [timed(work) for _ in range(repeats)]
    return in_ms(samples) | {"cpu_ms": round((time.process_time() - cpu_before) / repeats * 1e3, 3)}


def everyday_costs(app, url):
    now = datetime.now(UTC)
    with scheduler_of(app, url) as scheduler:
        while not scheduler.fire()[1]:  # It puts the paused ones aside.
            pass
        yield "poll", cost(scheduler.fire, 200)
    yield "start", cost(lambda: app.worker().start().shutdown(), 5)
    yield "check", cost(app.problems, 10)
    yield "list", cost(app.schedules.notable, 10)
    yield "timeline", cost(lambda: app.reports.timeline(now - timedelta(days=1), now + timedelta(hours=6)), 5)


def set_at_run_time(app, first, last):
    """Sets a thousand in 24 zones, and copies their rows for the rest, which is quicker."""
    table, now = schema.schedules, datetime.now(UTC)
    with app.engine.begin() as connection:
        for number in range(first, min(last, _REALLY_SET)):
            offset = number % 24 - 11
            when = {"cron": f"{number % 60} {(now.hour + offset + 12) % 24} * * *", "timezone": f"UTC{offset:+}"}
            app.schedules.set(f"report-{number:07}", "report", params={"id": number}, session=connection, **when)
        models = connection.execute(select(table).where(table.c.look_at.is_not(None))).mappings().all()
    ago = to_micros(now - timedelta(hours=12))
    run = dict.fromkeys(("occurrence", "last_occurrence", "noted_at", "started_at", "finished_at"), ago)
    paused = dict.fromkeys(("paused_at", "due_at", "next_at", "look_at"), ago) | {"paused_by": "a customer"}
    for numbers in batches(range(first, last), _ROWS_PER_INSERT):
        copies = [
            {**models[n % len(models)], "name": f"report-{n:07}", **(paused if n % 10 == 0 else {})}
            for n in numbers
            if n >= _REALLY_SET
        ]
        runs = [run | {"schedule": f"report-{n:07}", "amount": 1, "outcome": "succeeded"} for n in numbers]
        with app.engine.begin() as connection:
            if copies:
                connection.execute(insert(table), copies)
            connection.execute(insert(schema.past_runs), runs)


def many(url, count):
    with application(url) as app:
        app.job(lambda id: None, name="report")
        app.schedule("nightly", "noop", cron=f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", timezone="UTC")
        for first, last in itertools.pairwise((0, 0, min(count, _REALLY_SET), count)):
            set_at_run_time(app, first, last)
            yield from ((f"{name} {last:,}", figures) for name, figures in everyday_costs(app, url))
        yield "burst", burst(app)


def burst(app):
    row, job = schema.schedules.c, schema.jobs.c
    with app.worker():
        due_at, cpu_before, fired = to_micros(app.reports.now()), time.process_time(), 0
        with app.engine.begin() as connection:
            times = dict.fromkeys(("due_at", "next_at", "look_at", "check_at"), due_at)
            due = connection.execute(update(schema.schedules).where(row.name.like("report-%1")).values(times)).rowcount
        while fired < due:
            time.sleep(0.5)
            with app.engine.connect() as connection:
                query = select(func.count(), func.count(job.schedule.distinct()), func.max(job.created_at))
                jobs, fired, last_at = connection.execute(query).one()
        cpu = time.process_time() - cpu_before
    if jobs != due:
        raise SystemExit(f"{due} schedules gave {jobs} jobs")
    return {"enqueued": jobs, "seconds": round((last_at - due_at) / 1e6, 1), "cpu_seconds": round(cpu, 1)}


def clean_up(url, rows):
    old = {"phase": "expired", "name": "noop", "lane": "-noop", "arguments": "{}"}
    old |= dict.fromkeys(("sort_key", "created_at", "perform_at", "finished_at"), 1)
    with application(url) as app:
        for start in range(0, rows, _ROWS_PER_INSERT):
            with app.engine.begin() as connection:
                connection.execute(insert(schema.jobs), [old] * min(rows - start, _ROWS_PER_INSERT))

        def run_another_job():
            job = app.find_job("noop").enqueue()
            while not app.jobs.get(job.id).finished_at:
                time.sleep(0.002)

        with app.worker():
            cleanup, waits = app.find_job(cleanup_succeeded_jobs).enqueue(), []
            while not waits or not (ended := app.jobs.get(cleanup.id)).finished_at:
                waits.append(timed(run_another_job))
                time.sleep(0.02)
        if app.jobs.count() != len(waits) + 1:
            raise SystemExit(f"the clean-up left old jobs: {ended.error}")
    took = (ended.finished_at - ended.started_at).total_seconds()
    return {"rows": rows, "seconds": round(took, 1), **{f"other_job_{name}": ms for name, ms in in_ms(waits).items()}}


def measure(kind, cleanup_rows, set_count):
    with empty_databases(kind) as create:
        for policy, (options, expected) in POLICIES.items():
            yield f"catch-up {policy}", catch_up(create(f"catch_up_{policy}"), options, expected)
        yield from idle(create("idle")).items()
        if set_count:
            yield from many(create("many"), set_count)
        if cleanup_rows:
            yield "clean-up", clean_up(create("clean_up"), cleanup_rows)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.schedules", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--db", choices=DATABASES, nargs="+", action="extend", help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--cleanup-rows", type=int, default=500_000, metavar="N", help="default: 500,000; 0 to skip")
    parser.add_argument("--set", type=int, default=100_000, metavar="N", help="default: 100,000; 0 to skip")
    arguments = parser.parse_args()
    logging.getLogger("workhorse.schedules").setLevel(logging.ERROR)  # Each catch-up warns of what it drops.

    results = {}
    for kind in arguments.db or DATABASES:
        for name, figures in measure(kind, arguments.cleanup_rows, arguments.set):
            results.setdefault(kind, {})[name] = figures
            shown = "  ".join(f"{label} {value:,}" for label, value in figures.items())
            print(f"{kind:9} {name:18} {shown}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
