"""Jobs that every app knows. None of them runs unless it is scheduled or enqueued."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from workhorse.cleanup import deleting
from workhorse.cleanup.retention import STATES_OF_CLEANUP_JOB
from workhorse.core import action_log
from workhorse.core.attempt.current_job import current_job
from workhorse.model.errors import CheckFailed, InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.options import queue_name
from workhorse.model.states import FINISHED, LOCKED, STARTED
from workhorse.model.text import counted, unknown
from workhorse.model.times import Duration, brief, has_unit, seconds
from workhorse.ops.base import Operations
from workhorse.ops.jobs import Jobs
from workhorse.ops.reports import Reports
from workhorse.schedules import notable

log = logging.getLogger(__name__)

# Every `Workhorse` of this process, among which a built-in job's own `enqueue` must find its database.
applications: weakref.WeakSet[Any] = weakref.WeakSet()

AnyOperations = TypeVar("AnyOperations", bound=Operations)


def cleanup_succeeded_jobs(max_age: float | str = "14d", states: Sequence[str] = STATES_OF_CLEANUP_JOB) -> None:
    """Deletes the jobs in `states` that finished more than `max_age` ago, and log entries of that age."""
    age, job = _check_cleanup(max_age, states), current_job()
    store = job._attempt.context.store
    old = JobFilter(states=tuple(states), finished_before=_operations(Reports).now() - timedelta(seconds=age))
    steps = chain(
        deleting.delete_jobs(store, old), deleting.delete_leftovers(store, age), deleting.delete_actions(store, age)
    )
    total, entry, began_at = 0, None, time.monotonic()
    for deleted in steps:
        total += deleted
        if deleted and entry is None:
            entry = store.write(
                action_log.add, f"clean-up job {job.id}", "delete", f"jobs {old}", counted(total, "job")
            )
        elif deleted and entry is not None:
            store.write(action_log.amend, entry, counted(total, "job"))
        job.progress(total)
        job.raise_if_cancelled()
        time.sleep(min(time.monotonic() - began_at, 1))  # It leaves the database to others for half of the time.
        began_at = time.monotonic()
    log.info("deleted %s older than %s", counted(total, "job"), brief(age))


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
    """Fails if a job has been locked or running for too long. A threshold of 0 turns its check off."""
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
    """Fails if a schedule's occurrence has been due for longer than `threshold`. With `keys`, only those count."""
    limit, now = seconds(threshold, "threshold"), _operations(Reports).now()
    found = current_job()._attempt.context.store.read(notable.read, also=keys or ())
    schedules = {schedule.key: schedule for schedule in found}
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


def _through_the_only_app(function: Callable[..., None], method: str, /, *args: Any, **kwargs: Any) -> Any:
    found = [app for app in applications if app.has_database] or list(applications)
    if len(found) != 1:
        name = function.__name__
        raise InvalidInput(
            f"{name} belongs to every app, and this process has {len(found)}: write app.find_job({name}).{method}(...)"
        )
    return getattr(found[0].find_job(function), method)(*args, **kwargs)


for _function in JOBS:
    for _method in ("enqueue", "enqueue_async", "options"):
        setattr(_function, _method, partial(_through_the_only_app, _function, _method))
