"""What an operator can do to jobs. One job or a thousand go through the same code."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from sqlalchemy import delete, select, update

from workhorse.batches import batch_rows
from workhorse.core import attempt_rows, job_queries, transitions
from workhorse.core.enqueue import NewJob
from workhorse.core.expressions import job
from workhorse.core.queues.settle import settle_or_nudge
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.keys import debouncing, unique_keys
from workhorse.model.errors import Refused
from workhorse.model.options import CARRIED, EXCLUSIVE, JobOptions
from workhorse.model.records import Job
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, FINISHED, HELD, LOCKED, STARTED, WAITING, state_of
from workhorse.model.text import MAX_SUMMARY, storable
from workhorse.results import endings
from workhorse.schedules import schedule_rows
from workhorse.tables import rows
from workhorse.tables.schema import MEMBER_OPEN, attempts, jobs, results

Verb = Literal["reset", "fail", "cancel", "delete"]
"""What `app.jobs.apply` does to each job."""

APPLIES_TO: dict[Verb, tuple[str, ...]] = {
    "reset": FINISHED,  # With force, also HELD.
    "fail": HELD,
    "cancel": (*reversed(WAITING), *HELD, FAILED, EXPIRED),
    "delete": (*reversed(WAITING), *FINISHED),
}


class LockedJob(NamedTuple):
    id: int
    phase: str
    claim: int
    name: str
    queue: str | None
    slot: int | None
    unique_key: str | None
    schedule: str | None
    owner: str | None
    locked_at: int | None
    started_at: int | None
    debounce_key: str | None
    batch_id: int | None
    member_status: int | None
    waits_for: int | None
    rerun_as: int | None
    priority: int
    has_failed: int
    finished_at: int | None
    runs_beside: int | None

    @property
    def follows(self) -> int | None:
        """The twin that it was enqueued behind."""
        return None if self.runs_beside else self.waits_for


def _read(sql: Dialect) -> Any:
    return select(*(job[name] for name in LockedJob._fields)).where(sql.among(job.id, "ids"))


def read(conn: Connection, ids: Sequence[int]) -> list[LockedJob]:
    """Like `lock`, for those who only look."""
    return sorted(map(LockedJob._make, conn.rows(_read, ids=ids)))


def _lock(sql: Dialect, wait: bool) -> Any:
    return _read(sql).with_for_update(skip_locked=not wait)


def lock(conn: Connection, ids: Sequence[int], *, wait: bool = True) -> list[LockedJob]:
    return sorted(map(LockedJob._make, conn.rows((_lock, wait), ids=ids)))


def apply(
    conn: Connection, verb: Verb, targets: Sequence[LockedJob], actor: str, *, force: bool = False
) -> dict[int, str]:
    """Act on locked rows. Returns why some were left as they are."""
    refusals = {target.id: why for target in targets if (why := _refusal(verb, target, force))}
    if verb == "reset":
        for option in EXCLUSIVE:
            having = [one for one in targets if getattr(one, option) is not None and one.id not in refusals]
            refusals |= _WIN_BACK[option](conn, having)
    batches = {target.batch_id for target in targets if target.batch_id}
    batch_rows.lock(conn, batches)
    if chosen := [target for target in targets if target.id not in refusals]:
        {"reset": _reset, "fail": _fail, "cancel": _cancel, "delete": _delete}[verb](conn, chosen, actor)
        affected = (t for t in chosen if verb == "reset" or t.slot is not None or t.phase not in FINISHED)
        settle_or_nudge(conn, {target.queue for target in affected if target.queue is not None})
        batch_rows.end_if_complete(conn, batches)
        if verb == "delete" and batches:
            batch_rows.prune(conn, batches)
    return refusals


def _refusal(verb: Verb, target: LockedJob, force: bool) -> str | None:
    if target.phase in APPLIES_TO[verb] or (verb == "reset" and force and target.phase in HELD):
        return why_replaced(target) if verb == "reset" else None
    state = state_of(target.phase)
    if target.phase not in HELD:
        return f"it is {state}" + ("; only a locked or started job can be marked failed" if verb == "fail" else "")
    advice = "reset it with force (--force), or mark it failed" if verb == "reset" else "cancel it first"
    return f"it is {state}, held by {target.owner}: {advice}"


def why_replaced(target: LockedJob) -> str | None:
    """Returns why a job cannot run again if a rerun has its place in a batch: the batch would not know of the run."""
    if target.batch_id and target.rerun_as and target.member_status is None:
        return f"its rerun, job {target.rerun_as}, has taken its place in batch {target.batch_id}"
    return None


def key_is_held(target: LockedJob, holder: int) -> str:
    if target.unique_key is not None:
        return f"its unique key {target.unique_key!r} is held by job {holder}"
    return f"job {holder} has its debounce key {target.debounce_key!r}, and has not finished"


def in_the_way_of_reset(conn: Connection, id: int) -> int | None:
    """Returns the unfinished job for whose sake a reset of this one would be refused. It takes no lock."""
    for one in read(conn, [id]):
        if one.unique_key is not None and (twin := unique_keys.holding(conn, one.name, one.unique_key).twin):
            return twin.id
        if one.debounce_key is not None:
            return debouncing.holder(conn, one.name, one.debounce_key)
        if one.schedule and schedule_rows.existing(conn, [one.schedule]) and not _holds_up_next_run(conn, one):
            allows_overlap = schedule_rows.read(conn, one.schedule).declaration.overlap == "allow"
            return None if allows_overlap else schedule_rows.open_run(conn, one.schedule)
    return None


def _refuse_overlaps(conn: Connection, targets: Sequence[LockedJob]) -> dict[int, str]:
    refusals = schedule_rows.refuse_overlaps(conn, [(target.id, target.schedule) for target in targets])
    return {one.id: refusals[one.id] for one in targets if one.id in refusals and not _holds_up_next_run(conn, one)}


def _holds_up_next_run(conn: Connection, target: LockedJob) -> bool:
    """A schedule's next run waits behind one that holds an ordered queue's only slot, so the two cannot overlap."""
    holds_its_queue = target.phase == FAILED and target.slot == 0
    return holds_its_queue and schedule_rows.waits_in(conn, str(target.schedule), target.queue)


def _retake_unique_keys(conn: Connection, targets: Sequence[LockedJob]) -> dict[int, str]:
    refusals: dict[int, str] = {}
    takers: dict[tuple[str, str], int] = {}
    for key, target in sorted((str(one.unique_key), one) for one in targets):
        unique_keys.lock(conn, key)
        found = unique_keys.holding(conn, target.name, key)
        if (taker := takers.setdefault((target.name, key), found.twin.id if found.twin else target.id)) == target.id:
            unique_keys.take(conn, key, target.id, found)
        else:
            refusals[target.id] = key_is_held(target, taker)
    return refusals


def _retake_debounce_keys(conn: Connection, targets: Sequence[LockedJob]) -> dict[int, str]:
    """Of several jobs with one key, only the latest is reset, since it has the latest arguments."""
    refusals: dict[int, str] = {}
    takers: dict[tuple[str, str], int] = {}
    keyed = [(one.name, str(one.debounce_key), one) for one in targets if one.phase in FINISHED]
    for name, key, target in sorted(keyed, reverse=True):
        if (name, key) not in takers:
            takers[name, key] = debouncing.retake(conn, target.id, name, key) or target.id
        if takers[name, key] != target.id:
            refusals[target.id] = key_is_held(target, takers[name, key])
    return refusals


# How the jobs that are reset get each exclusive option back. Each function returns why some of them cannot.
_WIN_BACK: dict[str, Callable[[Connection, Sequence[LockedJob]], dict[int, str]]] = {
    "queue": lambda conn, targets: {},  # They wait their turn.
    "schedule": _refuse_overlaps,
    "unique_key": _retake_unique_keys,
    "debounce_key": _retake_debounce_keys,
}


def _keep_owner(sql: Dialect) -> Any:
    """A plain success has no row of history, and the reset is about to clear what the job's row tells of it."""
    rows = select(job.id, job.claim, job.phase, job.owner, job.started_at, job.finished_at)
    columns = ["job_id", "claim", "outcome", "owner", "started_at", "finished_at"]
    ran = rows.where(sql.among(job.id, "ids"), job.owner.is_not(None))
    return sql.insert_if_absent(attempts).from_select(columns, ran)


