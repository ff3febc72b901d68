"""Waiting for a job's end. All who wait in a process share one thread, which polls only while somebody waits."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.job_queries import LARGEST_ID, id_of
from workhorse.core.queues.settle import load_settings
from workhorse.db import forks
from workhorse.db.connection import Connection
from workhorse.model import public_ids
from workhorse.model.errors import DatabaseError, InvalidInput, JobFailed, NotFound, Refused, SchemaError
from workhorse.model.text import checked_number, shown
from workhorse.model.times import Duration, optional_seconds
from workhorse.results import endings
from workhorse.results.endings import Standing
from workhorse.tables.store import Store

log = logging.getLogger("workhorse.wait")

# Seconds
_BETWEEN_LOOKS = 0.006
_IN_AN_OUTAGE = 0.1
_BETWEEN_CANCEL_CHECKS = 0.1
_GRACE = 1.0  # A wait outlasts its timeout by this much while the database does not answer.


class Wait:
    """One call of `wait`."""

    def __init__(self, name: str, id: object, timeout: Duration | None) -> None:
        self.name = name
        self._sought = id if isinstance(id, str) else None  # A public id, until `look_up` has found its job.
        self.id = checked_number(getattr(id, "id", id), "a job's id", 0, LARGEST_ID) if self._sought is None else 0
        self.timeout = optional_seconds(timeout, "timeout")
        self.deadline = time.monotonic() + (math.inf if self.timeout is None else self.timeout)
        self.was_seen = False
        # It holds the stored result, or the error to raise. It counts as running, so that no task can cancel it.
        self.answer: Future[str | Exception | None] = Future()
        self.answer.set_running_or_notify_cancel()
        job = running.get()
        self.within = job if job and job.outcome is None else None
        self.holds_write_lock = bool(self.within and self.within.holds_write_lock())

    def look_up(self, conn: Connection) -> None:
        """Finds the job of a public id. If there is none, that is the answer."""
        if self._sought is None or self.answer.done():
            return
        if (id := id_of(conn, self._sought)) is None:
            self.answer.set_result(NotFound(public_ids.unknown(self._sought, self._cause_of_absence())))
        else:
            self.id, self._sought = id, None

    def settle(self, standing: Standing | None) -> bool:
        """Gives the answer if there is one, and returns whether there is."""
        if standing is None:
            self.answer.set_result(NotFound(self._why_missing()))
        elif standing.name != self.name:
            self.answer.set_result(InvalidInput(f"job {self.id} is a {standing.name!r}, not a {self.name!r}"))
        elif standing.has_ended:
            self.answer.set_result(JobFailed(standing.failed) if standing.failed else standing.result)
        self.was_seen = True
        return self.answer.done()

    def _why_missing(self) -> str:
        if self.was_seen:
            return f"job {self.id} was deleted"
        return f"there is no job {self.id}: {self._cause_of_absence()}"

    def _cause_of_absence(self) -> str:
        if self.within:
            return "what a job enqueues exists only after its end, unless transaction=False"
        return "it was deleted, or the transaction that enqueued it has not committed"

    def timed_out(self, cause: object = None) -> TimeoutError:
        which = self.id if self._sought is None else shown(self._sought)
        return TimeoutError(
            f"job {which} {self.name} has not ended within {self.timeout:g} s" + f": {cause}" * bool(cause)
        )

    def result(self) -> str | None:
        """Returns the stored result, or raises what the wait has ended with."""
        if not self.answer.done():
            raise self.timed_out("the database does not answer")
        if isinstance(answer := self.answer.result(), Exception):
            raise answer
        return answer

    def pauses(self) -> Iterator[float | None]:
        """Yields the seconds to wait for the answer. In between, a job that waits can be cancelled."""
        while not self.answer.done() and (left := self.deadline + _GRACE - time.monotonic()) > 0:
            if self.within:
                self.within.raise_if_cancelled()
            yield min(left, _BETWEEN_CANCEL_CHECKS if self.within else threading.TIMEOUT_MAX)

    def refuse_deadlock(self, conn: Connection, store: Store) -> None:
        """Ends the wait of a job for one that cannot run before it has ended itself."""
        job = self.within
        if job and job.context.store.sql.identity == store.sql.identity and (why := _in_the_way(conn, job, self)):
            self.answer.set_result(Refused(f"job {job.id} would wait for ever for job {self.id}: {why}"))


def _in_the_way(conn: Connection, job: Attempt, one: Wait) -> str | None:
    queue, id = job.claim.queue, one.id
    if job.id == id:
        return "that is itself"
    if one.holds_write_lock:
        return "its session holds SQLite's write lock"
    if queue and endings.queue_of(conn, id) == queue and load_settings(conn).rule(queue).concurrency == 1:
        return f"both are in the queue {queue!r}, which runs one at a time"
    return None


def wait(store: Store, one: Wait) -> str | None:
    with _watchers.watching(store, one):
        for pause in one.pauses():
            Attempt.blocking(lambda: concurrent.futures.wait([one.answer], pause))  # noqa: B023
    return one.result()


async def wait_async(store: Store, one: Wait) -> str | None:
    with _watchers.watching(store, one):
        answer = asyncio.wrap_future(one.answer)
        try:
            for pause in one.pauses():
                await asyncio.wait([answer], timeout=pause)
        finally:
            answer.cancel()
    return one.result()


def awaited_by(attempt: Attempt) -> list[int]:
    """Returns the ids of the jobs that this attempt is waiting for."""
    return sorted({one.id for one in _watchers.all() if one.within is attempt})


class _Watchers(forks.ForkAware):
    """The waits of this process. A database has an entry for as long as it has a thread."""

    def __init__(self) -> None:
        self.after_fork_in_child()
        forks.watch(self)

    def after_fork_in_child(self) -> None:
        self._changing = threading.Lock()
        self._waits: dict[Store, set[Wait]] = {}

    @contextlib.contextmanager
    def watching(self, store: Store, one: Wait) -> Iterator[None]:
        with self._changing:
            if store not in self._waits:
                threading.Thread(target=self._watch, args=(store,), name="workhorse-wait", daemon=True).start()
            waits = self._waits.setdefault(store, set())
            waits.add(one)
        try:
            yield
        finally:
            with self._changing:
                waits.discard(one)

    def all(self) -> list[Wait]:
        with self._changing:
            return [one for waits in self._waits.values() for one in waits]

    def _open_waits(self, store: Store) -> list[Wait]:
        with self._changing:
            if not (waits := [one for one in self._waits[store] if not one.answer.done()]):
                del self._waits[store]
            return waits

    def _watch(self, store: Store) -> None:
        outage: Exception | None = None
        while waits := self._open_waits(store):
            began_at = time.monotonic()
            try:
                store.check()
                store.read(_look, store, waits)
                outage = None
            except Exception as error:
                # A database that has never answered is more likely misnamed than down.
                if not (isinstance(error, DatabaseError) and store.is_checked) or isinstance(error, SchemaError):
                    for one in waits:
                        if not one.answer.done():
                            one.answer.set_result(error)
                elif outage is None:
                    log.warning("the database is not available, and waits for jobs go on: %s", error)
                outage = error
            for one in waits:
                if one.deadline <= began_at and not one.answer.done():
                    one.answer.set_result(one.timed_out(outage))
            time.sleep(_IN_AN_OUTAGE if outage else _BETWEEN_LOOKS)


def _look(conn: Connection, store: Store, waits: list[Wait]) -> None:
    """Most looks find that all still wait, which takes one statement."""
    for one in waits:
        one.look_up(conn)
    unchanged = endings.unfinished(conn, list({one.id for one in waits if one.was_seen}))
    others = [one for one in waits if not (one.was_seen and one.id in unchanged) and not one.answer.done()]
    standings = endings.standings(conn, list({one.id for one in others}))
    for one in others:
        if not one.settle(standings.get(one.id)):
            one.refuse_deadlock(conn, store)


_watchers = _Watchers()
