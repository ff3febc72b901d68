"""Takes ready jobs for one worker. turns.py says whose turn it is, from what survey.py has found."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Select, bindparam, case, or_, select

from workhorse.core import survey, transitions
from workhorse.core.expressions import as_stored, indexed_phase, job, most, number, still_in
from workhorse.core.liveness.deaths import LOSSES
from workhorse.core.queues.settle import settings_version
from workhorse.core.turns import LAST_PRIORITY, ReadyJob, Turn, Turns
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.attempts import Claim
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.queues import Served
from workhorse.model.states import HELD, LATER, READY
from workhorse.tables.schema import by_lane, by_phase, by_queue, const, meta, nudges


class Room(msgspec.Struct, frozen=True):
    """What a worker has slots for."""

    count: int
    # Commands that have a free slot reserved for them. One job of each may be claimed on top of `count`.
    kept: frozenset[str] = frozenset()
    only: frozenset[str] | None = None  # If it is given, only jobs of these names may be claimed.


class Variant(NamedTuple):
    """All that the text of a claim's statement depends on. Each variant is built once, and then reused."""

    source: str  # How the jobs are chosen: by their "ids", or as the next ones of a job "name" or of a "queue".
    lane_lists: int  # How many lists it takes to name the lanes that the worker can run; see `survey.in_own_lanes`.
    has_commands: bool
    # Whether the claim takes nothing while a poll has work to do that could change the choice: a more urgent nudge, a
    # job that has become due, or new settings, which may pause a job name.
    yields_to_upkeep: bool
    yields_to_ready: bool  # It takes nothing while a more urgent job is ready.


