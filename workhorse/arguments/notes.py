"""What JSON loses of a value: found at the enqueue by comparing, kept as a note, and put back for the job."""

import functools
import importlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from workhorse.arguments.annotations import as_text, to_json
from workhorse.arguments.sizes import Unfit, field_names, is_model

Note = dict[str, Any]

# A note can name only these classes, or an enum of the job's own module. So whoever can edit a job's row cannot make
# a worker run other code.
_NUMBERS = (bool, int, float, Decimal)
_FAMILIES: tuple[tuple[type, ...], ...] = (
    _NUMBERS,
    (str, PosixPath, PurePosixPath, PureWindowsPath),
    (bytes, bytearray),
    (set, frozenset),
    (dict, OrderedDict, Counter, defaultdict),
)
_FAMILY = {kind: family for family in _FAMILIES for kind in family}
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*_FAMILY, list, tuple)}
_ABSENT = object()


class Comparison:
    """Tells how a value differs from what its JSON gives back."""

    def __init__(self, namespace: Callable[[], Mapping[str, Any]]) -> None:
        self._namespace = namespace
        self._open: set[int] = set()

    def note(self, sent: Any, received: Any) -> Note:
        """The note that makes `received` like `sent`; it is empty if they are alike. Raises `Unfit` if none can."""
        if sent is received or (type(sent) is type(received) and type(sent) in (str, int) and sent == received):
            return {}
        if type(received) is str and as_text(sent) == received:
            return {}
        is_same_class = type(sent) is type(received) or _class_of(sent) is _class_of(received)
        note = {} if is_same_class else self._class_note(sent, received)
        if isinstance(sent, dict) and len(sent) == len(received):
            return note | self._dict_note(sent, received)
        if isinstance(sent, list | tuple | deque) and len(sent) == len(received):
            return _under("items", enumerate(map(self.note, sent, received)))
        if isinstance(sent, set | frozenset) and len(sent) == len(received):
            return note | self._set_note(sent, received)
        if isinstance(sent, datetime | time):
            return _time_note(sent, received)
        if not isinstance(sent, str | int | float) and (names := field_names(sent)) is not None:
            return self._object_note(sent, received, names)
        if note:
            received = self.restored(received, note)
        if (repr(sent) != repr(received)) if isinstance(sent, float | Decimal) else (sent != received):
            raise _different(sent)
        return note

    def restored(self, value: Any, note: Note) -> Any:
        if "items" in note or "keys" in note:
            value = self._with_items(value, note.get("keys", {}), note.get("items", {}))
        for name, inner in note.get("fields", {}).items():
            if hasattr(value, name):  # Newer code may have dropped the field.
                assign: Any = msgspec.structs.force_setattr if isinstance(value, msgspec.Struct) else object.__setattr__
                assign(value, name, self.restored(getattr(value, name), inner))
        if "set" in note:
            value.model_fields_set.intersection_update(note["set"])
        if "zone" in note or "zone_name" in note or "fold" in note:
            value = _in_its_zone(value, note)
        if "enum" in note:
            value = self._enum(note["enum"])(value)
        if "class" in note:
            value = value.value if isinstance(value, Enum) else value
            kind = _CLASSES[note["class"]]
            value = defaultdict(_CLASSES.get(note["default"]), value) if kind is defaultdict else kind(value)
        return value

    def _enum(self, name: str) -> type[Enum]:
        kind = self._namespace().get(name)
        if not (isinstance(kind, type) and issubclass(kind, Enum)):
            raise ValueError(f"the job's module has no enum {name}")
        return kind

    def _class_note(self, sent: Any, received: Any) -> Note:
        kind = type(sent)
        if isinstance(sent, Enum) and sent == received and self._namespace().get(kind.__name__) is kind:
            return {"enum": kind.__name__}
        if isinstance(received, Enum) and sent == received:
            received = received.value
        if type(received) not in _FAMILY.get(kind, ()) or (kind in _NUMBERS and sent != received):
            raise _different(sent)
        if kind is not defaultdict:
            return {"class": kind.__name__}
        default = getattr(sent.default_factory, "__name__", "")
        if _CLASSES.get(default) is not sent.default_factory:
            raise Unfit("holds a defaultdict whose default cannot be stored; pass a dict")
        return {"class": kind.__name__, "default": default}

    def _dict_note(self, sent: dict[Any, Any], received: dict[Any, Any]) -> Note:
        keys = _under("keys", enumerate(map(self.note, sent, received)))
        return keys | _under("items", enumerate(map(self.note, sent.values(), received.values())))

    def _set_note(self, sent: Any, received: Any) -> Note:
        """A set has no order, so the note names each member by its JSON, and not by its position."""
        equal, written = {one: one for one in received}, {to_json(one): one for one in received}
        pairs = ((one, equal[one] if one in equal else written.get(to_json(one), _ABSENT)) for one in sent)
        notes = ((twin, self.note(one, twin)) for one, twin in pairs)
        return _under("items", ((to_json(twin).decode(), note) for twin, note in notes if note))

    def _object_note(self, sent: Any, received: Any, names: list[str]) -> Note:
        if id(sent) in self._open:  # A constructor may give a part a reference to its whole.
            return {}
        self._open.add(id(sent))
        note = _under("fields", ((name, self._field_note(sent, received, name)) for name in names))
        ours, theirs = _undeclared(sent, names), _undeclared(received, names)
        for name, value in ours.items():
            if not self._is_made_again(value, theirs.get(name, _ABSENT)):
                raise Unfit(f"would lose the attribute {type(sent).__name__}.{name}, which is not a field")
        self._open.remove(id(sent))
        if is_model(type(sent)) and not received.model_fields_set <= sent.model_fields_set:
            note["set"] = sorted(sent.model_fields_set)
        return note

    def _field_note(self, sent: Any, received: Any, name: str) -> Note:
        value = getattr(sent, name, _ABSENT)
        if hasattr(value, "get_secret_value"):
            if value != getattr(received, name):
                raise Unfit(f"holds the secret {type(sent).__name__}.{name}, which is not stored; let the job fetch it")
            return {}
        return self.note(value, getattr(received, name, _ABSENT))

    def _is_made_again(self, value: Any, again: Any) -> bool:
        """Whether the constructor made a like attribute. A lock or a client has no value to compare."""
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__ and kind is type(again) and not isinstance(value, Enum):
            return True
        try:
            return not self.note(value, again)
        except Unfit:
            return False

    def _with_items(self, holder: Any, keys: Note, items: Note) -> Any:
        def mended(notes: Note, place: object, item: Any) -> Any:
            return self.restored(item, notes[str(place)]) if str(place) in notes else item

        if isinstance(holder, dict):
            pairs = [(mended(keys, n, key), mended(items, n, item)) for n, (key, item) in enumerate(holder.items())]
            holder.clear()
            holder.update(dict(pairs))
            return holder
        if isinstance(holder, set | frozenset):
            return type(holder)(mended(items, to_json(item).decode(), item) for item in holder)
        return getattr(holder, "_make", type(holder))([mended(items, n, item) for n, item in enumerate(holder)])


