"""What the checker knows of the mixed jobs. Operators delete their rows, so much of it is written down beforehand."""

import math
from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Receipt:
    """An enqueue that has committed. `options` are the names of those that it gave."""

    job_id: int
    lot: str
    began: float
    created: bool = True
    options: frozenset = frozenset()


@dataclass(slots=True)
class NewBatch:
    """A batch that has committed. Its members and its `then` have the `token` among their arguments."""

    id: int
    token: str
    lot: str
    has_then: bool = True
    began: float = 0
    options: frozenset = frozenset()  # Those of its `then`.


@dataclass(slots=True)
class Act:
    """An operator's verb that may have had an effect: on one job, or else on any whose lot starts with `lot`."""

    verb: str
    lot: str
    job_id: int | None = None
    began: float = 0
    ended: float = math.inf
    is_forced: bool = False  # Whether it may have taken a job from its worker.


@dataclass
class Mix:
    receipts: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    acts: list = field(default_factory=list)
    reruns: list = field(default_factory=list)  # What the new job should have, and what it has.
    pauses: list = field(default_factory=list)  # The name of a queue, job or schedule, from, to
    effects: Counter = field(default_factory=Counter)  # How often each verb has changed something.
    facts: dict = field(default_factory=dict)  # By job id and claim: the arguments, queue and attempt of a run.
    # These are as in `Record`.
    runs: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    rows: dict = field(default_factory=dict)
    endings: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)
