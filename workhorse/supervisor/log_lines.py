"""A logging record as text for people, or as JSON for collectors."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from workhorse.core.attempt.log_records import LONGEST_MESSAGE, message_of, quoted_secrets, traceback_of, whole_second
from workhorse.host.log_tap import is_ours
from workhorse.model.text import Secrets, masked, printable, storable, without_passwords

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_DEEPEST_VALUE = 6

_Hide = Callable[[str], str]


class RunningJob(Protocol):
    """The job that a record comes from."""

    @property
    def id(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def secrets(self) -> Secrets: ...


def as_text(record: logging.LogRecord, job: RunningJob | None = None) -> str:
    """Makes one line, and indents a traceback, so that no message can pose as another record."""
    hide = _hider(job)
    message = _message(record, hide) if is_ours(record.name) else f"{record.name}: {_message(record, hide)}"
    if job:
        message = f"job {job.id} {job.name}: {message}"
    line = _head(record.created, record.levelname, record.process) + message
    if not line.isprintable():
        line = printable(line)
    if traceback := _traceback(record, hide):
        return "\n    ".join([line, *printable(traceback, multiline=True).splitlines()])
    return line


def infos_as_text(messages: Sequence[str]) -> str:
    """Makes the lines that `as_text` would make of short messages of ours, logged now at INFO."""
    whole, head = "".join(messages), _head(time.time(), "INFO", os.getpid())
    if "://" in whole or not whole.isprintable():
        messages = [printable(without_passwords(message)) for message in messages]
    return "".join([f"{head}{message}\n" for message in messages])


def as_json(record: logging.LogRecord, job: RunningJob | None = None) -> str:
    hide = _hider(job)
    fields: dict[str, Any] = {
        "time": _time(record.created),
        "level": record.levelname.lower(),
        "logger": record.name,
        "pid": record.process,
        "message": _message(record, hide),
    }
    if job:
        fields |= {"job_id": job.id, "job_name": job.name}
    if traceback := _traceback(record, hide):
        fields["traceback"] = traceback
    extra = {
        hide(_text(key)): _scalar(value, hide) for key, value in vars(record).items() if key not in _STANDARD_FIELDS
    }
    # `fields` is given twice: first so that its keys lead the line, and last so that no extra field overwrites one.
    return json.dumps({**fields, **masked(extra), **fields})


def _hider(job: RunningJob | None) -> _Hide:
    secrets = job.secrets if job else quoted_secrets.get()
    return secrets.hide if secrets else without_passwords


def _scalar(value: object, hide: _Hide) -> object:
    is_number = (isinstance(value, int) and value.bit_length() < 1_000) or (
        isinstance(value, float) and math.isfinite(value)
    )
    return value if value is None or is_number else storable(hide(_text(value)), LONGEST_MESSAGE)


def _text(value: object) -> str:
    if type(value) is str:
        return value
    try:
        return str(masked(_maskable(value, _DEEPEST_VALUE)))
    except Exception:
        return f"<{type(value).__name__}>"


def _maskable(value: object, depth: int) -> object:
    """Copies a value with text for its keys, and only to a certain depth, since it may contain itself."""
    if not isinstance(value, dict | list):
        return value
    if depth == 0:
        return "..."
    if isinstance(value, list):
        return [_maskable(item, depth - 1) for item in value]
    return {str(key): _maskable(item, depth - 1) for key, item in value.items()}


def _message(record: logging.LogRecord, hide: _Hide) -> str:
    message = hide(message_of(record))
    if len(message) > LONGEST_MESSAGE or not message.isprintable():
        message = storable(message, LONGEST_MESSAGE)
    return message


def _traceback(record: logging.LogRecord, hide: _Hide) -> str:
    traceback = traceback_of(record)
    return traceback and storable(hide(traceback))


def _head(created: float, level: str, pid: int | None) -> str:
    return f"{_time(created)} {level:<7} [{pid}] "


def _time(created: float) -> str:
    return f"{whole_second(created // 1)}.{int(created % 1 * 1_000):03}Z"
