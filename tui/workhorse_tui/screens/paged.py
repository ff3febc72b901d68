"""A screen whose table pages through a list of any length."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from workhorse_tui.cells import number
from workhorse_tui.interface import Console
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import TableView

T = TypeVar("T")

WINDOW = 200
_HALF = WINDOW // 2
_EDGE = 15  # The window slides when the selection comes this close to its end.
_MOST_SORTED = 1_000


class PagedView(TableView[T]):
    """Its table holds a window of `WINDOW` rows, which slides along the list as the selection moves.

    A sorted table holds the list's first `_MOST_SORTED` rows instead, since no index gives the other orders.
    """

    stride = 1_000  # On the way to the list's end, one read takes this many rows.

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        # Each slide forward adds the last row before the new window.
        self._starts: list[T] = []
        self._offset = 0
        self._is_bound_for_end = False
        self.window = Feed(lambda: self.read(self._starts[-1] if self._starts else None, self._limit), then=self._show)

    def read(self, after: T | None, limit: int) -> Sequence[T]:
        """Reads the rows that follow the row `after`. It runs on another thread."""
        raise NotImplementedError

    def feeds(self) -> list[Feed[Any]]:
        return [self.window, *super().feeds()]

    @property
    def _is_sorted(self) -> bool:
        return self.table.grid.sorted_by is not None

    @property
    def _limit(self) -> int:
        return _MOST_SORTED if self._is_sorted else self.stride if self._is_bound_for_end else WINDOW

    @property
    def rows_wanted(self) -> int:
        """How many of the list's rows it takes to fill the window where it is now."""
        return len(self._starts) * _HALF + self._limit

    @property
    def has_more(self) -> bool:
        return len(self.table.rows) >= (_MOST_SORTED if self._is_sorted else WINDOW)

    @property
    def is_whole(self) -> bool:
        return not self.has_more and not self._starts

    def position(self, total: int | None = None) -> str:
        if self._is_sorted and self.has_more:
            return f"{self.table.index + 1:,} of the first {_MOST_SORTED:,}, sorted"
        known = f"{self._offset + len(self.table.rows):,}{'+' * self.has_more}"
        place = f"{self._offset + self.table.index + 1:,} of {known if total is None else number(total)}"
        return f"reading on to the end, {place}" if self._is_bound_for_end else place

    def rewind(self) -> None:
        self._starts.clear()
        self._is_bound_for_end = False
        super().rewind()

    def sort(self, change: Callable[[], None]) -> None:
        super().sort(change)
        if self._starts:
            self.rewind()
        self._is_bound_for_end = False
        self.window.reread()

    def hold_selection(self) -> None:
        super().hold_selection()
        self._stay_here()

    def _stay_here(self) -> None:
        if self._is_bound_for_end:
            self._is_bound_for_end = False
            self.window.reread()

    def move(self, key: str) -> bool:
        table = self.table
        self._stay_here()
        if key in ("g", "home") and self._starts:
            self.rewind()
        elif not table.move(key):
            return False
        elif self._is_sorted:
            pass
        elif key in ("G", "end") and (self.has_more or not table.is_read):
            self._is_bound_for_end = True
            self.window.reread()
        elif self.window.is_wanted:
            pass  # The window is sliding already.
        elif self.has_more and table.index >= len(table.rows) - _EDGE:
            self._starts.append(table.rows[_HALF - 1])
            self.window.reread()
        elif self._starts and table.index < _EDGE:
            self._starts.pop()
            self.window.reread()
        return True

    def _show(self, rows: Sequence[T]) -> None:
        if self._is_bound_for_end:
            self._stride_over(rows)
        else:
            self.table.show(rows)
        self._offset = len(self._starts) * _HALF
        if self._starts and not rows:
            self.rewind()

    def _stride_over(self, rows: Sequence[T]) -> None:
        """Slides the window to the last of these rows, and reads on if they are not the list's last."""
        self._is_bound_for_end = len(rows) >= self.stride
        while len(rows) >= WINDOW:
            self._starts.append(rows[_HALF - 1])
            rows = rows[_HALF:]
        self.table.show(rows)
        self.table.select(len(rows) - 1)
        if self._is_bound_for_end:
            self.window.reread()
