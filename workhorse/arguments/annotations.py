"""Reads an argument's JSON as the type that its parameter is annotated with."""

import builtins
import collections.abc
import datetime
import decimal
import enum
import inspect
import pathlib
import re
import sys
import typing
import uuid
from collections.abc import Callable
from inspect import Parameter, Signature
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

import msgspec

from workhorse.arguments.sizes import Unfit, is_model, measure

_SCALARS = frozenset({str, int, float, bool, NoneType})
_WRITTEN_WHOLE = frozenset({datetime.date, datetime.datetime, uuid.UUID})
_SMALL = 5_000
# Linters move the imports of these names under `if TYPE_CHECKING:`, so a job's module may lack them when it runs.
_WELL_KNOWN = {
    **{name: getattr(typing, name) for name in ("Annotated", "Any", "Literal", "Optional", "Union")},
    **{name: getattr(collections.abc, name) for name in ("Collection", "Mapping", "Sequence")},
    **{name: getattr(datetime, name) for name in ("date", "datetime", "time", "timedelta")},
    "Decimal": decimal.Decimal,
    "Path": pathlib.Path,
    "UUID": uuid.UUID,
    "decimal": decimal,
    "pathlib": pathlib,
    "uuid": uuid,
}


def as_text(value: Any) -> str | None:
    """Returns the plain text of a subclass of `str` that is no enum, or of a lazy translation. Otherwise None."""
    if isinstance(value, enum.Enum) or not hasattr(value, "casefold"):
        return None
    text = value if issubclass(type(value), str) else str(value)
    # The `__str__` of a subclass, such as Django's SafeString, may return the object itself.
    return str.__str__(text) if value == text else None


def _to_json(value: Any) -> Any:
    if (text := as_text(value)) is not None:
        return text
    if hasattr(value, "model_dump"):  # Pydantic
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, pathlib.PurePath):
        return str(value)
    advice = "pass its id" if hasattr(value, "_sa_instance_state") else "pass plain values or a dataclass"
    raise TypeError(f"it is or holds a {type(value).__name__}; {advice}")


def _from_json(kind: Any, value: Any) -> Any:
    if is_model(kind):
        return kind.model_validate_json(to_json(value))
    return kind(value) if _is_path(kind) else value


def _is_path(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, pathlib.PurePath)


def _keeps_plain(kind: Any) -> bool:
    """Whether plain JSON values that are read as this type keep their classes. An int read as a float does not."""
    if typing.get_origin(kind) in (list, dict, typing.Union, UnionType):
        return all(map(_keeps_plain, typing.get_args(kind)))
    return kind in (str, int, bool, NoneType, list, dict, Any)


to_json = msgspec.json.Encoder(enc_hook=_to_json).encode


class Reader:
    """Reads one parameter's JSON. It takes any value if the annotation is undefined or has no JSON form."""

    def __init__(self, parameter: Parameter, namespace: dict[str, Any]) -> None:
        self.undefined: str | None = None
        self.path: Any = None
        annotated: Any = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            kind = typing.get_type_hints(annotated, namespace, {}, include_extras=True)["value"]
            if isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType) and not is_model(kind):
                # A caller may give a text for a Path, and the job then gets a text. A real Path is stored with a note.
                kind, self.path = Any, kind if _is_path(kind) else None
            self._use(kind | None if parameter.default is None and kind is not Any else kind, parameter)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            self.undefined = error.name if isinstance(error, NameError) else None
            self._use(Any, parameter)

    def _use(self, kind: Any, parameter: Parameter) -> None:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            kind = tuple[kind, ...]
        self.read = msgspec.json.Decoder(kind, dec_hook=_from_json).decode
        self._takes_any = kind is Any
        self._keeps_plain = _keeps_plain(kind)
        members = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, UnionType) else [kind]
        self._sure = _SCALARS if kind is Any else {one for one in _SCALARS | _WRITTEN_WHOLE if one in members}

    def is_sure_of(self, value: Any) -> bool:
        """A quick way to tell that a value is small and comes back as it is. Most values are like that."""
        kind = type(value)
        if kind not in self._sure:
            try:
                return (kind is list or kind is dict) and measure(value, _SMALL)[1] and self.gives_back(value)
            except Unfit:
                return False
        if kind is str:
            return len(value) < _SMALL
        if kind is int or kind is float:
            return -1e18 < value < 1e18  # type: ignore[no-any-return]
        return kind is not datetime.datetime or ((value.tzinfo or datetime.UTC) is datetime.UTC and not value.fold)

    def gives_back(self, plain: Any) -> bool:
        """Whether it is known that a plain JSON value comes back as it is."""
        try:
            return self._takes_any or (self._keeps_plain and self.read(to_json(plain)) == plain)
        except (msgspec.MsgspecError, ValueError):
            return False


class Readers(dict[str, Reader]):
    """A reader for each parameter. It is made at first use, since an annotation may name a later definition."""

    def __init__(self, signature: Signature, namespace: Callable[[], dict[str, Any]]) -> None:
        self._parameters = {p.name: p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD}
        extra = (p for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD)
        self._parameters[""] = next(extra, Parameter("kwargs", Parameter.VAR_KEYWORD))
        self._namespace = namespace

    def __missing__(self, name: str) -> Reader:
        if name not in self._parameters:
            return self[""]
        self[name] = reader = Reader(self._parameters[name], self._namespace())
        return reader


def local_names(function: Any) -> dict[str, Any]:
    """What the annotations name among the variables of the running functions that hold this definition."""
    found: dict[str, Any] = {}
    if "<locals>" not in (place := getattr(function, "__qualname__", "")):
        return found
    parts = [function, *vars(function).values()] if inspect.isclass(function) else [function]
    try:
        words = set(re.findall(r"\w+", str([getattr(part, "__annotations__", "") for part in parts])))
    except NameError:  # From Python 3.14, annotations see these variables by themselves.
        return found
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if place.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {name: frame.f_locals[name] for name in words.intersection(frame.f_locals)} | found
    return found


def namespace_of(target: Any, body: Any, local: dict[str, Any]) -> dict[str, Any]:
    """The names that a job's annotations can use."""
    classes = target.__mro__[::-1] if inspect.isclass(target) else ()
    names = _WELL_KNOWN | vars(builtins)
    for holder in (*classes, target):
        names |= getattr(sys.modules.get(getattr(holder, "__module__", "")), "__dict__", {})
    names |= getattr(body, "__globals__", {})
    for holder in classes:
        names |= {name: value for name, value in vars(holder).items() if inspect.isclass(value)}
    return names | local
