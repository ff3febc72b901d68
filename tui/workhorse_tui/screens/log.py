"""Who did what, the recoveries, and what the console's own worker prints."""

import re
from functools import partial

from textual.app import ComposeResult

from workhorse.model.records import Action
from workhorse_tui.actions.entries import target_of, verb_of
from workhorse_tui.actions.undoing import undo_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span, wrap
from workhorse_tui.screens.columns import action_grid
from workhorse_tui.screens.paged import PagedView
from workhorse_tui.widgets.table import Table
from workhorse_tui.widgets.text_pane import TextPane

_SEARCHED = 5_000
_LOG_RECORD = re.compile(r"\d{4}-\d\d-\d\dT([\d:]{8})\S* ([A-Z]+) ")


def _in_words(entry: Action) -> str:
    return f"{entry.at:%Y-%m-%d %H:%M:%S} {entry.actor} {verb_of(entry)} {target_of(entry)} {entry.outcome}".strip()


def _coloured(line: str) -> Line:
    record = _LOG_RECORD.match(line)
    if record is None:
        return [span(line.expandtabs(4))]
    role = {"WARNING": "warning", "ERROR": "critical", "CRITICAL": "critical"}.get(record[2], "")
    return [span(f"{record[1]} ", "muted"), span(line[record.start(2) :], role)]


class Log(PagedView[Action]):
    filter_example = f"any text in the latest {_SEARCHED:,} entries"

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        empty = partial(self.nothing, "entries", "Retries, cancels, pauses and recoveries are recorded here.")
        self.table = Table("Actions and recoveries", action_grid(self.vitals, 3), lambda entry: entry.id, empty)
        self._source = console.session.output if console.session.worker else None
        self._output = TextPane(self._printed, "Output of this console's worker", at_end=True, id="output")
        self._is_in_output = False
        self._lines: list[str] = []
        self._wrapped: dict[tuple[str, int], list[Line]] = {}

    def compose(self) -> ComposeResult:
        yield from (self.table, self._output) if self._source else (self.table,)

    def read(self, after: Action | None, limit: int) -> list[Action]:
        entries = self.ops.reports.actions(
            limit=_SEARCHED if self.filter_text else limit, before_id=after.id if after else None
        )
        return [entry for entry in entries if self.matches(_in_words(entry))][:limit]

    def _printed(self, width: int) -> list[Line]:
        keys = [(line, width) for line in self._lines if self.matches(line)]
        self._wrapped = {key: self._wrapped.get(key) or wrap(_coloured(key[0]), width) for key in keys}
        return [row for key in keys for row in self._wrapped[key]]

    def move(self, key: str) -> bool:
        return self._output.move(key) if self._is_in_output else super().move(key)

    def _change_pane(self) -> None:
        self._is_in_output = not self._is_in_output
        self._output.frame_role = "accent" if self._is_in_output else "frame"

    def offered_keys(self) -> list[Key]:
        entry = self.table.selected
        keys = [*([undo_key(self.console, entry)] if entry else []), *self.filter_keys()]
        if self._source:
            other = "actions" if self._is_in_output else "output"
            keys.append(Key("tab", f"scroll the {other}", self._change_pane))
        return keys + ([Key("c", "copy", partial(self.console.copy, _in_words(entry)))] if entry else [])

    def prepare(self) -> None:
        if self._source and not (self.console.refresher.is_frozen and self._lines):
            self._lines = self._source.lines()
        super().prepare()
