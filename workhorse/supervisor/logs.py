"""The log of a `workhorse` process. It stays as it is set up, however the application configures `logging`."""

import contextlib
import logging
import os
import select
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workhorse.host import log_tap, streams
from workhorse.host.log_tap import Passage
from workhorse.model import private_files
from workhorse.model.errors import InvalidInput
from workhorse.model.settings_files import LogFormat
from workhorse.model.values import LogLevel
from workhorse.supervisor import log_lines, relay

_log: "_Log | None" = None


def set_up(
    path: str | None = None,
    *,
    format: LogFormat = "text",
    level: LogLevel = "info",
    take_output: bool = False,
    running_job: Callable[[], log_lines.RunningJob | None] = lambda: None,
) -> None:
    """Sends the log to `path`, or else to stderr.

    With `take_output`, whatever is printed goes to the file as well. A job's records name `running_job`.
    """
    global _log
    streams.replace_standard_streams()
    try:
        target = _Target(path, format, take_output)
    except OSError as error:
        raise InvalidInput(f"cannot write the log {path}: {error.strerror}") from None
    number = logging.getLevelNamesMapping()[level.upper()]
    _log = _Log(target, format, number, running_job)
    log_tap.add_reader(_read)
    file = path and os.path.abspath(path)
    log_tap.process_log = {"path": file, "format": format, "level": level, "take_output": take_output}
    log_tap.stands_in_for = _log.stands_in_for
    log_tap.write_infos = _log.write_infos if format == "text" and number <= logging.INFO else None
    logging.lastResort = logging.NullHandler()  # This log takes the records that find no handler.
    logging.getLogger().setLevel(max(number, logging.INFO))  # "debug" is about Workhorse, not about every library.
    logging.getLogger("workhorse").setLevel(number)


def _read(passage: Passage) -> None:
    if _log:
        _log.read(passage)


def reopen() -> None:
    if _log:
        with _log.lock:
            _log.target.follow_rotation()


class _Target:
    """The log's file, or else stderr. Each process appends by itself, and notices a rotation even without HUP."""

    def __init__(self, path: str | None, format: LogFormat, take_output: bool) -> None:
        self._path, self._format, self._take_output = os.path.abspath(path) if path else "", format, take_output
        self.encoding = sys.__stderr__.encoding if sys.__stderr__ and not path else "utf-8"
        if path:
            self._open()
        else:  # The log uses the descriptor, since a job may redirect, detach or reconfigure `sys.stderr`.
            self.descriptor = 2 if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY)
            self.identity = streams.identity(self.descriptor)

    def _open(self) -> None:
        private_files.make_folder(Path(self._path).parent)
        self.descriptor = private_files.opener(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY)
        self.identity = streams.identity(self.descriptor)
        if self.identity not in (streams.identity(1), streams.identity(2)):
            # A pipe needs a relay, so that a slow reader blocks no writer. Stdout and stderr already have the
            # supervisor's.
            relay.take_over([self.descriptor], self._format)
        if self._take_output:
            os.dup2(self.descriptor, 1)
            os.dup2(self.descriptor, 2)

    def follow_rotation(self) -> None:
        if self._path and streams.identity(self._path) != self.identity:
            with contextlib.suppress(OSError):  # The old file serves until a new one can be made.
                old = self.descriptor
                self._open()
                os.close(old)


class _Log:
    """Writes the records. If a handler of the application shares its stream, only one of the two writes each."""

    def __init__(
        self, target: _Target, format: LogFormat, level: int, running_job: Callable[[], log_lines.RunningJob | None]
    ) -> None:
        self.target = target
        self._running_job = running_job
        self._level = level
        self._is_json = format == "json"
        self._line = log_lines.as_json if self._is_json else log_lines.as_text
        self._make_lock()
        os.register_at_fork(after_in_child=self._make_lock)

    def _make_lock(self) -> None:
        self.lock = threading.RLock()

    def stands_in_for(self, handler: logging.Handler, record: logging.LogRecord) -> bool:
        return self._shares_stream(handler) and self._has_precedence(handler, record)

    def read(self, passage: Passage) -> None:
        if self._wants(passage):
            with contextlib.suppress(Exception):  # No record may fail the job that logs it.
                line = self._line(passage.record, self._running_job())
                self._write(f"{line}\n".encode(self.target.encoding, "backslashreplace"))

    def write_infos(self, messages: Sequence[str]) -> None:
        """Writes whole lines, and no more at a time than a pipe takes in one piece, since other workers share it."""
        with contextlib.suppress(Exception):
            data, start = log_lines.infos_as_text(messages).encode(self.target.encoding, "backslashreplace"), 0
            while start < len(data):
                end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or len(data)
                self._write(data[start:end])
                start = end

    def _write(self, lines: bytes) -> None:
        with self.lock:
            self.target.follow_rotation()
            streams.write(self.target.descriptor, lines)

    def _wants(self, passage: Passage) -> bool:
        record, logger = passage.record, passage.logger
        if passage.handlers:
            takers = [handler for handler, verdict in passage.verdicts.items() if verdict]
            if takers and not passage.is_dropped:
                takers += (handler for handler in passage.behind if handler.level <= record.levelno)
            if sharing := list(filter(self._shares_stream, takers)):
                return all(self._has_precedence(handler, record) for handler in sharing)
        if log_tap.is_ours(record.name):
            return record.levelno >= self._level
        if passage.is_dropped or (passage.handlers and not passage.reaches_root):
            return False
        # The root logger's level may have been lowered for the application's handlers, so we go by our own. But if the
        # application has set a level for this logger, we write whatever that lets through.
        return record.levelno >= self._level or logger.getEffectiveLevel() != logging.root.level

    def _shares_stream(self, handler: Any) -> bool:
        try:  # Rich's handler has a console instead of a stream.
            stream = handler.console.file if hasattr(handler, "console") else handler.stream
            return streams.identity(stream.fileno()) == self.target.identity
        except (AttributeError, OSError, ValueError):  # It has no stream, or none that is an open file.
            return False

    def _has_precedence(self, handler: logging.Handler, record: logging.LogRecord) -> bool:
        """Whether this log writes the record. In a text log, the application's records keep the format it chose."""
        # A handler with the basic format is no choice of the application's: a mere call of `logging.info()` adds one.
        is_basic = logging.BASIC_FORMAT in getattr(handler.formatter, "__dict__", {}).values()
        return self._is_json or is_basic or log_tap.is_ours(record.name)
