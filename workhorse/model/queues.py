"""The rules of named queues, and which of a queue's jobs may run next."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import msgspec

from workhorse.limits.rates import checked_burst, checked_rate
from workhorse.model.errors import InvalidInput
from workhorse.model.options import NO_QUEUE, queue_name
from workhorse.model.states import HELD, PARKED, READY
from workhorse.model.text import checked_number, refuse_unknown, shown


class QueueRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rules that `app.queue` has declared."""

    concurrency: int = 1
    """How many jobs may run at a time, as it is stored. `limit` tells when there is no limit."""
    ordered: bool = False
    """Whether a job that fails keeps those behind it from starting."""
    max_wait: float | None = None
    """The seconds after which its backlog is a problem."""
    rate: str | None = None
    """How often its jobs may start, such as "20/s"."""
    burst: int | None = None
    """How many may start at once within the rate."""

    @property
    def limit(self) -> int | None:
        """How many jobs may run at a time. None stands for no limit."""
        return None if self.concurrency == UNLIMITED else self.concurrency

    @property
    def is_settled_after_starts(self) -> bool:
        """Most queues need settling only when a job ends. Two kinds also need it when one starts.

        One that is wider than `MOST_READY` still has free slots to fill, and one with a rate must be charged.
        """
        return self.concurrency > MOST_READY or self.rate is not None


SERIAL = QueueRule()
UNLIMITED = 1_000_000  # The stored concurrency of a queue with no limit.
MOST_READY = 500  # No more of one queue's jobs are ready at a time, so that settling it costs no more than that.


def checked_concurrency(value: object) -> int:
    """None, or "none" in a file, stands for no limit."""
    is_unlimited = value is None or (isinstance(value, str) and value.strip().lower() == "none")
    return UNLIMITED if is_unlimited else checked_number(value, "concurrency", 1, 10_000)


def checked_pattern(value: object) -> str:
    pattern = queue_name(value)
    if pattern is None:
        raise InvalidInput("this takes a named queue; jobs with no queue have no limit, order or pause")
    return pattern


def checked_selector(value: object) -> str:
    """Checks the name or the prefix that a rule or a worker is for."""
    pattern = checked_pattern(value)
    if "*" in pattern[:-1]:
        raise InvalidInput(f'queue {shown(pattern)}: a * can only stand at the end, as in "orders-*"')
    if "," in pattern:
        raise InvalidInput(f"queue {shown(pattern)}: a rule is for one name or prefix, so give each queue its own")
    return pattern


def _listed(value: object) -> list[str | None]:
    """Reads a name, or several with commas between them."""
    name = queue_name(value)
    return [queue_name(part.strip()) for part in name.split(",")] if name and "," in name else [name]


class Limits(TypedDict, total=False):
    """The keywords of `app.queues.set`. A limit that is not given stays as it is."""

    concurrency: int | None
    """How many jobs may run at a time. None stands for no limit."""
    rate: str | None
    """How often jobs may start, such as "20/s". None stands for no limit."""
    burst: int | None
    """How many may start at once within the rate. Give it together with `rate`."""


def checked_limits(given: Limits) -> dict[str, Any]:
    """Returns the fields of a `QueueRule` that an override sets."""
    refuse_unknown("limit", given, Limits.__annotations__)
    if not given:
        raise InvalidInput("give a concurrency, a rate or both")
    changes: dict[str, Any] = (
        {"concurrency": checked_concurrency(given["concurrency"])} if "concurrency" in given else {}
    )
    if "rate" in given:
        changes["rate"] = checked_rate(given["rate"])
    if "burst" in given:
        changes["burst"] = checked_burst(given["burst"], changes.get("rate"))
    return changes


def describe_changes(changes: Mapping[str, Any]) -> str:
    """Returns an override in words, such as "concurrency 8, rate none"."""
    return ", ".join(f"{name} {'none' if value in (None, UNLIMITED) else value}" for name, value in changes.items())


