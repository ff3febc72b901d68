"""Schedules along the clock: what ran, what was missed and why, and what comes."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from textual.app import ComposeResult

from workhorse.history import records as summaries
from workhorse.history.records import KEPT_FOR, MADE_UP, MISSED, OUTAGE, Run, Track
from workhorse.model.errors import InvalidInput
from workhorse.model.moments import read_past
from workhorse.model.times import seconds
from workhorse_tui.actions.confirmed import run_occurrence_key
from workhorse_tui.charts import Axis
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, sideways
from workhorse_tui.lines import Line, blank, fit, labelled, span, spread, width_of
from workhorse_tui.refresh import Feed
from workhorse_tui.screens import tracks
from workhorse_tui.screens.base import TableView
from workhorse_tui.screens.job_detail import JobPage
from workhorse_tui.screens.ranges import Ranges
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.prompt import Field, Prompt
from workhorse_tui.widgets.table import GUTTER, Table

_AHEAD = 0.2  # The range reaches into the future by this share of its length.
_GAP = 2
_LINES_BELOW = 2  # The workers and the deploys each have a line under the schedules.


class _Tracks(Table[Track]):
    """The schedules, between the clock above and the workers and deploys below."""

    def __init__(self, view: "Timeline") -> None:
        self._view, self._axis = view, Axis(view.vitals.now, view.vitals.now, 0)
        self._name_width = 0
        advice = "Define one with app.schedule() or in workhorse.toml, and start a worker."
        grid = Grid[Track](Column("", self._line, elastic=True))
        super().__init__("Timeline", grid, lambda track: track.key, partial(view.nothing, "schedules", advice))

    def _named(self, name: str, role: str, line: Line) -> Line:
        return [*fit([span(name, role)], self._name_width), blank(_GAP), *line]

    def _line(self, track: Track) -> Line:
        timeline, chosen = self._view.timeline, self._view.run if track is self.selected else None
        line = tracks.track_line(track, self._axis, timeline.now, chosen) if timeline and self._axis.width else []
        return self._named(track.key, "notice" if track.pause else "", line)

    def lines_wanted(self, width: int, most: int) -> int:
        return min(1 + max(len(self.rows), 3 * (not self.rows)) + _LINES_BELOW, most)

    def draw(self, width: int, height: int) -> list[Line]:
        timeline, vitals = self._view.timeline, self._view.vitals
        self._name_width = min(max([8, *(width_of([span(track.key)]) for track in self.rows)]), width // 4)
        if timeline is None or (room := width - GUTTER - self._name_width - _GAP) < 1:
            return super().draw(width, height)
        axis = self._axis = Axis(timeline.start, timeline.end, room)
        _, *lines = super().draw(width, max(height - _LINES_BELOW, 1)) or [[]]
        clock, workers, deploys = (
            [blank(GUTTER), *self._named(name, "muted", line)]
            for name, line in (
                ("", axis.labels(vitals.local, timeline.now)),
                ("workers", tracks.workers_line(timeline, axis, vitals)),
                ("deploys", tracks.deploys_line(timeline, axis, vitals)),
            )
        )
        return [clock, *lines, workers, deploys]


class Timeline(TableView[Track]):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._feed = Feed(self._read, every=3, then=self._show)
        self._ranges = Ranges(self._feed.restart, "24h")
        self._middle: datetime | None = None  # While this is None, the range moves with the present.
        self._chosen: tuple[str, datetime, str] | None = None
        self.timeline: summaries.Timeline | None = None
        self.table = _Tracks(self)
        self._about = Pane(self._describe, "Selected run")

    def compose(self) -> ComposeResult:
        yield from (Pane(self._draw_range, id="states"), self.table, self._about)

    def feeds(self) -> list[Feed[Any]]:
        return [self._feed]

    def _bounds(self) -> tuple[datetime, datetime]:
        length = self._ranges.length
        if self._middle:
            return self._middle - length / 2, self._middle + length / 2
        return self.vitals.now - length, self.vitals.now + length * _AHEAD

    def _read(self) -> summaries.Timeline:
        return self.ops.reports.timeline(*self._bounds(), match=self.filter_text or None)

    def _show(self, timeline: summaries.Timeline) -> None:
        def rank(track: Track) -> tuple[bool, bool]:
            return all(run.outcome != MISSED for run in track.runs), not any(map(tracks.is_trouble, track.runs))

        self.timeline = timeline
        self.table.show(sorted((track for track in timeline.tracks if self.matches(track.key)), key=rank))

    @property
    def run(self) -> Run | None:
        """Gives the run that the operator has chosen, or else the latest missed, troubled or past one."""
        events = tracks.events_of(self.table.selected) if self.table.selected else []
        if self._chosen and (same := [run for run in events if _identity(run)[:2] == self._chosen[:2]]):
            return next((run for run in same if _identity(run) == self._chosen), same[-1])
        missed, troubled = [run for run in events if run.outcome == MISSED], list(filter(tracks.is_trouble, events))
        past = [run for run in events if run.outcome != tracks.COMING]
        return next(reversed(missed or troubled or past or events[:1]), None)

    def hold_selection(self) -> None:
        super().hold_selection()
        self._chosen = _identity(self.run) if self.run else None

    def move(self, key: str) -> bool:
        step, track = sideways(key), self.table.selected
        if step and track and self.run:
            events = tracks.events_of(track)
            self._chosen = _identity(events[max(min(events.index(self.run) + step, len(events) - 1), 0)])
            self.table.hold()
        return bool(step) or super().move(key)

    def _centre_on(self, moment: datetime | None) -> None:
        now = self.vitals.now
        self._middle = moment and max(min(moment, now + KEPT_FOR), now - KEPT_FOR)
        self._feed.restart()

    def _pan(self, direction: int) -> None:
        start, end = self._bounds()
        self._centre_on(start + (end - start) / 2 + self._ranges.length * direction / 2)

    def _go_to(self, text: str) -> None:
        moment = None if text in ("", "now") else self._moment(text)
        if moment and abs(moment - self.vitals.now) > KEPT_FOR:
            raise InvalidInput(f"the timeline reaches {KEPT_FOR.days} days back and ahead")
        self._centre_on(moment)

    def _moment(self, text: str) -> datetime:
        """Reads a date with or without a time, a time of the last 24 hours, or how long ago."""
        now, zone = self.vitals.now, self.vitals.zone
        found = read_past(text, "this", zone, now)
        return now - timedelta(seconds=seconds(found, "this")) if isinstance(found, str) else found.astimezone(zone)

    def offered_keys(self) -> list[Key]:
        console, run, keys = self.console, self.run, []

        def ask() -> None:
            console.prompt = Prompt(Field("go to", example="02:30, a date and time, 3d, or now"), self._go_to)

        if run and run.occurrence <= self.vitals.now and run.outcome != MADE_UP:
            keys.append(run_occurrence_key(console, run))
        if run and run.job_id:
            keys.append(Key("enter", "open", lambda: console.open(JobPage(console, run.job_id))))
        return [
            *keys,
            Key("t", "go to", ask),
            Key("[", "earlier", partial(self._pan, -1)),
            Key("]", "later", partial(self._pan, 1)),
            self._ranges.key(),
            *self.filter_keys(),
        ]

    def _draw_range(self, width: int, height: int) -> list[Line]:
        start, end = (f"{one:%a} {one.day} {one:%b %H:%M}" for one in map(self.vitals.local, self._bounds()))
        shown = [span(f"{start} to {end} {self.vitals.zone_name}  ", "muted")]
        return [spread([blank(2), *self._ranges.line()], shown, width)]

    def _describe(self, width: int, height: int = 0) -> Sequence[Line]:
        run, timeline, vitals = self.run, self.timeline, self.vitals
        if run is None or timeline is None:
            return [[span("It has no run in this range.", "muted")]]
        due = " to ".join(map(vitals.instant, dict.fromkeys([run.occurrence, run.last_occurrence or run.occurrence])))
        lines = labelled("due", [span(f"{due}  ", "strong"), *tracks.run_in_words(run, vitals)], width, 7)
        if why := timeline.why_late(run):
            began = run.started_at or run.last_occurrence or run.occurrence
            during = [
                one for one in timeline.outages if one.start <= began and run.occurrence < (one.end or vitals.now)
            ]
            for outage in during[-1:] if why == OUTAGE else ():
                why += f" from {vitals.clock(outage.start)} to {vitals.clock(outage.end) if outage.end else 'now'}"
            lines += labelled("why", [span(why, "warning")], width, 7)
        if run.reason and run.outcome not in (MISSED, MADE_UP):
            lines += labelled("error", [span(run.reason, "critical")], width, 7)
        return lines

    def prepare(self) -> None:
        super().prepare()
        track = self.table.selected
        self._about.display, self._about.title = track is not None, f"Run of {track and track.key}"
        self._about.note = [span("← →", "key"), span(" other runs", "muted")]
        self._about.foot = tracks.legend(), []
        self.share_height(self._about, len(self._describe(self.app.size.width - 4)), taken=1)


def _identity(run: Run) -> tuple[str, datetime, str]:
    return run.schedule, run.occurrence, run.outcome