class Claimer:
    """Keeps one worker's picture of the ready jobs, and claims by it."""

    def __init__(
        self,
        worker_id: int,
        label: str,
        names: Collection[str],
        served: Served,
        fits: Callable[[str, Collection[str]], bool] = lambda name, arguments: True,
    ) -> None:
        self._served, self._fits = served, fits
        self._owner: dict[str, Any] = {"worker": worker_id, "label": label}
        self.is_woken = False  # Whether a notification has come since the last survey.
        self._paused: frozenset[str] = frozenset()
        self._settings_version = -1
        self.learn(names)

    def learn(self, names: Collection[str]) -> None:
        """Sets the names of the jobs that the worker can run."""
        self._names = frozenset(names)
        self._has_commands = any(name.startswith(COMMAND_PREFIX) for name in names)
        self._begin(None)

    def restrict(self, only: frozenset[str] | None) -> None:
        """Limits its claims to these job names, or with None lifts the limit."""
        if only is not self._only:
            self._begin(only)

    def _begin(self, only: frozenset[str] | None) -> None:
        """Drops the picture of the ready jobs, since the names that it may claim have changed."""
        self._only = only
        self.surveyor = survey.Surveyor(
            (self._names if only is None else only) - self._paused, self._served, self._fits
        )
        self.turns = Turns()
        # Whether there may be ready jobs that `turns` does not list. If so, it polls when `turns` runs empty.
        self.may_have_missed = True
        self._most_urgent_of_others = LAST_PRIORITY  # The priority of the first ready job that it cannot run.
        self._commands: dict[str, int] = {}  # The id of each command's first ready job, by name.
        # `_firsts` are the jobs at which the last survey stopped looking. Once a claim has tried all its turns, they
        # count as passed over. If the next survey still finds one ready, it is locked, and the survey looks further.
        self._firsts: set[int] = set()
        self._passed_over: set[int] = set()

    def leave_out(self, paused: frozenset[str], version: int) -> None:
        """Sets the job names that an operator or a snooze had paused, as of this version of the queues' settings."""
        self._settings_version = version
        if paused != self._paused:
            self._paused = paused
            self._begin(self._only)

    def survey(self, conn: Connection) -> None:
        """Reads which lanes have ready jobs, and brings the turns up to date."""
        self.is_woken = False
        found = self.surveyor.survey(conn, self._passed_over)
        self._firsts = found.firsts
        self.turns.horizon, self._most_urgent_of_others = found.horizon, found.most_urgent_of_others
        # A survey sees only a page of the queues, so those that it has not seen keep their turn.
        self.turns.keep_only(self.turns.add(found.whole, found.heads), and_queues=not found.is_everything)
        self.may_have_missed = not found.is_everything and bool(self.turns)
        if self._has_commands:
            jobs = reversed(found.whole + found.heads)
            self._commands = {one.lane[1:]: one.id for one in jobs if one.lane.startswith(COMMAND_PREFIX, 1)}

    def offer(self, ready: Iterable[ReadyJob]) -> None:
        """Adds all the ready jobs of queues that this worker has just settled, which saves a survey."""
        mine = list(filter(self.surveyor.can_run, ready))
        self.turns.add(mine)
        self.may_have_missed |= any(one.priority > self.turns.horizon for one in mine)

    def claim(self, conn: Connection, count: int, *, guarded: bool) -> list[Claim]:
        """Takes up to `count` jobs. A `guarded` claim takes none while a more urgent job may exist."""
        claims: list[Claim] = []
        while (missing := min(count - len(claims), BATCH)) and (turn := self.turns.next(missing)):
            taken = self._take(conn, *self.request(turn, missing, guarded=guarded))
            claims += taken
            self.took(conn, turn, missing, taken)
            if guarded and not taken:
                break
        if not (guarded or self.turns):
            self._passed_over = self._firsts
        return claims

    def claim_kept(self, conn: Connection, names: Collection[str]) -> list[Claim]:
        """Takes one job for each of these commands. They have slots of their own, so they need not wait for a turn."""
        ids = [self._commands.pop(name) for name in self._commands.keys() & names][:BATCH]
        return self._take(conn, *self.request(Turn(0, None, ids), len(ids), guarded=False)) if ids else []

    def request(self, turn: Turn, count: int, *, guarded: bool) -> tuple[Variant, dict[str, Any]]:
        """The variant and the parameters of the statement for one turn."""
        values = {**self._owner, "most": count, "level": turn.priority, "known_version": self._settings_version}
        lists = 0
        if turn.lane is None:
            source, values["chosen"] = "ids", turn.ids
        else:
            is_queue, values["wanted"] = turn.lane.key
            source, values["after_id"] = "queue" if is_queue else "name", turn.lane.after_id
            if is_queue:
                values |= self.surveyor.lane_lists
                lists = len(self.surveyor.lane_lists)
        # A more urgent job that only other workers can run must not hold this one up.
        yields_to_ready = guarded and turn.priority <= self._most_urgent_of_others
        return Variant(source, lists, self._has_commands, guarded, yields_to_ready), values

    def took(self, conn: Connection, turn: Turn, count: int, claims: Sequence[Claim]) -> None:
        """Brings the turns up to date, after this one has asked for `count` jobs and got these claims."""
        if turn.lane:
            self.turns.took(turn.lane, claims[-1].id if len(claims) == count else None)
        elif 2 * len(claims) < len(turn.ids) and (ids := self.turns.listed_ids(BATCH)):
            # Another worker is ahead of us in these lanes. One read is cheaper than many claims that find nothing.
            self.turns.forget(set(ids).difference(one.id for one in survey.still_ready(conn, ids)))

    def _take(self, conn: Connection, variant: Variant, values: dict[str, Any]) -> list[Claim]:
        if conn.sql.claims_by == "returning":
            return _in_order(conn.rows((take, variant), **values))
        if conn.sql.claims_by == "locking":
            rows = conn.rows((_lock_first, variant), **values)
        else:
            rows = _read_then_lock(conn, variant, values)
        if claims := _in_order(rows):
            conn.run((transitions.claim, variant.has_commands), ids=[one.id for one in claims], **self._owner)
        return claims

    def owned(self, conn: Connection) -> set[tuple[int, int]]:
        """The id and claim number of each job that the database says this worker holds."""
        return {(id, claim) for id, claim in conn.rows(_owned, worker=self._owner["worker"])}

    def load(self, conn: Connection, keys: Sequence[tuple[int, int]]) -> list[Claim]:
        rows = [row for batch in batches(keys) for row in conn.rows(_held_by_id, ids=[id for id, _ in batch])]
        return [claim for claim in _in_order(rows) if claim.key in keys]


