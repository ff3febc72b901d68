"""Actions on many jobs: counted first, then run with a progress bar that can be stopped."""

import threading
from collections.abc import Callable, Sequence

import msgspec

from workhorse.model.errors import NotFound, Refused, WorkhorseError
from workhorse.model.filters import JobFilter
from workhorse.model.messages import WHOLE
from workhorse.model.options import NO_QUEUE
from workhorse.model.records import Job, Preview
from workhorse.model.text import counted
from workhorse.ops.jobs import BulkResult, Verb
from workhorse.ops.previews import NO_UNDO
from workhorse_tui.cells import meter, number
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, cut, span
from workhorse_tui.widgets.dialog import TEXT_WIDTH, Dialog

Progress = Callable[[int], None]

COUNT_CAP = 1_000_000
_WORDS = {"reset": ("Retry", "Retrying", "Retried"), "cancel": ("Cancel", "Cancelling", "Cancelled")}
_UNLESS_STATED = {"reset": "failed, expired or cancelled", "cancel": "waiting"}
EFFECTS = {
    "reset": f"Each goes back to waiting in its old place, with its retries restored. {NO_UNDO}",
    "cancel": "A cancelled job does not run. It stays in the list, and the cancel can be undone on the Log.",
}


class Question:
    """Asks whether to go on, and meanwhile has `look` find out what the action would touch.

    An early `y` waits for that. It is dropped if there are consequences, which the operator has not seen yet.
    """

    def __init__(
        self,
        console: Console,
        title: str,
        verb: str,
        subject: Line,
        effect: str,
        look: Callable[[], Preview],
        go: Callable[[Preview], object],
        *,
        is_about_jobs: bool = True,
    ) -> None:
        self._console, self._verb, self._subject, self._effect = console, verb, subject, effect
        self._look, self._go, self._is_about_jobs = look, go, is_about_jobs
        self._preview: Preview | None = None
        self._is_confirmed = False
        keys = [Key("y", f"{verb} them all" if is_about_jobs else verb, self._confirm)]
        self._dialog = Dialog(title, self._body, keys, "warning")

    def ask(self) -> None:
        self._console.dialog = self._dialog
        self._console.in_background(self._look, self._looked, self._give_up)

    def _body(self) -> list[Line]:
        preview, effect = self._preview, [[span(self._effect, "muted")]] * bool(self._effect)
        if preview is None:
            counting = [span("Counting the jobs…" if self._is_about_jobs else "Looking at: ", "strong")]
            return [[*counting, *self._subject], [], *effect]
        amount = span(f"{preview.total} job{'s' * (preview.total != 1)}", "strong")
        names = span(cut(preview.by_name(), 200))
        first, *rest = self._subject
        verb = first._replace(text=first.text.replace(" that are ", " that is ", 1)) if preview.total == 1 else first
        head = [[amount, verb, *rest], [names]] if self._is_about_jobs else [self._subject]
        head += [[amount, span(": "), names]] * bool(preview.total and not self._is_about_jobs)
        return [*head, [], *consequence_lines(preview), *effect]

    def _looked(self, preview: Preview) -> None:
        self._preview = preview
        if self._is_about_jobs and not preview.total:
            self._give_up(f"There is no job to {self._verb}.")
        elif self._is_confirmed and self._console.dialog is self._dialog and not consequence_lines(preview):
            self._console.dialog = None
            self._go(preview)
        self._console.paint()

    def _give_up(self, why: object) -> None:
        if self._console.dialog is self._dialog:
            self._console.dialog = None
            self._console.report(why, "warning")

    def _confirm(self) -> None:
        if self._preview is None:
            self._is_confirmed, self._console.dialog = True, self._dialog
        else:
            self._go(self._preview)


def consequence_lines(preview: Preview) -> list[Line]:
    """Leaves out that a retry cannot be undone, which its question says from the start."""
    return [[span(one, "warning")] for one in preview.consequences if one != NO_UNDO]


def matching(where: JobFilter, unless_stated: str) -> Line:
    """Returns what follows the number of jobs in a question."""
    return [span(f" that are {' or '.join(where.states) or unless_stated}"), *conditions(where)]


