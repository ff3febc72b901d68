"""The one list of what is wrong. The console, `workhorse check`, the metrics and the alerts all use it."""

from workhorse.alerts import problems as alerts
from workhorse.batches import problems as batches
from workhorse.db.connection import Connection
from workhorse.problems import backlogs, database, jobs, queues, running, workers
from workhorse.problems.causes import without_effects
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView
from workhorse.schedules import missed
from workhorse.schedules import problems as schedules

_AREAS = (running, jobs, batches, queues, backlogs, schedules, missed, workers, database, alerts)


def find_problems(conn: Connection) -> list[Problem]:
    view = SystemView(conn)
    found = without_effects([problem for area in _AREAS for problem in area.find(view)], view)
    return sorted(found, key=lambda problem: (problem.rank, -(problem.count or 0), problem.key))
