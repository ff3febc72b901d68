"""The result backend of an application that has set none. It answers from the jobs' own rows."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import msgspec
from celery import states
from celery.backends.base import BaseBackend
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, TimeoutError, WorkerLostError
from celery.result import result_from_tuple
from celery.utils.serialization import create_exception_cls
from kombu.exceptions import EncodeError
from kombu.utils import json

from workhorse.celery import messages, state_rows
from workhorse.celery.access import Access
from workhorse.celery.endings import current_run
from workhorse.celery.state_rows import JobEnd
from workhorse.core.liveness.deaths import LOSSES
from workhorse.db.connection import Connection
from workhorse.model import public_ids
from workhorse.model.errors import Refused
from workhorse.model.states import CANCELLED, EXPIRED, FINISHED, SUCCEEDED
from workhorse.model.times import from_micros

log = logging.getLogger("workhorse.celery")

IGNORED = '{"result":null,"status":"IGNORED"}'  # The result of a task that has raised `Ignore`.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1  # Seconds between the looks of `get`.

# It is true while Celery stores how a task has ended, as opposed to what the task reports on its way.
_is_ending: ContextVar[bool] = ContextVar("workhorse_celery_ending", default=False)

Meta = dict[str, Any]


class Backend(BaseBackend):
    def __init__(self, app: Any, **given: Any) -> None:
        super().__init__(app, **given | {"serializer": "json", "max_cached_results": -1})
        self.thread_safe = True
        self._access: Access = app.amqp.access

    def as_uri(self, include_password: bool = False) -> str:
        return "workhorse://"

    # --- Storing

    def mark_as_done(self, *args: Any, **kwargs: Any) -> Any:
        with _ending():
            return super().mark_as_done(*args, **kwargs)

    def mark_as_failure(self, *args: Any, **kwargs: Any) -> Any:
        with _ending():
            return super().mark_as_failure(*args, **kwargs)

    def mark_as_retry(self, *args: Any, **kwargs: Any) -> Any:
        with _ending():
            return super().mark_as_retry(*args, **kwargs)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        """A chord needs the results of its members, even of those that have `ignore_result`."""
        run = current_run()
        if run and request.id == run.message.id and run.ending.result is None:
            self.store_result(request.id, result, state, request=request)

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: Any = None, **_: Any
    ) -> None:
        if getattr(request, "is_eager", False) and not self.app.conf.task_store_eager_result:
            return
        if task_id is None:  # A task that is called as a function has no id.
            return
        run = current_run() if _is_ending.get() else None
        is_own_end = run is not None and task_id == run.message.id and state in states.READY_STATES
        meta = self._meta(result, state, traceback, request)
        try:
            stored = _encoded(meta)
        except EncodeError as error:
            if not (is_own_end and state == states.SUCCESS) or getattr(request, "chord", None):
                raise
            log.info("the result of task %s is dropped: %s", task_id, error)
            stored = _encoded(meta | {"result": None})
        if run is None:
            self._access.write(state_rows.write, "task", public_ids.checked(task_id), stored)
        elif is_own_end:
            run.ending.result = stored
        else:
            run.ending.states[public_ids.checked(task_id)] = stored

    def _meta(self, result: Any, state: str, traceback: str | None, request: Any) -> Meta:
        """Leaves out what is usual, so that a plain success is stored as that of any job is."""
        meta = {"result": result}
        if self.app.conf.result_extended:
            meta = self._get_result_meta(result, state, traceback, request)
        if state != states.SUCCESS:
            meta["status"] = state
        if traceback:
            meta["traceback"] = traceback
        if children := self.current_task_children(request):
            meta["children"] = children
        return meta

    def _forget(self, task_id: str) -> None:
        self._access.write(state_rows.forget, task_id)

    # --- Reading

    def _get_task_meta_for(self, task_id: str) -> Meta:
        run = current_run()
        if run and task_id == run.message.id and run.ending.result:
            meta = _decoded(run.ending.result)
        else:
            meta = self._access.read(_read_meta, task_id)
        usual: Meta = {"task_id": task_id, "traceback": None, "children": [], "date_done": None}
        return self.meta_from_decoded(usual | meta)  # type: ignore[no-any-return]

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        callback: Callable[..., object] | None = None,
        propagate: bool = True,
        **_: Any,
    ) -> Any:
        """Celery's own looks twice a second, and takes no `on_message`."""
        self._ensure_not_eager()
        began_at, pause, told = time.monotonic(), _FIRST_PAUSE, None
        while True:
            meta = self.get_task_meta(result.id)
            if on_message and meta["status"] != states.PENDING and told != (told := repr(meta)):
                on_message(meta)
            if meta["status"] in states.READY_STATES:
                return result.maybe_throw(propagate=propagate, callback=callback)
            if pause == _FIRST_PAUSE:
                self._refuse_endless_wait(result)
            if on_interval:
                on_interval()
            if timeout is not None and time.monotonic() - began_at >= timeout:
                raise TimeoutError("The operation timed out.")
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)

    def _refuse_endless_wait(self, result: Any) -> None:
        if self._access.is_sandbox:
            raise Refused(f"task {result.id} has not ended, and in a sandbox only run() runs it")
        waiting = [result]
        while waiting and self._access.is_in_transaction:
            one = waiting.pop()
            if self._access.is_uncommitted(one.id):
                raise Refused(f"get() would wait for ever: task {one.id} starts only once this transaction commits")
            waiting += [*getattr(one, "results", ())[:1], *[one.parent] * (one.parent is not None)]

    # --- Groups

    def _save_group(self, group_id: str, result: Any) -> Any:
        self._access.write(state_rows.write, "group", public_ids.checked(group_id), json.dumps(result.as_tuple()))
        return result

    def _restore_group(self, group_id: str) -> Meta | None:
        stored = self._access.read(state_rows.read, "group", group_id)
        return {"result": result_from_tuple(json.loads(stored), self.app)} if stored else None

    def _delete_group(self, group_id: str) -> None:
        self._access.write(state_rows.remove, "group", group_id)


