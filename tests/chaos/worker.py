"""One worker process: `python -m tests.chaos.worker FOLDER SLOT [FLAG ...]`, with the URL in CHAOS_URL."""

import logging
import os
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import true

from workhorse.store.jobs import transitions
from workhorse.store.queues.sweep import Sweep
from workhorse.store.workers.host_threads import HostThread
from workhorse.worker import leftovers
from workhorse.worker.attempt import Attempt

_PULSE = 0.05


def note_freezes(folder):
    """Write down when this process could not run, as when a job holds the GIL or the machine is crowded."""
    with (folder / f"{os.getpid()}.freezes").open("w", buffering=1) as file:
        now = time.monotonic()
        while True:
            due = now + _PULSE
            time.sleep(_PULSE)
            if (now := time.monotonic()) > due + _PULSE:
                print(due, now, file=file)


def main(folder, slot, *flags):
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("shop").setLevel(logging.INFO)
    threading.Thread(target=note_freezes, args=(Path(folder),), daemon=True).start()
    patch.object(Sweep, "nudge_forgotten", lambda self: None).start()  # It would hide a queue that was forgotten.
    if "--broken-fence" in flags:
        patch.object(transitions, "_fence", lambda *_: true()).start()
        patch.object(Attempt, "lose_claim", lambda self: None).start()  # It would stop most jobs before their commit.
    if "--on-another-host" in flags:
        patch.object(HostThread, "current", lambda: None).start()
    os.environ.update(CHAOS_FOLDER=folder, CHAOS_SLOT=slot, CHAOS_WORKER_PID=str(os.getpid()))
    from tests.chaos.deployed import CHOOSY_SLOT, app

    leftovers.set_imports_aside()  # As `workhorse run` does.
    queues = [None, "serial-*", "wide-0", "ordered-0"] if int(slot) == CHOOSY_SLOT else None
    return 0 if app.worker(queues=queues).run() else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
