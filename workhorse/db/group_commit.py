"""Lets threads that write at the same moment share one transaction, in place of a connection and a commit each."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from workhorse.model.errors import DatabaseError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A group waits this many seconds for the one before it, so that a write that is stuck holds up no other for long.
_LONGEST_WAIT = 0.1


class WriteAlone(DatabaseError):
    """Nothing of a group was committed, and one of its items may be the cause."""


class _Group:
    results: Sequence[Any] = ()
    failure: BaseException | None = None

    def __init__(self, *, is_open: bool) -> None:
        self.is_open = is_open
        self.items: list[Any] = []
        self.unwritten = threading.Lock()  # Its writer holds this until the group has committed or failed.
        self.unwritten.acquire()

    def wait(self, timeout: float = -1) -> None:
        if self.unwritten.acquire(timeout=timeout):
            self.unwritten.release()


class GroupCommit:
    """While one group of a kind is written, the next one gathers. The thread that began a group writes it.

    A thread that is alone waits for nothing, and no thread returns before its own item has committed.
    """

    def __init__(self) -> None:
        self._latest: dict[Hashable, _Group] = {}
        self._changing = threading.Lock()

    def submit(self, kind: Hashable, item: Item, write: Callable[[list[Item]], Sequence[Result]]) -> Result:
        """Returns the item's result. `write` commits items of one kind, and returns a result for each."""
        # Ctrl-C and signal handlers raise in the main thread, at any instruction. So no other thread depends on it.
        if threading.current_thread() is not threading.main_thread():
            with contextlib.suppress(WriteAlone):
                return self._in_a_group(kind, item, write)
        return write([item])[0]

    def _in_a_group(self, kind: Hashable, item: Item, write: Callable[[list[Item]], Sequence[Result]]) -> Result:
        group = earlier = None
        try:
            with self._changing:
                earlier = self._latest.get(kind)
                if earlier and earlier.is_open:
                    place = len(earlier.items)
                    earlier.items.append(item)
                else:
                    group = self._latest[kind] = _Group(is_open=earlier is not None)
                    group.items.append(item)
            if group:
                if earlier:
                    earlier.wait(_LONGEST_WAIT)
                    with self._changing:
                        group.is_open = False
                group.results = results = write(group.items)
                return results[0]
        except BaseException as error:
            if group:
                group.failure = error
            raise
        finally:
            if group:
                self._end(kind, group)
        assert earlier
        return _result_of(earlier, place)  # type: ignore[no-any-return]

    def _end(self, kind: Hashable, group: _Group) -> None:
        group.unwritten.release()
        with self._changing:
            group.is_open = False
            if self._latest.get(kind) is group:
                del self._latest[kind]


def _result_of(group: _Group, place: int) -> Any:
    group.wait()
    if isinstance(group.failure, DatabaseError):
        raise type(group.failure)(*group.failure.args)
    if group.failure:
        raise DatabaseError(f"the thread that wrote for this one was interrupted by {type(group.failure).__name__}")
    return group.results[place]
