"""The columns of jobs and of the action log, which several screens show."""

from datetime import datetime
from typing import Any

from workhorse.model.records import Action, Job
from workhorse.model.states import HELD
from workhorse.model.times import brief
from workhorse_tui import cells
from workhorse_tui.actions.entries import target_of, verb_of
from workhorse_tui.lines import Line, joined, span
from workhorse_tui.refresh import Feed
from workhorse_tui.vitals import Vitals
from workhorse_tui.widgets.grid import Column, Grid


def job_grid(vitals: Vitals, feed: Feed[Any]) -> Grid[Job]:
    def moment(job: Job) -> datetime:
        return (job.locked_at if job.phase in HELD else job.finished_at) or job.perform_at

    def when(job: Job) -> Line:
        now = vitals.time_of(feed)
        if job.phase in HELD:
            return [span(f"for {brief(now - moment(job))}")]
        return [span(cells.relative(cells.coarse(moment(job), now), now), "muted")]

    def duration(job: Job) -> Line:
        return cells.NOTHING if job.duration() is None else [span(cells.duration(job.duration()))]

    def about(job: Job) -> Line:
        if job.error:
            return [span(job.error[:300], "critical" if job.state == "failed" else "muted")]
        description = [span(job.description)] if job.description else []
        return joined([description, [span(cells.arguments(job.arguments)[:300], "muted")]])

    return Grid(
        Column("ID", lambda job: cells.text(job.id, "muted"), right=True, order=lambda job: job.id),
        Column("STATE", lambda job: cells.state(vitals.state_of(job)), order=vitals.state_of),
        Column("JOB", lambda job: cells.text(job.name), elastic=True, order=lambda job: job.name),
        Column("QUEUE", lambda job: cells.text(job.queue, "accent"), elastic=True, order=lambda job: job.queue),
        Column(
            "PRIO", lambda job: cells.count(job.priority), right=True, from_width=110, order=lambda job: job.priority
        ),
        Column("TRY", lambda job: cells.count(job.attempt), right=True, from_width=110, order=lambda job: job.attempt),
        Column("WHEN", when, right=True, order=moment),
        Column("TOOK", duration, right=True, order=Job.duration, from_width=70),
        Column("WORKER", lambda job: cells.text(job.owner, "muted"), elastic=True, from_width=110),
        Column("DETAIL", about, elastic=True, from_width=70),
    )


def action_grid(vitals: Vitals, most_lines: int = 1) -> Grid[Action]:
    def what(entry: Action) -> Line:
        return joined([[span(target_of(entry))], [span(entry.outcome, "muted")] if entry.outcome else []])

    return Grid(
        Column("WHEN", lambda entry: cells.text(vitals.instant(entry.at), "muted"), order=lambda entry: entry.id),
        Column("WHO", lambda entry: cells.text(entry.actor), elastic=True, order=lambda entry: entry.actor),
        Column(
            "DID",
            lambda entry: cells.text(verb_of(entry), "warning" if entry.action == "recover" else "accent"),
            order=verb_of,
        ),
        Column("WHAT", what, elastic=True, most_lines=most_lines),
    )
