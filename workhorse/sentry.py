"""Sends each job's final failure to Sentry, and continues the enqueuer's trace. It needs `sentry-sdk`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from workhorse.app import Workhorse
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.model.meta import Enqueuing
from workhorse.model.records import Job
from workhorse.worker import tracing

try:
    import sentry_sdk
    from sentry_sdk.integrations import logging as sentry_logging
    from sentry_sdk.scope import use_isolation_scope, use_scope
    from sentry_sdk.utils import event_from_exception
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("workhorse.sentry needs Sentry's SDK: pip install sentry-sdk") from error

_KEY = "sentry"
_IS_SDK_2 = sentry_sdk.VERSION.startswith("2.")
_OP, _ORIGIN = "queue.process", "auto.queue.workhorse"
_IS_SENT = "is_sent_to_sentry"  # An attribute of the error.
_installed: weakref.WeakSet[Workhorse] = weakref.WeakSet()


def install(app: Workhorse) -> None:
    """Reports failed attempts to Sentry, and gives each attempt a scope and a span. A second call changes nothing."""
    if app in _installed:
        return
    _installed.add(app)
    program = sentry_sdk.get_isolation_scope()  # It has the tags that the program sets as it starts.
    ignore = sentry_logging.ignore_logger if _IS_SDK_2 else sentry_logging.ignore_logger_for_events
    ignore("workhorse.jobs")  # Its line about a failure would be a second event.
    app.on_enqueue(_send_trace)

    @app.around_job
    def watch_attempt(job: CurrentJob) -> Iterator[None]:
        with _scope_of(job, program) as trace, contextlib.ExitStack() as stack:
            mark_failed = _start_span(job, stack) if _streams_spans() else _start_transaction(job, trace, stack)
            try:
                yield
            except BaseException as raised:
                ending, error = tracing.ending_of(job, raised)
                if ending in ("retrying", "failed"):
                    mark_failed()
                if ending == "failed":
                    _capture(error)
                raise

    @app.on_exception
    def capture_the_rest(error: BaseException, job: Job | None) -> None:
        """No hook sees a lost worker, a crashed process, a failed command or an error of the engine."""
        if not (job and job.will_retry) and not getattr(error, _IS_SENT, False):
            with _scope_of(job, program):
                _capture(error)


def _send_trace(new: Enqueuing) -> None:
    if sentry_sdk.is_initialized():
        headers = {"sentry-trace": sentry_sdk.get_traceparent(), "baggage": sentry_sdk.get_baggage()}
        tracing.send_headers(new, _KEY, headers)


def _streams_spans() -> bool:
    """Release 2 of the SDK sends transactions, unless it is told to send single spans as release 3 does."""
    return not _IS_SDK_2 or sentry_sdk.get_client().options.get("trace_lifecycle") == "stream"


@contextlib.contextmanager
def _scope_of(job: CurrentJob | Job | None, program: sentry_sdk.Scope) -> Iterator[Any]:
    """Where the SDK sends transactions, it yields one that continues the enqueuer's trace, and has not started."""
    scope = program.fork()
    scope.clear_breadcrumbs()
    with use_isolation_scope(scope), use_scope(sentry_sdk.Scope(sentry_sdk.scope.ScopeType.CURRENT)):
        go_on: Any = sentry_sdk.traces.continue_trace if _streams_spans() else sentry_sdk.continue_trace
        trace = go_on(tracing.received_headers(job.meta, _KEY) if job else {})
        if job:
            sentry_sdk.get_current_scope().set_transaction_name(job.name, source="task")
            scope.set_tags({"job.name": job.name, "job.id": str(job.id), "job.attempt": str(job.attempt)})
            scope.set_tags({"job.queue": job.queue} if job.queue else {})
        yield trace


def _attributes(job: CurrentJob) -> dict[str, Any]:
    return {
        "messaging.system": "workhorse",
        "messaging.destination.name": job.queue or job.name,
        "messaging.message.id": str(job.id),
        "messaging.message.retry.count": job.attempt - 1,
    }


def _start_span(job: CurrentJob, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Starts a span that ends with the stack. Returns a function that marks it as failed."""
    kind = {"sentry.op": _OP, "sentry.origin": _ORIGIN, "sentry.segment.name.source": "task"}
    span = sentry_sdk.traces.start_span(name=job.name, parent_span=None, attributes=kind | _attributes(job))
    stack.callback(span.end)
    return partial(setattr, span, "status", "error")


def _start_transaction(job: CurrentJob, trace: Any, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Like `_start_span`."""
    trace.name, trace.source, trace.op, trace.origin = job.name, "task", _OP, _ORIGIN
    sdk: Any = sentry_sdk
    transaction = sdk.start_transaction(trace).__enter__()
    stack.callback(transaction.__exit__, None, None, None)  # Given the error, it would take a snooze for a failure.
    transaction.set_status("ok")
    for name, value in _attributes(job).items():
        transaction.set_data(name, value)
    return partial(transaction.set_status, "internal_error")


def _capture(error: BaseException) -> None:
    if sentry_sdk.is_initialized():  # A job's process may not be, and then leaves this to its worker.
        sentry_sdk.capture_event(*event_from_exception(error, mechanism={"type": "workhorse", "handled": False}))
        vars(error)[_IS_SENT] = True
