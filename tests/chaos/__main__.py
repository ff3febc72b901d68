"""`make chaos`, `make calm` and `make silence`, or `python -m tests.chaos calm --db postgres --seed 7`."""

import argparse
import logging
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos import checker
from tests.chaos.run import SERVERS, calm, chaos
from tests.chaos.silence import WAYS, silence

_SHOWN = 5


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    runs = parser.add_subparsers(dest="run", required=True)
    add_run(runs, "calm", "Run real workers with no fault.", jobs=20_000)
    stormy = add_run(runs, "chaos", "Run real workers under random faults.", jobs=100_000)
    stormy.add_argument("--faults", type=at_least(0), default=200, help="default: %(default)s")
    silent = add_run(runs, "silence", "Stop the work in one way at a time, and expect to be told.")
    silent.add_argument("--way", action="append", choices=WAYS, help="may be repeated (default: all)")
    options = parser.parse_args()
    databases = options.db or list(SERVERS)
    for database in databases:
        if reason := SERVERS[database] and SERVERS[database].missing():
            parser.error(f"cannot run on {database}: {reason}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended too.
    logging.getLogger("workhorse").setLevel(logging.ERROR)  # This process meets the outages too.
    run = is_told if options.run == "silence" else passes
    passed = [run(database, seed, options) for seed in options.seed or [1] for database in databases]
    return 0 if all(passed) else 1


def add_run(runs, name, description, *, jobs=None):
    parser = runs.add_parser(name, help=description, description=description)
    parser.add_argument("--db", action="append", choices=SERVERS, help="may be repeated (default: all)")
    parser.add_argument("--seed", action="append", type=int, help="may be repeated (default: 1)")
    if jobs:
        parser.add_argument("--jobs", type=at_least(1), default=jobs, help="default: %(default)s")
    return parser


def at_least(lowest):
    def number(text):
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return number


def is_told(database, seed, options):
    folder, began = Path(tempfile.mkdtemp(prefix="workhorse-silence-")), time.monotonic()
    print(f"{database}, seed {seed}: running in {folder}", flush=True)
    try:
        for way, outcome in silence(database, folder, seed=seed, ways=options.way or WAYS):
            print(f"  {way}: {outcome}", flush=True)
    except AssertionError as error:
        print(f"  {error}\n  FAILED, and its logs are kept", flush=True)
        return False
    print(f"  passed ({time.monotonic() - began:.0f} s)", flush=True)
    shutil.rmtree(folder)
    return True


def passes(database, seed, options):
    folder, began = Path(tempfile.mkdtemp(prefix=f"workhorse-{options.run}-")), time.monotonic()
    print(f"{database}, seed {seed}: running in {folder}", flush=True)
    if options.run == "calm":
        record = calm(database, folder, seed=seed, jobs=options.jobs)
        reported = listed(Counter(report.kind for report in record.reports))
        circumstances = f"{len(record.orders)} enqueues in open transactions; problems seen: {reported}"
    else:
        record, hits = chaos(database, folder, seed=seed, jobs=options.jobs, faults=options.faults)
        circumstances = f"{hits.total()} faults: {listed(hits)}"
    broken = checker.violations(record)
    interrupted = Counter(
        one.error_type or one.outcome for one in record.endings.values() if one.outcome != "succeeded"
    )
    print(f"  {len(record.rows):,} jobs: {listed(Counter(row.phase for row in record.rows.values()))}")
    print(f"  {len(record.runs):,} runs and {len(record.writes):,} writes; attempts ended by {listed(interrupted)}")
    mix = record.mix
    print(f"  {len(mix.receipts):,} mixed enqueues, {len(mix.batches):,} batches and {len(mix.runs):,} runs")
    print(f"  operators' verbs that had an effect: {listed(+mix.effects)}")
    print(f"  workers in each slot: {', '.join(str(len(pids)) for pids in record.workers)}")
    print(f"  {circumstances}")
    for guarantee, findings in broken.items():
        print(f"  BROKEN: {guarantee} ({len(findings):,})", *findings[:_SHOWN], sep="\n    ")
    verdict = "FAILED, and its journals and logs are kept" if broken else "passed"
    print(f"  {verdict} ({time.monotonic() - began:.0f} s)", flush=True)
    if not broken:
        shutil.rmtree(folder)
    return not broken


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"


if __name__ == "__main__":
    sys.exit(main())
