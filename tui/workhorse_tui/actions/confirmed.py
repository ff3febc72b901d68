"""Actions that ask one question, and make one call after `y`."""

from collections.abc import Callable
from functools import partial

from workhorse.batches.records import Batch, batch_label, batch_progress
from workhorse.core.liveness.records import WorkerInfo
from workhorse.history.records import MISSED, Run
from workhorse.model.errors import Refused
from workhorse.model.text import counted
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span
from workhorse_tui.widgets.dialog import Dialog


def confirmed_key(
    console: Console, name: str, label: str, work: Callable[[], str], question: str, subject: Line, effect: str
) -> Key:
    def ask() -> None:
        confirm = Key("y", label, lambda: console.perform(work))
        console.dialog = Dialog(question, [subject, [], [span(effect, "muted")]], [confirm])

    return Key(name, label, ask, writes=True)


def run_now_key(console: Console, schedule: str) -> Key:
    def run() -> str:
        return f"Schedule {schedule} runs now, as job #{console.ops.schedules.run(schedule).id}."

    subject = [span("This enqueues one run of "), span(schedule, "strong"), span(".")]
    effect = "If an occurrence is overdue, this is its run: it will not come again."
    return confirmed_key(console, "!", "run now", run, "Run it now?", subject, effect)


def run_occurrence_key(console: Console, run: Run) -> Key:
    """Returns the key that runs a past occurrence. Of several that were missed in a row, it takes the last."""
    occurrence = run.last_occurrence or run.occurrence
    when = f"{console.vitals.instant(occurrence)} {console.vitals.zone_name}"
    if run.outcome == MISSED:
        label, question, outcome = "make up", "Make up this run?", "is made up"
    elif run.job_id:
        label, question, outcome = "run again", "Run it again?", "runs again"
    else:
        label, question, outcome = "run now", "Run it now?", "runs now"

    def work() -> str:
        job = console.ops.schedules.run(run.schedule, occurrence=occurrence)
        return f"{run.schedule} of {when} {outcome}, as job #{job.id}."

    subject = [span("This enqueues the run of "), span(run.schedule, "strong"), span(f" that was due at {when}.")]
    effect = "Its job sees that time as its occurrence."
    if run.job_id:
        effect += f" That occurrence has job #{run.job_id} already, which is {run.outcome}."
    return confirmed_key(console, "!", label, work, question, subject, effect)


def make_up_key(console: Console, schedule: str) -> Key:
    """Returns the key that looks for a schedule's latest missed occurrence, and asks whether to run it."""

    def latest_missed() -> Run:
        for run in console.ops.schedules.past_runs(schedule, limit=None):
            if run.outcome == MISSED:
                return run
        raise Refused(f"Schedule {schedule} has no missed run left.")

    ask = partial(console.before_next_key, latest_missed, lambda run: run_occurrence_key(console, run).run())
    return Key("!", "make up", ask, writes=True)


def cancel_batch_key(console: Console, id: int) -> Key:
    """Returns the key that reads how a batch stands, and asks whether to cancel it."""

    def cancel() -> str:
        return f"{console.ops.batches.cancel(id).state.title()} batch {id}."

    def ask(batch: Batch) -> None:
        subject = [span(batch_label(batch), "strong"), span(f": {batch_progress(batch)}.")]
        effect = "Its unfinished and failed members are cancelled, and started ones are asked to stop."
        effect += f" {batch.then} will not run." if batch.then else ""
        confirmed_key(console, "X", "cancel batch", cancel, "Cancel this batch?", subject, effect).run()

    return Key(
        "X", "cancel batch", partial(console.before_next_key, lambda: console.ops.batches.get(id), ask), writes=True
    )


def worker_actions(console: Console, worker: WorkerInfo) -> list[Key]:
    """Returns the keys that can work on a worker. A stopped process cannot drain, and a dead one needs no killing."""
    if worker.state == "stalled":
        return [replace_key(console, worker), *[drain_key(console, worker)] * (not worker.busy)]
    return [drain_key(console, worker), *[replace_key(console, worker)] * worker.alive]


def replace_key(console: Console, worker: WorkerInfo) -> Key:
    def replace() -> str:
        return f"Replacing worker {console.ops.workers.replace(worker.id).label}."

    subject = [span(worker.label, "strong"), span(f" is {worker.state}, and holds {counted(worker.busy, 'job')}.")]
    fate = "kills this one at once" if worker.state == "stalled" else "kills this one once the jobs that can have ended"
    effect = f"Its supervisor starts a fresh worker, and {fate}. The jobs that it still holds are then recovered."
    if worker.slot:
        return confirmed_key(console, "D", "replace", replace, "Replace this worker?", subject, effect)
    # There is nothing to confirm: the call is refused, and says what to run by hand.
    return Key("D", "replace", partial(console.perform, replace), writes=True, in_bar=False)


def drain_key(console: Console, worker: WorkerInfo) -> Key:
    if worker.alive:
        word, outcome = "drain", "Draining worker {}: it finishes its jobs, and exits."
        effect = f"It takes no more jobs, finishes the {worker.busy:,} that it has, and exits."
    else:
        word, outcome, effect = "clear", "Cleared worker {}.", "This removes it from the list. No process is touched."

    def drain() -> str:
        return outcome.format(console.ops.workers.drain(worker.id).label)

    subject = [span(worker.label, "strong"), span(f" is {worker.state.replace('_', ' ')}.")]
    return confirmed_key(console, "d", word, drain, f"{word.title()} this worker?", subject, effect)
