"""The store against a plain model, under random sequences of all that can happen to jobs, queues and batches.

WORKHORSE_MODEL_SECONDS=60 has each test go on with further seeds for that long. A failure names its seed and last
steps, and WORKHORSE_MODEL_SEED repeats that one.
"""

import inspect
import itertools
import os
import random
import time
from types import SimpleNamespace
from typing import get_args

import pytest

from tests.core import model_draws
from tests.core.model_run import STEPS, Run, with_own_clock
from tests.core.plain_model import Model
from workhorse import Workhorse
from workhorse.batches.operations import Batches
from workhorse.core import exchange, polls, survey
from workhorse.db.dialects.oracle import Oracle
from workhorse.history.operations import Types
from workhorse.model import retries
from workhorse.model.options import DefinitionOptions, EnqueueOptions, JobOptions
from workhorse.model.queues import Limits, QueueRule
from workhorse.ops.actions import Actions
from workhorse.ops.jobs import Jobs, Verb
from workhorse.ops.queues import Queues
from workhorse.schedules.operations import Schedules

SECONDS = float(os.environ.get("WORKHORSE_MODEL_SECONDS", 0))
SEED = os.environ.get("WORKHORSE_MODEL_SEED")
LENGTH = 60  # Steps

# All in which Oracle's statements differ from the others', apart from their spelling.
ORACLES_MANNER = {
    **{name: getattr(Oracle, name) for name in ("claims_by", "combines_updates", "compares_pairs", "direct_drivers")},
    **{name: getattr(Oracle, name) for name in ("among", "among_rows", "beyond", "each", "distinct", "union_member")},
}


def test_the_model_knows_every_option():
    options = {*EnqueueOptions.__annotations__, *DefinitionOptions.__annotations__, *Limits.__annotations__}
    options |= {*JobOptions.__struct_fields__, *QueueRule.__struct_fields__}
    options |= inspect.signature(Workhorse.batch).parameters.keys() - {"self"}
    assert options <= {*model_draws.OPTIONS, *model_draws.OTHER_OPTIONS}
    assert set(model_draws.OTHER_OPTIONS.values()) <= set(STEPS)


def test_the_model_knows_every_verb():
    methods = {(kind, name) for kind in (Jobs, Batches, Queues, Types, Schedules, Actions) for name in dir(kind)}
    verbs = {(kind, name) for kind, name in methods if name[0] != "_" and name not in model_draws.ONLY_READ}
    assert {f"{kind.__name__.lower()}.{name}" for kind, name in verbs} == set(model_draws.VERBS)
    assert set(model_draws.VERBS.values()) <= set(STEPS) and set(get_args(Verb)) <= set(dir(Model))


@pytest.mark.timeout(120 + SECONDS)
@pytest.mark.parametrize("manner", [{}, ORACLES_MANNER], ids=["own manner", "oracle's manner"])
@pytest.mark.parametrize("front", [128, 2], ids=["short lanes", "long lanes"])
def test_the_store_does_what_the_model_does(app, database, manner, front, monkeypatch):
    for name in model_draws.NAMES:
        app.job(lambda change=0: None, name=name)
    store = with_own_clock(app, manner)
    # No time passes for an exchange, so it polls only for a reason. Short fronts make it jump through the lanes.
    for module in (exchange, polls):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(survey, "_FRONT", front)

    # Most of the logic is shared, so most of the runs go where they are cheapest.
    fewest, end = 15 if store.sql.single_writer and not manner else 3, time.monotonic() + SECONDS
    numbers = itertools.takewhile(lambda number: number < fewest or time.monotonic() < end, itertools.count())
    seeds = (f"{database}-{front}-{'oracle' if manner else 'own'}-{number}" for number in numbers)
    for count, seed in enumerate([SEED] if SEED else seeds, 1):
        monkeypatch.setattr(retries, "random", random.Random(seed))
        Run(app, store, seed).play(LENGTH)
        print(f"{count} runs have passed", end="\r")
