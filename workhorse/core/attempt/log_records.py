"""The parts of a logging record as text, whatever the record holds."""

import logging
import time
from contextvars import ContextVar
from functools import lru_cache

from workhorse.model.text import Secrets

LONGEST_MESSAGE = 8_000

_formatter = logging.Formatter()

# The secrets of the job whose failure the worker is logging just now. That happens outside the job's own context.
quoted_secrets: ContextVar[Secrets | None] = ContextVar("workhorse_quoted_secrets", default=None)


def message_of(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception as error:
        template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
        return f"{template} [cannot be formatted: {type(error).__name__}]"


def traceback_of(record: logging.LogRecord) -> str:
    """Formats the record's traceback and stack, if it has any. A filter that redacts the traceback sets `exc_text`."""
    try:
        text = record.exc_text or (_formatter.formatException(record.exc_info) if record.exc_info else "")
    except Exception as error:
        text = f"[the traceback cannot be formatted: {type(error).__name__}]"
    return f"{text}\n{record.stack_info}".lstrip() if record.stack_info else text


@lru_cache(maxsize=2)
def whole_second(second: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
