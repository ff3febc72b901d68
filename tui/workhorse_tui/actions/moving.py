"""Giving waiting jobs another queue, priority or name."""

import difflib
import re
from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict, replace

from workhorse.model.errors import InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.records import Preview
from workhorse.ops.jobs import Move
from workhorse_tui.actions.bulk import COUNT_CAP, Progress, Question, matching, outcome, run_with_progress
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import cut, span
from workhorse_tui.widgets.prompt import Field, Form


def move_key(console: Console, label: str, where: JobFilter, unmark: Callable[[], object] = lambda: None) -> Key:
    return Key("m", label, partial(_edit, console, where, unmark, renames=False), writes=True)


def rename_key(console: Console, where: JobFilter) -> Key:
    """Like `move_key`, with the cursor on the name, where the likeliest new one stands already."""
    return Key("m", "rename", partial(_edit, console, where, lambda: None, renames=True), writes=True)


def _likeliest_name(console: Console, old: str) -> str:
    """Returns a name that a worker knows: that of a function which has only changed its module, or a similar one."""
    known = sorted({name for worker in console.vitals.workers if worker.alive for name in worker.job_names} - {old})
    alike = [name for name in known if name.rpartition(".")[2] == old.rpartition(".")[2]]
    return next(iter(alike or difflib.get_close_matches(old, known, 1)), "")


def _edit(console: Console, where: JobFilter, unmark: Callable[[], object], *, renames: bool) -> None:
    def accept(queue: str, priority: str, name: str) -> None:
        if priority and not re.fullmatch("-?[0-9]{1,10}", priority):
            raise InvalidInput("the priority must be a whole number")
        to = Move(queue=queue or None, priority=int(priority) if priority else None, name=name or None)
        _ask(console, where, to, unmark)

    fields = [
        Field("to queue   ", example="a new one will do; - for none"),
        Field("to priority", example="lower runs first"),
        Field("to name    ", _likeliest_name(console, where.name or "") if renames else "", "if the job was renamed"),
    ]
    terms = str(replace(where, states=()) if where.states == ("waiting",) else where)
    scope = [span(" matching "), span(cut(terms, 50), "accent")] if terms else []
    form = console.prompt = Form(
        [span("Move waiting jobs" if scope else "Move all waiting jobs"), *scope], fields, accept
    )
    form.field = fields[-1 if renames else 0]


def _ask(console: Console, where: JobFilter, to: Move, unmark: Callable[[], object]) -> None:
    jobs, until_now = console.ops.jobs, where

    def look() -> Preview:
        nonlocal until_now
        until_now = replace(where, created_before=console.ops.reports.now())
        return jobs.preview(to, until_now, cap=COUNT_CAP)

    def move(progress: Progress) -> tuple[str, str]:
        return outcome("Moved", jobs.move(until_now, **asdict(to), progress=progress), can_be_undone=True)

    def go(preview: Preview) -> None:
        unmark()
        run_with_progress(console, "Moving", preview.total, move)

    effect = "Jobs that are enqueued from now on are not moved."
    Question(console, f"Move to {cut(str(to), 56)}?", "move", matching(where, "waiting"), effect, look, go).ask()
