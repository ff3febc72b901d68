"""A schedule's runs, the outages and the deploys, each drawn as one line along an axis of time."""

from datetime import datetime
from itertools import product

from workhorse.history.records import MADE_UP, MISSED, Run, Timeline, Track
from workhorse.model.times import brief
from workhorse_tui import cells
from workhorse_tui.charts import Axis, merged
from workhorse_tui.lines import Line, Span, span
from workhorse_tui.theme import role_of
from workhorse_tui.vitals import Vitals

COMING = "coming"
# A later sign is drawn over an earlier one, so that one failure shows among many successes.
SIGNS = {COMING: "·", "succeeded": "━", "started": "━", "locked": "━", "waiting": "┄", MADE_UP: "●", "cancelled": "c"}
SIGNS |= {"expired": "e", MISSED: "○", "failed": "✗"}
LATE_FROM = 60  # A run that starts this many seconds after its occurrence is called late.
_EMPTY = Span(" ", "")


def events_of(track: Track) -> list[Run]:
    """Returns a track's runs and its coming occurrences, in order."""
    return [*track.runs, *(Run(track.key, moment, COMING) for moment in track.coming)]


def is_trouble(run: Run) -> bool:
    return run.outcome in (MISSED, "failed", "expired") or (run.lateness or 0) >= LATE_FROM


class _Canvas:
    def __init__(self, axis: Axis, now: datetime) -> None:
        self._axis, self.cells = axis, [_EMPTY] * axis.width
        self._now = axis.column(now)

    def fill(self, start: datetime, end: datetime, sign: Span) -> None:
        for column in range(max(self._axis.column(start), 0), min(self._axis.column(end) + 1, self._axis.width)):
            self.cells[column] = sign

    def write_beside(self, start: datetime, end: datetime, text: str, role: str, *grounds: Span) -> None:
        """Writes a remark after a stretch of time, or else before it, on the first of `grounds` that has room."""
        places = self._axis.column(end) + 1, self._axis.column(start) - len(text) - 2
        for over, first in product(grounds or [_EMPTY], places):
            place = slice(max(first, 0), max(first + len(text) + 2, 0))
            if self.cells[place] == [over] * (len(text) + 2):
                self.cells[place] = [Span(letter, role) for letter in f" {text} "]
                return

    def line(self, chosen: datetime | None = None) -> Line:
        if 0 <= self._now < len(self.cells) and self.cells[self._now] == _EMPTY:
            self.cells[self._now] = Span("│", "frame")
        if chosen and self.cells:
            column = max(min(self._axis.column(chosen), len(self.cells) - 1), 0)
            self.cells[column] = Span(self.cells[column].text, "chosen")
        return merged(self.cells)


def track_line(track: Track, axis: Axis, now: datetime, chosen: Run | None) -> Line:
    canvas, order = _Canvas(axis, now), list(SIGNS)
    events = sorted(events_of(track), key=lambda run: order.index(run.outcome))
    for run in events:
        if run.started_at and is_trouble(run):
            canvas.fill(run.occurrence, run.started_at, Span("┄", "warning"))
    for run in events:
        start, end = _stretch(run, now)
        role = role_of(run.outcome)
        canvas.fill(start, end, Span("━" if run.started_at else SIGNS[run.outcome], role))
        canvas.fill(end, end, Span(SIGNS[run.outcome], role))
    for run in filter(is_trouble, events):
        is_late = run.outcome not in (MISSED, "failed", "expired")
        remark = f"{brief(run.lateness or 0)} late" if is_late else run.outcome
        canvas.write_beside(run.occurrence, _stretch(run, now)[1], remark, "warning" if is_late else role_of(remark))
    return canvas.line(_stretch(chosen, now)[0] if chosen else None)


def _stretch(run: Run, now: datetime) -> tuple[datetime, datetime]:
    if run.count > 1:
        return run.occurrence, run.last_occurrence or run.occurrence
    start = run.started_at or run.occurrence
    is_open = run.outcome in ("waiting", "locked", "started")
    return start, max(now, start) if is_open else run.finished_at if run.started_at and run.finished_at else start


def workers_line(timeline: Timeline, axis: Axis, vitals: Vitals) -> Line:
    canvas, up = _Canvas(axis, timeline.now), Span("━", "muted")
    if timeline.workers_from:
        canvas.fill(timeline.workers_from, timeline.now, up)
    for outage in timeline.outages:
        canvas.fill(outage.start, outage.end or timeline.now, Span("┄", "critical"))
    for outage in timeline.outages:
        start, end = (f"{vitals.local(one):%H:%M}" if one else "now" for one in (outage.start, outage.end))
        canvas.write_beside(outage.start, outage.end or timeline.now, f"down {start}-{end}", "critical", up, _EMPTY)
    return canvas.line()


def deploys_line(timeline: Timeline, axis: Axis, vitals: Vitals) -> Line:
    canvas = _Canvas(axis, timeline.now)
    for deploy in timeline.deploys:
        canvas.fill(deploy.at, deploy.at, Span("▲", "notice"))
    for deploy in timeline.deploys:
        # A release's name is users' text, whose letters may be wider than a cell.
        name = span(deploy.release or "").text.encode("ascii", "replace").decode()[:12]
        canvas.write_beside(deploy.at, deploy.at, f"{vitals.local(deploy.at):%H:%M} {name}".strip(), "notice")
    return canvas.line()


def run_in_words(run: Run, vitals: Vitals) -> Line:
    """Says how a run ended, how long it took and how late it was."""
    several = [span(f"{run.count:,} x ")] * (run.count > 1)
    facts = [
        run.job_id and f"#{run.job_id}",
        run.started_at and run.count == 1 and f"began {vitals.instant(run.started_at)}",
        (run.lateness or 0) >= 2 and run.count == 1 and f"{brief(run.lateness or 0)} late",
        run.duration is not None and f"took {'up to ' * (run.count > 1)}{cells.duration(run.duration)}",
        run.outcome == COMING and cells.relative(run.occurrence, vitals.now),
    ]
    return [*several, *cells.state(run.outcome), span("".join(f", {one}" for one in facts if isinstance(one, str)))]


def legend() -> Line:
    outcomes = "succeeded", "failed", MISSED, COMING
    return [one for word in outcomes for one in (span(SIGNS[word], role_of(word)), span(f" {word}  ", "muted"))]
