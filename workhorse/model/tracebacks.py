"""Tracebacks: where in the application an error came from, and outlines that hold no variables alive."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, TracebackType
from typing import NamedTuple

from workhorse.model.errors import WorkhorseError
from workhorse.model.text import without_passwords

_NO_INSTRUCTION = -1  # Python then marks no columns in the line.
_MOST_STACK_TEXTS = 100

_stack_texts: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


class FrameOutline(NamedTuple):
    file: str
    module: str | None
    function: str
    first_line: int
    line: int


def from_the_job_on(frames: TracebackType | None) -> TracebackType | None:
    """Returns the traceback without the engine's leading frames, which tell the reader nothing."""
    start = frames
    while start and start.tb_frame.f_globals.get("__name__", "").startswith("workhorse."):
        start = start.tb_next
    return start


def summary_and_story(error: BaseException) -> tuple[str, str]:
    """Returns the error's own text, and all that Python would print of it, from the job's code on."""
    frames = from_the_job_on(error.__traceback__)
    is_alone = not (error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup))
    summary = traceback.TracebackException(type(error), error, None if is_alone else frames)
    stack = _stack_text(frames) if is_alone and frames else ""
    return str(summary), stack + "".join(summary.format())


def _stack_text(frames: TracebackType) -> str:
    """Python parses each line in order to mark the columns, so the text is kept for the next job that fails there."""
    key = tuple((one.tb_frame.f_code.co_filename, one.tb_frame.f_code, one.tb_lasti) for one in _steps(frames))
    if (text := _stack_texts.get(key)) is None:
        if len(_stack_texts) >= _MOST_STACK_TEXTS:
            _stack_texts.clear()
        text = _stack_texts[key] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])
    return text


def _steps(frames: TracebackType | None) -> Iterator[TracebackType]:
    while frames:
        yield frames
        frames = frames.tb_next


def places_of(frames: TracebackType | None) -> list[FrameOutline]:
    """Starts at the job's code, if the error came through any."""
    places = []
    for frame, line in traceback.walk_tb(from_the_job_on(frames) or frames):
        code, module = frame.f_code, frame.f_globals.get("__name__")
        places.append(
            FrameOutline(code.co_filename, module, code.co_name, code.co_firstlineno, line or code.co_firstlineno)
        )
    return places


def outline(places: Sequence[FrameOutline]) -> TracebackType | None:
    inner = None
    for file, module, function, first_line, line in reversed(places):
        code = _empty.__code__.replace(
            co_filename=file, co_name=function, co_qualname=function, co_firstlineno=first_line
        )
        frame = FunctionType(code, {"__name__": module, "__file__": file})().gi_frame
        inner = TracebackType(inner, frame, _NO_INSTRUCTION, line)
    return inner


def _empty() -> Iterator[None]:
    """Frames have no constructor. That of a generator that has not started holds no variable and no caller."""
    yield


def where_and_what(error: BaseException) -> str:
    """Describes an error in one line, with its last place in the application's own code."""
    ours = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", ours, sys.prefix, sys.base_prefix))
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    what = str(error) if isinstance(error, WorkhorseError) else f"{type(error).__name__}: {error}"
    return without_passwords(" ".join(what.split()))[:500] + place
