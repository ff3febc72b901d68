"""What the Sentry and OpenTelemetry extras have in common. It uses only what any hook can use."""

import asyncio
from collections.abc import Mapping
from typing import Literal

from workhorse.core.attempt.current_job import CurrentJob
from workhorse.model.errors import JobCancelled, JobTimeout
from workhorse.model.meta import Enqueuing
from workhorse.model.retries import Snooze, signal_in

Ending = Literal["snoozed", "cancelled", "retrying", "failed"]

_LONGEST_HEADER = 2_000


def send_headers(new: Enqueuing, key: str, headers: Mapping[str, str | None]) -> None:
    """Puts a trace's headers into `meta`. A long one stays behind, so that a client's baggage cannot refuse a job."""
    if kept := {name: value for name, value in headers.items() if value and len(value) <= _LONGEST_HEADER}:
        new.meta[key] = kept


def received_headers(meta: Mapping[str, object], key: str) -> dict[str, str]:
    headers = meta.get(key)
    return {name: str(value) for name, value in headers.items()} if isinstance(headers, dict) else {}


def ending_of(job: CurrentJob, error: BaseException) -> tuple[Ending, BaseException]:
    """Returns what becomes of the job after this error, and the error that its history will name."""
    error = signal_in(error)
    reason = error if isinstance(error, JobCancelled) else _reason_to_stop(job)
    if reason is not None and isinstance(error, asyncio.CancelledError):
        error = reason.with_traceback(error.__traceback__)
    if reason is not None and not isinstance(reason, JobTimeout):
        return "cancelled", error
    if isinstance(error, Snooze):
        return "snoozed", error
    return "retrying" if job.will_retry(error) else "failed", error


def _reason_to_stop(job: CurrentJob) -> JobCancelled | None:
    try:
        job.raise_if_cancelled()
    except JobCancelled as reason:
        return reason
    return None
