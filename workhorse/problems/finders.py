"""The one list of what is wrong. The console, `workhorse check`, the metrics and the alerts all use it.

One cause makes one entry: a problem that follows from another is left out, or becomes a detail of that one.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from workhorse.alerts import problems as alerts
from workhorse.batches import problems as batches
from workhorse.db.connection import Connection
from workhorse.model.text import counted
from workhorse.problems import backlogs, database, jobs, queues, running, workers
from workhorse.problems.kinds import Problem
from workhorse.problems.queues import NO_WORKER_RUNS
from workhorse.problems.remedies import some
from workhorse.problems.view import SystemView
from workhorse.schedules import missed
from workhorse.schedules import problems as schedules

_AREAS = (running, jobs, batches, queues, backlogs, schedules, missed, workers, database, alerts)

_HOLD_A_QUEUE = ("stuck", "blocked", "held")


def find_problems(conn: Connection) -> list[Problem]:
    view = SystemView(conn)
    found = _without_effects([problem for area in _AREAS for problem in area.find(view)], view)
    return sorted(found, key=lambda problem: (problem.rank, -(problem.count or 0), problem.key))


def _without_effects(found: Sequence[Problem], view: SystemView) -> list[Problem]:
    causes = _Causes(found, view)
    kept, held_up = [], defaultdict[str, dict[str, None]](dict)
    for problem in found:
        if (cause := causes.of(problem)) is None:
            kept.append(problem)
        elif problem.schedule and problem.schedule != cause.schedule:
            held_up[cause.key][problem.schedule] = None
    return [_naming(problem, list(held_up[problem.key])) for problem in kept]


def summary_tells_cause(problem: Problem) -> bool:
    return problem.cause.removesuffix(".").casefold() in problem.summary.casefold()


def _naming(problem: Problem, schedules: list[str]) -> Problem:
    if not schedules:
        return problem
    line = f"it holds up {counted(len(schedules), 'schedule')}: {some(schedules)}"
    return msgspec.structs.replace(problem, details=(*problem.details, line))


class _Causes:
    def __init__(self, found: Sequence[Problem], view: SystemView) -> None:
        self._view = view
        self._by_key = {problem.key: problem for problem in found}
        by_kind = {problem.kind: problem for problem in found}
        self._write_lock = by_kind.get("write_lock")
        self._no_worker = self._by_key.get(NO_WORKER_RUNS) or by_kind.get("no_worker")
        self._by_queue = {one.queue: one for one in found if one.kind in _HOLD_A_QUEUE and one.queue}
        self._by_job = {one.job.id: one for one in found if one.kind in _HOLD_A_QUEUE and one.job}

    def of(self, problem: Problem) -> Problem | None:
        """Returns the problem that this one follows from, if there is one."""
        match problem.kind:
            case "no_worker":
                return self._by_key.get(NO_WORKER_RUNS)
            case "schedule_silent":
                return self._no_worker
            case "schedule_late":
                return self._no_worker or self._write_lock or self._of_lateness(problem)
            case "schedule_hung":
                # Whichever of the two was announced stays, so that the one condition alerts once.
                late = self._by_key.get(f"schedule_late:{problem.schedule}")
                return None if problem.key in self._view.announced else late
            case "worker_dead" | "worker_stalled":
                return self._by_key.get(f"stuck:worker {problem.worker_id}")
            case "backlog" | "not_polling":
                return self._write_lock
        return None

    def _of_lateness(self, late: Problem) -> Problem | None:
        hung = self._by_key.get(f"schedule_hung:{late.schedule}")
        if hung and hung.key in self._view.announced:
            return hung
        if late.queue:
            return self._by_queue.get(late.queue)
        return self._by_job.get(late.job.id) if late.job else None
