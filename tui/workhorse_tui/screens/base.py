"""The kinds of view that screens are built on: a text and a table. `paged.py` adds one for long lists."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from textual.app import ComposeResult
from textual.widget import Widget

from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse_tui.interface import Console, View
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, cut, joined, span
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.columns import job_grid
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.prompt import Field, Prompt
from workhorse_tui.widgets.table import Table
from workhorse_tui.widgets.text_pane import TextPane

T = TypeVar("T")

_MOST_BELOW = 40
HEADER_AND_KEYS = 4
FRAME = 2


class Row(Widget):
    """Panes side by side."""


class TextView(View):
    """A page of text that scrolls."""

    title: str

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._pane = TextPane(self.text, self.title)

    def compose(self) -> ComposeResult:
        yield self._pane

    def move(self, key: str) -> bool:
        return self._pane.move(key)

    def text(self, width: int) -> list[Line]:
        raise NotImplementedError


class TableView(View, Generic[T]):
    """A screen around one table, and perhaps the jobs of its selected row below it."""

    table: Table[T]
    below: "JobsBelow | None" = None
    filter_example = "any part of a name"
    filter_text = ""
    title_tells_filter = False

    def compose(self) -> ComposeResult:
        yield from (self.table, self.below) if self.below else (self.table,)

    def feeds(self) -> list[Feed[Any]]:
        return [self.below.jobs.feed] if self.below else []

    def move(self, key: str) -> bool:
        return self.table.move(key)

    def hold_selection(self) -> None:
        self.table.hold()

    def reveal(self, row: Hashable, match: str) -> None:
        self.set_filter(match)
        self.table.seek(row)

    def refuse(self, key: str) -> str:
        if not self.table.is_lost:
            return super().refuse(key)
        self.table.is_lost = False
        return "What you had selected is gone, so nothing was done. Check the new selection."

    def filter_keys(self) -> list[Key]:
        """Returns the keys that filter and sort."""

        def ask() -> None:
            field = Field("/", self.filter_text + " " * bool(self.filter_text), self.filter_example)
            self.console.prompt = Prompt(field, self.set_filter, self.complete)

        undo = [Key("esc", "unmark", self.table.marks.clear)] if self.table.marks else []
        if not undo and self.filter_text and self.is_numbered:
            undo = [Key("esc", "clear" if self.table.is_read else "stop searching", lambda: self.set_filter(""))]
        grid = self.table.grid
        sorts = [Key("o", "sort", lambda: self.sort(grid.sort_by_next))] if grid.can_sort else []
        sorts += [Key("O", "reverse", lambda: self.sort(grid.reverse))] if grid.sorted_by else []
        return [Key("/", "filter", ask), *undo, *sorts]

    def sort(self, change: Callable[[], None]) -> None:
        change()
        self.table.sort_again()

    def complete(self, begun: str) -> Sequence[str]:
        """Returns the words that Tab may complete in the filter."""
        return []

    def set_filter(self, text: str) -> None:
        self.filter_text = text
        self.rewind()

    def rewind(self) -> None:
        """Empties the table, and reads it again from its top."""
        self.table.clear()
        for feed in self.feeds():
            feed.restart()

    def matches(self, *texts: object) -> bool:
        return self.filter_text.lower() in " ".join(map(str, texts)).lower()

    def position(self) -> str:
        return f"{self.table.index + 1:,} of {len(self.table.rows):,}"

    def prepare(self) -> None:
        marks = [span(f"{len(self.table.marks):,} marked", "warning")] if self.table.marks else []
        text = "" if self.title_tells_filter else cut(self.filter_text, self.app.size.width // 3)
        narrowed = [span(f"/{text}", "accent")] if text else []
        self.table.note = joined([marks, narrowed, [span(self.position(), "muted")] if self.table.rows else []])
        if self.below:
            self.below.show(self.below.jobs.feed.value)
            self.share_height(self.below, self.below.lines_wanted(self.app.size.width, _MOST_BELOW))

    def share_height(self, below: Pane, wanted: int, taken: int = 0) -> None:
        """Gives the table and the pane below it the lines that they need. When short, the table gets two thirds."""
        width, height = self.app.size
        room = max(height - HEADER_AND_KEYS - taken - 2 * FRAME, 2)
        above = self.table.lines_wanted(width, room - min(wanted, max(room // 3, 1)))
        self.table.styles.height, below.styles.height = above + FRAME, min(wanted, room - above) + FRAME

    def nothing(self, what: str, advice: str) -> list[Line]:
        if self.filter_text:
            return [[span(f"No {what} match ", "muted"), span(self.filter_text, "accent")]]
        return [[span(f"No {what}.", "strong")], [span(advice, "muted")]]


class SelectionFeed(Generic[T]):
    """A feed about a table's selected row, which starts afresh when another row is selected."""

    def __init__(self, table: Table[Any], read: Callable[[Any], T]) -> None:
        self._table, self._key = table, table.selected_key
        self._feed = Feed(lambda: None if (row := table.selected) is None else read(row))

    @property
    def feed(self) -> Feed[T | None]:
        if self._key != self._table.selected_key:
            self._key = self._table.selected_key
            self._feed.restart()
        return self._feed


def cut_note(rows: Sequence[object], limit: int) -> Line:
    """For the frame of a list that was read with this limit."""
    return [span(f"only the first {limit}", "muted")] * (len(rows) >= limit)


class JobsBelow(Table[Job]):
    """The first jobs of the row that is selected in the table above."""

    def __init__(self, view: TableView[Any], title: str, where: Callable[[Any], JobFilter]) -> None:
        self.jobs = SelectionFeed(view.table, lambda row: view.ops.jobs.list(where(row), limit=_MOST_BELOW))
        grid = job_grid(view.vitals, self.jobs.feed)
        super().__init__(title, grid, lambda job: job.id, lambda: [[span("None", "muted")]], id="below")
        self.has_cursor, self._above = False, view.table

    def show(self, given: Sequence[Job] | None) -> None:
        if given is None:
            self.clear()
        super().show([] if self._above.selected is None else given)
        self.note = cut_note(self.rows, _MOST_BELOW)

    def click(self, x: int, y: int) -> None:
        return None
