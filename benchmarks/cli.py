"""Time the commands on a small and a big database, and measure an idle worker."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.big_database import fill
from benchmarks.harness import benches
from benchmarks.plan import DATABASES
from tests.support.waiting import wait_until

WORKHORSE = Path(sys.executable).with_name("workhorse")
SMALL = 1_000
COMMANDS = (
    "check",
    "metrics",
    "jobs list",
    "jobs list --state failed",
    "jobs list --state waiting --json",
    "jobs show 1",
    "queues list",
    "schedules list",
    "workers list",
    "actions",
    "enqueue workhorse.builtin.detect_stale_jobs",
)


def milliseconds(runs, *arguments):
    """The median, from the start of the process to its end."""
    samples = []
    for _ in range(runs):
        began = time.perf_counter()
        result = subprocess.run([WORKHORSE, *arguments], capture_output=True, text=True)
        samples.append(1_000 * (time.perf_counter() - began))
        if result.returncode not in ((0, 1, 2) if arguments[0] == "check" else (0,)):
            raise RuntimeError(f"workhorse {arguments[0]} failed: {result.stderr}")
    return statistics.median(samples)


def commands(fresh, jobs, runs):
    with fresh() as bench:
        fill(bench.url, jobs=jobs, queues=max(jobs // 200, 1), schedules=max(jobs // 2_000, 1))
        for command in COMMANDS:
            yield f"{command}, {jobs:,} jobs, ms", milliseconds(runs, *command.split(), "--db", bench.url)


def idle_worker(fresh, seconds):
    with fresh() as bench:
        process = psutil.Popen([WORKHORSE, "run", "--db", bench.url, "--log-level", "warning"])
        try:
            wait_until(lambda: any(worker.polled_at for worker in bench.app.workers.list()))
            time.sleep(seconds / 4)  # The first round of each chore compiles its statements.
            family = [process, *process.children(recursive=True)]
            for one in family:
                one.cpu_percent()
            time.sleep(seconds)
            yield "idle run, % of a core", sum(one.cpu_percent() for one in family)
            yield "idle run, MB in all (PSS)", sum(one.memory_full_info().pss for one in family) / 1e6
        finally:
            process.terminate()
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", action="append", choices=DATABASES, help="may be repeated; by default, all")
    parser.add_argument("--jobs", type=int, default=2_000_000, help="the size of the big database")
    parser.add_argument("--runs", type=int, default=5, help="of each command")
    parser.add_argument("--idle", type=float, default=30, help="seconds for which the idle worker is measured")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    results = {}

    def record(group, figures):
        for name, value in figures:
            results.setdefault(group, {})[name] = round(value, 2)
            print(f"{group:<9}{name:<66}{value:>9.1f}", flush=True)

    record("any", [("--help, ms", milliseconds(3 * options.runs, "--help"))])
    for database in options.db or DATABASES:
        with benches(database) as fresh:
            for jobs in sorted({SMALL, options.jobs}):
                record(database, commands(fresh, jobs, options.runs))
            record(database, idle_worker(fresh, options.idle))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
