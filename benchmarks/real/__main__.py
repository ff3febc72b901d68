"""Measure Workhorse on PostgreSQL beside the queues on Redis, each with its own command and its default settings.

PostgreSQL runs with fsync, and Redis without. `make peers` installs the peers.
"""

import argparse
import json
import os
import platform
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import note
from benchmarks.real.trial import ROOT, Figures, drain
from benchmarks.report import markdown, number
from tests.support.servers import Postgres, Redis

OURS, BARE = "workhorse", "bare"
COMMANDS = {
    OURS: "workhorse run --app {module}:app",
    "celery": "celery -A {module} worker --loglevel=INFO",
    "dramatiq": "dramatiq {module}",
    "taskiq": "taskiq worker {module}:broker",
    BARE: "python -m {module}",
}
# Of the async queues on Redis, Taskiq drained several times as fast as SAQ and streaQ.
PEERS = ("celery", "dramatiq", "taskiq")

# A title, and the jobs a second that each system about reaches. That only decides how many jobs it gets.
SHAPES = {
    "insert": ("Logs a line and inserts a row", {OURS: 1_800, "celery": 800, "dramatiq": 1_200, BARE: 3_000}),
    "session": ("The same through `current_job().session`", {OURS: 1_800}),
    "compute": ("Computes for 2 ms", {OURS: 850, "celery": 550, "dramatiq": 800, BARE: 1_000}),
    "fail": ("Raises", {OURS: 3_500, "celery": 500, "dramatiq": 2_400}),
    "noop": ("Does nothing", {OURS: 17_000, "celery": 1_700, "dramatiq": 4_000}),
    "async": ("Does nothing, async", {OURS: 15_000, "taskiq": 7_000}),
    "wait": ("Waits for 0.1 s", {OURS: 50, "celery": 10, "dramatiq": 80}),
}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.real", description=__doc__)
    for flag, choices in (("--shape", SHAPES), ("--only", COMMANDS)):
        parser.add_argument(flag, choices=choices, nargs="+", action="extend", help="default: all")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--seconds", type=float, default=8, help="about how long each drain lasts (default: 8)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians there")
    parser.add_argument("--peers-python", type=Path, default=ROOT / ".venv-peers/bin/python")
    return parser.parse_args()


def measure(arguments):
    """The systems take turns within each run, so that a busy spell of the machine hits them all."""
    samples = defaultdict(list)
    with Postgres(durable=True) as postgres, Redis() as redis:
        for _ in range(arguments.runs):
            for shape in arguments.shape or SHAPES:
                for system, pace in SHAPES[shape][1].items():
                    if system not in (arguments.only or COMMANDS):
                        continue
                    python = sys.executable if system in (OURS, BARE) else arguments.peers_python.absolute()
                    module, count = f"benchmarks.real.on_{system}", round(pace * arguments.seconds)
                    command = COMMANDS[system].format(module=module).split()
                    figures = drain(python, module, command, shape, count, postgres, redis)
                    note(f"{shape} {system}: " + ", ".join(f"{k} {v:,.0f}" for k, v in figures._asdict().items()))
                    samples[shape, system].append(figures)
    return {key: Figures(*map(statistics.median, zip(*runs, strict=True))) for key, runs in samples.items()}


def table(medians):
    def row(shape):
        rates = {system: figures.jobs_per_s for (of, system), figures in medians.items() if of == shape}
        best = max((rates.get(peer, 0) for peer in PEERS), default=0)
        ratio = f"{rates[OURS] / best:.2f}" if best and OURS in rates else ""
        return SHAPES[shape][0], *(number(rates[system]) if system in rates else "" for system in systems), ratio

    systems = [system for system in COMMANDS if any(system == measured for _, measured in medians)]
    rows = [row(shape) for shape in dict.fromkeys(shape for shape, _ in medians)]
    memory = [number(medians[key].mb) if (key := ("insert", system)) in medians else "" for system in systems]
    return markdown(("Jobs a second", *systems, "Against the best peer"), [*rows, ("MB while inserting", *memory, "")])


def main():
    arguments = parse_arguments()
    medians = measure(arguments)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"\nMedian of {arguments.runs}; {machine}\n")
    print(table(medians))
    if arguments.json:
        rows = [{"shape": shape, "system": system, **one._asdict()} for (shape, system), one in medians.items()]
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


main()
