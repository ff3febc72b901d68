"""Problems with schedules."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import msgspec

from workhorse.core import job_queries
from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, SUCCEEDED
from workhorse.model.text import counted
from workhorse.model.times import brief, clock
from workhorse.problems.jobs import RECENT
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for, declare_or_forget, paused
from workhorse.problems.view import SystemView
from workhorse.schedules import catch_up, schedule_rows
from workhorse.schedules.lateness import LATE_AFTER, Lateness
from workhorse.schedules.records import Schedule

_OFTEN = 3  # A schedule fails often if at least so many of its recent runs failed, and a quarter of them.
_FORGET = command("schedules forget KEY")
_DESERTED_AFTER = timedelta(microseconds=schedule_rows.RETIRE_AFTER)


def find(view: SystemView) -> Iterator[Problem]:
    yield from (_removed(schedule) for schedule in view.schedules if schedule.removed_at and not schedule.retired)
    active = [schedule for schedule in view.schedules if not schedule.removed_at]
    wanted = {id for schedule in active for id in _runs_to_read(schedule, view) if id}
    runs: dict[int | None, Job] = {job.id: job for job in job_queries.get(view.conn, wanted)}
    lateness, found = Lateness(view), list[Problem]()
    for schedule in active:
        current, last = runs.get(schedule.open_job_id), runs.get(schedule.last_job_id)
        found += filter(None, _problems_of(schedule, current, last, lateness, view))
    yield from found
    if not view.running:
        late = [problem.since or view.now for problem in found if problem.kind == "schedule_late"]
        yield from _deserted([schedule for schedule in active if not schedule.pause], late, view)


def _problems_of(
    schedule: Schedule, current: Job | None, last: Job | None, lateness: Lateness, view: SystemView
) -> Iterator[Problem | None]:
    if schedule.damage:
        cause = "Its row was changed by hand, or names a time zone that this host does not know."
        remedy = f"Restart a worker that has it, which writes the row anew: {command('soft-restart')}."
        if schedule.set_at_run_time:
            remedy = f"Set it again, or {command('schedules remove {}', schedule.key)}."
        yield _about(schedule, "schedule_damaged", f"cannot be read: {schedule.damage}", cause, remedy)
        return
    declarers = [worker for worker in view.running if schedule.key in worker.schedules]
    yield _conflict(schedule, declarers)
    if schedule.set_at_run_time:
        declarers = view.running  # Any worker fires it.
    if schedule.pause:
        yield paused("schedule", schedule.key, schedule.key, schedule.pause, view.now)
        return
    for problem in (
        _failing(schedule, last, view),
        _success_overdue(schedule, view),
        _unfinished(schedule, last, view),
    ):
        if problem and view.running and not declarers:  # To run it now would enqueue a job that may wait for ever.
            remedy = f"No running worker has it. {declare_or_forget(schedule.key)}"
            problem = msgspec.structs.replace(problem, remedy=remedy, console_remedy="")
        yield problem
    yield _ahead(schedule, view) if schedule.is_ahead else None
    yield lateness.problem_of(schedule, current, last, is_declared=bool(declarers))


def _deserted(active: list[Schedule], late_since: list[datetime], view: SystemView) -> Iterator[Problem]:
    """Reports that no worker fires schedules. A day of that must not look healthy, even if none has fallen due."""
    last_seen = max((schedule.declared_at for schedule in active if not schedule.set_at_run_time), default=view.now)
    if late_since or view.now - last_seen > _DESERTED_AFTER:
        count, since = len(late_since or active), min(late_since, default=last_seen)
        summary = f"no worker is running, so {counted(count, 'schedule')} cannot fire"
        cause = f"{'A run has been due' if late_since else 'No worker has run'} for {brief(view.now - since)}."
        remedy = f"Start one with {command('start')}. For a schedule that is no longer wanted: {_FORGET}."
        yield Problem.of("no_worker", "schedules", summary, cause, remedy, since=since, count=count)


def _runs_to_read(schedule: Schedule, view: SystemView) -> tuple[int | None, ...]:
    """Most schedules are at rest after a success, and none of their jobs needs to be read."""
    was_late = schedule.last_dropped or f"schedule_late:{schedule.key}" in view.announced
    if schedule.recent[-1:] == [SUCCEEDED] and not was_late:
        return (schedule.open_job_id,)
    return schedule.open_job_id, schedule.last_job_id


def _about(schedule: Schedule, kind: str, what: str, cause: str, remedy: str, **details: Any) -> Problem:
    # "expiries" is also a kind of jobs, whose names could be the same.
    subject = f"schedule {schedule.key}" if kind == "expiries" else schedule.key
    return Problem.of(kind, subject, f"{schedule.key} {what}", cause, remedy, schedule=schedule.key, **details)


def _run_now(schedule: Schedule) -> str:
    return command("schedules run {}", schedule.key)


def _removed(schedule: Schedule) -> Problem:
    what, cause = "is no longer declared, and does not run", "Its application has started without it."
    remedy = f"Put it back, or {command('schedules forget {}', schedule.key)}. It retires by itself after a day."
    return _about(schedule, "schedule_removed", what, cause, remedy, since=schedule.removed_at)


def _ahead(schedule: Schedule, view: SystemView) -> Problem:
    what = f"skips its occurrences until {clock(schedule.next_at, view.now)}, for {brief(schedule.next_at - view.now)}"
    cause = "The database's clock has stepped back since the schedule last advanced."
    resume = command("schedules resume {}", schedule.key)
    remedy = f"If the clock is right now: {resume}. An occurrence that has run early does not run again."
    keys = "If the clock is right now, `!` brings it back and runs it."
    return _about(schedule, "schedule_ahead", what, cause, remedy, console_remedy=keys)


def _failing(schedule: Schedule, last: Job | None, view: SystemView) -> Problem | None:
    count, error = schedule.failures_in_a_row, last and last.error
    if not count or count < catch_up.failures_before_alert(schedule.declaration, schedule.next_at):
        return _failing_often(schedule, view)
    details = command("jobs show {}", last.id) if last else command("jobs list --schedule {}", schedule.key)
    what = ("failed" if count == 1 else f"failed {count:,} times in a row") + (f": {error}" if error else "")
    cause, remedy = error or "Its last runs failed.", f"See {details}, mend the cause, then {_run_now(schedule)}."
    since, keys = schedule.last_finished_at, "Mend the cause; then `!` runs it now."
    return _about(
        schedule, "schedule_failing", what, cause, remedy, since=since, job=last, count=count, console_remedy=keys
    )


def _failing_often(schedule: Schedule, view: SystemView) -> Problem | None:
    """It has the key of failures in a row, so that a schedule which does both in turn alerts once."""
    runs = [state for state in schedule.recent if state in (SUCCEEDED, FAILED)]
    failed = [at for at, state in enumerate(runs) if state == FAILED]
    if len(failed) < max(_OFTEN, schedule.declaration.alert_after or 0, len(runs) / 4):
        return None
    # It is over once the schedule has succeeded for more than twice as long as it did between any two failures.
    longest_calm = max(later - earlier - 1 for earlier, later in pairwise(failed))
    if len(runs) - 1 - failed[-1] > 2 * longest_calm:
        return None
    these = JobFilter(states=(FAILED,), schedule=schedule.key)
    last = next(iter(job_queries.page(view.conn, these, 1, None)), None)
    error, mend = last and last.error, "The problem ends once its runs succeed for a while."
    what = f"failed {len(failed)} of its last {len(runs)} runs" + (f": {error}" if error else "")
    remedy = f"See them with {command_for('list', these)}, and mend the cause. {mend}"
    about = {"since": last and last.finished_at, "job": last, "count": len(failed)}
    return _about(schedule, "schedule_failing", what, error or "Its runs often fail.", remedy, **about)


def _success_overdue(schedule: Schedule, view: SystemView) -> Problem | None:
    within, since = schedule.declaration.expect_success_within, schedule.last_success_at or schedule.created_at
    if within is None or (view.now - since).total_seconds() <= within:
        return None
    if schedule.resumed_at and (view.now - schedule.resumed_at).total_seconds() <= LATE_AFTER:
        return None  # A schedule that was just resumed gets a moment to catch up.
    what, cause = f"has not succeeded for {brief(view.now - since)}", f"A success is expected within {brief(within)}."
    remedy = f"See its runs with {command('jobs list --schedule {}', schedule.key)}, then {_run_now(schedule)}."
    return _about(schedule, "schedule_silent", what, cause, remedy, since=since, console_remedy="`!` runs it now.")


def _unfinished(schedule: Schedule, last: Job | None, view: SystemView) -> Problem | None:
    """Reports a latest run that has neither succeeded nor failed."""
    if not (last and last.finished_at and (view.now - last.finished_at).total_seconds() <= RECENT):
        return None
    if last.state == EXPIRED:
        return _expired(schedule, last, view)
    # A run that failed and was cancelled afterwards counts as failed in `recent`.
    was_stopped = last.state == CANCELLED and last.started_at and schedule.recent[-1:] == [CANCELLED]
    return _cancelled(schedule, last, view) if was_stopped and not schedule.open_runs else None


def _cancelled(schedule: Schedule, last: Job, view: SystemView) -> Problem:
    what = f"did not finish its run of {clock(last.occurrence or last.perform_at, view.now)}, which was cancelled"
    cause = f"Job {last.id} had begun, so its work may be half done."
    remedy = f"Run it with {_run_now(schedule)}, or wait for its next run."
    details = {"since": last.finished_at, "job": last, "console_remedy": "`!` runs it now; or wait for its next run."}
    return _about(schedule, "schedule_cancelled", what, cause, remedy, **details)


def _expired(schedule: Schedule, last: Job, view: SystemView) -> Problem:
    what = f"was due {clock(last.perform_at, view.now)}, {brief(view.now - last.perform_at)} ago, and expired unrun"
    cause = "No worker started the run within expires_after."
    remedy = f"Run it with {_run_now(schedule)}, or wait for its next run."
    return _about(
        schedule, "expiries", what, cause, remedy, since=last.finished_at, job=last, console_remedy="`!` runs it now."
    )


def _conflict(schedule: Schedule, declarers: list[WorkerInfo]) -> Problem | None:
    versions = {worker.schedules[schedule.key]: worker.label for worker in declarers}
    if len(versions) > 1:
        what = f"differs between {' and '.join(versions.values())}"
        cause = "Live workers have different versions of it, or hosts in different zones. The last to start decides."
        remedy = "Finish the deploy, so that all run the same code. If the hosts' zones differ, give it a timezone."
    elif versions and not schedule.declaration.matches(*versions):
        what = f"differs between {declarers[0].label} and a worker that has ended"
        cause = "All follow the version of the last worker to start, and no running worker has that version."
        remedy = f"Restart a worker, which writes its own version: {command('soft-restart')}."
    else:
        return None
    return _about(schedule, "schedule_conflict", what, cause, remedy)
