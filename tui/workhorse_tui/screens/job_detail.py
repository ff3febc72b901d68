"""All about one job: why it waits, its arguments, its timeline, and each attempt with its traceback and log."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from workhorse.model.errors import CommandFailed, NotFound
from workhorse.model.filters import JobFilter
from workhorse.model.records import AttemptRecord, Children, Job, JobDetail
from workhorse.model.states import SNOOZED, WAITING
from workhorse.model.text import masked, storable
from workhorse.model.times import brief
from workhorse_tui import cells
from workhorse_tui.actions.moving import move_key
from workhorse_tui.cells import as_json
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, Span, blank, fact_lines, fit, heading, labelled, paragraphs, span, wrap
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.base import TextView
from workhorse_tui.screens.stack import keys_of
from workhorse_tui.screens.tracebacks import highlighted
from workhorse_tui.theme import role_of
from workhorse_tui.vitals import Vitals

_LONGEST_VALUES = 8_000
_LINES_BESIDE_LIVE_LOG = 20
_ATTEMPTS_IN_FULL = 10
_MOST_CHILDREN = 4
_STATE_WIDTH = 11
MOST_ATTEMPTS = 50


class JobPage(TextView):
    title = "Job"

    def __init__(self, console: Console, job_id: int | None) -> None:
        super().__init__(console)
        self.detail = Feed(lambda: None if job_id is None else self.ops.jobs.detail(job_id, limit=MOST_ATTEMPTS))

    def feeds(self) -> list[Feed[Any]]:
        return [self.detail]

    def offered_keys(self) -> list[Key]:
        if not (detail := self.detail.value):
            return []
        traceback = next((attempt.traceback for attempt in reversed(detail.attempts) if attempt.traceback), None)
        copy = partial(self.console.copy, traceback or str(detail.job.id))
        links = [
            Key(name, f"open #{other}", partial(open_job, self.console, other))
            for name, other in (("[", detail.job.waits_for or detail.job.rerun_of), ("]", detail.job.rerun_as))
            if other
        ]
        if parent := detail.job.parent_id:
            links.append(Key("<", f"parent #{parent}", partial(open_job, self.console, parent)))
        if detail.children and (first := detail.children.first):
            links.append(Key(">", f"child #{first[0].id}", partial(open_job, self.console, first[0].id)))
            links.append(
                Key("enter", "list children", partial(self.console.go_to, "Jobs", None, f"parent:{detail.job.id}"))
            )
        if detail.job.phase in WAITING:
            links.append(move_key(self.console, "move", JobFilter(ids=(detail.job.id,))))
        if batch := detail.job.batch_id:
            links.append(Key("b", f"batch {batch}", partial(self.console.go_to, "Batches", batch, str(batch))))
        keys = keys_of(self.console, detail.job)
        return [*keys, *links, Key("c", "copy traceback" if traceback else "copy id", copy)]

    def text(self, width: int) -> list[Line]:
        if isinstance(self.detail.error, NotFound):
            return [[span("This job has been deleted.", "warning")]]
        return describe_job(self.detail.value, self.vitals, width, self.size.height) if self.detail.value else []


def open_job(console: Console, job_id: int) -> None:
    console.open(JobPage(console, job_id))


def describe_job(detail: JobDetail, vitals: Vitals, width: int, height: int) -> list[Line]:
    """Describes a job in full. Why it waits and its latest attempt come first, since operators look for those."""
    job, state = detail.job, vitals.state_of(detail.job)
    lines = wrap([span(f"#{job.id} {job.name}", "strong"), blank(2), span(state, f"{role_of(state)} bold")], width)
    if detail.explanation:
        lines += labelled("why", [span(detail.explanation, "warning")], width)
    lines += fact_lines(_facts(job, vitals), width)
    attempts = [
        _attempt(attempt, detail, width, max(height - _LINES_BESIDE_LIVE_LOG, 6), in_full=n < _ATTEMPTS_IN_FULL)
        for n, attempt in enumerate(reversed(detail.attempts))
    ]
    values = [_values("Arguments", job.arguments, width), *([_values("Meta", job.meta, width)] if job.meta else [])]
    result = [] if job.result is None else [[heading("Result", width), *_text(as_json(masked(job.result)), width)]]
    children = [_children(detail.children, vitals, width)] if detail.children else []
    sections = [*children, *attempts[:1], *result, *values, _timeline(detail, vitals, width), *attempts[1:]]
    if len(attempts) == MOST_ATTEMPTS:
        more = f"These are the latest {MOST_ATTEMPTS} attempts. `workhorse jobs show {job.id} --limit N` shows more."
        sections.append(wrap([span(more, "muted")], width))
    return lines + [line for section in sections for line in ([], *section)]


def _facts(job: Job, vitals: Vitals) -> dict[str, Span]:
    limits = [
        f"priority {job.priority}",
        job.retries and f"attempt {job.attempt} of {job.retries + 1}",
        job.timeout and f"timeout {brief(job.timeout)}",
        job.max_lateness and f"max lateness {brief(job.max_lateness)}",
    ]
    facts = {
        "about": job.description,
        "queue": job.queue,
        "schedule": job.schedule,
        "unique key": job.unique_key,
        "debounce": job.debounce_key,
        "follows": job.waits_for and f"#{job.waits_for}",
        "batch": job.batch_id,
        "parent": job.parent_id and f"#{job.parent_id} enqueued it",
        "worker": job.owner,
        "snoozed": job.is_snoozed
        and f"until {vitals.instant(job.perform_at)}" + (f": {job.error}" if job.error else ""),
        "rerun of": job.rerun_of and f"#{job.rerun_of}",
        "rerun as": job.rerun_as and f"#{job.rerun_as}",
        "options": ", ".join(limit for limit in limits if isinstance(limit, str)),
    }
    return {label: span(value) for label, value in facts.items() if value}


def _children(children: Children, vitals: Vitals, width: int) -> list[Line]:
    lines = [heading("Children", width, span(f"it enqueued {children}", "muted"))]
    for job in children.first[:_MOST_CHILDREN]:
        error = [blank(2), span(job.error, "critical" if job.state == "failed" else "muted")] if job.error else []
        state = fit(cells.state(vitals.state_of(job)), _STATE_WIDTH)
        lines.append(fit([*state, span(f"#{job.id} {job.name}"), *error], width))
    return lines + [[span("and more; Enter lists them all", "muted")]] * (children.total > _MOST_CHILDREN)


def _text(text: str, width: int) -> Sequence[Line]:
    return paragraphs(storable(text, _LONGEST_VALUES), "", width)


def _values(title: str, given: dict[str, Any] | None, width: int) -> list[Line]:
    if not given:
        return [heading(title, width), [span("unreadable" if given is None else "none", "muted")]]
    text = "\n".join(f"{name} = {as_json(value)}" for name, value in masked(given).items())
    return [heading(title, width), *_text(text, width)]


def _timeline(detail: JobDetail, vitals: Vitals, width: int) -> list[Line]:
    job, now = detail.job, detail.now
    took = job.finished_at - job.started_at if job.finished_at and job.started_at else None
    events = [
        ("occurrence", job.occurrence, ""),
        ("enqueued", job.created_at, ""),
        ("due", job.perform_at, ""),
        ("locked", None if job.started_at else job.locked_at, ""),
        ("started", job.started_at, f", {brief(job.lateness)} late" if job.lateness and job.lateness.seconds else ""),
        (job.state, job.finished_at, "" if took is None else f", took {took.total_seconds():,.2f}s"),
        ("deadline", job.expires_at, ""),
    ]
    lines = [heading("Timeline", width, span(vitals.zone_name, "muted"))]
    for label, moment, remark in events:
        if moment:
            when = [span(vitals.instant(moment)), span(f"  {cells.relative(moment, now)}{remark}", "muted")]
            lines += labelled(label, when, width)
    return lines


def _attempt(attempt: AttemptRecord, detail: JobDetail, width: int, live_lines: int, *, in_full: bool) -> list[Line]:
    outcome = attempt.outcome or "running"
    notes = [
        attempt.owner and f"on {attempt.owner}",
        attempt.finished_at and cells.relative(attempt.finished_at, detail.now),
        attempt.exit_status is not None and not attempt.error and f"exit status {attempt.exit_status}",
        attempt.cancelled_by and f"cancelled by {attempt.cancelled_by}",
    ]
    about = [span(", ".join(note for note in notes if isinstance(note, str)), "muted")]
    lines = [heading(f"Attempt {attempt.claim}", width, *cells.state(outcome), blank(), *about)]
    if (done := attempt.progress_done) is not None:
        total = attempt.progress_total
        bar = [*cells.meter(done, total, min(width // 3, 40)), blank()] if total else []
        lines += labelled("progress", [*bar, span(f"{done:,.12g}" + (f" of {total:,.12g}" if total else ""))], width)
    return lines + _outcome(attempt if in_full else replace(attempt, traceback=None, log=None), width, live_lines)


def _outcome(attempt: AttemptRecord, width: int, live_lines: int) -> list[Line]:
    """Shows an attempt's error, traceback and log. The error stands once, though the other two may end with it."""
    error, traceback, log = attempt.error or "", (attempt.traceback or "").rstrip(), (attempt.log or "").rstrip()
    if attempt.error_type == CommandFailed.__name__:  # Its traceback would show only the engine's code.
        error, traceback = error.removesuffix(": " + log.rpartition("\n")[2].strip()), ""
    elif error and traceback.endswith(error):
        traceback = traceback.removesuffix(error).rpartition("\n")[0]
    lines = [*paragraphs(error, "warning" if attempt.outcome == SNOOZED else "critical", width)] if error else []
    if traceback:
        lines += highlighted(traceback, width)
    if log:
        lines += paragraphs(log, "muted", width)[0 if attempt.outcome else -live_lines :]
    return lines
