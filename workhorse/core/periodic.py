"""Work that a worker repeats."""

import threading
import time
from collections.abc import Callable, Sequence

from workhorse.core.reporter import Reporter

_RETRY_WITHIN = 1.0  # Seconds


class Periodic:
    """`work` may return the seconds until it wants to run again; else that is `interval`."""

    def __init__(self, name: str, work: Callable[[], float | None], interval: float, *, first_in: float = 0) -> None:
        self.name, self._work, self._interval = name, work, interval
        self.due_at = time.monotonic() + first_in

    def run_if_due(self, reporter: Reporter) -> None:
        if time.monotonic() < self.due_at:
            return
        try:
            pause = self._work()
            reporter.part_worked(self.name)
        except Exception as error:
            reporter.part_failed(self.name, error)
            pause = min(self._interval, _RETRY_WITHIN)
        self.due_at = time.monotonic() + (self._interval if pause is None else pause)


def repeat(tasks: Sequence[Periodic], reporter: Reporter, ended: threading.Event) -> threading.Thread:
    """Starts a thread for these tasks. They wait for each other, and for no others."""

    def serve() -> None:
        while not ended.wait(min(task.due_at for task in tasks) - time.monotonic()):
            for task in tasks:
                task.run_if_due(reporter)

    thread = threading.Thread(target=serve, name=f"workhorse-{tasks[0].name}", daemon=True)
    thread.start()
    return thread
