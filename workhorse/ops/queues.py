"""Looking at queues, pausing them, and overriding their limits."""

import builtins
from collections.abc import Sequence
from typing import Unpack

from workhorse.core.queues import queue_queries
from workhorse.core.queues.records import Queue
from workhorse.core.queues.settle import load_settings
from workhorse.db.connection import Connection
from workhorse.limits import steering
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.options import NO_QUEUE
from workhorse.model.queues import Limits, checked_limits, checked_pattern
from workhorse.model.states import LATER, PARKED
from workhorse.model.text import checked_name
from workhorse.model.times import Duration
from workhorse.ops.base import Operations, checked_limit, current_actor, pause_terms, stored_reason
from workhorse.problems.diagnosis import SystemView, describe_queues

DEPTH_CAP = 10_000


class Queues(Operations):
    """Lists and pauses queues, and overrides their limits. Counts of jobs stop at `cap`."""

    def get(self, name: str, *, cap: int = DEPTH_CAP) -> Queue:
        """Returns one queue. The name "-" stands for the jobs with no queue."""
        return self._store.read(_describe, [checked_name(name, "queue")], cap)[0]

    def list(
        self, *, limit: int | None = None, after: str | None = None, match: str | None = None, cap: int = DEPTH_CAP
    ) -> builtins.list[Queue]:
        """Returns the queues by name, beginning with "-" for the jobs with no queue.

        `after` is the last name of the previous page, and `match` is any part of a name.
        """
        most = checked_limit(limit)
        return self._store.read(lambda conn: _describe(conn, _names(conn, most, after, match), cap))

    def busiest(
        self, *, limit: int | None = None, cap: int = DEPTH_CAP, including: Sequence[str] = ()
    ) -> builtins.list[Queue]:
        """Returns the deepest queues first. With a `limit` and many thousands of waiting jobs, a sample picks them.

        Those named in `including` come on top of `limit`, however shallow they are.
        """
        most = checked_limit(limit)

        def read(conn: Connection) -> builtins.list[Queue]:
            names = [NO_QUEUE, *queue_queries.busiest(conn, most)]
            if len(names) < most:
                names = builtins.list(dict.fromkeys(names + _names(conn, most, None, None)))
            found = _describe(conn, builtins.list(dict.fromkeys([*names, *including])), cap)
            found.sort(key=lambda queue: (-queue.due, -queue.running, queue.name))
            return [queue for n, queue in enumerate(found) if n < most or queue.name in including]

        return self._store.read(read)

    def pause(self, name: str, reason: str | None = None, *, duration: Duration | None = None) -> None:
        """Lets the queue's running jobs finish, and no further one start. With `duration`, the pause ends by itself."""
        self._store.write(steering.pause, steering.QUEUE_PAUSE, _one_queue(name), *pause_terms(reason, duration))

    def resume(self, name: str) -> None:
        """Ends the queue's pause. Raises `Refused` if it is not paused."""
        if not self._store.write(steering.lift, steering.QUEUE_PAUSE, _one_queue(name), current_actor()):
            raise Refused(f"queue {name!r} is not paused")
        self._announce()

    def set(self, name: str, *, reason: str | None = None, **limits: Unpack[Limits]) -> None:
        """Overrides the queue's `concurrency`, `rate` or both at once, until `unset`. None stands for no limit."""
        changes = checked_limits(limits)
        self._store.write(steering.override, _one_queue(name), changes, current_actor(), stored_reason(reason))
        self._announce()

    def unset(self, name: str) -> None:
        """Gives the queue its declared limits back. Raises `Refused` if it has no override."""
        if not self._store.write(steering.lift, steering.OVERRIDE, _one_queue(name), current_actor()):
            raise Refused(f"queue {name!r} has no override")
        self._announce()


def _one_queue(name: str) -> str:
    if checked_pattern(name).endswith("*"):
        raise InvalidInput(f"this applies to one queue by its name, not to the pattern {name!r}")
    return name


def _describe(conn: Connection, names: list[str], cap: int) -> list[Queue]:
    return describe_queues(SystemView(conn), names, cap)


def _names(conn: Connection, limit: int, after: str | None, match: str | None) -> list[str]:
    start, settings = None if after == NO_QUEUE else after, load_settings(conn)
    names = {
        name
        for name in (*settings.paused, *settings.overrides, *settings.rules)
        if name[-1] != "*" and name > (start or "")
    }
    for phase in (PARKED, LATER, None):
        names.update(queue_queries.names_in_phase(conn, phase, start, None if match else limit))
    found = [NO_QUEUE] * (after is None) + sorted(names)
    return [name for name in found if not match or match.lower() in name.lower()][:limit]
