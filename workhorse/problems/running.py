"""Problems with jobs that run. A job is the subject of one problem at most: the first that applies, in `find`."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import psutil

from workhorse.db.dialects import lock_waits
from workhorse.limits.throttling import Throttles
from workhorse.model.records import Job
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.problems import standstills
from workhorse.problems.diagnosis import UNKNOWN_JOB_MAY_TAKE, blocked_for
from workhorse.problems.evidence import Evidence
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import count_due
from workhorse.problems.remedies import command, some
from workhorse.problems.view import LOCK_IS_LONG_AFTER, SystemView
from workhorse.runners.command import GRACE
from workhorse.schedules.declaration import COMMAND_PREFIX

_Label = TypeVar("_Label", bound=Hashable)

# Seconds
_LOCKED_TOO_LONG = 180.0
_NO_RUN_IS_LONG_BEFORE = 300.0
_TIME_TO_STOP = 1.0  # After its timeout. A job that stops by then is an ordinary failure.
_MOST_BLOCKED = 50


def find(view: SystemView) -> Iterator[Problem]:
    evidence = Evidence(view)
    view.usual(job.name for job in view.held)  # One read serves all the questions below.
    finders = (_stuck, _write_lock, standstills.deadlock, _blocked, _abandoned, _overdue, standstills.hung_pool)
    for finder in (*finders, _long, _lock_waits):
        yield from finder(evidence)


def _grouped(jobs: Iterable[Job], key: Callable[[Job], _Label]) -> dict[_Label, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return groups


def _stuck(evidence: Evidence) -> Iterator[Problem]:
    view = evidence.view
    for jobs in _grouped(filter(view.why_stuck, view.held), lambda job: job.worker_id).values():
        job, *others = sorted(jobs, key=lambda job: (job.queue is None, job.id))
        why, worker = view.why_stuck(job), view.holder_of(job)
        if worker and worker.state == "stalled":
            cause = f"Its worker gives no sign of life, but may still be running it: {why}."
            by_hand = f"Continue or kill process {job.owner}"
            first = f"Replace its worker: {command('workers replace {}', worker.id)}" if worker.slot else by_hand
            keys = "`D` replaces its worker" if worker.slot else by_hand
            first, keys = (f"{text}. Once you know that the job no longer runs," for text in (first, keys))
        else:
            cause = f"Its worker ended while it held the job: {why}."
            who = "A running worker takes it back shortly" if view.running else "Start a worker, which takes it back"
            first = keys = (
                f"{who}: that counts as a failed attempt, and with no retries left the job then needs a reset. Or"
            )
        which, value = ("--state running --worker {}", job.worker_id) if others else ("{}", job.id)
        again, give_up = command(f"jobs reset {which} --force", value), command(f"jobs fail {which}", value)
        behind = count_due(view.conn, job.queue) if job.queue else None
        what = f"holds queue {job.queue}, {behind} behind" if job.queue else "is stuck"
        more = f", with {counted(len(others), 'more job')}" if others else ""
        yield evidence.about(
            jobs,
            job,
            "stuck",
            f"worker {job.worker_id}",
            f"#{job.id} {job.name} {what}{more}; {why}",
            cause,
            f"{first} run {'them' if others else 'it'} again with {again}, or give up with {give_up}.",
            console_remedy=f"{keys} `r` resets it, or marks it failed.",
            count=behind,
            details=(f"also {some([f'#{one.id} {one.name}' for one in others])}",) if others else (),
        )


def _blocked(evidence: Evidence) -> Iterator[Problem]:
    view, found = evidence.view, 0
    for queue, held in _grouped(evidence.unexplained(), lambda job: job.queue).items():
        if not queue or queue in view.paused_queues or not (still := blocked_for(view, queue, held)):
            continue
        if found == _MOST_BLOCKED or Throttles(view, [queue]).holds(queue, held):
            continue
        if not (due := count_due(view.conn, queue)):
            continue
        found, job = found + 1, max(held, key=view.age)
        arriving = round(60 * view.meter.rates(queue, still, None).arriving)
        waiting = f"{due} wait{'s' * (due == 1)} behind #{job.id} {job.name}"
        waiting += f", {arriving:,} more a minute" if arriving else ""
        others = f" The queue's other slots are taken by {counted(len(held) - 1, 'more job')}." if held[1:] else ""
        holder = evidence.lock_holder(job)
        remedy, keys = evidence.how_to_end(holder or job)
        if view.settings.rule(queue).ordered and not holder:
            remedy += f" An ordered queue goes on without a failed job after {command('jobs cancel {}', job.id)}."
        yield evidence.about(
            [*held, *filter(None, [holder])],
            holder or job,
            "blocked",
            queue,
            f"{queue} has not moved for {brief(still)}; {waiting}",
            f"#{job.id} {job.name} {evidence.usually(job)}, and worker {job.owner} is still busy with it.{others}",
            remedy,
            console_remedy=keys,
            count=due,
            queue=queue,
            details=evidence.whereabouts(job),
        )


def _overdue(evidence: Evidence) -> Iterator[Problem]:
    for job in evidence.unexplained():
        age, time_to_stop = evidence.view.age(job), _TIME_TO_STOP + GRACE * job.name.startswith(COMMAND_PREFIX)
        worker = evidence.view.holder_of(job)
        is_given_up = worker is not None and job.id in worker.overrunning
        if job.started_at is None and age > _LOCKED_TOO_LONG:
            kind, what = "locked_long", f"has been locked for {brief(age)}"
            cause, again = "Its worker took it and has not begun it.", command("jobs reset {} --force", job.id)
            remedy = f"It has certainly not run, so hand it to another worker: {again}."
            keys = "It has certainly not run: `r` resets it for another worker."
        elif is_given_up or (job.started_at and job.timeout is not None and age > job.timeout + time_to_stop):
            is_late = job.timeout is not None and age > job.timeout
            past = f"past its timeout of {brief(job.timeout or 0)}" if is_late else "although it was cancelled"
            kind, what = "overrunning", f"has run {brief(age)}, {past}"
            cause = "It was asked to stop and has not. It keeps its slot and its queue until its thread is gone."
            if worker and worker.slot:
                cause += " Its worker is replaced, and ends it once its other jobs have finished."
            remedy, keys = (f"{text} Let it call raise_if_cancelled()." for text in evidence.how_to_end(job))
        else:
            continue
        summary, details = f"#{job.id} {job.name} on {job.owner} {what}", evidence.whereabouts(job)
        yield evidence.about([job], job, kind, job.id, summary, cause, remedy, console_remedy=keys, details=details)


def _long(evidence: Evidence) -> Iterator[Problem]:
    view = evidence.view
    old = [job for job in evidence.unexplained() if job.started_at and view.age(job) > _NO_RUN_IS_LONG_BEFORE]
    next_runs = {one.key: (one.next_at - view.now).total_seconds() for one in view.schedules if one.declaration.cron}
    # One that waits for another job's lock is only the victim.
    long = (
        job for job in old if not evidence.lock_holder(job) and _is_long(job, view, next_runs.get(job.schedule or ""))
    )
    for (schedule, name), jobs in _grouped(long, lambda job: (job.schedule, job.name)).items():
        yield _runs_long(evidence, schedule, name, jobs)


def _is_long(job: Job, view: SystemView, next_run_in: float | None) -> bool:
    age, usual = view.age(job), view.usual([job.name]).get(job.name)
    if usual is None:
        return job.timeout is None and age > UNKNOWN_JOB_MAY_TAKE
    # For a schedule whose runs take hours, ten times the usual would be long after its next occurrence. So such a run
    # is also reported once three quarters of the time to that occurrence have passed.
    is_in_the_way = next_run_in is not None and 3 * next_run_in < age and age > 1.5 * usual.p95
    return is_in_the_way or age > max(10 * usual.p50, 3 * usual.p95)


def _runs_long(evidence: Evidence, schedule: str | None, name: str, jobs: Sequence[Job]) -> Problem:
    job = max(jobs, key=evidence.view.age)
    more = f"; so have {len(jobs) - 1:,} more" if jobs[1:] else ""
    remedy, keys = evidence.how_to_end(job)
    return evidence.about(
        jobs,
        job,
        "schedule_hung" if schedule else "running_long",
        schedule or name,
        f"#{job.id} {schedule or name} has run {brief(evidence.view.age(job))}, and {evidence.usually(job)}{more}",
        f"It may be slow, or it may hang. It runs on {job.owner}.",
        remedy,
        console_remedy=keys,
        schedule=schedule,
        count=len(jobs),
        details=evidence.whereabouts(job),
    )


# --- Jobs that hold others up by their locks, and threads that go on without their job


def _patience(evidence: Evidence, job: Job) -> float:
    return evidence.view.patience(LOCK_IS_LONG_AFTER, job.queue)


def _write_lock(evidence: Evidence) -> Iterator[Problem]:
    view = evidence.view
    if not (view.conn.sql.single_writer and any(worker.alive for worker in view.workers)):
        return
    # No heartbeat can be written while the lock is held, so the last one tells since when.
    held_for = (view.now - max(worker.heartbeat_at for worker in view.workers)).total_seconds()
    cause = "Until its transaction ends, no job can start, end or be enqueued, and no command can change anything."
    holders = (job for job in evidence.unexplained() if job.id in view.stacks and view.stacks[job.id].holds_write_lock)
    if job := next(holders, None):
        if (held_for := min(held_for, view.age(job))) > _patience(evidence, job):
            worker, later = view.holder_of(job), "To prevent this, give the job a timeout."
            if worker and worker.slot:
                end, keys = f"end it with {command('workers replace {}', worker.id)}", "`D` replaces its worker"
            else:
                end = keys = f"kill process {job.owner}, and start that worker again"
            again = f"If it has retries and would hang again, then run {command('jobs cancel {}', job.id)}."
            yield evidence.about(
                view.held,
                job,
                "write_lock",
                job.name,
                f"#{job.id} {job.name} has held SQLite's write lock for {brief(held_for)}",
                cause,
                f"If it hangs, {end}. {again} {later}",
                console_remedy=f"`s` shows its stack. If it hangs, {keys}. {later}",
                details=evidence.whereabouts(job),
            )
    elif held_for > max(view.patience(LOCK_IS_LONG_AFTER), *(worker.dead_after for worker in view.workers)):
        with contextlib.suppress(OSError, psutil.Error):  # Not every system tells who holds a lock.
            if pid := lock_waits.writing_process(view.conn.sql):
                summary = f"process {pid} ({psutil.Process(pid).name()}) has held SQLite's write lock"
                remedy = f"Have it commit or roll back. If it hangs, end it with `kill -9 {pid}`."
                evidence.explain(view.held)
                yield Problem.of("write_lock", f"process {pid}", f"{summary} for {brief(held_for)}", cause, remedy)


def _abandoned(evidence: Evidence) -> Iterator[Problem]:
    """Only threads with a stack are reported. One that stops as soon as it is asked to is gone before it gets one."""
    by_worker: dict[int, list[int]] = defaultdict(list)
    for id in sorted(evidence.abandoned_stacks):
        by_worker[evidence.abandoned[id].id].append(id)
    for ids in by_worker.values():
        worker, jobs = evidence.abandoned[ids[0]], [evidence.jobs[id] for id in ids if id in evidence.jobs]
        waiters = [one for id in ids if id not in evidence.view.stacks for one in evidence.waiters.get(id, ())]
        evidence.explain(waiters)
        named = some([f"#{id} {evidence.jobs[id].name}" if id in evidence.jobs else f"#{id}" for id in ids])
        details = [f"#{id} is at {place}" for id in ids[:3] if (place := evidence.abandoned_stacks[id].place)]
        details += [f"an open transaction blocks {some([f'#{one.id} {one.name}' for one in waiters])}"] * bool(waiters)
        remedy, keys = evidence.how_to_end_thread(worker)
        yield Problem.of(
            "abandoned",
            worker.id,
            f"worker {worker.label} still runs {named}, which {'were' if ids[1:] else 'was'} taken from it",
            "A thread cannot be killed, so it goes on after its job is reset or failed. It fills a slot until it ends.",
            remedy,
            console_remedy=f"`s` shows its stack. {keys}",
            worker_id=worker.id,
            job=jobs[0] if jobs else None,
            count=len(ids),
            details=tuple(details),
        )


def _lock_waits(evidence: Evidence) -> Iterator[Problem]:
    by_holder: dict[int | str, list[Job]] = defaultdict(list)
    for job in evidence.unexplained():
        stack = evidence.stacks.get(job.id)
        if stack and stack.waits_for and evidence.still_for(job) > _patience(evidence, job):
            holder = evidence.lock_holder(job)
            by_holder[holder.id if holder else stack.waits_for].append(job)
    for subject, waiters in by_holder.items():
        first = max(waiters, key=evidence.still_for)
        who = f"#{first.id} {first.name}" + (f" and {counted(len(waiters) - 1, 'more job')}" if waiters[1:] else "")
        waits = f"{who} {'have' if waiters[1:] else 'has'} waited {brief(evidence.still_for(first))} for a lock"
        if holder := evidence.lock_holder(first):
            summary = f"{waits} that #{holder.id} {holder.name} holds"
            cause = f"#{holder.id} {evidence.usually(holder)}, and keeps a transaction open on {holder.owner}."
            remedy, keys = evidence.how_to_end(holder)
        else:
            summary, cause = f"{waits} of {subject}", "A transaction that belongs to no running job holds the lock."
            remedy = keys = "End that transaction, if need be on the database's server."
        job = holder or first
        details = {"console_remedy": keys, "count": len(waiters), "details": evidence.whereabouts(job)}
        yield evidence.about(waiters, job, "lock_wait", job.id, summary, cause, remedy, **details)
