"""What the model test draws from. test_model.py holds these lists against the product's own."""

from dataclasses import replace

from tests.core.plain_model import RATE, SECOND, Ending

NAMES, QUEUES = ("common", "rare"), ("a", "b")

# The options of an enqueue. None leaves one out. Times are seconds, and a moment counts from now.
OPTIONS = {
    "queue": ["a", "a", "b", None, None],
    "priority": [0, 0, -1, 1],
    "retries": [0, 0, 1, 2],
    "description": [None, "one", "another"],
    "max_lateness": [None, 60],
    "timeout": [None, 30],
    "meta": [None, {"tenant": 1}, {"tenant": 2}],
    "delay": [None, None, None, None, 5, 20],
    "perform_at": [None, None, None, None, None, -5, 10],
    "expires_at": [None, None, None, None, 5, 30],
    "expires_after": [None, None, 5, 30],
    "unique_key": [None, None, None, None, "k", "K"],
    "debounce_key": [None, None, None, "d"],
}
KEYS = ("unique_key", "debounce_key")
_EITHER_OR = (("delay", "perform_at"), KEYS)

# The options that the run gives in another way, and where.
OTHER_OPTIONS = {
    **dict.fromkeys(("session", "name"), "enqueue"),
    **dict.fromkeys(("batch", "batch_id", "member_status", "then", "on_failure"), "fill_a_batch"),
    **dict.fromkeys(("schedule", "occurrence"), "run_a_schedule"),
    **dict.fromkeys(("concurrency", "ordered", "rate", "burst", "max_wait"), "change_a_rule"),
    **dict.fromkeys(("waits_for", "parent_id"), "enqueue_from_a_job"),
    **dict.fromkeys(("public_id", "is_public"), "enqueue"),  # They change nothing in a job's course.
    # The store sees these only by how an attempt ends.
    **dict.fromkeys(("result", "transaction", "retry_on", "retry_delay", "process"), "work"),
}

# What an operator can do, by the method of the run that does it.
VERBS = {
    **dict.fromkeys(("jobs.reset", "jobs.fail", "jobs.cancel", "jobs.delete"), "act_on_a_job"),
    "jobs.rerun": "rerun",
    "jobs.apply": "act_on_many",
    "jobs.move": "move",
    "actions.undo": "undo",
    "batches.cancel": "cancel_a_batch",
    **dict.fromkeys(("queues.pause", "queues.resume", "types.pause", "types.resume"), "pause_or_resume"),
    **dict.fromkeys(("schedules.pause", "schedules.resume"), "pause_or_resume"),
    **dict.fromkeys(("queues.set", "queues.unset"), "override_or_unset"),
    **dict.fromkeys(("schedules.run", "schedules.run_range"), "run_a_schedule"),
    **dict.fromkeys(("schedules.set", "schedules.set_async", "schedules.set_time"), "run_a_schedule"),
    **dict.fromkeys(("schedules.forget", "schedules.remove", "schedules.remove_async"), "forget_a_schedule"),
}
ONLY_READ = {"get", "list", "count", "count_affected", "detail", "stack", "results", "busiest", "slowest", "paused"}
ONLY_READ |= {"preview", "preview_undo", "search", "preview_resume", "past_runs", "notable", "applications"}

ENDINGS = [
    *[Ending("failed")] * 3,
    *(Ending("succeeded", has_result=result, commits=commits) for result in (0, 1) for commits in (False, True)),
    Ending("cancelled"),
    Ending("failed", may_retry=False),  # By `Fail`, or by an error outside `retry_on`.
    Ending("failed", pause=7 * SECOND),
    Ending("failed", pause=40 * SECOND),
    Ending("snoozed", pause=5 * SECOND),
    Ending("snoozed", pause=15 * SECOND, holds_lane=True),
]


def options(dice, *, without=(), **fixed):
    """Returns a combination of options that `.options()` accepts."""
    drawn = {name: dice.choice(values) for name, values in OPTIONS.items() if name not in without}
    for pair in _EITHER_OR:
        drawn.pop(next((name for name in pair if name not in fixed), None) if fixed.keys() & pair else "", None)
        if all(drawn.get(name) is not None for name in pair):
            del drawn[dice.choice(pair)]
    return {name: value for name, value in (drawn | fixed).items() if value is not None}


def ending(dice):
    return replace(dice.choice(ENDINGS), has_log=dice.random() < 0.3)


def limits(dice):
    rate = dice.choice([None, None, RATE])
    return {"concurrency": dice.choice([1, 1, 2, 3]), "rate": rate, "burst": rate and dice.choice([1, 2])}
