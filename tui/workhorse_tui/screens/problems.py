"""The list of what is wrong, the keys that mend each entry, and the page behind it."""

import math
import time
from collections.abc import Sequence
from functools import partial

from workhorse.core.queues.records import Queue
from workhorse.model.options import NO_QUEUE
from workhorse.model.text import counted
from workhorse.problems.kinds import Problem
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, find, hints
from workhorse_tui.lines import Line, Span, blank, cut, heading, labelled, span, wrap
from workhorse_tui.screens.base import FRAME
from workhorse_tui.screens.job_detail import JobPage
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.remedies import cure, remedy_keys
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import GUTTER, Table

_SIGNS = {"critical": "■", "warning": "▲", "notice": "·"}
# The runbook is grouped by these labels.
LABELS = {
    "DATABASE": "unreachable disk_full read_only no_connections old_transaction",
    "DB LOCK": "write_lock lock_wait",
    "NO WORKER": "unserved no_worker",
    "WORKER DOWN": "stuck worker_stalled worker_dead boot_failed not_polling",
    "CRASH": "crash",
    "STUCK": "blocked standstill deadlock running_long schedule_hung overrunning locked_long abandoned",
    "FAILING": "retrying failures schedule_failing held batch_held",
    "BACKLOG": "backlog",
    "SLOW": "slowdown",
    "NOT RUN": "schedule_late schedule_missed schedule_cancelled schedule_silent schedule_ahead expiries",
    "ALERTS": "alert_failing heartbeat_failing",
    "SETUP": "schedule_damaged schedule_conflict schedule_removed notifier_down no_cleanup",
    "PAUSED": "queue_paused name_paused schedule_paused",
}
_LABEL_OF = {kind: label for label, kinds in LABELS.items() for kind in kinds.split()}
_MOST_OUTLOOKS = 2
_MOST_LINES = 3  # Of one problem in the list.
_LEAST_LISTED = 8  # The explanation leaves this many lines to the list.
# When the cursor has gone to another problem by itself, no key changes anything for so many seconds.
_TIME_TO_NOTICE = 2.0


def _badge(problem: Problem) -> Line:
    return [span(f"{_SIGNS[problem.severity]} {_LABEL_OF[problem.kind]}", f"{problem.severity} bold")]


def _with_commands(text: str) -> Line:
    """Highlights the parts of a text that stand between backticks."""
    return [span(part, "accent" if n % 2 else "") for n, part in enumerate(text.split("`"))]


def _explanation(console: Console, problem: Problem, width: int, indent: int) -> list[Line]:
    lines = labelled("why", [span(problem.cause)], width, indent)
    for detail in problem.details:
        lines += labelled("", [span(detail, "strong")], width, indent)
    return [*lines, *labelled("fix", _with_commands(problem.console_remedy or problem.remedy), width, indent)]


def copy_key(console: Console, problem: Problem) -> Key:
    return Key("c", "copy", partial(console.copy, f"{problem.summary}\n{problem.remedy}"))


