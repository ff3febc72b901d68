"""A queue whose one reader can sleep until several items have come."""

import math
import time
from collections import deque
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    """A reader that woke for each item would take the GIL from the threads that are working on the next ones."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._wanted: float = math.inf

    def put(self, item: T) -> None:
        """Safe in any thread, and in a signal handler."""
        self._items.append(item)
        if len(self._items) >= self._wanted:
            self._wanted = math.inf
            self._bell.put(None)

    def take(self, count: int, until: float) -> list[T]:
        """Waits for `count` items, or until that time of `time.monotonic`. Returns all that have come."""
        items = self._items
        while True:
            self._wanted = count  # This comes before the look, so that an item in between rings the bell.
            if len(items) >= count:
                break
            try:
                self._bell.get(timeout=max(until - time.monotonic(), 0))
            except Empty:
                break
        self._wanted = math.inf
        return [items.popleft() for _ in range(len(items))]
