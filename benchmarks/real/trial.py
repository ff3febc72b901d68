"""One measurement: fill a system with jobs of one shape, start it with its own command, and time the jobs' ends."""

import array
import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import psycopg
import redis

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 120  # Seconds


class Figures(NamedTuple):
    jobs_per_s: float
    mb: float  # The PSS of all its processes, at the end of the drain.
    own_cpu_us: float  # For each job, in the system's processes
    server_cpu_us: float  # and in PostgreSQL and Redis.


def drain(python, module, command, shape, count, postgres, redis_server, untimed=0):
    """`module` has `fill(count)`. `command` is the worker's, and its program is looked for beside `python`.

    The first `untimed` of the jobs are left out, for a system that starts processes as the jobs come.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="workhorse-bench-")))
        url = postgres.create_database("bench")
        stack.callback(postgres.drop_database, "bench")
        with psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as connection:
            connection.execute("CREATE TABLE receipts (id serial PRIMARY KEY, order_id integer NOT NULL)")
        redis.from_url(redis_server.url).flushall()
        settings = {"BENCH_SHAPE": shape, "BENCH_POSTGRES": url, "BENCH_REDIS": redis_server.url}
        environment = os.environ | settings | {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        subprocess.run(
            [python, "-c", f"import {module}; {module}.fill({count})"], cwd=folder, env=environment, check=True
        )
        program, *arguments = command
        with open(folder / "log", "w") as log:
            worker = psutil.Popen(
                [Path(python).with_name(program), *arguments], cwd=folder, env=environment, stdout=log, stderr=log
            )
        stack.callback(_kill, worker)
        return _watch(worker, folder, count, untimed)


def _watch(worker, folder, count, untimed):
    def wait_for(ended):
        deadline = time.monotonic() + PATIENCE
        while (folder / "ends").stat().st_size < 8 * ended:
            if time.monotonic() > deadline or worker.poll() is not None:
                raise RuntimeError(f"it did not finish:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.02)

    def cpu():
        own = _cpu_seconds(_family(worker))
        return own, _cpu_seconds(psutil.Process().children(recursive=True)) - own

    wait_for(untimed + 1)
    before = cpu()
    wait_for(count)
    own, server = ((now - then) / (count - untimed) * 1e6 for now, then in zip(cpu(), before, strict=True))
    memory = 0
    for process in _family(worker):
        with contextlib.suppress(psutil.Error):
            memory += process.memory_full_info().pss
    ends = sorted(array.array("d", (folder / "ends").read_bytes()))[untimed:]
    return Figures((count - untimed - 1) / (max(ends) - min(ends)), memory / 2**20, own, server)


def _family(process):
    return [process, *process.children(recursive=True)]


def _cpu_seconds(processes):
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _kill(worker):
    for process in _family(worker) if worker.poll() is None else ():
        with contextlib.suppress(psutil.Error):
            process.kill()
    worker.wait()
