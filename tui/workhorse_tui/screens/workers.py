"""Workers: whether each lives and polls, and which jobs it holds."""

from datetime import datetime
from functools import partial

from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.filters import JobFilter
from workhorse.model.text import counted
from workhorse.ops.words import restarts_in_words, worker_word
from workhorse_tui import cells
from workhorse_tui.actions.confirmed import worker_actions
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, blank, joined, span
from workhorse_tui.screens.base import JobsBelow, TableView
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.stack import stack_key
from workhorse_tui.vitals import Vitals
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import Table

_RECENT = 5


def by_health(vitals: Vitals, worker: WorkerInfo) -> tuple[bool, bool, int]:
    return vitals.is_replaced(worker), worker.alive, worker.id


def worker_state(vitals: Vitals, worker: WorkerInfo) -> Line:
    return cells.state(worker_word(worker, vitals.workers))


def worker_keys(console: Console, worker: WorkerInfo) -> list[Key]:
    return [*worker_actions(console, worker), *(stack_key(console, job) for job in worker.abandoned[:1])]


def busy_meter(worker: WorkerInfo, bar: int) -> Line:
    meter = cells.meter(worker.busy, worker.pool_size, bar, "accent" if worker.alive else "critical")
    return [*meter, blank(), span(worker.busy), span(f"/{worker.pool_size}", "muted")]


def heartbeat(vitals: Vitals, worker: WorkerInfo) -> Line:
    return _time_since(vitals, worker.heartbeat_at, "" if worker.alive or vitals.is_replaced(worker) else "critical")


def _time_since(vitals: Vitals, since: datetime | None, role: str = "") -> Line:
    """Shows an age, but a short one only as "<5s", so that a list of healthy workers stands still."""
    if since and (vitals.now - since).total_seconds() < _RECENT and not role:
        return [span(f"<{_RECENT}s", "muted")]
    return vitals.age(since, role)


def _detail(worker: WorkerInfo) -> Line:
    jobs = " ".join(f"#{job}" for job in worker.abandoned)
    threads = [span(f"{counted(len(worker.abandoned), 'abandoned thread')}: {jobs}", "warning")] if jobs else []
    first = cells.text(worker.error, "critical") if worker.error else [span(f"queues: {worker.queues}", "muted")]
    restarts = [span(restarts_in_words(worker), "warning")] if worker.restarts else []
    return joined([restarts, first, threads])


def _jobs_of(worker: WorkerInfo) -> JobFilter:
    return JobFilter(states=("running",), worker_id=worker.id)


class Workers(TableView[WorkerInfo]):
    filter_example = "any part of a host, pid, state or application"

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        vitals = self.vitals
        grid = Grid[WorkerInfo](
            Column("HOST", lambda worker: cells.text(worker.host), elastic=True, order=lambda worker: worker.host),
            Column("APP", lambda one: cells.text(one.application, "accent"), elastic=True, is_wanted=self._has_several),
            Column("PID", lambda worker: cells.text(worker.pid, "muted"), right=True),
            Column("SLOT", lambda worker: cells.text(worker.slot, "muted"), elastic=True, from_width=120),
            Column("STATE", partial(worker_state, vitals), order=lambda worker: worker.state),
            Column(
                "BUSY",
                lambda worker: busy_meter(worker, 16 if self.app.size.width > 120 else 6),
                order=lambda worker: -worker.busy,
            ),
            Column(
                "MEMORY",
                lambda worker: cells.text(f"{worker.memory_mb:,} MB"),
                right=True,
                order=lambda worker: worker.memory_mb,
            ),
            Column("SEEN", partial(heartbeat, vitals), right=True),
            Column("POLLED", lambda worker: _time_since(vitals, worker.polled_at), right=True, from_width=90),
            Column(
                "UP",
                lambda worker: vitals.age(worker.started_at),
                right=True,
                from_width=100,
                order=lambda worker: -worker.started_at.timestamp(),
            ),
            Column("RELEASE", lambda worker: cells.text(worker.release, "muted"), elastic=True, from_width=140),
            Column("DETAIL", _detail, elastic=True, most_lines=4),
        )
        advice = "Start one with `workhorse run`, or this console with --workers 4."
        self.table = Table("Workers", grid, lambda worker: worker.id, partial(self.nothing, "workers", advice))
        self.below = JobsBelow(self, "Its jobs", _jobs_of)

    def _has_several(self) -> bool:
        return len({worker.application for worker in self.vitals.workers}) > 1

    def offered_keys(self) -> list[Key]:
        console, worker = self.console, self.table.selected
        if worker is None:
            return self.filter_keys()
        return [
            *worker_keys(console, worker),
            Key("enter", "jobs", lambda: console.open(Jobs(console, _jobs_of(worker), f"Jobs of {worker.label}"))),
            *self.filter_keys(),
            Key("c", "copy name", partial(console.copy, worker.label)),
        ]

    def prepare(self) -> None:
        matching = [one for one in self.vitals.workers if self.matches(one.label, one.state, one.application or "")]
        self.table.show(sorted(matching, key=partial(by_health, self.vitals)))
        super().prepare()
