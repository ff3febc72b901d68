"""The Textual application: it holds the screens, hands them keys, and runs their work off the UI's thread."""

import math
import sys
import threading
import time
from collections.abc import Callable, Hashable
from datetime import UTC
from functools import partial
from typing import Any

import rich.console
from textual import events
from textual.app import App, ComposeResult
from textual.driver import Driver

from workhorse.model.errors import WorkhorseError
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse_tui import refresh, tmux
from workhorse_tui.interface import View
from workhorse_tui.keys import Key, find, hint
from workhorse_tui.lines import Line, blank, harmless, paragraphs, span, wrap
from workhorse_tui.screens.help import ROW_KEYS
from workhorse_tui.screens.navigation import Navigation
from workhorse_tui.screens.palette import Palette
from workhorse_tui.session import ABANDONED, Session
from workhorse_tui.theme import DARK, LIGHT, PLAIN
from workhorse_tui.widgets.dialog import Dialog, DialogBox
from workhorse_tui.widgets.footer import KeyBar, MessageBar, key_bar
from workhorse_tui.widgets.header import Header
from workhorse_tui.widgets.pane import Pane
from workhorse_tui.widgets.prompt import Prompt

_MESSAGE_SECONDS = 8.0
_MOST_JOBS_NAMED = 10


