"""Gives waiting jobs another queue, priority or name. They keep their ids, times, keys and batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import select

from workhorse.core import job_queries, transitions
from workhorse.core.enqueue import lane
from workhorse.core.expressions import is_shared, job, still_in
from workhorse.core.job_queries import Key
from workhorse.core.queues.settle import announce_change, settle_or_nudge
from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import Dialect
from workhorse.keys import debouncing, unique_keys
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.errors import InvalidInput
from workhorse.model.filters import JobFilter
from workhorse.model.options import NO_QUEUE, JobOptions
from workhorse.model.states import LATER, PARKED, READY, WAITING
from workhorse.model.text import checked_name
from workhorse.model.undo_notes import Moved, MovedJob, Place
from workhorse.ops import job_actions
from workhorse.ops.job_actions import LockedJob
from workhorse.results import endings


class Move(msgspec.Struct, frozen=True, kw_only=True):
    """Where jobs are moved to, for `app.jobs.preview`. What is None stays as it is."""

    queue: str | None = None
    """Their new queue, or "-" for none."""
    priority: int | None = None
    """Their new priority."""
    name: str | None = None
    """Their new name."""

    def __post_init__(self) -> None:
        if (self.queue, self.priority, self.name) == (None, None, None):
            raise InvalidInput("say where to move the jobs: give a queue, a priority or a name")
        JobOptions().updated({"queue": self.queue, "priority": 0 if self.priority is None else self.priority})
        if self.name is not None and checked_name(self.name, "a job's name").startswith(COMMAND_PREFIX):
            raise InvalidInput("a job cannot become a command: only a schedule makes those")
        for text in (self.queue, self.name):
            if text and text.endswith("*"):
                raise InvalidInput(f"jobs are moved to one queue or name, not to the pattern {text!r}")

    def place_for(self, before: Place) -> Place:
        queue = before.queue if self.queue is None else None if self.queue == NO_QUEUE else self.queue
        return Place(self.name or before.name, queue, before.priority if self.priority is None else self.priority)

    def __str__(self) -> str:
        queue = "no queue" if self.queue == NO_QUEUE else self.queue and f"queue {self.queue}"
        priority = self.priority is not None and f"priority {self.priority}"
        return ", ".join(one for one in (queue, priority, self.name and f"the name {self.name}") if one)


class Moves(NamedTuple):
    done: list[MovedJob]
    refusals: dict[int, str]


def phases_of(where: JobFilter) -> list[str]:
    if where.phases and not {*where.phases} & {*WAITING}:
        raise InvalidInput(f"only waiting jobs can be moved, not {' or '.join(where.states)} ones")
    return [phase for phase in (LATER, PARKED, READY) if phase in (where.phases or WAITING)]


def matching_ids(database: Database, where: JobFilter) -> Iterator[list[int]]:
    """Yields the jobs to move, a batch at a time.

    Those that are not due come first, so that none is missed by falling due. Parked and ready ones are taken as one
    line, so that they reach their new queue in their order.
    """
    phases = phases_of(where)

    def after(key: Key | None, phase: str) -> list[Key]:
        return database.read(job_queries.keys, where, phase, key, BATCH) if phase in phases else []

    def rest_of(phase: str, key: Key | None) -> Iterator[list[int]]:
        while keys := after(key, phase):
            key = keys[-1]
            yield [id for _, id in keys]

    yield from rest_of(LATER, None)
    last = None
    while parked := after(last, PARKED):
        line = sorted({*parked, *after(last, READY)})[:BATCH]
        last = line[-1]
        yield [id for _, id in line]
    yield from rest_of(READY, last)
    yield from rest_of(PARKED, last)  # Jobs that were made more urgent may have taken the slots of others that match.


def _waiting(sql: Dialect) -> Any:
    columns = select(job.id, job.name, job.queue, job.priority, is_shared().label("is_shared"))
    return columns.where(sql.among(job.id, "ids"), still_in(*WAITING))


def move(conn: Connection, ids: Sequence[int], place_for: Callable[[int, Place], Place]) -> Moves:
    """Moves those of the jobs that still wait. `place_for` gets a job's id and its present place."""
    wanted, shared = {}, set()
    for id, *present, is_shared_job in conn.rows(_waiting, ids=ids):
        if (after := place_for(id, Place(*present))) != Place(*present):
            wanted[id] = MovedJob(id, Place(*present), after)
            shared.update([id] if is_shared_job else [])
    if not wanted:
        return Moves([], {})
    # The queues are locked first. Else a worker that has read a queue's front could give a slot to a job that has left.
    # The announcement also keeps workers from claiming by what they remember of these jobs.
    left = {one.before.queue for one in wanted.values() if one.before.queue is not None}
    announce_change(conn, left)
    locked = job_actions.lock(conn, list(wanted), wait=False)
    # Any other job that is locked is just being claimed, cancelled or made due.
    refusals = dict.fromkeys(
        shared - {one.id for one in locked}, "an open transaction of the application has it locked"
    )
    done = []
    for target in locked:
        one = wanted[target.id]
        if target.phase in WAITING and Place(target.name, target.queue, target.priority) == one.before:
            if one.after.name != target.name and (why := _hand_over_keys(conn, target, one)):
                refusals[target.id] = why
            else:
                done.append(one)
    _write(conn, done)
    settle_or_nudge(conn, {queue for one in done for queue in (one.before.queue, one.after.queue) if queue is not None})
    return Moves(done, refusals)


def _hand_over_keys(conn: Connection, target: LockedJob, moved: MovedJob) -> str | None:
    """Each name has its own keys, so the job must get its key under the new name. Returns why it cannot be renamed."""
    name = moved.after.name
    if target.name.startswith(COMMAND_PREFIX):
        return "it is a command, which has its name from its schedule"
    if target.unique_key is None and target.debounce_key is None:
        return None
    if target.phase == LATER and target.follows and endings.unfinished(conn, [target.follows]):
        return f"it waits for its twin, job {target.follows}, to finish"
    if target.debounce_key is not None:
        if twin := debouncing.retake(conn, target.id, name, target.debounce_key):
            return job_actions.key_is_held(target, twin)
        debouncing.give_up(conn, target.id, target.name, target.debounce_key)
    if (key := target.unique_key) is not None:
        unique_keys.lock(conn, key)
        if holder := unique_keys.holding(conn, name, key).twin:
            return job_actions.key_is_held(target, holder.id)
        _write(conn, [moved])  # A key's row goes by the names that its jobs have.
        unique_keys.take(conn, key, target.id, unique_keys.holding(conn, name, key))
    return None


def _write(conn: Connection, moved: Sequence[MovedJob]) -> None:
    alike: dict[tuple[tuple[str, Any], ...], list[int]] = defaultdict(list)
    for one in moved:
        new = {name: getattr(one.after, name) for name in Place.__struct_fields__}
        changes = {name: value for name, value in new.items() if value != getattr(one.before, name)}
        if changes.keys() & {"name", "queue"}:
            changes["lane"] = lane(one.after.name, one.after.queue)
        alike[tuple(changes.items())].append(one.id)
    for pairs, ids in alike.items():
        changes = dict(pairs)
        statement = (transitions.move, tuple(changes), changes.get("queue") is not None)
        conn.run(statement, ids=ids, **{f"new_{name}": value for name, value in changes.items()})


def move_back(conn: Connection, note: Moved) -> Moves:
    """Undoes a move, for the jobs that still wait where it has put them."""
    moved = {one.id: one for one in note.jobs}
    return move(conn, list(moved), lambda id, place: moved[id].before if place == moved[id].after else place)
