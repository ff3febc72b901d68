"""Problems with work that waits."""

from collections.abc import Collection, Iterator
from typing import Any

from workhorse.core import job_queries, misfits
from workhorse.core.liveness import worker_rows
from workhorse.core.queues import queue_queries
from workhorse.core.survey import ready_lanes
from workhorse.db.connection import Connection
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE
from workhorse.model.records import Count, Job
from workhorse.model.states import LATER, PARKED
from workhorse.ops import job_actions
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for, paused, some
from workhorse.problems.view import SystemView
from workhorse.schedules.declaration import COMMAND_PREFIX

NO_WORKER_RUNS = "unserved:"  # The key of that problem.
DEPTH_CAP = 10_000

_MOST_LISTED = 50
_HEADS_PER_NAME = 2_000
_OVERDUE_LOOKED_AT = 200


def find(view: SystemView) -> Iterator[Problem]:
    settings, pauses = view.settings, view.paused_queues
    for job in queue_queries.failed_holders(view.conn, _MOST_LISTED):
        if job.queue and settings.rule(job.queue).ordered:
            yield _held(job, count_due(view.conn, job.queue), job_actions.in_the_way_of_reset(view.conn, job.id))
    if view.running:
        yield from _unserved(view)
    elif _has_due_work(view, pauses):
        due = count_due(view.conn)
        cause = "Jobs are due, and no worker is there to take them."
        remedy = f"Start one: {command('start')}, or {command('run')}."
        yield Problem.of("unserved", "", f"no worker is running; {due or 'some'} due", cause, remedy, count=due)
    for queue, pause in pauses.items():
        if not pause.is_snooze:
            yield paused("queue", queue, f"queue {queue}", pause, view.now)
    for name, pause in view.name_pauses.items():
        if not pause.is_snooze:
            held = {queue for _, queue in queue_queries.ready_in_lane(view.conn, f"+{name}", _MOST_LISTED) if queue}
            details = [f"it holds {'queues' if len(held) > 1 else 'queue'} {some(sorted(held))}"] * bool(held)
            yield paused("name", name, f"jobs named {name}", pause, view.now, *details)


def count_due(conn: Connection, queue: str | None = None) -> Count:
    return job_queries.count(conn, JobFilter(states=("due",), queue=queue), DEPTH_CAP)


def _held(job: Job, behind: Count, successor: int | None) -> Problem:
    summary = f"#{job.id} {job.name} failed and holds ordered queue {job.queue}, {behind} behind"
    again, skip = command("jobs reset {}", job.id), command("jobs cancel {}", job.id)
    cause, remedy = job.error or "The job failed.", f"Try again with {again}, or go on without it: {skip}."
    details: dict[str, Any] = {"since": job.finished_at, "job": job, "queue": job.queue, "count": behind}
    details["console_remedy"] = "`r` retries it; `x` cancels it, and the queue goes on."
    if successor:  # A reset would be refused.
        stands_in = f"#{successor} is enqueued to do its work"
        remedy, details["console_remedy"] = (
            f"{stands_in}, so go on without it: {skip}.",
            f"{stands_in}; `x` cancels this.",
        )
    return Problem.of("held", job.queue, summary, cause, remedy, **details)


def _has_due_work(view: SystemView, pauses: Collection[str]) -> bool:
    """With no worker, nothing is promoted or settled either, so due jobs are in every waiting phase."""
    if any(lane[1:] not in view.paused_names for lane in ready_lanes(view.conn)):
        return True
    if any(queue not in pauses for queue in queue_queries.names_in_phase(view.conn, PARKED, None, len(pauses) + 1)):
        return True
    earliest = job_queries.page(view.conn, JobFilter(states=(LATER,)), _OVERDUE_LOOKED_AT, None)
    overdue = [job for job in earliest if job.perform_at <= view.now and job.queue not in pauses]
    return len(overdue) > len(job_queries.unfinished_twins(view.conn, overdue))


