"""Runs jobs in threads, which are started as needed and never keep the process from exiting.

A thread ends when its job has failed, or has left a connection open. Its local variables, such as a
`scoped_session`, may hold half of that job's work.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from workhorse.core.attempt import leftovers
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.model.settings import MAX_THREADS

log = logging.getLogger("workhorse.worker")

_TRY_AGAIN_IN = 0.05  # Seconds


class ThreadRunner:
    """Only the poller's thread calls its methods. `perform` gives an attempt its outcome."""

    def __init__(
        self,
        perform: Callable[[Attempt], None],
        finished: Callable[[Attempt], None],
        collector: leftovers.Collector,
        crash_record: CrashRecord,
    ) -> None:
        self._crash_record = crash_record
        self._perform, self._finished, self._collector = perform, finished, collector
        self._inbox: SimpleQueue[Attempt | None] = SimpleQueue()
        self._spent: SimpleQueue[None] = SimpleQueue()  # It has an entry for each thread that ended with its job.
        self._threads = 0
        self._has_warned = False
        self._add_thread()

    def start(self, attempts: Sequence[Attempt], busy: int) -> None:
        """Queues the attempts, and adds threads while any waits. `busy` counts all that need a thread, these too."""
        put = self._inbox.put
        for attempt in attempts:
            put(attempt)
        while self._living_threads() < min(busy, MAX_THREADS) and not self._inbox.empty():
            try:
                self._add_thread()
            except RuntimeError as error:  # Waiting here keeps the worker from claiming still more.
                if not self._has_warned:
                    log.warning("jobs wait for a thread, as the system grants only %s: %s", self._threads, error)
                self._has_warned = True
                time.sleep(_TRY_AGAIN_IN)

    def keep_only(self, busy: int) -> None:
        """Ends the threads that have no job."""
        for _ in range(self._living_threads() - busy):
            self._inbox.put(None)
            self._threads -= 1

    def _living_threads(self) -> int:
        while not self._spent.empty():
            self._spent.get()
            self._threads -= 1
        return self._threads

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name=f"workhorse-job-{self._threads}", daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        """Performs attempts until one leaves garbage. The collector hands that one in, once it has freed that."""
        thread, age = threading.current_thread(), leftovers.garbage_age()
        with self._crash_record.row() as row:
            for attempt in iter(self._inbox.get, None):
                row[0] = attempt.claim.id
                # It gets a context of its own, so that nothing one job sets reaches the next.
                attempt.context.variables.copy().run(self._perform, attempt)
                if attempt.leaves_garbage:
                    self._spent.put(None)
                    return self._collector.collect(thread, age, attempt.connections, partial(self._finished, attempt))
                self._finished(attempt)
                del attempt  # An idle thread must not keep its last job's arguments alive.
        self._collector.collect(thread, leftovers.EVER)
