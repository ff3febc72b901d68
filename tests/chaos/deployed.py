"""The application that `workhorse run` loads. Processes for jobs import this too, so the environment sets it up."""

import logging
import os
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import psutil
from sqlalchemy import true

from tests.chaos import application
from tests.chaos.crew import IGNORANT_SLOT
from workhorse.core import transitions
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.liveness.host_threads import HostThread
from workhorse.core.queues.sweep import Sweep

_SLOTS_WITHOUT_HOOKS = (0, 3)
_PULSE = 0.05

folder, slot, pid = Path(os.environ["CHAOS_FOLDER"]), int(os.environ["CHAOS_SLOT"]), os.getpid()
is_worker = "work" in sys.argv and "CHAOS_WORKER_PID" not in os.environ


def note_freezes():
    """Write down when this process could not run, as when a job holds the GIL or the machine is crowded."""
    with (folder / f"{pid}.freezes").open("w", buffering=1) as file:
        now = time.monotonic()
        while True:
            due = now + _PULSE
            time.sleep(_PULSE)
            if (now := time.monotonic()) > due + _PULSE:
                print(due, now, file=file)


def become_a_worker(flags):
    if any(folder.glob(f"*-{pid}-*.worker")):
        raise OSError("an earlier worker had this pid, and the record knows workers by their pids")
    (folder / f"{slot}-{pid}-{os.getppid()}-{psutil.Process().create_time()}.worker").touch()
    os.environ["CHAOS_WORKER_PID"] = str(pid)
    threading.Thread(target=note_freezes, daemon=True).start()
    patch.object(Sweep, "nudge_forgotten", lambda self: None).start()  # It would hide a queue that was forgotten.
    if "broken-fence" in flags:
        patch.object(transitions, "_fence", lambda *_: true()).start()
        patch.object(Attempt, "lose_claim", lambda self: None).start()  # It would stop most jobs before their commit.
    if "on-another-host" in flags:
        patch.object(HostThread, "current", lambda: None).start()


if is_worker:
    become_a_worker(os.environ["CHAOS_FLAGS"].split())
logging.getLogger("shop").setLevel(logging.INFO)
app = application.build(
    os.environ["CHAOS_URL"], folder, knows_rare=slot != IGNORANT_SLOT, has_hooks=slot not in _SLOTS_WITHOUT_HOOKS
)


@app.around_worker
def note_an_orderly_stop():
    yield
    if is_worker:
        (folder / f"{pid}.stopped").touch()


@app.job(process=True, result=True, retries=application.RETRIES)
def process(**given):
    return app.find_job("work")(**given)
