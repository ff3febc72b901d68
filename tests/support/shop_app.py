"""The application that the fault tests run, in their own process and in real workers."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from tests.support.tables import entries, write
from workhorse import Workhorse, current_job
from workhorse.core.claim import Claimer
from workhorse.core.liveness.host_threads import HostThread

DEAD_AFTER = 2


def build(url, folder, **options):
    """Jobs leave a line in `folder`/record when they begin and end, and can wait for a file there."""
    folder = Path(folder)
    app = Workhorse(url, **{"dead_after": DEAD_AFTER, "polling_interval": 0.1, "retry_delay": 0.01, **options})

    def record(event):
        job = current_job()
        with (folder / "record").open("a") as file:
            file.write(f"{event} {job.id} {job.queue} {os.getpid()}\n")

    def leave_a_child_behind():
        if os.fork() == 0:
            (folder / "child").write_text(str(os.getpid()))
            time.sleep(60)
            os._exit(0)

    @app.job
    def work(number: int = 0, gate: bool = False, writes: bool = False, fails: bool = False, fork: bool = False):
        if fork:
            leave_a_child_behind()
        record("begin")
        while gate and not (folder / "gate").exists() and not (folder / f"gate-{os.getpid()}").exists():
            time.sleep(0.01)
        if writes:
            write(current_job().session, number or os.getpid())
        record("end")
        if fails:
            raise RuntimeError("as ordered")

    @app.job
    async def awaiting(number: int = 0, forever: bool = False):
        record("begin")
        try:
            await asyncio.sleep(3_600 if forever else 0)
        finally:
            record("end")

    @app.job
    async def ticking():
        record("begin")
        try:
            while not (folder / "gate").exists():
                record("tick")
                await asyncio.sleep(0.02)
        finally:
            record("end")

    def wait_for_the_gate():
        while not (folder / "gate").exists():
            time.sleep(0.01)

    @app.job
    def hog(what: str):
        """Holds on to something that its worker needs, until the gate opens."""
        if what == "gil in turns":
            record("begin")
            for _ in range(8):
                ctypes.PyDLL(None).sleep(1)
        elif what == "gil":
            record("begin")
            ctypes.PyDLL(None).system(b"until [ -e gate ] || ! kill -0 $PPID; do sleep 0.05; done")
        else:
            write(current_job().session, 1) if what == "write lock" else current_job().session.connection()
            record("begin")
            wait_for_the_gate()

    @app.job(retries=1)
    def increment_and_fork():
        current_job().session.execute(entries.update().values(number=entries.c.number + 1))
        if current_job().attempt == 1:
            leave_a_child_behind()
            time.sleep(60)

    def write_around_a_fork(ending):
        write(current_job().session, 1)
        if (child := os.fork()) == 0:
            if ending == "raise":
                raise RuntimeError("in the child")
            return sys.exit(3) if ending == "exit" else None
        write(current_job().session, 10 + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    @app.job
    def forking(ending: str):
        write_around_a_fork(ending)

    @app.job
    async def forking_coroutine(ending: str):
        write_around_a_fork(ending)

    @app.job
    def terminate_children():
        for _ in range(20):  # At once, so that some get the signal while they are still being set up.
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM

    @app.job
    async def block_the_loop():
        record("begin")
        wait_for_the_gate()

    return app


def from_environment():
    """For a worker process. Faults that must strike at an exact place are patched in here."""
    url, fault = os.environ["SHOP_URL"], os.environ.get("SHOP_FAULT")
    if fault == "on another host":
        HostThread.current = lambda: None
    elif fault == "small pool":
        from sqlalchemy import create_engine

        url = create_engine(url, pool_size=1, max_overflow=0)
    elif fault == "stop in exchange":
        claim = Claimer.claim

        def claim_and_stop(*args, **kwargs):
            claims = claim(*args, **kwargs)
            if claims:
                signal.raise_signal(signal.SIGSTOP)
            return claims

        Claimer.claim = claim_and_stop
    elif fault == "stop in commit":
        from sqlalchemy import event
        from sqlalchemy.orm import Session

        event.listen(Session, "before_commit", lambda session: signal.raise_signal(signal.SIGSTOP), once=True)
    elif fault and fault.startswith("clock"):
        import time_machine

        time_machine.travel(time.time() + float(fault.split()[1])).start()
    app = build(url, ".", abandon_after=os.environ.get("SHOP_ABANDON_AFTER"))
    if "SHOP_COMMAND" in os.environ:
        ticking = 'until [ -e gate ]; do echo "tick $WORKHORSE_JOB_ID None $$" >> record; sleep 0.02; done'
        app.command("backup", ticking, cron="0 0 1 1 *", retries=1)
    if "SHOP_SCHEDULE" in os.environ:
        app.schedule("tick", "work", cron="* * * * * *", catch_up="run", max_catch_up=100, overlap="allow")
    return app
