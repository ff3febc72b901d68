"""A job and its history as Django's `TaskResult`."""

import builtins
import dataclasses
import re
import traceback
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from workhorse.core import job_queries
from workhorse.db.connection import Connection
from workhorse.model import errors
from workhorse.model.records import AttemptRecord, Job
from workhorse.model.states import FAILED, FINISHED, HELD, SUCCEEDED
from workhorse.results import result_rows

Arguments = tuple[list[Any], dict[str, Any]]  # A task's args and kwargs.


class Stored(NamedTuple):
    job: Job
    arguments: str
    history: list[AttemptRecord]


def read(conn: Connection, id: int) -> Stored | None:
    found, arguments = job_queries.get(conn, [id]), job_queries.stored_arguments(conn, id)
    if not found or arguments is None:
        return None
    return Stored(result_rows.add_to(conn, found[0]), arguments, job_queries.history(conn, id))


def task_result(task: Task, alias: str, stored: Stored, call: Arguments) -> TaskResult:
    job, status = stored.job, _status(stored.job)
    failed = [one for one in stored.history if one.outcome == FAILED]
    # The attempts since the last reset are these failures and, unless it is among them, the latest claim.
    tries = [(one.owner, one.started_at) for one in failed]
    if job.attempt and status != TaskResultStatus.READY and job.claim not in [one.claim for one in failed]:
        tries.append((job.owner, job.started_at))
    tries = tries[-job.attempt :] if job.attempt else []
    found = [
        TaskError(exception_class_path=_class_path(one), traceback=one.traceback or one.error or "") for one in failed
    ]
    if status == TaskResultStatus.FAILED and job.state != FAILED:
        found.append(error_of(errors.JobFailed(job)))
    result = TaskResult(
        task=_as_enqueued(task, alias, job),
        id=str(job.id),
        status=status,
        enqueued_at=_local(job.created_at),
        started_at=_local(tries[0][1]) if tries else None,
        last_attempted_at=_local(tries[-1][1]) if tries else None,
        finished_at=_local(job.finished_at) if job.state in FINISHED else None,
        args=call[0],
        kwargs=call[1],
        backend=alias,
        errors=found,
        worker_ids=[owner or "" for owner, _ in tries],
    )
    object.__setattr__(result, "_return_value", job.result)
    return result


def unread_result(
    task: Task, alias: str, id: int, call: Arguments, enqueued_at: datetime, worker: str | None = None
) -> TaskResult:
    """Returns a result without the job's history: one that is ready, or that `worker` begins now."""
    started_at = timezone.now() if worker is not None else None
    return TaskResult(
        task=task,
        id=str(id),
        status=TaskResultStatus.READY if worker is None else TaskResultStatus.RUNNING,
        enqueued_at=enqueued_at,
        started_at=started_at,
        last_attempted_at=started_at,
        finished_at=None,
        args=call[0],
        kwargs=call[1],
        backend=alias,
        errors=[],
        worker_ids=[] if worker is None else [worker],
    )


def error_of(error: BaseException) -> TaskError:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    return TaskError(exception_class_path=path, traceback="".join(traceback.format_exception(error)))


def _status(job: Job) -> TaskResultStatus:
    if job.state in FINISHED:
        return TaskResultStatus.SUCCESSFUL if job.state == SUCCEEDED else TaskResultStatus.FAILED
    return TaskResultStatus.RUNNING if job.state in HELD else TaskResultStatus.READY


def _as_enqueued(task: Task, alias: str, job: Job) -> Task:
    """It avoids `using`, which would refuse a queue that has left the settings since."""
    is_deferred = job.perform_at != job.created_at and job.claim <= 1 and not job.error_type
    changes = {"priority": -job.priority, "queue_name": job.queue or task.queue_name, "backend": alias}
    changes["run_after"] = _local(job.perform_at) if is_deferred else None
    variant = object.__new__(type(task))
    for field in dataclasses.fields(task):
        object.__setattr__(variant, field.name, changes.get(field.name, getattr(task, field.name)))
    return variant


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _class_path(attempt: AttemptRecord) -> str:
    """The history holds the class's bare name. Its traceback spells the module too, unless that is `builtins`."""
    name = attempt.error_type or ""
    if paths := re.findall(rf"^(?:  \| )?((?:[\w<>]+\.)+{re.escape(name)})(?::|$)", attempt.traceback or "", re.M):
        return str(paths[-1])
    module = next((one for one in (builtins, errors) if hasattr(one, name)), None)
    return f"{module.__name__}.{name}" if module else "builtins.Exception"
