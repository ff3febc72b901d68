"""Whose turn it is: a worker's picture of the ready jobs, and the order in which it takes them.

A *lane* is the ready jobs of one queue, or those of one job name that have no queue. Lanes of equal priority stand in
a line. The one at the front has its turn and goes to the back, where new lanes join too, so none waits longer than a
round. The picture may be out of date, which costs only time: the database has the last word on each claim.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

LAST_PRIORITY = 2**31 - 1


class ReadyJob(NamedTuple):
    priority: int
    id: int
    lane: str  # The column, which holds the job's name. Its lane in the sense of this file is `key`.
    queue: str | None
    slot: int | None

    @property
    def key(self) -> "LaneKey":
        return (False, self.lane) if self.queue is None else (True, self.queue)


LaneKey = tuple[bool, str]  # Whether it is a queue, and its name.


class Lane(msgspec.Struct):
    """A short lane lists its `ids`, with the next at the end. A long one has None, and goes on from `after_id`."""

    key: LaneKey
    priority: int
    ids: list[int] | None
    after_id: int = 0


class Turn(NamedTuple):
    """One claim: the next jobs of a long lane, or these `ids` from short ones. `priority` is their least urgent."""

    priority: int
    lane: Lane | None
    ids: list[int]


class Turns:
    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[LaneKey, Lane]] = {}  # By priority.
        self.horizon = LAST_PRIORITY  # The survey may have missed jobs beyond this priority, so none is taken.

    def __bool__(self) -> bool:
        return bool(self._lines)

    @property
    def level(self) -> int:
        """The priority of the most urgent line."""
        return min(self._lines, default=LAST_PRIORITY)

    def add(self, whole: Iterable[ReadyJob], heads: Iterable[ReadyJob] = ()) -> set[tuple[int, LaneKey]]:
        """Adds short lanes from the `whole` list of their jobs, and others from their `heads`, or first jobs.

        A lane that is known keeps its place in the line. Returns the priority and key of each lane that was given.
        """
        found: dict[tuple[int, LaneKey], Lane] = {}
        for job in whole:
            if lane := found.get(place := (job.priority, job.key)):
                assert lane.ids
                lane.ids.insert(0, job.id)
            else:
                found[place] = Lane(place[1], job.priority, [job.id])
        for job in heads:
            if (place := (job.priority, job.key)) not in found:
                # Slot 0 marks a serial queue, which has no other ready job. Any other lane may be long.
                found[place] = Lane(place[1], job.priority, [job.id] if job.slot == 0 else None, job.id - 1)
        for lane in found.values():
            if lane.priority <= self.horizon:
                self._lines.setdefault(lane.priority, OrderedDict())[lane.key] = lane
        return set(found)

    def keep_only(self, places: Collection[tuple[int, LaneKey]], *, and_queues: bool) -> None:
        """Drops the lanes beyond the horizon, and those not in `places`. With `and_queues`, unlisted queues stay."""
        for lane in self._lanes():
            is_kept = (lane.priority, lane.key) in places or (and_queues and lane.key[0])
            if not is_kept or lane.priority > self.horizon:
                self._drop(lane)

    def next(self, count: int) -> Turn | None:
        """Takes the next turn, for up to `count` jobs. Tell `took` what a long lane gave."""
        ids: list[int] = []
        priority = 0
        while self._lines and len(ids) < count:
            line = self._lines[self.level]
            while line and len(ids) < count:
                lane = next(iter(line.values()))
                if lane.ids is None:
                    return Turn(priority, None, ids) if ids else Turn(lane.priority, lane, ids)
                priority = lane.priority
                ids.append(lane.ids.pop())
                line.move_to_end(lane.key)
                if not lane.ids:
                    self._drop(lane)
        return Turn(priority, None, ids) if ids else None

    def took(self, lane: Lane, last_id: int | None) -> None:
        """Sends a long lane to the back of its line, or drops it if it has run out and `last_id` is None."""
        if last_id is None:
            self._drop(lane)
        else:
            lane.after_id = last_id
            self._lines[lane.priority].move_to_end(lane.key)

    def listed_ids(self, most: int) -> list[int]:
        return [id for lane in self._lanes()[:most] for id in lane.ids or ()][:most]

    def forget(self, gone: Collection[int]) -> None:
        for lane in self._lanes():
            if lane.ids:
                lane.ids = [id for id in lane.ids if id not in gone]
                if not lane.ids:
                    self._drop(lane)

    def has_lanes(self, count: int) -> bool:
        """Whether so many lanes stand in the most urgent line."""
        return len(self._lines.get(self.level, ())) >= count

    def has_jobs_of(self, queue: str, count: int) -> bool:
        """Whether the queue seems to have so many jobs in the most urgent line."""
        lane = self._lines[self.level].get((True, queue)) if self._lines else None
        return lane is not None and (lane.ids is None or len(lane.ids) >= count)

    def _lanes(self) -> list[Lane]:
        return [lane for _, line in sorted(self._lines.items()) for lane in line.values()]

    def _drop(self, lane: Lane) -> None:
        line = self._lines[lane.priority]
        del line[lane.key]
        if not line:
            del self._lines[lane.priority]
