"""What was added to the tables since the first release, in order. The revision is the number of steps."""

from typing import Any, Final

from sqlalchemy import Column, Index, Table

from workhorse.tables import schema

Step = Table | Column[Any] | Index

# The one step that adds nothing. It converts rows that version 0.1 stored; see first_format.py.
LEAVE_FIRST_FORMAT: Final = None

# A step is a table with its indexes, a nullable column without a default, or an index: older code works on beside
# any of these. New steps go at the end, and none is ever removed.
STEPS: list[Step | None] = [
    schema.applications,
    schema.schedules.c.declared_by,
    schema.schedules.c.undeclared_at,
    schema.queue_rules.c.declared_by,
    schema.jobs.c.meta,
    schema.jobs.c.rerun_of,
    schema.jobs.c.rerun_as,
    schema.results,
    schema.queue_rules.c.max_wait,
    schema.queue_pauses.c.paused_until,
    schema.name_pauses,
    schema.queue_overrides,
    schema.workers.c.replace_asked_at,
    schema.stacks,
    schema.summaries,
    schema.paces,
    schema.deploys,
    schema.outages,
    schema.past_runs,
    schema.make_ups,
    schema.queue_rules.c.rate,
    schema.queue_rules.c.burst,
    schema.queue_budgets,
    schema.jobs.c.debounce_key,
    schema.jobs.c.waits_for,
    schema.debounce_keys,
    schema.jobs.c.batch_id,
    schema.jobs.c.member_status,
    schema.by_member,
    schema.batches,
    schema.boots,
    LEAVE_FIRST_FORMAT,
    schema.schedules.c.paused_until,
    schema.unique_keys.c.other_ids,
    schema.jobs.c.runs_beside,
    schema.deploys.c.keep_finished,
    schema.jobs.c.parent_id,
    schema.by_parent,
    schema.actions.c.undone_by,
    schema.undo_notes,
    schema.jobs.c.public_id,
    schema.by_public_id,
    schema.schedules.c.look_at,
    schema.schedules.c.check_at,
    schema.by_look,
    schema.by_check,
    schema.by_outcome,
    schema.task_states,
]


def revision() -> int:
    return len(STEPS)


def may_hold_first_format(revision: int | None) -> bool:
    return revision is not None and any(step is LEAVE_FIRST_FORMAT for step in STEPS[revision:])


def after(revision: int | None) -> list[Step]:
    """Returns what tables of this revision lack, with each index as a step. None stands for an empty database."""
    listed = set(STEPS)
    first = [table for table in schema.metadata.sorted_tables if table not in listed]
    steps: list[Step] = []
    for step in [*first, *STEPS] if revision is None else STEPS[revision:]:
        if step is not None:
            steps.append(step)
        if isinstance(step, Table):
            steps += sorted(step.indexes - listed, key=lambda index: str(index.name))
    return steps
