"""Actions on many jobs: counted first, then run with a progress bar that can be stopped."""

import threading
from collections.abc import Callable, Sequence

import msgspec

from workhorse.model.errors import NotFound, Refused, WorkhorseError
from workhorse.model.filters import JobFilter
from workhorse.model.records import Count, Job
from workhorse.model.text import counted
from workhorse.ops.jobs import BulkResult, Verb
from workhorse_tui.cells import meter, number
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span
from workhorse_tui.widgets.dialog import TEXT_WIDTH, Dialog

Progress = Callable[[int], None]

_COUNT_CAP = 1_000_000
_WORDS = {"reset": ("Retry", "Retrying", "Retried"), "cancel": ("Cancel", "Cancelling", "Cancelled")}
_UNLESS_STATED = {"reset": "failed, expired or cancelled", "cancel": "waiting"}
EFFECTS = {
    "reset": "Each goes back to waiting in its old place, with its retries restored.",
    "cancel": "A cancelled job does not run. It stays in the list, and can be retried.",
}


def matching_key(console: Console, name: str, label: str, verb: Verb, where: JobFilter) -> Key:
    """Returns a key that retries or cancels all jobs that match. Its capital letter always works too."""
    return Key(name, label, lambda: _Matching(console, verb, where).ask(), writes=True, alias=name.upper())


class _Matching:
    """Asks whether to act on all matching jobs, and counts them meanwhile. An early `y` waits for the count."""

    def __init__(self, console: Console, verb: Verb, where: JobFilter) -> None:
        self._console, self._verb, self._where = console, verb, where
        self._total: Count | None = None
        self._is_confirmed = False
        keys = [Key("y", f"{_WORDS[verb][0].lower()} them all", self._confirm)]
        self._dialog = Dialog(f"{_WORDS[verb][0]} all that match?", self._body, keys, "warning")

    def ask(self) -> None:
        self._console.dialog = self._dialog
        self._console.in_background(self._count, self._counted, self._give_up)

    def _body(self) -> list[Line]:
        total, where = self._total, self._where
        amount = "Counting the jobs…" if total is None else f"{total} job{'s' * (total != 1)}"
        states = [] if where.states else [span(f" that are {_UNLESS_STATED[self._verb]}")]
        scope = [span(" matching "), span(where, "accent")] if str(where) else []
        reruns = self._verb == "reset" and "succeeded" in where.phases
        warning = [[span("Jobs that succeeded will run again.", "warning")]] if reruns else []
        return [[span(amount, "strong"), *states, *scope], [], [span(EFFECTS[self._verb], "muted")], *warning]

    def _count(self) -> tuple[JobFilter, Count]:
        # The filter ends at this moment, so that the action leaves out jobs that come after the question.
        ops, where = self._console.ops, self._where
        now = ops.reports.now()
        until = where.finished_before or (now if self._verb == "reset" else None)
        where = msgspec.structs.replace(where, created_before=now, finished_before=until)
        return where, ops.jobs.count_affected(self._verb, where, cap=_COUNT_CAP)

    def _counted(self, result: tuple[JobFilter, Count]) -> None:
        self._where, self._total = result
        if not self._total:
            self._give_up(f"There is no job to {_WORDS[self._verb][0].lower()}.")
        elif self._is_confirmed and self._console.dialog is self._dialog:
            self._confirm()
        self._console.paint()

    def _give_up(self, why: object) -> None:
        if self._console.dialog is self._dialog:
            self._console.dialog = None
            self._console.report(why, "warning")

    def _confirm(self) -> None:
        console, verb, where = self._console, self._verb, self._where
        self._is_confirmed, console.dialog = True, self._dialog
        if self._total is not None:
            _run(console, verb, self._total, lambda progress: console.ops.jobs.apply(verb, where, progress=progress))


def apply_to_marked(console: Console, verb: Verb, jobs: Sequence[Job]) -> None:
    """Retries or cancels jobs one by one, so that a job is left alone if it has changed since it was shown."""

    def work(progress: Progress) -> BulkResult:
        act, refusals = console.ops.jobs.reset if verb == "reset" else console.ops.jobs.cancel, []
        for done, job in enumerate(jobs, 1):
            try:
                act(job)
            except (Refused, NotFound) as error:
                refusals.append(str(error))
            progress(done)
        return BulkResult(len(jobs) - len(refusals), len(refusals), next(iter(refusals), None))

    _run(console, verb, len(jobs), work)


def _run(console: Console, verb: Verb, total: int, work: Callable[[Progress], BulkResult]) -> None:
    _, doing, did = _WORDS[verb]
    handled, stop = 0, threading.Event()

    def progress(count: int) -> None:
        nonlocal handled
        handled = count
        if count < total and (stop.is_set() or console.is_quitting):
            raise WorkhorseError("as you asked")
        console.call_later(console.paint)

    def body() -> list[Line]:
        return [meter(handled, total, TEXT_WIDTH), [span(f"{handled:,}", "strong"), span(f" of {number(total)} jobs")]]

    def end(text: str, role: str) -> None:
        if console.dialog is dialog:
            console.dialog = None
        console.report(text, role)

    def succeeded(result: BulkResult) -> None:
        left = f" {result.skipped:,} left alone: {result.first_refusal}" if result.skipped else ""
        end(f"{did} {counted(result.changed, 'job')}.{left}", "warning" if left else "good")

    dialog = console.dialog = Dialog(doing, body, dismissal="stop here", on_dismiss=stop.set)
    console.in_background(
        lambda: work(progress),
        succeeded,
        lambda error: end(f"Stopped after {counted(handled, 'job')}: {error}", "warning"),
    )
