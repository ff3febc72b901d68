"""An entry of the action log, in the words of the console's keys and questions."""

import re
from typing import get_args

from workhorse.model.errors import InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.records import Action
from workhorse.model.states import HELD
from workhorse.ops.jobs import Verb
from workhorse_tui.actions.bulk import conditions

_TAKE_A_FILTER = (*get_args(Verb), "move")
_UNDONE = re.compile(r"(action \d+): (\S+) (.*)", re.S)


def verb_of(entry: Action) -> str:
    """The log stores "reset" for two acts. The console resets a job that a worker has, and retries a finished one."""
    if entry.action != "reset":
        return entry.action
    where = _filter_of(entry.action, entry.target)
    was_held = {*where.phases} & {*HELD} if where else ", held by " in (entry.detail or "")
    return "reset" if was_held else "retry"


def target_of(entry: Action) -> str:
    if entry.action == "undo" and (undone := _UNDONE.fullmatch(entry.target)):
        return f"{undone[1]}: {undone[2]} {_in_words(undone[2], undone[3])}"
    return _in_words(entry.action, entry.target)


def _in_words(action: str, target: str) -> str:
    if (where := _filter_of(action, target)) is None:
        return target
    return f"{' or '.join(where.states) or 'all'} jobs" + "".join(part.text for part in conditions(where))


def _filter_of(action: str, target: str) -> JobFilter | None:
    """Returns the filter of an action on many jobs. One that was cut to fit the log may not be readable."""
    kind, _, terms = target.partition(" ")
    if kind != "jobs" or action not in _TAKE_A_FILTER:
        return None
    try:
        return JobFilter.parse("" if terms == "all" else terms)
    except InvalidInput:
        return None
