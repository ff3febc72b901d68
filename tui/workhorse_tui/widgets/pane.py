"""A rectangle of lines that sends the terminal only what has changed."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from workhorse_tui.lines import Line, Span, blank, fit, span, tinted, width_of
from workhorse_tui.theme import style_of

Draw = Callable[[int, int], Sequence[Line]]


class Pane(Widget):
    """The base of all widgets.

    It is given a `draw` function, or overrides that method, and repaints what changed. With a `title` it has a frame.
    It draws that itself, since Textual repaints a whole widget for a new border title.
    """

    ALLOW_SELECT = False

    def __init__(self, draw: Draw | None = None, title: str | None = None, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._draw = draw
        self.title = title
        self.content: Sequence[Line] = ()  # A pane without a `draw` function shows these lines.
        self.note: Line = []  # This shows at the right end of the frame's top.
        self.foot: tuple[Line, Line] = [], []  # These show at the two ends of the frame's bottom.
        self.frame_role = "frame"
        self.is_behind = False  # The pane is dimmed while it is behind a dialog.
        self.is_stale = False  # Nothing in it is green while the data is stale.
        self._lines: list[Line] = []
        self._lines_width = 0

    def draw(self, width: int, height: int) -> Sequence[Line]:
        return self._draw(width, height) if self._draw else self.content

    def click(self, x: int, y: int) -> str | None:
        """Takes a click at this cell of the pane, and returns the key that it stands for, if any."""
        return None

    def text_at(self, x: int, y: int) -> Line:
        """Returns the spans of line `y`, up to the one that covers column `x`."""
        line = self._lines[y] if y < len(self._lines) else []
        return [one for n, one in enumerate(line) if width_of(line[:n]) <= x]

    def paint(self) -> None:
        old, new = self._lines, self._compose_lines()
        self._lines = new
        if changed := [_changed(y, *pair) for y, pair in enumerate(zip_longest(old, new)) if pair[0] != pair[1]]:
            self.refresh(*changed)

    def render_lines(self, crop: Region) -> list[Strip]:
        # A new size is noticed here, since the Resize event comes a frame too late.
        if (self._lines_width, len(self._lines)) != self.size:
            self._lines = self._compose_lines()
        theme, is_colourless = self.app.theme, self.app.no_color
        strips = []
        for line in self._lines[crop.y : crop.bottom]:
            segments = [Segment(text, style_of(role, theme, is_colourless)) for text, role in line if text]
            strips.append(Strip(segments, self._lines_width).crop(crop.x, crop.right))
        return strips

    def _compose_lines(self) -> list[Line]:
        width, height = self.size
        self._lines_width = width
        if self.title is None or width < 8 or height < 2:
            lines = _filled(self.draw(width, height) if self.title is None and width else [], width, height)
        else:
            lines = self._framed(_filled(self.draw(width - 4, height - 2), width - 4, height - 2), width)
        if self.is_stale:
            lines = [[Span(text, role.replace("good", "muted")) for text, role in line] for line in lines]
        return [tinted(line, "behind") for line in lines] if self.is_behind else lines

    def _framed(self, inside: list[Line], width: int) -> list[Line]:
        role = self.frame_role
        title = [span(self.title, "title" if role == "frame" else f"{role} bold")]
        left, right = Span("│ ", role), Span(" │", role)
        top, bottom = _edge("╭╮", title, self.note, width, role), _edge("╰╯", *self.foot, width, role)
        return [top, *([left, *line, right] for line in inside), bottom]


def _edge(corners: str, start: Line, end: Line, width: int, role: str) -> Line:
    start = [blank(), *fit(start, min(width_of(start), width - 6)), blank()] if start else []
    room = width - 4 - width_of(start)
    end = [blank(), *end, blank()] if end and width_of(end) + 2 <= room else []
    rule = Span("─" * (room - width_of(end)), role)
    return [Span(f"{corners[0]}─", role), *start, rule, *end, Span(f"─{corners[1]}", role)]


def _filled(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    return [fit(lines[y] if y < len(lines) else [], width) for y in range(height)]


def _changed(y: int, old: Line | None, new: Line | None) -> Region:
    """Returns the part of line `y` to repaint: from its start to the last span that differs."""
    old, new = old or [], new or []
    end = width_of(new)
    for before, after in zip(reversed(old), reversed(new), strict=False):
        if before != after:
            break
        end -= width_of([after])
    return Region(0, y, end or width_of(new), 1)
