"""Jobs that wait for too long, behind a backlog that does not shrink."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from workhorse.core.queues.records import Queue, Trend
from workhorse.limits.throttling import Throttles
from workhorse.model.options import NO_QUEUE, named_queue
from workhorse.model.times import brief, from_micros
from workhorse.problems import floods
from workhorse.problems.diagnosis import describe_queues, trend_of
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import DEPTH_CAP, count_due
from workhorse.problems.remedies import command, some
from workhorse.problems.trends import SHRINKS_FROM
from workhorse.problems.view import SystemView

_POOL = "the pool"
_MOST_LOOKED_AT = 20
# An announced backlog must shrink clearly before it ends, or a steady one would alert again and again.
_IS_OVER_FROM = 1.25


class _Backlog(NamedTuple):
    queue: Queue
    trend: Trend
    since: datetime


def find(view: SystemView) -> Iterator[Problem]:
    found = [one for one in _overdue(view) if _can_be_judged(one, view)] if view.running else []
    for one in found:
        if one.trend.bound_by == "limit" and _lasts(one.trend, f"queue {one.queue.name}", view):
            yield _with_flood(_of_a_limit(one, view), one.queue, view)
    if starved := [one for one in found if one.trend.bound_by == "pool" and _lasts(one.trend, _POOL, view)]:
        # Queues take turns in a full pool, so one of them may stand still while the work as a whole shrinks.
        changed_at = max(worker.started_at for worker in view.running)
        rates = view.meter.rates(None, min(view.max_wait(named_queue(one.queue.name)) for one in starved), changed_at)
        whole = Trend(60 * rates.arriving, 60 * rates.leaving, "pool", None)
        if _lasts(whole, _POOL, view) or not all(worker.queues.everything for worker in view.running):
            deepest = max((one.queue for one in starved), key=lambda queue: queue.due)
            yield _with_flood(_of_the_pool(starved, whole, view), deepest, view)


def _overdue(view: SystemView) -> Iterator[_Backlog]:
    """Yields the queues whose oldest job has waited for longer than their `max_wait`, those furthest over it first."""

    def overdue_by(queue: str | None, since: datetime) -> float:
        return (view.now - since).total_seconds() / view.max_wait(queue)

    waits = {queue: from_micros(at) for queue, at in view.longest_waits.items()}
    if view.paused_names:  # The oldest job with no queue may have a paused name, and then it is meant to wait.
        waits.pop(None, None)
    # One deep queue can fill that whole sample. So the queues of the running jobs are looked at too, which includes
    # every queue that is at its limit.
    suspects = {job.queue: job.perform_at for job in view.held} | waits
    scores = {queue: overdue_by(queue, at) for queue, at in suspects.items() if queue not in view.paused_queues}
    worst = sorted((queue for queue in scores if queue and scores[queue] > 1), key=lambda queue: -scores[queue])
    throttles = Throttles(view, worst)
    worst.sort(key=lambda queue: throttles.holds(queue, ()))  # Throttled ones must not crowd the others out.
    unqueued = [NO_QUEUE] if view.paused_names or scores.get(None, 0) > 1 else []
    for queue in describe_queues(view, [*unqueued, *worst[:_MOST_LOOKED_AT]], DEPTH_CAP, trends=0):
        name = named_queue(queue.name)
        since = min(filter(None, (queue.oldest_due_at, waits.get(name))), default=view.now)
        if queue.due and queue.status in ("moving", "full") and overdue_by(name, since) > 1:
            trend = trend_of(queue, view)
            if not throttles.explains(queue, trend.leaving):
                yield _Backlog(queue, trend, since)


def _can_be_judged(backlog: _Backlog, view: SystemView) -> bool:
    """Returns False while nothing has ended only because the work has just begun, or is long by nature."""
    trend, name = backlog.trend, named_queue(backlog.queue.name)
    if trend.leaving:
        return True
    if trend.bound_by == "limit" and not trend.arriving:
        return False  # If that goes on for too long, it is the problem "blocked".
    ages = [view.age(job) for job in view.held if job.queue == name]
    return max(ages) > view.max_wait(name) if ages else trend.bound_by == "pool" and view.is_pool_full(name)


def _lasts(trend: Trend, subject: str, view: SystemView) -> bool:
    margin = _IS_OVER_FROM if f"backlog:{subject}" in view.announced else SHRINKS_FROM
    return trend.leaving <= margin * trend.arriving


def _summary(where: str, due: object, since: datetime, trend: Trend, view: SystemView) -> str:
    growth = round(trend.arriving - trend.leaving)
    course = f"grows by {growth:,} a minute" if growth > 0 else "is not shrinking"
    return f"{where} {brief(view.now - since)} behind with {due} due, and {course}"


def _with_flood(problem: Problem, queue: Queue, view: SystemView) -> Problem:
    """Names the argument that most of the queue's jobs share, and offers to move those aside."""
    if (flood := floods.find(view.conn, queue.name)) is None:
        return problem
    problem = replace(problem, cause=f"{problem.cause} In a sample of the waiting jobs: {flood}.")
    if queue.ordered or flood.jobs is None:  # A move would break their order, or make room for nobody.
        return problem
    move = f"`workhorse jobs move {flood.jobs.as_options()} --to-queue NAME`"
    keys = f"`m` moves those aside, so that the others can run. {problem.console_remedy}"
    return replace(problem, jobs=flood.jobs, remedy=f"Move those aside: {move}. {problem.remedy}", console_remedy=keys)


