"""Whether a schedule is late, and why."""

from datetime import datetime
from functools import cached_property

import msgspec

from workhorse.core import job_queries
from workhorse.limits.throttling import Throttles
from workhorse.model.records import Job, Pause
from workhorse.model.states import CANCELLED, HELD, LATER, PARKED, READY
from workhorse.model.times import SECOND, brief, clock
from workhorse.problems.diagnosis import SystemView, explain_job
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, declare_or_forget
from workhorse.schedules import catch_up, runs
from workhorse.schedules.records import Schedule

# Seconds that a schedule with no max_lateness may be behind.
LATE_AFTER = 60.0
# Seconds in which workers get round to what has just become possible, also across a restart.
REACTION_TIME = 10.0

_UNDECLARED = "no running worker has it"
_MOST_EXPLAINED = 20


class Lateness:
    def __init__(self, view: SystemView) -> None:
        self._view = view
        self._now = view.now
        self._explained = 0

    def problem_of(
        self, schedule: Schedule, current: Job | None, last: Job | None, *, is_declared: bool
    ) -> Problem | None:
        """Returns the problem, if it is late. `current` is its oldest open run, `last` the latest that ended."""
        limit = schedule.declaration.options.max_lateness
        allowed = LATE_AFTER if limit is None else max(limit / SECOND, 1)
        if current and self._is_left_waiting(current, allowed):
            why = f"its job #{current.id} {self._doing(current)}"
            return self._starved(schedule, current.perform_at, why, current)
        if last and self._stays_slow(schedule, last):
            why = f"its runs take longer than the time between them: #{last.id} took {brief(last.duration() or 0)}"
            remedy = "Schedule fewer runs, use `every`, or make it faster."
            return self._delayed(schedule, current, last) or self._late(schedule, last.perform_at, why, remedy, current)
        if current and schedule.declaration.waits_for_runs:
            return self._delayed(schedule, current, last)
        behind = schedule.lateness(self._now).total_seconds()
        if not is_declared and behind > min(allowed, REACTION_TIME):
            return self._late(schedule, schedule.next_at, _UNDECLARED, declare_or_forget(schedule.key))
        if behind > max(allowed, REACTION_TIME) and not self._has_just_ended(schedule):
            remedy = "See their logs, and look for a long transaction or a lock on the table workhorse_schedules."
            return self._late(schedule, schedule.next_at, "its workers are not firing it", remedy)
        return None

    def _stays_slow(self, schedule: Schedule, last: Job) -> bool:
        """Returns whether a lateness that was announced goes on, since the last run has outlasted its period too."""
        declared, took = schedule.declaration, last.duration()
        if not (took and last.finished_at and declared.cron and declared.waits_for_runs) or last.state == CANCELLED:
            return False
        if f"schedule_late:{schedule.key}" not in self._view.announced:
            return False
        following = catch_up.upcoming(declared, last.finished_at)
        return took > (catch_up.upcoming(declared, following) - following).total_seconds()

    def _starved(self, schedule: Schedule, due_at: datetime, why: str, run: Job) -> Problem:
        """Returns the problem of a run that waits. It is the victim, so the remedy acts on what is in its way."""
        view, keys, in_the_way = self._view, "", list[Job]()
        if run.queue in view.paused_queues:
            remedy = f"Let its queue go on: {command('queues resume {}', run.queue)}."
            keys = "`p` resumes its queue." if _has_key(view.paused_queues[run.queue]) else ""
        elif run.name in view.paused_names:
            name = run.name if run.name in view.name_pauses else schedule.declaration.job
            remedy = f"Let its job go on: {command('types resume {}', name)}."
            keys = "`p` resumes its job name." if _has_key(view.name_pauses.get(run.name)) else ""
        elif run.phase == PARKED and run.queue and Throttles(view, [run.queue]).holds(run.queue, ()):
            remedy = "Give the schedule a more urgent priority or a queue of its own, or raise its queue's rate."
        elif run.phase == PARKED:
            remedy = "Give the schedule a more urgent priority or a queue of its own, or raise its queue's limit."
            in_the_way = [job for job in view.held if job.queue == run.queue]
        else:
            remedy = "Start a worker that has room for it, or give the schedule a more urgent priority."
            in_the_way = view.held if run.phase == READY and view.is_pool_full(run.queue) else []
        if culprit := max(in_the_way, key=view.age, default=None):
            raises = " `+` does that." if run.phase == PARKED else ""
            keys = f"{remedy}{raises} `s` shows what #{culprit.id} {culprit.name} is doing."
        late = self._late(schedule, due_at, why, remedy, culprit or run)
        return msgspec.structs.replace(late, queue=run.queue, console_remedy=keys)

    def _age(self, moment: datetime) -> float:
        return (self._now - moment).total_seconds()

    def _is_left_waiting(self, job: Job, allowed: float) -> bool:
        if job.state != "waiting" or job.phase == LATER or job.attempt:
            return False
        # A job that catches up is born late, and still gets a moment to start.
        return self._age(job.perform_at) > allowed and self._age(job.created_at) > min(allowed, REACTION_TIME)

    def _has_just_ended(self, schedule: Schedule) -> bool:
        ended_at = self._uncounted_ends.get(schedule.key) or schedule.last_finished_at
        return ended_at is not None and abs(self._age(ended_at)) < REACTION_TIME

    @cached_property
    def _uncounted_ends(self) -> dict[str | None, datetime | None]:
        """By key, for runs that no worker has counted on their schedule's row yet."""
        return {job.schedule: job.finished_at for job in job_queries.get(self._view.conn, runs.ended(self._view.conn))}

    def _delayed(self, schedule: Schedule, job: Job | None, last: Job | None) -> Problem | None:
        if job is None:
            return None
        first_delayed = schedule.next_at
        if schedule.resumed_at and schedule.resumed_at > first_delayed:  # The pause caused the earlier delay.
            first_delayed = catch_up.upcoming(schedule.declaration, schedule.resumed_at)
        if catch_up.delays_two(schedule.declaration, first_delayed, self._now):
            due_at, why = schedule.next_at, f"held back by #{job.id}, which {self._doing(job)}"
        elif last and _was_delayed(schedule, job, last):
            # The problem goes on into the next run. Otherwise a schedule that is always slow would alert at each run.
            due_at, why = job.perform_at, f"held back by #{last.id}, and #{job.id} has yet to end in time"
        else:
            return None
        remedy = (
            f"Let job {job.id} finish, or {command('jobs cancel {}', job.id)}. "
            "A timeout keeps a run from holding back the next. If all runs are slow, schedule fewer or use `every`."
        )
        if job.phase not in HELD:
            return self._starved(schedule, due_at, why, job)
        keys = f"Let job {job.id} finish; or `s` shows where it is, and `x` cancels it."
        return msgspec.structs.replace(self._late(schedule, due_at, why, remedy, job), console_remedy=keys)

    def _doing(self, job: Job) -> str:
        if job.phase in HELD:
            return f"has run {brief(self._now - (job.locked_at or self._now))}"
        self._explained += 1
        if self._explained > _MOST_EXPLAINED:
            return "waits"
        why = explain_job(self._view, job)
        return why if why.startswith("waits") else f"waits: {why}"

    def _late(self, schedule: Schedule, due_at: datetime, why: str, remedy: str, job: Job | None = None) -> Problem:
        return Problem.of(
            "schedule_late",
            schedule.key,
            f"{schedule.key} was due {clock(due_at, self._now)}, {brief(self._now - due_at)} ago; {why}",
            cause=f"{why[0].upper()}{why[1:]}.",
            remedy=remedy,
            since=due_at,
            job=job,
            schedule=schedule.key,
        )


def is_for_want_of_a_worker(problem: Problem) -> bool:
    return problem.kind == "schedule_late" and problem.job is None and problem.summary.endswith(_UNDECLARED)


def _has_key(pause: Pause | None) -> bool:
    """Whether the console offers to end it. It offers no key for the pause of a job that snoozes."""
    return pause is not None and not pause.is_snooze


def _was_delayed(schedule: Schedule, job: Job, last: Job) -> bool:
    """Whether `job` comes on the heels of a run that held back two occurrences."""
    if last.state == CANCELLED or not (last.started_at and last.finished_at and job.occurrence):
        return False
    first_delayed = catch_up.upcoming(schedule.declaration, last.started_at)
    has_waited = job.occurrence <= last.finished_at
    return has_waited and catch_up.delays_two(schedule.declaration, first_delayed, last.finished_at)
