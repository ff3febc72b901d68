"""Keeps the data on screen fresh. One read runs at a time, off the UI's thread, and a costly one runs less often."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from workhorse.model.errors import DatabaseError, WorkhorseError

T = TypeVar("T")

# Such a function runs work on a thread, then hands its result or its error to the UI.
Background: TypeAlias = Callable[[Callable[[], Any], Callable[[Any], object], Callable[[WorkhorseError], object]], None]

# These times are in seconds.
TICK = 1.0
_OVERDUE_AFTER = 5.0
_LONGEST_USUAL_REST = 15.0
_UNWANTED_AFTER = 0.2  # A read that nobody waits for any more is left behind once it has taken this long.
# After a read, a feed rests `_REST` times as long as the read took, up to `_LONGEST_USUAL_REST`.
# It never rests less than `_LEAST_REST` times as long, and a vital feed rests only that long.
_REST, _LEAST_REST = 250, 70
_CHEAPEST_READS_IN_ONE = 5  # A usual read makes this many times the round trips of the cheapest.
_MOST_LEFT_BEHIND = 2
_FIRST_READ_COSTS_MORE = 3  # A first read builds its statements and finds cold caches.


class Feed(Generic[T]):
    """One thing on screen that is read again and again. `read` runs on another thread."""

    def __init__(
        self,
        read: Callable[[], T],
        every: float = TICK,
        then: Callable[[T], object] | None = None,
        *,
        is_vital: bool = False,
    ) -> None:
        self._longest_rest = 0 if is_vital else _LONGEST_USUAL_REST
        self.read, self._every, self._then = read, every, then
        self.value: T | None = None
        self.error: WorkhorseError | None = None
        self.read_at: float | None = None
        self.due_at = 0.0
        self.version = 0  # Each `reread` raises it, so that the result of an earlier read is dropped.
        self.question = 0  # Each `restart` raises it, so that a slow read for an old filter is left behind.
        self.is_wanted = True
        self._costs: deque[float] = deque(maxlen=2)

    def reread(self) -> None:
        """Asks for a read at once. The result of a read that is under way is dropped, since it may be outdated."""
        self.version += 1
        self.is_wanted = True

    def restart(self) -> None:
        """Forgets the value and the cost, and reads again. Call it when the feed turns to another filter or row."""
        self.value = self.error = self.read_at = None
        self.question += 1
        self._costs.clear()
        self.reread()

    def store(self, value: T) -> None:
        self.value, self.error, self.read_at = value, None, time.monotonic()
        if self._then:
            self._then(value)

    def rest(self, began: float, cost: float) -> None:
        self._costs.append(cost if self._costs else cost / _FIRST_READ_COSTS_MORE)
        self.due_at, self.is_wanted = began + self._pause() - TICK / 2, False

    def _pause(self) -> float:
        usual = min(self._costs)  # One hiccup should not slow the screen down.
        least = usual * _LEAST_REST if len(self._costs) > 1 else min(usual * _LEAST_REST, _LONGEST_USUAL_REST)
        return max(self._every, min(usual * _REST, self._longest_rest), least)


class Refresher:
    """Decides which feed is read next. It runs on the UI's thread, so a stalled terminal also stops the reading.

    The first of `feeds()` must be the cheapest. It tests the connection: while it fails, no other feed is read.
    """

    def __init__(
        self, feeds: Callable[[], Sequence[Feed[Any]]], background: Background, paint: Callable[[], None]
    ) -> None:
        self._feeds, self._background, self._paint = feeds, background, paint
        self._current: _Read | None = None
        self._left_behind = 0
        self._ticked_at = self._overhead = 0.0
        self.is_frozen = False

    @property
    def trouble(self) -> str | None:
        """Says why the data is stale, or is None if it is not."""
        for feed in self._feeds():
            if isinstance(feed.error, DatabaseError):
                return str(feed.error)
        if self._current and time.monotonic() - self._current.began > _OVERDUE_AFTER:
            return "the database is slow to answer"
        return None

    @property
    def age(self) -> float:
        """Gives the age of the oldest data on screen, in seconds."""
        now = time.monotonic()
        return now - min((feed.read_at for feed in self._feeds() if feed.read_at), default=now)

    def reread_all(self) -> None:
        for feed in self._feeds():
            feed.reread()

    def tick(self) -> None:
        self._ticked_at = time.monotonic()
        was_reading = self._current is not None
        if not self.read_next() or was_reading:
            self._paint()

    def read_next(self) -> bool:
        """Starts the most urgent read, unless one is under way. Returns False if there is nothing to read."""
        if self._current and self._is_unwanted(self._current) and self._left_behind < _MOST_LEFT_BEHIND:
            self._current = None
            self._left_behind += 1
        if self._current is None and (feed := self._most_urgent()):
            self._current = _Read(feed, feed.version, feed.question, time.monotonic())
            done = partial(self._done, self._current)
            self._background(partial(_timed, feed.read), done, done)
        return self._current is not None

    def _is_unwanted(self, read: "_Read") -> bool:
        """Tells whether a slow read, such as a search, answers a question that the operator has taken back."""
        is_outdated = read.question != read.feed.question or read.feed not in self._feeds()
        return is_outdated and time.monotonic() - read.began > _UNWANTED_AFTER

    def _most_urgent(self) -> Feed[Any] | None:
        feeds = self._feeds()
        feeds = feeds[:1] if feeds[0].error else feeds
        due = () if self.is_frozen else (feed for feed in feeds if feed.due_at <= self._ticked_at)
        wanted = next((feed for feed in feeds if feed.is_wanted), None)
        return wanted or min(due, key=lambda feed: feed.due_at, default=None)

    def _done(self, read: "_Read", outcome: "_Reading | WorkhorseError") -> None:
        if read is not self._current:
            self._left_behind -= 1
            return
        feed, version, _, began = read
        self._current, was_wanted = None, feed.is_wanted
        if version == feed.version:
            if isinstance(outcome, WorkhorseError):
                self._fail(feed, began, outcome)
            else:
                self._succeed(feed, began, outcome)
        # The screen is painted once for a round of reads, and at once when the operator waits for this read.
        if not self.read_next() or was_wanted:
            self._paint()

    def _fail(self, feed: Feed[Any], began: float, error: WorkhorseError) -> None:
        first, now = self._feeds()[0], time.monotonic()
        feed.error = error
        feed.rest(now, 0 if feed is first else now - began)
        if feed is not first and isinstance(error, DatabaseError):
            first.reread()  # The cheapest read shows whether the whole database is down.

    def _succeed(self, feed: Feed[Any], began: float, reading: "_Reading") -> None:
        first, *others = self._feeds()
        if feed is first:
            self._overhead = reading.seconds * _CHEAPEST_READS_IN_ONE
            for other in others if feed.error else ():
                other.reread()
        # Time on a slow link, or behind this process's own jobs, does not load the database, so most is left out.
        load = max(reading.seconds - self._overhead, reading.seconds / 10, reading.cpu_seconds)
        feed.rest(began, 0 if feed.error else load)
        feed.store(reading.value)


def read_ahead(feeds: Sequence[Feed[Any]]) -> None:
    """Begins the first reads now, in order, so that the database works while the UI is still loading."""
    firsts: list[tuple[Callable[[], Any], Future[Any]]] = [(feed.read, Future()) for feed in feeds]

    def read_all() -> None:
        for read, result in firsts:
            try:
                result.set_result(read())
            except Exception as error:
                result.set_exception(error)

    def hand_over(feed: Feed[Any], read: Callable[[], Any], result: Future[Any]) -> Any:
        feed.read = read
        return result.result()

    for feed, first in zip(feeds, firsts, strict=True):
        feed.read = partial(hand_over, feed, *first)
    threading.Thread(target=read_all, name="console-work", daemon=True).start()


class _Read(NamedTuple):
    feed: Feed[Any]
    version: int
    question: int
    began: float


class _Reading(NamedTuple):
    value: Any
    seconds: float
    cpu_seconds: float


def _timed(read: Callable[[], Any]) -> _Reading:
    began, cpu_before = time.monotonic(), time.thread_time()
    return _Reading(read(), time.monotonic() - began, time.thread_time() - cpu_before)
