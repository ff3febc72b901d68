"""Keeps each logging record with the job that made it."""

from contextlib import AbstractContextManager

from workhorse.core.attempt.attempt import running
from workhorse.core.attempt.log_records import LONGEST_MESSAGE, message_of, traceback_of, whole_second
from workhorse.host import log_tap
from workhorse.model.text import storable


def kept() -> AbstractContextManager[None]:
    """Keeps the records for as long as the block lasts."""
    return log_tap.reading(keep)


def keep(passage: log_tap.Passage) -> None:
    job, record = running.get(), passage.record
    if job is None or passage.is_dropped:
        return
    line = f"{whole_second(record.created // 1)[-8:]} {record.levelname} {record.name}: {message_of(record)}"
    if traceback := traceback_of(record):
        line = f"{line}\n{traceback}"
    job.notebook.add_to_log(storable(line, LONGEST_MESSAGE) + "\n")
