"""Traces jobs with OpenTelemetry, by its conventions for messaging. It needs the package `opentelemetry-api`."""

import weakref
from collections.abc import Iterator

from workhorse.app import Workhorse
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.model.meta import Enqueuing
from workhorse.worker import tracing

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("workhorse.otel needs OpenTelemetry: pip install opentelemetry-api") from error

_KEY = "otel"
_installed: weakref.WeakSet[Workhorse] = weakref.WeakSet()


def install(app: Workhorse, *, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Makes a span for each enqueue and, in the same trace, one for each attempt. A second call changes nothing."""
    if app in _installed:
        return
    _installed.add(app)
    tracer = trace.get_tracer("workhorse", tracer_provider=tracer_provider)

    @app.on_enqueue
    def send_trace(new: Enqueuing) -> None:
        headers: dict[str, str] = {}
        attributes = _attributes("send", new.name, new.queue)
        with tracer.start_as_current_span(f"send {new.name}", kind=trace.SpanKind.PRODUCER, attributes=attributes):
            propagate.inject(headers)
        tracing.send_headers(new, _KEY, headers)

    @app.around_job
    def trace_attempt(job: CurrentJob) -> Iterator[None]:
        received = propagate.extract(tracing.received_headers(job.meta, _KEY))
        sender = trace.get_current_span(received).get_span_context()
        span = tracer.start_span(
            f"process {job.name}",
            received,
            trace.SpanKind.CONSUMER,
            _attributes("process", job.name, job.queue)
            | {"messaging.message.id": str(job.id), "workhorse.job.attempt": job.attempt},
            links=[trace.Link(sender)] if sender.is_valid else [],
        )
        token = context.attach(trace.set_span_in_context(span, received))
        try:
            yield
            span.set_attribute("workhorse.job.outcome", "succeeded")
        except BaseException as error:
            _describe_ending(span, *tracing.ending_of(job, error))
            raise
        finally:
            context.detach(token)
            span.end()


def _attributes(operation: str, name: str, queue: str | None) -> dict[str, str | int]:
    return {
        "messaging.system": "workhorse",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue or name,
        # Spans are named after this, since there may be a queue for each customer.
        "messaging.destination.template": name,
    }


def _describe_ending(span: trace.Span, ending: tracing.Ending, error: BaseException) -> None:
    span.set_attribute("workhorse.job.outcome", ending)
    if ending in ("retrying", "failed"):
        kind = type(error)
        span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
        span.set_status(trace.StatusCode.ERROR, kind.__name__)
        span.record_exception(error)
