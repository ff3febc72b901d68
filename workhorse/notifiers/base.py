"""What a notifier is, the threads that the built-in ones share, and how their failures are reported."""

import atexit
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from workhorse.db import forks
from workhorse.db.on_demand import OnDemandThread
from workhorse.model.text import MAX_SUMMARY, storable, without_passwords

log = logging.getLogger("workhorse.notifier")

CHANNEL = "workhorse"
# Seconds
_BETWEEN_SENDS = 0.005
_SENDER_LINGERS = 60.0
_BETWEEN_CONNECTS = 1.0


class Notifier:
    """Wakes idle workers when a job is enqueued. Subclass it to bring your own. As it is, workers only poll."""

    def notify(self) -> None:
        """Called after a commit that made a job due."""

    def start(self, wake: Callable[[], None]) -> None:
        """Called when the app's first worker starts. From now on call `wake`, from any thread, on each notification."""

    def stop(self) -> None:
        """Called when the app's last worker stops."""


class BackgroundNotifier(Notifier, forks.ForkAware, ABC):
    """Sends from a thread, so that `enqueue` never waits for it, and a burst becomes a few messages."""

    def __init__(self) -> None:
        self.after_fork_in_child()
        forks.watch(self)

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def listen(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        """Listens until `stopped`, and calls `wake` as soon as it listens. After an error it is called again."""

    def after_fork_in_child(self) -> None:
        self._wanted, self._stopped = threading.Event(), threading.Event()
        self._sending = threading.Lock()
        self._sender = OnDemandThread("workhorse-notify", self._keep_sending, self._wanted.is_set)
        self.failures = FailureReport(type(self).__name__)

    def notify(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()
        self._sender.start()

    def _keep_sending(self) -> None:
        atexit.register(self._flush)
        while self._wanted.wait(_SENDER_LINGERS):
            time.sleep(_BETWEEN_SENDS if self._flush() else _BETWEEN_CONNECTS)
        atexit.unregister(self._flush)

    def _flush(self) -> bool:
        """Sends the notification that is wanted, if any. Returns False if that failed."""
        with self._sending:
            is_wanted = self._wanted.is_set()
            self._wanted.clear()
            return not is_wanted or self.failures.call(self.send)

    def start(self, wake: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self.failures.end()  # The new worker is to hear of an outage that began before it.
        arguments = (wake, self._stopped)
        threading.Thread(target=self._keep_listening, args=arguments, name="workhorse-listen", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_listening(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        is_listening = False

        def heard() -> None:
            nonlocal is_listening
            if not is_listening:
                is_listening = True
                self.failures.end()
            wake()

        while not self.failures.call(self.listen, heard, stopped) and not stopped.wait(_BETWEEN_CONNECTS):
            is_listening = False


class FailureReport:
    """Reports a notifier's failure once, however many calls fail before it works again."""

    def __init__(self, notifier_name: str) -> None:
        self.on_error: Callable[[Exception], object] = lambda error: None
        self._notifier_name = notifier_name
        self._failing: set[Callable[..., None]] = set()
        self._changing = threading.Lock()
        self._first_error = ""

    @property
    def reason(self) -> str | None:
        """Why the notifier does not work, or None while it does."""
        return self._first_error if self._failing else None

    def call(self, method: Callable[..., None], *args: object) -> bool:
        """Calls one of the notifier's methods, and returns whether it worked."""
        try:
            method(*args)
        except Exception as error:
            with self._changing:
                is_news = not self._failing
                if is_news:
                    self._first_error = storable(without_passwords(f"{self._notifier_name}: {error!r}"), MAX_SUMMARY)
                self._failing.add(method)
            level = logging.WARNING if is_news else logging.DEBUG
            log.log(level, "%s failed; workers find jobs by polling: %r", self._notifier_name, error)
            if is_news:
                self.on_error(error)
            return False
        self._failing.discard(method)
        return True

    def end(self) -> None:
        self._failing.clear()
