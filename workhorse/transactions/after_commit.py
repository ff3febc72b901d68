"""Makes a call once the application's transaction has committed."""

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event

from workhorse.db import forks
from workhorse.db.on_demand import OnDemandThread

_PENDING = "workhorse_after_commit"
# Seconds
_LINGERS = _LONGEST_COMMIT = 1.0


def after_commit(target: Any, *calls: Callable[[], None]) -> None:
    """`target` is a Session or a Connection. A call that is asked for twice in one transaction is made once."""
    # The calls are kept on the object itself. A Connection's `info` would not do: it belongs to the pooled connection,
    # which goes on to other users.
    state = vars(target)
    if _PENDING not in state:
        state[_PENDING] = {}
        event.listen(target, "commit" if isinstance(target, Connection) else "after_commit", _on_commit)
    state[_PENDING].update(dict.fromkeys(calls, target.get_transaction()))


def _on_commit(target: Any) -> None:
    is_connection = isinstance(target, Connection)
    if not is_connection and target.in_nested_transaction():
        return
    pending, transaction = vars(target)[_PENDING], target.get_transaction()
    calls = [call for call, its_own in pending.items() if its_own is transaction]  # The others were rolled back.
    pending.clear()
    for call in calls:
        if is_connection:
            _watcher.add(transaction, call)
        else:
            call()


class _Watcher(forks.ForkAware):
    """Makes calls after a Connection has committed.

    SQLAlchemy has an event only for the moment before a Connection's commit. So a thread waits until the transaction is
    no longer active.
    """

    def __init__(self) -> None:
        self.after_fork_in_child()
        forks.watch(self)

    def after_fork_in_child(self) -> None:
        self._commits: queue.SimpleQueue[tuple[Any, Callable[[], None]]] = queue.SimpleQueue()
        self._thread = OnDemandThread("workhorse-after-commit", self._watch, lambda: not self._commits.empty())

    def add(self, transaction: Any, call: Callable[[], None]) -> None:
        self._commits.put((transaction, call))
        self._thread.start()

    def _watch(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                transaction, call = self._commits.get(timeout=_LINGERS)
                give_up_at = time.monotonic() + _LONGEST_COMMIT
                while transaction.is_active and time.monotonic() < give_up_at:
                    time.sleep(0.001)
                call()


_watcher = _Watcher()
