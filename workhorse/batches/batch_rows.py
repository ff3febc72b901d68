"""Opens batches, and ends them.

The UPDATE that ends a member also sets its `member_status`, so nothing is counted while a batch runs, and no row is
shared. A worker that has ended a member soon checks whether the batch has any left, and now and then checks all open
batches. `then` is enqueued under the batch's lock, in the commit that ends it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import delete, func, insert, or_, select, update

from workhorse.batches.records import Batch, BatchState, Call
from workhorse.core.enqueue import NewJob
from workhorse.core.expressions import job, most, number
from workhorse.db.connection import BATCH, Connection
from workhorse.db.connection import batches as in_parts
from workhorse.db.dialects.base import Dialect
from workhorse.keys import unique_keys
from workhorse.model.errors import Refused
from workhorse.model.states import CANCELLED, STARTED, SUCCEEDED
from workhorse.model.times import SECOND
from workhorse.results import result_rows
from workhorse.tables import rows
from workhorse.tables.schema import (
    ENDED,
    FILLING,
    MEMBER_CANCELLED,
    MEMBER_FAILED,
    MEMBER_OPEN,
    MEMBER_STATUSES,
    MEMBER_SUCCEEDED,
    RUNNING,
    attempts,
    batches,
    by_member,
    const,
    jobs,
)

batch = batches.c


# --- Filling. These run in users' transactions.


def begin(conn: Connection, then: Call | None, description: str | None, *, goes_on: bool, id: int | None = None) -> int:
    values = {"stage": FILLING, "created_at": conn.sql.now, "goes_on": int(goes_on), "description": description}
    values |= {"then_name": then.name, "then_call": msgspec.json.encode(then).decode()} if then else {}
    values |= {} if id is None else {"id": id}
    return int(conn.execute(insert(batches).values(values)).inserted_primary_key[0])  # type: ignore[index]


def close(conn: Connection, id: int, *, is_empty: bool) -> bool:
    """Returns False if the batch is not being filled: it is closed already, or was rolled back."""
    closing = update(batches).where(batch.id == id, batch.stage == FILLING).values(stage=RUNNING)
    was_filling = bool(conn.execute(closing).rowcount)
    if was_filling and is_empty:
        _end(conn, id)
    return was_filling


def refuse_if_over(conn: Connection, id: int, *, locks: bool = False) -> None:
    """With `locks`, the answer holds until the commit, which must then come at once."""
    query = select(batch.stage, batch.cancelled_by).where(batch.id == id)
    row = conn.execute(query.with_for_update() if locks else query).first()
    if row is None or row.stage == ENDED or row.cancelled_by:
        raise Refused(
            f"batch {id} {'was cancelled' if row and row.cancelled_by else 'has ended'}, and takes no more jobs"
        )


def take_back(conn: Connection, id: int, members: Sequence[int], *, is_new: bool) -> None:
    """Undoes a block that has raised, within a transaction that may yet commit."""
    if is_new and conn.scalar(select(batch.stage).where(batch.id == id)) not in (None, FILLING):
        return  # The block was rolled back, and SQLite has given its ids to another.
    for part in in_parts(members):
        theirs = (job.id.in_(part), job.batch_id == id, job.claim == 0)
        keyed = conn.execute(select(job.unique_key, job.id, job.waits_for).where(*theirs)).all()
        conn.execute(delete(jobs).where(*theirs))
        unique_keys.release(conn, [(row.unique_key, row.id, row.waits_for) for row in keyed])
    if is_new:
        conn.execute(delete(batches).where(batch.id == id))


# --- Ending


def first_running() -> Any:
    return select(batch.id).where(batch.stage == const(RUNNING)).order_by(batch.stage, batch.id).limit(1)


def _any_member(sql: Dialect, status: int) -> Any:
    found = sql.using(select(job.id), by_member).where(job.member_status == const(status), job.batch_id == batch.id)
    return found.order_by(job.member_status, job.batch_id).limit(1).correlate(batches).scalar_subquery()


def _complete(sql: Dialect, are_given: bool) -> Any:
    may_end = or_(batch.goes_on == const(1), batch.cancelled_by.is_not(None), _any_member(sql, MEMBER_FAILED).is_(None))
    stage = batch.stage + const(0) if are_given else batch.stage  # The sum keeps the planner off the stages' index.
    found = select(batch.id).where(stage == const(RUNNING), _any_member(sql, MEMBER_OPEN).is_(None), may_end)
    return (found.where(sql.among(batch.id, "ids")) if are_given else found).limit(most())


def complete(conn: Connection, ids: Collection[int] | None = None) -> list[int]:
    """Returns the batches among `ids` that can end. With no ids, it returns up to 1,000 of all. It takes no lock."""
    if ids is None:
        return [id for (id,) in conn.rows((_complete, False), most=BATCH)]
    return [id for part in in_parts(list(ids)) for (id,) in conn.rows((_complete, True), ids=part, most=BATCH)]


def _being_cancelled(sql: Dialect) -> Any:
    found = select(batch.id, batch.cancelled_by).where(batch.stage == const(RUNNING), batch.cancelled_by.is_not(None))
    return found.limit(most())


def _not_cancelled(sql: Dialect) -> Any:
    entry = attempts.c
    asked = select(entry.cancelled_by).where(entry.job_id == job.id, entry.claim == job.claim).scalar_subquery()
    members = sql.using(select(job.id), by_member).where(job.batch_id == number("of_batch"))
    members = members.where(job.member_status.in_([const(MEMBER_OPEN), const(MEMBER_FAILED)]))
    return members.where(or_(job.phase != const(STARTED), asked.is_(None))).limit(most())


def missed(conn: Connection) -> dict[str, list[int]]:
    """Returns some members that their batch's cancel has missed, by who cancelled it.

    They were added after the cancel, or the cancel was interrupted.
    """
    found: dict[str, list[int]] = {}
    for id, actor in conn.rows(_being_cancelled, most=BATCH):
        if room := BATCH - sum(map(len, found.values())):
            for (member,) in conn.rows(_not_cancelled, of_batch=id, most=room):
                found.setdefault(actor, []).append(member)
    return found


def _lock(sql: Dialect) -> Any:
    return select(batch.id).where(batch.id == number("wanted")).with_for_update()


def lock(conn: Connection, ids: Collection[int]) -> None:
    """Keeps these batches from ending until the commit. Whoever opens a member again must call this first."""
    for id in sorted(ids):  # For a list, MySQL may scan, and wait for a batch that an application is filling.
        conn.rows(_lock, wanted=id)


def end_if_complete(conn: Connection, ids: Collection[int]) -> list[int]:
    """Returns the batches that it has ended."""
    lock(conn, ids)
    ended = complete(conn, ids)
    for id in ended:
        _end(conn, id)
    return ended


def _end(conn: Connection, id: int) -> None:
    row, then_id = conn.execute(select(batch.then_call, batch.cancelled_by).where(batch.id == id)).one(), None
    if row.then_call and not row.cancelled_by:
        then = msgspec.json.decode(row.then_call, type=Call)
        then_id = NewJob(then.name, then.options).changed(batch_id=id).insert(conn, [then.arguments])[0].id
    counts = _counts(conn, [id]).get(id, {})
    final = {name: counts.get(status, 0) for name, status in _COUNTED.items()}
    values = {"stage": ENDED, "ended_at": conn.sql.now, "then_id": then_id, "then_call": None, **final}
    conn.execute(update(batches).where(batch.id == id).values(values))


def replace(conn: Connection, id: int, old: int, new: int) -> None:
    """Call it when a rerun replaces one of the batch's jobs. The rerun of `then` becomes the batch's `then`."""
    conn.execute(update(batches).where(batch.id == id, batch.then_id == old).values(then_id=new))


def mark_cancelled(conn: Connection, id: int, actor: str) -> None:
    conn.execute(update(batches).where(batch.id == id, batch.cancelled_by.is_(None)).values(cancelled_by=actor))


def in_use(conn: Connection, ids: Collection[int]) -> set[int]:
    """Those of the batches whose members clean-up must spare: `then` may still want their results."""
    with_then = select(batch.id).select_from(batches.outerjoin(jobs, job.id == batch.then_id))
    unfinished = or_(batch.stage != ENDED, job.phase.not_in([SUCCEEDED, CANCELLED]))
    queries = (with_then.where(batch.id.in_(part), unfinished) for part in in_parts(list(ids)))
    return {id for query in queries for id in conn.execute(query).scalars()}


def prune(conn: Connection, ids: Collection[int]) -> None:
    """Removes those of the batches that have ended, and whose jobs are all deleted."""
    then = select(job.id).where(job.id == batch.then_id).scalar_subquery()
    is_bare = [probe.is_(None) for probe in (then, *(_any_member(conn.sql, status) for status in MEMBER_STATUSES))]
    for (id,) in conn.execute(select(batch.id).where(batch.id.in_(ids), batch.stage == ENDED, *is_bare)).all():
        conn.execute(delete(batches).where(batch.id == id))


def prune_empty(conn: Connection, age: float, after: int | None = None) -> int | None:
    """Removes the batches that ended `age` seconds ago without a job, since no job's deletion takes them along.

    It looks at the next batches by id, and returns the last id if more may follow.
    """
    size = batch.succeeded + batch.failed + batch.cancelled
    ended = select(batch.id, batch.ended_at, size).where(batch.stage == ENDED, batch.id > (after or 0))
    found = conn.execute(ended.order_by(batch.stage, batch.id).limit(BATCH)).all()
    long_ago = rows.now(conn) - age * SECOND
    if ids := [id for id, ended_at, members in found if ended_at < long_ago and not members]:
        prune(conn, ids)
    return found[-1].id if len(found) == BATCH else None


# --- Reading

_COUNTED = {"succeeded": MEMBER_SUCCEEDED, "failed": MEMBER_FAILED, "cancelled": MEMBER_CANCELLED}


def _counts(conn: Connection, ids: Sequence[int]) -> dict[int, dict[int, int]]:
    found: dict[int, dict[int, int]] = {}
    query = conn.sql.using(select(job.batch_id, job.member_status, func.count()), by_member)
    query = query.where(job.member_status.in_(map(const, MEMBER_STATUSES))).group_by(job.member_status, job.batch_id)
    for part in in_parts(ids):
        for id, status, count in conn.execute(query.where(job.batch_id.in_(part))):
            found.setdefault(id, {})[status] = count
    return found


def listing(
    conn: Connection, limit: int, *, id: int | None = None, before: int | None = None, only: str | None = None
) -> list[Batch]:
    """The newest first. `only` is "running" for those that have not ended, or "held"."""
    query = select(*(column for column in batch if column.name != "then_call")).order_by(batch.id.desc()).limit(limit)
    query = query.where(batch.stage == RUNNING) if only else query.where(batch.stage != FILLING)
    if only == "held":
        query = query.where(
            batch.goes_on == 0, batch.cancelled_by.is_(None), _any_member(conn.sql, MEMBER_FAILED).is_not(None)
        )
    query = query.where(*([] if id is None else [batch.id == id]), *([] if before is None else [batch.id < before]))
    found = conn.execute(query).all()
    counts = _counts(conn, [row.id for row in found if row.stage != ENDED])
    return [_to_batch(row, counts.get(row.id, {})) for row in found]


def _to_batch(row: Any, counts: dict[int, int]) -> Batch:
    ended = {name: counts.get(status, getattr(row, name) or 0) for name, status in _COUNTED.items()}
    state: BatchState = "held" if ended["failed"] and not row.goes_on else "running"
    if row.cancelled_by:
        state = "cancelled" if row.stage == ENDED else "cancelling"
    elif row.stage == ENDED:
        state = "finished"
    rest = {"on_failure": "continue" if row.goes_on else "hold", "unfinished": counts.get(MEMBER_OPEN, 0)}
    return rows.to_record(Batch, row, state=state, then=row.then_name, **ended, **rest)


def stored_results(conn: Connection, id: int) -> dict[int, str]:
    """The results of the members that have succeeded with one, by job id, in the order of enqueueing."""
    members = conn.sql.using(select(job.id, job.claim), by_member)
    found = conn.execute(members.where(job.member_status == const(MEMBER_SUCCEEDED), job.batch_id == id))
    return dict(sorted(result_rows.read(conn, [(row.id, row.claim) for row in found]).items()))
