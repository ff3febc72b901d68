"""Sends each job's final failure to Sentry, and continues the enqueuer's trace. It needs `sentry-sdk`."""

import contextlib
import weakref
from collections.abc import Iterator

from workhorse.app import Workhorse
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.model.meta import Enqueuing
from workhorse.model.records import Job
from workhorse.worker import tracing

try:
    import sentry_sdk
    from sentry_sdk.integrations.logging import ignore_logger_for_events
    from sentry_sdk.scope import use_isolation_scope, use_scope
    from sentry_sdk.utils import event_from_exception
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("workhorse.sentry needs Sentry's SDK: pip install sentry-sdk") from error

_KEY = "sentry"
_IS_SENT = "is_sent_to_sentry"  # An attribute of the error.
_installed: weakref.WeakSet[Workhorse] = weakref.WeakSet()


def install(app: Workhorse) -> None:
    """Gives each attempt a scope and a span of its own. A second call changes nothing."""
    if app in _installed:
        return
    _installed.add(app)
    program = sentry_sdk.get_isolation_scope()  # It has the tags that the program sets as it starts.
    ignore_logger_for_events("workhorse.jobs")  # Its line about a failure would be a second event.
    app.on_enqueue(_send_trace)

    @app.around_job
    def watch_attempt(job: CurrentJob) -> Iterator[None]:
        with _scope_of(job, program), contextlib.ExitStack() as stack:
            stack.callback((span := _start_span(job)).end)
            try:
                yield
            except BaseException as raised:
                ending, error = tracing.ending_of(job, raised)
                span.status = "error" if ending in ("retrying", "failed") else "ok"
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


@contextlib.contextmanager
def _scope_of(job: CurrentJob | Job | None, program: sentry_sdk.Scope) -> Iterator[None]:
    scope = program.fork()
    scope.clear_breadcrumbs()
    with use_isolation_scope(scope), use_scope(sentry_sdk.Scope(sentry_sdk.scope.ScopeType.CURRENT)):
        sentry_sdk.continue_trace(tracing.received_headers(job.meta, _KEY) if job else {})
        if job:
            sentry_sdk.set_transaction_name(job.name, source="task")
            scope.set_tags({"job.name": job.name, "job.id": str(job.id), "job.attempt": str(job.attempt)})
            scope.set_tags({"job.queue": job.queue} if job.queue else {})
        yield


def _start_span(job: CurrentJob) -> sentry_sdk.traces.Span:
    return sentry_sdk.start_span(
        name=job.name,
        parent_span=None,
        attributes={
            "sentry.op": "queue.process",
            "sentry.origin": "auto.queue.workhorse",
            "sentry.segment.name.source": "task",
            "messaging.system": "workhorse",
            "messaging.destination.name": job.queue or job.name,
            "messaging.message.id": str(job.id),
            "messaging.message.retry.count": job.attempt - 1,
        },
    )


def _capture(error: BaseException) -> None:
    if sentry_sdk.is_initialized():  # A job's process may not be, and then leaves this to its worker.
        sentry_sdk.capture_event(*event_from_exception(error, mechanism={"type": "workhorse", "handled": False}))
        vars(error)[_IS_SENT] = True
