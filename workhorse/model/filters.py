"""Which jobs a listing or a bulk action means, and how people write that."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, NamedTuple, TypedDict

import msgspec

from workhorse.model.errors import InvalidInput
from workhorse.model.moments import read_past
from workhorse.model.options import NO_QUEUE
from workhorse.model.states import CANCELLED, STATE_WORDS, SUCCEEDED, WAITING, phases_of
from workhorse.model.text import checked_name, checked_number, refuse_unknown, shown, storable, unknown
from workhorse.model.times import aware, seconds
from workhorse.model.values import as_id


class FilterKey(NamedTuple):
    meaning: str
    values: tuple[str, ...] = ()  # For completion. Names come from the database instead.


FILTER_KEYS = {
    "state": FilterKey("in this state", STATE_WORDS),
    "queue": FilterKey("in this queue; - for none, a trailing * for a prefix"),
    "name": FilterKey("with this name; a trailing * for a prefix"),
    "schedule": FilterKey("runs of this schedule; - for none"),
    "error": FilterKey("with this type of exception"),
    "message": FilterKey("with this in their error; after =, with this whole message, ids and times aside"),
    "since": FilterKey("ended, else started or enqueued, since this age or time", ("15m", "1h", "24h", "7d")),
    "until": FilterKey("ended, else started or enqueued, before this age or time", ("15m", "1h", "24h", "7d")),
    "took": FilterKey("ran for longer (>) or shorter (<) than this", (">1s", ">10s", ">1m", "<1s")),
    "batch": FilterKey("members of the batch with this id; held for those that hold one", ("held", "not-held")),
    "worker": FilterKey("last run by this host or host:pid, or held by the worker with this id"),
    "parent": FilterKey("enqueued by the job with this id"),
    "about": FilterKey("with this id, or with this whole word or number in an argument"),
    "id": FilterKey("with one of these ids, such as 12,13"),
}
MOST_IDS = 1_000
_NO_SCHEDULE = "-"
_HOLDS_BATCH: dict[bool | None, str] = {True: "held", False: "not-held"}
_LONGEST_MESSAGE = 4_000
_TERM = re.compile(r'(?:[^\s"\\]|\\.|"(?:[^"\\]|\\.)*")+', re.S)
_KEY = re.compile(r"([^\W\d]\w*)([:=])")


class FilterOptions(TypedDict, total=False):
    """The keywords by which `app.jobs` selects jobs. A job must match all that are given."""

    state: str | Iterable[str] | None
    """One or more states, or "due", "later", "running" or "finished"."""
    queue: str | None
    """A queue, or a prefix with a trailing `*`. None or "-" selects the jobs with no queue."""
    name: str | None
    """A job name, or a prefix with a trailing `*`."""
    schedule: str | None
    """The key of a schedule. "-" selects the jobs with no schedule."""
    error_type: str | None
    """The class of the error, by name."""
    text: str | None
    """Words that must all be in the job's texts."""
    message: str | None
    """A part of the error's message. With a leading "=", the whole message, ids and times aside."""
    since: str | datetime | timedelta | None
    """Jobs that ended, or else started or were enqueued, since this time or age, such as "2h"."""
    until: str | datetime | timedelta | None
    """Like `since`, for jobs before this time or age."""
    took: str | Iterable[str] | None
    """Bounds on how long it ran, such as ">1s" or "<2m"."""
    worker: str | int | None
    """The host or "host:pid" that last ran it, or the id of the worker that has it now."""
    batch: str | int | None
    """The id of its batch. "held" selects the members that keep any batch from ending, and "not-held" all others."""
    argument: str | Iterable[str] | None
    """Arguments that it must have, each written like `tenant="globex"`."""
    parent: str | int | None
    """The id of the job that enqueued it."""
    about: str | int | None
    """Its id or public id, or a whole word or number in an argument: 4711 finds "ORD-4711"."""
    id: str | int | Iterable[int] | None
    """One or more ids."""


