"""The silence run: work stops in one way at a time, and Workhorse must say so, once, and say when it is over.

Each way is a generator. It stops the work and yields. It is then sent the problem that `check` named first, and does
what the remedy of that problem says.
"""

import contextlib
import errno
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import NullPool, create_engine

from tests.chaos.silence_stage import ACCOUNT, PASSWORD, POOL_SIZE, Stage, why_no_small_disk
from tests.support.waiting import wait_for_state, wait_until

_SERVERS = ("mariadb", "postgres")
_EVERYWHERE = ("sqlite", *_SERVERS)
_LONGEST_WAIT = 150  # Seconds. A missing worker is announced only after a minute, since it may be a restart.

_HOLD_THE_LOCK = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], timeout=30)
connection.execute("BEGIN IMMEDIATE")
print(flush=True)
sys.stdin.read()
"""


def no_worker(stage, rng):
    stage.stop_worker()
    problem = yield
    assert "`workhorse run`" in problem["remedy"]
    stage.start_worker()


def stopped_worker(stage, rng):
    (worker,) = stage.supervisor.workers()
    worker.send_signal(signal.SIGSTOP)
    stage.follow((yield), "workers replace")


def hung_job(stage, rng):
    wait_for_state(stage.app, stage.jobs["hang"].options(queue="billing").enqueue(), "started")
    behind = stage.jobs["sell"].options(queue="billing").enqueue()
    stage.follow((yield), "jobs cancel")
    wait_for_state(stage.app, behind, "succeeded")


def failing_attempts(stage, rng):
    outage = stage.project.write("provider-is-down", "")
    jobs = [stage.jobs["charge"].enqueue() for _ in range(rng.randint(3, 20))]
    stage.follow((yield), "types pause")
    wait_until(lambda: not stage.kinds(), what="the pause to end the problem")
    outage.unlink()
    stage.app.types.resume("charge")
    for job in jobs:
        wait_for_state(stage.app, job, "succeeded")


def crashing_job(stage, rng):
    stage.jobs["crash"].enqueue()
    stage.follow((yield), "jobs cancel")


def waiting_jobs(stage, rng):
    with stage.app.engine.begin() as connection:
        jobs = [stage.jobs["order"].options(session=connection).enqueue() for _ in range(POOL_SIZE)]
    problem = yield
    stage.follow(problem, "types pause")
    stage.follow(problem, "jobs reset")
    wait_for_state(stage.app, jobs[-1], "succeeded")
    stage.app.types.resume("order")
    wait_for_state(stage.app, jobs[0], "succeeded")


def read_only(stage, rng):
    if stage.database == "sqlite":  # A file system cannot be made read-only while a file on it is open for writing.
        stage.stop_worker()
        stage.app.close()
        subprocess.run(["mount", "-o", "remount,ro", stage.disk], check=True)
        yield
        stage.app.close()
        subprocess.run(["mount", "-o", "remount,rw", stage.disk], check=True)
        stage.start_worker()
        return

    def switch(value):
        if stage.database == "postgres":
            stage.as_admin(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            stage.as_admin("SELECT pg_reload_conf()")
        else:
            stage.as_admin(f"SET GLOBAL read_only = {value}")

    switch("ON")
    yield
    switch("OFF")


def no_connections(stage, rng):
    def limit(count):
        if stage.database == "postgres":
            stage.as_admin(f"ALTER ROLE {ACCOUNT} CONNECTION LIMIT {count}")
        else:
            stage.as_admin(f"ALTER USER {ACCOUNT} WITH MAX_USER_CONNECTIONS {count}")

    limit(50)
    workers, engine = stage.sessions(), create_engine(stage.url, poolclass=NullPool)
    with contextlib.ExitStack() as others:
        for _ in range(count := rng.randint(2, 5)):
            others.enter_context(engine.connect())
        limit(count)
        stage.end_sessions(workers)
        problem = yield
        assert "Do not start more workers" in problem["remedy"]
        limit(50)


def full_disk(stage, rng):
    # MariaDB aborts when it cannot store a row that is longer than half a page, and is then simply down.
    with stage.app.engine.begin() as connection:
        for _ in range(30):
            stage.jobs["sell"].options(delay=2, session=connection).enqueue(3_000)
    ballast = stage.disk / "ballast"
    with ballast.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**16))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    ballast.unlink()


def job_holds_the_write_lock(stage, rng):
    job = stage.jobs["hang"].enqueue(writes=True)
    stage.follow((yield), "workers replace")
    wait_for_state(stage.app, job, "failed")
    stage.app.jobs.cancel(job.id)


def outsider_holds_a_lock(stage, rng):
    if stage.database == "sqlite":
        command = [sys.executable, "-I", "-S", "-c", _HOLD_THE_LOCK, stage.url.removeprefix("sqlite:///")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            assert f"`kill -9 {holder.pid}`" in (yield)["remedy"]
            holder.kill()
        return
    with create_engine(stage.url, poolclass=NullPool).connect() as holder:
        if stage.database == "postgres":
            holder.exec_driver_sql("LOCK TABLE workhorse_workers, workhorse_jobs IN EXCLUSIVE MODE")
            stage.as_admin(re.search(r"SELECT pg_terminate_backend\(\d+\)", (yield)["remedy"])[0])
            holder.invalidate()
        else:
            holder.exec_driver_sql("LOCK TABLES workhorse_workers READ, workhorse_jobs READ")
            yield


def database_down(stage, rng):
    stage.server.stop(crash=rng.random() < 0.5)
    yield
    stage.server.start()


def wrong_password(stage, rng):
    def change(password):
        how = "PASSWORD" if stage.database == "postgres" else "IDENTIFIED BY"
        stage.as_admin(f"ALTER USER {ACCOUNT} {how} '{password}'")

    change("another-one")
    stage.end_sessions(stage.sessions())
    yield
    change(PASSWORD)


class Way(NamedTuple):
    stop: Callable
    kind: str  # That of the problem which `check` must name first,
    words: str  # and a pattern for what it must say.
    databases: tuple[str, ...] = _EVERYWHERE
    # On these databases no worker is left to send the alert, and on these it needs a file system of its own.
    only_check_tells: tuple[str, ...] = ()
    needs_a_small_disk: tuple[str, ...] = ()


WAYS = {
    way.stop.__name__: way
    for way in (
        Way(no_worker, "unserved", "no worker is running", only_check_tells=_EVERYWHERE),
        Way(stopped_worker, "worker_stalled", "is stalled", only_check_tells=_EVERYWHERE),
        Way(hung_job, "blocked", "hang"),
        Way(failing_attempts, "retrying", "the provider is down"),
        Way(crashing_job, "crash", "SIGSEGV"),
        Way(waiting_jobs, "deadlock", "wait"),
        Way(read_only, "read_only", "read-only", only_check_tells=("sqlite",), needs_a_small_disk=("sqlite",)),
        Way(no_connections, "no_connections", "no connection left", _SERVERS),
        Way(full_disk, "disk_full", "disk is full", needs_a_small_disk=_EVERYWHERE),
        Way(job_holds_the_write_lock, "write_lock", "hang has held", ("sqlite",)),
        Way(outsider_holds_a_lock, "write_lock", "lock"),
        Way(database_down, "unreachable", "refused", _SERVERS),
        Way(wrong_password, "unreachable", "password", _SERVERS),
    )
}


def silence(database, folder, *, seed, ways=WAYS):
    """Plays those ways that apply to the database, in the seed's order. Yields the name of each and how it went."""
    rng = random.Random(seed)
    names = [name for name in ways if database in WAYS[name].databases]
    rng.shuffle(names)
    on_a_disk = [name for name in names if database in WAYS[name].needs_a_small_disk]
    why_not = on_a_disk and why_no_small_disk()
    with Stage(database, folder) as stage:
        stage.set_up(on_a_small_disk=bool(on_a_disk) and not why_not)
        for name in names:
            yield name, f"left out: {why_not}" if why_not and name in on_a_disk else _play(WAYS[name], stage, rng)


