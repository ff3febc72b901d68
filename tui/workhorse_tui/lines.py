"""Lines of styled text. All that the console shows passes through `harmless`, and none of it is read as markup."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from rich.cells import cell_len, chop_cells, set_cell_size

from workhorse.model.text import printable, without_url_passwords


class Span(NamedTuple):
    text: str
    role: str  # This names styles in `theme.py`, separated by blanks.


Line: TypeAlias = list[Span]

_WORDS = re.compile(r" +|[^ ]+")


def harmless(value: object, *, multiline: bool = False) -> str:
    """Returns a value as text that cannot control the terminal and shows no URL's password."""
    text = printable(value, multiline=multiline)
    return without_url_passwords(text)


def span(value: object, role: str = "") -> Span:
    return Span(harmless(value), role)


def blank(width: int = 1) -> Span:
    return Span(" " * width, "")


def width_of(line: Iterable[Span]) -> int:
    return sum(len(text) if text.isascii() else cell_len(text) for text, _ in line)


def tinted(line: Line, role: str) -> Line:
    return [Span(text, f"{own} {role}") for text, own in line]


def joined(parts: Iterable[Line], gap: int = 2) -> Line:
    return [one for part in parts if part for one in (blank(gap), *part)][1:]


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Pads a line, or cuts it with an ellipsis, to exactly `width` cells."""
    spare = width - width_of(line)
    if spare >= 0:
        return line if not spare else [blank(spare), *line] if right else [*line, blank(spare)]
    kept: Line = []
    for text, role in line if width > 0 else ():
        if (size := cell_len(text)) >= width:
            return [*kept, Span(set_cell_size(text, width - 1) + "…", role)]
        kept.append(Span(text, role))
        width -= size
    return kept


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: max(most - 1, 0)]}…"


def tail(text: str, width: int) -> str:
    """Cuts a text to `width` from the left, for a path or typed text whose end matters most."""
    if cell_len(text) <= width:
        return text
    return "…" + set_cell_size(text[::-1], max(width - 1, 0))[::-1]


def spread(left: Line, right: Line, width: int) -> Line:
    """Puts two lines at the two edges of one. The left one is cut if they do not fit."""
    return [*fit(left, width - width_of(right)), *right]


def centered(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    rows = [[blank((width - width_of(row)) // 2), *row] for line in lines for row in wrap(line, width)]
    return [*([] for _ in range((height - len(rows)) // 2)), *rows]


def wrap(line: Line, width: int) -> list[Line]:
    """Breaks a line into rows of at most `width` cells, between words where that is possible."""
    if width_of(line) <= width or width < 2:
        return [line]
    rows: list[Line] = [[]]
    room = width
    for text, role in line:
        for word in _WORDS.findall(text):
            for piece in chop_cells(word, width) if cell_len(word) > width else (word,):
                size = cell_len(piece)
                if size > room and piece[0] == " ":
                    room = 0
                    continue
                if size > room:
                    rows.append([])
                    room = width
                row, room = rows[-1], room - size
                row.append(Span(row.pop().text + piece if row and row[-1].role == role else piece, role))
    return rows


@lru_cache(maxsize=64)
def paragraphs(text: str, role: str, width: int) -> Sequence[Line]:
    """Wraps a text of many lines. The result is cached, since a log or a traceback is long and seldom changes."""
    lines = harmless(text.rstrip(), multiline=True).split("\n")
    return [row for line in lines for row in wrap([Span(line, role)], width)]


def labelled(label: str, value: Line, width: int, indent: int = 11, role: str = "muted") -> list[Line]:
    """Puts a label beside a value, which wraps in its own column."""
    rows = wrap(value, width - indent)
    return [[*fit([span("" if n else label, role)], indent), *row] for n, row in enumerate(rows)]


def fact_lines(facts: Mapping[str, Span | None], width: int) -> list[Line]:
    """Lists each value beside its label, and leaves out those that are None."""
    return [row for label, value in facts.items() if value for row in labelled(label, [value], width)]


def heading(title: str, width: int, *notes: Span) -> Line:
    start = [*joined([[span(title, "title")], list(notes)]), blank()]
    return [*start, Span("─" * (width - width_of(start)), "frame")]
