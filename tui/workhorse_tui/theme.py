"""Colours by role. A state is always shown as a word too, so the console works without colour."""

from functools import cache

from rich.style import Style
from textual.theme import Theme

DARK = Theme("dark", primary="#6cb6ff", background="#12151c", foreground="#d3d9e5", dark=True)
LIGHT = Theme("light", primary="#0757ba", background="#fcfcfd", foreground="#262c38", dark=False)
PLAIN = "ansi-dark"  # This theme of Textual's leaves the background and the 16 colours to the terminal.

# Each role has a dark style, a light one, and a plain one. The plain one does not know the terminal's background, so
# it writes nothing in yellow or cyan, which vanish on white.
_STYLES = {
    "strong": ("bold #f2f5fa", "bold #0b0e14", "bold"),
    "muted": ("#8590a6", "#5a6478", "dim"),
    "frame": ("#3b4458", "#b4bccb", "dim"),
    "title": ("bold #b4bfd6", "bold #3a4458", "bold"),
    "accent": ("#6cb6ff", "#0757ba", "bright_blue"),
    "key": ("bold #6cb6ff", "bold #0757ba", "bold bright_blue"),
    "good": ("#6fcf8f", "#146c33", "green"),
    "warning": ("#f0b95c", "#8a5200", "magenta"),
    "critical": ("#ff7079", "#bb1a2a", "bold bright_red"),
    "notice": ("#b79cf5", "#6b3fc4", "italic"),
    "bold": ("bold", "bold", "bold"),
    "bar": ("on #1d2330", "on #eaedf3", "none"),
    "cursor": ("on #29364f", "on #dbe7fa", "reverse not dim default"),
    "chosen": ("bold #12151c on #6cb6ff", "bold #ffffff on #0757ba", "bold reverse bright_blue"),
    "badge-good": ("bold #6fcf8f on #1d2330", "bold #146c33 on #eaedf3", "bold green"),
    "badge-warning": ("bold #12151c on #f0b95c", "bold #0b0e14 on #f0b95c", "bold reverse magenta"),
    "badge-critical": ("bold #12151c on #ff7079", "bold #ffffff on #bb1a2a", "bold reverse bright_red"),
    "behind": ("not bold #4d566b on #12151c", "not bold #a9b1c0 on #fcfcfd", "not bold not reverse dim default"),
}
_BASES = {theme.name: Style(color=theme.foreground, bgcolor=theme.background) for theme in (DARK, LIGHT)}
_BASES[PLAIN] = Style()

# These roles colour the states of jobs, queues, schedules and workers.
_ROLES = {
    "critical": "failed failing stuck held held_up no_worker late missed damaged dead boot_failed",
    "warning": "expired locked growing not_moving stalled draining retrying reset cancelling",
    "good": "succeeded moving running finished ok",
    "accent": "started throttled at_limit",
    "notice": "paused snoozed",
    "muted": "cancelled idle removed retired later new coming replaced",
}
_ROLE_OF = {state: role for role, states in _ROLES.items() for state in states.split()}


def role_of(state: str) -> str:
    return _ROLE_OF.get(state, "")


@cache
def style_of(roles: str, theme: str, is_colourless: bool) -> Style:
    column = list(_BASES).index(theme)
    style = Style.chain(_BASES[theme], *(Style.parse(_STYLES[role][column]) for role in roles.split()))
    return style.without_color if is_colourless else style
