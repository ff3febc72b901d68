"""The hosts of a run, each with a `workhorse run`. On a server, each has a proxy of its own to the database."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

SIZE = 4
# Two slots' workers can run anything. The other two have to step over jobs, which is another way to claim.
IGNORANT_SLOT, CHOOSY_SLOT = 2, 3
GROWING_SLOT = 0  # It has no options, and so `processes = "auto"`.
_ROOT = Path(__file__).parents[2]


class Member:
    """A slot, the supervisor that fills it now, and all workers that it has had."""

    def __init__(self, slot, url, port, folder, flags, *, is_remote):
        self._slot, self._folder, self.is_remote = slot, folder, is_remote
        self.proxy = Proxy(port).__enter__() if port else None
        self._env = {
            "CHAOS_URL": self.proxy.url_for(url) if self.proxy else url,
            "CHAOS_FOLDER": str(folder),
            "CHAOS_SLOT": str(slot),
            "CHAOS_FLAGS": " ".join([*flags, *["on-another-host"] * is_remote]),
            "PYTHONPATH": str(_ROOT),
        }
        self.replacing = threading.Lock()
        self.supervisor = None
        self.killed_at = {}
        self.exits = []  # Of processes that ended by themselves, or badly.

    def start(self):
        words = ["run", "--app", "tests.chaos.deployed:app", "--log-level", "warning"]
        words += ["--processes", "1"] * (self._slot != GROWING_SLOT)
        words += ["--queue", "-,serial-*,wide-0,ordered-0,mix-serial"] * (self._slot == CHOOSY_SLOT)
        with (self._folder / f"slot-{self._slot}.log").open("ab") as log:
            self.supervisor = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.supervisor", *words],
                cwd=self._folder,
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _registered(self):
        """Each worker makes a file as it starts, which names its pid, its supervisor's, and its start time."""
        names = (file.stem.split("-") for file in self._folder.glob(f"{self._slot}-*.worker"))
        return [(int(pid), int(parent), float(started_at)) for _, pid, parent, started_at in names]

    def pids(self, supervisor=None):
        return {pid for pid, parent, _ in self._registered() if supervisor is None or parent == supervisor.pid}

    def workers(self):
        """Those that are alive, whether or not their supervisor is."""
        found = []
        for pid, _, started_at in self._registered():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if abs(process.create_time() - started_at) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill_worker(self, process):
        self.killed_at.setdefault(process.pid, time.monotonic())
        send(process, signal.SIGKILL)

    def _kill(self, *, workers_too):
        if self.supervisor:
            self.supervisor.kill()
            for process in self.workers() if workers_too else ():
                self.kill_worker(process)
            self.supervisor.wait()

    def replace(self, *, workers_too):
        """Without `workers_too`, they finish their jobs beside those of the next supervisor."""
        with self.replacing:
            self._kill(workers_too=workers_too)
            self.start()

    def soft_restart(self):
        """Returns False if the supervisor has started no worker yet, since the signal might then end it."""
        with self.replacing:
            if is_up := bool(self.pids(self.supervisor)):
                self.supervisor.send_signal(signal.SIGUSR1)
            return is_up

    def revive(self, has_worked):
        """As an init system would. A run may refuse to start in an outage, but must never end once it has worked."""
        with self.replacing:
            if (status := self.supervisor.poll()) is not None:
                if any(map(has_worked, self.pids(self.supervisor))):
                    self.exits.append(f"supervisor {self.supervisor.pid} ended by itself, with status {status}")
                self.start()

    def await_exit(self, timeout, has_worked):
        """Call it after TERM."""
        try:
            if status := self.supervisor.wait(timeout):
                self.exits.append(f"supervisor {self.supervisor.pid} answered TERM with status {status}")
            wait_until(lambda: not self.workers(), timeout)
        except (subprocess.TimeoutExpired, AssertionError):
            self.exits.append(f"slot {self._slot} did not stop within {timeout} s of TERM: {self.workers()}")
        for pid in filter(has_worked, self.pids() - self.killed_at.keys()):
            if not (self._folder / f"{pid}.stopped").exists():
                self.exits.append(f"worker {pid} was not killed, and yet did not stop in order")

    def close(self):
        self._kill(workers_too=True)
        if self.proxy:
            self.proxy.__exit__()


def send(process, number):
    with contextlib.suppress(psutil.NoSuchProcess):  # A worker may leave at any time.
        process.send_signal(number)