class ConsoleApp(App[None], inherit_bindings=False):
    """Implements `interface.Console`. It handles all keys itself, since Textual's bindings let `y` overtake `r`."""

    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, session: Session, driver: type[Driver] | None = None) -> None:
        super().__init__(driver_class=driver)
        # Textual would replace these streams with its own, which drop what jobs print and have no `buffer`.
        self._capture_stdout, self._capture_stderr = sys.stdout, sys.stderr  # type: ignore[assignment]
        # Textual's crash report shows local variables, and with them the password. `run.py` prints `crash` instead.
        self.error_console = rich.console.Console(quiet=True)
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (150, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (40, "-tall")]
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        has_many_colours = self.console.color_system in ("256", "truecolor") and not self.no_color
        self.theme = (LIGHT if session.is_light else DARK).name if has_many_colours else PLAIN

        self.session, self.ops, self.vitals = session, session.app, session.vitals
        self.refresher = refresh.Refresher(self._feeds, self.in_background, self.paint)
        self.dialog: Dialog | None = None
        self.prompt: Prompt | None = None
        self.is_quitting = False
        self.repeatable: list[Key] = []
        self.crash: Exception | None = None
        self._message: tuple[list[Line], float] = ([], 0)
        self._held_keys: list[str] | None = None  # Keys that wait for the work of `before_next_key` to end.
        self._navigation = Navigation(self)
        self._header = Header(session, self.refresher, self._navigation.names)
        self._key_bar = KeyBar(self._draw_keys, id="keys")
        self._message_bar, self._dialog_box = MessageBar(), DialogBox()

    def compose(self) -> ComposeResult:
        yield from (self._header, self._navigation.body, self._key_bar, self._message_bar, self._dialog_box)

    def on_mount(self) -> None:
        self.set_interval(refresh.TICK, self.refresher.tick)
        self.refresher.tick()

    def on_resize(self) -> None:
        self.call_after_refresh(self.paint)

    def _handle_exception(self, error: Exception) -> None:
        self.crash = self.crash or error
        super()._handle_exception(error)

    def panic(self, *renderables: Any) -> None:
        self.crash = self.crash or RuntimeError("the terminal could not be read")
        super().panic()

    @property
    def view(self) -> View:
        return self._navigation.view

    def _feeds(self) -> list[refresh.Feed[Any]]:
        return [*self.vitals.feeds, *(self.prompt.feeds() if self.prompt else ()), *self.view.feeds()]

    def quit(self) -> None:
        """Closes the console, once its own worker has finished the jobs that it runs."""
        worker, was_quitting = self.session.worker, self.is_quitting
        self.is_quitting, self.prompt = True, None
        if worker is None:
            self.exit()
        elif not was_quitting:
            worker.request_stop()
            abandon = partial(self.exit, return_code=ABANDONED)
            keys = [Key("K", "quit now and abandon them", abandon)]
            self.dialog = Dialog("Finishing, then quitting", self._running_job_lines, keys, dismissal=None)
            self.in_background(self.session.drain, lambda done: self.exit() if done else abandon(), lambda _: abandon())

    def _running_job_lines(self) -> list[Line]:
        jobs, now = self.session.worker.running_jobs if self.session.worker else [], time.monotonic()
        listed = [
            [span(f"#{job.id} {job.name}", "strong"), span(f"  running {brief(now - job.began_at)}", "muted")]
            for job in jobs[:_MOST_JOBS_NAMED]
        ]
        return [[span(f"No new job is taken. Waiting for {counted(len(jobs), 'running job')}.")], [], *listed]

    # --- The interface

    def open(self, view: View) -> None:
        self._navigation.open(view)

    def go_to(self, screen: str, row: Hashable = None, match: str = "") -> None:
        self._navigation.go_to(screen, row, match)

    def key_to(self, screen: str, row: Hashable) -> Key:
        return Key(self._navigation.key_of(screen), screen, partial(self.go_to, screen, row))

    def _say(self, text: object, role: str) -> None:
        self._message = [[span(text, role)]], time.monotonic() + _MESSAGE_SECONDS

    def copy(self, text: str) -> None:
        text = harmless(text, multiline=True)
        self.copy_to_clipboard(text)
        self.before_next_key(partial(tmux.set_buffer, text), partial(self._show_copied, text))

    def _show_copied(self, text: str, is_in_tmux: bool) -> None:
        where = "tmux's buffer" if is_in_tmux else "the clipboard, if your terminal allows that"
        lines = [[span(f"Copied to {where}:", "muted")], *paragraphs(text, "", self.size.width - 2)]
        self._message = lines, math.inf  # It stays until the next key, so that it can be selected by hand.

    def in_background(
        self, work: Callable[[], Any], then: Callable[[Any], object], failed: Callable[[WorkhorseError], object]
    ) -> None:
        # The thread is a daemon, so that a database that hangs cannot keep the console from ending.
        def run() -> None:
            try:
                outcome: Callable[[], object] = partial(then, work())
            except WorkhorseError as error:
                outcome = partial(failed, error)
            except Exception as error:
                outcome = partial(self._handle_exception, error)
            self.call_later(outcome)

        threading.Thread(target=run, name="console-work", daemon=True).start()

    def perform(self, work: Callable[[], str]) -> None:
        self._say("Working…", "muted")
        self.in_background(work, self.report, partial(self.report, role="critical"))

    def before_next_key(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        def go_on(conclude: Callable[[Any], object], outcome: object) -> None:
            if self._held_keys is held:
                self._held_keys, self._message = None, ([], 0)
                conclude(outcome)
                self._take_keys(*held)

        def fail(error: WorkhorseError) -> None:
            held.clear()  # Those keys were meant for a question that did not come.
            self.report(error, "critical")

        held: list[str] = []
        self._held_keys = held
        self._say("Working… Esc stops waiting.", "muted")
        self.in_background(work, partial(go_on, then), partial(go_on, fail))

    def report(self, outcome: object, role: str = "good") -> None:
        self._say(outcome, role)
        self.refresher.reread_all()
        self.refresher.read_next()
        self.paint()

    def paint(self) -> None:
        if self.return_code is not None:  # The UI is closing, and its widgets may be gone.
            return
        self.view.prepare()
        is_stale = self.refresher.trouble is not None
        for pane in self.view.query(Pane):
            pane.is_behind, pane.is_stale = self.dialog is not None, is_stale
            pane.paint()
        self._header.current_tab = self._navigation.number
        self._header.paint()
        self._key_bar.paint()
        self._message_bar.present(self._message_lines())
        self._dialog_box.present(self.dialog)

    # --- Keys

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            is_character = event.is_printable and event.character != " "
            self._take_keys(event.character if is_character and event.character else event.key.replace("escape", "esc"))
        elif isinstance(event, events.MouseEvent):
            if not (self.dialog or self.prompt):
                self._use_mouse(event)
        elif isinstance(event, events.Paste):
            if self.prompt:  # Anywhere else, pasted text must not act as keys.
                self.prompt.insert(event.text)
                self.paint()
        else:
            await super().on_event(event)

    def _use_mouse(self, event: events.MouseEvent) -> None:
        if isinstance(event, events.MouseScrollUp | events.MouseScrollDown):
            self._take_keys("up" if isinstance(event, events.MouseScrollUp) else "down")
        elif isinstance(event, events.MouseDown) and self.screen.region.contains(event.x, event.y):
            pane, region = self.get_widget_at(event.x, event.y)
            key = pane.click(event.x - region.x, event.y - region.y) if isinstance(pane, Pane) else None
            self.view.focus_on(pane)
            self._take_keys(*filter(None, [key]))

    def _take_keys(self, *names: str) -> None:
        for name in names:
            if self._held_keys is None or name in ("esc", "ctrl+c"):
                self._held_keys = None
                self._press(name)
            else:
                self._held_keys.append(name)
        self.refresher.read_next()
        self.paint()

    def _press(self, name: str) -> None:
        repeatable = self.repeatable if time.monotonic() < self._message[1] else []
        self._message, self.repeatable = ([], 0), self.repeatable if self.dialog else []
        if name == "ctrl+c" or (name == "q" and not self.prompt):
            self.quit()
        elif self.dialog:
            if key := find(name, self.dialog.all_keys):
                self.dialog = None
                key.run()
        elif self.prompt:
            self._type(self.prompt, name)
        elif key := find(name, repeatable):
            self.run_key(key)
        elif key := find(name, self.offered_keys()):
            if key.writes and (doubt := self.view.doubt()):
                self._say(doubt, "warning")
            else:
                self.run_key(key)
        elif not self.view.move(name) and name in ROW_KEYS:
            self._say(self.view.refuse(name), "warning")

    def offered_keys(self) -> list[Key]:
        """Returns all that the operator can do now. The view's keys come first, so they win over the general ones."""
        return [*self.view.offered_keys(), *self._general_keys()]

    def run_key(self, key: Key) -> None:
        if key.writes and self.session.read_only:
            self._say("This console is read-only.", "warning")
        else:
            if key.writes or key.name == "enter":
                self.view.hold_selection()
            key.run()

    def _type(self, prompt: Prompt, name: str) -> None:
        if name not in ("enter", "esc"):
            return prompt.edit(name)
        self.prompt = None
        try:
            if name == "enter":
                prompt.submit()
        except WorkhorseError as error:
            self.prompt, prompt.error = prompt, str(error)

    def _general_keys(self) -> list[Key]:
        is_frozen = self.refresher.is_frozen
        return [
            *self._navigation.keys(),
            Key("f", "unfreeze" if is_frozen else "freeze", self._toggle_freeze, in_bar=is_frozen),
            Key("z", "local time" if self.vitals.zone else "UTC", self._toggle_zone, in_bar=False),
            Key(":", "more", self._open_palette),
            Key("?", "help", self._navigation.toggle_help),
            Key("q", "quit", self.quit),
        ]

    def _open_palette(self) -> None:
        self.view.hold_selection()
        other = DARK if self.theme == LIGHT.name else LIGHT
        themes = [Key("", f"{other.name} theme", partial(setattr, self, "theme", other.name))] * (self.theme != PLAIN)
        self.prompt = Palette(self, [key for key in (*self.offered_keys(), *themes) if key.name != ":"])

    def _toggle_zone(self) -> None:
        self.vitals.zone = None if self.vitals.zone else UTC
        self._say(f"Times are in {self.vitals.zone_name}.", "")

    def _toggle_freeze(self) -> None:
        self.refresher.is_frozen = not self.refresher.is_frozen
        if not self.refresher.is_frozen:
            self.refresher.reread_all()

    # --- The bottom lines

    def _draw_keys(self, width: int, height: int) -> list[Line]:
        if self.dialog:
            return key_bar(self.dialog.all_keys, [], width)
        if self.prompt:
            return key_bar([*self.prompt.hints(), hint("esc", "go back")], [], width)
        keys = [key for key in self.view.offered_keys() if not (key.writes and self.session.read_only)]
        return key_bar(keys, [key for key in self._general_keys() if not find(key.name, keys)], width)

    def _message_lines(self) -> list[Line]:
        lines, until = self._message
        if self.prompt:
            return self.prompt.lines(self.size.width)
        if time.monotonic() > until:
            trouble = self.refresher.trouble
            lines = [[span("Showing the last data and trying again: ", "critical"), span(trouble)]] if trouble else []
        rows = [row for line in lines for row in wrap(line, self.size.width - 2)[:4]]
        if len(rows) > (most := max(self.size.height - 2, 2)):
            rows[most - 1 :] = [[span(f"and {len(rows) - most + 1:,} more lines", "muted")]]
        return [[blank(), *row] for row in rows]
