"""Drawing for a terminal without UTF-8."""

import os
import re
import sys

from rich.cells import cell_len

_STAND_INS = {
    "!": "■",
    "*": "▲●",
    ".": "·┄…▁▂",
    "+": "╭╮╰╯✓",
    "-": "─∞",
    "|": "│",
    "=": "━",
    ":": "▃▄▅",
    "#": "▆▇█",
    "x": "✗",
    "o": "○",
    "^": "↑",
    "v": "↓",
    "<": "←",
    ">": "→",
}
_STAND_IN_FOR = {sign: plain for plain, signs in _STAND_INS.items() for sign in signs}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def has_utf8() -> bool:
    """Goes by the locale's variables, as tmux does. Python sets `LC_CTYPE` by itself where there is no locale."""
    names = ("LC_ALL", "LANG") if sys.flags.utf8_mode else ("LC_ALL", "LC_CTYPE", "LANG")
    locale = next(filter(None, map(os.environ.get, names)), "")
    return "utf8" in locale.lower().replace("-", "")


def in_ascii(text: str) -> str:
    """Returns a text of the same width. A character that has no stand-in becomes a question mark."""
    return _NOT_ASCII.sub(lambda found: _STAND_IN_FOR.get(found[0]) or "?" * cell_len(found[0]), text)
