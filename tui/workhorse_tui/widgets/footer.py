"""The bottom of the screen: the keys that apply, and above them what the console has to say."""

from collections.abc import Sequence

from workhorse_tui.keys import Key, hints
from workhorse_tui.lines import Line, Span, blank, fit, spread, tinted, width_of
from workhorse_tui.widgets.pane import Pane


def key_bar(keys: Sequence[Key], always: Sequence[Key], width: int) -> list[Line]:
    """Draws `keys` on the left and `always` on the right. It drops the last of `keys` if they do not fit."""
    always = always if width_of(hints(always)) < width else always[-2:]
    right, shown = [*hints(always), blank()], list(keys)
    while shown and width_of(hints(shown)) + width_of(right) + 3 > width:
        shown.pop()
    return [tinted(spread([blank(), *hints(shown)], right, width), "bar")]


def _on_bar(line: Line) -> Line:
    """Gives the bar's background to the parts of a line that have none of their own."""
    return [Span(text, f"bar {role}") for text, role in line]


class KeyBar(Pane):
    def click(self, x: int, y: int) -> str | None:
        return next((text for text, role in reversed(self.text_at(x, y)[-3:]) if role == "key bar"), None)


class MessageBar(Pane):
    """Shows a message or the prompt over the view's lower edge, so that nothing has to move for it."""

    def present(self, lines: Sequence[Line]) -> None:
        self.content = [_on_bar(fit(line, self.app.size.width)) for line in lines[1 - self.app.size.height :]]
        self.display = bool(lines)
        if lines:
            self.styles.height = len(self.content)
            self.styles.offset = 0, self.app.size.height - 1 - len(self.content)
            self.paint()
