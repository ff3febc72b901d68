"""A row holds a *phase*. Users see a *state*, in which the three ways to wait are one."""

from typing import Literal, cast

from workhorse.model.errors import InvalidInput
from workhorse.model.text import unknown

LATER = "later"  # not due yet
PARKED = "parked"  # due, behind its queue
READY = "ready"  # any worker that knows it may take it
LOCKED = "locked"
STARTED = "started"
SUCCEEDED = "succeeded"
FAILED = "failed"
EXPIRED = "expired"
CANCELLED = "cancelled"

WAITS_AGAIN = "waiting"  # The outcome of an attempt whose code never ran.
SNOOZED = "snoozed"  # The outcome of an attempt that raised `Snooze`.

WAITING = (READY, PARKED, LATER)
HELD = (STARTED, LOCKED)
FINISHED = (FAILED, EXPIRED, CANCELLED, SUCCEEDED)

JobState = Literal["waiting", "locked", "started", "succeeded", "failed", "expired", "cancelled"]
"""A job is "waiting" until a worker takes it, then "locked", and "started" once its code runs. The rest are final."""

STATES = ("waiting", LOCKED, STARTED, SUCCEEDED, FAILED, EXPIRED, CANCELLED)
_GROUPS = {"waiting": WAITING, "due": (READY, PARKED), "later": (LATER,), "running": HELD, "finished": FINISHED}
STATE_WORDS = (*STATES, "due", "later", "running", "finished")


def state_of(phase: str) -> JobState:
    return "waiting" if phase in WAITING else cast("JobState", phase)


def phases_of(state: str) -> tuple[str, ...]:
    """Besides the states, this takes the groups "due", "later", "running" and "finished"."""
    if state in _GROUPS:
        return _GROUPS[state]
    if state not in STATES:
        raise InvalidInput(unknown("state", state, STATE_WORDS))
    return (state,)
