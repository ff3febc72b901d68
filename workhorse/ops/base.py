"""What all operations share."""

import getpass
import os
import socket
from collections.abc import Callable
from functools import cache

from workhorse.model.text import MAX_NAME, MAX_SUMMARY, checked_number, storable
from workhorse.model.times import Duration, optional_seconds
from workhorse.tables.store import Store


class Operations:
    def __init__(self, store: Store, announce: Callable[[], None]) -> None:
        self._unchecked = store
        self._announce = announce

    @property
    def _store(self) -> Store:
        self._unchecked.check()
        return self._unchecked


def checked_limit(limit: int | None) -> int:
    return 2**31 - 1 if limit is None else checked_number(limit, "limit", 0, 2**31 - 1)


def stored_reason(reason: str | None) -> str | None:
    return storable(reason, MAX_SUMMARY) if reason else None


def pause_terms(reason: str | None, duration: Duration | None) -> tuple[str, str | None, float | None]:
    """Returns who makes a pause, why, and for how many seconds."""
    return current_actor(), stored_reason(reason), optional_seconds(duration, "a pause's duration", positive=True)


@cache
def current_actor() -> str:
    """Returns who is acting, for the action log."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = f"uid {os.getuid()}"
    return storable(f"{user}@{socket.gethostname()}", MAX_NAME)
