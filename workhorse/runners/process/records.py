"""Carries a logging record from a child to its worker.

The child's own handlers have seen it by then. The worker stores it with the attempt, and gives it to the handlers
that only the worker has, such as those that a program adds under `if __name__ == "__main__"`.
"""

import contextlib
import logging
from typing import Any

from workhorse.core.attempt import job_logs
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.log_records import message_of, traceback_of
from workhorse.host.log_tap import Passage


def describe(passage: Passage) -> dict[str, Any]:
    record = passage.record
    fields = {str(name): _plain(value) for name, value in vars(record).items()}
    fields |= {"msg": message_of(record), "args": None, "exc_info": None, "stack_info": None}
    fields["exc_text"] = traceback_of(record) or None
    return {
        "fields": fields,
        "handlers": [_kind(handler) for handler in passage.handlers],
        "is_filtered": bool(passage.logger.filters),
        "is_the_jobs": running.get() is not None,
    }


def replay(parts: dict[str, Any], attempt: Attempt) -> None:
    record = logging.makeLogRecord(parts["fields"])
    logger, token = logging.getLogger(record.name), running.set(attempt if parts["is_the_jobs"] else None)
    with contextlib.suppress(Exception):
        # If a filter raises, the record is dropped, since that filter may be there to remove secrets.
        if verdict := parts["is_filtered"] or logger.filter(record):
            _hand_on(Passage(logger, verdict if isinstance(verdict, logging.LogRecord) else record), parts["handlers"])
    running.reset(token)


def _hand_on(passage: Passage, served: list[str]) -> None:
    record = passage.record
    is_unhandled = not (passage.handlers or served)
    passage.handlers = [handler for handler in passage.handlers if _kind(handler) not in served]
    for handler in filter(None, [logging.lastResort] if is_unhandled else passage.handlers):
        if record.levelno >= handler.level:
            passage.verdicts[handler] = handler.handle(record)
    passage.apply_filters()
    job_logs.keep(passage)


def _kind(handler: logging.Handler) -> str:
    """Returns what is the same for a handler and its twin in another process."""
    return f"{type(handler).__name__} {handler.name} {getattr(handler, 'baseFilename', '')}"


def _plain(value: object) -> object:
    if value is None or type(value) in (str, float, bool) or (type(value) is int and value.bit_length() < 1_000):
        return value
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"
