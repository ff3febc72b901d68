"""The one list of what a job carries, which reruns, resets, claims and suspension all go by.

A field of `JobOptions` that has no entry here fails the import of this module.
"""

from enum import Enum, auto

from workhorse.model.options import JobOptions


class Kind(Enum):
    # It is part of what the job is, so a rerun has it too.
    KEPT = auto()
    # It is kept as well, and jobs that share its value must not overlap. So a reset must win it back, a claim tells
    # the worker of it, and a worker that is out of touch suspends the job.
    EXCLUSIVE = auto()
    # It says when the job may start. A reset or a rerun keeps only the times that still lie ahead.
    TIMING = auto()


_KINDS = {
    "queue": Kind.EXCLUSIVE,
    "schedule": Kind.EXCLUSIVE,
    "unique_key": Kind.EXCLUSIVE,
    "debounce_key": Kind.EXCLUSIVE,
    "priority": Kind.KEPT,
    "description": Kind.KEPT,
    "max_lateness": Kind.KEPT,
    "retries": Kind.KEPT,
    "timeout": Kind.KEPT,
    "occurrence": Kind.KEPT,
    "meta": Kind.KEPT,
    "batch_id": Kind.KEPT,
    "member_status": Kind.KEPT,
    "perform_at": Kind.TIMING,
    "delay": Kind.TIMING,
    "expires_at": Kind.TIMING,
    "expires_after": Kind.TIMING,
    "waits_for": Kind.TIMING,
}

CARRIED = tuple(name for name in JobOptions.__struct_fields__ if _KINDS[name] is not Kind.TIMING)
EXCLUSIVE = tuple(name for name, kind in _KINDS.items() if kind is Kind.EXCLUSIVE)
