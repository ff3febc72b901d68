"""Jobs that every app knows. None of them runs unless it is scheduled or enqueued."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from workhorse.core import action_log
from workhorse.core.attempt.current_job import current_job
from workhorse.keys import stray_keys
from workhorse.model.errors import CheckFailed, InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.options import queue_name
from workhorse.model.states import FINISHED, LOCKED, STARTED
from workhorse.model.text import counted, unknown
from workhorse.model.times import Duration, brief, has_unit, seconds
from workhorse.ops.base import Operations
from workhorse.ops.jobs import Jobs
from workhorse.ops.reports import Reports
from workhorse.schedules.operations import Schedules

log = logging.getLogger(__name__)

_ACTIONS_STAY = timedelta(days=365)

AnyOperations = TypeVar("AnyOperations", bound=Operations)


def cleanup_succeeded_jobs(max_age: float | str = "14d", states: Sequence[str] = ("succeeded", "expired")) -> None:
    """Delete jobs that finished more than `max_age` ago, and old entries of the action log, in small batches."""
    age = _check_cleanup(max_age, states)
    job, jobs, reports = current_job(), _operations(Jobs), _operations(Reports)
    batch_began = time.monotonic()

    def keep_going(done: int) -> None:
        nonlocal batch_began
        job.progress(done)
        job.raise_if_cancelled()
        time.sleep(min(time.monotonic() - batch_began, 1))  # Half of the time, the database is the others'.
        batch_began = time.monotonic()

    old = JobFilter(states=tuple(states), finished_before=reports.now() - timedelta(seconds=age))
    # A failed job that holds an ordered queue stays: deleting it would let the queue go on unasked.
    result = jobs.apply("delete", old, progress=keep_going, keep_holders=True, actor=f"clean-up job {job.id}")
    log.info("deleted %s older than %s", counted(result.changed, "job"), brief(age))
    store = job._attempt.context.store
    stray_keys.remove_all(store)
    while store.write(action_log.prune, max(age, _ACTIONS_STAY.total_seconds())):
        keep_going(result.changed)


def _check_cleanup(max_age: Any = "14d", states: Any = FINISHED, **_unknown: object) -> float:
    if not has_unit(max_age):
        raise InvalidInput(f'max_age needs a unit, as in "14d": {max_age!r:.60} could be days or seconds')
    if not isinstance(states, list | tuple) or not states or any(state not in FINISHED for state in states):
        raise InvalidInput(f"states must be a list with some of {', '.join(FINISHED)}, not {states!r:.80}")
    return seconds(max_age, "max_age")


def detect_stale_jobs(
    locked_to_started_threshold: float | str = 180,
    run_time_threshold: float | str = 720,
    queues: list[str | None] | None = None,
) -> None:
    """Raise if a job has been locked or running for too long. A threshold of 0 turns its check off."""
    limits = {
        LOCKED: seconds(locked_to_started_threshold, "locked_to_started_threshold"),
        STARTED: seconds(run_time_threshold, "run_time_threshold"),
    }
    watched = None if queues is None else set(map(queue_name, queues))
    held = _operations(Jobs).list(state="running", limit=None)
    now, stale = _operations(Reports).now(), []
    for job in held:
        age = (now - (job.started_at or job.locked_at or now)).total_seconds()
        if 0 < limits[job.state] < age and job.id != current_job().id and (watched is None or job.queue in watched):
            stale.append(f"#{job.id} {job.name} {job.state} for {brief(age)}")
    if stale:
        raise CheckFailed(f"{counted(len(stale), 'stale job')}: {'; '.join(stale)}")


def detect_late_schedules(threshold: float | str = 60, keys: list[str] | None = None) -> None:
    """Raise if a schedule's occurrence has been due for longer than `threshold`. With `keys`, only those count."""
    limit, now = seconds(threshold, "threshold"), _operations(Reports).now()
    schedules = {schedule.key: schedule for schedule in _operations(Schedules).list()}
    for key in sorted(set(keys or ()).difference(schedules)):
        log.warning("%s", unknown("schedule", key, schedules))
    late = [
        f"{schedule.key} by {brief(schedule.lateness(now))}"
        for schedule in schedules.values()
        if keys is None or schedule.key in keys
        if schedule.lateness(now).total_seconds() > limit and schedule.open_job_id != current_job().id
    ]
    if late:
        raise CheckFailed(f"{counted(len(late), 'late schedule')}: {'; '.join(late)}")


def _check_thresholds(**values: Duration) -> None:
    for name, value in values.items():
        if name.endswith("threshold"):
            seconds(value, name)


def _operations(kind: type[AnyOperations]) -> AnyOperations:
    context = current_job()._attempt.context
    return kind(context.store, context.hub.announce)


def _checked(check: Callable[..., object]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Refuses bad arguments where the job is declared, and makes the others plain JSON."""

    def prepare(values: dict[str, Any]) -> dict[str, Any]:
        plain = {name: _as_json(value) for name, value in values.items()}
        check(**plain)
        return plain

    return prepare


def _as_json(value: object) -> object:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    return list(value) if isinstance(value, tuple | set | frozenset) else value


JOBS: dict[Callable[..., None], Callable[[dict[str, Any]], dict[str, Any]]] = {
    cleanup_succeeded_jobs: _checked(_check_cleanup),
    detect_stale_jobs: _checked(_check_thresholds),
    detect_late_schedules: _checked(_check_thresholds),
}
