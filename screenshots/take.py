"""Write an SVG of each screen, and of the reset dialog, from the running demo: `python -m screenshots.take`."""

import asyncio
import contextlib
import getpass
import os
import re
import socket
import sys
import time
from pathlib import Path
from unittest import mock

from screenshots import svg
from workhorse.core.attempt.attempt import running
from workhorse.supervisor import logs
from workhorse_tui import lines
from workhorse_tui.console import ConsoleApp
from workhorse_tui.demo.stage import demo_session
from workhorse_tui.output import Output

FOLDER = Path(__file__).resolve().parent
SIZE = (150, 44)
# Seconds for which the shop runs first, so that its schedules have runs to show.
WARM_UP = 25
# A picture's name, the keys that lead to it, and a text that shows when it is complete.
SHOTS = [
    ("overview", ["1"], "Latest actions"),
    ("jobs", ["2", "j", "j"], "progress"),
    ("reset", ["1", "r"], "This frees queue"),
    ("stack", ["escape", "j", "s"], "bank.recv(1)"),
    ("problem", ["escape", "j", "enter"], "Traceback"),
    ("queues", ["3"], "card_token"),
    ("palette", [*":ledger"], "raise limit"),
    ("schedules", ["escape", "4"], "past runs"),
    ("workers", ["5"], "card_token"),
    ("log", ["6"], "succeeded"),
    ("types", ["7"], "after the deploy"),
    ("timeline", ["8"], "no worker was running"),
    ("batches", ["9"], "product="),
    ("help", ["?"], "Filter jobs"),
]
# Pressed until that text shows: which row has a job with progress differs from run to run.
SEEK = {"jobs": ["j"], "problem": ["escape", "j", "enter"]}


def anonymous(printable):
    """Everything shown passes through `printable` before it is laid out, so this machine's names end here."""
    host, user = re.escape(socket.gethostname()), re.escape(os.environ.get("SUDO_USER") or getpass.getuser())
    replacements = {rf"\b{user}@{host}\b": "ops@shop-1", rf"\b{host}\b": "shop-1"}
    for folder in (FOLDER.parent / "tui", FOLDER.parent, sys.prefix, sys.base_prefix):
        replacements[re.escape(f"{folder}/")] = "/srv/shop/"

    def replaced(value, **options):
        text = printable(value, **options)
        for pattern, name in replacements.items():
            text = re.sub(pattern, name, text)
        return text

    return replaced


async def shoot(console):
    async with console.run_test(size=SIZE) as pilot:

        async def strips_with(text, seek):
            give_up_at = time.monotonic() + 60
            while time.monotonic() < give_up_at:
                await pilot.pause(1.2)
                strips = console.screen._compositor.render_strips()
                if any(text in strip.text for strip in strips):
                    return strips
                await pilot.press(*seek)
            sys.exit(f"the console never showed {text!r}")

        await pilot.pause(WARM_UP)
        for name, keys, text in SHOTS:
            for key in keys:
                await pilot.press(key)
                await pilot.pause(0.3)
            path = FOLDER / f"{name}.svg"
            path.write_text(
                svg.render(await strips_with(text, SEEK.get(name, [])), f"workhorse-tui: {name}"), encoding="utf-8"
            )
            print(path.relative_to(FOLDER.parent))


@contextlib.contextmanager
def errors_into(output):
    """Sends the worker's log to the Log screen, as the console does."""
    original = os.dup(2)
    os.dup2(output.descriptor, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)


def main():
    os.environ.pop("NO_COLOR", None)
    os.environ.update(COLORTERM="truecolor", TZ="UTC")
    time.tzset()
    output = Output()
    with (
        errors_into(output),
        mock.patch.object(lines, "printable", anonymous(lines.printable)),
        demo_session(None, output.descriptor) as session,
    ):
        logs.set_up(running_job=running.get)
        session.output = output
        session.worker.start()
        try:
            asyncio.run(shoot(ConsoleApp(session)))
        finally:
            session.drain()


if __name__ == "__main__":
    main()
