"""Editing a job's arguments, queue or priority, and running it again."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from workhorse.arguments import edits
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.options import NO_QUEUE
from workhorse.model.records import Job
from workhorse.model.states import SUCCEEDED
from workhorse.model.text import masked
from workhorse_tui.cells import as_json
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, cut, span
from workhorse_tui.widgets.dialog import Dialog
from workhorse_tui.widgets.prompt import Field, Form

_LONGEST_EDITED = 8_000


def rerun_key(console: Console, job: Job, unmark: Callable[[], object] = lambda: None) -> Key:
    def edit(whole: Job) -> None:
        unmark()
        console.prompt = _Editor(console, job, whole.arguments).form

    # A listing leaves long arguments out, so the job is read again.
    return Key("e", "edit", partial(console.before_next_key, partial(console.ops.jobs.get, job.id), edit), writes=True)


class _Editor:
    """It knows masked values only as masks, and sends only what was changed."""

    def __init__(self, console: Console, job: Job, arguments: dict[str, Any] | None) -> None:
        self._console, self._job, self._shown = console, job, masked(arguments or {})
        text = as_json(self._shown)
        fields = [
            Field("arguments", text if len(text) < _LONGEST_EDITED // 2 else "{}", longest=_LONGEST_EDITED),
            Field("queue    ", job.queue or NO_QUEUE),
            Field("priority ", str(job.priority)),
        ]
        note = span("  What is left out or masked stays as it is.", "muted")
        self.form = Form([span(f"Edit #{job.id} {job.name}", "strong"), note], fields, self._ask)

    def _ask(self, arguments: str, queue: str, priority: str) -> None:
        job, shown = self._job, self._shown
        if not re.fullmatch("-?[0-9]{1,10}", priority):
            raise InvalidInput("the priority must be a whole number")
        given = edits.parse(arguments or None)
        changes = {key: one for key, one in given.items() if key not in shown or as_json(one) != as_json(shown[key])}
        options: dict[str, Any] = {"queue": queue or NO_QUEUE} if (queue or NO_QUEUE) != (job.queue or NO_QUEUE) else {}
        options |= {"priority": int(priority)} if int(priority) != job.priority else {}
        listed: list[Line] = [
            [span(f"{name} = ", "muted"), span(cut(as_json(value), 120), "accent")]
            for name, value in (*masked(changes).items(), *options.items())
        ]
        fate = "It has succeeded already." if job.phase == SUCCEEDED else "This one is cancelled."
        body = [
            [span(f"#{job.id} {job.name}", "strong"), span(" runs again with" + " no change." * (not listed))],
            *listed,
            [],
            [span(f"{fate} A new job is enqueued, and the two name each other.", "muted")],
        ]
        keys = [Key("y", "edit and run it", partial(self._rerun, changes, options))]
        self._console.dialog = Dialog(f"Edit job #{job.id}?", body, keys, on_dismiss=self._reopen)

    def _reopen(self) -> None:
        self._console.prompt = self.form

    def _rerun(self, changes: dict[str, Any], options: dict[str, Any]) -> None:
        console, job = self._console, self._job

        def refused(error: WorkhorseError) -> None:
            if isinstance(error, InvalidInput) and not (console.prompt or console.dialog):
                self.form.error = str(error)  # The form comes back, so that what was typed is not lost.
                self._reopen()
            console.report(error, "critical")

        rerun = partial(console.ops.jobs.rerun, job, changes, **options)
        console.in_background(rerun, lambda new: console.report(f"Edited job #{job.id}; it runs as #{new.id}"), refused)
