"""What is measured, with which settings, and what Workhorse aims for."""

from pathlib import Path
from typing import NamedTuple

OURS = "workhorse"
OURS_ASYNC = "workhorse-async"
GRAPHILE = "graphile"
NODE_MODULES = Path(__file__).resolve().parent.parent / ".node-peers/node_modules"
DATABASES = ("sqlite", "mariadb", "postgres")
MEASURES = ("drain", "tuned", "enqueue", "latency", "delayed")
ROUND_TRIP_DELAY = 0.002


def _ours(drain, tuned, delayed=None):
    return {
        "drain": [f"n={drain} pool_size=10"],
        "tuned": [f"n={tuned} pool_size=200", f"n={tuned} pool_size=1000"],
        "enqueue": ["n=1000"],
        "latency": ["n=25"],
        "delayed": [f"n={delayed} pool_size=10"] if delayed else [],
    }


# Database -> system -> measure -> the settings to try, as benchmarks.measure takes them; the best counts.
# Each `n` is about a second's work or less, so slow systems get fewer jobs.
SETTINGS = {
    "sqlite": {
        OURS: _ours(drain=20_000, tuned=60_000),
        "huey": {
            "drain": ["n=3000 concurrency=10"],
            "tuned": ["n=3000 concurrency=1"],
            "enqueue": ["n=1000"],
            "latency": ["n=25"],
        },
    },
    "mariadb": {
        OURS: _ours(drain=3000, tuned=12_000, delayed=500),
        "huey": {
            "drain": ["n=500 concurrency=10"],
            "tuned": ["n=500 concurrency=2"],
            "enqueue": ["n=1000"],
            "latency": ["n=25"],
            "delayed": ["n=150 concurrency=10"],
        },
        "celery": {
            "drain": ["n=250 concurrency=10"],
            "tuned": ["n=250 pool=solo"],
            "enqueue": ["n=200"],
            "latency": ["n=15"],
            "delayed": ["n=40 concurrency=10"],
        },
    },
    "postgres": {
        OURS: _ours(drain=6000, tuned=25_000, delayed=1000),
        OURS_ASYNC: {
            "drain": ["n=6000 coroutine=1 pool_size=10"],
            "tuned": ["n=25000 coroutine=1 pool_size=1000", "n=25000 coroutine=1 pool_size=4000"],
        },
        GRAPHILE: {"drain": ["n=8000 concurrency=10 local=11"], "tuned": ["n=25000 concurrency=24 local=2000"]},
        "pgqueuer": {
            "drain": ["n=4000 concurrency=10 batch=5"],
            "tuned": ["n=20000 batch=1000 pool=4"],
            "enqueue": ["n=1000"],
            "latency": ["n=25"],
            "delayed": ["n=600 concurrency=10 batch=5"],
        },
        "oban": {  # its plans are better without fresh statistics
            "drain": ["n=2500 concurrency=10 analyze=0"],
            "tuned": ["n=4000 concurrency=500 analyze=0"],
            "enqueue": ["n=1000"],
            "latency": ["n=25"],
            "delayed": ["n=500 concurrency=10 analyze=0"],
        },
        "procrastinate": {  # no setting makes it faster, so it has no tuned run
            "drain": ["n=500 concurrency=10 pool=10"],
            "enqueue": ["n=500"],
            "latency": ["n=25"],
            "delayed": ["n=100 concurrency=10 pool=10"],
        },
    },
}
SYSTEMS = tuple(dict.fromkeys(system for systems in SETTINGS.values() for system in systems))
OUR_SYSTEMS = (OURS, OURS_ASYNC)
PYTHON_PEERS = tuple(system for system in SYSTEMS if system not in (*OUR_SYSTEMS, GRAPHILE))


class Goal(NamedTuple):
    """Our `figure` over the best peer's must reach the database's target, or stay under it for a time."""

    title: str
    measure: str
    figure: str
    targets: dict
    peer_figure: str | None = None  # if it is not the same figure
    ours: str = OURS
    peers: tuple = PYTHON_PEERS

    @property
    def lower_is_better(self):
        return self.figure.endswith("_ms")


GOALS = (
    Goal("Drain/s, 10 at a time", "drain", "jobs_per_s", {"postgres": 2, "mariadb": 4, "sqlite": 3}),
    Goal("Drain/s, tuned", "tuned", "jobs_per_s", {"postgres": 2, "mariadb": 12, "sqlite": 6}),
    Goal("Async drain/s, 10 at a time", "drain", "jobs_per_s", {"postgres": 2}, ours=OURS_ASYNC, peers=("pgqueuer",)),
    Goal("Async drain/s, tuned", "tuned", "jobs_per_s", {"postgres": 2}, ours=OURS_ASYNC, peers=("pgqueuer",)),
    Goal("Drain/s beside Node.js, 10 at a time", "drain", "jobs_per_s", {"postgres": 1.5}, peers=(GRAPHILE,)),
    Goal("Drain/s beside Node.js, tuned", "tuned", "jobs_per_s", {"postgres": 1.25}, peers=(GRAPHILE,)),
    Goal("Enqueue/s, single", "enqueue", "single_per_s", {"postgres": 1, "mariadb": 1, "sqlite": 1}),
    Goal("Enqueue/s, bulk", "enqueue", "bulk_per_s", {"postgres": 1.5}),
    # No peer has a bulk enqueue on these two.
    Goal("Enqueue/s, bulk : single", "enqueue", "bulk_per_s", {"mariadb": 8, "sqlite": 8}, "single_per_s"),
    Goal("Enqueue to start, p50 ms", "latency", "p50_ms", {"postgres": 1, "mariadb": 0.1, "sqlite": 0.1}),
    Goal("Drain/s, 2 ms round trips", "delayed", "jobs_per_s", {"postgres": 1, "mariadb": 1}),
)
