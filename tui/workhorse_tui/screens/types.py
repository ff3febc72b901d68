"""Job names: which take the time, which fail, and which have become slower."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from textual.app import ComposeResult

from workhorse.history.records import Deploy, JobType, SlowRun
from workhorse.model.filters import JobFilter
from workhorse.model.times import brief
from workhorse_tui import cells
from workhorse_tui.actions.pausing import name_pause_key
from workhorse_tui.charts import SCALE_WIDTH, Axis, bar_chart, sparkline
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, turn_of
from workhorse_tui.lines import Line, blank, labelled, span, spread, wrap
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import TableView
from workhorse_tui.screens.job_detail import JobPage
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.ranges import Ranges, deploy_name, deploy_note
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.table import Table

_CHART_LINES, _TALL_CHART_LINES = 6, 14


def _failure_rate(one: JobType) -> float:
    return one.failures / one.runs if one.runs else 0


def _failures(one: JobType) -> Line:
    rate = _failure_rate(one)
    return [span(f"{max(rate, 0.001):.{int(rate < 0.1)}%}", "critical")] if rate else cells.NOTHING


def _duration_column(title: str, field: str, from_width: int = 0) -> Column[JobType]:
    def cell(one: JobType) -> Line:
        return [span(cells.duration(getattr(one, field)))]

    return Column(title, cell, right=True, from_width=from_width, order=lambda one: getattr(one, field))


def _axis(one: JobType, width: int) -> Axis:
    return Axis(one.series_start, one.series_start + timedelta(seconds=one.series_step * len(one.series)), width)


def _milliseconds(amount: float) -> str:
    """Formats a mark of the scale, which has room for four characters."""
    if not 100 <= amount < 1_000_000:
        return f"{amount:g}ms" if amount < 100 else brief(amount / 1_000)
    text = f"{amount / 1_000:g}s"
    return text if len(text) < SCALE_WIDTH else text.removeprefix("0")


class Types(TableView[JobType]):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._feed = Feed(self._read, every=3, then=self._show)
        self._ranges = Ranges(self._feed.restart)
        self._deploys: list[Deploy] = []
        grid = Grid[JobType](
            Column("JOB", lambda one: cells.text(one.name), elastic=True, order=lambda one: one.name),
            Column("TIME", self._share, right=True, order=lambda one: one.share),
            Column("RUNS", lambda one: cells.count(one.runs), right=True, order=lambda one: one.runs),
            Column("FAIL", _failures, right=True, order=_failure_rate),
            _duration_column("p50", "p50"),
            _duration_column("p95", "p95"),
            _duration_column("WAIT", "wait"),
            _duration_column("WAIT p95", "wait_p95", from_width=120),
            Column("DURATION", self._trend, order=lambda one: one.slowdown and -one.slowdown.factor),
        )
        empty = partial(self.nothing, "job names", "A name shows once one of its jobs has run in this range.")
        self.table = Table("Types", grid, lambda one: one.name, empty)
        self._about = Pane(self._describe, "Duration")

    def compose(self) -> ComposeResult:
        yield from (Pane(self._draw_ranges, id="states"), self.table, self._about)

    def feeds(self) -> list[Feed[Any]]:
        return [self._feed]

    def _read(self) -> tuple[list[JobType], list[Deploy]]:
        since = self._ranges.length
        return self.ops.types.list(since=since), self.ops.reports.deploys(since=since)

    def _show(self, found: tuple[list[JobType], list[Deploy]]) -> None:
        types, self._deploys = found
        self.table.show(sorted((one for one in types if self.matches(one.name)), key=lambda one: not one.slowdown))

    def _draw_ranges(self, width: int, height: int) -> list[Line]:
        return [spread([blank(2), *self._ranges.line()], [*deploy_note(self.vitals, self._deploys), blank(2)], width)]

    def _share(self, one: JobType) -> Line:
        return [*cells.meter(one.share, 1, 16 if self.app.size.width >= 120 else 4), span(f"{one.share:5.0%}")]

    def _marks(self, axis: Axis) -> tuple[int, ...]:
        return tuple(axis.column(deploy.at) for deploy in self._deploys)

    def _trend(self, one: JobType) -> Line:
        if one.pause:
            return cells.state("paused")
        axis = _axis(one, max((self.app.size.width - 60) // 2 - 2, 8))
        bars = sparkline(axis.resampled(one.series), "warning" if one.slowdown else "accent", self._marks(axis))
        return [*bars, span(f" {one.slowdown.factor:.0f}x" if one.slowdown else "", "warning bold")]

    def _remarks(self, one: JobType, width: int) -> list[Line]:
        lines = wrap([span(one.pause.in_words(self.vitals.now), "notice")], width) if one.pause else []
        if slow := one.slowdown:
            change = f"{cells.duration(slow.before)} before, {cells.duration(slow.after)}"
            cause = f", after the {deploy_name(self.vitals, slow.deploy)}" if slow.deploy else ", with no deploy then"
            text = f"{slow.factor:.0f}x: {change} since {self.vitals.clock(slow.since)}{cause}"
            lines += labelled("slower", [span(text, "warning")], width, 8)
        return lines

    def _describe(self, width: int, height: int) -> Sequence[Line]:
        if (one := self.table.selected) is None or width <= SCALE_WIDTH:
            return []
        remarks, axis = self._remarks(one, width), _axis(one, width - SCALE_WIDTH)
        if (rows := height - len(remarks) - 1) < 1 or not one.series:
            return remarks
        values = tuple(value and value * 1_000 for value in axis.resampled(one.series))
        bars = bar_chart(values, "warning" if one.slowdown else "accent", rows, self._marks(axis), _milliseconds)
        return [*remarks, *bars, [blank(SCALE_WIDTH), *axis.labels(self.vitals.local)]]

    def move(self, key: str) -> bool:
        if step := turn_of(key):
            self._ranges.turn(step)
        return bool(step) or super().move(key)

    def offered_keys(self) -> list[Key]:
        console, one = self.console, self.table.selected
        if one is None:
            return [self._ranges.key(), *self.filter_keys()]
        return [
            Key("enter", "slowest", lambda: console.open(SlowestRuns(console, one.name, self._ranges.name))),
            name_pause_key(console, {target.name: target.pause for target in self.table.targets}),
            self._ranges.key(),
            *self.filter_keys(),
            Key("J", "jobs", lambda: console.open(Jobs(console, JobFilter(name=one.name)))),
            Key("space", "mark", self.table.toggle_mark),
            Key("c", "copy name", partial(console.copy, one.name)),
        ]

    def prepare(self) -> None:
        super().prepare()
        one = self.table.selected
        self._about.display, self._about.title = one is not None, f"Duration of {one and one.name}"
        self.share_height(self._about, 1 + (_TALL_CHART_LINES if self.is_tall else _CHART_LINES), taken=1)


class SlowestRuns(TableView[SlowRun]):
    def __init__(self, console: Console, name: str, since: str) -> None:
        super().__init__(console)
        grid = Grid[SlowRun](
            Column("ID", lambda run: cells.text(run.job_id, "muted"), right=True),
            Column("TOOK", lambda run: [span(cells.duration(run.duration), "strong")], right=True),
            Column("ENDED", lambda run: [span(self.vitals.instant(run.at))]),
            Column("STATE", lambda run: cells.state("failed" if run.has_failed else "succeeded")),
        )
        empty = partial(self.nothing, "runs", "None has ended in this range.")
        self.table = Table(f"Slowest runs of {name} in {since}", grid, lambda run: (run.job_id, run.at), empty)
        self._feed = Feed(lambda: self.ops.types.slowest(name, since=since), every=3, then=self.table.show)

    def feeds(self) -> list[Feed[Any]]:
        return [self._feed]

    def offered_keys(self) -> list[Key]:
        console, run = self.console, self.table.selected
        return [Key("enter", "detail", lambda: console.open(JobPage(console, run.job_id)))] if run else []