class QueueSettings(msgspec.Struct):
    rules: dict[str, QueueRule]
    paused: frozenset[str]
    overrides: dict[str, dict[str, Any]] = {}  # The fields of a rule that operators have set, by queue.

    @property
    def any_settled_after_starts(self) -> bool:
        """Whether any queue needs settling when its jobs start, and not only when they end."""
        return any(rule.is_settled_after_starts for rule in (*self.rules.values(), *map(self.rule, self.overrides)))

    def rule(self, queue: str) -> QueueRule:
        """The rule that applies now."""
        declared = self.declared_rule(queue)
        if queue not in self.overrides:
            return declared
        rule = msgspec.structs.replace(declared, **self.overrides[queue])
        # A deploy may have made the queue ordered since the override was set, which then must not widen it.
        return (
            msgspec.structs.replace(rule, concurrency=min(rule.concurrency, declared.concurrency))
            if rule.ordered
            else rule
        )

    def declared_rule(self, queue: str) -> QueueRule:
        """The rule for this very name, else for the longest prefix."""
        if queue in self.rules:
            return self.rules[queue]
        matching = [pattern for pattern in self.rules if pattern[-1] == "*" and queue.startswith(pattern[:-1])]
        return self.rules[max(matching, key=len)] if matching else SERIAL


class Served(msgspec.Struct, frozen=True):
    """The queues that a worker takes jobs from."""

    unqueued: bool = True
    """Whether it takes the jobs with no queue."""
    names: tuple[str, ...] = ()
    """The queues that it serves by name."""
    prefixes: tuple[str, ...] = ("",)
    """It also serves each queue that begins with one of these. The empty text stands for all."""

    @classmethod
    def of(cls, queues: Iterable[str | None] | None) -> "Served":
        if queues is None:
            return cls()
        is_one = isinstance(queues, str) or not isinstance(queues, Iterable)
        listed = {name for given in ([queues] if is_one else queues) for name in _listed(given)}
        if not listed:
            return cls()
        patterns = sorted(checked_selector(queue) for queue in listed if queue)
        return cls(
            None in listed,
            tuple(pattern for pattern in patterns if pattern[-1] != "*"),
            tuple(pattern[:-1] for pattern in patterns if pattern[-1] == "*"),
        )

    @property
    def everything(self) -> bool:
        """Whether it serves all queues, and the jobs with none."""
        return self.unqueued and "" in self.prefixes

    def includes(self, queue: str | None) -> bool:
        """Returns whether it serves this queue. None stands for the jobs with no queue."""
        return self.unqueued if queue is None else queue in self.names or queue.startswith(self.prefixes)

    def __str__(self) -> str:
        listed = [NO_QUEUE] * self.unqueued + list(self.names) + [f"{prefix}*" for prefix in self.prefixes]
        return "all" if self.everything else " ".join(listed)


class JobInLine(NamedTuple):
    """A job at the front of its queue. These sort in the order in which jobs start."""

    priority: int
    id: int
    phase: str
    slot: int | None
    has_failed: int
    queue: str
    lane: str
    claim: int
    is_shared: int  # Whether an application's transaction may have it locked.


def holders(rule: QueueRule, places: Iterable[JobInLine]) -> list[JobInLine]:
    """The jobs that failed in an ordered queue: they keep their slot until they succeed or are cancelled."""
    return [place for place in places if rule.ordered and place.slot is not None and place.has_failed]


def next_in_line(rule: QueueRule, paused: bool, places: Sequence[JobInLine]) -> list[JobInLine]:
    """The jobs that should be ready, given those with a slot and the first parked ones."""
    free = 0 if paused else rule.concurrency - sum(place.phase in HELD for place in places)
    line = [place for place in holders(rule, places) or places if place.phase in (READY, PARKED)]
    return sorted(line)[: max(min(free, MOST_READY), 0)]
