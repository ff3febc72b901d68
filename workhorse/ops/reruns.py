"""Runs a job again as a new one, with all that it carries. The two name each other."""

from typing import Any

import msgspec
from sqlalchemy import select, update

from workhorse.batches import batch_rows
from workhorse.core.enqueue import NewJob
from workhorse.core.expressions import job
from workhorse.db.connection import Connection
from workhorse.keys import debouncing, unique_keys
from workhorse.model.carried import CARRIED
from workhorse.model.errors import Refused
from workhorse.model.options import JobOptions
from workhorse.model.records import Job
from workhorse.model.states import FINISHED, HELD, state_of
from workhorse.ops import job_actions
from workhorse.results import endings
from workhorse.schedules import schedule_rows
from workhorse.tables import rows
from workhorse.tables.schema import MEMBER_OPEN, jobs


def lock_key(conn: Connection, old: Job) -> None:
    """Call it before the job is locked. An enqueue locks the key and then its waiting job, and must not deadlock."""
    if old.unique_key is not None:
        unique_keys.lock(conn, old.unique_key)
    if old.debounce_key is not None:
        debouncing.lock(conn, old.name, old.debounce_key)


def rerun(conn: Connection, id: int, arguments: str, changes: dict[str, Any], actor: str) -> int:
    """Returns the new job's id. The old one is cancelled unless it has succeeded, so that nothing waits for it."""
    (target,) = job_actions.lock(conn, [id])
    if target.phase in HELD:
        raise Refused(f"it is {state_of(target.phase)}: cancel it or mark it failed first")
    if target.rerun_as and endings.unfinished(conn, [target.rerun_as]):
        raise Refused(f"it is already being run again, as job {target.rerun_as}")
    if why := job_actions.why_replaced(target):
        raise Refused(why)
    options = _options(conn, id).updated(changes)
    # The cancel is not told of the batch, which would end for want of a member before the new one is there.
    job_actions.apply(conn, "cancel", [target._replace(batch_id=None)], actor)
    for why in schedule_rows.refuse_overlaps(conn, [(id, target.schedule)]).values():
        raise Refused(why)
    (new,) = NewJob(target.name, options).insert(conn, [arguments])
    if not new.created:  # The refusal rolls back what the enqueue has done to that twin.
        raise Refused(job_actions.key_is_held(target, new.id))
    conn.execute(update(jobs).where(job.id == id).values(rerun_as=new.id, member_status=None))
    conn.execute(update(jobs).where(job.id == new.id).values(rerun_of=id))
    if target.batch_id:
        batch_rows.replace(conn, target.batch_id, id, new.id)
    return new.id


def _options(conn: Connection, id: int) -> JobOptions:
    """As in a reset, a job that never ran keeps its time, and a deadline is kept while it lies ahead."""
    columns = (*CARRIED, "phase", "attempt", "perform_at", "expires_at", "waits_for")
    old, now = conn.execute(select(*(job[name] for name in columns)).where(job.id == id)).one(), rows.now(conn)
    # A job that was handed a unique key still follows the twin that handed it over.
    follows = old.unique_key and old.waits_for and old.phase not in FINISHED
    return msgspec.structs.replace(
        JobOptions(**{name: getattr(old, name) for name in CARRIED}),
        member_status=old.member_status and MEMBER_OPEN,
        perform_at=old.perform_at if old.perform_at > now and not old.attempt else None,
        expires_at=old.expires_at if old.expires_at and old.expires_at > now else None,
        waits_for=old.waits_for if follows and endings.unfinished(conn, [old.waits_for]) else None,
    )
