"""How a feature gets something done at a certain time: it gives the exchange a timer.

polls.py lists the timers. The first poll after a timer's time runs it, inside the exchange's transaction. The timer
notes in an `Upkeep` what it has changed, and the exchange does the rest: it settles the queues, and polls again.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from workhorse.db.connection import Connection


@dataclass(slots=True)
class Upkeep:
    """What one exchange has changed so far, and what it could not do."""

    changed: set[str]  # Before the commit, each of these queues must be settled or get a nudge.
    # Queues whose rate allows more starts by now. Unlike those in `changed`, they need no nudge if they cannot be
    # settled: their timer stays in the database until they are, so the next poll finds them again.
    awake: set[str] = field(default_factory=set)
    made_ready: set[int] = field(default_factory=set)
    expired: list[int] = field(default_factory=list)
    # A queue with due jobs that are not in its line yet must not be settled, or it could start jobs out of order.
    incomplete: Set[str] = frozenset()
    are_all_incomplete: bool = False
    is_flood: bool = False  # More jobs have reached their time than one exchange moves, so claims should wait.
    has_more: bool = False  # Whether the next poll should come at once.
    is_contended: bool = False  # Whether something was left undone because another transaction has it locked.


class Timer(NamedTuple):
    at: int  # By the database's clock, in microseconds.
    run: Callable[[Connection, int, Upkeep], None]  # The number is the database's time now.
    leeway: int = 0  # This worker polls for it so much later, because another is likely to run it first.
