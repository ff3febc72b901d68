"""Undoes a cancel. Each job goes back to the state that it had, unless something has happened to it since."""

from collections.abc import Sequence

from sqlalchemy import select

from workhorse.batches import batch_rows
from workhorse.core import action_log, transitions
from workhorse.core.expressions import job
from workhorse.core.queues.settle import announce_change, load_settings, settle_or_nudge
from workhorse.db.connection import Connection
from workhorse.keys import debouncing, unique_keys
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, HELD, LATER, PARKED, READY, WAITING
from workhorse.model.undo_notes import Cancelled, CancelledJob
from workhorse.ops import job_actions
from workhorse.ops.job_actions import LockedJob
from workhorse.schedules import schedule_rows
from workhorse.tables.schema import batches, by_slot

Pair = tuple[LockedJob, CancelledJob]  # A job as it is, and as it was.


def note_cancel(conn: Connection, entry: int, cancelled: Sequence[LockedJob]) -> None:
    """Call it after the cancel, with the jobs as they were before."""
    if not cancelled:
        return
    times = {one.id: one.finished_at for one in job_actions.read(conn, [one.id for one in cancelled])}
    fronts, others = list[CancelledJob](), list[CancelledJob]()
    for one in cancelled:
        at, has_slot = None if one.phase in HELD else times[one.id], one.slot is not None
        noted = CancelledJob(one.id, at, one.phase, one.finished_at, has_slot and bool(one.has_failed), one.rerun_as)
        (fronts if has_slot else others).append(noted)
    # A job with a slot is the front of its queue. It must be back before those behind it, which would else start.
    for jobs in filter(None, (fronts, others)):
        action_log.add_note(conn, entry, Cancelled(jobs), comes_first=jobs is fronts)


def sort_out(conn: Connection, note: Cancelled, found: Sequence[LockedJob]) -> tuple[list[Pair], dict[int, str]]:
    """Returns the jobs that are as the cancel left them, and why the others stay as they are."""
    present, ids = {one.id: one for one in found}, {one.batch_id for one in found if one.batch_id}
    given_up = select(batches.c.id).where(batches.c.id.in_(ids), batches.c.cancelled_by.is_not(None))
    cancelled_batches = set(conn.execute(given_up).scalars()) if ids else set()
    pairs, refusals = [], {}
    for was in note.jobs:
        one = present.get(was.id)
        if was.phase in HELD:
            refusals[was.id] = "it was running"
        elif one is None:
            refusals[was.id] = "it has been deleted"
        elif (one.phase, one.finished_at, one.rerun_as) != (CANCELLED, was.cancelled_at, was.rerun_as):
            refusals[was.id] = "it has changed since"
        elif one.batch_id in cancelled_batches:
            refusals[was.id] = "its batch was cancelled"
        else:
            pairs.append((one, was))
    return pairs, refusals


def restore(conn: Connection, note: Cancelled) -> dict[int, str]:
    """Returns why some of the jobs were left."""
    found = job_actions.lock(conn, [one.id for one in note.jobs])
    batch_rows.lock(conn, {one.batch_id for one in found if one.batch_id})
    pairs, refusals = sort_out(conn, note, found)
    if runs := [(one.id, one.schedule) for one, was in pairs if one.schedule and was.phase in WAITING]:
        refusals |= schedule_rows.refuse_overlaps(conn, runs)
    plain = []
    for one, was in sorted(pairs, key=lambda pair: pair[0].id):
        if one.id in refusals:
            continue
        if was.phase not in WAITING or (one.unique_key is None and one.debounce_key is None):
            plain.append((one, was))
        elif holder := _take_key_back(conn, one, was):
            refusals[one.id] = job_actions.key_is_held(one, holder)
        else:
            _write(conn, [was])  # At once, since the next job may be its twin.
    _write(conn, [was for _, was in plain])
    restored = [(one, was) for one, was in pairs if one.id not in refusals]
    _hold_queues_again(conn, [one for one, was in restored if was.held_its_queue])
    settle_or_nudge(conn, {one.queue for one, _ in restored if one.queue is not None})
    return refusals


def _take_key_back(conn: Connection, one: LockedJob, was: CancelledJob) -> int | None:
    """Returns the job that has the key now. The twin that this job was waiting for is not in its way."""
    ahead = one.follows if was.phase == LATER else None
    if one.debounce_key is not None:
        return debouncing.retake(conn, one.id, one.name, one.debounce_key, behind=ahead)
    key = str(one.unique_key)
    unique_keys.lock(conn, key)
    found = unique_keys.holding(conn, one.name, key)
    if found.twin and found.twin.id != ahead:
        return found.twin.id
    unique_keys.take(conn, key, one.id, found)
    return None


def _write(conn: Connection, jobs: Sequence[CancelledJob]) -> None:
    for phases in ((READY, PARKED), (LATER,)):
        if ids := [one.id for one in jobs if one.phase in phases]:
            conn.run((transitions.wait_again, READY in phases), ids=ids)
    for one in jobs:
        if one.phase in (FAILED, EXPIRED):
            conn.run((transitions.end_again, one.phase), job_id=one.id, ended=one.finished_at)


def _hold_queues_again(conn: Connection, holders: Sequence[LockedJob]) -> None:
    """A job that had failed in an ordered queue blocks it again, unless a serial one has gone on meanwhile."""
    if not holders:
        return
    announce_change(conn, {str(one.queue) for one in holders})
    settings = load_settings(conn)
    for holder in holders:
        rule = settings.rule(str(holder.queue))
        if rule.ordered and (rule.concurrency > 1 or _free_only_slot(conn, str(holder.queue))):
            conn.run((transitions.hold_queue_again, rule.concurrency == 1), ids=[holder.id])


def _free_only_slot(conn: Connection, queue: str) -> bool:
    """Takes it from a job that is only ready. Returns False if a job has begun or failed in it."""
    ids = list(conn.execute(conn.sql.using(select(job.id), by_slot).where(job.slot_queue == queue)).scalars())
    if ids and any(one.phase != READY or one.has_failed for one in job_actions.lock(conn, ids)):
        return False
    for transition in (transitions.park, transitions.take_slot_away) if ids else ():
        conn.run(transition, ids=ids)
    return True
