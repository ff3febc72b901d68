"""Runs jobs in threads, which are started as needed and never keep the process from exiting.

A thread ends when its job has failed, or has left a connection open. Its local variables, such as a
`scoped_session`, may hold half of that job's work.

Very quick jobs run one after another in one thread. In several, each log line would hand the GIL to another thread,
which takes longer than such a job does. The poller watches meanwhile, and calls all the other threads as soon as the
jobs turn out to be slow.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue

from workhorse.core.attempt import leftovers
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.model.settings import MAX_THREADS

log = logging.getLogger("workhorse.worker")

# Seconds
_TRY_AGAIN_IN = 0.05
_QUICK_JOB = 0.000_3
_WATCH_EVERY = 0.001
_SLOW_FOR = 0.1  # Once jobs were slow, those that come in this time each get a thread at once.


class ThreadRunner:
    """Only the poller's thread calls its public methods. `perform` gives an attempt its outcome."""

    def __init__(
        self,
        perform: Callable[[Attempt], None],
        finished: Callable[[Attempt], None],
        collector: leftovers.Collector,
        crash_record: CrashRecord,
    ) -> None:
        self._crash_record = crash_record
        self._perform, self._finished, self._collector = perform, finished, collector
        self._waiting: deque[Attempt] = deque()
        self._calls: SimpleQueue[bool] = SimpleQueue()  # True wakes an idle thread, and False ends one.
        self._gone_idle: SimpleQueue[None] = SimpleQueue()  # A thread adds an entry when it finds no attempt waiting.
        self._slow_until = 0.0
        self._spent: SimpleQueue[None] = SimpleQueue()  # It has an entry for each thread that ended with its job.
        self._threads = 0
        self._has_warned = False
        self._add_thread()

    def start(self, attempts: Sequence[Attempt], busy: int) -> None:
        """Sees to it that each attempt begins. `busy` counts all that need a thread, these too."""
        while not self._gone_idle.empty():
            self._gone_idle.get()
        self._waiting.extend(attempts)
        if len(attempts) > 1 and time.monotonic() > self._slow_until:
            self._call(1, busy - len(attempts) + 1)
            if self._are_quick():
                return
            self._slow_until = time.monotonic() + _SLOW_FOR
        self._call(min(len(attempts), len(self._waiting)), busy)

    def keep_only(self, busy: int) -> None:
        """Ends the threads that have no job."""
        for _ in range(self._living_threads() - busy):
            self._calls.put(False)
            self._threads -= 1

    def _call(self, count: int, threads: int) -> None:
        """Wakes `count` idle threads. While an attempt waits, it starts new ones until there are `threads`."""
        for _ in range(count):
            self._calls.put(True)
        while self._living_threads() < min(threads, MAX_THREADS) and self._waiting:
            try:
                self._add_thread()
            except RuntimeError as error:  # Waiting here keeps the worker from claiming still more.
                if not self._has_warned:
                    log.warning("jobs wait for a thread, as the system grants only %s: %s", self._threads, error)
                self._has_warned = True
                time.sleep(_TRY_AGAIN_IN)

    def _are_quick(self) -> bool:
        """Waits until all attempts have begun. Returns False as soon as they begin too slowly."""
        while left := len(self._waiting):
            since = time.monotonic()
            try:
                self._gone_idle.get(timeout=_WATCH_EVERY)
            except Empty:
                if self._waiting and time.monotonic() - since > (left - len(self._waiting)) * _QUICK_JOB:
                    return False
        return True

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
            while attempt := self._next_attempt():
                row[0] = attempt.claim.id
                # It gets a context of its own, so that nothing one job sets reaches the next.
                attempt.context.variables.copy().run(self._perform, attempt)
                if attempt.leaves_garbage:
                    self._spent.put(None)
                    return self._collector.collect(thread, age, attempt.connections, partial(self._finished, attempt))
                row[0] = 0
                self._finished(attempt)
                del attempt  # An idle thread must not keep its last job's arguments alive.
        self._collector.collect(thread, leftovers.EVER)

    def _next_attempt(self) -> Attempt | None:
        """Takes an attempt that waits, or else waits to be called to one. Returns None once the thread is to end."""
        while True:
            try:
                return self._waiting.popleft()
            except IndexError:
                self._gone_idle.put(None)
                if not self._calls.get():
                    return None
