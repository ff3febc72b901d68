"""Queues: how deep, how old, and why one does not move."""

from collections.abc import Iterable, Sequence
from functools import partial

from workhorse.app import Workhorse
from workhorse.core.queues.records import Queue
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE
from workhorse.ops.words import queue_word
from workhorse_tui import cells
from workhorse_tui.actions.bulk import matching_key
from workhorse_tui.actions.limits import limit_keys
from workhorse_tui.actions.pausing import queue_pause_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, joined, span
from workhorse_tui.screens.base import JobsBelow
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.paged import PagedView
from workhorse_tui.screens.stack import keys_of
from workhorse_tui.vitals import Vitals
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import Table

_TROUBLES = ("stuck", "blocked", "held", "unserved", "paused")
_MOST_NOTABLE = 20


def _with_problems(vitals: Vitals) -> list[str]:
    return list(dict.fromkeys(problem.queue for problem in vitals.problems if problem.queue))


def _worst_first(queues: Iterable[Queue], vitals: Vitals) -> list[Queue]:
    """Puts the queues that stand first, then others that have a problem, and keeps the order among equals."""
    ranks, troubled = {status: rank for rank, status in enumerate(_TROUBLES)}, set(_with_problems(vitals))
    return sorted(queues, key=lambda queue: (ranks.get(queue.status, len(ranks)), queue.name not in troubled))


def queue_name(queue: Queue) -> Line:
    return [span("(no queue)", "muted")] if queue.name == NO_QUEUE else [span(queue.name)]


def read_notable(ops: Workhorse, vitals: Vitals, most: int) -> list[Queue]:
    """Reads the queues that have a problem, and those with the most due jobs."""
    queues = ops.queues.busiest(limit=most, including=_with_problems(vitals)[:most])
    return _worst_first(sorted(queues, key=lambda queue: (-queue.due, queue.name)), vitals)


def queue_keys(console: Console, targets: Sequence[Queue], queue: Queue | None) -> list[Key]:
    """Returns the keys that pause `targets`, and those that act on the selected `queue`."""
    named = {one.name: one.pause for one in targets if one.name != NO_QUEUE}
    keys = [queue_pause_key(console, named)] if named else []
    if queue is None:
        return keys
    if (blocker := queue.blocker) and queue.status != "unserved":
        keys += [
            key._replace(label=f"{key.label} #{blocker.id}") for key in keys_of(console, blocker) if key.name != "e"
        ]
    if queue.name != NO_QUEUE:
        keys += limit_keys(console, queue.name, is_overridden=queue.override is not None)
    return [
        *keys,
        matching_key(console, "X", "cancel waiting", "cancel", JobFilter(queue=queue.name)),
        matching_key(console, "R", "retry failed", "reset", JobFilter(states=("failed",), queue=queue.name)),
    ]


def _running(queue: Queue) -> Line:
    return [span(queue.running), span(f"/{queue.concurrency or '∞'}", "notice" if queue.override else "muted")]


def _why(queue: Queue) -> Line:
    """Says why a queue stands, where its backlog is heading, and who has overridden its limit."""
    trend = queue.trend if queue.status in ("moving", "full") and str(queue.trend) not in queue.why else None
    override = queue.override if str(queue.override) not in queue.why else None
    return joined(
        [span(part, role)] for part, role in ((queue.why, ""), (trend, "accent"), (override, "notice")) if part
    )


class Queues(PagedView[Queue]):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        grid = Grid[Queue](
            Column("QUEUE", queue_name, elastic=True, order=lambda queue: queue.name),
            Column("DUE", lambda queue: cells.count(queue.due, "strong"), right=True, order=lambda queue: queue.due),
            Column("", lambda queue: cells.meter(queue.due, self._deepest, 16), from_width=130),
            Column(
                "OLDEST",
                self._oldest,
                right=True,
                order=lambda one: one.oldest_due_at and -one.oldest_due_at.timestamp(),
            ),
            Column(
                "LATER", lambda one: cells.count(one.later), right=True, from_width=100, order=lambda one: one.later
            ),
            Column("SLOTS", _running, right=True, order=lambda queue: queue.running),
            Column("RATE", lambda queue: cells.text(queue.rate), right=True, from_width=110),
            Column("ORDER", lambda queue: cells.text("strict" if queue.ordered else None), from_width=130),
            Column("STATUS", lambda queue: cells.state(queue_word(queue)), order=queue_word),
            Column("WHY", _why, elastic=True, most_lines=3),
        )
        empty = partial(self.nothing, "queues", "A queue shows while it has unfinished jobs, a rule or a pause.")
        self.table = Table("Queues", grid, lambda queue: queue.name, empty)
        self.below = JobsBelow(
            self, "Its next jobs", lambda queue: JobFilter(states=("running", "waiting"), queue=queue.name)
        )
        self._deepest = 0

    def read(self, after: Queue | None, limit: int) -> list[Queue]:
        """Reads queues by name, but puts troubled ones first, since nobody would find them among thousands."""
        page = self.ops.queues.list(limit=limit, after=after.name if after else None, match=self.filter_text or None)
        if after is None and len(page) < limit:
            return _worst_first(page, self.vitals)
        if after or self.filter_text:
            return page
        notable = {queue.name: queue for queue in read_notable(self.ops, self.vitals, _MOST_NOTABLE)}
        return [*notable.values(), *(queue for queue in page if queue.name not in notable)]

    def _oldest(self, queue: Queue) -> Line:
        moment = queue.oldest_due_at and cells.coarse(queue.oldest_due_at, self.vitals.time_of(self.window))
        return self.vitals.age(moment, feed=self.window)

    def offered_keys(self) -> list[Key]:
        console, queue = self.console, self.table.selected
        keys = queue_keys(console, self.table.targets, queue)
        if queue is None:
            return keys + self.filter_keys()
        return [
            *keys[:-2],
            Key("enter", "jobs", lambda: console.open(Jobs(console, JobFilter(queue=queue.name)))),
            *self.filter_keys(),
            *keys[-2:],
            Key("space", "mark", self.table.toggle_mark),
            Key("c", "copy name", partial(console.copy, queue.name)),
        ]

    def prepare(self) -> None:
        self._deepest = max((queue.due for queue in self.table.rows), default=0)
        super().prepare()
