"""Where a running job's code is right now: files, lines and source, and never values."""

import time
from functools import partial

from workhorse.model.errors import WorkhorseError
from workhorse.model.records import Job
from workhorse.model.states import HELD, STARTED
from workhorse.model.times import brief
from workhorse.stacks.records import Frame, Stack
from workhorse_tui.actions.confirmed import replace_key
from workhorse_tui.actions.jobs import job_keys
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, Span, blank, fact_lines, heading, span, tail, width_of, wrap
from workhorse_tui.screens.base import TextView

_ASK_EVERY = 2.0  # Seconds

_Answer = tuple[Job | None, Stack | WorkhorseError]


def stack_key(console: Console, job: Job | int) -> Key:
    """Returns the key that opens a job's stack. An id stands for the abandoned thread of that job."""
    return Key("s", "stack", lambda: console.open(StackPage(console, job)))


def keys_of(console: Console, job: Job) -> list[Key]:
    """Returns all keys of one job: its actions, and its stack while its worker can show that."""
    holder = console.vitals.holder_of(job)
    has_stack = job.phase == STARTED and (holder is None or holder.alive)
    return [*[stack_key(console, job)] * has_stack, *job_keys(console, [job])]


class StackPage(TextView):
    """It asks by itself and not through a feed, since waiting for a worker must not hold up the other reads."""

    title = "Stack"

    def __init__(self, console: Console, job: Job | int) -> None:
        super().__init__(console)
        self._job = None if isinstance(job, int) else job
        self._job_id = job if isinstance(job, int) else job.id
        self._stack: Stack | None = None
        self._refusal: WorkhorseError | None = None
        self._ask_at = 0.0

    def prepare(self) -> None:
        if time.monotonic() >= self._ask_at and not (self.console.refresher.is_frozen and self._stack):
            self._ask_at = float("inf")
            self.console.in_background(self._ask, self._take, lambda error: self._take((self._job, error)))

    def _ask(self) -> _Answer:
        """Reads the job once, and asks about that very attempt, so that the worker and the frames belong together."""
        job = self.ops.jobs.get(self._job_id) if self._job else None
        try:
            return job, self.ops.jobs.stack(job or self._job_id, abandoned=job is None)
        except WorkhorseError as error:
            return job, error

    def _take(self, answer: _Answer) -> None:
        job, found = answer
        if job and self._job and job.claim != self._job.claim:
            self._stack = None
        self._job = job
        self._stack, self._refusal = (found, None) if isinstance(found, Stack) else (self._stack, found)
        self._ask_at = time.monotonic() + _ASK_EVERY
        self.console.paint()

    def offered_keys(self) -> list[Key]:
        console, job, stack = self.console, self._job, self._stack
        keys = job_keys(console, [job]) if job else []
        for worker in self.vitals.workers:
            if worker.id == job.worker_id if job and job.phase in HELD else self._job_id in worker.abandoned:
                keys.append(replace_key(console, worker))
        if stack:
            text = "\n".join(f"{one.file}:{one.line} {one.function}: {one.source}" for one in stack.frames)
            keys.append(Key("c", "copy", partial(console.copy, text or stack.place)))
        return keys

    def text(self, width: int) -> list[Line]:
        stack = self._stack
        lines = wrap([span(self._subject(), "strong")], width)
        if self._refusal:
            lines += wrap([span(self._refusal, "warning")], width)
        if stack is None:
            return lines if self._refusal else [*lines, [span("Asking its worker…", "muted")]]
        lines += fact_lines(self._facts(stack), width)
        if stack.frames:
            omitted = f", without {stack.omitted:,} in the middle" * bool(stack.omitted)
            lines += [[], heading("Frames", width, span(f"innermost first{omitted}", "muted"))]
        return lines + [line for frame in reversed(stack.frames) for line in _frame_lines(frame, width)]

    def _subject(self) -> str:
        if not (job := self._job):
            return f"The abandoned thread of #{self._job_id}"
        if job.phase in HELD:
            return f"#{job.id} {job.name} on {job.owner}"
        goes_on = self._job_id in (id for worker in self.vitals.workers for id in worker.abandoned)
        return f"#{job.id} {job.name} is now {job.state}" + ", but its thread goes on" * goes_on

    def _facts(self, stack: Stack) -> dict[str, Span | None]:
        still, lock = stack.seen_at - stack.unchanged_since, stack.waits_for
        seen = self.vitals.instant(stack.seen_at) + (f", unchanged for {brief(still)}" if still.seconds else "")
        return {
            "at": span(stack.place, "accent") if stack.place else None,
            "seen": span(seen),
            "waits for": span(f"a lock of job #{lock}" if isinstance(lock, int) else lock, "warning") if lock else None,
            "holds": span("SQLite's write lock", "warning") if stack.holds_write_lock else None,
        }


def _frame_lines(frame: Frame, width: int) -> list[Line]:
    place, name, code = ("accent", "strong", "") if frame.is_own else ("muted",) * 3
    function = [span(frame.function, name), blank(2)]
    where = span(tail(f"{frame.file}:{frame.line}", max(width - width_of(function), 20)), place)
    source = [[blank(4), *row] for row in wrap([span(frame.source, code)], width - 4)] if frame.source else []
    return [[*function, where], *source]