def _play(way, stage, rng):
    before, by_check = len(stage.subjects()), stage.database in way.only_check_tells
    stage.app.engine.dispose()  # An earlier way may have ended the sessions in its pool.
    # They fall due while the work stands still.
    work = [stage.jobs["sell"].options(delay=rng.uniform(2, 3)).enqueue() for _ in range(rng.randint(3, 10))]
    try:
        with contextlib.closing(way.stop(stage, rng)) as steps:
            next(steps)
            began = time.monotonic()
            stage.wait_for_mails(before + 1, by_check=by_check, timeout=_LONGEST_WAIT)
            took = time.monotonic() - began
            problem = stage.check()
            assert problem and problem["kind"] == way.kind, f"`check` names {problem} first"
            assert re.search(way.words, problem["summary"] + problem["cause"]), problem
            assert stage.kinds() == [way.kind], "what merely follows from it is listed too"
            with contextlib.suppress(StopIteration):
                steps.send(problem)
        wait_until(lambda: not stage.kinds(), 60, "the remedy to end it")
        for job in (*work, stage.jobs["sell"].enqueue()):
            wait_for_state(stage.app, job, "succeeded")
        stage.wait_for_mails(before + 2, by_check=by_check, timeout=_LONGEST_WAIT)
        assert stage.check() is None
        alert, end = stage.subjects()[before:]
        assert end.startswith("Resolved") and not alert.startswith("Resolved")
    except (AssertionError, ValueError) as error:
        state = f"problems: {stage.kinds()}; mails: {stage.subjects()[before:]}"
        raise AssertionError(f"{way.stop.__name__}: {error}; {state}") from error
    return f"alerted after {took:.0f} s: {alert}"
