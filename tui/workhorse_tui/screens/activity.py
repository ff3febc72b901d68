"""The charts of due, done and failed jobs."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from workhorse.history.records import Deploy, Minute
from workhorse_tui import cells
from workhorse_tui.charts import SCALE_WIDTH, Axis, bar_chart
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, blank, span
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import Row
from workhorse_tui.screens.ranges import Ranges, deploy_note
from workhorse_tui.widgets.pane import Pane

_STEPS, _MOST_PERIODS = (1, 10, 60, 360), 170  # The steps are minutes.
_CHARTS = {"due": ("Due", "accent"), "succeeded": ("Done", "good"), "failed": ("Failed", "critical")}


class Activity(Row):
    def __init__(self, console: Console) -> None:
        self._panes = {name: Pane(partial(self._draw, name), title) for name, (title, _) in _CHARTS.items()}
        super().__init__(*self._panes.values())
        self._session, self._vitals = console.session, console.vitals
        self.feed = Feed(self._read, every=2)
        self._ranges = Ranges(self.feed.restart)

    def range_key(self) -> Key:
        return self._ranges.key()

    def _read(self) -> tuple[list[Minute], list[Deploy]]:
        reports, length = self._session.app.reports, self._ranges.length
        minutes = length // timedelta(minutes=1)
        step = next(step for step in _STEPS if minutes // step <= _MOST_PERIODS)
        return self._session.amend_history(reports.activity(minutes, step)), reports.deploys(since=length)

    def _draw(self, name: str, width: int, height: int) -> Sequence[Line]:
        summary, pane = self._vitals.summary_feed.value, self._panes[name]
        if not self.feed.value or not summary or width <= SCALE_WIDTH:
            return []
        periods, deploys = self.feed.value
        step = periods[1].at - periods[0].at
        values: list[float | None] = [getattr(period, name) for period in periods]
        amount: int
        if name == "due":
            values[-1], amount, unit = int(summary.due), summary.due, " now"
        else:
            total = int(sum(value or 0 for value in values))
            values = [(value or 0) / (step / timedelta(minutes=1)) for value in values]
            # The period in progress is at least as high as the one before, or it would look like a slump.
            latest = max(value or 0 for value in values[-2:])
            amount, unit = (total, f" in {self._ranges.name}") if name == "failed" else (round(latest), "/min")
            values[-1] = values[-1] if name == "failed" else latest
        axis = Axis(periods[0].at, periods[-1].at + step, width - SCALE_WIDTH)
        pane.note = [span(cells.number(amount), "strong"), span(unit, "muted")]
        feet = {"due": self._ranges.line(), "succeeded": deploy_note(self._vitals, deploys)}
        pane.foot = feet.get(name, []), []
        marks = tuple(axis.column(deploy.at) for deploy in deploys)
        bars = bar_chart(tuple(axis.resampled(values)), _CHARTS[name][1], height - 1, marks)
        return [*bars, [blank(SCALE_WIDTH), *axis.labels(self._vitals.local)]]