def conditions(where: JobFilter) -> Line:
    """Returns all of a filter but its states. The terms that a problem makes up are put in words."""
    message = cut((where.message or "").removeprefix(WHOLE), 120)
    parts = [
        where.name and f"named {where.name}",
        where.queue and ("with no queue" if where.queue == NO_QUEUE else f"in queue {where.queue}"),
        where.schedule and f"of schedule {where.schedule}",
        where.scheduled is False and "not from a schedule",
        where.batch and f"of batch {where.batch}",
        where.holds_batch and "holding up a batch",
        where.error_type and f"with {where.error_type}",
        message and f'with the message "{message}"',
        where.since and (f"since {where.since}" if ":" in where.since else f"from the last {where.since}"),
    ]
    said = dict.fromkeys(("name", "queue", "schedule", "scheduled", "batch", "holds_batch", "error_type", "message"))
    rest = str(msgspec.structs.replace(where, states=(), since=None, **said))
    return [
        span("".join(f", {part}" for part in parts if isinstance(part, str) and part)),
        *([span(" matching "), span(cut(rest, 200), "accent")] if rest else []),
    ]


def matching_key(console: Console, name: str, label: str, verb: Verb, where: JobFilter) -> Key:
    """Returns a key that retries or cancels all jobs that match. Its capital letter always works too."""
    return Key(name, label, lambda: _ask_about_matching(console, verb, where), writes=True, alias=name.upper())


def _ask_about_matching(console: Console, verb: Verb, where: JobFilter) -> None:
    (word, doing, did), jobs, until_now = _WORDS[verb], console.ops.jobs, where

    def look() -> Preview:
        # The filter ends at this moment, so that the action leaves out jobs that come after the question.
        nonlocal until_now
        now = console.ops.reports.now()
        until = where.finished_before or (now if verb == "reset" else None)
        until_now = msgspec.structs.replace(where, created_before=now, finished_before=until)
        return jobs.preview(verb, until_now, cap=COUNT_CAP)

    def work(progress: Progress) -> tuple[str, str]:
        return outcome(did, jobs.apply(verb, until_now, progress=progress), can_be_undone=verb == "cancel")

    def go(preview: Preview) -> None:
        run_with_progress(console, doing, preview.total, work)

    subject = matching(where, _UNLESS_STATED[verb])
    Question(console, f"{word} all that match?", word.lower(), subject, EFFECTS[verb], look, go).ask()


def outcome(did: str, result: BulkResult, *, can_be_undone: bool = False) -> tuple[str, str]:
    undo = " On the Log, u undoes it." * (can_be_undone and result.action_id is not None)
    return left_alone(f"{did} {counted(result.changed, 'job')}.{undo}", result.skipped, result.first_refusal)


def left_alone(text: str, count: int, first_refusal: str | None) -> tuple[str, str]:
    """Returns the message for an action's end, and its role."""
    return (f"{text} {count:,} left alone: {first_refusal}", "warning") if count else (text, "good")


def apply_to_marked(console: Console, verb: Verb, jobs: Sequence[Job]) -> None:
    """Retries or cancels jobs one by one, so that a job is left alone if it has changed since it was shown."""

    _, doing, did = _WORDS[verb]

    def work(progress: Progress) -> tuple[str, str]:
        act, refusals = console.ops.jobs.reset if verb == "reset" else console.ops.jobs.cancel, []
        for done, job in enumerate(jobs, 1):
            try:
                act(job)
            except (Refused, NotFound) as error:
                refusals.append(str(error))
            progress(done)
        return outcome(did, BulkResult(len(jobs) - len(refusals), len(refusals), next(iter(refusals), None)))

    run_with_progress(console, doing, len(jobs), work)


def run_with_progress(console: Console, doing: str, total: int, work: Callable[[Progress], tuple[str, str]]) -> None:
    """`work` returns the message for its end, and its role."""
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

    dialog = console.dialog = Dialog(doing, body, dismissal="stop here", on_dismiss=stop.set)
    console.in_background(
        lambda: work(progress),
        lambda message: end(*message),
        lambda error: end(f"Stopped after {counted(handled, 'job')}: {error}", "warning"),
    )
