"""Shows each logging record to Workhorse's own logs, once the application's filters have run.

This wraps three methods of `logging`, for as long as there is a reader. A handler would not do: `dictConfig` removes
it, it makes `basicConfig` do nothing, it silences Python's default output, and it misses both loggers that do not
propagate and other handlers' filters, so it would store what the application redacts.
"""

import contextlib
import copy
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from logging import Handler, Logger, LogRecord
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from workhorse.host import private_names


class Passage:
    """One record's way through the application's handlers."""

    def __init__(self, logger: Logger, record: LogRecord) -> None:
        self.logger = logger
        self.record = record
        self.handlers = [*logger.handlers]
        while logger.propagate and logger.parent:
            logger = logger.parent
            self.handlers += logger.handlers
        self.reaches_root = logger.parent is None
        # A verdict says whether a handler's filters let the record through, or what they put in its place.
        self.verdicts: dict[Handler, bool | LogRecord] = {}
        # These handlers get the record later, from a queue or a buffer.
        self.behind: list[Handler] = []
        self.is_dropped = False

    def apply_filters(self) -> None:
        """Makes `record` what the filters of all handlers leave of it, and finds out whether they drop it."""
        filtering = [handler for handler in self.handlers + self.behind if handler.filters]
        for handler in filtering:
            verdict = self.verdicts.get(handler)
            # Not every handler has seen the record, and a replacement lacks the other handlers' changes.
            if verdict is None or (isinstance(verdict, LogRecord) and verdict is not self.record and filtering[1:]):
                self.record = copy.copy(self.record)
                verdict = logging.Filterer.filter(handler, self.record)
            if isinstance(verdict, LogRecord):
                self.record = verdict
            elif not verdict and not self._leaves_it_to_others(handler):
                self.is_dropped = True

    def _leaves_it_to_others(self, handler: Handler) -> bool:
        """Whether a handler refused the record only for its logger or level, as when stdout leaves errors to stderr."""
        if handler in self.verdicts and not any(self.verdicts.values()):
            return False
        blank = LogRecord(self.record.name, self.record.levelno, "", 0, "", (), None)
        return not logging.Filterer.filter(handler, blank)


Reader = Callable[[Passage], None]

# This says whether a reader writes the record instead of the handler.
stands_in_for: Callable[[Handler, LogRecord], bool] | None = None
# This writes messages of ours to the process's log at INFO, all at once and without making records.
write_infos: Callable[[Sequence[str]], None] | None = None
# These are the options that the process's log was set up with. The process of a job sets its own up alike.
process_log: dict[str, Any] | None = None

_passing: ContextVar[Passage | None] = ContextVar("workhorse_log_passage", default=None)
_listening_threads: WeakKeyDictionary[Handler, threading.Thread] = WeakKeyDictionary()
_served_later: WeakSet[Handler] = WeakSet()
_changing = threading.Lock()
_tap: "_Tap | None" = None


@lru_cache(maxsize=1_000)
def is_ours(logger_name: str | None) -> bool:
    return f"{logger_name}.".startswith("workhorse.")


def is_unobserved(logger: Logger) -> bool:
    """Whether no handler, filter, record factory or patch of the application would see this logger's records."""
    return (
        not (logger.hasHandlers() or logger.filters)
        and logging.getLogRecordFactory() is LogRecord
        and _tap is not None
        and type(logger).callHandlers is _tap.sole_wrapper
    )


def add_reader(read: Reader) -> None:
    """Has `read` called with every record, once however often it is added. It must not raise."""
    global _tap
    with _changing:
        _tap = _tap or _Tap()
        _tap.readers = (*_tap.readers, read)


def remove_reader(read: Reader) -> None:
    """Undoes one `add_reader`. With the last reader, `logging` gets its own methods back."""
    global _tap
    with _changing:
        assert _tap
        index = _tap.readers.index(read)
        _tap.readers = _tap.readers[:index] + _tap.readers[index + 1 :]
        if not _tap.readers:
            _tap.remove()
            _tap = None


