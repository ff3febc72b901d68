"""A Celery message as a job's row, and back.

The task's arguments become the job's, by name, so that they are shown, masked and filtered as any job's are. The rest
is the *envelope*, in the job's `meta`. What the envelope must not show lies under a key that every display masks.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization
from kombu.exceptions import EncodeError
from kombu.utils import json

from workhorse.model.attempts import Claim

META_KEY = "celery"
MAX_CHARACTERS = 6_000_000  # With every character escaped, a row still fits MySQL's packet limit.
_UNNAMED = "*args"
_LONGEST_REPR = 1_024
_NO_LINKS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
# A header that has this value is not stored.
_USUAL_HEADERS: dict[str, Any] = {
    **dict.fromkeys(("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")),
    "lang": "py",
    "retries": 0,
    "timelimit": [None, None],
    "ignore_result": False,
    "replaced_task_nesting": 0,
    "stamps": {},
}
_IN_THE_ROW = ("task", "id", "argsrepr", "kwargsrepr")


class Message(msgspec.Struct):
    name: str
    id: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    links: dict[str, Any]  # The signatures of what follows the task: callbacks, errbacks, chain and chord.
    headers: dict[str, Any]
    queue: str
    priority: int | None  # As Celery counts it.
    serializer: str = "json"
    reprs: dict[str, str] = {}  # The `argsrepr` and `kwargsrepr` that hide its arguments.
    attempt: int = 1  # The job's attempt that this message is meant for. A retry has a later one.

    def time(self, header: str) -> datetime | None:
        value = self.headers.get(header)
        return maybe_make_aware(maybe_iso8601(value)) if value else None

    def request(self, hostname: str, *, is_redelivered: bool) -> dict[str, Any]:
        """Returns what the task sees as `self.request`."""
        delivery = {"exchange": "", "routing_key": self.queue, "priority": self.priority, "redelivered": is_redelivered}
        return {
            **_USUAL_HEADERS,
            "root_id": self.id,
            "argsrepr": repr(tuple(self.args))[:_LONGEST_REPR],
            "kwargsrepr": repr(self.kwargs)[:_LONGEST_REPR],
            **self.headers,
            **self.reprs,
            **self.links,
            "task": self.name,
            "id": self.id,
            "correlation_id": self.id,
            "hostname": hostname,
            "delivery_info": delivery,
            "properties": {"correlation_id": self.id, "priority": self.priority, "delivery_info": delivery},
        }


def encode(message: Message, names: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the job's arguments and its envelope. `names` are those of the task's positional parameters.

    Raises kombu's `EncodeError`, as Celery does, for what cannot be serialized.
    """
    headers = {
        name: value
        for name, value in message.headers.items()
        if name not in _IN_THE_ROW and (name not in _USUAL_HEADERS or value != _USUAL_HEADERS[name])
    }
    if headers.get("root_id") == message.id:
        del headers["root_id"]
    if headers.get("ignore_result", False) is None:
        del headers["ignore_result"]
    envelope: dict[str, Any] = {"queue": message.queue, "headers": _plain(_dumps(headers), "its headers")}
    if message.priority is not None:
        envelope["priority"] = message.priority
    if message.attempt > 1:
        envelope["attempt"] = message.attempt

    values, positional = _by_name(message.args, message.kwargs, names)
    is_plain = message.serializer == "json" and not message.reprs
    shown = as_shown(_dumps(values)) if is_plain else None
    hidden: dict[str, Any] = {name: value for name, value in message.links.items() if value}
    if shown is None:
        hidden |= {"args": message.args, "kwargs": message.kwargs}
        shown = _described(message, names)
    elif positional:
        envelope["positional"] = positional
    if message.reprs:
        envelope["reprs"] = message.reprs
    if hidden:
        envelope["serializer"], envelope["secret"] = message.serializer, _dumps(hidden, message.serializer)
    if (size := len(shown.encode()) + len(envelope.get("secret", ""))) > MAX_CHARACTERS:
        raise EncodeError(f"the message for {message.name} takes {size:,} bytes; the limit is 6 MB")
    return shown, envelope


