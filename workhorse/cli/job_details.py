"""How `jobs show` and `jobs stack` print one job."""

import json
from typing import TYPE_CHECKING, Any

from workhorse.cli import output
from workhorse.cli.output import stamp
from workhorse.model.text import counted, masked
from workhorse.model.times import brief

if TYPE_CHECKING:
    from workhorse.model.records import AttemptRecord, JobDetail
    from workhorse.stacks.records import Stack


def show_job(detail: "JobDetail", reveal: bool) -> None:
    def as_text(value: Any) -> str:
        return json.dumps(value if reveal else masked(value), ensure_ascii=False)

    job = detail.job
    below = "".join(last.traceback or last.error or "" for last in detail.attempts[-1:]).strip()
    is_error_below = "\n" not in below and below.endswith(job.error or "")  # A command's error has no traceback.
    output.show_fields(
        {
            "job": f"{job.id} {job.name}",
            "state": job.state + (f": {detail.explanation}" if detail.explanation else ""),
            "description": job.description,
            "arguments": "(unreadable)" if job.arguments is None else as_text(job.arguments),
            "meta": as_text(job.meta) if job.meta else None,
            "result": None if job.result is None else as_text(job.result),
            "queue": job.queue,
            "priority": job.priority,
            "attempt": f"{job.attempt} of {job.retries + 1}" if job.attempt else None,
            "timeout": job.timeout and f"{job.timeout:g} s",
            "unique key": job.unique_key,
            "debounce key": job.debounce_key,
            "follows": job.waits_for and f"job {job.waits_for}",
            "batch": job.batch_id,
            "schedule": job.schedule and f"{job.schedule}, for {stamp(job.occurrence)}",
            "rerun of": job.rerun_of and f"job {job.rerun_of}",
            "rerun as": job.rerun_as and f"job {job.rerun_as}",
            "created": stamp(job.created_at),
            "snoozed to" if job.is_snoozed else "due": stamp(job.perform_at),
            "expires": stamp(job.expires_at),
            "started": stamp(job.started_at),
            "finished": stamp(job.finished_at),
            "took": output.duration(job.duration(detail.now)),
            "worker": job.owner,
            "error": None if job.is_snoozed or is_error_below else job.error,
        }.items()
    )
    for attempt in detail.attempts:
        print()
        _show_attempt(attempt)


def _show_attempt(attempt: "AttemptRecord") -> None:
    done, total = attempt.progress_done, attempt.progress_total
    output.show_fields(
        {
            f"attempt {attempt.claim}": attempt.outcome or "running",
            "worker": attempt.owner,
            "started": stamp(attempt.started_at),
            "finished": stamp(attempt.finished_at),
            "progress": None if done is None else f"{done:,.10g}" + (f" of {total:,.10g}" if total else ""),
            "exit status": attempt.exit_status,
            "cancelled by": attempt.cancelled_by,
            "error": attempt.traceback or attempt.error,
            "log": attempt.log,
        }.items()
    )


def show_stack(stack: "Stack") -> None:
    """Prints the innermost frame last, as Python does, and marks the job's own line."""
    for frame in stack.frames:
        output.say(f"{'>' if frame is stack.own_frame else ' '} {frame.file}:{frame.line} in {frame.function}")
        if frame.source:
            output.say(f"      {frame.source}")
    if not (stack.frames or stack.processes):
        output.say("none of its own code runs: it is about to begin, or is committing")
    unchanged = stack.seen_at - stack.unchanged_since
    holder = f"job {stack.waits_for}" if isinstance(stack.waits_for, int) else stack.waits_for
    output.show_fields(
        {
            "left out": f"{counted(stack.omitted, 'frame')} in the middle" if stack.omitted else None,
            "processes": "\n".join(stack.processes),
            "unchanged": f"for {brief(unchanged)}" if unchanged.total_seconds() >= 1 else None,
            "waits for": holder and f"a lock of {holder}",
            "holds": "SQLite's write lock, so nothing else can write" if stack.holds_write_lock else None,
        }.items()
    )
