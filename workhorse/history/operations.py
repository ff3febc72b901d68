"""Job names: how each of them fares, and pausing one."""

import builtins
from collections import defaultdict

from workhorse.history import summaries
from workhorse.history.records import JobType, SlowRun
from workhorse.history.tallies import Histogram, Tally, quantile, size
from workhorse.limits import steering
from workhorse.model.errors import Refused
from workhorse.model.records import Pause
from workhorse.model.text import checked_name
from workhorse.model.times import SECOND, Duration, from_micros
from workhorse.ops.base import Operations, checked_limit, current_actor, pause_terms
from workhorse.ops.reports import checked_range


class Types(Operations):
    """Tells how each job name fares, and pauses one. `since` reaches back up to 30 days."""

    def list(self, since: Duration = "1h") -> builtins.list[JobType]:
        """Returns the names that have run in the last `since`, or are paused or slow, by the time that they took."""
        periods = self._store.read(summaries.periods, checked_range(since))
        slowdowns, pauses = {one.name: one for one in self._store.read(summaries.slowdowns)}, self.paused()
        totals: dict[str, Tally] = defaultdict(Tally, {name: Tally() for name in (*slowdowns, *pauses)})
        for period in periods.tallies:
            for name, tally in period.items():
                totals[name].add(tally)
        all_time = sum(total.time for total in totals.values())
        found = []
        for name, total in totals.items():
            series = (period.get(name) for period in periods.tallies)
            p50, p95 = _quantiles(total.successes or total.failures, total.slowest[0][0] if total.slowest else 0)
            wait, wait_p95 = _quantiles(total.waits)
            found.append(
                JobType(
                    name,
                    share=total.time / all_time if all_time else 0.0,
                    time=total.time,
                    runs=total.runs,
                    failures=size(total.failures),
                    p50=p50,
                    p95=p95,
                    wait=wait,
                    wait_p95=wait_p95,
                    series=[tally.time / tally.runs if tally else None for tally in series],
                    series_start=from_micros(periods.start),
                    series_step=periods.width / SECOND,
                    slowdown=slowdowns.get(name),
                    pause=pauses.get(name),
                )
            )
        return sorted(found, key=lambda one: (-one.time, one.name))

    def slowest(self, name: str, since: Duration = "1h", *, limit: int | None = None) -> builtins.list[SlowRun]:
        """Returns the slowest runs of a name, slowest first. Only a few are kept of each period."""
        checked_name(name, "a job's name")
        periods = self._store.read(summaries.periods, checked_range(since), name).tallies
        runs = sorted((run for period in periods if name in period for run in period[name].slowest), reverse=True)
        return [SlowRun(id, took, from_micros(at), failed) for took, id, at, failed in runs[: checked_limit(limit)]]

    def paused(self) -> dict[str, Pause]:
        """Returns the paused job names, each with its pause."""
        return self._store.read(steering.pauses, steering.NAME_PAUSE)

    def pause(self, name: str, reason: str | None = None, *, duration: Duration | None = None) -> None:
        """Lets running jobs of this name finish, and no further one start. With `duration`, it ends by itself."""
        name = checked_name(name, "a job's name")
        self._store.write(steering.pause, steering.NAME_PAUSE, name, *pause_terms(reason, duration))
        self._announce()

    def resume(self, name: str) -> None:
        """Ends the pause of a job name. Raises `Refused` if it is not paused."""
        if not self._store.write(
            steering.lift, steering.NAME_PAUSE, checked_name(name, "a job's name"), current_actor()
        ):
            raise Refused(f"the jobs named {name!r} are not paused")
        self._announce()


def _quantiles(histogram: Histogram, longest: float = float("inf")) -> tuple[float | None, float | None]:
    """Returns p50 and p95. An estimate within a bucket is never more than the longest value."""
    if not histogram:
        return None, None
    return min(quantile(histogram, 0.5), longest), min(quantile(histogram, 0.95), longest)
