"""What Workhorse needs of libraries that offer no public way to it."""

import logging.handlers
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any


def innermost_frames() -> dict[int, FrameType]:
    """Returns where each thread is, by its id. Python documents this call, and has no other for a job's stack."""
    return sys._current_frames()


def raw_environment() -> dict[Any, Any]:
    """Returns what `os.environ` keeps. Reading through it decodes each entry, and takes as long as a quick job."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def listener_in(thread: threading.Thread) -> logging.handlers.QueueListener | None:
    """Returns the `QueueListener` that a thread runs, if any. A `QueueHandler` does not know who reads its queue."""
    owner = getattr(getattr(thread, "_target", None), "__self__", None)
    return owner if isinstance(owner, logging.handlers.QueueListener) else None


def gathered_by(awaited: object) -> Iterable[Any]:
    """Returns the tasks of an `asyncio.gather`, which run on after one has failed. Its future does not list them."""
    return getattr(awaited, "_children", ())


def distrust_pool(pool: Any) -> None:
    """Has a SQLAlchemy pool replace each connection at its next use.

    `Engine.dispose` would swap the application's pool for a new one, which knows nothing of the connections in use.
    """
    pool._invalidate(None)


def hide_statements(engine: Any) -> None:
    """Keeps the hooks that were set on the class `Engine` from seeing this one's statements.

    Sentry sets such hooks, and would make a span of each poll and heartbeat.
    """
    for name in ("before_cursor_execute", "after_cursor_execute"):
        getattr(engine.dispatch, name).for_modify(engine.dispatch).parent_listeners = ()


def give_back(pooled: Any, *, is_reset: bool) -> None:
    """Returns a connection to its SQLAlchemy pool. `close` always rolls back, which is a round trip on MySQL."""
    pooled._close_special(transaction_reset=is_reset)


def locks_without_hint(select: Any) -> bool:
    """Whether a SQLAlchemy SELECT locks rows and names no index. Both can be set in public, but not read."""
    return select._for_update_arg is not None and not select._hints


def binds_of(session: Any) -> Mapping[Any, Any]:
    """Returns the `binds=` of a SQLAlchemy session. Release 2.0.43 has them only under a private name."""
    return getattr(session, "binds", None) or getattr(session, "_Session__binds", {})


def holder_of_socket(raw: Any) -> Any:
    """Returns what has the `fileno` of a MySQL connection, which holds the presence lock. PyMySQL hides its socket."""
    return getattr(raw, "_sock", raw)


def lift_read_timeout(raw: Any) -> None:
    """Lets a PyMySQL connection wait for replies. Only a `read_timeout` bounds its login, and that has no setter."""
    raw._read_timeout = None


def drop_celerys_parts(celery: Any) -> None:
    """Has a Celery application make its sender, its pool and its backend anew. It keeps each from its first use."""
    for name in ("amqp", "control"):
        vars(celery).pop(name, None)
    celery._pool = celery._backend_cache = None
    celery._local = threading.local()
