"""The options of a job, checked once and kept in the units that the store uses, and which of them a job carries on."""

from collections.abc import Callable, Mapping
from datetime import datetime
from enum import Enum, auto
from typing import Any, TypedDict

import msgspec

from workhorse.model import celery_names, meta
from workhorse.model.errors import InvalidInput
from workhorse.model.retries import Delay, Errors
from workhorse.model.text import (
    MAX_NAME,
    MAX_SUMMARY,
    MAX_TEXT,
    checked_name,
    checked_number,
    refuse_long,
    refuse_unknown,
    shown,
    storable,
)
from workhorse.model.times import SECOND, Duration, aware, seconds, to_micros

NO_QUEUE = "-"


class CommonOptions(TypedDict, total=False):
    queue: str | None
    """The queue that it runs in. By default it has none."""
    priority: int
    """Lower runs first. The default is 0."""
    description: str | None
    """A text that listings show."""
    max_lateness: Duration | None
    """A job that starts later than this still runs, and `on_job_late` is called."""
    retries: int
    """How many further attempts may follow a failure. The default is the application's, which is 0 unless set."""
    timeout: Duration | None
    """The longest that one attempt may take. The default is the application's, which is no limit unless set."""


class RouteOptions(CommonOptions, total=False):
    """The keywords of `app.route`."""

    expires_after: Duration | None
    """No attempt starts later than this after the job was first due. The job then becomes `expired`."""
    retry_on: Errors | None
    """The errors that are worth a retry. By default all are."""
    retry_delay: Delay | None
    """The first pause before a retry, which then doubles, or a function that returns each pause."""


class DefinitionOptions(RouteOptions, total=False):
    """The keywords of `@app.job`."""

    name: str
    """The name under which its jobs are stored. The default is the function's own."""
    transaction: bool
    """Whether the writes of `current_job().session` commit together with the job's success. By default they do."""
    result: bool
    """Whether to store its return value, for `wait`. By default that is dropped."""
    process: bool
    """Whether it runs in a child process, which a timeout or a cancel can kill. By default it does not."""


class EnqueueOptions(CommonOptions, total=False):
    """The keywords of `job.options`. They override those of the job's definition."""

    perform_at: datetime | None
    """It never starts before this time, which needs a time zone."""
    delay: Duration | None
    """It never starts before this much time has passed. Give this or `perform_at`."""
    expires_at: datetime | None
    """No attempt starts after this time, not even a retry. The job then becomes `expired`."""
    expires_after: Duration | None
    """Like `expires_at`, counted from when the job is due."""
    unique_key: str | None
    """While an unfinished job of the same name has this key, `enqueue` returns that job and makes none."""
    debounce_key: str | None
    """If a job of the same name waits with this key, `enqueue` updates that job and makes none."""
    meta: Mapping[str, Any] | None
    """Up to 8 KB of JSON that travels with the job, such as its tenant."""
    public_id: str | None
    """The id to give to clients. With `result=True`, the default is a UUID."""
    session: Any
    """Your SQLAlchemy session or connection. The job exists if and only if its transaction commits."""
    batch: Any
    """The open block whose batch the job joins, or None for no batch. The default is the block around the call."""


class JobOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a job is inserted with. Times and durations are in microseconds.

    Each field but `delay`, `expires_after` and `is_public` goes into the column of its name. Users set only those in
    `_CHECKS`.
    """

    queue: str | None = None
    priority: int = 0
    description: str | None = None
    max_lateness: int | None = None
    retries: int = 0
    timeout: int | None = None
    perform_at: int | None = None
    delay: int | None = None
    expires_at: int | None = None
    unique_key: str | None = None
    schedule: str | None = None
    occurrence: int | None = None
    expires_after: int | None = None  # It counts from `perform_at`. An `expires_at` beats it.
    meta: str | None = None  # As JSON.
    debounce_key: str | None = None
    waits_for: int | None = None  # The id of a twin, which must finish first.
    batch_id: int | None = None
    member_status: int | None = None
    parent_id: int | None = None  # The running job that enqueues it.
    is_public: bool = False  # Each job gets a public id of its own.

    def updated(self, given: Mapping[str, Any]) -> "JobOptions":
        """A copy with options as a user gives them."""
        celery_names.refuse_options("option", given)
        refuse_unknown("option", given, _CHECKS)
        changes = {
            name: None if value is None and name not in ("priority", "retries") else _CHECKS[name](value, name)
            for name, value in given.items()
        }
        options = msgspec.structs.replace(self, **changes)
        if options.perform_at is not None and options.delay is not None:
            raise InvalidInput("give perform_at or delay, not both")
        if options.unique_key is not None and options.debounce_key is not None:
            raise InvalidInput("give unique_key or debounce_key, not both: one drops a twin, the other merges into it")
        return options


def named_queue(listed: str) -> str | None:
    """Returns a listed queue as a job has it: None for the entry of the jobs with no queue."""
    return None if listed == NO_QUEUE else listed


def queue_name(value: object, what: str = "queue") -> str | None:
    return None if value is None or value == NO_QUEUE else checked_name(value, what)


def _description(value: object, what: str) -> str | None:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a text, not {shown(value)}")
    refuse_long(value, what, MAX_TEXT)
    return storable(value, MAX_SUMMARY) or None


def _duration(value: Duration, what: str) -> int:
    refuse_long(value, what, MAX_NAME)
    if isinstance(value, list | tuple | dict | bytes) or (isinstance(value, int) and value.bit_length() > 64):
        raise InvalidInput(f"{what} must be a duration from 0 to 100 years, not {shown(value)}")
    return round(seconds(value, what, positive=what in ("timeout", "expires_after")) * SECOND)


def _instant(value: datetime, what: str) -> int:
    return to_micros(aware(value, what))


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "queue": queue_name,
    "priority": lambda value, what: checked_number(value, what, -(2**31), 2**31 - 1),
    "description": _description,
    "max_lateness": _duration,
    "retries": lambda value, what: checked_number(value, what, 0, 1_000_000),
    "timeout": _duration,
    "perform_at": _instant,
    "delay": _duration,
    "expires_at": _instant,
    "expires_after": _duration,
    "unique_key": checked_name,
    "debounce_key": checked_name,
    "meta": meta.encode,
}


class _Carrying(Enum):
    """What reruns, resets, claims and suspension do with an option. One that has no entry below fails the import."""

    # It is part of what the job is, so a rerun has it too.
    KEPT = auto()
    # It is kept as well, and jobs that share its value must not overlap. So a reset must win it back, a claim tells
    # the worker of it, and a worker that is out of touch suspends the job.
    EXCLUSIVE = auto()
    # It says when the job may start. A reset or a rerun keeps only the times that still lie ahead.
    TIMING = auto()
    # It has no column, and a rerun works it out from another.
    DERIVED = auto()


_CARRYING = {
    "queue": _Carrying.EXCLUSIVE,
    "schedule": _Carrying.EXCLUSIVE,
    "unique_key": _Carrying.EXCLUSIVE,
    "debounce_key": _Carrying.EXCLUSIVE,
    "priority": _Carrying.KEPT,
    "description": _Carrying.KEPT,
    "max_lateness": _Carrying.KEPT,
    "retries": _Carrying.KEPT,
    "timeout": _Carrying.KEPT,
    "occurrence": _Carrying.KEPT,
    "meta": _Carrying.KEPT,
    "batch_id": _Carrying.KEPT,
    "member_status": _Carrying.KEPT,
    "parent_id": _Carrying.KEPT,
    "perform_at": _Carrying.TIMING,
    "delay": _Carrying.TIMING,
    "expires_at": _Carrying.TIMING,
    "expires_after": _Carrying.TIMING,
    "waits_for": _Carrying.TIMING,
    "is_public": _Carrying.DERIVED,
}

CARRIED = tuple(
    name for name in JobOptions.__struct_fields__ if _CARRYING[name] in (_Carrying.KEPT, _Carrying.EXCLUSIVE)
)
EXCLUSIVE = tuple(name for name, kind in _CARRYING.items() if kind is _Carrying.EXCLUSIVE)