def _unserved(view: SystemView) -> Iterator[Problem]:
    # The first job of each name that nobody knows, and of each queue that nobody serves.
    by_name: dict[str, int] = {}
    by_queue: dict[str | None, int] = {}
    for lane in ready_lanes(view.conn):
        if misfits.is_theirs(lane):
            yield from _misfits(view, lane)
            continue
        has_queue, name = lane[0] == "+", lane[1:]
        if name in view.paused_names or any(one.queues.everything and name in one.job_names for one in view.running):
            continue
        for id, queue in queue_queries.ready_in_lane(view.conn, lane, _HEADS_PER_NAME if has_queue else 1):
            if not any(worker.queues.includes(queue) for worker in view.running):
                by_queue.setdefault(queue, id)
            elif not any(worker.can_run(name, queue) for worker in view.running):
                by_name.setdefault(name, id)
    for job in job_queries.get(view.conn, sorted(by_name.values())[:_MOST_LISTED]):
        yield _unknown_name(job)
    for job in job_queries.get(view.conn, sorted(by_queue.values())[:_MOST_LISTED]):
        yield _unserved_queue(job, count_due(view.conn, job.queue or NO_QUEUE))


def _misfits(view: SystemView, lane: str) -> Iterator[Problem]:
    unfit = worker_rows.unfit_lanes(view.conn)
    for job in job_queries.get(view.conn, [id for id, _ in queue_queries.ready_in_lane(view.conn, lane, 1)]):
        if all(lane in unfit.get(one.id, ()) for one in view.running if one.can_run(job.name, job.queue)):
            these = JobFilter(states=("waiting",), name=job.name, error_type=misfits.ERROR_TYPE)
            cancel = command_for("cancel", these)
            summary = f"no live worker's {job.name} takes the arguments of #{job.id}{_its_queue(job)}"
            cause = f"{job.error}. It was enqueued by other code than the workers run."
            remedy = f"Start a worker with that code, or {cancel}."
            keys = "Start a worker with that code; or `x` cancels these jobs."
            yield _nobody_takes(job, these, f"arguments:{job.name}:{lane[-8:]}", summary, cause, remedy, keys)


def _unknown_name(job: Job) -> Problem:
    if job.name.startswith(COMMAND_PREFIX):
        cause = "The command is pinned to a host on which no worker runs, or it has been removed."
    else:
        cause = "No worker that serves its queue has a job of that name: they run old code, or the job was renamed."
    summary = f"no live worker knows {job.name}{_its_queue(job)}"
    remedy = f"Start a worker that has it, or {command('jobs cancel --name {}', job.name)}."
    keys = "Start a worker that has it; or `x` cancels these jobs."
    if not job.name.startswith(COMMAND_PREFIX):
        remedy += f" If it was renamed: {command('jobs move --name {} --to-name NEW', job.name)}."
        keys = "Start a worker that has it. If it was renamed, `m` gives these jobs the new name; `x` cancels them."
    return _nobody_takes(
        job, JobFilter(states=("waiting",), name=job.name), f"name:{job.name}", summary, cause, remedy, keys
    )


def _unserved_queue(job: Job, due: Count) -> Problem:
    queue, what = job.queue or NO_QUEUE, f"queue {job.queue}" if job.queue else "jobs with no queue"
    these = JobFilter(states=("waiting",), queue=queue)
    cause = "Every running worker is limited to other queues."
    remedy = f"Start one that serves it: {command('run --queue {}', queue)}."
    return _nobody_takes(
        job, these, f"queue:{queue}", f"no live worker serves {what}; {due} due", cause, remedy, "", due
    )


def _nobody_takes(
    job: Job,
    jobs: JobFilter,
    subject: str,
    summary: str,
    cause: str,
    remedy: str,
    keys: str,
    count: Count | None = None,
) -> Problem:
    details = {"since": job.perform_at, "job": job, "jobs": jobs, "queue": job.queue, "count": count}
    return Problem.of("unserved", subject, summary, cause, remedy, console_remedy=keys, **details)


def _its_queue(job: Job) -> str:
    return f", which holds queue {job.queue}" if job.queue else ""