def claim_columns(sql: Dialect, *, is_taken: bool = True) -> list[ColumnElement[Any]]:
    """The columns of a `Claim`.

    Without `is_taken`, the row is read before the claim's UPDATE, so its counters are raised here as that will do.
    """
    claim, attempt = (job.claim, job.attempt) if is_taken else (job.claim + const(1), job.attempt + const(1))
    special = {"number": claim, "attempt": attempt, "waited": (sql.now - job.perform_at).label("waited")}
    special |= {name: as_stored(job[name]).label(name) for name in ("arguments", "meta")}
    special["loss"] = case((job.error_type.in_(list(map(const, LOSSES))), job.error)).label("loss")
    return [special[name] if name in special else job[name] for name in Claim.__struct_fields__]


def _in_order(rows: Iterable[Any]) -> list[Claim]:
    """A row begins with the job's priority and id, so rows sort in the order in which jobs start."""
    return list(starmap(Claim, sorted(rows)))


def take(sql: Dialect, variant: Variant, *conditions: ColumnElement[bool]) -> Any:
    chosen = sql.among_rows(job.id, _candidates(sql, variant).where(*conditions).with_for_update(skip_locked=True))
    return transitions.claim(sql, variant.has_commands, chosen).returning(*claim_columns(sql))


def _candidates(sql: Dialect, variant: Variant) -> Select[Any]:
    # Adding 0 to the deadline keeps the planner off that column's index.
    rows = select(job.id).where(or_(job.deadline.is_(None), job.deadline + const(0) > sql.now), *_guards(sql, variant))
    if variant.source == "ids":
        return rows.where(sql.among(job.id, "chosen"), still_in(READY)).correlate(None)
    column, index = (job.queue, by_queue) if variant.source == "queue" else (job.lane, by_lane)
    rows = sql.using(rows, index).where(indexed_phase(READY), column == bindparam("wanted"))
    # Claimed jobs leave dead entries at the front of the index until the server cleans up. Starting after the id of the
    # last claim avoids reading through them each time.
    level = number("level")
    rows = rows.where(sql.beyond((job.priority, job.id), (level, number("after_id"))), job.priority <= level)
    own = [survey.in_own_lanes(sql, variant.lane_lists)] if variant.source == "queue" else []
    return rows.where(*own).order_by(job.priority, job.id).limit(most()).correlate(None)


def _guards(sql: Dialect, variant: Variant) -> list[ColumnElement[bool]]:
    """The conditions of a guarded claim. `level` is the priority of the jobs that it is about to take."""
    in_phase, level = sql.using(select(job.id), by_phase).order_by(job.sort_key).correlate(None), number("level")
    hindrances: list[Select[Any]] = []
    if variant.yields_to_upkeep:
        hindrances.append(select(nudges.c.id).where(nudges.c.priority < level).order_by(nudges.c.priority))
        hindrances.append(in_phase.where(indexed_phase(LATER), job.sort_key <= sql.now))
        hindrances.append(settings_version.where(meta.c.amount != number("known_version")))
    if variant.yields_to_ready:
        others = [~sql.among(job.id, "chosen")] if variant.source == "ids" else []
        hindrances.append(in_phase.where(indexed_phase(READY), job.sort_key < level, *others))
    # EXISTS would drop the ORDER BY, which is what holds the planner to the right index.
    return [rows.limit(1).scalar_subquery().is_(None) for rows in hindrances]


def _lock_first(sql: Dialect, variant: Variant) -> Any:
    columns = claim_columns(sql, is_taken=False)
    return _candidates(sql, variant).with_only_columns(*columns).with_for_update(skip_locked=True)


def _read_then_lock(conn: Connection, variant: Variant, values: dict[str, Any]) -> Sequence[Any]:
    """For Oracle, which cannot limit a locking read. It reads spare ids, as other workers may be taking some."""
    ids = [id for (id,) in conn.rows((_candidates, variant), **values | {"most": values["most"] + BATCH})]
    rows: list[Any] = []
    while ids and (missing := values["most"] - len(rows)):
        rows += conn.rows((_lock_first, Variant("ids", 0, False, False, False)), chosen=ids[:missing])
        del ids[:missing]
    return rows


def _owned(sql: Dialect) -> Any:
    return sql.using(select(job.id, job.claim), by_phase).where(indexed_phase(*HELD), job.sort_key == number("worker"))


def _held_by_id(sql: Dialect) -> Any:
    return select(*claim_columns(sql)).where(sql.among(job.id, "ids"), still_in(*HELD))
