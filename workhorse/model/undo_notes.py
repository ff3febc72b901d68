"""What an action writes down of the state that it replaces, so that it can be undone. Times are in microseconds."""

from typing import Any

import msgspec

from workhorse.model.errors import Refused

Row = dict[str, Any]


class CancelledJob(msgspec.Struct, array_like=True):
    id: int
    cancelled_at: int | None  # A job that has another `finished_at` has changed since. None if it was running.
    phase: str
    finished_at: int | None
    held_its_queue: bool  # It had failed, and so kept the slot of an ordered queue.
    rerun_as: int | None


class Cancelled(msgspec.Struct, tag="cancelled"):
    jobs: list[CancelledJob]


class Place(msgspec.Struct, array_like=True, frozen=True):
    """What a move can change."""

    name: str
    queue: str | None
    priority: int


class MovedJob(msgspec.Struct, array_like=True):
    id: int
    before: Place
    after: Place


class Moved(msgspec.Struct, tag="moved"):
    jobs: list[MovedJob]


class Setting(msgspec.Struct, tag="setting"):
    """A pause or an override, as the columns that hold it. None stands for none."""

    kind: str  # The pause of a "queue", a "name" or a "schedule"; or a queue's "override".
    name: str
    before: Row | None
    after: Row | None

    def to_put_back(self, current: Row | None, now: int) -> Row | None:
        """Returns the row that undoes the change. A pause whose time is up counts as none."""
        before, after, current = (_in_force(row, now) for row in (self.before, self.after, current))
        if current != after:
            raise Refused(f"the {'limits have' if self.kind == 'override' else 'pause has'} been changed again since")
        if current == before:
            raise Refused("the pause would be over by now anyway")
        return before


def _in_force(row: Row | None, now: int) -> Row | None:
    until = row.get("paused_until") if row else None
    return None if until is not None and until <= now else row


Note = Cancelled | Moved | Setting
