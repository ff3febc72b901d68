"""The one list of what is wrong. The console, `workhorse check`, the metrics and the alerts all use it.

One cause makes one entry: a problem that follows from another is left out, or becomes a detail of that one.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from workhorse.alerts import problems as alerts
from workhorse.batches import problems as batches
from workhorse.db.connection import Connection
from workhorse.db.dialects import faults
from workhorse.history import outages
from workhorse.model.text import counted
from workhorse.model.times import from_micros
from workhorse.problems import backlogs, database, database_faults, jobs, queues, retries, running, standstills, workers
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import NO_WORKER_RUNS
from workhorse.problems.remedies import some
from workhorse.problems.view import SystemView
from workhorse.schedules import missed
from workhorse.schedules import problems as schedules

_AREAS = (running, jobs, retries, batches, queues, backlogs, schedules, missed, workers, database, alerts)

_HOLD_A_QUEUE = ("stuck", "blocked", "held")
_DATABASE_FAULTS = ("disk_full", "read_only", "no_connections", "write_lock")
_STOP_WORK = (*_DATABASE_FAULTS, "not_polling", "deadlock", "standstill")
_ABSENCES = ("stuck", "boot_failed", "worker_stalled", "worker_dead")
# What a database that takes no work brings about. Their remedies need a write, or would make it worse.
FOLLOW_FROM_A_FAULT = (
    *("write_lock", "not_polling", "unserved", "no_worker", "backlog", "blocked", "deadlock", "standstill"),
    *("locked_long", "overrunning", "running_long", "lock_wait", "slowdown"),
    *("schedule_late", "schedule_hung", "schedule_silent"),
    *_ABSENCES,
)


def find_problems(conn: Connection) -> list[Problem]:
    return find_with_effects(conn)[0]


def find_with_effects(conn: Connection) -> tuple[list[Problem], set[str]]:
    """Returns the problems, and the keys of those that are left out because they follow from one of these."""
    view = SystemView(conn)
    found = [problem for area in _AREAS for problem in area.find(view)]
    found += filter(None, [database_faults.find(view, found)])
    if not any(problem.kind in _STOP_WORK for problem in found):
        found += standstills.unexplained(view)
    causes = _without_effects(found, view)
    effects = {problem.key for problem in found} - {problem.key for problem in causes}
    return sorted(causes, key=lambda problem: (problem.rank, -(problem.count or 0), problem.key)), effects


def _without_effects(found: Sequence[Problem], view: SystemView) -> list[Problem]:
    causes = _Causes(found, view)
    kept, held_up = [], defaultdict[str, dict[str, None]](dict)
    for problem in found:
        if (cause := causes.of(problem)) is None:
            kept.append(problem)
        elif problem.schedule and problem.schedule != cause.schedule:
            held_up[cause.key][problem.schedule] = None
    if causes.nobody_runs and causes.absence in kept:
        kept[kept.index(causes.absence)] = _standing_for(causes.absence, causes.nobody_runs)
    return [_naming(problem, list(held_up[problem.key])) for problem in kept]


def _standing_for(absence: Problem, nobody_runs: Problem) -> Problem:
    """The problem of the last worker keeps its key when work begins to wait for it, so that it alerts only once."""
    return msgspec.structs.replace(absence, severity="critical", details=(*absence.details, nobody_runs.summary))


def summary_tells_cause(problem: Problem) -> bool:
    return problem.cause.removesuffix(".").casefold() in problem.summary.casefold()


def _naming(problem: Problem, schedules: list[str]) -> Problem:
    if not schedules:
        return problem
    line = f"it holds up {counted(len(schedules), 'schedule')}: {some(schedules)}"
    return msgspec.structs.replace(problem, details=(*problem.details, line))


def _of_the_last_worker(found: Sequence[Problem], view: SystemView) -> Problem | None:
    """Returns the problem that says why no worker runs. A worker that fell silent while others went on is not that."""
    since = from_micros(outages.no_worker_since(view.conn) or 0)
    last = {one.id for one in view.workers if (since - one.heartbeat_at).total_seconds() <= 2 * one.dead_after}
    absences = (one for one in found if one.kind in _ABSENCES and one.worker_id in last)
    return min(absences, key=lambda one: one.rank, default=None)


class _Causes:
    def __init__(self, found: Sequence[Problem], view: SystemView) -> None:
        self._view = view
        self._by_key = {problem.key: problem for problem in found}
        by_kind = {problem.kind: problem for problem in found}
        self._fault = next((by_kind[kind] for kind in _DATABASE_FAULTS if kind in by_kind), None)
        self._standstill = by_kind.get("deadlock") or self._by_key.get(standstills.HUNG_POOL)
        self.nobody_runs = self._by_key.get(NO_WORKER_RUNS) or by_kind.get("no_worker")
        self.absence = _of_the_last_worker(found, view) if self.nobody_runs else None
        self._no_worker = self.absence or self.nobody_runs
        self._ended_badly = {
            one.job.name: one for one in found if one.job and one.kind in ("crash", "schedule_failing")
        }
        self._by_queue = {one.queue: one for one in found if one.kind in _HOLD_A_QUEUE and one.queue}
        self._by_job = {one.job.id: one for one in found if one.kind in _HOLD_A_QUEUE and one.job}

    def of(self, problem: Problem) -> Problem | None:
        """Returns the problem that this one follows from, if there is one."""
        if self._fault and problem is not self._fault and self._follows_from_fault(problem):
            return self._fault
        match problem.kind:
            case "unserved" if problem.key == NO_WORKER_RUNS:
                return self.absence
            case "no_worker":
                return self.absence or self._by_key.get(NO_WORKER_RUNS)
            case "retrying":
                return self._ended_badly.get(problem.name or "")
            case "schedule_silent":
                return self._no_worker
            case "schedule_late":
                return self._no_worker or self._standstill or self._of_lateness(problem)
            case "schedule_hung":
                # Whichever of the two was announced stays, so that the one condition alerts once.
                late = self._by_key.get(f"schedule_late:{problem.schedule}")
                return None if problem.key in self._view.announced else late
            case "worker_dead" | "worker_stalled":
                return self._by_key.get(f"stuck:worker {problem.worker_id}")
            case "backlog":
                return self._standstill or self._by_key.get(standstills.UNEXPLAINED)
        return None

    def _follows_from_fault(self, problem: Problem) -> bool:
        assert self._fault
        if problem.kind in ("failures", "retrying", "schedule_failing"):
            return faults.named_by(problem.job.error if problem.job else None) == self._fault.kind
        # A stopped worker may be what holds SQLite's write lock, and then its own problem has the remedy.
        is_suspect = (
            self._view.conn.sql.single_writer and self._fault.kind == "write_lock" and problem.kind in _ABSENCES
        )
        return problem.kind in FOLLOW_FROM_A_FAULT and not is_suspect

    def _of_lateness(self, late: Problem) -> Problem | None:
        hung = self._by_key.get(f"schedule_hung:{late.schedule}")
        if hung and hung.key in self._view.announced:
            return hung
        if late.queue:
            return self._by_queue.get(late.queue)
        return self._by_job.get(late.job.id) if late.job else None