def _close_attempts(conn: Connection, targets: Sequence[LockedJob], outcome: str, **columns: Any) -> None:
    for target in targets:
        if target.phase in HELD:
            columns.update(outcome=outcome, owner=target.owner, started_at=target.started_at)
            attempt_rows.write(conn, target.id, target.claim, **columns)


def _reset(conn: Connection, targets: Sequence[LockedJob], actor: str) -> None:
    ids = [target.id for target in targets]
    _close_attempts(conn, targets, "reset", error=storable(f"reset by {actor} while it was held", MAX_SUMMARY))
    conn.run(_keep_owner, ids=ids)
    conn.run((_delete_from, "results"), ids=ids)
    conn.run(transitions.reset, ids=ids)


def _fail(conn: Connection, targets: Sequence[LockedJob], actor: str) -> None:
    kind, message = "MarkedFailed", storable(f"marked failed by {actor}", MAX_SUMMARY)
    _close_attempts(conn, targets, FAILED, error_type=kind, error=message)
    conn.run((transitions.end_by_operator, FAILED), ids=[target.id for target in targets], kind=kind, message=message)


def _cancel(conn: Connection, targets: Sequence[LockedJob], actor: str) -> None:
    _close_attempts(conn, [target for target in targets if target.phase == LOCKED], CANCELLED, cancelled_by=actor)
    for target in targets:
        if target.phase == STARTED:  # Only its worker can end it.
            attempt_rows.write(conn, target.id, target.claim, cancelled_by=actor)
    if ids := [target.id for target in targets if target.phase != STARTED]:
        conn.run((transitions.end_by_operator, CANCELLED), ids=ids)


