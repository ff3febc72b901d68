"""An open sandbox, as the application sees it."""

import asyncio
import contextlib
import copy
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from workhorse.core import job_queries
from workhorse.core.attempt import portal
from workhorse.core.attempt.attempt import running
from workhorse.core.attempt.context import Context
from workhorse.model.errors import JobFailed, Refused
from workhorse.model.records import Job
from workhorse.notifiers import Notifier
from workhorse.notifiers.hub import Hub
from workhorse.ops.link import Link
from workhorse.results import endings, result_rows
from workhorse.results.waiting import Wait
from workhorse.tables.store import Store
from workhorse.testing.attempts import Performer
from workhorse.testing.other_sessions import Follower, InOtherSession
from workhorse.testing.runs import MOST_ATTEMPTS, Runs
from workhorse.testing.stores import BorrowedStore
from workhorse.transactions import session_factories
from workhorse.transactions.destinations import Destination
from workhorse.worker.worker import Worker

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_BETWEEN_TRIES = 0.002  # Seconds


class OpenSandbox(Link):
    def __init__(self, store: Store) -> None:
        super().__init__(store, Hub(_InThisProcess()))
        self._followers: dict[object, Follower] = {}
        self._turn = threading.Lock()
        # This loop outlasts a run, as a client that a job has made on it may.
        self._own_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def begin(self, context: Context) -> None:
        self._context, self._runs = context, Runs(context)
        self._runs.declare()

    def close(self) -> None:
        for worker in list(self.workers):
            worker.request_stop()
        for follower in self._followers.values():
            follower.close()
        with ThreadPoolExecutor(1) as thread:  # In this one, the test's loop may be running.
            thread.submit(self._own_loop.close).result()

    def admit(self, worker: Worker) -> None:
        if isinstance(self.store, BorrowedStore):
            raise Refused("a worker cannot share the test's transaction: use the sandbox's run()")
        super().admit(worker)

    def session_factory(self, given: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the application's factory with this store in the place of its engines."""
        maker = getattr(given, "session_factory", given)
        if not hasattr(maker, "kw"):
            return partial(maker, bind=self.store.engine)
        maker, bind = copy.copy(maker), None if session_factories.async_class(maker) else self.store.engine
        maker.kw = {**maker.kw, "bind": bind, "binds": None}
        return maker

    def in_session(self, session: Any) -> Destination:
        usual = super().in_session(session)
        if self._leads_here(usual.session):
            return usual
        return InOtherSession(self.store, self.announce, session, self._followers)

    def _leads_here(self, session: Any) -> bool:
        bind, store = getattr(session, "bind", session), self.store
        if isinstance(store, BorrowedStore):
            return bind is store.connection or getattr(bind, "engine", None) is store.engine
        return bind is not None and store.is_at(bind.engine.url)

    # --- Running

    def in_this_thread(self, work: Callable[[Performer, *Ts], T], *args: *Ts) -> T:
        with contextlib.closing(Performer(self._context, self._own_loop.get_loop)) as performer:
            return work(performer, *args)

    async def on_this_loop(self, work: Callable[[Performer, *Ts], T], *args: *Ts) -> T:
        with contextlib.closing(Performer(self._context, None)) as performer:
            return await performer.call_on_callers_loop(lambda: work(performer, *args))

    def _as_the_worker(self, performer: Performer, work: Callable[[], T]) -> T:
        """Runs take turns, except one for a job that waits for another."""
        if (job := running.get()) and job.outcome is None:
            return work()
        while not self._turn.acquire(blocking=False):
            portal.blocking(lambda: time.sleep(_BETWEEN_TRIES))
        try:
            return performer.within_worker_hooks(work)
        finally:
            self._turn.release()

    def run(self, performer: Performer, within: float, limit: int) -> list[Job]:
        ids: dict[int, None] = {}

        def run_all() -> None:
            self._raise_failure()
            for attempt in self._runs.attempts(performer, within, limit):
                ids[attempt.id] = None
                self._raise_failure()

        self._as_the_worker(performer, run_all)
        found = self.store.read(
            lambda conn: {one.id: result_rows.add_to(conn, one) for one in job_queries.get(conn, ids, whole=True)}
        )
        return [found[id] for id in ids if id in found]

    def _raise_failure(self) -> None:
        failures = self._runs.failures
        if failures:
            raise failures.pop(next(iter(failures)))

    # --- Waiting

    def wait(self, one: Wait) -> str | None:
        return super().wait(one) if self.has_worker else self.in_this_thread(self._run_for, one)

    async def wait_async(self, one: Wait) -> str | None:
        return await (super().wait_async(one) if self.has_worker else self.on_this_loop(self._run_for, one))

    def _run_for(self, performer: Performer, one: Wait) -> str | None:
        """Runs jobs until this one has ended, since the code that waits keeps the test from running them."""

        def has_answer() -> bool:
            return one.answer.done() or one.settle(self.store.read(endings.standings, [one.id]).get(one.id))

        def run_until_answered() -> None:
            attempts = self._runs.attempts(performer, one.timeout, MOST_ATTEMPTS)
            while not has_answer() and next(attempts, None):
                pass

        self.store.read(one.look_up)
        if not has_answer():
            self.store.read(one.refuse_deadlock, self.store)
        if not has_answer() and one.timeout != 0:
            self._as_the_worker(performer, run_until_answered)
        if not has_answer():
            raise one.timed_out() if one.timeout is not None else Refused(f"job {one.id} cannot run in this sandbox")
        try:
            return one.result()
        except JobFailed as error:
            raise error from self._runs.failures.pop(one.id, None)


class _InThisProcess(Notifier):
    _wake: Callable[[], None] | None = None

    def notify(self) -> None:
        if wake := self._wake:
            wake()

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def stop(self) -> None:
        self._wake = None
