"""The keys of [schedules.KEY] and [defaults], and how the one is laid over the other."""

from collections.abc import Mapping
from typing import Any

from workhorse.model.errors import InvalidInput
from workhorse.schedules.commands import CommandOptions
from workhorse.schedules.declaration import ScheduleOptions

_COMMANDS_ONLY = {*CommandOptions.__annotations__, "mail_output", "per_host"}
DEFAULT_KEYS = {*ScheduleOptions.__annotations__, *_COMMANDS_ONLY}
COMMAND_KEYS = {*DEFAULT_KEYS, "command"}
JOB_KEYS = {*ScheduleOptions.__annotations__, "job", "params"}

# People bring these keys along from crontabs and from other schedulers.
_MISTAKES = {
    ("enabled", "enable", "disabled", "active", "paused"): (
        "to switch a schedule off, run `workhorse schedules pause KEY`, or remove its table"
    ),
    ("tz", "cron_tz", "zone", "time_zone"): "the zone's key is timezone",
    ("schedule", "crontab", "when", "at", "time"): 'say when with cron, as in cron = "30 2 * * *"',
    ("interval", "period"): 'say how often with every, as in every = "10m"',
    ("cmd", "run", "script", "exec"): "the program's key is command",
    ("args", "kwargs", "arguments"): "a job's arguments go in params, and a program's in command",
    ("shell",): 'choose it with env = { SHELL = "/bin/bash" }',
    ("path", "home", "environment"): 'variables go in env, as in env = { PATH = "/usr/bin:/bin" }',
    ("dir", "directory", "workdir", "working_directory", "chdir"): "the folder's key is cwd",
    ("mailto", "mail", "email"): 'in its place, set alert_to = ["mailto://..."]',
    ("run_as", "username"): "the account's key is user",
    ("group",): "a command gets the groups of its user",
    ("lock", "flock"): 'runs never overlap unless overlap = "allow"; overlap = "skip" is as flock -n',
}


def refuse_mistakes(table: Mapping[str, Any]) -> None:
    """Names the cause where a key is known, but not here. A similar spelling would point to the wrong key."""
    for key in table:
        for keys, advice in _MISTAKES.items():
            if key.lower() in keys:
                raise InvalidInput(f"unknown option {key!r}: {advice}")
        if "job" in table and "command" not in table and key in _COMMANDS_ONLY:
            raise InvalidInput(f"unknown option {key!r} for a job: only a command takes it")


def over(defaults: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the table with the defaults that can apply to it."""
    left_out = set(_COMMANDS_ONLY) if "job" in table else set()
    if "cron" in table or "every" in table:
        left_out |= {"cron", "every"}
    if table.get("catch_up", "skip") != "skip":
        left_out.add("grace")
    merged = {key: value for key, value in defaults.items() if key not in left_out} | dict(table)
    if isinstance(table.get("env"), dict) and "job" not in table:
        merged["env"] = defaults.get("env", {}) | table["env"]
    return merged