@contextlib.contextmanager
def reading(read: Reader) -> Iterator[None]:
    add_reader(read)
    try:
        yield
    finally:
        remove_reader(read)


class _Tap:
    """The wrappers. One that another tool has wrapped in turn cannot be removed, and then only passes calls on."""

    def __init__(self) -> None:
        self.readers: tuple[Reader, ...] = ()
        call_handlers, run_filters, set_attribute = Logger.callHandlers, Handler.filter, Logger.__setattr__

        def call_handlers_then_readers(logger: Logger, record: LogRecord) -> None:
            if not (readers := self.readers):
                return call_handlers(logger, record)
            passage = Passage(logger, record)
            if passage.handlers:
                _pass_through_handlers(passage, call_handlers)
            else:
                call_handlers(logger, record)
            for read in dict.fromkeys(readers):
                read(passage)

        def filter_and_note(handler: Handler, record: LogRecord) -> Any:
            verdict = run_filters(handler, record)
            return _note(handler, record, verdict) if self.readers else verdict

        def keep_ours_enabled(logger: Logger, name: str, value: Any) -> None:
            """`dictConfig` and `fileConfig` disable all loggers that they do not name, and would silence a worker."""
            is_refused = name == "disabled" and self.readers and is_ours(getattr(logger, "name", None))
            set_attribute(logger, name, False if is_refused else value)

        is_first = call_handlers.__code__.co_filename == logging.__file__  # A tool such as Sentry wraps it too.
        self.sole_wrapper = call_handlers_then_readers if is_first else None
        self._wrappers = {
            (Logger, "callHandlers"): call_handlers_then_readers,
            (Handler, "filter"): filter_and_note,
            (Logger, "__setattr__"): keep_ours_enabled,
        }
        self._originals = {(kind, name): vars(kind).get(name) for kind, name in self._wrappers}
        for (kind, name), wrapper in self._wrappers.items():
            setattr(kind, name, wrapper)
        for name, logger in Logger.manager.loggerDict.copy().items():
            if is_ours(name) and isinstance(logger, Logger):
                logger.disabled = False

    def remove(self) -> None:
        for (kind, name), original in self._originals.items():
            if vars(kind).get(name) is not self._wrappers[kind, name]:
                continue
            if original:
                setattr(kind, name, original)
            else:  # The class had inherited the method.
                delattr(kind, name)


def _pass_through_handlers(passage: Passage, call_handlers: Callable[[Logger, LogRecord], None]) -> None:
    for handler in passage.handlers:
        if later := _handlers_behind(handler):
            passage.behind += later
            _served_later.update(later)
    token = _passing.set(passage)
    try:
        call_handlers(passage.logger, passage.record)
    finally:
        _passing.reset(token)
    try:
        passage.apply_filters()
    except Exception:  # What a filter could not look at may hold a secret.
        passage.is_dropped = True


def _note(handler: Handler, record: LogRecord, verdict: Any) -> Any:
    """Notes the verdict of a handler's filters. Returns it, or False if a reader writes the record instead."""
    passage = _passing.get()
    if passage and handler in passage.handlers:
        passage.verdicts[handler] = verdict
    elif handler not in _served_later or record.process != os.getpid():  # No reader gets this record.
        return verdict
    return False if verdict and stands_in_for and stands_in_for(handler, record) else verdict


def _handlers_behind(handler: Handler) -> Sequence[Handler]:
    if isinstance(handler, MemoryHandler) and handler.target:
        return [handler.target]
    listener = _listener_of(handler) if isinstance(handler, QueueHandler) else None
    return listener.handlers if listener else ()


def _listener_of(handler: QueueHandler) -> QueueListener | None:
    named: QueueListener | None = getattr(handler, "listener", None)  # `dictConfig` sets it since Python 3.12.
    if named and named.queue is handler.queue:
        return named
    last = _listening_threads.get(handler)
    for thread in [last] if last and last.is_alive() else threading.enumerate():
        if (listener := private_names.listener_in(thread)) and listener.queue is handler.queue:
            _listening_threads[handler] = thread
            return listener
    return None
