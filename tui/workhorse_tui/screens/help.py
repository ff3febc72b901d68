"""Every key, and the filter's words."""

from workhorse.model.filters import FILTER_KEYS
from workhorse_tui.lines import Line, heading, labelled, span
from workhorse_tui.screens.base import TextView
from workhorse_tui.screens.numbered import SCREENS

_ACTIONS = {
    "r": "reset a held job; retry finished ones or a group of failures",
    "x": "cancel jobs, a group, or a schedule's waiting jobs",
    "R X": "the same for everything that matches; on a batch, X cancels it",
    "e": "edit a job and run it again, or the time of a schedule",
    "m": "move all waiting jobs that match to another queue, priority or name",
    "u": "on the Log: undo a cancel, a move, a pause or a limit",
    "p": "pause a queue, a schedule or a job name for a while, or resume it",
    "+ - u": "raise or lower a queue's concurrency, and lift that override",
    "%": "set a queue's rate and burst",
    "!": "run a schedule now; in Timeline, the selected occurrence",
    "d": "drain a worker, or clear a dead one away",
    "D": "replace a worker, or remove a schedule",
}
# When one of these keys does not apply, the console says so. It ignores other keys that do not apply.
ROW_KEYS = {*" ".join(_ACTIONS).split(), "c", "s", "enter", "space"}
_SECTIONS = {
    "Act": {**_ACTIONS, "y": "confirm; Enter and pasted text never do"},
    "Look": {
        f"1-{len(SCREENS)}": "screens; the present one's number reads everything again",
        "↑ ↓ j k": "move; also PgUp, PgDn, g for the top and G for the end",
        "enter esc": "open the detail, and go back",
        ":": "find any action, screen, queue or schedule, or jobs by id and argument",
        "s": "the live stack of a running job",
        "tab ← →": "next pane in Overview, state in Jobs, range in Types, run in Timeline",
        "/ space": "filter, and mark rows; Tab completes, and Esc stops a search",
        "o O": "sort by the next column, and reverse that",
        "w": "the range of the charts, of Types and of Timeline",
        "t [ ]": "in Timeline: go to a time, earlier, later",
        "b < >": "in a job's detail: its batch, its parent, and its first child",
        "z": "local time or UTC",
        "c f": "copy, and freeze the screen",
        "q ctrl-c": "quit, after this console's own jobs have finished",
    },
    "Filter jobs": {
        **{f"{key}:": about.meaning for key, about in FILTER_KEYS.items()},
        'name="x"': "with this argument, as it is printed",
        "#123": "an id",
        "words": "looked for in the name, queue, description, error, unique key and arguments",
    },
}


class Help(TextView):
    title = "Help"

    def text(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for title, entries in _SECTIONS.items():
            lines += [[], heading(title, width)]
            for keys, meaning in entries.items():
                lines += labelled(keys, [span(meaning)], width, role="key")
        return lines[1:]
