"""Batches that cannot end, because a member has failed or expired."""

from collections.abc import Iterator

from workhorse.batches.records import Batch, batch_label, batch_progress
from workhorse.core import job_queries
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.model.states import EXPIRED, FAILED
from workhorse.model.text import counted
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import DEPTH_CAP
from workhorse.problems.remedies import command, command_for
from workhorse.problems.view import MOST_HELD_BATCHES, SystemView


def find(view: SystemView) -> Iterator[Problem]:
    if len(view.held_batches) > MOST_HELD_BATCHES:  # One outage has hit them all, and each would alert.
        yield _many(view)
    else:
        yield from (_one(batch, view) for batch in view.held_batches)


def _one(batch: Batch, view: SystemView) -> Problem:
    members = JobFilter(states=(FAILED, EXPIRED), batch=batch.id)
    latest, them = _latest(members, view), "it" if batch.failed == 1 else "them"
    goes_on = f"so that {batch.then} runs" if batch.then else "so that the batch ends"
    waits = f"; {batch.then} waits" if batch.then else ""
    return Problem.of(
        "batch_held",
        batch.id,
        f"{batch_label(batch)} is held by {counted(batch.failed, 'failed job')}{waits}",
        _cause(latest),
        f"Run {them} again with {command_for('reset', members)}, or go on without {them}, {goes_on}: "
        f"{command_for('cancel', members)}. Or give it all up: {command('batches cancel {}', batch.id)}.",
        console_remedy=f"`r` retries {them}; `x` cancels {them}, {goes_on}; `X` cancels the batch.",
        since=latest and latest.finished_at,
        job=latest,
        jobs=members,
        count=batch.failed,
        batch=batch.id,
        details=(batch_progress(batch),),
    )


def _many(view: SystemView) -> Problem:
    members = JobFilter(states=(FAILED, EXPIRED), holds_batch=True)
    latest, count = _latest(members, view), job_queries.count(view.conn, members, DEPTH_CAP)
    return Problem.of(
        "batch_held",
        "many",
        f"over {MOST_HELD_BATCHES} batches are held by {count} failed jobs",
        _cause(latest),
        f"Run them again with {command_for('reset', members)}, or go on without them: "
        f"{command_for('cancel', members)}. See the batches with {command('batches list --unfinished')}.",
        console_remedy="`r` retries them; `x` cancels them, and the batches go on. The Batches screen has each batch.",
        since=latest and latest.finished_at,
        job=latest,
        jobs=members,
        count=count,
    )


def _latest(members: JobFilter, view: SystemView) -> Job | None:
    return next(iter(job_queries.page(view.conn, members, 1, None)), None)


def _cause(job: Job | None) -> str:
    if job is None:
        return "A member has failed."
    return f"#{job.id} {job.name} " + ("expired before it started." if job.phase == EXPIRED else f"failed: {job.error}")