def _delete_from(sql: Dialect, table: str) -> Any:
    id = {"jobs": job.id, "attempts": attempts.c.job_id, "results": results.c.job_id}[table]
    return delete(id.table).where(sql.among(id, "ids"))


def _delete(conn: Connection, targets: Sequence[LockedJob], actor: str) -> None:
    ids = [target.id for target in targets]
    for table in ("results", "attempts", "jobs"):
        conn.run((_delete_from, table), ids=ids)
    unique_keys.release(conn, [(one.unique_key, one.id, one.waits_for) for one in targets])
    if debounced := [debouncing.row_name(one.name, one.debounce_key) for one in targets if one.debounce_key]:
        debouncing.forget(conn, debounced)


def lock_key_for_rerun(conn: Connection, old: Job) -> None:
    """Call it before the job is locked. An enqueue locks the key and then its waiting job, and must not deadlock."""
    if old.unique_key is not None:
        unique_keys.lock(conn, old.unique_key)
    if old.debounce_key is not None:
        debouncing.lock(conn, old.name, old.debounce_key)


def rerun(conn: Connection, id: int, arguments: str, changes: dict[str, Any], actor: str) -> int:
    """Returns the new job's id. The old one is cancelled unless it has succeeded, so that nothing waits for it."""
    (target,) = lock(conn, [id])
    if target.phase in HELD:
        raise Refused(f"it is {state_of(target.phase)}: cancel it or mark it failed first")
    if target.rerun_as and endings.unfinished(conn, [target.rerun_as]):
        raise Refused(f"it is already being run again, as job {target.rerun_as}")
    if why := why_replaced(target):
        raise Refused(why)
    options = _options_of_rerun(conn, id).updated(changes)
    # The cancel is not told of the batch, which would end for want of a member before the new one is there.
    apply(conn, "cancel", [target._replace(batch_id=None)], actor)
    for why in schedule_rows.refuse_overlaps(conn, [(id, target.schedule)]).values():
        raise Refused(why)
    # A client that holds the old public id follows the rerun, but must not see what other arguments lead to.
    public_id = conn.scalar(select(job.public_id).where(job.id == id))
    kept = [public_id] if public_id and _has_arguments(conn, id, arguments) else []
    options = msgspec.structs.replace(options, is_public=public_id is not None)
    batch_rows.lock(conn, [target.batch_id] if target.batch_id else [])
    (new,) = NewJob(target.name, options, kept).insert(conn, [arguments])
    if not new.created:  # The refusal rolls back what the enqueue has done to that twin.
        raise Refused(key_is_held(target, new.id))
    conn.execute(update(jobs).where(job.id == id).values(rerun_as=new.id, member_status=None))
    conn.execute(update(jobs).where(job.id == new.id).values(rerun_of=id))
    if target.batch_id:
        batch_rows.replace(conn, target.batch_id, id, new.id)
    return new.id


def _has_arguments(conn: Connection, id: int, arguments: str) -> bool:
    return job_queries.stored_arguments(conn, id) == arguments


def _options_of_rerun(conn: Connection, id: int) -> JobOptions:
    """As in a reset, a job that never ran keeps its time, and a deadline is kept while it lies ahead."""
    columns = (*CARRIED, "phase", "attempt", "perform_at", "expires_at", "waits_for", "runs_beside")
    old, now = conn.execute(select(*(job[name] for name in columns)).where(job.id == id)).one(), rows.now(conn)
    # A job that was handed a unique key still follows the twin that handed it over.
    follows = old.unique_key and old.waits_for and not old.runs_beside and old.phase not in FINISHED
    return msgspec.structs.replace(
        JobOptions(**{name: getattr(old, name) for name in CARRIED}),
        member_status=old.member_status and MEMBER_OPEN,
        perform_at=old.perform_at if old.perform_at > now and not old.attempt else None,
        expires_at=old.expires_at if old.expires_at and old.expires_at > now else None,
        waits_for=old.waits_for if follows and endings.unfinished(conn, [old.waits_for]) else None,
    )
