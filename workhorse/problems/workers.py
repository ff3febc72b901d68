"""Problems with workers."""

from collections.abc import Iterator
from functools import partial

from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command
from workhorse.problems.view import LOCK_IS_LONG_AFTER, SystemView


def find(view: SystemView) -> Iterator[Problem]:
    for worker in view.workers:
        yield from _problems_of(worker, view)
    if deaf := [worker for worker in view.running if worker.notifier_error]:
        late = brief(max(1, *(worker.polling_interval for worker in deaf)))
        summary = f"the notifier is down for {counted(len(deaf), 'worker')}, so new jobs start up to {late} late"
        remedy = "See to its server. The workers connect again by themselves, and no job is lost."
        yield Problem.of("notifier_down", "workers", summary, str(deaf[0].notifier_error), remedy, count=len(deaf))


def _problems_of(worker: WorkerInfo, view: SystemView) -> Iterator[Problem]:
    about = partial(Problem.of, since=worker.heartbeat_at, worker_id=worker.id)
    clear, silent = command("workers drain {}", worker.id), f"silent {brief(view.now - worker.heartbeat_at)}"
    polled_at = worker.polled_at or worker.started_at
    if worker.state == "boot_failed":
        summary = f"worker {worker.slot} on {worker.host} cannot boot: {worker.error}"
        cause = worker.error or "It ended before it could take a job."
        remedy = f"Mend the cause; the supervisor keeps trying. If that slot is gone for good: {clear}."
        keys = "Mend the cause; the supervisor keeps trying. If that slot is gone for good, `d` clears it."
        slot = f"{worker.host}:{worker.slot}"  # Each try has a new id.
        yield about("boot_failed", slot, summary, cause, remedy, console_remedy=keys)
    elif worker.state == "stalled":
        if worker.has_presence_lock:
            cause = "Its process is there but does nothing: it is stopped or swapping, or a job holds the GIL."
        else:
            cause = "It gives no sign of life, and nothing shows whether its process is still there."
        remedy = f"Continue or kill process {worker.pid} on {worker.host}. If it is gone: {clear}."
        keys = f"Continue or kill process {worker.pid} on {worker.host}."
        if worker.slot:
            remedy = f"Have its supervisor replace it: {command('workers replace {}', worker.id)}. Or: {remedy}"
            keys = "`D` has its supervisor kill it and start another."
        summary = f"worker {worker.label} is stalled, {silent}"
        yield about("worker_stalled", worker.id, summary, cause, remedy, console_remedy=keys)
    elif worker.state == "dead":
        if not any(other.replaces(worker) for other in view.workers):
            cause = "Its process ended without stopping in order: killed, crashed, or cut off from the database."
            advice = f"Start a worker on {worker.host}, or"
            if newer := [one for one in view.running if one.started_at > worker.heartbeat_at]:
                advice = f"Worker {newer[-1].label} has started since. If that takes its place,"
            remedy, keys = f"{advice} clear this one with {clear}.", f"{advice} clear this one with `d`."
            summary = f"worker {worker.label} is dead, {silent}"
            yield about("worker_dead", worker.id, summary, cause, remedy, console_remedy=keys)
    elif _has_stopped_polling(worker, view):
        summary = f"worker {worker.label} lives, but has not looked for jobs for {brief(view.now - polled_at)}"
        is_beating = (view.now - worker.heartbeat_at).total_seconds() <= worker.dead_after
        cause = worker.error or (
            "It is waiting for the database." if is_beating else "It cannot write to the database."
        )
        remedy = "See its log, and look for a long transaction or a lock on the workhorse tables."
        yield about("not_polling", worker.id, summary, cause, remedy, since=polled_at)


def _has_stopped_polling(worker: WorkerInfo, view: SystemView) -> bool:
    allowed = 2 * worker.polling_interval + worker.dead_after
    if (worker.heartbeat_at - (worker.polled_at or worker.started_at)).total_seconds() > allowed:
        return True
    # On SQLite a worker that cannot write still shows life by a file, while its row grows old. The likeliest reason is
    # a held write lock, so that problem gets the time to appear first.
    return (view.now - worker.heartbeat_at).total_seconds() > max(allowed, view.patience(LOCK_IS_LONG_AFTER)) + 1
