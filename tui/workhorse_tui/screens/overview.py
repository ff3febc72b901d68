"""The first screen: the problems, and under them the whole system at a glance."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from textual.app import ComposeResult
from textual.widget import Widget

from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.queues.records import Queue
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.ops.words import queue_word
from workhorse.problems.kinds import Problem
from workhorse_tui import cells
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, turn_of
from workhorse_tui.lines import Line
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.activity import Activity
from workhorse_tui.screens.base import FRAME, HEADER_AND_KEYS, Row, TableView, cut_note
from workhorse_tui.screens.columns import action_grid, job_grid
from workhorse_tui.screens.job_detail import JobPage
from workhorse_tui.screens.problems import ProblemList, ProblemPage, copy_key
from workhorse_tui.screens.queues import queue_keys, queue_name, read_notable
from workhorse_tui.screens.remedies import remedy_keys
from workhorse_tui.screens.schedules import RankedSchedules, schedule_keys
from workhorse_tui.screens.stack import keys_of
from workhorse_tui.screens.workers import busy_meter, by_health, heartbeat, worker_keys, worker_state
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import Table

_MOST_ROWS = 20
# These heights include the frame.
_LEAST_LIST, _LEAST_CHART, _USUAL_CHART, _TALLEST_CHART = 5, 6, 9, 18


class _Part(NamedTuple):
    """A pane that Tab can enter."""

    table: Table[Any]
    rows: Callable[[], Sequence[Any] | None]
    keys: Callable[[Any], list[Key]]


class Overview(TableView[Any]):
    """`table` is the pane that has the cursor."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        ops, vitals = self.ops, self.vitals
        self._queues = Feed(lambda: read_notable(ops, vitals, _MOST_ROWS), every=2)
        self._schedules = Feed(lambda: ops.schedules.notable(others=20), every=2)
        self._held_jobs = Feed(lambda: ops.jobs.list(JobFilter(states=("running",)), limit=_MOST_ROWS))
        self._actions = Feed(lambda: ops.reports.actions(limit=_MOST_ROWS), every=2)
        self.table = self._problems = ProblemList(console)
        self._activity = Activity(console)
        self._parts = [_Part(self._problems, lambda: vitals.known_problems, self._problem_keys), *self._lists()]
        tables = [part.table for part in self._parts]
        self._middle, self._lower = Row(*tables[1:4]), Row(*tables[4:], id="activity")

    def _lists(self) -> list[_Part]:
        console, vitals, ranking = self.console, self.vitals, RankedSchedules(self.vitals, self._schedules)
        queues = Grid[Queue](
            Column("QUEUE", queue_name, elastic=True),
            Column("DUE", lambda queue: cells.count(queue.due), right=True),
            Column("", self._depth, from_width=44),
            Column("OLDEST", lambda one: vitals.age(one.oldest_due_at, "muted", self._queues), True, from_width=56),
            Column("STATUS", lambda queue: cells.state(queue_word(queue))),
        )
        workers = Grid[WorkerInfo](
            Column("WORKER", lambda worker: cells.text(worker.label), elastic=True),
            Column("BUSY", partial(busy_meter, bar=8), from_width=44),
            Column("SEEN", partial(heartbeat, vitals), right=True, from_width=30),
            Column("STATE", partial(worker_state, vitals)),
        )

        def show(screen: str, row: object) -> Key:
            return Key("enter", f"show in {screen}", partial(console.go_to, screen, row))

        return [
            _Part(
                _listing("Queues", queues, "name"),
                lambda: self._queues.value,
                lambda queue: [show("Queues", queue.name), *queue_keys(console, [queue], queue)],
            ),
            _Part(
                _listing("Schedules", ranking.brief_grid(), "key"),
                ranking.ranked,
                lambda schedule: [show("Schedules", schedule.key), *schedule_keys(console, [schedule], schedule)],
            ),
            _Part(
                _listing("Workers", workers, "id"),
                lambda: sorted(vitals.workers, key=partial(by_health, vitals)),
                lambda worker: [show("Workers", worker.id), *worker_keys(console, worker)],
            ),
            _Part(
                _listing("Running and locked", job_grid(vitals, self._held_jobs), "id"),
                lambda: self._held_jobs.value,
                self._job_keys,
            ),
            _Part(
                _listing("Latest actions", action_grid(vitals), "id"),
                lambda: self._actions.value,
                lambda entry: [show("Log", entry.id)],
            ),
        ]

    def compose(self) -> ComposeResult:
        yield from (self._problems, self._activity, self._middle, self._lower)

    def feeds(self) -> list[Feed[Any]]:
        lower: list[Feed[Any]] = [self._held_jobs, self._actions] if self.is_tall else []
        return [self._activity.feed, self._queues, self._schedules, *lower]

    def _depth(self, queue: Queue) -> Line:
        return cells.meter(queue.due, max(one.due for one in self._queues.value or [queue]), 10)

    def _problem_keys(self, problem: Problem) -> list[Key]:
        console = self.console
        detail = Key("enter", "detail", lambda: console.open(ProblemPage(console, problem)))
        return [*remedy_keys(console, problem), detail, copy_key(console, problem)]

    def _job_keys(self, job: Job) -> list[Key]:
        console = self.console
        return [Key("enter", "detail", lambda: console.open(JobPage(console, job.id))), *keys_of(console, job)]

    @property
    def _shown(self) -> list[Table[Any]]:
        return [self._problems, *(part.table for part in self._parts[1:] if part.table.display)]

    def offered_keys(self) -> list[Key]:
        part, row = next(part for part in self._parts if part.table is self.table), self.table.selected
        back = [Key("esc", "problems", partial(self.focus_on, self._problems))] * (self.table is not self._problems)
        own = [] if row is None else part.keys(row)
        return [
            *own,
            Key("tab", "next pane", partial(self._turn, 1), in_bar=len(self._shown) > 1),
            *back,
            self._activity.range_key()._replace(in_bar=self._activity.display),
        ]

    def move(self, key: str) -> bool:
        if step := turn_of(key):
            self._turn(step)
        return bool(step) or super().move(key)

    def _turn(self, step: int) -> None:
        self.focus_on(self._shown[(self._shown.index(self.table) + step) % len(self._shown)])

    def focus_on(self, pane: Widget) -> None:
        self.table = next((table for table in self._shown if table is pane), self.table)

    def prepare(self) -> None:
        self._problems.queues = self._queues.value or []
        for table, rows, _ in self._parts:
            table.show(rows())
        self._share_height()
        if self.table not in self._shown:
            self.table = self._problems
        for table, _, _ in self._parts:
            table.has_cursor = table is self.table
            if table is not self._problems:
                table.frame_role = "accent" if table.has_cursor else "frame"
        for table in (self._parts[1].table, self._parts[4].table):  # These are the queues and the running jobs.
            table.note = cut_note(table.rows, _MOST_ROWS)

    def doubt(self) -> str | None:
        if self.table is self._problems and self._problems.has_just_jumped:
            return "The problem that you had selected is over, so nothing was done. Press again for this one."
        return None

    def _share_height(self) -> None:
        """Gives the problems the lines that they need, then the lists that have rows, and the rest to the charts."""
        width, height = self.app.size
        room = height - HEADER_AND_KEYS
        most = room if room < 30 else room * 2 // 3
        problems = self._problems.height_wanted(width, most, most - 2 * _LEAST_LIST)
        self._problems.styles.height, room = problems, room - problems
        tables = [part.table for part in self._parts]
        rows = {self._middle: tables[1:4], self._lower: tables[4:]}
        wanted = {row: max(len(one.rows) for one in rows[row]) for row in (*rows,)[: 1 + self.is_tall]}
        filled = sorted((row for row in wanted if wanted[row]), key=wanted.__getitem__)
        kept = _USUAL_CHART if room >= _USUAL_CHART + _LEAST_LIST * len(filled) else 0
        heights = dict.fromkeys(rows, 0)
        for n, row in enumerate(filled):
            lines = min(wanted[row] + 1 + FRAME, (room - kept) // (len(filled) - n))
            heights[row] = lines if lines > FRAME else 0
            room -= heights[row]
        for row, lines in heights.items():
            row.display, row.styles.height = lines > 0, lines
            for table in rows[row]:
                table.display = bool(lines and table.rows)
                table.has_titles = lines > min(wanted.get(row, 0) + FRAME, _LEAST_LIST + 1)
        self._activity.display, self._activity.styles.height = room >= _LEAST_CHART, min(max(room, 0), _TALLEST_CHART)


def _listing(title: str, grid: Grid[Any], key: str) -> Table[Any]:
    return Table(title, grid, lambda row: getattr(row, key), list, id=None)
