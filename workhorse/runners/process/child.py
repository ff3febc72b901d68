"""A child process under its guard, as its worker sees it."""

import contextlib
import os
import re
import signal
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from workhorse.model.scratch_files import scratch_file
from workhorse.runners.process.messages import DUMP_STACK
from workhorse.runners.programs.guard import GRACE, signal_name
from workhorse.runners.programs.guarded import MARK, GuardProcess, new_line
from workhorse.runners.programs.line import python_running, readable

Frames = list[tuple[str, int, str]]

_LOOK_EVERY_MS = 50
_WAIT_FOR_STACK = 0.3  # Seconds
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Child:
    def __init__(self, presence: int | None, folder: str | None, hurried_grace: float) -> None:
        self.pid = 0
        self.jobs: list[str] = []
        self.circumstances: object = None
        self.idle_since = 0.0
        self.jobs_done = 0
        self.stacks: SimpleQueue[Frames] = SimpleQueue()
        self._asking = threading.Lock()
        self._is_dismissed = self._is_closed = False
        with contextlib.ExitStack() as stack:
            # Python writes the child's stack here when it crashes, and on request.
            self._dump = stack.enter_context(scratch_file())
            self.line, theirs = new_line()
            stack.callback(self.line.close)
            with theirs:
                descriptors = [theirs.fileno(), self._dump.fileno()]
                self.guard = stack.enter_context(GuardProcess(presence, None, descriptors))
            self._resources = stack.pop_all()
        argv = [*python_running("workhorse.supervisor.job_process"), *map(str, descriptors)]
        env = {**os.environ, MARK: self.guard.mark}
        self._request = {"argv": argv, "cwd": folder, "env": env, "grace": hurried_grace, "descriptors": descriptors}

    def launch(self) -> bool:
        """Waits a moment for the guard, and has it start the child. Returns False if that is still to do."""
        if has_spoken := self.guard.has_message():
            self.guard.is_ready()
            self.guard.channel.send(self._request)
        return has_spoken

    def receive(self) -> list[Any] | None:
        """Waits a moment for a message, and returns an empty one if none comes. Returns None once the child is gone."""
        line, guard = self.line, self.guard.channel.fileno()
        if line.has_message:
            return line.receive() or []
        ready = readable(guard, *[line.fileno()] * line.is_open, within_ms=_LOOK_EVERY_MS)
        if line.fileno() in ready:
            line.read()
            return line.receive() if line.has_message else []
        return None if ready else []

    @property
    def is_alive(self) -> bool:
        return not readable(self.guard.channel.fileno(), within_ms=0)

    def uses_more_than(self, megabytes: int | None) -> bool:
        with contextlib.suppress(psutil.Error):
            return megabytes is not None and psutil.Process(self.pid).memory_info().rss >> 20 > megabytes
        return False

    def dismiss(self, grace: float = GRACE) -> None:
        """Lets the child run its hooks and leave. It is killed after `grace` seconds."""
        self._is_dismissed = True
        self.line.hang_up()
        self.guard.channel.send(grace)

    def close(self) -> None:
        """Returns once the child and all that it has started are gone."""
        if self._is_closed:
            return
        self._is_closed = True
        if not self._is_dismissed:
            self.dismiss()
        with self._asking, self._resources:
            self.pid = 0
            if self.guard.has_begun:
                self.guard.finish()

    def cause_of_death(self) -> str:
        """Says how the child has ended. The answer is known only after `close`."""
        if (code := self.guard.return_code) is None:
            return "lost its guard, and no job runs without one"
        if code >= 0:
            return f"exited with status {code}"
        why = "perhaps for lack of memory" if -code == signal.SIGKILL else signal.strsignal(-code)
        return f"was killed by {signal_name(-code)} ({why})"

    def take_dump(self) -> str:
        text = os.pread(self._dump.fileno(), 100_000, 0).decode(errors="replace")
        self._dump.truncate(0)
        self._dump.seek(0)  # The child shares this file position with us, so its next dump begins at the start too.
        return text

    def read_stack(self) -> Frames:
        """Returns no frames if the child does not answer, as when it is suspended."""
        with self._asking:
            if not self.pid:
                return []
            self.stacks = SimpleQueue()
            self.line.say("stack")
            with contextlib.suppress(Empty):
                return self.stacks.get(timeout=_WAIT_FOR_STACK)
            with contextlib.suppress(ProcessLookupError):
                # The child did not answer, perhaps because C code holds the GIL. This signal makes `faulthandler` write
                # the stack, which works without the GIL.
                os.kill(self.pid, DUMP_STACK)
            time.sleep(_WAIT_FOR_STACK)
            main_thread = self.take_dump().strip().rpartition("\n\n")[2]
            return [(file, int(line), name) for file, line, name in reversed(_DUMPED_FRAME.findall(main_thread))]
