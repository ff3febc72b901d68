"""Carries an exception from a child to its worker, with its frames, its attributes and its causes."""

import base64
import contextlib
import io
import pickle
import sys
from typing import Any

from workhorse.model.text import storable
from workhorse.model.tracebacks import FrameOutline, outline, places_of

_MOST_FRAMES = 200
_MOST_ERRORS = 100
_LARGEST_VALUE = 1_000_000  # Bytes


def describe(error: BaseException, seen: set[int] | None = None) -> dict[str, Any]:
    """Returns JSON for `rebuild`. It has each part by itself, since many exceptions do not survive pickling whole."""
    seen = set() if seen is None else seen
    seen.add(id(error))

    def related(*others: BaseException | None) -> list[dict[str, Any]]:
        new = (one for one in others if one is not None and id(one) not in seen and len(seen) < _MOST_ERRORS)
        return [describe(one, seen) for one in new]

    return {
        "module": type(error).__module__,
        "name": type(error).__name__,
        "text": _text(error),
        "whole": _pickled(error),
        "classes": [_pickled(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)],
        "args": _pickled(error.args),
        "attributes": {name: (_pickled(value), _text(value)) for name, value in vars(error).items()},
        "frames": places_of(error.__traceback__)[-_MOST_FRAMES:],
        "message": error.message if isinstance(error, BaseExceptionGroup) else None,
        "members": related(*error.exceptions) if isinstance(error, BaseExceptionGroup) else [],
        "cause": related(error.__cause__),
        "context": [] if error.__suppress_context__ else related(error.__context__),
    }


def rebuild(parts: dict[str, Any]) -> BaseException:
    """Returns an exception that reads as the child's did, and is of its class if this process has that."""
    for make in (_group, _unpickled_whole, _without_constructor):
        with contextlib.suppress(Exception):  # An exception's own code can raise anything.
            error = _with_attributes(make(parts), parts)
            if type(error).__name__ == parts["name"] and (parts["members"] or _text(error) == parts["text"]):
                break
    else:
        error = _with_attributes(_stand_in(parts), parts)
    for name in ("context", "cause"):
        for other in parts[name]:
            object.__setattr__(error, f"__{name}__", rebuild(other))  # Its class may be frozen.
    return error.with_traceback(outline([FrameOutline(*place) for place in parts["frames"]]))


def _group(parts: dict[str, Any]) -> Any:
    kind = _unpickled(parts["classes"][0])
    return BaseExceptionGroup.__new__(kind, parts["message"], [rebuild(one) for one in parts["members"]])


def _unpickled_whole(parts: dict[str, Any]) -> Any:
    return _unpickled(parts["whole"])


def _without_constructor(parts: dict[str, Any]) -> Any:
    kind = _unpickled(parts["classes"][0])
    return kind.__new__(kind, *_unpickled(parts["args"]))


def _stand_in(parts: dict[str, Any]) -> Any:
    """Makes a class of the same name, below the nearest one that this process has."""
    text = parts["text"]
    members = {"__module__": parts["module"], "__str__": lambda _: text, "__repr__": BaseException.__repr__}
    for base in parts["classes"]:
        with contextlib.suppress(Exception):
            kind: Any = type(parts["name"], (_unpickled(base),), members)
            return kind.__new__(kind, text)
    return Exception(text)


def _with_attributes(error: BaseException, parts: dict[str, Any]) -> BaseException:
    for name, (pickled, text) in parts["attributes"].items():
        vars(error)[name] = text
        with contextlib.suppress(Exception):
            vars(error)[name] = _unpickled(pickled)
    return error


def _text(value: object) -> str:
    try:
        return storable(str(value), 16_000)
    except BaseException:
        return f"<{type(value).__name__}>"


def _pickled(value: object) -> str:
    """Returns an empty text for what cannot be pickled."""
    try:
        data = pickle.dumps(value)
    except BaseException:
        return ""
    return base64.b64encode(data).decode() if len(data) <= _LARGEST_VALUE else ""


def _unpickled(text: str) -> Any:
    return _WithoutImports(io.BytesIO(base64.b64decode(text))).load()


class _WithoutImports(pickle.Unpickler):
    """A library that only the child has imported may be the very one that must stay out of the worker."""

    def find_class(self, module: str, name: str, /) -> Any:
        if module not in sys.modules:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)
