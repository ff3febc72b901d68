"""An application's link to its database. While a test's sandbox is open, that is the link."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workhorse.core.attempt.attempt import running
from workhorse.notifiers.hub import Hub
from workhorse.results import waiting
from workhorse.tables.store import Store
from workhorse.transactions.destinations import Destination, InSession, OwnCommit
from workhorse.transactions.foreign import ForeignTransactions

if TYPE_CHECKING:
    from workhorse.worker.worker import Worker


class Link:
    foreign: ForeignTransactions | None = None  # Those of the ORM through which the application reaches the database.

    def __init__(self, store: Store, hub: Hub) -> None:
        self.store, self.hub = store, hub
        self.workers: weakref.WeakSet[Worker] = weakref.WeakSet()

    def announce(self) -> None:
        self.hub.announce()

    def destination(self, session: Any) -> Destination:
        """Returns where an enqueue goes that is made here and now, with this `session=`."""
        job = running.get()
        if session is None:
            usual: Destination = self.foreign or OwnCommit(self.store, self.announce, job)
        else:
            usual = self.in_session(session)
        return job.destination(usual) if job else usual

    @property
    def has_worker(self) -> bool:
        return any(not worker.stopping.is_set() for worker in self.workers)

    # --- A sandbox does these in its own way.

    def in_session(self, session: Any) -> Destination:
        return InSession(self.store, self.announce, session)

    def session_factory(self, given: Callable[..., Any]) -> Callable[..., Any]:
        return given

    def admit(self, worker: "Worker") -> None:
        self.workers.add(worker)

    def wait(self, one: waiting.Wait) -> str | None:
        return waiting.wait(self.store, one)

    async def wait_async(self, one: waiting.Wait) -> str | None:
        return await waiting.wait_async(self.store, one)