class JobFilter(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Selects jobs for a listing or a bulk action. A job must meet all given conditions.

    Give the fields by keyword, as in `JobFilter(states=("failed",), queue="mail")`, or use `parse`.
    """

    states: tuple[str, ...] = ()
    """Any of the states, or of "due", "later", "running" and "finished"."""
    queue: str | None = None
    """A queue, or a prefix with a trailing `*`. "-" selects the jobs with no queue."""
    name: str | None = None
    """A job name, or a prefix with a trailing `*`."""
    schedule: str | None = None
    """The key of a schedule."""
    error_type: str | None = None
    """The class of the error, by name."""
    words: tuple[str, ...] = ()
    """Words that must all be in the job's texts."""
    worker_id: int | None = None
    """The id of the worker that has the job now."""
    scheduled: bool | None = None
    """Whether a schedule made the job."""
    finished_since: datetime | None = None
    """Jobs that have ended since this time."""
    finished_before: datetime | None = None
    """Jobs that ended before this time."""
    created_before: datetime | None = None
    """Jobs that were enqueued before this time."""
    message: str | None = None
    """A part of the error's message. With a leading "=", the whole message, ids and times aside."""
    since: str | None = None
    """Jobs that ended, or else started or were enqueued, since this ISO time or age, by the database's clock."""
    until: str | None = None
    """Like `since`, for jobs before this time or age."""
    took: tuple[str, ...] = ()
    """Bounds on how long it ran, such as ">1s"."""
    worker: str | None = None
    """The host or "host:pid" that last ran it."""
    batch: int | None = None
    """The id of its batch."""
    holds_batch: bool | None = None
    """Whether it is a failed or expired member that keeps its batch from ending."""
    arguments: tuple[str, ...] = ()
    """Arguments that it must have, each written like `tenant="globex"`."""
    parent: int | None = None
    """The id of the job that enqueued it."""
    about: str | None = None
    """Its id or public id, or a whole word or number in an argument, such as an order's number."""
    ids: tuple[int, ...] = ()
    """Jobs with one of these ids."""

    def narrowed(self, given: FilterOptions, zone: tzinfo | None = UTC) -> "JobFilter":
        """Returns this filter with more conditions. A time with no offset is one in `zone`, or with None the host's."""
        refuse_unknown("filter", given, FilterOptions.__annotations__)
        changes: dict[str, Any] = {"queue": NO_QUEUE} if "queue" in given else {}
        for name, value in given.items():
            if value is not None:
                changes |= self._changes(name, value, zone)
        return msgspec.structs.replace(self, **changes)

    def _changes(self, name: str, value: Any, zone: tzinfo | None) -> dict[str, Any]:
        match name:
            case "state":
                states = tuple(value.lower().split(",") if isinstance(value, str) else value)
                return {"states": tuple(filter(phases_of, states)) or self.states}
            case "text":
                return {"words": self.words + tuple(checked_name(word, "a search word") for word in value.split())}
            case "since" | "until":
                return {name: checked_moment(value, name, zone)}
            case "took":
                return {"took": self.took + tuple(filter(bound_of, _each(value)))}
            case "argument":
                return {"arguments": self.arguments + tuple(map(checked_argument, _each(value)))}
            case "message" if isinstance(value, str) and value.strip():
                return {"message": storable(value, _LONGEST_MESSAGE)}
            case "worker" if (id := as_id(str(value))) is not None:
                return {"worker_id": checked_number(id, "a worker's id", 0, 2**63 - 1)}
            case "batch" if value in _HOLDS_BATCH.values():
                return {"holds_batch": value == _HOLDS_BATCH[True]}
            case "batch":
                return {"batch": _checked_id(value, "a batch's id")}
            case "parent":
                return {"parent": _checked_id(value, "a job's id")}
            case "id":
                return {"ids": _checked_ids(value)}
            case "about":
                return {"about": checked_name(str(value).strip(), "about")}
            case "schedule" if value == _NO_SCHEDULE:
                return {"scheduled": False}
        return {name: checked_name(value, name)}

    @classmethod
    def parse(cls, text: str, zone: tzinfo | None = UTC) -> "JobFilter":
        """Reads `state:failed tenant="globex" timeout`. A bare word is looked for in the job's texts, or is its id."""
        result = cls()
        for option, value in _terms(text.strip()):
            given: Any = {option: value}
            result = result.narrowed(given, zone)
        return result

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(phase for state in self.states for phase in phases_of(state)))

    @property
    def is_search(self) -> bool:
        """Whether it looks into the texts of jobs that may be millions, which no index narrows down."""
        has_texts = self.words or self.arguments or self.about
        has_one_queue = self.queue not in (None, NO_QUEUE) and not str(self.queue).endswith("*")
        are_few = self.phases and not {*self.phases} & {*WAITING, SUCCEEDED, CANCELLED}
        return bool(has_texts and not (has_one_queue or are_few or self.batch or self.parent or self.ids))

    def _keyed(self) -> list[tuple[str, str]]:
        """The conditions that have a key. Those that users have no words for are left out."""
        values = {key: getattr(self, key, None) for key in FILTER_KEYS}
        values.update(state=",".join(self.states), error=self.error_type, worker=self.worker or self.worker_id)
        values.update(schedule=_NO_SCHEDULE if self.scheduled is False else self.schedule, took=None)
        values.update(id=",".join(map(str, self.ids)))
        pairs = [*values.items(), ("batch", _HOLDS_BATCH.get(self.holds_batch)), *(("took", one) for one in self.took)]
        return [(key, str(value)) for key, value in pairs if value]

    def as_options(self) -> str:
        """Returns the options by which the command line selects the same jobs, quoted for a shell."""
        options = self._keyed() + [("argument", one) for one in self.arguments]
        options += [("search", " ".join(self.words))] if self.words else []
        return shlex.join(word for key, value in options for word in (f"--{key}", value))

    def __str__(self) -> str:
        """Returns the form that `parse` reads."""
        terms = [f"{key}:{_quoted(value)}" for key, value in self._keyed()]
        words = [_quoted(word, always=bool(_KEY.match(word))) for word in self.words]
        return " ".join([*terms, *self.arguments, *words])


