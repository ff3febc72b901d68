"""Measure one Celery application under its own worker on Redis, and under Workhorse on PostgreSQL.

PostgreSQL runs with fsync, and Redis without. Both sides run with their default concurrency.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

from benchmarks.harness import note
from benchmarks.real.trial import ROOT, Figures, drain
from benchmarks.report import markdown, number
from tests.support.servers import Postgres, Redis

THEIRS, OURS = "benchmarks.real.on_celery", "benchmarks.real.on_celery_installed"
# Each with its module and its `worker_pool`.
SYSTEMS = {
    "celery": (THEIRS, "prefork"),
    "celery-threads": (THEIRS, "threads"),
    "celery-solo": (THEIRS, "solo"),
    "workhorse": (OURS, "prefork"),
    "workhorse-threads": (OURS, "threads"),
}
# A title, and the jobs a second that each system about reaches. That only decides how many jobs it gets.
SHAPES = {
    "insert": ("Logs a line and inserts a row", {"celery": 700, "workhorse": 700}),
    "compute": ("Computes for 2 ms", {"celery": 500, "workhorse": 500}),
    "fail": ("Raises", {"celery": 500, "workhorse": 500}),
    "wait": ("Waits for 0.1 s", {"celery": 20, "workhorse": 40}),
    "noop": ("Does nothing", {**dict.fromkeys(SYSTEMS, 1_500), "workhorse-threads": 4_000}),
}
WARM_UP = 2  # Seconds that are not timed, on both sides. Celery starts its processes before any task, and we do after.
TIME_DELAY = """
import statistics, time
from {module} import fill, task

fill(0)

def timed(order):
    began_at = time.perf_counter()
    task.delay(order)
    return time.perf_counter() - began_at

print(statistics.median(map(timed, range(500))) * 1e6)
"""


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.celery_tasks", description=__doc__)
    for flag, choices in (("--shape", SHAPES), ("--only", SYSTEMS)):
        parser.add_argument(flag, choices=choices, nargs="+", action="extend", help="default: all")
    parser.add_argument("--runs", type=int, default=1, help="runs to take the median of (default: 1)")
    parser.add_argument("--seconds", type=float, default=3, help="about how long each drain is timed (default: 3)")
    return parser.parse_args()


def one_drain(system, shape, pace, seconds, postgres, redis):
    module, pool = SYSTEMS[system]
    os.environ["BENCH_POOL"] = pool
    own, ours = f"celery -A {module} worker --loglevel=INFO --pool {pool}", f"workhorse run --app {module}:app"
    command, untimed = (ours if module == OURS else own).split(), pace * WARM_UP
    return drain(sys.executable, module, command, shape, untimed + round(pace * seconds), postgres, redis, untimed)


def time_of_delay(module, postgres, redis):
    """Returns the median in microseconds, with no worker running."""
    settings = {"SHAPE": "noop", "POOL": "prefork", "REDIS": redis.url, "POSTGRES": postgres.create_database("sent")}
    environment = os.environ | {f"BENCH_{name}": value for name, value in settings.items()} | {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TIME_DELAY.format(module=module)]
        microseconds = float(subprocess.check_output(command, cwd=folder, env=environment))
    postgres.drop_database("sent")
    return microseconds


def table(medians):
    def row(title, shape, field):
        found = [medians.get((shape, system)) for system in SYSTEMS]
        return title, *(number(getattr(one, field)) if one else "" for one in found)

    rows = [row(SHAPES[shape][0], shape, "jobs_per_s") for shape in dict.fromkeys(shape for shape, _ in medians)]
    return markdown(("Tasks a second", *SYSTEMS), [*rows, row("MB while doing nothing", "noop", "mb")])


def main():
    arguments, samples = parse_arguments(), defaultdict(list)
    with Postgres(durable=True) as postgres, Redis() as redis:
        for _ in range(arguments.runs):
            for shape in arguments.shape or SHAPES:
                for system, pace in SHAPES[shape][1].items():
                    if system in (arguments.only or SYSTEMS):
                        figures = one_drain(system, shape, pace, arguments.seconds, postgres, redis)
                        note(f"{shape} {system}: " + ", ".join(f"{k} {v:,.0f}" for k, v in figures._asdict().items()))
                        samples[shape, system].append(figures)
        theirs, ours = (time_of_delay(module, postgres, redis) for module in (THEIRS, OURS))
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"\nMedian of {arguments.runs}; {machine}\n")
    print(table({key: Figures(*map(statistics.median, zip(*runs, strict=True))) for key, runs in samples.items()}))
    print(f"\ndelay() takes {theirs:,.0f} µs with Redis, and {ours:,.0f} µs with Workhorse.")


main()
