"""Finds the lanes that have ready jobs for one worker. It takes no lock, and its cost does not grow with a backlog.

A survey reads the *front*, which is the first few ready jobs of all. If there are more, it also reads each lane's
*head*, its first job, by jumping from lane to lane in an index. It then knows too little of less urgent jobs to claim
them: the last priority that it can vouch for is its *horizon*. A *floor* makes it skip all priorities up to that one.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from workhorse.core import misfits
from workhorse.core.expressions import indexed_phase, job, most, number, still_in
from workhorse.core.turns import LAST_PRIORITY, ReadyJob
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.queues import Served
from workhorse.model.states import READY
from workhorse.tables.schema import by_lane, by_phase, by_queue, const, jobs

_FRONT = 128
_QUEUES_PER_PAGE = 500
_MOST_LANES = 5_000
_LAST_CHARACTER = "\U0010ffff"


class Findings(NamedTuple):
    whole: list[ReadyJob]  # The jobs of those lanes that it has seen in full, at their priority.
    heads: list[ReadyJob]  # The first jobs of lanes that may be long.
    horizon: int  # Less urgent jobs may have been missed.
    most_urgent_of_others: int  # The priority of the first job that this worker cannot run.
    is_everything: bool  # Whether the front held all ready jobs.
    firsts: set[int]  # The first job at the horizon, and at each more urgent horizon that the survey went past.


class Surveyor:
    """`fits` says whether the worker's code for a job name takes arguments with these names."""

    def __init__(self, names: Collection[str], served: Served, fits: Callable[[str, Collection[str]], bool]) -> None:
        self._names, self._served, self._fits = names, served, fits
        self._is_mine = {mark + name: True for name in names for mark in "-+"}  # By the column `lane`.
        self.unfit_lanes: frozenset[str] = frozenset()
        self.lane_lists = self._list_lanes()
        # For each stretch of queue names that it serves, the name after which the next page begins.
        self._pages: dict[tuple[str, str], str | None] = {
            **{(prefix, prefix + _LAST_CHARACTER): None for prefix in served.prefixes},
            **{(name, name): None for name in served.names},
        }

    def can_run(self, one: ReadyJob) -> bool:
        return self._is_mine.get(one.lane, False) and self._served.includes(one.queue)

    def note_misfits(self, lane: str, *, can_run: bool) -> None:
        self._is_mine[lane] = can_run
        self.unfit_lanes |= set() if can_run else {lane}
        self.lane_lists = self._list_lanes()

    def survey(self, conn: Connection, passed_over: Collection[int] = ()) -> Findings:
        """Finds the most urgent ready jobs, and also less urgent ones if those cannot be had.

        If a claim has `passed_over` a job that is still ready, an application's transaction keeps that job locked. It
        may do so with all jobs of that priority, which must not hide the less urgent ones. So it looks again beyond it.
        """
        found = beyond = self._survey(conn, {})
        while beyond.heads and beyond.heads[0].id in passed_over:
            beyond = self._survey(conn, {"floor": beyond.horizon})
            heads = [one for one in found.heads if one.priority <= found.horizon] + beyond.heads
            found = found._replace(
                whole=found.whole + beyond.whole,
                heads=heads,
                horizon=beyond.horizon,
                firsts=found.firsts | beyond.firsts,
            )
        return found

    def _survey(self, conn: Connection, floor: dict[str, int]) -> Findings:
        """Reads the first ready jobs above the floor. If there are more than a few, it also jumps from lane to lane."""
        front = list(map(ReadyJob._make, conn.rows((_front, bool(floor)), most=_FRONT, **floor)))
        is_everything = len(front) < _FRONT
        heads = [] if is_everything else self._heads(conn, floor)
        self._examine(conn, {one.lane for one in front})
        foreign = next((one.priority for one in front if not self.can_run(one)), LAST_PRIORITY)
        mine = list(filter(self.can_run, front))
        if is_everything:
            return Findings(mine, [], LAST_PRIORITY, foreign, True, set())
        # The limit cut the front off within this priority. So we have seen all the jobs that are more urgent, but
        # perhaps only some of this priority.
        last = front[-1].priority
        heads = sorted(one for one in (*mine, *filter(self.can_run, heads)) if one.priority >= last)
        whole = [one for one in mine if one.priority < last]
        horizon = heads[0].priority if heads else last
        return Findings(whole, heads, horizon, foreign, False, {one.id for one in heads[:1]})

    def _heads(self, conn: Connection, floor: dict[str, int]) -> list[ReadyJob]:
        by_name = dict(conn.rows((_name_heads, bool(floor)), most=_MOST_LANES, **floor))
        self._examine(conn, by_name)
        ids = [id for lane, id in by_name.items() if lane in self._is_mine]
        queued = [self._is_mine.get(lane, False) for lane in by_name if lane[0] == "+"]
        for stretch in self._pages if any(queued) else ():
            ids += self._next_page(conn, stretch, {} if all(queued) else self.lane_lists, floor)
        return still_ready(conn, sorted(set(filter(None, ids))))

    def _next_page(
        self, conn: Connection, stretch: tuple[str, str], lanes: dict[str, Sequence[str]], floor: dict[str, int]
    ) -> list[int]:
        """The first jobs of the next queues. It begins again at the start once it has come to the end."""
        first, last = stretch
        may_begin_again = self._pages[stretch] is not None
        while True:
            after = self._pages[stretch] or _just_before(first)
            values = {**({"after": after} if after else {}), **lanes, **floor}
            statement = (_queue_heads, bool(after), len(lanes), bool(floor))
            rows = conn.rows(statement, **values, last=last, most=_QUEUES_PER_PAGE)
            self._pages[stretch] = max(rows)[0] if len(rows) == _QUEUES_PER_PAGE else None
            if ids := [id for _, id in rows if id]:
                return ids
            if self._pages[stretch] is None:
                if not may_begin_again:
                    return []
                may_begin_again = False

    def _examine(self, conn: Connection, lanes: Collection[str]) -> None:
        """Finds out, for each lane of misfits that is new to it, whether this worker's code fits those jobs."""
        for lane in lanes:
            if lane not in self._is_mine and misfits.is_theirs(lane) and (found := misfits.sample(conn, lane)):
                self.note_misfits(lane, can_run=found[0] in self._names and self._fits(*found))

    def _list_lanes(self) -> dict[str, Sequence[str]]:
        """The parameters of `in_own_lanes`."""
        lanes = sorted(lane for lane, is_mine in self._is_mine.items() if is_mine and lane[0] == "+")
        return {f"lanes_{n}": batch for n, batch in enumerate(batches(lanes or ["+"]))}


