"""Measure what schedules cost, on throw-away servers with fsync on.

    python -m benchmarks.schedules [--db sqlite] [--json FILE]

catch-up  One step of the scheduler, with its commit, for a per-minute schedule that was down for a year.
idle      The scheduler's part of a poll, with 1,000 schedules that are not due. It is all that they add.
problems  One look for problems among those 1,000.
clean-up  Deleting old jobs beside a running worker, and how long its other jobs wait meanwhile.
"""

import argparse
import contextlib
import json
import logging
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import insert, update

from tests.support.servers import SERVERS
from workhorse import Workhorse
from workhorse.builtin import cleanup_succeeded_jobs
from workhorse.core.attempt.context import Context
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


def measure(kind, cleanup_rows):
    with empty_databases(kind) as create:
        for policy, (options, expected) in POLICIES.items():
            yield f"catch-up {policy}", catch_up(create(f"catch_up_{policy}"), options, expected)
        yield from idle(create("idle")).items()
        if cleanup_rows:
            yield "clean-up", clean_up(create("clean_up"), cleanup_rows)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.schedules", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--db", choices=DATABASES, nargs="+", action="extend", help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--cleanup-rows", type=int, default=500_000, metavar="N", help="default: 500,000; 0 to skip")
    arguments = parser.parse_args()
    logging.getLogger("workhorse.schedules").setLevel(logging.ERROR)  # Each catch-up warns of what it drops.

    results = {}
    for kind in arguments.db or DATABASES:
        for name, figures in measure(kind, arguments.cleanup_rows):
            results.setdefault(kind, {})[name] = figures
            shown = "  ".join(f"{label} {value:,}" for label, value in figures.items())
            print(f"{kind:9} {name:18} {shown}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
