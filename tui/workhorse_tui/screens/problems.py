"""The list of what is wrong, the keys that mend each entry, and the page behind it."""

from collections.abc import Sequence
from functools import partial

from workhorse.model.options import NO_QUEUE
from workhorse.model.records import Queue
from workhorse.model.text import counted
from workhorse.problems.kinds import Problem
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, hints
from workhorse_tui.lines import Line, Span, blank, cut, heading, labelled, span, wrap
from workhorse_tui.screens.job_detail import JobPage
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.remedies import cure, remedy_keys
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import Table

_SIGNS = {"critical": "■", "warning": "▲", "notice": "·"}
_LABELS = {
    "disk_full": "disk full",
    "read_only": "read-only",
    "no_connections": "no conn",
    "standstill": "halted",
    "not_polling": "hung",
    "boot_failed": "no boot",
    "no_worker": "no worker",
    "failures": "failing",
    "expiries": "expired",
    "locked_long": "locked",
    "overrunning": "overrun",
    "running_long": "slow",
    "write_lock": "lock",
    "lock_wait": "lock",
    "slowdown": "slower",
    "old_transaction": "old txn",
    "notifier_down": "notifier",
    "no_cleanup": "clean-up",
}
_MOST_OUTLOOKS = 2
_LEAST_LISTED = 3  # The explanation leaves this many lines to the list.


def _label(problem: Problem) -> str:
    return _LABELS.get(problem.kind, problem.kind.rpartition("_")[2])


def _badge(problem: Problem) -> Line:
    return [span(f"{_SIGNS[problem.severity]} {_label(problem).upper()}", f"{problem.severity} bold")]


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
            Column("", lambda problem: [span(cut(problem.summary, 400))], elastic=True, most_lines=3),
            Column("", lambda problem: hints(cure(console, problem))),
        )
        super().__init__("Problems", grid, lambda problem: problem.key, self._all_clear, id="problems")
        self.queues: Sequence[Queue] = []
        self._host, self._vitals = console, console.vitals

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

    def height_wanted(self, width: int, most: int) -> int:
        below = len(self._outlook(width - 4)) + len(self._explained(width - 4))
        return min(self.lines_wanted(width, most) + below + 2, most)

    def draw(self, width: int, height: int) -> list[Line]:
        listed, explanation = self.lines_wanted(width + 4, height + 1), self._explained(width)
        outlook = self._outlook(width)
        room = min(listed, max(height - len(outlook) - len(explanation), _LEAST_LISTED), height)
        self.note = [span(f"{self.index + 1} of {len(self.rows):,}, more with j k", "muted")] * (room < listed)
        lines = super().draw(width, room) + outlook
        if len(explanation) > (left := height - len(lines)):
            explanation[max(left - 1, 0) :] = [[blank(5), span("Enter shows the rest.", "muted")]]
        return lines + explanation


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
        listing = [Key("enter", "list them", lambda: console.open(Jobs(console, problem.jobs)))] if problem.jobs else []
        return [*remedy_keys(console, problem), *listing, *copy]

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
