"""The arguments of a job that an operator runs again with changes."""

from collections.abc import Mapping
from typing import Any

import msgspec

from workhorse.arguments.annotations import to_json
from workhorse.arguments.sizes import MAX_BYTES, TOO_BIG, Unfit, measure
from workhorse.model.errors import InvalidInput
from workhorse.model.text import masked, shown

_MASK = "***"
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse(changes: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Returns the changes as plain JSON values by name. A text is read as a JSON object."""
    try:
        values = msgspec.json.decode(changes) if isinstance(changes, str) else {} if changes is None else changes
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise InvalidInput('give the arguments to change by name, as in {"tenant": "globex"}')
        for name, value in values.items():
            if not measure(value, MAX_BYTES)[1]:
                raise InvalidInput(f"argument {shown(name)} must be given as plain JSON values")
        return msgspec.json.decode(to_json(dict(values)), type=dict[str, Any])
    except Unfit as error:
        raise InvalidInput(f"an argument {error}") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError, TypeError) as error:
        raise InvalidInput(f"the arguments are not valid JSON: {error}") from None


def edited(stored: str, changes: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Returns the new stored form, and the names that differ. Every other argument keeps its text and its notes."""
    try:
        parts = _split(stored)
    except (msgspec.MsgspecError, RecursionError):
        parts, stored = {}, ""
        if not changes:
            raise InvalidInput("its arguments are unreadable: give all of them") from None
    before = {name: msgspec.json.decode(parts[name]) for name in changes if name in parts}
    after = {name: to_json(value) for name, value in _unmasked(dict(changes), before, "").items()}
    differing = [name for name in after if name not in before or after[name] != to_json(before[name])]
    if not differing:
        return stored, []
    data = to_json(parts | {name: msgspec.Raw(after[name]) for name in differing}).decode()
    if len(data.encode()) > MAX_BYTES:
        raise InvalidInput(f"argument {shown(differing[0])} {TOO_BIG}")
    return _with_notes(data, stored, differing), differing


def _with_notes(data: str, stored: str, changed: list[str]) -> str:
    """Carries over the line of notes that codec.py describes, without the notes on values that have changed."""
    first_line, _, rest = stored.partition(",\n")
    if not rest or ':{"$notes":' not in first_line:
        return data
    ((name, holder),) = msgspec.json.decode(first_line + "}").items()
    for one in changed:
        holder["$notes"].get("values", {}).pop(one, None)
    return f"{to_json({name: holder}).decode()[:-1]},\n{data[1:]}"


def _unmasked(new: Any, old: Any, name: str) -> Any:
    """Puts the real values back wherever the operator has left the masks that were shown."""
    if to_json({name: new}) == to_json(masked({name: old})):
        return old
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: _unmasked(value, old[key], key) if key in old else value for key, value in new.items()}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [_unmasked(one, former, "") for one, former in zip(new, old, strict=True)]
    if _MASK.encode() in to_json(new) and masked(old) != old:
        raise InvalidInput(f"{shown(name)} has changed around a masked value: give it in full, without {_MASK}")
    return new
