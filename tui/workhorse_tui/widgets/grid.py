"""Records in columns that fit the width."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from workhorse_tui.lines import Line, blank, fit, joined, span, width_of, wrap

T = TypeVar("T")

_WIDEST_GAP = 3


@dataclass(frozen=True, eq=False)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], Line]
    right: bool = False
    elastic: bool = False  # Such columns shrink in a narrow grid, and the last one fills a wide grid.
    most_lines: int = 1
    from_width: int = 0  # A grid that is narrower than this leaves the column out.
    is_wanted: Callable[[], bool] = lambda: True
    order: Callable[[T], Any] | None = None  # This gives the value to sort by. A column without it cannot be sorted.


class Grid(Generic[T]):
    def __init__(self, *columns: Column[T]) -> None:
        self._columns = columns
        # Columns only grow, so that they do not jump as rows come and go.
        self._wanted = {column: len(column.title) for column in columns}
        self._shown = list(columns)
        self.sorted_by: Column[T] | None = None
        self._is_descending = False

    @property
    def can_sort(self) -> bool:
        return any(column.order for column in self._columns)

    def sort_by_next(self) -> None:
        """Turns to the next column that shows, and after the last one to the usual order. Figures start high."""
        turns = [None, *(column for column in self._shown if column.order), None]
        self.sorted_by = turns[turns.index(self.sorted_by) + 1] if self.sorted_by in turns else None
        self._is_descending = bool(self.sorted_by and self.sorted_by.right)

    def reverse(self) -> None:
        self._is_descending = not self._is_descending

    def sorted(self, rows: Sequence[T]) -> Sequence[T]:
        """Returns the rows in the chosen order. Those that have no value come last."""
        if not (order := self.sorted_by and self.sorted_by.order):
            return rows
        known = sorted((row for row in rows if order(row) is not None), key=order, reverse=self._is_descending)
        return [*known, *(row for row in rows if order(row) is None)]

    def _title(self, column: Column[T]) -> Line:
        if column is self.sorted_by:
            return [span(column.title + "↑↓"[self._is_descending], "accent")]
        return [span(column.title, "muted")]

    def lay_out(
        self, rows: Sequence[T], width: int, most_lines: Callable[[T], int] = lambda row: sys.maxsize
    ) -> tuple[Line, list[list[Line]]]:
        """Returns the line of titles, and the lines of each row. A row may be allowed fewer than its columns are."""
        columns = self._shown = [
            column for column in self._columns if width >= column.from_width and column.is_wanted()
        ]
        cells = [[column.cell(row) for column in columns] for row in rows]
        titles = [self._title(column) for column in columns]
        for n, column in enumerate(columns):
            self._wanted[column] = max([self._wanted[column], *(width_of(row[n]) for row in (titles, *cells))])
        widths, gap = self._share(columns, width)
        body = [_row(columns, widths, its, gap, most_lines(row)) for row, its in zip(rows, cells, strict=True)]
        return _row(columns, widths, titles, gap, 1)[0], body

    def _share(self, columns: list[Column[T]], width: int) -> tuple[list[int], int]:
        widths, gaps = {column: self._wanted[column] for column in columns}, len(columns) - 1
        gap = min(max((width - sum(widths.values())) // max(gaps, 1), 1 if width < 60 else 2), _WIDEST_GAP)
        elastic = [column for column in columns if column.elastic]
        room = width - gap * gaps - sum(widths[column] for column in columns if not column.elastic)
        for n, column in enumerate(sorted(elastic, key=widths.__getitem__)):
            widths[column] = max(min(widths[column], room // (len(elastic) - n)), 1)
            room -= widths[column]
        if elastic:
            widths[elastic[-1]] += max(room, 0)
        return list(widths.values()), gap


def _row(columns: list[Column[T]], widths: list[int], cells: list[Line], gap: int, most_lines: int) -> list[Line]:
    stacks = [_stack(*parts, most_lines) for parts in zip(columns, widths, cells, strict=True)]
    return [
        joined(
            (stack[y] if y < len(stack) else [blank(width)] for stack, width in zip(stacks, widths, strict=True)), gap
        )
        for y in range(max(map(len, stacks)))
    ]


def _stack(column: Column[T], width: int, cell: Line, most_lines: int) -> list[Line]:
    most = min(column.most_lines, most_lines)
    lines = wrap(cell, width) if most > 1 else [cell]
    if len(lines) > most:
        lines[most - 1 :] = [[*lines[most - 1], *lines[most]]]
    return [fit(line, width, right=column.right) or [blank(0)] for line in lines]
