"""What the console and its screens know of each other. Screens and actions import this, and never `console.py`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from textual.widget import Widget

from workhorse.app import Workhorse
from workhorse.model.errors import WorkhorseError
from workhorse_tui.keys import Key
from workhorse_tui.refresh import Feed, Refresher
from workhorse_tui.session import Session
from workhorse_tui.vitals import Vitals
from workhorse_tui.widgets.dialog import Dialog
from workhorse_tui.widgets.prompt import Prompt

T = TypeVar("T")


class Console(Protocol):
    """What a screen or an action may ask of the console."""

    session: Session
    ops: Workhorse  # This is the session's app. Textual has taken the name `app`.
    vitals: Vitals
    refresher: Refresher
    dialog: Dialog | None  # While a dialog or a prompt is set, it is shown and gets the keys.
    prompt: Prompt | None
    is_quitting: bool
    # An action may remove its own row from the screen. These keys can repeat it for as long as its message shows.
    repeatable: list[Key]

    def open(self, view: "View") -> None:
        """Shows a view in front of the present one, until Esc closes it."""

    def go_to(self, screen: str, row: Hashable = None, match: str = "") -> None:
        """Shows the numbered screen of this name, filtered by `match`, and selects the row with the key `row`."""

    def key_to(self, screen: str, row: Hashable) -> Key:
        """Returns a screen's own number as a key that also selects a row there."""

    def run_key(self, key: Key) -> None:
        """Does what a key does, unless it writes and the console is read-only."""

    def copy(self, text: str) -> None:
        """Copies text to the clipboard or to tmux, and shows it too, since many terminals silently drop the request."""

    def perform(self, work: Callable[[], str]) -> None:
        """Runs an operator's action in the background, and reports the text that it returns, or its error."""

    def in_background(
        self, work: Callable[[], T], then: Callable[[T], object], failed: Callable[[WorkhorseError], object]
    ) -> None:
        """Runs `work` on another thread, and hands its result or error to a callback on the UI's thread."""

    def before_next_key(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """Runs `work` in the background, and holds keys back meanwhile, since `then` may ask what they answer."""

    def report(self, outcome: object, role: str = "good") -> None:
        """Shows how an action ended, and reads everything on screen again."""

    def paint(self) -> None:
        """Brings the screen up to date. The console does so itself after each key and each round of reads."""

    def call_later(self, callback: Callable[[], object]) -> bool:
        """Runs a callback on the UI's thread. No other method may be called from another thread."""


class View(Widget):
    """What fills the space between the header and the key bar: a numbered screen, or a page opened from one."""

    is_numbered = True

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console, self.ops, self.vitals = console, console.ops, console.vitals

    @property
    def is_tall(self) -> bool:
        return self.app.screen.has_class("-tall")

    def feeds(self) -> Sequence[Feed[Any]]:
        """Returns the feeds that the console must keep fresh while this view shows."""
        return []

    def offered_keys(self) -> list[Key]:
        """Returns the keys that apply now. The most useful come first, since a narrow bar drops the last."""
        return []

    def move(self, key: str) -> bool:
        """Moves the selection or scrolls. Returns False if the key does neither."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Takes in what the feeds have read. The console calls this before it paints."""

    def hold_selection(self) -> None:
        """Keeps the cursor with its row. The console calls this before a key acts on that row."""

    def reveal(self, row: Hashable, match: str) -> None:
        """Filters by `match`, and selects the row with this key."""

    def focus_on(self, pane: Widget) -> None:
        """Is called when a pane was clicked."""

    def doubt(self) -> str | None:
        """Says why a key that changes something may not be meant for the selection. The console then refuses it."""
        return None

    def refuse(self, key: str) -> str:
        """Returns the message for an action's key that does not apply now."""
        return f"{key} does nothing here. The keys that apply are below."
