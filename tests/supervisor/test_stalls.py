"""Whom the supervisor blames for a stall, from what it sees of the worker's threads in one look after another."""

import itertools
from types import SimpleNamespace

import pytest

from workhorse.supervisor import stalls

ENDED, HOLDER = 15, 65  # The first is overdue and has no thread. The second has one, and no timeout.
HOLDER_SLEEPS, HOLDER_WAKES = ({HOLDER}, {HOLDER}, False), ({HOLDER}, set(), True)


@pytest.mark.parametrize(("looks", "blamed"), [([HOLDER_SLEEPS, HOLDER_WAKES], []), ([HOLDER_WAKES], [ENDED])])
def test_a_job_is_blamed_only_if_no_look_points_at_another(monkeypatch, looks, blamed):
    worker = SimpleNamespace(record=SimpleNamespace(ticks=1), process=SimpleNamespace(returncode=None))
    seen, seconds, killed_for = itertools.cycle(looks), itertools.count(), []

    def now():
        if (second := next(seconds)) == 60:
            worker.record.ticks += 1
        return second

    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(stalls, "_watch_threads", lambda _: next(seen))
    monkeypatch.setattr(stalls.Stalls, "_overdue", lambda *_: {ENDED})
    monkeypatch.setattr(stalls.Stalls, "_kill", lambda _, __, jobs: killed_for.extend(jobs))
    stalls.Stalls(None)._follow(worker, 1)
    assert killed_for == blamed
