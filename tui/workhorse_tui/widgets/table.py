"""A table whose selection stays with its object when the rows change places."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from workhorse_tui.keys import step_of
from workhorse_tui.lines import Line, Span, blank, centered, fit, span, wrap
from workhorse_tui.widgets.grid import Grid
from workhorse_tui.widgets.pane import Pane

T = TypeVar("T")

GUTTER = 2


class Table(Pane, Generic[T]):
    """The cursor rests on the top row, whichever that is, until the operator moves it or acts on its row."""

    has_titles = True

    def __init__(
        self,
        title: str,
        grid: Grid[T],
        identify: Callable[[T], Hashable],
        when_empty: Callable[[], Sequence[Line]],
        *,
        id: str | None = "table",
    ) -> None:
        super().__init__(title=title, id=id)
        self.grid, self.identify, self._when_empty = grid, identify, when_empty
        self.rows: Sequence[T] = []
        self._unsorted: Sequence[T] | None = None
        self.index = 0
        self.has_cursor = True
        self.is_lost = False  # This is set while the chosen object is gone and no other has been chosen.
        self.marks: dict[Hashable, T] = {}
        self._was_moved = self._is_held = False
        self._sought: Hashable = None
        self._top = 0
        self._row_at_line: list[int | None] = []

    @property
    def is_read(self) -> bool:
        return self._unsorted is not None

    @property
    def selected(self) -> T | None:
        return self.rows[self.index] if self.rows and not self.is_lost else None

    @property
    def selected_key(self) -> Hashable:
        return None if self.selected is None else self.identify(self.selected)

    @property
    def targets(self) -> list[T]:
        """Gives the rows that an action applies to: the marked ones, or else the selected one."""
        return list(self.marks.values()) or ([] if self.selected is None else [self.selected])

    def show(self, given: Sequence[T] | None) -> None:
        """Takes new rows. None stands for rows that have not been read yet."""
        if given is None or given is self._unsorted:
            return
        rows = self.grid.sorted(given)
        places = {self.identify(row): n for n, row in enumerate(rows)}
        place = places.get(self.selected_key)
        if place is not None and (self._was_moved or self._is_held):
            # At the very top, new rows come into view. Further down, the view stays with the selection.
            self._top = self._top and max(self._top + place - self.index, 0)
            self.index = place
        else:
            self._lose_selection(len(rows))
        self.marks = {key: rows[places[key]] if key in places else row for key, row in self.marks.items()}
        self.rows, self._unsorted = rows, given
        if self._sought in places:
            self.select(places[self._sought])

    def _lose_selection(self, rows_left: int) -> None:
        """Places the cursor when it has no row to stay with."""
        self.is_lost, self._is_held = self._was_moved and bool(self.rows and rows_left), False
        self.index = max(min(self.index, rows_left - 1), 0) if self._was_moved else 0

    def clear(self) -> None:
        self.rows, self.marks, self._unsorted, self._sought = [], {}, None, None
        self.index = self._top = 0
        self.is_lost = self._was_moved = self._is_held = False

    def hold(self) -> None:
        """Keeps the cursor with its row for as long as that lasts, so that a second key acts on the same one."""
        self._is_held = True

    def select(self, index: int) -> None:
        self.index = max(min(index, len(self.rows) - 1), 0)
        self.is_lost, self._was_moved, self._sought = False, True, None

    def seek(self, key: Hashable) -> None:
        """Selects the row with this key once it has been read."""
        self._sought = key

    def move(self, key: str) -> bool:
        step = step_of(key, max(self.size.height - 4, 1), len(self.rows))
        if step is not None:
            # The next row down has moved into a vanished row's place, so "down" only selects it.
            self.select(self.index + step - (self.is_lost and step == 1))
        return step is not None

    def click(self, x: int, y: int) -> str | None:
        index = self._row_at_line[y - 1] if 0 < y <= len(self._row_at_line) else None
        if index is None:
            return None
        was_selected = self.has_cursor and index == self.index and not self.is_lost
        self.select(index)
        return "enter" if was_selected else None

    def toggle_mark(self) -> None:
        if self.selected is not None:
            if self.marks.pop(self.selected_key, None) is None:
                self.marks[self.selected_key] = self.selected
            self.move("down")

    def lines_wanted(self, width: int, most: int) -> int:
        """Returns how many lines, up to `most`, the rows need in a pane of this width. The frame is not counted."""
        if not self.rows:
            return sum(len(wrap(line, width - 4)) for line in self._when_empty()) if self.is_read else 1
        if len(self.rows) >= most:
            return most
        return min(self.has_titles + sum(map(len, self._lay_out(self.rows, width - 4 - GUTTER)[1])), most)

    def _lay_out(self, rows: Sequence[T], width: int) -> tuple[Line, list[list[Line]]]:
        return self.grid.lay_out(rows, width)

    def draw(self, width: int, height: int) -> list[Line]:
        self.foot = [span("The selected row is gone. Choose another with j or k.", "muted")] * self.is_lost, []
        self._row_at_line = [None] * self.has_titles
        if not self.rows:
            return centered(self._when_empty() if self.is_read else [[span("Reading…", "muted")]], width, height)
        room, gutter = max(height - self.has_titles, 1), GUTTER * self.has_cursor
        top = max(min(self._top, self.index, len(self.rows) - room), self.index - room + 1, 0)
        head, body = self._lay_out(self.rows[top : top + room], width - gutter)
        while top < self.index and sum(map(len, body[: self.index - top + 1])) > room:
            top, body = top + 1, body[1:]
        self._top = top
        lines = [[blank(gutter), *head]] if self.has_titles else []
        for index, row in enumerate(body, top):
            lines += self._decorated(index, row, width) if self.has_cursor else row
            self._row_at_line += [index] * len(row)
        del self._row_at_line[height:]
        return lines[:height]

    def _decorated(self, index: int, row: list[Line], width: int) -> list[Line]:
        is_selected = index == self.index and not self.is_lost
        is_marked = bool(self.marks) and self.identify(self.rows[index]) in self.marks
        gutter = [Span(">" if is_selected else " ", "key"), Span("*" if is_marked else " ", "warning bold")]
        lines = [[*([blank(GUTTER)] if n else gutter), *line] for n, line in enumerate(row)]
        return [_highlighted(fit(line, width)) for line in lines] if is_selected else lines

    def sort_again(self) -> None:
        """Applies the grid's new order, and puts the cursor back on top."""
        given, marks = self._unsorted, self.marks
        self.clear()
        self.marks = marks
        self.show(given)


def _highlighted(line: Line) -> Line:
    return [Span(text, role if role == "chosen" else f"{role} cursor") for text, role in line]
