"""How long a job name usually takes, and whether it has become slower. Times are the database's microseconds."""

import msgspec

from workhorse.history.records import Usual
from workhorse.history.tallies import Histogram, add_to, quantile, size
from workhorse.model.times import MINUTE

_DAY = 24 * 60 * MINUTE
_RUNS_BEFORE, _RUNS_AFTER, _RUNS_TO_JUDGE = 10, 8, 5
_RUNS_AFTER_IF_RARE = 4  # For a job that runs rarely, this many slow runs are enough once they span an hour.
_SUSPECT_FACTOR, _SLOW_FACTOR = 2, 3
_NOISE = 0.1  # Seconds. A busy host delays any job by less than this.


class Pace(msgspec.Struct, omit_defaults=True):
    """The durations of one name's successes.

    Runs are compared with `settled`. They gather in `lately` first, so that the first slow ones of a slowdown, which
    come among fast ones, do not spoil what they are compared with. The `streak` is the latest slow runs.
    """

    settled: Histogram = {}
    settled_at: int = 0
    lately: Histogram = {}
    streak: Histogram = {}
    streak_since: int = 0
    calm_until: int = 0  # The last run before the streak.
    latest: Histogram = {}  # These will prolong the streak or end it, once there are enough of them.
    is_slow: bool = False
    deploy_id: int | None = None  # The deploy at the start of the slowdown.
    last_at: int = 0

    def add(self, runs: Histogram, began_at: int, at: int) -> None:
        """Takes in successes that ended at about the same time. Call it in the order of time."""
        add_to(self.latest, runs)
        if size(self.latest) >= min(size(self.streak), _RUNS_TO_JUDGE):
            is_known = size(self.settled) >= _RUNS_BEFORE
            if is_known and quantile(self.latest, 0.5) >= _SUSPECT_FACTOR * quantile(self.settled, 0.5):
                self._prolong_streak(began_at, at)
            else:
                self._end_streak()
        self.last_at = max(self.last_at, at)
        self._settle(at)

    def _prolong_streak(self, began_at: int, at: int) -> None:
        if not self.streak:
            self.streak_since, self.calm_until = began_at, self.last_at
        self.streak, self.latest = add_to(self.streak, self.latest), {}
        lasted = at - self.streak_since
        if lasted > _DAY and size(self.streak) >= _RUNS_BEFORE:  # The new time has become the usual.
            self.settled, self.settled_at, self.lately, self.streak = self.streak, at, {}, {}
            self._end_streak()
        elif not self.is_slow and size(self.streak) >= (_RUNS_AFTER_IF_RARE if lasted > 60 * MINUTE else _RUNS_AFTER):
            self.is_slow = self._is_streak_slow()

    def _is_streak_slow(self) -> bool:
        """All of the range must have moved, or a name with mixed durations would alarm whenever long runs come."""
        before, after = self.settled, self.streak
        return (
            quantile(after, 0.5) - quantile(before, 0.5) >= _NOISE
            and all(quantile(after, part) >= _SLOW_FACTOR * quantile(before, part) for part in (0.25, 0.5))
            and quantile(after, 0.95) >= _SUSPECT_FACTOR * quantile(before, 0.95)
        )

    def _end_streak(self) -> None:
        if self.deploy_id is None:  # Slow runs that no deploy explains are a part of how this name behaves.
            add_to(self.lately, self.streak)
        add_to(self.lately, self.latest)
        self.streak, self.latest, self.is_slow, self.deploy_id = {}, {}, False, None

    def _settle(self, at: int) -> None:
        known, new = size(self.settled), size(self.lately)
        is_aged = at - self.settled_at > _DAY and new >= _RUNS_BEFORE
        if not self.streak and (known < _RUNS_BEFORE or new >= known or is_aged):
            if is_aged:  # Earlier days count for less and less.
                self.settled = {bucket: count // 2 for bucket, count in self.settled.items() if count > 1}
            self.settled, self.settled_at, self.lately = add_to(self.settled, self.lately), at, {}

    def usual(self) -> Usual:
        runs = add_to(dict(self.settled), self.lately)
        if not self.is_slow:
            add_to(add_to(runs, self.streak), self.latest)
        return Usual(size(runs), quantile(runs, 0.5), quantile(runs, 0.95))

    def is_slow_at(self, now: int) -> bool:
        """A name that no longer runs is no longer slow. A nightly one still is."""
        return self.is_slow and now - self.last_at < _DAY + 120 * MINUTE
