"""Why a queue does not move, and why a job waits."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from workhorse.core import job_queries, misfits
from workhorse.core.queues import queue_queries
from workhorse.core.queues.records import Queue, QueueStatus, Trend, outlook
from workhorse.core.survey import ready_lanes
from workhorse.limits.throttling import Throttles, spacing
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE, named_queue
from workhorse.model.records import AttemptRecord, Count, Job
from workhorse.model.states import FAILED, HELD, LATER, PARKED, READY
from workhorse.model.times import brief, clock
from workhorse.ops.words import job_word
from workhorse.problems.trends import SHRINKS_FROM
from workhorse.problems.view import SystemView as SystemView
from workhorse.tables import rows

_WAITS_FOR_CODE = "waits for a worker whose code takes its arguments"
# A queue is blocked once it has stood still for so many times its job's usual time, and for at least so many seconds.
_TIMES_THE_USUAL = 10
_BLOCKED_AFTER = 120.0
UNKNOWN_JOB_MAY_TAKE = 3_600.0
_TREND_AFTER = 2.0  # Seconds that a job must have waited.
_MOST_TRENDS = 10


def describe_queues(view: SystemView, names: Sequence[str], cap: int, trends: int = _MOST_TRENDS) -> list[Queue]:
    """Returns these queues. Of those with a backlog, the `trends` deepest get their trend."""
    conn, named = view.conn, [name for name in names if name != NO_QUEUE]
    depths, throttles = queue_queries.depths(conn, named, cap), Throttles(view, named)
    occupants: dict[str | None, list[Job]] = defaultdict(list)
    for job in queue_queries.occupants(conn, named):
        occupants[job.queue].append(job)

    def describe(name: str) -> Queue:
        front, rule = occupants[name], view.settings.rule(name)
        ready = [job.perform_at for job in front if job.phase == READY]
        parked, earliest = depths[name, PARKED]
        queue = Queue(
            name=name,
            due=Count.up_to(parked + len(ready), cap),
            later=Count.up_to(depths[name, LATER][0], cap),
            oldest_due_at=min(filter(None, (rows.instant(earliest), *ready)), default=None),
            running=sum(job.phase in HELD for job in front),
            concurrency=rule.limit,
            ordered=rule.ordered,
            pause=view.paused_queues.get(name),
            override=view.overrides.get(name),
            max_wait=rule.max_wait,
            rate=rule.rate,
            burst=rule.burst if rule.rate else None,
        )
        status, why, blocker = _status(queue, front, view, throttles)
        return msgspec.structs.replace(queue, status=status, why=why, blocker=blocker)

    found = [_unqueued(view, cap) if name == NO_QUEUE else describe(name) for name in names]
    behind = sorted((queue for queue in found if _has_backlog(queue, view)), key=lambda queue: -queue.due)
    done_in = {queue.name: throttles.done_in(queue) for queue in found if queue.status == "throttled" and trends}
    measured = {queue.name: trend_of(queue, view, done_in.get(queue.name)) for queue in behind[:trends]}
    return [_with_trend(queue, measured.get(queue.name), done_in.get(queue.name)) for queue in found]


def _has_backlog(queue: Queue, view: SystemView) -> bool:
    waited = (view.now - (queue.oldest_due_at or view.now)).total_seconds()
    patience = min(_TREND_AFTER, view.max_wait(named_queue(queue.name)))
    return queue.status == "throttled" or (queue.status in ("moving", "full", "blocked") and waited > patience)


def _with_trend(queue: Queue, trend: Trend | None, throttled_for: float | None) -> Queue:
    at_least = None if throttled_for is None else outlook(throttled_for, is_capped=queue.due.capped)
    remarks = (queue.why, trend if trend and trend.done_in is not None else at_least, queue.override)
    return msgspec.structs.replace(queue, trend=trend, why="; ".join(str(one) for one in remarks if one))


def trend_of(queue: Queue, view: SystemView, throttled_for: float | None = None) -> Trend:
    name = named_queue(queue.name)
    changes = [*(worker.started_at for worker in view.serving(name)), *([queue.override.at] if queue.override else [])]
    arriving, leaving = view.meter.rates(queue.name, view.max_wait(name), max(changes, default=None))
    if queue.rate and throttled_for is not None:
        return Trend(60 * arriving, 60 / spacing(queue.rate), "rate", throttled_for, queue.due.capped)
    leaving = min(leaving, 1 / spacing(queue.rate)) if queue.rate else leaving
    is_shrinking = leaving > SHRINKS_FROM * arriving and queue.status != "blocked"
    done_in = queue.due / (leaving - arriving) if is_shrinking else None
    has_room, size = not view.is_pool_full(name), view.slots(name)[1]
    is_limited = queue.concurrency is not None and (has_room or queue.concurrency <= queue.running < size)
    return Trend(60 * arriving, 60 * leaving, "limit" if is_limited else "pool", done_in, queue.due.capped)


def blocked_for(view: SystemView, queue: str, held: Sequence[Job]) -> float | None:
    """Returns the seconds for which a queue has not moved, if these jobs fill it and have done so for far too long."""
    rule = view.settings.rule(queue)
    still = min(map(view.age, held), default=0.0)
    if len(held) < rule.concurrency or still <= (rule.max_wait or _BLOCKED_AFTER):
        return None
    usual, unknown = view.usual(job.name for job in held), rule.max_wait or UNKNOWN_JOB_MAY_TAKE
    allowed = min(_TIMES_THE_USUAL * usual[job.name].p50 if job.name in usual else unknown for job in held)
    return still if still > allowed else None


def _status(
    queue: Queue, front: Sequence[Job], view: SystemView, throttles: Throttles
) -> tuple[QueueStatus, str, Job | None]:
    for job in front:
        if why := view.why_stuck(job):
            return "stuck", f"held by #{job.id} {job.name}; {why}", job
    if queue.pause:
        return "paused", view.in_words(queue.pause), None
    for job in front if queue.ordered else ():
        if job.phase in (FAILED, LATER):
            goes_on = f"{'snoozes for another' if job.is_snoozed else 'retries in'} {brief(job.perform_at - view.now)}"
            fate = "failed" if job.phase == FAILED else goes_on
            return "held", f"held by #{job.id} {job.name}, which {fate}", job
    for job in front:
        if job.phase == READY and job.error_type == misfits.ERROR_TYPE:
            return "unserved", f"held by #{job.id} {job.name}, which {_WAITS_FOR_CODE}", job
        if job.phase == READY and (pause := view.paused_names.get(job.name)):
            return "held", f"held by #{job.id} {job.name}, whose name is {view.in_words(pause)}", job
        if job.phase == READY and (hindrance := view.why_not_taken(job.name, job.queue)):
            return *hindrance, job
    if not queue.due:
        return ("moving", "", None) if queue.running else ("idle", "", None)
    held = [job for job in front if job.phase in HELD]
    if view.running and throttles.holds(queue.name, held):
        if not view.serving(queue.name):
            return "unserved", "no live worker serves this queue", None
        return "throttled", throttles.in_words(queue), None
    if queue.concurrency and queue.running >= queue.concurrency:
        longest = max(held, key=view.age)
        why = f"held by #{longest.id} {longest.name}, running {brief(view.age(longest))}"
        why = why if queue.concurrency == 1 else f"all {queue.running} slots are full; {why}"
        if blocked_for(view, queue.name, held):
            return "blocked", why, longest
        if view.age(longest) >= 3:
            return "full", why, longest
    if not queue.running and not view.running:
        return "unserved", "no worker is running", None
    return "moving", "", None


def _unqueued(view: SystemView, cap: int) -> Queue:
    conn, lanes = view.conn, [lane for lane in ready_lanes(view.conn) if lane[0] == "-"]
    due, oldest = queue_queries.unqueued_ready(conn, lanes, cap)
    running = int(job_queries.count(conn, JobFilter(states=("running",), queue=NO_QUEUE), None))
    hindrances = sorted(filter(None, (_why_lane_waits(lane, view) for lane in lanes)), reverse=True)
    if (going := [lane for lane in lanes if lane[1:] not in view.paused_names]) and going != lanes:
        hindrances = [one for one in hindrances if one[0] != "paused"]
        oldest = queue_queries.unqueued_ready(conn, going, cap)[1]
    status, why = hindrances[0] if hindrances else ("moving" if due or running else "idle", "")
    later = queue_queries.unqueued_later(conn, cap)
    return Queue(NO_QUEUE, due, later, oldest, running, None, False, None, status, why)


def _why_lane_waits(lane: str, view: SystemView) -> tuple[QueueStatus, str] | None:
    return ("unserved", f"a job {_WAITS_FOR_CODE}") if misfits.is_theirs(lane) else view.why_not_taken(lane[1:], None)


def explain_job(view: SystemView, job: Job, history: Sequence[AttemptRecord] = ()) -> str:
    """Returns why the job waits or what is wrong with it, or else an empty text."""
    now = view.now
    if job.phase in HELD:
        if why := view.why_stuck(job):
            return f"stuck: {why}"
        if history and history[-1].claim == job.claim and history[-1].cancelled_by:
            return f"asked to stop by {history[-1].cancelled_by}"
        if job.timeout and job.started_at and (now - job.started_at).total_seconds() > job.timeout:
            return f"overrunning: its timeout is {brief(job.timeout)}"
    elif twin := job_queries.unfinished_twins(view.conn, [job]).get(job.id):
        key = "debounce" if job.debounce_key else "unique"
        return f"waits for #{twin.id} to finish, which has the same {key} key and is {job_word(twin)}"
    elif job.is_snoozed and job.perform_at > now:
        return f"it snoozed until {clock(job.perform_at, now)} UTC, and goes on in {brief(job.perform_at - now)}"
    elif job.phase == LATER and job.perform_at > now:
        what = f"retry {job.attempt} of {job.retries}" if job.attempt else "not due before"
        return f"{what}{' at' * bool(job.attempt)} {clock(job.perform_at, now)} UTC, in {brief(job.perform_at - now)}"
    elif job.phase == PARKED and job.queue is not None:
        (queue,) = describe_queues(view, [job.queue], cap=1, trends=0)
        where = f"{'throttled ' * (queue.status == 'throttled')}queue {job.queue}"
        return f"waits in {where}" + (f": {queue.why}" if queue.why else " for the jobs before it")
    elif job.state == "waiting" and job.error_type == misfits.ERROR_TYPE:
        return _WAITS_FOR_CODE
    elif job.state == "waiting":
        hindrance = view.why_not_taken(job.name, job.queue)
        return hindrance[1] if hindrance else "ready for the next free worker"
    return ""