def _of_a_limit(backlog: _Backlog, view: SystemView) -> Problem:
    queue, trend, limit = backlog.queue, backlog.trend, backlog.queue.concurrency or 1
    if queue.ordered:
        remedy = keys = "An ordered queue runs one job at a time. Spread its jobs over more queues, or speed them up."
    else:
        needed = ceil(1.5 * limit * trend.arriving / trend.leaving) if trend.leaving else 0
        enough, slots = min(max(needed, 2 * limit), 10_000), view.slots(queue.name)[1]
        caution = " Its jobs then overlap." if limit == 1 else ""
        if needed > slots:
            caution += f" It needs about {needed:,} and the workers have {slots:,} slots, so start more workers too."
        else:
            enough = max(min(enough, slots), limit + 1)
        remedy = f"Raise the limit: {command('queues set {} --concurrency {}', queue.name, enough)}.{caution}"
        keys = f"`+` raises the limit at once{'' if needed > slots else f'; {enough:,} should do'}.{caution}"
    return Problem.of(
        "backlog",
        f"queue {queue.name}",
        f"{_summary(f'queue {queue.name} is', queue.due, backlog.since, trend, view)}; its limit is {limit:,}",
        f"The queue's limit of {limit:,} is the cause, not the pool: {trend.rates}.",
        remedy,
        console_remedy=keys,
        since=backlog.since,
        queue=queue.name,
        count=queue.due,
        details=(str(queue.override),) if queue.override else (),
    )


def _of_the_pool(starved: Sequence[_Backlog], whole: Trend, view: SystemView) -> Problem:
    first = min(starved, key=lambda one: one.since)
    name, trend = named_queue(first.queue.name), whole if starved[1:] else first.trend
    where = "the workers are" if starved[1:] else f"queue {name} is" if name else "jobs with no queue are"
    due = count_due(view.conn) if starved[1:] else first.queue.due
    serving = {worker.id for worker in view.serving(name)}
    filling = Counter(job.name for job in view.held if job.worker_id in serving).most_common()
    details = [f"its slots run {some([f'{count:,} x {job}' for job, count in filling])}"] * bool(filling)
    details += [f"behind: {some([named_queue(one.queue.name) or 'no queue' for one in starved])}"] * bool(starved[1:])
    # A pause helps nobody if the pool is full of the one queue that is behind.
    is_alone = name and not starved[1:] and all(job.queue == name for job in view.held if job.worker_id in serving)
    more, top = "Start more workers, or raise their pool_size", filling[0][0] if filling and not is_alone else None
    return Problem.of(
        "backlog",
        _POOL,
        f"{_summary(where, due, first.since, trend, view)}; the pool is full",
        f"The workers' pool of {view.slots(name)[1]:,} is the cause: {trend.rates}.",
        f"{more}. To make room for other jobs: {command('types pause {}', top)}." if top else f"{more}.",
        console_remedy=f"{more}. To make room for other jobs, `p` pauses {top}." if top else f"{more}.",
        since=first.since,
        name=top,
        count=due,
        details=tuple(details),
    )
