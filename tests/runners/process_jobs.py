"""An application whose jobs run in processes. Its database is bound by the tests, and so unknown to an import."""

import asyncio
import contextvars
import ctypes
import logging
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.orm import Session, scoped_session

from workhorse import Fail, JobCancelled, Snooze, Workhorse, current_job

app = Workhorse(polling_interval=0.05, dead_after=2, retry_delay=0, shutdown_timeout=20)
log = logging.getLogger("shop")
tenant = contextvars.ContextVar("tenant", default=None)
shared = {}
errors = []


@app.around_worker
async def client():
    shared["loop"] = asyncio.get_running_loop()
    yield
    if folder := shared.get("flush_to"):
        Path(folder, "flushed").touch()


@app.around_job
def scope(job):
    tenant.set(job.meta.get("tenant"))
    yield
    if job.meta.get("dies_after_commit"):
        os._exit(9)


@app.on_exception
def keep(error, job):
    errors.append(error)


@app.job
def follow_up(): ...


@app.job(process=True, result=True)
def pay(fails: bool = False) -> dict:
    job = current_job()
    job.session.execute(text("INSERT INTO payments VALUES (:id)"), {"id": job.id})
    follow_up.enqueue()
    log.info("paying %s", job.id)
    for done in range(100):
        job.progress(done + 1, 100)
    if fails:
        raise Fail("declined")
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only the main thread may.
    return {"pid": os.getpid(), "tenant": tenant.get()}


@app.job(process=True, result=True)
async def fetch() -> list:
    current_job().session.execute(text("INSERT INTO payments VALUES (0)"))
    await asyncio.to_thread(int)
    return [threading.current_thread() is threading.main_thread(), shared["loop"] is asyncio.get_running_loop()]


@app.job(process=True, result=True)
class Where:
    def perform(self) -> int:
        return os.getpid()


class Stubborn(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.lock = code, threading.Lock()


@app.job(process=True)
def fail(how: str, folder: str):
    class Local(KeyError): ...

    shared["flush_to"] = folder
    if how == "snooze":
        raise Snooze("1h")
    try:
        raise Local("inner")
    except Local as error:
        raise Stubborn(code=7) from error


class Trail(threading.local):
    def __init__(self):
        self.steps = []


sessions = scoped_session(lambda: Session(app.engine))
local, trail = threading.local(), Trail()
local.mode = "set by the import"


@app.job(process=True)
def litter(how: str, folder: str):
    os.chdir(folder)
    Path("littered").touch()
    os.environ["TENANT"] = "acme"
    del os.environ["PATH"]
    if how == "return":
        return
    local.mode = local.user = "acme"
    trail.steps.append("paid")
    sessions.execute(text("INSERT INTO payments VALUES (1)"))
    if how == "keep":
        shared["session"] = sessions()
    raise {"snooze": Snooze("1h"), "exit": SystemExit(1)}.get(how, ValueError())


@app.job(process=True, result=True)
def surroundings() -> list:
    sessions.commit()
    return [os.getpid(), os.getcwd(), os.getenv("TENANT"), os.getenv("PATH"), dict(vars(local)), trail.steps]


@app.job(process=True)
def pause_in_c(folder: str):
    Path(folder, "pids.new").write_text(str(os.getpid()))
    Path(folder, "pids.new").rename(Path(folder, "pids"))
    ctypes.PyDLL(None).sleep(60)  # It keeps the GIL, and any signal that this thread handles ends it.


@app.job(process=True, retries=1, retry_on=KeyError)
def crash(how: str, folder: str):
    if current_job().attempt == 1:
        Path(folder, how).write_text(str(subprocess.Popen(["sleep", "60"], start_new_session=True).pid))
        {"segfault": lambda: ctypes.string_at(0), "exit": lambda: os._exit(3)}[how]()


@app.job(process=True)
def hang(how: str, folder: str):
    helper = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 60" if how == "in C" else "sleep 60"])
    Path(folder, "pids.new").write_text(f"{os.getpid()} {helper.pid}")
    Path(folder, "pids.new").rename(Path(folder, "pids"))
    try:
        if how == "in C":
            libc = ctypes.PyDLL(None)  # It keeps the GIL.
            libc.system(b"sleep 60")
        elif how == "in SQL":
            slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
            sleeps = {"postgresql": "SELECT pg_sleep(60)", "sqlite": slow}
            current_job().session.execute(text("INSERT INTO payments VALUES (1)"))
            current_job().session.execute(text(sleeps.get(app.engine.name, "SELECT sleep(60)")))
        while not current_job().is_stopping:
            time.sleep(0.01)
    except JobCancelled as error:
        log.warning("got %s", type(error).__name__)
        raise


@app.job(process=True)
async def hang_async(busy: bool):
    while busy:
        pass
    await asyncio.sleep(60)
