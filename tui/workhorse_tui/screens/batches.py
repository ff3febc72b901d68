"""Batches: how far each has come, and what holds it."""

from functools import partial

from workhorse.batches.records import Batch
from workhorse.model.filters import JobFilter
from workhorse.model.states import EXPIRED, FAILED
from workhorse.model.values import as_id
from workhorse_tui import cells
from workhorse_tui.actions.bulk import matching_key
from workhorse_tui.actions.confirmed import cancel_batch_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span
from workhorse_tui.screens.base import JobsBelow
from workhorse_tui.screens.job_detail import open_job
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.paged import PagedView
from workhorse_tui.widgets.grid import Column, Grid
from workhorse_tui.widgets.table import Table

_SEARCHED = 1_000
_METER_ROLES = {"held": "critical", "running": "accent", "finished": "good"}


def batch_keys(console: Console, batch: Batch) -> list[Key]:
    """Returns the keys that change a batch."""
    if batch.ended_at:
        return []
    failed = JobFilter(states=(FAILED, EXPIRED), batch=batch.id)
    mending = [
        matching_key(console, "r", "retry failed", "reset", failed),
        matching_key(console, "x", "cancel failed", "cancel", failed)._replace(alias=None),
    ]
    return [*(mending if batch.failed else []), cancel_batch_key(console, batch.id)]


def _meter(batch: Batch) -> Line:
    return cells.meter(batch.succeeded, batch.total, 10, _METER_ROLES.get(batch.state, "muted"))


def _succeeded(batch: Batch) -> Line:
    return [span(f"{batch.succeeded:,}"), span(f"/{batch.total:,}", "muted")]


class Batches(PagedView[Batch]):
    filter_example = f"an id; or a state or description, in the latest {_SEARCHED:,}"

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        grid = Grid[Batch](
            Column("ID", lambda batch: cells.text(batch.id, "muted"), right=True, order=lambda batch: batch.id),
            Column("BATCH", lambda batch: cells.text(batch.description), elastic=True),
            Column("STATE", lambda batch: cells.state(batch.state), order=lambda batch: batch.state),
            Column("", _meter, from_width=90),
            Column("SUCCEEDED", _succeeded, right=True, order=lambda batch: batch.total),
            Column("FAILED", lambda one: cells.count(one.failed, "critical"), right=True, order=lambda one: one.failed),
            Column("CANCELLED", lambda batch: cells.count(batch.cancelled), right=True),
            Column(
                "AGE", lambda batch: self.vitals.age(batch.created_at, feed=self.window), right=True, from_width=100
            ),
            Column("THEN", lambda batch: cells.text(batch.then), elastic=True),
        )
        empty = partial(self.nothing, "batches", "The jobs that are enqueued in `with app.batch():` make one.")
        self.table = Table("Batches", grid, lambda batch: batch.id, empty)
        self.below = JobsBelow(self, "Its members", self._notable_members)

    @staticmethod
    def _notable_members(batch: Batch) -> JobFilter:
        return JobFilter(states=(FAILED, EXPIRED) if batch.state == "held" else (), batch=batch.id)

    def read(self, after: Batch | None, limit: int) -> list[Batch]:
        if (id := as_id(self.filter_text)) is not None:
            return [one for one in self.ops.batches.list(limit=1, before=min(id + 1, 2**63 - 1)) if one.id == id]
        found = self.ops.batches.list(
            limit=_SEARCHED if self.filter_text else limit, before=after.id if after else None
        )
        return [one for one in found if self.matches(one.state, one.description or "", one.then or "")][:limit]

    def offered_keys(self) -> list[Key]:
        console, batch = self.console, self.table.selected
        if batch is None:
            return self.filter_keys()
        members = Key("enter", "members", lambda: console.open(Jobs(console, JobFilter(batch=batch.id))))
        then = [Key("]", f"open #{batch.then_id}", partial(open_job, console, batch.then_id))] if batch.then_id else []
        return [members, *batch_keys(console, batch), *then, *self.filter_keys()]
