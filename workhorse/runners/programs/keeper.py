"""A small process that waits for the end of a supervised worker, however that comes, and then ends its session.

The keeper has a copy of the worker's presence lock, so nobody retries a job while a program of that job still runs.
It needs no supervisor for this, since that may have been killed together with the worker.
"""

import contextlib
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable

from workhorse.db import forks
from workhorse.runners.programs.guard import hurried_grace
from workhorse.runners.programs.line import python_running

# A plain shell costs next to nothing. It takes the sweep's command from its environment, so that whoever kills all
# processes named "workhorse" or "python" spares it. If Python was deleted with an old release, the shell still ends
# the worker's process group.
_SCRIPT = 'trap "" HUP INT QUIT TERM TSTP USR1 USR2; read ended; (eval "exec $SWEEP") || kill -s KILL -- "-$PPID"'
_LOOK_EVERY = 0.25  # Seconds


class Keeper:
    """Use it only in a process that leads a session. `presence` returns the descriptor of the presence lock.

    The keeper also holds the descriptor `line`, so that the supervisor sees its end only once the programs are gone.
    """

    def __init__(self, presence: Callable[[], int | None], dead_after: float, line: int) -> None:
        self._presence, self._line = presence, line
        sweep = python_running("workhorse.runners.programs.sweep")
        self._sweep = shlex.join([*sweep, str(os.getpid()), str(hurried_grace(dead_after))])
        self._process: subprocess.Popen[bytes] | None = None
        self._lock_file: tuple[int, int] | None = None

    def start(self) -> None:
        # Nothing is ever written to this pipe. The keeper's `read` returns when the worker's end closes at its death.
        self._input, held_until_death = os.pipe()
        forks.keep_from_children(held_until_death)
        self._renew()
        threading.Thread(target=self._keep_renewing, name="workhorse-keeper", daemon=True).start()

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY)
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        """Replaces a keeper that was killed, or whose lock is that of a lost connection."""
        presence, old = self._presence(), self._process
        lock_file = None if presence is None else (presence, os.fstat(presence).st_ino)
        if old and old.poll() is None and lock_file == self._lock_file:
            return
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "keeper"],
            env=os.environ | {"SWEEP": self._sweep},
            stdin=self._input,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=os.sep,
            process_group=0,  # A kill of the worker's process group spares it.
            pass_fds=[self._line] if presence is None else [self._line, presence],
        )
        self._lock_file = lock_file
        if old:
            old.kill()
            old.wait()
