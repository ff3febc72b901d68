"""The one word for the state of a job, a queue, a schedule and a worker. The console and the CLI both show these."""

from collections.abc import Iterable
from datetime import datetime

from workhorse.core.liveness.records import WorkerInfo
from workhorse.core.queues.records import Queue
from workhorse.model.records import Job
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, HELD, LATER
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.schedules.records import Schedule

# A schedule that is behind by fewer seconds is about to fire, or was read a while ago.
_JUST_DUE = 20
_GROWS_FROM = 1.1  # A backlog grows if so many times as many jobs arrive as leave.
_QUEUE_WORDS = {"blocked": "stuck", "held": "held_up", "unserved": "no_worker", "full": "at_limit"}
_LAST_RUN = {FAILED: "failed", EXPIRED: "missed", CANCELLED: "cancelled"}


def precise(seconds: float) -> str:
    """Returns a length of time that is exact enough to compare runs by: "0.04s", "2.3s", "47m"."""
    if seconds >= 10:
        return brief(seconds)
    return f"{seconds:.1f}s" if seconds >= 1 else f"{max(round(seconds, 2 if seconds >= 0.01 else 3), 0.001):g}s"


def job_word(job: Job, holder: WorkerInfo | None = None) -> str:
    """Returns the job's state, or "later", "retrying", "snoozed" or "stuck". `holder` is the worker that has it."""
    if job.phase == LATER:
        return "snoozed" if job.is_snoozed else "retrying" if job.attempt else "later"
    return "stuck" if job.phase in HELD and holder and not holder.alive else job.state


def queue_word(queue: Queue) -> str:
    """Returns the queue's status in a word that needs no explaining, and tells where its backlog is heading."""
    if queue.status == "paused" and queue.pause and queue.pause.is_snooze:
        return "snoozed"
    if queue.status in ("moving", "full") and (trend := queue.trend):
        if not trend.leaving:
            return "not_moving"
        if trend.arriving > _GROWS_FROM * trend.leaving:
            return "growing"
    return _QUEUE_WORDS.get(queue.status, queue.status)


def schedule_word(schedule: Schedule, now: datetime) -> str:
    """Returns "ok" only for a schedule that is on time and at rest, and whose last run succeeded."""
    applies = {
        "retired": schedule.retired,
        "removed": schedule.removed_at,
        "damaged": schedule.damage,
        "paused": schedule.pause,
        "late": schedule.lateness(now).total_seconds() > _JUST_DUE,
        "failing": schedule.failures_in_a_row,
        "running": schedule.running_runs,
        "waiting": schedule.open_runs,
        "missed": schedule.was_missed,
        "new": not schedule.recent,
    }
    return next((word for word in applies if applies[word]), None) or _LAST_RUN.get(schedule.recent[-1], "ok")


def restarts_in_words(worker: WorkerInfo) -> str:
    """Returns, for example, "3 restarts: 2 x was killed by SIGKILL, 1 x used too much memory", or an empty text."""
    causes = ", ".join(f"{count:,} x {cause}" for cause, count in reversed(worker.restarts.items()))
    return causes and f"{counted(sum(worker.restarts.values()), 'restart')}: {causes}"


def worker_word(worker: WorkerInfo, all_workers: Iterable[WorkerInfo]) -> str:
    """Returns the worker's state, or "replaced" for a dead one whose place another has taken."""
    return "replaced" if any(other.replaces(worker) for other in all_workers) else worker.state
