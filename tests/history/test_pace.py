import random

import pytest

from workhorse.history.pace import Pace
from workhorse.history.tallies import MOST_NAMES, OTHER_NAMES, Tally, add_by_name, histogram_of, quantile, size
from workhorse.model.times import SECOND


def alarms(durations, *, batch=1, every=1):
    """Returns whether the name counts as slow after each batch of runs, which come `every` seconds."""
    pace, found = Pace(), []
    for start in range(0, len(durations), batch):
        at = 10**15 + start * every * SECOND
        pace.add(histogram_of(durations[start : start + batch]), at, at)
        found.append(pace.is_slow)
    return found


def around(median, count, spread=0.3):
    draw = random.Random(count)
    return [median * draw.lognormvariate(0, spread) for _ in range(count)]


def test_quantiles_are_close_at_any_scale():
    for median in (0.002, 1, 5_000):
        values = sorted(around(median, 1_001, spread=1))
        histogram = histogram_of(values)
        assert size(histogram) == 1_001
        assert [quantile(histogram, part) for part in (0.5, 0.95)] == pytest.approx([values[500], values[950]], 0.09)
    assert size(histogram_of([0, -1, 0.0001, 0.0002])) == 4


def test_the_slowest_runs_keep_their_ids_also_in_a_tie():
    tally = Tally.of(range(7), [1, 3, 3, 2, 9, 0, 0], [0] * 7, 0, False)
    assert sorted(id for _, id, *_ in tally.slowest) == [0, 1, 2, 3, 4]


def test_names_past_the_limit_share_an_entry():
    total = add_by_name({}, {f"name {n}": Tally(runs=1) for n in range(MOST_NAMES + 50)})
    assert len(total) == MOST_NAMES + 1 and total[OTHER_NAMES].runs == 50


@pytest.mark.parametrize("batch", [1, 7, 50])
@pytest.mark.parametrize("mix", [(1,), (0.1, 10)])
def test_a_slowdown_is_found_and_ends_with_the_recovery(batch, mix):
    def runs(median, count):
        return [value * mix[n % 4 == 0 and len(mix) - 1] for n, value in enumerate(around(median, count))]

    found = alarms(runs(0.5, 350) + runs(5, 350) + runs(0.5, 350), batch=batch)
    third = len(found) // 3
    assert not any(found[:third]) and all(found[third + third // 4 : 2 * third]) and not found[-1]


def test_a_slowdown_ends_when_it_has_become_the_usual():
    found = alarms([1] * 50 + [10] * 50, every=3_600)
    assert found[55] and not any(found[80:])


@pytest.mark.parametrize(
    "durations",
    [
        [1] * 3 + [10] * 5,
        [1] * 100 + [10] * 5 + [1] * 20,
        [0.001] * 100 + [0.05] * 100,
        around(1, 5_000, spread=1),
        [random.Random(n).choice([0.01, 0.01, 5]) for n in range(5_000)],
        [0.01, 0.01, 0.01, 5] * 50 + [5] * 30,
    ],
    ids=["little history", "a few slow runs", "milliseconds", "a wide spread", "mixed", "mixed, with a streak"],
)
def test_no_false_alarm(durations):
    assert not any(alarms(durations))
