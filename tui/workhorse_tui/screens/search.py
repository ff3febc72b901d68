"""A search through all jobs, which shows its matches as it goes."""

import time
from collections.abc import Callable

import msgspec

from workhorse.model.errors import WorkhorseError
from workhorse.model.filters import MOST_IDS, JobFilter
from workhorse.model.records import Job, SearchStep
from workhorse.model.values import as_id
from workhorse_tui.interface import Console

_SECONDS_AT_A_TIME = 0.2


class Search:
    """It takes its steps only while its screen calls `go_on`. So it rests once the screen is full, or has been left."""

    def __init__(self, console: Console, where: JobFilter, on_found: Callable[[], object]) -> None:
        self._console, self._where, self._on_found = console, where, on_found
        self._steps = console.ops.jobs.search(where)
        self._ids: set[int] = set()
        self._is_busy = self.is_stopped = False
        self.done = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._is_busy and not self.is_stopped

    @property
    def progress(self) -> str:
        """Is empty once all jobs have been searched."""
        if self.done == 1:
            return ""
        share = f"{int(self.done * 100)}%"
        return f"searching, {share}" if self.is_under_way else f"only the newest {share} searched"

    def stop(self) -> None:
        self.is_stopped = True

    def go_on(self, wanted: int) -> None:
        if not (self._is_busy or self.is_stopped) and self.done < 1 and len(self._ids) < wanted:
            self._is_busy = True
            self._console.in_background(self._take_steps, self._took, self._failed)

    def _take_steps(self) -> SearchStep:
        until = time.monotonic() + _SECONDS_AT_A_TIME
        for step in self._steps:
            if step.found or step.done == 1 or self.is_stopped or time.monotonic() > until:
                return step
        return SearchStep([], 1)

    def _took(self, step: SearchStep) -> None:
        self._is_busy, self.done = False, step.done
        if step.found:
            self._ids.update(job.id for job in step.found)
            self._on_found()
            self._console.refresher.read_next()
        self._console.paint()

    def _failed(self, error: WorkhorseError) -> None:
        self._is_busy, self.is_stopped = False, True
        self._console.report(f"The search has stopped: {error}", "critical")

    def read(self, after: Job | None, limit: int) -> list[Job]:
        """Reads the matches as they are now, with any new ones among the newest jobs. It runs on another thread."""
        jobs, meant = self._console.ops.jobs, as_id(self._where.about or "")

        def place(id: int) -> tuple[bool, int]:
            return id != meant, -id

        for step in [] if self.is_stopped else [next(jobs.search(self._where), SearchStep([], 1))]:
            self._ids.update([job.id for job in step.found])
        ids = [id for id in sorted(self._ids.copy(), key=place) if after is None or place(id) > place(after.id)]
        found: list[Job] = []
        while ids and len(found) < limit:
            part = ids[: min(limit - len(found), MOST_IDS)]
            matching = jobs.list(msgspec.structs.replace(self._where, ids=tuple(part)))
            self._ids.difference_update({*part} - {job.id for job in matching})
            found, ids = found + matching, ids[len(part) :]
        return sorted(found, key=lambda job: place(job.id))
