"""Small sums of many attempts, which can be added to each other. Lengths of time are in seconds."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import msgspec

# Each bucket's number, and how many values fell into it. A bucket is 9% wider than the one before.
Histogram = dict[int, int]

MOST_NAMES = 1_000
OTHER_NAMES = "(other names)"
SLOWEST_KEPT = 5

_SHORTEST = 0.0001
_BUCKETS_PER_DOUBLING = 8


def histogram_of(values: Sequence[float], *, unit: float = 1) -> Histogram:
    """Counts by bisection, so that Python does no work for each value. `unit` of the values make a second."""
    found: Histogram = {}
    ordered, start = sorted(values), 0
    while start < len(ordered):
        bucket = int(math.log2(max(ordered[start] / unit / _SHORTEST, 1)) * _BUCKETS_PER_DOUBLING)
        end = bisect_left(ordered, _lower_edge(bucket + 1) * unit, start + 1)
        found[bucket] = found.get(bucket, 0) + end - start
        start = end
    return found


def _lower_edge(bucket: float) -> float:
    return _SHORTEST * math.pow(2, bucket / _BUCKETS_PER_DOUBLING)


def add_to(total: Histogram, more: Histogram) -> Histogram:
    for bucket, count in more.items():
        total[bucket] = total.get(bucket, 0) + count
    return total


def size(histogram: Histogram) -> int:
    return sum(histogram.values())


def quantile(histogram: Histogram, fraction: float) -> float:
    """Returns the value that this fraction of a histogram lies below, or 0 if it is empty."""
    left = fraction * size(histogram)
    for bucket in sorted(histogram):
        if left <= histogram[bucket]:
            return _lower_edge(bucket + left / histogram[bucket])
        left -= histogram[bucket]
    return 0.0


class Tally(msgspec.Struct, array_like=True, gc=False):
    """Attempts of one job name. One that was snoozed or cancelled is neither a success nor a failure."""

    runs: int = 0
    time: float = 0
    began_at: int = 0  # When the first of them began, in the database's microseconds.
    successes: Histogram = {}
    failures: Histogram = {}
    waits: Histogram = {}
    slowest: list[tuple[float, int, int, bool]] = []  # Duration, job id, when it ended, and whether it failed.

    def add(self, other: "Tally") -> None:
        self.began_at = min(self.began_at, other.began_at) if self.runs else other.began_at
        self.runs += other.runs
        self.time += other.time
        add_to(self.successes, other.successes)
        add_to(self.failures, other.failures)
        add_to(self.waits, other.waits)
        self.slowest = sorted(self.slowest + other.slowest, reverse=True)[:SLOWEST_KEPT]

    @classmethod
    def of(
        cls, ids: Sequence[int], durations: Sequence[float], waits: Sequence[int], ended_at: int, failed: bool | None
    ) -> "Tally":
        """Sums up attempts that ended alike. `waits` are in microseconds, as claims have them."""
        ordered = sorted(durations)
        slowest, index = [], -1
        for duration in ordered[-SLOWEST_KEPT:]:
            is_tie = index >= 0 and durations[index] == duration
            index = durations.index(duration, index + 1 if is_tie else 0)
            slowest.append((round(duration, 6), ids[index], ended_at, bool(failed)))
        histogram = histogram_of(ordered)
        return cls(
            runs=len(ids),
            time=round(sum(ordered), 6),
            began_at=ended_at - round(ordered[-1] * 1e6),
            successes=histogram if failed is False else {},
            failures=histogram if failed else {},
            waits=histogram_of(waits, unit=1e6),
            slowest=slowest[::-1],
        )


def add_by_name(total: dict[str, Tally], more: Mapping[str, Tally]) -> dict[str, Tally]:
    """Adds `more` into `total`, where the names past the limit share one entry."""
    for name, tally in more.items():
        if name not in total:
            name = name if len(total) < MOST_NAMES else OTHER_NAMES
            total.setdefault(name, Tally())
        total[name].add(tally)
    return total