class ProblemList(Table[Problem]):
    has_titles = False

    def __init__(self, console: Console) -> None:
        grid = Grid[Problem](
            Column("", _badge),
            Column("", lambda problem: [span(cut(problem.summary, 400))], elastic=True, most_lines=_MOST_LINES),
            Column("", lambda problem: hints(cure(console, problem))),
        )
        super().__init__("Problems", grid, lambda problem: problem.key, self._all_clear, id="problems")
        self.queues: Sequence[Queue] = []
        self._host, self._vitals = console, console.vitals
        self._lines_of: dict[str, int] = {}  # How many lines each problem may take, by its key.
        self._jumped_at = -math.inf

    @property
    def has_just_jumped(self) -> bool:
        """Tells whether a key that comes now may have been meant for a problem that is gone."""
        return time.monotonic() - self._jumped_at < _TIME_TO_NOTICE

    def _lose_selection(self, rows_left: int) -> None:
        """Puts the cursor on the worst problem that is left."""
        if self.rows and (self._was_moved or self._is_held):
            self._jumped_at = time.monotonic()
        self.index, self._was_moved, self._is_held = 0, False, False

    def select(self, index: int) -> None:
        super().select(index)
        self._jumped_at = -math.inf

    def _lay_out(self, rows: Sequence[Problem], width: int) -> tuple[Line, list[list[Line]]]:
        return self.grid.lay_out(rows, width, lambda row: self._lines_of.get(row.key, 1))

    def _outlook(self, width: int) -> list[Line]:
        """Says when shrinking and throttled backlogs will be done. They are no problem, but operators wait for them."""
        shrinking = [queue for queue in self.queues if queue.trend and queue.trend.done_in is not None]
        texts = (
            f"{'(no queue)' if one.name == NO_QUEUE else one.name} has {one.due} due, "
            + (f"throttled to {one.rate}, " if one.status == "throttled" else "")
            + str(one.trend)
            for one in shrinking[:_MOST_OUTLOOKS]
        )
        return [line for text in texts for line in labelled("  ↓", [span(text)], width, 4, "good")]

    def _all_clear(self) -> list[Line]:
        summary = self._vitals.summary_feed.value
        if self._host.refresher.trouble:
            return [[span("What is wrong now is not known: the data is stale.", "warning")]]
        if self._vitals.workers or summary is None:
            return [[span("✓ Nothing is wrong.", "good")]]
        return [
            [span("Nothing is wrong, but no worker is running.", "strong")],
            _with_commands("Start one with `workhorse run`, or here with `--workers 4`."),
            _with_commands("Then try `workhorse enqueue NAME`. For a tour: `workhorse-tui --demo`"),
        ]

    def show(self, given: Sequence[Problem] | None) -> None:
        super().show(given)
        worst = self.rows[0].severity if self.rows else "notice"
        self.frame_role = "frame" if worst == "notice" else worst

    def _explained(self, width: int) -> list[Line]:
        """Returns the selected problem's explanation. A notice gets one only beside a real problem."""
        problem = self.selected
        if problem is None or self.rows[0].severity == "notice":
            return []
        return [[Span("┄" * width, "frame")], *_explanation(self._host, problem, width, 5)]

    def _listed(self, width: int, room: int) -> int:
        """Shares `room` among the problems, and returns the lines that they need.

        Each gets one line, and the selected one all that it needs. What is left goes to the worst first.
        """
        if not (selected := self.selected):
            return self.lines_wanted(width + 4, room)
        rows = self.rows if len(self.rows) <= room else [selected]
        whole = dict(zip((row.key for row in rows), map(len, self.grid.lay_out(rows, width - GUTTER)[1]), strict=True))
        self._lines_of = {selected.key: whole[selected.key]}
        needed = len(self.rows) - 1 + whole[selected.key]
        for lines in range(2, _MOST_LINES + 1):
            for key in whole:
                if needed < room and self._lines_of.get(key, 1) < lines <= whole[key]:
                    self._lines_of[key], needed = lines, needed + 1
        return needed

    def height_wanted(self, width: int, most: int, most_with_outlook: int) -> int:
        explanation = len(self._explained(width - 4))
        needed = self._listed(width - 4, max(most - FRAME - explanation, _LEAST_LISTED)) + explanation + FRAME
        with_outlook = needed + len(self._outlook(width - 4))
        return with_outlook if with_outlook <= most_with_outlook else min(needed, most)

    def draw(self, width: int, height: int) -> list[Line]:
        explanation = self._explained(width)
        room = min(max(height - len(explanation), _LEAST_LISTED), height)
        listed = self._listed(width, room)
        self.note = [span(f"{self.index + 1} of {len(self.rows):,}, more with j k", "muted")] * (room < listed)
        lines = super().draw(width, min(room, listed))
        left, outlook = height - len(lines), self._outlook(width)
        if len(explanation) > left:
            explanation[max(left - 1, 0) :] = [[blank(5), span("Enter shows the rest.", "muted")]]
        return lines + (outlook if len(outlook) + len(explanation) <= left else []) + explanation


class ProblemPage(JobPage):
    """Shows a problem's cause and remedy in full, then its job, or the latest job of its group."""

    title = "Problem"

    def __init__(self, console: Console, problem: Problem) -> None:
        super().__init__(console, problem.job.id if problem.job else None)
        self._first_seen = problem

    @property
    def _problem(self) -> Problem | None:
        return next((one for one in self.vitals.problems if one.key == self._first_seen.key), None)

    def offered_keys(self) -> list[Key]:
        console, problem = self.console, self._problem
        if problem is None:
            return super().offered_keys()
        copy = [key for key in super().offered_keys() if not key.writes] or [copy_key(console, problem)]
        listing = Key("enter", "list them", lambda: console.open(Jobs(console, problem.jobs, cut(problem.summary, 56))))
        keys = [*remedy_keys(console, problem), *[listing] * bool(problem.jobs)]
        return [*keys, *(key for key in copy if not find(key.name, keys))]

    def text(self, width: int) -> list[Line]:
        problem = self._problem or self._first_seen
        badge = _badge(problem) if self._problem else [span("✓ OVER", "good bold")]
        lines = [
            *wrap([*badge, span(f"  {problem.summary}", "strong")], width),
            *_explanation(self.console, problem, width, 11),
        ]
        if job := super().text(width):
            title = (
                f"One of {counted(problem.count or 0, 'job')}"
                if problem.jobs and (problem.count or 0) > 1
                else "The job"
            )
            lines += [[], heading(title, width), *job]
        return lines
