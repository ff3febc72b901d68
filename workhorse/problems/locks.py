"""Jobs that hold others up by their locks, and threads that go on without their job."""

from collections import defaultdict
from collections.abc import Iterator

from workhorse.model.records import Job
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.problems.evidence import Evidence
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import some

# Seconds, unless `max_wait` is less. MySQL gives up a lock wait after 50.
_LOCK_IS_LONG_AFTER = 15.0


def _patience(evidence: Evidence, job: Job) -> float:
    return min(_LOCK_IS_LONG_AFTER, evidence.view.max_wait(job.queue))


def write_lock(evidence: Evidence) -> Iterator[Problem]:
    view = evidence.view
    for job in (job for job in evidence.unexplained() if job.id in view.stacks):
        if not view.stacks[job.id].holds_write_lock:
            continue
        # No heartbeat can be written meanwhile, so the last one tells since when.
        last_write = max((worker.heartbeat_at for worker in view.workers), default=view.now)
        held_for = min((view.now - last_write).total_seconds(), view.age(job))
        if held_for > _patience(evidence, job):
            kill = f"If it hangs, kill process {job.owner}. Let the job commit before slow work."
            yield evidence.about(
                view.held,
                job,
                "write_lock",
                job.name,
                f"#{job.id} {job.name} has held SQLite's write lock for {brief(held_for)}",
                "Until its transaction ends, no job can start, end or be enqueued, and no command can change anything.",
                kill,
                console_remedy=f"`s` stack. {kill}",
                details=evidence.whereabouts(job),
            )


def abandoned(evidence: Evidence) -> Iterator[Problem]:
    """A thread that stops as soon as it is asked to leaves no stack, and is no problem."""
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
            console_remedy=f"`s` stack. {keys}",
            worker_id=worker.id,
            job=jobs[0] if jobs else None,
            count=len(ids),
            details=tuple(details),
        )


def lock_waits(evidence: Evidence) -> Iterator[Problem]:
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
