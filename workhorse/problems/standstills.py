"""Due work that does not get done, although workers poll."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from workhorse.core import job_queries
from workhorse.core.queues.records import Queue
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE, named_queue
from workhorse.model.records import Job
from workhorse.model.states import HELD, PARKED, READY
from workhorse.model.text import counted
from workhorse.model.times import brief, from_micros
from workhorse.problems.diagnosis import describe_queues
from workhorse.problems.evidence import Evidence
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import DEPTH_CAP, count_due
from workhorse.problems.remedies import command, some
from workhorse.problems.view import LOCK_IS_LONG_AFTER, SystemView

# The keys of two problems.
HUNG_POOL, UNEXPLAINED = "standstill:the pool", "standstill:unexplained"

_PREVENT_A_DEADLOCK = (
    "To prevent this, let a batch's `then` go on instead of waiting, or put the waiting jobs in a queue of their own "
    "that has fewer slots than the pool."
)
_TIMES_THE_USUAL = 10
_MOST_LOOKED_AT = 20
_MOST_PAIRS = 5
# Seconds
_STILL_FOR = 60.0
_SECOND_LOOK_AFTER = 2.0

# What this process last found standing still at a second look, so that it need not wait for one each time.
_confirmed: set[tuple[str, datetime | None]] = set()


def deadlock(evidence: Evidence) -> Iterator[Problem]:
    """Reports jobs that wait for other jobs, while they fill every slot in which those could run."""
    view = evidence.view
    awaits = {
        job.id: stack.awaits
        for job in evidence.unexplained()
        if (stack := view.stacks.get(job.id)) and stack.awaits is not None
    }
    if not awaits:
        return
    jobs = {job.id: job for job in job_queries.get(view.conn, {id for ids in awaits.values() for id in ids})}
    # A job in a child process does not tell what it waits for. The next job in line stands in for that.
    next_due = job_queries.page(view.conn, JobFilter(states=("due",)), 1, None)
    awaited = {waiter: [jobs[id] for id in ids if id in jobs] if ids else next_due for waiter, ids in awaits.items()}
    # A waiter that can go on will free its slot, and that may let others go on in turn.
    stuck = [job for job in view.held if job.id in awaited]
    while free := [job for job in stuck if not any(_is_shut_out(one, stuck, view) for one in awaited[job.id])]:
        stuck = [job for job in stuck if job not in free]
    patience = min(LOCK_IS_LONG_AFTER, view.max_wait(None) / 2)  # It must show before the backlog that it causes.
    if not stuck or (still := min(map(evidence.still_for, stuck))) <= patience:
        return
    first = min(stuck, key=lambda job: job.id)
    pairs = [
        f"#{job.id} {job.name} waits for "
        + (some([f"#{one.id} {one.name}" for one in awaited[job.id]]) if awaits[job.id] else "another job")
        for job in stuck
    ]
    remedy, keys = _way_out(first, awaited[first.id], stuck, view)
    yield evidence.about(
        stuck,
        first,
        "deadlock",
        "slots",
        f"{counted(len(stuck), 'job')} in `wait` {'have' if stuck[1:] else 'has'} filled every slot for {brief(still)}",
        "The jobs that they wait for cannot run until one of them ends.",
        f"{remedy} {_PREVENT_A_DEADLOCK}",
        console_remedy=f"{keys} {_PREVENT_A_DEADLOCK}",
        count=len(stuck),
        details=(*pairs[:_MOST_PAIRS], *[f"and {len(pairs) - _MOST_PAIRS:,} more"] * bool(pairs[_MOST_PAIRS:])),
    )


def _way_out(job: Job, awaited: Sequence[Job], stuck: Sequence[Job], view: SystemView) -> tuple[str, str]:
    """Returns the remedy for a deadlock, in commands and in the console's keys."""
    if queue := next((one.queue for one in awaited if _has_no_slot_in_queue(one, stuck, view)), None):
        # A reset would not help, since the job would take its queue's slot again, even with its name paused.
        enough = sum(one.queue == queue for one in stuck) + count_due(view.conn, queue)
        widen, undo = command("queues set {} --concurrency {}", queue, enough), command("queues unset {}", queue)
        return f"Make room with {widen}, and afterwards run {undo}.", f"`+` raises the limit of queue {queue}."
    free, keys = command("jobs reset {} --force", job.id), "`r` resets this job to free its slot."
    if all(one.name != job.name for one in awaited):  # Or the pause would hold those back too.
        free = f"{command('types pause {} --for 10m', job.name)} and then {free}"
        keys = f"`p` pauses {job.name}, and then {keys}"
    return f"Free a slot with {free}, which runs that job again later. Or add slots.", keys


def _has_no_slot_in_queue(job: Job, stuck: Sequence[Job], view: SystemView) -> bool:
    if job.phase != PARKED or not job.queue:
        return False
    return sum(one.queue == job.queue for one in stuck) >= view.settings.rule(job.queue).concurrency


