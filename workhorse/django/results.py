"""A job and its history as Django's `TaskResult`."""

import builtins
import contextlib
import dataclasses
import re
import traceback
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from workhorse.core import job_queries
from workhorse.core.job_conditions import LARGEST_ID
from workhorse.db.connection import Connection
from workhorse.django import libraries
from workhorse.django.libraries import Library, Task, TaskResult
from workhorse.model import errors, public_ids
from workhorse.model.attempts import Claim
from workhorse.model.options import JobOptions
from workhorse.model.records import AttemptRecord, Enqueued, Job
from workhorse.model.states import FAILED, FINISHED, HELD, SUCCEEDED
from workhorse.results import result_rows

Arguments = tuple[list[Any], dict[str, Any]]  # A task's args and kwargs.
_COMPARED = 200  # Characters of a message. A long one is stored without its end.


class Stored(NamedTuple):
    job: Job
    arguments: str
    history: list[AttemptRecord]


def read(conn: Connection, id: int) -> Stored | None:
    found, arguments = job_queries.get(conn, [id]), job_queries.stored_arguments(conn, id)
    if not found or arguments is None:
        return None
    return Stored(result_rows.add_to(conn, found[0]), arguments, job_queries.history(conn, id))


def find(conn: Connection, result_id: str) -> Stored | None:
    """A client may have sent the id. So a number leads only to a job with no public id, such as one stored by 0.2."""
    if (id := job_queries.id_of(conn, result_id)) is not None:
        return read(conn, id)
    if result_id.isascii() and result_id.isdigit() and len(result_id) < 20 and int(result_id) <= LARGEST_ID:
        stored = read(conn, int(result_id))
        return stored if stored and stored.job.public_id is None else None
    return None


def task_result(task: Task, usual: JobOptions, alias: str, stored: Stored, call: Arguments) -> TaskResult:
    """`usual` has the options of the task's definition and its routes."""
    job, library = stored.job, libraries.of_task(task)
    status = _status(library, job)
    failed = [one for one in stored.history if one.outcome == FAILED]
    # The attempts since the last reset are these failures and, unless it is among them, the latest claim.
    tries = [(one.owner, one.started_at) for one in failed]
    if job.attempt and status != library.READY and job.claim not in [one.claim for one in failed]:
        tries.append((job.owner, job.started_at))
    tries = tries[-job.attempt :] if job.attempt else []
    result = _new_result(
        library,
        task=_as_enqueued(task, usual, alias, job),
        id=job.public_id or str(job.id),
        status=status,
        enqueued_at=_enqueued_at(job.public_id, job.created_at),
        started_at=_local(tries[0][1]) if tries else None,
        last_attempted_at=_local(tries[-1][1]) if tries else None,
        finished_at=_local(job.finished_at) if job.state in FINISHED else None,
        args=call[0],
        kwargs=call[1],
        backend=alias,
        worker_ids=[owner or "" for owner, _ in tries],
    )
    object.__setattr__(result, "_return_value", job.result)
    for one in failed:
        add_error(library, result, _class_path(one), one.traceback or one.error or "")
    if status == library.FAILED and job.state != FAILED:
        add_error(library, result, *error_of(errors.JobFailed(job)))
    return result


def unread_result(
    task: Task, alias: str, job: Enqueued | Claim, call: Arguments, worker: str | None = None
) -> TaskResult:
    """Returns a result without the job's history: one that is ready, or that `worker` begins now."""
    started_at = timezone.now() if worker is not None else None
    library = libraries.of_task(task)
    waited = timedelta(microseconds=job.waited if isinstance(job, Claim) else 0)
    return _new_result(
        library,
        task=task,
        id=job.public_id or str(job.id),
        status=library.READY if worker is None else library.RUNNING,
        enqueued_at=_enqueued_at(job.public_id, datetime.now(UTC) - waited),
        started_at=started_at,
        last_attempted_at=started_at,
        finished_at=None,
        args=call[0],
        kwargs=call[1],
        backend=alias,
        worker_ids=[] if worker is None else [worker],
    )


def _new_result(library: Library, **values: Any) -> TaskResult:
    """Some releases of the backport lack a few of these fields, and only 0.11 has `metadata`."""
    values |= {"errors": [], "metadata": {}}
    return library.classes.TaskResult(**{name: values[name] for name in values.keys() & library.result_fields})


def add_error(library: Library, result: TaskResult, class_path: str, story: str) -> None:
    if "errors" in library.result_fields:
        result.errors.append(library.classes.TaskError(exception_class_path=class_path, traceback=story))
    elif result.status != library.SUCCESSFUL:  # The backport's 0.7 keeps only the last error.
        object.__setattr__(result, "_traceback", story)
        with contextlib.suppress(ImportError):
            object.__setattr__(result, "_exception_class", import_string(class_path))


def error_of(error: BaseException) -> tuple[str, str]:
    """Returns the path of its class, and its traceback."""
    return f"{type(error).__module__}.{type(error).__qualname__}", "".join(traceback.format_exception(error))


def _status(library: Library, job: Job) -> Any:
    if job.state in FINISHED:
        return library.SUCCESSFUL if job.state == SUCCEEDED else library.FAILED
    return library.RUNNING if job.state in HELD else library.READY


def _as_enqueued(task: Task, usual: JobOptions, alias: str, job: Job) -> Task:
    """It avoids `using`, which would refuse a queue that has left the settings since."""
    is_deferred = job.perform_at != job.created_at and job.claim <= 1 and not job.error_type
    changes: dict[str, Any] = {"backend": alias, "run_after": _local(job.perform_at) if is_deferred else None}
    if job.priority != usual.priority:
        changes["priority"] = -job.priority
    if job.queue not in (None, usual.queue):
        changes["queue_name"] = job.queue
    variant = object.__new__(type(task))
    for field in dataclasses.fields(task):
        object.__setattr__(variant, field.name, changes.get(field.name, getattr(task, field.name)))
    return variant


def _enqueued_at(public_id: str | None, otherwise: datetime) -> datetime | None:
    """The id tells the time, so an enqueue, a worker and `get_result` agree on it without another query."""
    return _local(public_ids.made_at(public_id) or otherwise)


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _class_path(attempt: AttemptRecord) -> str:
    """The history holds the class's bare name. Its traceback spells the module too, unless that is `builtins`.

    The message may quote any name, or a whole traceback, so the line to read is the last one that the message follows.
    """
    name, story = attempt.error_type or "", attempt.traceback or ""
    message = (attempt.error or "").removeprefix(name)[:_COMPARED].rstrip()
    lines = list(re.finditer(rf"^(?:  \| )?((?:[\w<>]+\.)*{re.escape(name)})(?=:|$)", story, re.M))
    # A group's lines stand behind a bar. A SyntaxError's message is not spelled as in its traceback.
    followed = [one for one in lines if story[one.end() :].replace("\n  | ", "\n").startswith(message or "\n")]
    if lines and "." in (path := (followed or lines)[-1][1]):
        return str(path)
    module = next((one for one in (builtins, errors) if hasattr(one, name)), None)
    return f"{module.__name__}.{name}" if module else "builtins.Exception"