@contextlib.contextmanager
def _ending() -> Iterator[None]:
    token = _is_ending.set(True)
    try:
        yield
    finally:
        _is_ending.reset(token)


def _encoded(meta: Meta) -> str:
    """Operators read a job's result as strict JSON, so what is not, such as NaN, is wrapped in a text."""
    try:
        text = json.dumps(meta)
    except Exception as error:
        raise EncodeError(error) from error
    if len(text) > messages.MAX_CHARACTERS:
        raise EncodeError(f"it takes {len(text):,} bytes; the limit is 6 MB")
    return messages.as_shown(text) or msgspec.json.encode({"result": None, "exact": text}).decode()


def _decoded(stored: str) -> Meta:
    meta = json.loads(stored)
    return {"status": states.SUCCESS, **(json.loads(meta["exact"]) if "exact" in meta else meta)}


def _read_meta(conn: Connection, task_id: str) -> Meta:
    job = state_rows.job_of(conn, task_id)
    if job and job.phase in FINISHED and job.result != IGNORED:
        return {"date_done": from_micros(job.finished_at or 0).isoformat(), **_of_ended(job)}
    stored = state_rows.read(conn, "task", task_id)
    if stored is None and job is None and state_rows.read(conn, "revoked", task_id):
        return {"status": states.REVOKED, "result": TaskRevokedError("revoked")}
    return _decoded(stored) if stored else {"status": states.PENDING, "result": None}


def _of_ended(job: JobEnd) -> Meta:
    if job.phase in (CANCELLED, EXPIRED):
        return {"status": states.REVOKED, "result": TaskRevokedError("expired" if job.phase == EXPIRED else "revoked")}
    if job.result:
        return _decoded(job.result)
    if job.phase == SUCCEEDED:
        return {"status": states.SUCCESS, "result": None}
    # The task had no say in its end, or does not store its errors.
    name = job.error_type or "Exception"
    kind = WorkerLostError if name in LOSSES else TimeLimitExceeded if name == "JobTimeout" else None
    error = (kind or create_exception_cls(name, "celery.exceptions"))((job.error or "").removeprefix(f"{name}: "))
    return {"status": states.FAILURE, "result": error}
