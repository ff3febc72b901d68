"""What an action on many jobs would touch, and what would follow from it, for the question that comes before."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import case, or_, select

from workhorse.batches import batch_rows
from workhorse.batches.records import Batch, batch_label
from workhorse.core import job_queries
from workhorse.core.expressions import job
from workhorse.core.liveness import worker_rows
from workhorse.core.liveness.deaths import CULPRIT_ENDINGS
from workhorse.core.queues.settle import load_settings
from workhorse.db.connection import Connection, batches
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE
from workhorse.model.queues import UNLIMITED, QueueSettings
from workhorse.model.records import Count, Preview
from workhorse.model.states import CANCELLED, HELD, SUCCEEDED, WAITING
from workhorse.model.text import counted
from workhorse.ops.job_actions import Verb
from workhorse.ops.moving import Move
from workhorse.problems.remedies import some
from workhorse.tables import schema
from workhorse.tables.schema import const

NO_UNDO = "This cannot be undone."
_MOST_BATCHES_NAMED = 3


class _Alike(NamedTuple):
    """What the consequences for a job depend on."""

    phase: str
    name: str
    queue: str | None
    member_of: int | None
    has_failed_in_slot: int
    is_culprit: int


_IS_CULPRIT = or_(*(job.error.like(f"%{ending}") for ending in CULPRIT_ENDINGS))
_COLUMNS = (
    job.name.label("c_name"),
    job.queue.label("c_queue"),
    case((job.member_status.is_not(None), job.batch_id)).label("c_batch"),
    case((job.slot.is_not(None), job.has_failed), else_=const(0)).label("c_holds"),
    case((_IS_CULPRIT, const(1)), else_=const(0)).label("c_culprit"),
)


def preview(conn: Connection, action: Verb | Move, where: JobFilter, phases: Sequence[str], cap: int | None) -> Preview:
    tally = {_Alike(*key): count for key, count in job_queries.tally(conn, where, phases, _COLUMNS, cap).items()}
    names = Counter[str]()
    for alike, count in tally.items():
        names[alike.name] += count
    consequences = _of_a_move(conn, action, tally) if isinstance(action, Move) else _of_a_verb(conn, action, tally)
    return Preview(Count.up_to(names.total(), cap), dict(names.most_common()), list(consequences) if tally else [])


def _of_a_verb(conn: Connection, verb: Verb, tally: dict[_Alike, int]) -> Iterator[str]:
    def count_in(*phases: str) -> int:
        return sum(count for alike, count in tally.items() if alike.phase in phases)

    if verb in ("cancel", "delete"):
        yield from _of_batches(conn, tally)
        if held := _ordered(load_settings(conn), {one.queue for one in tally if one.has_failed_in_slot}):
            yield f"{_queues(held)} will go on without the job that has failed there."
    if verb == "reset" and count_in(SUCCEEDED):
        yield f"{counted(count_in(SUCCEEDED), 'job')} that succeeded will run again."
    if verb == "reset" and (culprits := {alike: count for alike, count in tally.items() if alike.is_culprit}):
        count, names = sum(culprits.values()), some(sorted({alike.name for alike in culprits}))
        yield (
            f"{counted(count, 'job')} ({names}) {'has' if count == 1 else 'have'} crashed a worker. Unless the cause"
            " was mended, that will happen again."
        )
    if verb != "cancel":
        yield NO_UNDO
    elif count_in(*HELD):
        yield f"{counted(count_in(*HELD), 'running job')} will be asked to stop, which cannot be undone."


def _of_batches(conn: Connection, tally: dict[_Alike, int]) -> Iterator[str]:
    """A member that is cancelled or deleted no longer keeps its batch from ending."""
    unfinished, failed = Counter[int](), Counter[int]()
    for alike, count in tally.items():
        if alike.member_of and alike.phase not in (SUCCEEDED, CANCELLED):
            (unfinished if alike.phase in (*WAITING, *HELD) else failed)[alike.member_of] += count
    row = schema.batches.c
    followed = select(row.id).where(row.then_name.is_not(None), row.ended_at.is_(None), row.cancelled_by.is_(None))
    parts = batches(sorted({*unfinished, *failed}))
    ids = sorted(id for part in parts for id in conn.execute(followed.where(row.id.in_(part))).scalars())
    for id in ids[:_MOST_BATCHES_NAMED]:
        for batch in batch_rows.listing(conn, 1, id=id):
            yield _start_of_then(batch, unfinished[id], failed[id])
    if more := len(ids[_MOST_BATCHES_NAMED:]):
        yield f"So will {more:,} more batch{'es' * (more > 1)}."


def _start_of_then(batch: Batch, unfinished: int, failed: int) -> str:
    left = batch.unfinished - unfinished + (batch.failed - failed if batch.on_failure == "hold" else 0)
    when = f"once its other {counted(left, 'member')} {'is' if left == 1 else 'are'} done" if left > 0 else "at once"
    subject, without = batch_label(batch), counted(unfinished + failed, "member")
    return f"B{subject[1:]} will start {batch.then} {when}, without {without}. That start cannot be undone."


def _of_a_move(conn: Connection, move: Move, tally: Collection[_Alike]) -> Iterator[str]:
    settings, queue = load_settings(conn), None if move.queue == NO_QUEUE else move.queue
    places = {(move.name or one.name, one.queue if move.queue is None else queue) for one in tally}
    if workers := [worker for worker in worker_rows.listing(conn) if worker.state == "running"]:
        if move.name and not any(move.name in worker.job_names for worker in workers):
            yield f"No running worker knows {move.name}, so they will wait."
        elif not all(any(worker.can_run(*place) for worker in workers) for place in places):
            yield "No running worker would take some of them there, so those will wait."
    if move.name and len(names := {one.name for one in tally}) > 1:
        yield f"Jobs of {len(names):,} different names will all run as {move.name}."
    left = {one.queue for one in tally if move.queue is not None and one.queue != queue}
    if ordered := _ordered(settings, left if move.priority is None else {one.queue for one in tally}):
        yield f"{_queues(ordered)} will lose the order of these jobs, also while they are being moved."
    if limited := sorted(one for one in left if one and settings.rule(one).rate):
        yield f"The rate of {some(limited)} will no longer hold them back."
    if queue is not None:
        yield _how_it_runs(queue, settings)
    elif any(left):
        yield "With no queue, only the workers' pools limit how many run at once."


def _how_it_runs(queue: str, settings: QueueSettings) -> str:
    rule = settings.rule(queue)
    if queue in settings.paused:
        return f"Queue {queue} is paused, so they will wait."
    limit = "any number of jobs" if rule.concurrency == UNLIMITED else counted(rule.concurrency, "job")
    rate = f", and starts at most {rule.rate}" if rule.rate else ""
    return f"Queue {queue} runs {limit} at a time{rate}." + (" One that fails will hold it up." if rule.ordered else "")


def _ordered(settings: QueueSettings, queues: Collection[str | None]) -> list[str]:
    return sorted(queue for queue in queues if queue is not None and settings.rule(queue).ordered)


def _queues(ordered: Sequence[str]) -> str:
    return f"Ordered queue{'s' * (len(ordered) > 1)} {some(ordered)}"
