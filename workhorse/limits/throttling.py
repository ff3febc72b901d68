"""Whether it is its rate that holds a queue back. That is as intended, and so never a problem."""

from collections.abc import Iterable, Sequence

from workhorse.core.queues.records import Queue
from workhorse.limits import budgets
from workhorse.limits.rates import interval_of
from workhorse.model.records import Job
from workhorse.model.times import SECOND, brief
from workhorse.problems.view import SystemView

# A queue that reaches this share of its rate is as fast as it may be.
_KEEPS_UP_FROM = 0.8
# With fewer starts within `max_wait`, counting them says nothing.
_ENOUGH_STARTS = 5
# Seconds. A slow queue stays throttled while the job that it has let through gets to a worker.
_TIME_TO_START = 1.0


def spacing(rate: str) -> float:
    """Returns the seconds between two starts."""
    return interval_of(rate) / SECOND


class Throttles:
    """The budgets of some queues. For queues with no rate, it reads nothing."""

    def __init__(self, view: SystemView, queues: Iterable[str]) -> None:
        self._view = view
        rated = [queue for queue in queues if view.settings.rule(queue).rate]
        self._next_starts = budgets.next_starts(view.conn, rated)
        self._waiting = budgets.throttled(view.conn, rated)

    def _next_in(self, queue: str) -> float:
        """Returns the seconds until the next start is allowed, or minus those since it has been."""
        return (self._next_starts.get(queue, self._view.now) - self._view.now).total_seconds()

    def holds(self, queue: str, running: Sequence[Job]) -> bool:
        """Returns whether the queue's next job waits for the rate, rather than for a slot."""
        rule = self._view.settings.rule(queue)
        if rule.rate is None or queue not in self._next_starts:
            return False
        if len(running) < rule.concurrency:
            on_its_way = _TIME_TO_START if spacing(rule.rate) >= _TIME_TO_START else 0
            return queue in self._waiting or self._next_in(queue) > -on_its_way
        if self._next_in(queue) <= 0:
            return False
        usual = self._view.usual(job.name for job in running).values()
        return all(one.p50 < rule.concurrency * spacing(rule.rate) for one in usual)

    def explains(self, queue: Queue, leaving: float) -> bool:
        """Returns whether the rate explains a backlog, from which so many jobs leave in a minute.

        Around each start, even a throttled queue waits for a worker or a slot for a moment.
        """
        if queue.rate is None:
            return False
        apart, max_wait = spacing(queue.rate), self._view.max_wait(queue.name)
        if _ENOUGH_STARTS * apart > max_wait and queue.name in self._next_starts:
            return -self._next_in(queue.name) < max_wait
        return leaving >= _KEEPS_UP_FROM * 60 / apart

    def in_words(self, queue: Queue) -> str:
        next_in = self._next_in(queue.name)
        return f"its rate is {queue.rate}" + (f", next start in {brief(next_in)}" if next_in >= 2 else "")

    def done_in(self, queue: Queue) -> float:
        """Returns the seconds until the last of the jobs that are due now may start."""
        return max(self._next_in(queue.name), 0) + (queue.due - 1) * spacing(str(queue.rate))
