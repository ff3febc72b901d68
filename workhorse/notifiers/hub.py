"""Shares one notifier among an app's workers, and keeps its errors away from everyone."""

import threading
from collections.abc import Callable

from workhorse.notifiers.base import BackgroundNotifier, FailureReport, Notifier

OnError = Callable[[Exception], object]


class Hub:
    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._listeners: dict[Callable[[], None], OnError | None] = {}  # It is replaced whole, so reads need no lock.
        self._changing = threading.Lock()
        self._failures = FailureReport(type(notifier).__name__)
        self._failures.on_error = self._report

    @property
    def why_down(self) -> str | None:
        in_background = self._notifier.failures.reason if isinstance(self._notifier, BackgroundNotifier) else None
        return self._failures.reason or in_background

    def announce(self) -> None:
        self._failures.call(self._notifier.notify)

    def join(self, wake: Callable[[], None], on_error: OnError | None = None) -> None:
        """Adds a worker. One worker's `on_error`, which must not raise, gets the first error of each outage."""
        with self._changing:
            self._listeners = self._listeners | {wake: on_error}
            if len(self._listeners) == 1:
                if isinstance(self._notifier, BackgroundNotifier):
                    self._notifier.failures.on_error = self._report
                self._failures.end()  # The new worker is to hear of an outage that began before it.
                self._failures.call(self._notifier.start, self._wake_all)

    def leave(self, wake: Callable[[], None]) -> None:
        with self._changing:
            self._listeners = {other: on_error for other, on_error in self._listeners.items() if other != wake}
            if not self._listeners:
                self._failures.call(self._notifier.stop)

    def _wake_all(self) -> None:
        for wake in self._listeners:
            wake()

    def _report(self, error: Exception) -> None:
        if on_error := next(filter(None, self._listeners.values()), None):
            on_error(error)
