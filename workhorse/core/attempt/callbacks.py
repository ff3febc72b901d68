"""Calls the application's callbacks in a thread of their own, where they can hold nothing up."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec

from workhorse.core import job_queries
from workhorse.model.attempts import Outcome
from workhorse.model.errors import DatabaseError
from workhorse.model.records import Job
from workhorse.model.states import FAILED, FINISHED, LATER
from workhorse.problems.kinds import Problem
from workhorse.registry import Registry
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.worker")

_MOST_WAITING = 50_000


class Callbacks:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="workhorse-callbacks", daemon=True)
        self._closing = threading.Event()

    def start(self) -> None:
        self._thread.start()

    def close(self, timeout: float | None) -> None:
        """Ends the thread, once it has made the calls that wait."""
        self._closing.set()
        self._inbox.put(None)
        self._thread.join(timeout)

    def engine_error(self, error: BaseException) -> None:
        if self._registry.on_exception:
            self._later(lambda: self._pass_on(error, None))

    def report(self, job_ids: Sequence[int], error: BaseException) -> None:
        """Passes on an error that concerns these jobs, but that no attempt ended with."""
        if self._registry.on_exception:
            self._for_each(job_ids, lambda job: self._pass_on(error, _with_will_retry(job)))

    def attempt_failed(self, outcome: Outcome, error: BaseException, *, will_retry: bool) -> None:
        """Passes on the job as this attempt left it, although its row may have moved on by then."""
        claim, failure = outcome.claim, outcome.failure
        if self._registry.on_exception and failure:
            state, phase = ("waiting", LATER) if will_retry else (FAILED, FAILED)
            then = {"state": state, "phase": phase, "attempt": claim.attempt, "claim": claim.number, "worker_id": None}
            then |= {"error_type": failure.type, "error": failure.message, "will_retry": will_retry}
            self._for_each([claim.id], lambda job: self._pass_on(error, msgspec.structs.replace(job, **then)))

    def expired(self, job_ids: Sequence[int]) -> None:
        if job_ids and self._registry.on_job_expired:
            self._for_each(job_ids, lambda job: self._call(self._registry.on_job_expired, job, job))

    def check_lateness(self, job_id: int) -> None:
        """Calls `on_job_late` if the job has started too late.

        The job's thread reads the row before the job runs. The callbacks' thread might get to it only after a retry has
        changed its times.
        """
        for job in self._load([job_id]):
            if job.lateness is not None and job.lateness.total_seconds() > (job.max_lateness or 0):
                log.warning("job %s %s started %.1f s late", job.id, job.name, job.lateness.total_seconds())
                self._later(partial(self._call, self._registry.on_job_late, job, job, job.lateness))

    def problem(self, problem: Problem) -> bool | BaseException:
        """Calls `on_problem` in the caller's thread. Returns True, or the first error that a callback raised."""
        return self._call(self._registry.on_problem, None, problem)

    def _call(self, callbacks: Sequence[Callable[..., object]], job: Job | None, *args: Any) -> bool | BaseException:
        errors = [error for callback in callbacks if (error := _raised_by(callback, *args)) is not None]
        for error in errors:
            self._pass_on(error, job)
        return errors[0] if errors else True

    def _pass_on(self, error: BaseException, job: Job | None) -> None:
        for callback in self._registry.on_exception:
            _raised_by(callback, error, job)

    def _for_each(self, job_ids: Sequence[int], action: Callable[[Job], object]) -> None:
        def run() -> None:
            for job in self._load(job_ids):
                action(job)

        self._later(run)

    def _load(self, job_ids: Sequence[int]) -> list[Job]:
        while True:
            try:
                return self._store.read(job_queries.get, job_ids, whole=True)
            except DatabaseError:
                if self._closing.wait(0.5):
                    return []

    def _later(self, call: Callable[[], object]) -> None:
        if self._inbox.qsize() < _MOST_WAITING:
            self._inbox.put(call)
        else:
            log.error("a callback was dropped: %s are waiting for one that hangs", f"{_MOST_WAITING:,}")

    def _serve(self) -> None:
        for call in iter(self._inbox.get, None):
            _raised_by(call)


def _with_will_retry(job: Job) -> Job:
    return msgspec.structs.replace(job, will_retry=job.phase not in FINISHED)


def _raised_by(callback: Callable[..., object], *args: Any) -> BaseException | None:
    try:
        if asyncio.iscoroutine(result := callback(*args)):
            asyncio.run(result)
    except BaseException as error:
        log.exception("the callback %s raised", getattr(callback, "__name__", callback))
        return error
    return None