def decode(claim: Claim, default_queue: str, accepted: Collection[str]) -> Message:
    """`accepted` are content types. A job that was enqueued without Celery, as by the CLI, has no envelope."""
    envelope = (json.loads(claim.meta) if claim.meta else {}).get(META_KEY, {})
    serializer, headers = envelope.get("serializer", "json"), envelope.get("headers", {})
    hidden = hidden_part(envelope, accepted)
    if "args" in hidden:
        args, kwargs = hidden.pop("args"), hidden.pop("kwargs")
    else:
        kwargs = json.loads(claim.arguments)
        args = [kwargs.pop(name) for name in envelope.get("positional", ())] + kwargs.pop(_UNNAMED, [])
    if claim.attempt < envelope.get("attempt", 1):  # An operator has let it begin afresh.
        headers.pop("retries", None)
    return Message(
        claim.name,
        claim.public_id or f"job-{claim.id}",
        args,
        kwargs,
        _NO_LINKS | hidden,
        headers,
        envelope.get("queue", default_queue),
        envelope.get("priority"),
        serializer,
        envelope.get("reprs", {}),
    )


def hidden_part(envelope: dict[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Returns the links, and the arguments if those are hidden."""
    if "secret" not in envelope:
        return {}
    content_type = serialization.registry.name_to_type[envelope["serializer"]]
    return dict(serialization.loads(envelope["secret"], content_type, "utf-8", accept=accepted))


def with_envelope(meta: str | bytes | None, envelope: dict[str, Any]) -> str:
    """A long chain outgrows the limit on a user's `meta`, so the envelope is added after the hooks have run."""
    others = msgspec.json.decode(meta) if meta else {}
    return msgspec.json.encode(others | {META_KEY: envelope}).decode()


def is_text(serializer: str) -> bool:
    """Whether a serializer gives text, as JSON does and pickle does not."""
    return serializer == "json" or (serializer != "raw" and isinstance(serialization.dumps([], serializer)[2], str))


def as_shown(text: str) -> str | None:
    """Returns Celery's JSON as Workhorse writes its own. None if it holds what only Python reads, such as NaN."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text)).decode()
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


def _dumps(value: object, serializer: str = "json") -> str:
    data = serialization.dumps(value, serializer)[2]
    if serializer != "json" and not isinstance(data, str):
        raise EncodeError(f"Workhorse stores tasks as text, so it cannot use the serializer {serializer!r}; use json")
    return data if isinstance(data, str) else data.decode()


def _plain(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.MsgspecError as error:
        raise EncodeError(f"{what} cannot be stored as JSON: {error}") from None


def _by_name(args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns all arguments by name, and the names of those that were given by position."""
    positional = list(names[: len(args)])
    if not kwargs.keys().isdisjoint(positional):  # The task will fail with Python's own error.
        positional = []
    values = dict(zip(positional, args, strict=False))
    if len(args) > len(positional):
        values[_UNNAMED] = args[len(positional) :]
    return values | kwargs, positional


def _described(message: Message, names: Sequence[str]) -> str:
    """Returns arguments that are only for display, since the real ones are in the envelope."""
    args = () if "argsrepr" in message.reprs else message.args
    values = _by_name(args, {} if "kwargsrepr" in message.reprs else message.kwargs, names)[0]
    shown = {ascii(name)[1:-1]: _displayed(value) for name, value in values.items()}
    return msgspec.json.encode(shown | message.reprs).decode()


def _displayed(value: object) -> object:
    try:
        text = as_shown(json.dumps(value))
    except (TypeError, ValueError):
        text = None
    return msgspec.Raw(text.encode()) if text else f"<{type(value).__name__}>"