def _is_shut_out(job: Job, stuck: Sequence[Job], view: SystemView) -> bool:
    """Returns whether this job cannot end before one of the `stuck` ones has."""
    if job.phase in HELD:
        return any(one.id == job.id for one in stuck)
    if _has_no_slot_in_queue(job, stuck, view):
        return True
    able = [worker for worker in view.running if worker.can_run(job.name, job.queue)]
    is_filled = (sum(one.worker_id == worker.id for one in stuck) >= view.usable_slots(worker) for worker in able)
    return job.phase in (READY, PARKED) and bool(able) and all(is_filled)


def hung_pool(evidence: Evidence) -> Iterator[Problem]:
    """Reports that every slot is filled by a job that takes far longer than usual, while others wait."""
    view, held = evidence.view, evidence.view.held
    if not view.running or not held or any(one.busy < view.usable_slots(one) for one in view.running):
        return
    still, usual = min(map(view.age, held)), view.usual(job.name for job in held)
    if still <= view.patience(_STILL_FOR) or len(evidence.unexplained()) < len(held):
        return
    for job in held:
        if not (one := usual.get(job.name)) or view.age(job) <= max(_TIMES_THE_USUAL * one.p50, 3 * one.p95):
            return
    if due := count_due(view.conn):
        oldest = max(held, key=view.age)
        job = evidence.lock_holder(oldest) or oldest
        remedy, keys = evidence.how_to_end(job)
        others = f", and so do the {len(held) - 1:,} jobs in the other slots" if held[1:] else ""
        yield evidence.about(
            held,
            job,
            "standstill",
            HUNG_POOL.partition(":")[2],
            f"no job has ended for {brief(still)}, since every slot has a job that seems to hang; {due} due",
            f"#{oldest.id} {oldest.name} {evidence.usually(oldest)}, but runs far longer{others}.",
            remedy,
            console_remedy=keys,
            count=due,
            details=evidence.whereabouts(oldest),
        )


def unexplained(view: SystemView) -> list[Problem]:
    """Reports due jobs that a worker with a free slot could take, and does not. No other finder knows why."""
    if not (still := _standing_still(view)):
        return []
    if not any((queue.name, queue.oldest_due_at) in _confirmed for queue in still):
        # A job may look old and yet have come within reach just now: a pause has ended, or its enqueue has committed.
        time.sleep(_SECOND_LOOK_AFTER)
        view, before = SystemView(view.conn), {queue.name for queue in still}
        if not (still := [queue for queue in _standing_still(view) if queue.name in before]):
            return []
        _confirmed.clear()
        _confirmed.update((queue.name, queue.oldest_due_at) for queue in still)
    since = min(queue.oldest_due_at or view.now for queue in still)
    where = some([f"queue {queue.name}" if queue.name != NO_QUEUE else "jobs with no queue" for queue in still])
    errors = [f"The last error of worker {one.label}: {one.error}" for one in view.running if one.error]
    problem = Problem.of(
        "standstill",
        UNEXPLAINED.partition(":")[2],
        f"due jobs have not been started for {brief(view.now - since)}, although a worker has a free slot",
        f"The reason is unknown. {errors[0] if errors else 'The workers report no error.'}",
        "See the workers' logs, and look for an open transaction that has locked rows of the workhorse tables.",
        since=since,
        count=sum(queue.due for queue in still),
        details=(f"waiting: {where}",),
    )
    return [problem]


def _standing_still(view: SystemView) -> list[Queue]:
    def is_old(queue: str | None, moment: datetime | None) -> bool:
        workers = view.serving(queue)
        if moment is None or not workers:
            return False
        waited = view.now - max(moment, min(worker.started_at for worker in workers))
        return waited.total_seconds() > view.patience(_STILL_FOR, queue) + 2 * min(w.polling_interval for w in workers)

    def stands_still(queue: Queue) -> bool:
        name = named_queue(queue.name)
        if queue.status != "moving" or queue.running or not is_old(name, queue.oldest_due_at):
            return False
        patience = view.patience(_STILL_FOR, name)
        return not view.meter.rates(queue.name, patience, None).leaving and not is_overtaken(queue, patience)

    def is_overtaken(queue: Queue, patience: float) -> bool:
        """Whether its workers are starting more urgent jobs. Quick ones leave slots free whenever a heartbeat looks."""
        serving = {worker.id for worker in view.serving(named_queue(queue.name))}
        started = [job.priority for job in view.held if job.worker_id in serving and view.age(job) < patience]
        first = job_queries.page(view.conn, JobFilter(states=("due",), queue=queue.name), 1, None) if started else []
        return bool(first) and min(started) < first[0].priority

    waits = view.longest_waits if view.running else {}
    old = [queue for queue, at in waits.items() if queue not in view.paused_queues and is_old(queue, from_micros(at))]
    names = [queue or NO_QUEUE for queue in old if not view.is_pool_full(queue)][-_MOST_LOOKED_AT:]
    return list(filter(stands_still, describe_queues(view, names, DEPTH_CAP, trends=0))) if names else []
