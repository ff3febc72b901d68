"""The limits of a job's arguments, checked before anything is spent on writing them as JSON."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

import msgspec

MAX_BYTES = 1_000_000
MAX_DEPTH = 100
MAX_DIGITS = 4_300  # Python converts no longer whole number to text.
TOO_BIG = "is too big: the arguments take over 1 MB"
TOO_DEEP = f"is nested over {MAX_DEPTH} deep, or holds itself"

_TOO_MANY_DIGITS = 10**MAX_DIGITS


class Unfit(Exception):
    """A value cannot be an argument. The message is the rest of a sentence that starts with the argument's name."""


def measure(value: Any, room: int) -> tuple[int, bool]:
    """Returns how many bytes of `room` are left at most after the value, and whether it is plain JSON.

    A part that is shared counts each time, as it does in JSON. A container is charged for its length before
    it is walked, so a huge one is refused at once.
    """
    level, is_plain = [value], True
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        has_holder = False
        for item in level:
            kind = type(item)
            if kind is str:
                room -= len(item) + 1
            elif kind is int:
                if (bits := item.bit_length()) > 64:
                    room -= bits // 4
                    if abs(item) >= _TOO_MANY_DIGITS:
                        raise Unfit(f"holds a number of over {MAX_DIGITS:,} digits")
            elif kind is float:
                is_plain = is_plain and item - item == 0  # JSON has neither infinity nor NaN.
            elif kind is not bool and item is not None:
                is_plain = is_plain and (kind is list or kind is dict)
                parts = item if kind is list or kind is dict else _parts(item)
                if isinstance(parts, int):
                    room -= parts
                    continue
                has_holder = True
                if (room := room - 2 * len(parts)) < 0:
                    raise Unfit(TOO_BIG)
                if isinstance(parts, dict):
                    for key in parts:
                        if type(key) is str:
                            room -= len(key) + 2
                        else:
                            is_plain = False
                            below.append(key)
                    parts = parts.values()
                below += parts
        if room < 0:
            raise Unfit(TOO_BIG)
        if not has_holder:
            return room, is_plain
        level = below
    raise Unfit(TOO_DEEP)


def field_names(value: Any) -> list[str] | None:
    """The declared fields of a dataclass, or of an object of Pydantic, msgspec or attrs."""
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if is_model(kind):
        return [*kind.model_fields, "__pydantic_extra__"]
    if isinstance(value, msgspec.Struct):
        return list(value.__struct_fields__)
    return [field.name for field in kind.__attrs_attrs__] if hasattr(kind, "__attrs_attrs__") else None


def is_model(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def _parts(value: Any) -> Any:
    """What a value holds, or else the bytes that it takes at least."""
    if isinstance(value, Enum):
        return _parts(value.value)
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, str | bytes | bytearray | msgspec.Raw):
        return len(value)
    if isinstance(value, memoryview):
        return value.nbytes
    if isinstance(value, PurePath):
        return len(str(value))
    if isinstance(value, Decimal | int):
        return max(sys.getsizeof(value) - 200, 0)
    if isinstance(value, Iterator):
        raise Unfit(f"is or holds a {type(value).__name__}, which may have no end; pass a list, of up to 1 MB")
    names = field_names(value)
    return 0 if names is None else [getattr(value, name, None) for name in names]
