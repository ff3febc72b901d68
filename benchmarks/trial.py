"""One measurement on an empty database: fill it, drain it with `workhorse run`, and read the times that it stored."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from sqlalchemy import func, select

from benchmarks.application import OPTIONS_VARIABLE, application
from workhorse.model.states import SUCCEEDED
from workhorse.tables import schema

ROOT = Path(__file__).resolve().parent.parent
WORKHORSE = Path(sys.executable).with_name("workhorse")
# About a second of no-ops.
BASE_JOBS = {"sqlite": 16_000, "mysql": 6_000, "postgresql": 14_000}
QUIET = ("--log-level", "warning")

_BATCH = 20_000
job = schema.jobs.c


class Trial:
    def __init__(self, url, scale, folder):
        self.url, self.scale, self.folder = url, scale, Path(folder)
        self.app, self._options = application(url), {}

    def scaled(self, size):
        return max(1, round(size * self.scale))

    def jobs(self, share=1):
        """The number of jobs that take about a second, times the scale, at this share of the base rate."""
        return self.scaled(share * BASE_JOBS[self.app.engine.dialect.name])

    def declare(self, **options):
        """Give these options to the application, here and in the worker."""
        self.app.close()
        self.app, self._options = application(self.url, **options), options

    def fill(self, count, name="noop", **options):
        enqueuer = self.app.find_job(name).options(**options)
        for done in range(0, count, _BATCH):
            enqueuer.enqueue_many([{}] * min(_BATCH, count - done))
        return count

    def spread(self, count, prefix, queues, **options):
        """Enqueue about `count` no-ops, equally many and at least one in each queue, and return their number."""
        with self.app.engine.begin() as connection:
            return sum(
                self.fill(max(1, count // queues), queue=f"{prefix}-{number}", session=connection, **options)
                for number in range(queues)
            )

    @contextlib.contextmanager
    def worker(self, *flags):
        """Yield a running `workhorse run`, whose output goes to a file. Leaving the block kills it."""
        command = [WORKHORSE, "run", "--app", "benchmarks.application:app", "--db", self.url, *flags]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), OPTIONS_VARIABLE: json.dumps(self._options)}
        with (
            open(self.folder / "output", "w") as output,
            subprocess.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=output) as process,
        ):
            try:
                yield process
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):  # The supervisor goes first, and then its workers.
                    for one in (psutil.Process(process.pid), *psutil.Process(process.pid).children()):
                        one.kill()

    def drain(self, *flags):
        with self.worker("--drain", *flags) as process:
            if process.wait():
                self.fail(f"workhorse run exited with {process.returncode}")

    def rate(self, count, *flags, log=QUIET, state=SUCCEEDED):
        """Drain, and return the jobs a second from the first one's start to the last one's end."""
        self.drain(*log, *flags)
        times = select(func.count(), func.min(job.started_at), func.max(job.finished_at))
        done, first, last = self.read(times.where(job.phase == state))
        if done != count:
            self.fail(f"{done:,} jobs {state}, not {count:,}")
        return count / (last - first) * 1e6

    def read(self, query):
        with self.app.engine.connect() as connection:
            return connection.execute(query).one()

    def output(self):
        return (self.folder / "output").read_text()

    def fail(self, reason):
        raise SystemExit(f"{reason}. The worker's output ends:\n{self.output()[-3_000:]}")


def calls_a_second(function, count, threads):
    """Call `function` with each number below `count`, shared out among the threads, and return the total rate."""

    def call_share(first):
        for number in range(first, count, threads):
            function(number)

    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(call_share, range(threads)))
    return count / (time.perf_counter() - began)


def take(fresh, scale, measure):
    """Return what `measure` gives for a `Trial` on a new database. `fresh` comes from `harness.benches`."""
    with fresh() as bench, tempfile.TemporaryDirectory(prefix="workhorse-bench-") as folder:
        trial = Trial(bench.url, scale, folder)
        try:
            return measure(trial)
        finally:
            trial.app.close()
