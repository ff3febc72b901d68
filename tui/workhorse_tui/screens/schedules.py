"""Schedules: when each runs next, how late it is, and how its last runs ended."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from textual.app import ComposeResult

from workhorse.model.filters import JobFilter
from workhorse.model.text import counted, masked
from workhorse.model.times import brief
from workhorse.ops.words import schedule_word
from workhorse.problems.kinds import Problem
from workhorse.schedules.records import Schedule
from workhorse_tui import cells
from workhorse_tui.actions.bulk import matching_key
from workhorse_tui.actions.confirmed import run_now_key
from workhorse_tui.actions.pausing import schedule_pause_key
from workhorse_tui.actions.schedules import remove_key, set_time_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, fact_lines, joined, labelled, span
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import SelectionFeed, TableView
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.tracks import SIGNS, run_in_words
from workhorse_tui.theme import role_of
from workhorse_tui.vitals import Vitals
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.table import Table

_SIGNS = {"succeeded": "✓", "failed": "✗", "expired": "e", "cancelled": "c"}
_RANKS = {"paused": 2, "removed": 2, "retired": 4}  # A schedule with a problem ranks 1, and any other 3.
_UPCOMING = 3
_MOST_PAST, _LEAST_LISTED = 12, 3
_NOTICEABLY_LATE = 20  # A lateness of fewer seconds may only mean that the list was read a while ago.
_BACKLOG_FROM = 3
_MOST_SET = 100  # So many of those that were set at run time are listed, beside those in trouble.


class RankedSchedules:
    """Joins the schedules with their problems, and sorts those that need attention first."""

    def __init__(self, vitals: Vitals, feed: Feed[list[Schedule]]) -> None:
        self._vitals, self._feed = vitals, feed
        self._as_of: object = None
        self._ranked: list[Schedule] = []
        self.problems: dict[str, Problem] = {}

    def ranked(self) -> list[Schedule] | None:
        if self._feed.value is None:
            return None
        if self._as_of != (as_of := (self._feed.read_at, self._vitals.problem_feed.read_at)):
            self._as_of = as_of
            self.problems = {one.schedule: one for one in reversed(self._vitals.problems) if one.schedule}
            self._ranked = sorted(self._feed.value, key=self._rank)
        return self._ranked

    def _rank(self, schedule: Schedule) -> tuple[int, int]:
        # A schedule with a backlog stays on top when it is paused, since the next step is to cancel its jobs.
        if schedule.open_runs >= _BACKLOG_FROM:
            return 0, -schedule.open_runs
        problem = self.problems.get(schedule.key)
        return 1 if problem and problem.severity != "notice" else _RANKS.get(self.status(schedule), 3), 0

    def status(self, schedule: Schedule) -> str:
        return schedule_word(schedule, self._vitals.time_of(self._feed))

    def next_run(self, schedule: Schedule) -> Line:
        if schedule.pause or schedule.removed_at or (schedule.declaration.every and schedule.open_runs):
            return cells.NOTHING
        if schedule.declaration.is_at_boot:
            return [span("at boot")]
        return [span(cells.relative(schedule.next_at, self._vitals.time_of(self._feed)))]

    def lateness(self, schedule: Schedule) -> Line:
        problem = self.problems.get(schedule.key)
        if problem and problem.kind == "expiries" and problem.job:
            return self._vitals.age(problem.job.perform_at, "warning")
        if problem and problem.kind == "schedule_late":
            return self._vitals.age(problem.since, "critical")
        behind = schedule.lateness(self._vitals.time_of(self._feed))
        return cells.text(brief(behind) if behind.total_seconds() >= _NOTICEABLY_LATE else None)

    def brief_grid(self) -> Grid[Schedule]:
        return Grid(
            Column("SCHEDULE", lambda one: cells.text(one.key), elastic=True),
            Column("LAST RUNS", partial(_outcomes, 8), from_width=56),
            Column("NEXT", self.next_run, right=True, from_width=34),
            Column("STATUS", lambda one: cells.state(self.status(one))),
        )


def _outcomes(most: int, schedule: Schedule) -> Line:
    return [span(_SIGNS[state], role_of(state)) for state in schedule.recent[-most:]] or cells.NOTHING


def schedule_keys(console: Console, targets: Sequence[Schedule], schedule: Schedule | None) -> list[Key]:
    """Returns the key that pauses `targets`, and those that act on the selected `schedule`."""
    keys = [schedule_pause_key(console, {one.key: one.pause for one in targets})] if targets else []
    if schedule is None:
        return keys
    waiting = JobFilter(states=("waiting",), schedule=schedule.key)
    keys += [run_now_key(console, schedule.key), matching_key(console, "x", "cancel waiting", "cancel", waiting)]
    if schedule.set_at_run_time:
        keys.append(set_time_key(console, schedule))
    if schedule.set_at_run_time or schedule.removed_at:
        keys.append(remove_key(console, schedule))
    return keys


class Schedules(TableView[Schedule]):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._feed = Feed(lambda: self.ops.schedules.notable(others=_MOST_SET, match=self.filter_text or None))
        self._applications = Feed(
            lambda: self.ops.schedules.applications(one.key for one in self._feed.value or ()), every=3
        )
        self._ranking = ranking = RankedSchedules(self.vitals, self._feed)
        grid = Grid[Schedule](
            Column("SCHEDULE", lambda one: cells.text(one.key), elastic=True, order=lambda one: one.key),
            Column("APP", self._application, elastic=True, is_wanted=self._has_several),
            Column("STATUS", lambda one: cells.state(ranking.status(one)), order=ranking.status),
            Column("WHEN", lambda one: cells.text(one.declaration.expression, "accent"), elastic=True),
            Column("ZONE", lambda one: cells.text(one.declaration.timezone, "muted"), elastic=True),
            Column("NEXT", ranking.next_run, right=True, order=lambda one: -one.next_at.timestamp()),
            Column("LATE", ranking.lateness, right=True, from_width=90),
            Column(
                "UNFINISHED",
                lambda one: cells.count(one.open_runs),
                True,
                from_width=90,
                order=lambda one: one.open_runs,
            ),
            Column("LAST RUNS", lambda one: _outcomes(20 if self.app.size.width > 130 else 9, one)),
            Column("SUCCEEDED", lambda one: self.vitals.age(one.last_success_at), right=True, from_width=130),
            Column("JOB", lambda one: cells.text(one.declaration.job, "muted"), elastic=True, from_width=130),
        )
        advice = "Define one with app.schedule() or in workhorse.toml, and start a worker."
        self.table = Table("Schedules", grid, lambda one: one.key, partial(self.nothing, "schedules", advice))
        self._past = SelectionFeed(
            self.table, lambda one: self.ops.schedules.past_runs(one.key, limit=_MOST_PAST + one.open_runs)
        )
        self._about = Pane(self._describe, "Selected schedule")

    def _application(self, schedule: Schedule) -> Line:
        return cells.text((self._applications.value or {}).get(schedule.key), "accent")

    def _has_several(self) -> bool:
        names = {*(self._applications.value or {}).values(), *(worker.application for worker in self.vitals.workers)}
        return len(names) > 1

    def compose(self) -> ComposeResult:
        yield from (self.table, self._about)

    def feeds(self) -> list[Feed[Any]]:
        return [self._feed, self._past.feed, self._applications]

    def offered_keys(self) -> list[Key]:
        console, schedule = self.console, self.table.selected
        keys = schedule_keys(console, self.table.targets, schedule)
        if schedule is None:
            return keys + self.filter_keys()
        return [
            *keys,
            Key("enter", "jobs", lambda: console.open(Jobs(console, JobFilter(schedule=schedule.key)))),
            *self.filter_keys(),
            Key("space", "mark", self.table.toggle_mark),
            Key("c", "copy key", partial(console.copy, schedule.key)),
        ]

    def position(self) -> str:
        may_be_cut = sum(one.set_at_run_time for one in self._feed.value or []) >= _MOST_SET
        return super().position() + "+; / finds the others" * may_be_cut

    def prepare(self) -> None:
        self.table.show(self._ranking.ranked())
        super().prepare()
        self._about.display = self.table.selected is not None
        self.share_height(self._about, len(self._describe(self.app.size.width - 4, self.app.size.height)))

    def _past_runs(self, width: int, room: int) -> list[Line]:
        """Lists the latest runs, one on each line, or side by side where there is no room for that."""
        runs = [run for run in self._past.feed.value or [] if run.outcome != "waiting"][:_MOST_PAST]
        lines = [[span(f"{self.vitals.instant(one.occurrence)}  "), *run_in_words(one, self.vitals)] for one in runs]
        if len(lines) > room and room < _LEAST_LISTED:
            took = (
                [
                    span(_SIGNS.get(one.outcome) or SIGNS[one.outcome], role_of(one.outcome)),
                    span(f" {cells.duration(one.duration)}"),
                ]
                for one in runs
            )
            lines = [joined(took)]
        return [[*labelled("" if n else "past runs", [], width)[0], *line] for n, line in enumerate(lines)]

    def _describe(self, width: int, height: int) -> Sequence[Line]:
        if (schedule := self.table.selected) is None:
            return []
        declaration, now, problem = schedule.declaration, self.vitals.now, self._ranking.problems.get(schedule.key)
        moments = [schedule.next_at]
        while declaration.calendar and len(moments) < _UPCOMING:
            moments.append(declaration.calendar.after(max(moments[-1], now)))
        policy = [f"catch up: {declaration.catch_up}", f"overlap: {declaration.overlap}"]
        limits = {"jitter": declaration.jitter, "grace": declaration.grace, "expires after": declaration.expires_after}
        policy += [f"{name} {brief(seconds)}" for name, seconds in limits.items() if seconds]
        queue = f" in queue {declaration.options.queue}" if declaration.options.queue else ""
        upcoming = f"{', '.join(map(self.vitals.instant, moments))} {self.vitals.zone_name}"
        params = json.dumps(masked(json.loads(declaration.arguments))) if schedule.set_at_run_time else ""
        facts = {
            "status": span(problem.summary.removeprefix(f"{schedule.key} "), problem.severity) if problem else None,
            "runs": span(f"{declaration.job}{queue}, {declaration.expression} ({declaration.timezone})"),
            "set": span(f"at run time, with {params}") if schedule.set_at_run_time else None,
            "program": span(shown) if (shown := declaration.command or declaration.program) else None,
            "next": span("at each boot" if declaration.is_at_boot else upcoming),
            "policy": span(", ".join(policy)),
            "unfinished": span(counted(schedule.open_runs, "run")) if schedule.open_runs else None,
            "catch-up": span(schedule.last_dropped, "warning") if schedule.last_dropped else None,
        }
        lines = fact_lines(facts, width)[: max(height - 1, 1)]
        return lines + self._past_runs(width, height - len(lines))
