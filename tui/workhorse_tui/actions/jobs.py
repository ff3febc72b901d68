"""Resetting and cancelling the jobs that are shown."""

from collections.abc import Callable, Sequence
from functools import partial

from workhorse.core.liveness.deaths import is_culprit
from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.filters import MOST_IDS, JobFilter
from workhorse.model.records import Job, Preview
from workhorse.model.states import CANCELLED, FINISHED, HELD, LOCKED, STARTED, STATES, SUCCEEDED
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.ops.jobs import Verb
from workhorse.ops.previews import NO_UNDO
from workhorse.runners.programs.guard import GRACE
from workhorse_tui.actions.bulk import EFFECTS, apply_to_marked, consequence_lines
from workhorse_tui.actions.rerun import rerun_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, Span, cut, span
from workhorse_tui.widgets.dialog import Dialog

_MOST_NAMED = 6
_WILL_CRASH = "has crashed its worker. Unless it was mended, it will do so again, and end the jobs beside it."


def job_keys(console: Console, jobs: Sequence[Job], unmark: Callable[[], object] = lambda: None) -> list[Key]:
    if len(jobs) > 1:
        return [
            Key("r", "retry marked", partial(_ask_about_marked, console, "reset", jobs, unmark), writes=True),
            Key("x", "cancel marked", partial(_ask_about_marked, console, "cancel", jobs, unmark), writes=True),
        ]
    keys = []
    for job in jobs:
        one = _OneJob(console, job, unmark)
        if job.phase in HELD:
            keys.append(Key("r", "reset", one.ask_to_free, writes=True))
        elif job.phase in FINISHED:
            keys.append(Key("r", "retry", one.ask_to_retry, writes=True))
        if job.phase not in (SUCCEEDED, CANCELLED):
            keys.append(Key("x", "cancel", one.ask_to_cancel, writes=True))
        if job.phase not in HELD:
            keys.append(rerun_key(console, job, unmark))
    return keys


def _named(job: Job) -> Line:
    return [span(f"#{job.id} {job.name}", "strong")]


def _ask_about_marked(console: Console, verb: Verb, jobs: Sequence[Job], unmark: Callable[[], object]) -> None:
    def confirm() -> None:
        unmark()
        apply_to_marked(console, verb, jobs)

    listed = [[*_named(job), span(f"  {job.state}", "muted")] for job in jobs[:_MOST_NAMED]]
    more = [[span(f"and {len(jobs) - _MOST_NAMED:,} more")]] * (len(jobs) > _MOST_NAMED)
    more += [
        [span(f"#{job.id} {_WILL_CRASH}", "warning")] for job in jobs if verb == "reset" and is_culprit(job.error)
    ][:1]
    word = "retry" if verb == "reset" else verb
    title, body = (
        f"{word.title()} {counted(len(jobs), 'marked job')}?",
        [*listed, *more, [], [span(EFFECTS[verb], "muted")]],
    )
    _show(
        console, Dialog(title, body, [Key("y", f"{word} them", confirm)], "warning"), jobs if verb == "cancel" else []
    )


def _show(console: Console, dialog: Dialog, to_cancel: Sequence[Job]) -> None:
    """Shows a question. If it is about cancelling members of a batch, it also says what that batch will do."""

    def with_consequences(preview: Preview) -> None:
        assert not callable(dialog.body)
        dialog.body, console.dialog = [*dialog.body, *consequence_lines(preview)], dialog

    if members := tuple(job.id for job in to_cancel if job.batch_id)[:MOST_IDS]:
        where = JobFilter(ids=members, states=STATES)
        console.before_next_key(partial(console.ops.jobs.preview, "cancel", where), with_consequences)
    else:
        console.dialog = dialog


