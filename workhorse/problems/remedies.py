"""The wording that several kinds of problems share."""

import shlex
from collections.abc import Sequence
from datetime import datetime

from workhorse.model.filters import JobFilter
from workhorse.model.records import Pause
from workhorse.model.times import brief
from workhorse.problems.kinds import Problem


def command(words: str, *values: object) -> str:
    """Returns a command that can be pasted into a shell. Each {} takes one value, which is quoted."""
    return f"`workhorse {words.format(*(shlex.quote(str(value)) for value in values))}`"


def command_for(verb: str, jobs: JobFilter) -> str:
    """Returns the command that acts on exactly these jobs."""
    return f"`workhorse jobs {verb} {jobs.as_options()}`"


def some(names: Sequence[str], most: int = 3) -> str:
    """Lists the first names, and counts the others."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def declare_or_forget(key: str) -> str:
    return f"Start a worker that has it. If it was renamed or removed: {command('schedules forget {}', key)}."


def paused(what: str, name: str, label: str, pause: Pause, now: datetime, *details: str) -> Problem:
    """Returns the notice of a pause. `what` is "queue", "schedule" or "name"."""
    summary = f"{label} {pause.in_words(now)}" + ("" if pause.until else f" ({brief(now - pause.at)} ago)")
    remedy = f"Let it go on with {command(('types' if what == 'name' else f'{what}s') + ' resume {}', name)}."
    about = {what: name, "since": pause.at, "details": details, "console_remedy": "`p` resumes it."}
    return Problem.of(f"{what}_paused", name, summary, f"It was {pause}.", remedy, **about)
