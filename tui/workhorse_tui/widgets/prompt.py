"""Typed text at the bottom of the screen. It needs no focus, so keys that follow `/` at once cannot go astray."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from workhorse_tui.keys import Key, hint
from workhorse_tui.lines import Line, blank, joined, span, spread, tail, width_of, wrap
from workhorse_tui.refresh import Feed

_LONGEST = 500


class Field:
    """One line of text with a cursor."""

    def __init__(self, label: str, text: str = "", example: str = "", longest: int = _LONGEST) -> None:
        self.label, self._example, self._longest = label, example, longest
        self.before, self._after = text, ""

    @property
    def text(self) -> str:
        return (self.before + self._after).strip()

    def insert(self, text: str) -> None:
        self.before = (self.before + " ".join(text.splitlines()))[: self._longest]

    def edit(self, key: str) -> None:
        before, after = self.before, self._after
        self.before, self._after = {
            "backspace": (before[:-1], after),
            "delete": (before, after[1:]),
            "left": (before[:-1], before[-1:] + after),
            "right": (before + after[:1], after[1:]),
            "home": ("", before + after),
            "end": (before + after, ""),
            "ctrl+u": ("", after),
            "ctrl+w": (before[: before.rstrip().rfind(" ") + 1], after),
            "space": (before + " ", after),
        }.get(key, (before, after))
        if len(key) == 1:
            self.insert(key)

    def line(self, width: int, *, has_cursor: bool = True) -> Line:
        label = [span(f" {self.label} ", "key" if has_cursor else "muted")]
        if not has_cursor:
            return [*label, span(self.text[:width])]
        room = width - width_of(label) - 5
        typed = [span(tail(self.before[-width:], room), "strong"), span(self._after[:1] or " ", "chosen")]
        hint = [span(f"{self._example} ", "muted")] if len(self.text) + len(self._example) < room else []
        return spread([*label, *typed, span(self._after[1:width], "strong")], hint, width)


class Prompt:
    """Asks for one line. `accept` raises a `WorkhorseError` to refuse it, and `words` gives what Tab can complete."""

    def __init__(
        self, field: Field, accept: Callable[[str], object], words: Callable[[str], Sequence[str]] | None = None
    ) -> None:
        self.field, self._accept, self._words = field, accept, words
        self.error = ""

    def feeds(self) -> list[Feed[Any]]:
        return []

    def hints(self) -> list[Key]:
        """Returns the keys for the bar, apart from Esc."""
        completes = [hint("tab", "complete")] if self._completions() else []
        return [hint("enter", "apply"), *completes, hint("ctrl-u", "clear")]

    def submit(self) -> None:
        self._accept(self.field.text)

    def insert(self, text: str) -> None:
        self.field.insert(text)

    def edit(self, key: str) -> None:
        self.error = ""
        if key != "tab":
            self.field.edit(key)
        elif fitting := self._completions():
            shared = os.path.commonprefix(fitting)  # noqa: RUF071 - These are words, not paths.
            whole = shared + " " * (len(fitting) == 1 and not shared.endswith(":"))
            self.field.insert(whole.removeprefix(self._last_word))

    @property
    def _last_word(self) -> str:
        return self.field.before.rpartition(" ")[2]

    def _completions(self) -> list[str]:
        begun = self._last_word
        return sorted({word for word in self._words(begun) if word.startswith(begun)}) if self._words else []

    def lines(self, width: int) -> list[Line]:
        return [*wrap([span(f" {self.error}", "critical")], width)[:3] * bool(self.error), *self.body(width)]

    def body(self, width: int) -> list[Line]:
        key_length = self._last_word.find(":") + 1
        offered = joined([span(word[key_length:], "muted")] for word in self._completions()[:width])
        return [*([[blank(3), *offered]] if offered else []), self.field.line(width)]


class Form(Prompt):
    """Asks for several lines, between which Tab moves."""

    def __init__(self, title: Line, fields: Sequence[Field], accept: Callable[..., object], act: str = "go on") -> None:
        super().__init__(fields[0], lambda _: accept(*(field.text for field in fields)))
        self._title, self._fields, self._act = title, fields, act

    def hints(self) -> list[Key]:
        return [hint("enter", self._act), hint("tab", "next field"), hint("ctrl-u", "clear")]

    def edit(self, key: str) -> None:
        if step := {"tab": 1, "down": 1, "shift+tab": -1, "up": -1}.get(key):
            self.field = self._fields[(self._fields.index(self.field) + step) % len(self._fields)]
        else:
            super().edit(key)

    def body(self, width: int) -> list[Line]:
        return [[blank(), *self._title], *(one.line(width, has_cursor=one is self.field) for one in self._fields)]
