"""Writes schedules, comments and remarks as TOML that is safe to print."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomli_w

from workhorse.model.text import printable

_HEADER = """\
# Written by `workhorse import-crontab`. Use it as workhorse.toml, or name it in the `include` of one.
# Check it with `workhorse run --dry-run`. Times are in the host's zone, unless `timezone` says otherwise.
# Unlike under cron, a command without `user` also sees the variables of the daemon.

[defaults]
# As under cron, each host runs its own lines, even if several share a database.
per_host = true
# Unlike under cron, a run that was missed is made up once, and a run waits for the one before it.
# For cron's ways, remove the # from these three lines:
# catch_up = "skip"
# grace = "1m"
# overlap = "allow"
"""
_MAY_BE_DEFAULTS = ("timezone", "user", "cwd", "alert_to", "mail_output")


@dataclass(frozen=True)
class Remark:
    """A note for whoever imports. `is_loss` says that something was not carried over."""

    place: str
    text: str
    is_loss: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {'NOT CARRIED OVER: ' * self.is_loss}{self.text}"


@dataclass(frozen=True)
class ScheduleTable:
    """A [schedules.KEY] table. Its key is made from `name`, which others may share."""

    name: str
    argument: str  # A word that may tell it from its namesakes.
    options: dict[str, Any]
    env: dict[str, str]


# What a crontab turns into, in its order. A plain text is one of its comments.
Item = str | Remark | ScheduleTable


def as_toml(items: Sequence[Item]) -> str:
    schedules = [item for item in items if isinstance(item, ScheduleTable)]
    shared = _shared([one.options for one in schedules])
    defaults = {key: value for key, value in shared.items() if key in _MAY_BE_DEFAULTS}
    default_env = _default_env(schedules)
    keys = _keys(schedules)
    parts = [_HEADER, _pairs(defaults, default_env), "\n"]
    for item in items:
        if isinstance(item, ScheduleTable):
            options = {key: value for key, value in item.options.items() if key not in defaults}
            env = {name: value for name, value in item.env.items() if default_env.get(name) != value}
            parts += [f"[schedules.{next(keys)}]\n", _pairs(options, env), "\n"]
        else:
            comment = f"# {item}" if isinstance(item, Remark) else item
            parts.append(printable(comment.expandtabs()).rstrip() + "\n")
    return "".join(parts).rstrip("\n") + "\n"


def _shared(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first = tables[0] if tables else {}
    return {key: value for key, value in first.items() if all(table.get(key) == value for table in tables)}


def _default_env(schedules: Sequence[ScheduleTable]) -> dict[str, str]:
    """Returns the commonest value of each variable that all schedules have, since a schedule cannot unset one."""
    names = [name for one in schedules[:1] for name in one.env if all(name in other.env for other in schedules)]
    return {name: Counter(one.env[name] for one in schedules).most_common(1)[0][0] for name in names}


def _keys(schedules: Sequence[ScheduleTable]) -> Iterator[str]:
    """Yields each schedule's key. Namesakes get a digest and no number, so a moved line takes no other's history."""
    programs = Counter(_slug(one.name) for one in schedules)
    names = [_slug(f"{one.name} {one.argument}" if programs[_slug(one.name)] > 1 else one.name) for one in schedules]
    namesakes, taken = Counter(names), Counter[str]()
    for key, schedule in zip(names, schedules, strict=True):
        if namesakes[key] > 1:
            line = [schedule.options.get(option) for option in ("cron", "command", "stdin", "user", "timezone")]
            key += "-" + hashlib.sha256(ascii(line).encode()).hexdigest()[:6]
        taken[key] += 1
        yield key if taken[key] == 1 else f"{key}_{taken[key]}"  # No slug holds an underscore.


def _slug(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"[a-z0-9]+", letters))[:40].rstrip("-") or "command"


def _pairs(options: Mapping[str, Any], env: Mapping[str, str]) -> str:
    text = tomli_w.dumps(options) + "".join(f"env.{tomli_w.dumps({name: value})}" for name, value in env.items())
    # TOML allows some characters in a string that a terminal would obey or hide.
    return re.sub(r"[^\n -~]", lambda match: _visible(match[0]), text)


def _visible(character: str) -> str:
    if character.isprintable():
        return character
    return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"
