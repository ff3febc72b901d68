"""`meta`: a little JSON that travels with a job, such as its tenant or its trace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from workhorse.model.errors import InvalidInput

MAX_BYTES = 8_192

_read = msgspec.json.Decoder(dict[str, Any]).decode
_write = msgspec.json.Encoder(enc_hook=str.__str__).encode  # The hook is for subclasses of `str`.


@dataclass(frozen=True, slots=True)
class Enqueuing:
    """A job that is about to be enqueued, as an `on_enqueue` hook gets it."""

    name: str
    """The job's name."""
    queue: str | None
    """Its queue, or None."""
    priority: int
    """Its priority."""
    meta: dict[str, Any]
    """What travels with the job. The hook may change what is in this dict."""
    stored_arguments: str
    """The arguments as the JSON text that is stored."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments as plain JSON values."""
        return msgspec.json.decode(self.stored_arguments, type=dict[str, Any])


def encode(meta: object, what: str = "meta") -> str | None:
    """Returns the JSON, or None if there is nothing in it."""
    if not isinstance(meta, dict | Mapping):
        raise InvalidInput(f"{what} must be a dict, not {type(meta).__name__}")
    if not all(type(key) is type(value) is str and len(value) < MAX_BYTES for key, value in meta.items()):
        _refuse_unless_plain(meta, what)
    try:
        data = _write(dict(meta))
    except (UnicodeError, ValueError) as error:
        raise InvalidInput(f"{what} cannot be stored as JSON: {error}") from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{what} takes {len(data):,} bytes as JSON; the limit is 8 KB")
    return data.decode() if meta else None


def decode(stored: str | bytes | None) -> dict[str, Any]:
    try:
        return _read(stored) if stored else {}
    except (msgspec.MsgspecError, RecursionError):  # It was changed by hand.
        return {}


def _refuse_unless_plain(meta: Mapping[Any, Any], what: str) -> None:
    """Anything else would reach the job as a different value. The walk ends at the limit, so also in a cycle."""
    waiting: list[Any] = [(meta, 0)]
    room = MAX_BYTES
    while waiting:
        value, depth = waiting.pop()
        room -= len(value) + 1 if isinstance(value, str | list | Mapping) else 0
        if room < 0 or depth > 100:
            raise InvalidInput(f"{what} is too big: the limit is 8 KB as JSON, nested 100 deep")
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            waiting += [(one, depth + 1) for one in (*value, *value.values())]
        elif isinstance(value, list):
            waiting += [(one, depth + 1) for one in value]
        elif not isinstance(value, str | int | None) and not (isinstance(value, float) and value - value == 0):
            raise InvalidInput(f"{what} takes plain JSON values under text keys, not this {type(value).__name__}")