def _under(key: str, notes: Any) -> Note:
    found = {str(place): note for place, note in notes if note}
    return {key: found} if found else {}


def _class_of(value: Any) -> Any:
    """For Pydantic, `Page[int]` is a subclass of `Page`, but it behaves alike."""
    kind = type(value)
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def _different(sent: Any) -> Unfit:
    advice = "pass its text" if isinstance(sent, PurePath) else "annotate its type, or pass plain JSON values"
    return Unfit(f"({type(sent).__name__}) would reach the job as a different value; {advice}")


def _undeclared(value: Any, fields: list[str]) -> dict[str, Any]:
    """The attributes beside the fields, without those that the object works out again."""
    every = {**getattr(value, "__dict__", {}), **(getattr(value, "__pydantic_private__", None) or {})}
    return {
        name: every[name]
        for name in every.keys() - {*fields, "__orig_class__"}
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _time_note(sent: Any, received: Any) -> Note:
    note: Note = {"fold": 1} if sent.fold else {}
    if (zone := sent.tzinfo) is not None:
        if key := getattr(zone, "key", None) or _key_of_dateutil(zone):
            note["zone"] = key
        elif key := getattr(zone, "zone", None):
            note |= {"zone": key, "pytz": True}
        elif not _has_one_offset(sent):
            raise Unfit(f"holds a time zone that has no name to store ({type(zone).__name__}); use a ZoneInfo")
        elif received.tzinfo is not None and _zone_name(sent) not in (None, _zone_name(received)):
            note["zone_name"] = _zone_name(sent)
    again = _in_its_zone(received, note)
    if (sent.replace(tzinfo=None), sent.utcoffset()) != (again.replace(tzinfo=None), again.utcoffset()):
        raise _different(sent)
    return {} if received.tzinfo is zone and received.fold == sent.fold else note


def _key_of_dateutil(zone: Any) -> str | None:
    if type(zone).__name__ == "tzlocal":
        return str(importlib.import_module("tzlocal").get_localzone_name())
    found = re.fullmatch(r"tzfile\('(?:.*/zoneinfo/)?([^/].*)'\)", repr(zone))
    return found[1] if found else None


def _has_one_offset(moment: Any) -> bool:
    if isinstance(moment, time) or isinstance(moment.tzinfo, timezone):
        return moment.utcoffset() is not None
    return len({moment.replace(month=month, day=1).utcoffset() for month in range(1, 13)}) == 1


def _zone_name(moment: Any) -> str | None:
    try:
        return moment.tzname()  # type: ignore[no-any-return]
    except NotImplementedError:
        return None


def _in_its_zone(moment: Any, note: Note) -> Any:
    zone, offset = moment.tzinfo, moment.utcoffset()
    if "pytz" in note:
        zone = importlib.import_module("pytz").timezone(note["zone"])
        if isinstance(moment, datetime):
            return moment.astimezone(zone)
    elif "zone" in note:
        zone = ZoneInfo(note["zone"])
    elif "zone_name" in note:
        zone = timezone(offset, note["zone_name"])
    again = moment.replace(tzinfo=zone, fold=note.get("fold", 0))
    # The instant stays if the zone's rules have changed since. JSON rounds an offset to the minute.
    if isinstance(moment, datetime) and offset is not None and abs(again.utcoffset() - offset) >= timedelta(minutes=1):
        return moment.astimezone(zone)
    return again
