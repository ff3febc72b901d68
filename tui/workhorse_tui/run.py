"""One run of the console, from opening the database to leaving no process behind."""

import argparse
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, NoReturn

from workhorse.config import Config
from workhorse.core.attempt.attempt import running
from workhorse.model.errors import InvalidInput
from workhorse.supervisor import logs
from workhorse.worker.green import refusing_green_threads
from workhorse_tui.lines import harmless
from workhorse_tui.refresh import read_ahead
from workhorse_tui.session import ABANDONED, Session
from workhorse_tui.terminal import Terminal

if TYPE_CHECKING:
    from workhorse_tui.console import ConsoleApp

# After a signal, the UI gets this many seconds to close by itself.
_UI_GRACE = 2.0


def run(options: argparse.Namespace) -> None:
    if not (os.isatty(0) and os.isatty(1)):
        if not options.demo:
            _find_session(options)  # This raises for a mistake in the settings, which is the more useful error.
        raise InvalidInput("the console needs a terminal (over SSH, use `ssh -t`); in a script, use `workhorse check`")
    terminal = Terminal()
    with contextlib.ExitStack() as cleanup:
        session = _open_session(options, terminal, cleanup)
        session.output, session.is_light = terminal.output, options.theme == "light"
        read_ahead(session.vitals.feeds)
        from workhorse_tui.console import ConsoleApp  # It is imported late, so that Textual loads during those reads.

        console = ConsoleApp(session, terminal.driver())
        shutdown = _Shutdown(console, terminal, cleanup.pop_all())
    terminal.watch(shutdown.interrupt)
    sys.setswitchinterval(0.001)  # A key passes through three threads, each of which may wait for a busy one.
    gc.freeze()
    gc.enable()
    try:
        console.run(mouse=options.mouse)  # By default the terminal keeps the mouse, so that selecting text works.
    except Exception as error:
        console.crash = error
    shutdown.finish()


def _find_session(options: argparse.Namespace) -> Session:
    config = Config.find(database=options.db, app=options.app, config=options.config)
    if not options.workers:
        app = config.operator_app()
        app.reports.now()  # A wrong URL or missing tables end here, and not in an empty screen.
        return Session(app, read_only=options.read_only)
    with refusing_green_threads():
        app = config.full_app()
    if not config.app and not app.registry.schedules:
        raise InvalidInput("--workers needs jobs to run: give --app module:attr, or schedules in workhorse.toml")
    return Session(app, worker=app.worker(pool_size=options.workers, rewrite_declarations=False))


def _open_session(options: argparse.Namespace, terminal: Terminal, cleanup: contextlib.ExitStack) -> Session:
    if options.demo:
        print("Opening the shop…")
    terminal.take()
    try:
        if options.demo:
            from workhorse_tui.demo.stage import demo_session

            session = cleanup.enter_context(demo_session(options.workers, terminal.output.descriptor))
            session.read_only = options.read_only
        else:
            session = _find_session(options)
        if session.worker:
            logs.set_up(running_job=running.get)
            terminal.hide_from_children()
            session.worker.start()
    except BaseException:
        terminal.give_back()
        raise
    return session


class _Shutdown:
    """Drains the worker, cleans up and exits.

    The UI's thread calls `finish` once the UI has closed. The terminal's watcher calls `interrupt` on a signal or a
    hang-up, when the UI may be stuck. Both may run at once, so a lock guards the clean-up.
    """

    def __init__(self, console: "ConsoleApp", terminal: Terminal, cleanup: contextlib.ExitStack) -> None:
        self._console, self._terminal, self._cleanup = console, terminal, cleanup
        self._only_one = threading.Lock()
        self._has_hung_up = False

    def interrupt(self, has_hung_up: bool) -> NoReturn:
        console, self._has_hung_up = self._console, has_hung_up
        if not has_hung_up:
            console.call_later(console.quit)
        is_drained = console.session.drain()
        if not has_hung_up:
            time.sleep(_UI_GRACE)
            self._terminal.restore_modes()
        with self._only_one:
            self._cleanup.close()
            os._exit(0 if is_drained else ABANDONED)

    def finish(self) -> NoReturn:
        console, status = self._console, self._console.return_code or 0
        if status != ABANDONED and not console.session.drain():
            status = ABANDONED
        with self._only_one:
            self._cleanup.close()
            self._terminal.give_back()
        if self._has_hung_up:  # The UI may have failed on the dead terminal, and there is nobody to tell.
            os._exit(status if status == ABANDONED else 0)
        if console.crash:
            report = "".join(traceback.format_exception(console.crash))
            print(f"workhorse-tui has crashed:\n{harmless(report, multiline=True)}", file=sys.stderr)
        elif status == ABANDONED:
            print("workhorse-tui: jobs were still running; another worker will recover them", file=sys.stderr)
            os._exit(status)  # An ordinary exit would wait for threads that those jobs have started.
        sys.exit(status or int(console.crash is not None))