def in_own_lanes(sql: Dialect, lists: int) -> Any:
    """The condition that the worker can run a queue's job. The lanes come in several lists, as a list has a limit."""
    # Wrapping the column in a function keeps the planner on the index of queues, and off that of lanes.
    lane = sql.first_characters(job.lane, 200)
    condition = sql.among(lane, "lanes_0")
    for n in range(1, lists):
        condition |= sql.among(lane, f"lanes_{n}")
    return condition


def ready_lanes(conn: Connection) -> list[str]:
    """The values of the column `lane` among the ready jobs."""
    return [lane for (lane,) in conn.rows(_lanes, most=_MOST_LANES)]


def still_ready(conn: Connection, ids: Sequence[int]) -> list[ReadyJob]:
    return [ReadyJob._make(row) for batch in batches(ids, BATCH) for row in conn.rows(_by_id, ids=batch)]


def _just_before(name: str) -> str:
    """A text that sorts just before `name`. A page begins after a given text, and must include `name` itself."""
    return name[:-1] + chr(ord(name[-1]) - 1) + _LAST_CHARACTER if "\x01" < name[-1:] <= "\ud7ff" else name[:-1]


def _ready_jobs() -> Any:
    return select(*(job[name] for name in ReadyJob._fields))


def _above_floor(column: Any, has_floor: bool) -> list[Any]:
    return [column > number("floor")] if has_floor else []


def _front(sql: Dialect, has_floor: bool) -> Any:
    ready = sql.using(_ready_jobs(), by_phase).where(indexed_phase(READY), *_above_floor(job.sort_key, has_floor))
    return ready.order_by(job.sort_key, job.id).limit(most())


def _by_id(sql: Dialect) -> Any:
    return _ready_jobs().where(sql.among(job.id, "ids"), still_in(READY))


def _lanes(sql: Dialect) -> Any:
    return sql.distinct(job.lane, sql.leads_with(job.phase, const(READY)), by_lane, sql.before_all_names(), most())


def _with_first_job(sql: Dialect, distinct: Any, column: Any, index: Any, *conditions: Any) -> Any:
    (value,) = distinct.subquery("found_values").c
    first = sql.using(select(job.id), index).where(indexed_phase(READY), column == value, *conditions)
    return select(value, first.order_by(job.priority, job.id).limit(1).correlate_except(jobs).scalar_subquery())


def _name_heads(sql: Dialect, has_floor: bool) -> Any:
    return _with_first_job(sql, _lanes(sql), job.lane, by_lane, *_above_floor(job.priority, has_floor))


def _queue_heads(sql: Dialect, has_after: bool, lane_lists: int, has_floor: bool) -> Any:
    after = bindparam("after", type_=job.queue.type) if has_after else sql.before_all_names()
    within = sql.leads_with(job.phase, const(READY)) & (job.queue <= bindparam("last", type_=job.queue.type))
    own = [in_own_lanes(sql, lane_lists)] if lane_lists else []
    own += _above_floor(job.priority, has_floor)
    return _with_first_job(sql, sql.distinct(job.queue, within, by_queue, after, most()), job.queue, by_queue, *own)