def _each(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _checked_id(value: Any, what: str) -> int:
    id = as_id(value) if isinstance(value, str) else None
    return checked_number(value if id is None else id, what, 1, 2**63 - 1)


def _checked_ids(value: Any) -> tuple[int, ...]:
    ids = {_checked_id(one, "a job's id") for one in (value.split(",") if isinstance(value, str) else _each(value))}
    if not 0 < len(ids) <= MOST_IDS:  # With none, the filter would mean all jobs.
        raise InvalidInput(f"a filter takes from 1 to {MOST_IDS:,} ids, not {len(ids):,}")
    return tuple(sorted(ids))


def _terms(text: str) -> Iterator[tuple[str, str]]:
    """Yields the option and the value of each term."""
    while text:
        key = _KEY.match(text)
        if key and key[2] == "=" and (end := _end_of_json(text, key.end())):
            yield "argument", text[:end]
        elif (term := _TERM.match(text)) and not text[term.end() : term.end() + 1].strip():
            end = term.end()
            yield _term(key, re.sub(r'\\([\\" ])|"', lambda found: found[1] or "", term[0]))
        else:
            raise InvalidInput("filter: no closing quotation, or a backslash at the end")
        text = text[end:].lstrip()


def _end_of_json(text: str, start: int) -> int | None:
    with contextlib.suppress(ValueError, RecursionError):
        end = json.JSONDecoder().raw_decode(text, start)[1]
        return None if text[end : end + 1].strip() else end
    return None


def _term(key: re.Match[str] | None, term: str) -> tuple[str, str]:
    if key is None or key[2] == "=":
        return "argument" if key else "text", term
    if key[1] not in FILTER_KEYS:
        raise InvalidInput(f"{unknown('key', key[1], FILTER_KEYS)} (to search for it, put it in double quotes)")
    return "error_type" if key[1] == "error" else key[1], term[key.end() :]


def _quoted(value: str, *, always: bool = False) -> str:
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if always or value.split() != [escaped] else value


_BOUND = re.compile(r"([<>]?)=?(.*)", re.S)


def checked_moment(value: object, what: str, zone: tzinfo | None) -> str:
    """Returns an age such as "2h" as it is, and a time as ISO with its offset. A time of day is the latest such."""
    if isinstance(value, datetime):
        return aware(value, what).isoformat()
    text = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else checked_name(value, what).strip()
    found = read_past(text, what, zone, datetime.now(UTC))
    return found if isinstance(found, str) else found.isoformat()


def moment_of(checked: str) -> datetime | float:
    """Returns the time, or the age in seconds."""
    return datetime.fromisoformat(checked) if "-" in checked else seconds(checked, "an age")


def bound_of(text: str) -> tuple[bool, float]:
    """Reads ">1s" or "<2m". Returns whether it is a lower bound, which one with no sign is, and its seconds."""
    match = _BOUND.fullmatch(checked_name(text, "took").strip())
    assert match
    return match[1] != "<", seconds(match[2], "took")


def printed(name: str, value: Any) -> str:
    """Returns an argument in the one form in which it is compared."""
    return f"{name}={json.dumps(value, ensure_ascii=False, sort_keys=True)}"


def checked_argument(text: str) -> str:
    """Reads NAME=VALUE. A value that is not JSON is a text."""
    name, sign, value = checked_name(text, "an argument").partition("=")
    if not (name and sign and value):
        raise InvalidInput(f'an argument is given as it is printed, as in tenant="globex", not as {shown(text)}')
    try:
        return printed(name, json.loads(value))
    except ValueError:
        return printed(name, value)
