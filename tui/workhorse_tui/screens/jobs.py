"""Jobs by state, with a filter that runs in the database."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgspec
from textual.app import ComposeResult

from workhorse.model.filters import FILTER_KEYS, MOST_IDS, JobFilter
from workhorse.model.records import Job
from workhorse.model.states import STATES, WAITING
from workhorse_tui.actions.bulk import matching_key
from workhorse_tui.actions.jobs import job_keys
from workhorse_tui.actions.moving import move_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, turn_of
from workhorse_tui.lines import Line, blank, joined, span
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import Row, SelectionFeed
from workhorse_tui.screens.columns import job_grid
from workhorse_tui.screens.job_detail import MOST_ATTEMPTS, JobPage, describe_job
from workhorse_tui.screens.paged import PagedView
from workhorse_tui.screens.search import Search
from workhorse_tui.screens.stack import keys_of
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.table import Table

_TABS = ("all", "running", "waiting", "failed", "expired", "cancelled", "succeeded")
_QUOTED = ' "\\'
_COUNT_CAP = 10_000


class Jobs(PagedView[Job]):
    filter_example = "state:failed name:send_* since:2h took:>1s any words"
    stride = 5_000

    def __init__(self, console: Console, where: JobFilter | None = None, title: str | None = None) -> None:
        super().__init__(console)
        self.title_tells_filter = title is not None
        self._where = where or JobFilter()
        self.filter_text = str(self._where)
        advice = "Enqueue one with `workhorse enqueue NAME`, or from your application."
        grid, empty = job_grid(self.vitals, self.window), partial(self.nothing, "jobs", advice)
        self.table = Table(title or "Jobs", grid, lambda job: job.id, empty)
        self._search = self._new_search()
        self._total = Feed(lambda: self.ops.jobs.count(self._where, cap=_COUNT_CAP), every=3)
        self._detail = SelectionFeed(self.table, lambda job: self.ops.jobs.detail(job.id, limit=MOST_ATTEMPTS))
        self._preview = Pane(self._draw_preview, "Selected job", id="preview")

    def compose(self) -> ComposeResult:
        yield Pane(self._draw_states, id="states")
        yield Row(self.table, self._preview)

    def _new_search(self) -> Search | None:
        return Search(self.console, self._where, self.window.reread) if self._where.is_search else None

    def read(self, after: Job | None, limit: int) -> list[Job]:
        if search := self._search:
            return search.read(after, limit)
        # Naming all states sorts the list by state, so that it stands still while new jobs pour in.
        where = JobFilter(states=STATES) if self._where == JobFilter() else self._where
        return self.ops.jobs.list(where, limit=limit, after=after)

    def feeds(self) -> list[Feed[Any]]:
        beside = [self._detail.feed] if self.app.screen.has_class("-wide") else []
        return [*super().feeds(), *beside, *([] if self.is_whole or self._search else [self._total])]

    def complete(self, begun: str) -> Sequence[str]:
        """Returns the filter's keys, or after a key the values that are on screen or known to a worker."""
        key, has_key, _ = begun.partition(":")
        jobs, workers = self.table.rows, self.vitals.workers
        values: dict[str, Iterable[str | None]] = {
            "queue": [*(job.queue for job in jobs), *(name for one in workers for name in one.queue_rules)],
            "name": [*(job.name for job in jobs), *(name for one in workers for name in one.job_names)],
            "schedule": [*(job.schedule for job in jobs), *(key for one in workers for key in one.schedules)],
            "error": [job.error_type for job in jobs],
            "worker": [*(job.owner for job in jobs), *(one.label for one in workers)],
        }
        known = values.get(key) or (FILTER_KEYS[key].values if key in FILTER_KEYS else ())
        if not has_key:
            return [f"{key}:" for key in FILTER_KEYS]
        return [f"{key}:{json.dumps(one, ensure_ascii=False) if {*one} & {*_QUOTED} else one}" for one in known if one]

    def set_filter(self, text: str) -> None:
        self._narrow(JobFilter.parse(text, self.vitals.zone))

    def _narrow(self, where: JobFilter) -> None:
        self._where, self.filter_text = where, str(where)
        self.table.title, self.title_tells_filter = "Jobs", False
        if self._search:
            self._search.stop()
        self._search = self._new_search()
        self.rewind()
        self._total.restart()

    @property
    def _tab(self) -> str:
        return ",".join(self._where.states) or "all"

    def _turn(self, step: int) -> None:
        tab = _TABS[(_TABS.index(self._tab) + step) % len(_TABS)] if self._tab in _TABS else "all"
        self._narrow(msgspec.structs.replace(self._where, states=() if tab == "all" else (tab,)))

    def move(self, key: str) -> bool:
        if step := turn_of(key):
            self._turn(step)
        return bool(step) or super().move(key)

    def offered_keys(self) -> list[Key]:
        console, table, job = self.console, self.table, self.table.selected
        keys = keys_of(console, job) if job and not table.marks else job_keys(console, table.targets, table.marks.clear)
        keys += [Key("enter", "detail", lambda: console.open(JobPage(console, job.id)))] if job else []
        keys += [*self.filter_keys(), Key("tab", "state", partial(self._turn, 1)), *self._move_keys()]
        if self._search and self._search.is_under_way:
            keys = [Key("esc", "stop searching", self._search.stop), *(key for key in keys if key.name != "esc")]
        keys += [
            matching_key(console, "R", "retry all", "reset", self._where),
            matching_key(console, "X", "cancel all", "cancel", self._where),
        ]
        if job:
            ids = " ".join(str(target.id) for target in table.targets)
            keys += [Key("space", "mark", table.toggle_mark), Key("c", "copy id", partial(console.copy, ids))]
        return keys

    def _move_keys(self) -> list[Key]:
        if marks := self.table.marks:
            marked = JobFilter(ids=tuple(sorted(job.id for job in marks.values())))
            return [move_key(self.console, "move marked", marked, marks.clear)] * (len(marks) <= MOST_IDS)
        may_wait = not self._where.phases or not {*self._where.phases}.isdisjoint(WAITING)
        return [move_key(self.console, "move all", self._where)] * may_wait

    def prepare(self) -> None:
        if self._search:
            self._search.go_on(self.rows_wanted)
        super().prepare()

    def position(self, total: int | None = None) -> str:
        place = super().position(None if self.is_whole else self._total.value)
        return f"{place}, {self._search.progress}" if self._search and self._search.progress else place

    def nothing(self, what: str, advice: str) -> list[Line]:
        if self._search and self._search.progress:
            return [[span(f"No match so far; {self._search.progress}", "muted")]]
        return super().nothing(what, advice)

    def _draw_states(self, width: int, height: int) -> list[Line]:
        names = dict.fromkeys((*_TABS, self._tab))
        tabs = ([span(f" {tab} ", "chosen" if tab == self._tab else "muted")] for tab in names)
        return [[blank(), *joined(tabs, 0)]]

    def _draw_preview(self, width: int, height: int) -> list[Line]:
        detail = self._detail.feed.value
        return describe_job(detail, self.vitals, width, height) if detail else []