def _how_it_stops(job: Job, holder: WorkerInfo | None) -> str:
    """Says what follows the cancel of a job that has started."""
    frees = f" That frees queue {job.queue}." if job.queue else ""
    if holder is None or not holder.alive:
        return f"Its worker gives no sign of life, so the job ends only when another worker takes it back.{frees}"
    if job.name.startswith(COMMAND_PREFIX):
        return f"It is asked to stop, and is killed if it has not after {GRACE:g} s.{frees}"
    if holder.slot:
        return (
            f"It is asked to stop. If it has not after {GRACE:g} s, it is ended: if need be with its worker, which"
            f" first finishes its other jobs and is replaced.{frees}"
        )
    keeps = f" and keeps queue {job.queue}" if job.queue else ""
    return (
        f"It is asked to stop. Its worker has no supervisor, so a thread that hangs goes on{keeps}."
        " To give the job up at once, press r and then f instead."
    )


class _OneJob:
    """The questions about one job. They act on the record that was shown, so a job that has changed is refused."""

    def __init__(self, console: Console, job: Job, unmark: Callable[[], object]) -> None:
        self._console, self._job, self._unmark, self._jobs = console, job, unmark, console.ops.jobs

    def ask_to_free(self) -> None:
        job, vitals = self._job, self._console.vitals
        holder, held_for = vitals.holder_of(job), brief(vitals.now - (job.locked_at or vitals.now))
        body = [[*_named(job), span(f" has been held by {job.owner} for {held_for}.")]]
        if job.queue:
            behind = next(
                (
                    one.count
                    for one in vitals.problems
                    if one.kind in ("stuck", "blocked") and one.job and one.job.id == job.id
                ),
                None,
            )
            waiting = f", with {counted(behind, 'job')} behind it." if behind else "."
            body.append([span("This frees queue "), span(job.queue, "accent"), span(waiting)])
        if job.phase == LOCKED:
            risk = span("It has certainly not begun, so it is safe to run.", "good")
        elif holder and holder.state == "dead":
            risk = span("Its worker is dead. The job will run again from its start.", "muted")
        else:
            doubt = "is alive" if holder and holder.alive else "is silent but may be alive"
            risk = span(
                f"Warning: its worker {doubt}, so the job could run twice. The old attempt cannot commit,"
                " but what it does outside its transaction stays done.",
                "warning",
            )
        keys = [
            self._key("y", "reset and run again", partial(self._jobs.reset, force=True), "Reset job #{}."),
            self._key("f", "mark failed instead", self._jobs.fail, "Marked job #{} failed."),
        ]
        self._console.dialog = Dialog(f"Reset job #{job.id}?", [*body, [], [risk]], keys, "warning")

    def ask_to_retry(self) -> None:
        job = self._job
        effect = span("It goes back to waiting in its old place, with its retries restored.", "muted")
        if job.phase == SUCCEEDED:
            effect = span("It has succeeded already, and will run once more.", "warning")
        elif is_culprit(job.error):
            effect = span(f"It {_WILL_CRASH}", "warning")
        self._ask("retry", effect, self._jobs.reset, "Retried job #{}.")

    def ask_to_cancel(self) -> None:
        if self._job.phase == STARTED:
            effect = f"{_how_it_stops(self._job, self._console.vitals.holder_of(self._job))} {NO_UNDO}"
            self._ask("cancel", span(effect, "muted"), self._jobs.cancel, "Cancelling job #{}: it was asked to stop.")
        else:
            self._ask("cancel", span(EFFECTS["cancel"], "muted"), self._jobs.cancel, "Cancelled job #{}.")

    def _ask(self, word: str, effect: Span, act: Callable[[Job], object], outcome: str) -> None:
        job = self._job
        subject = [*_named(job), span(f", {job.state}" + (f", in queue {job.queue}" if job.queue else ""))]
        error = [[span(cut(job.error, 200), "critical")]] if job.error else []
        keys = [self._key("y", f"{word} it", act, outcome)]
        dialog = Dialog(f"{word.title()} job #{job.id}?", [subject, *error, [], [effect]], keys)
        _show(self._console, dialog, [job] if word == "cancel" else [])

    def _key(self, name: str, label: str, act: Callable[[Job], object], outcome: str) -> Key:
        def work() -> str:
            act(self._job)
            return outcome.format(self._job.id)

        def confirm() -> None:
            self._unmark()
            self._console.perform(work)

        return Key(name, label, confirm)
