"""Tells from a job's return annotation that none of its results could be stored."""

import inspect
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from pathlib import PosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import msgspec.inspect as types

from workhorse.arguments.annotations import local_names, namespace_of
from workhorse.arguments.signatures import shape_of
from workhorse.arguments.sizes import is_model
from workhorse.model.errors import InvalidInput

# An annotation that msgspec does not know may still stand for one of these, as `Iterable[int]` does.
_STORABLE = (
    str,
    bytes,
    int,
    float,
    list,
    tuple,
    set,
    deque,
    OrderedDict,
    Counter,
    defaultdict,
    PosixPath,
    PureWindowsPath,
)


def check_annotation(name: str, target: Callable[..., Any]) -> None:
    """Raises if the job's result can never be JSON. An annotation that is not defined yet passes."""
    shape = shape_of(target.perform if inspect.isclass(target) else target)  # type: ignore[attr-defined]
    if shape.is_wrapped:  # The decorator may return something else.
        return
    annotated: Any = SimpleNamespace(__annotations__={"it": getattr(shape.body, "__annotations__", {}).get("return")})
    try:
        info = types.type_info(
            typing.get_type_hints(annotated, namespace_of(target, shape.body, local_names(target)), {})["it"]
        )
    except (NameError, AttributeError, TypeError, SyntaxError):
        return
    choices = [one for one in getattr(info, "types", [info]) if not isinstance(one, types.NoneType)]
    for kind in _unstorable(choices[0], set()) if len(choices) == 1 else ():
        advice = "return its id" if hasattr(kind, "__mapper__") else "return plain values or a dataclass"
        raise InvalidInput(f"{name}: its result cannot be stored as JSON: it is or holds a {kind.__name__}; {advice}")


def _unstorable(info: types.Type, seen: set[int]) -> Iterator[type]:
    """Yields the classes without a JSON form that a value of this type must hold, unless it is empty."""
    if id(info) in seen:
        return
    seen.add(id(info))
    if isinstance(info, types.CustomType) and not _may_be_stored(kind := typing.get_origin(info.cls) or info.cls):
        yield kind
    parts = [getattr(info, name, None) for name in ("item_type", "value_type")] + [*getattr(info, "item_types", ())]
    parts += [field.type for field in getattr(info, "fields", ()) if field.required]
    for part in filter(None, parts):
        yield from _unstorable(part, seen)


def _may_be_stored(kind: Any) -> bool:
    try:
        return is_model(kind) or issubclass(kind, Awaitable) or any(issubclass(one, kind) for one in _STORABLE)
    except TypeError:  # It is a protocol, or no class at all.
        return True
