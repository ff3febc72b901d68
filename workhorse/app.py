"""The object that an application touches. It wires the rest together."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from sqlalchemy import URL, Engine

from workhorse import builtin
from workhorse.declaring import Declaring
from workhorse.handles import JobHandle
from workhorse.model.batches import Call
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions
from workhorse.model.problems import Problem
from workhorse.model.records import Figures
from workhorse.model.registry import Registry
from workhorse.model.settings import WorkerOptions, WorkerSettings
from workhorse.model.text import checked_name
from workhorse.model.times import Duration, optional_seconds
from workhorse.monitoring.alert_dispatcher import Dispatcher
from workhorse.monitoring.alerts import Alerter
from workhorse.notifiers import Notifier, notifier_for
from workhorse.notifiers.hub import Hub
from workhorse.ops.batches import Batches
from workhorse.ops.jobs import Jobs
from workhorse.ops.queues import Queues
from workhorse.ops.reports import Reports
from workhorse.ops.schedules import Schedules
from workhorse.ops.stand_in import StandIn
from workhorse.ops.types import Types
from workhorse.ops.workers import Workers
from workhorse.store.migrations import plan, upgrade
from workhorse.store.store import Store
from workhorse.transactions.batch_block import BatchBlock, NewBatch
from workhorse.worker import hooks
from workhorse.worker.attempt import running
from workhorse.worker.callbacks import Callbacks
from workhorse.worker.context import Context
from workhorse.worker.worker import Worker

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

NO_DATABASE = (
    "no database is named: give --db URL, set WORKHORSE_DATABASE_URL, or write a workhorse.toml with `workhorse init`"
)


class Workhorse(Declaring):
    """Jobs, queues and schedules in one database.

    `database` is a URL or an Engine. Without it, the CLI's database or WORKHORSE_DATABASE_URL is used.
    `name` tells its schedules and queue rules from those of other applications in the same database.
    `retries` and `timeout` are the defaults of its own jobs, and `max_wait` that of its queues.
    A new `release` marks a deploy.
    Worker options given here are the defaults of `worker()` and `workhorse run`.
    Nothing connects before it is needed.
    """

    def __init__(
        self,
        database: str | URL | Engine | None = None,
        *,
        name: str | None = None,
        notifier: str | Notifier | None = None,
        transaction: bool = True,
        session_factory: Callable[..., "Session | AsyncSession"] | None = None,
        retries: int = 0,
        timeout: Duration | None = None,
        max_wait: Duration | None = None,
        release: str | None = None,
        alert_to: str | Sequence[str] | None = None,
        heartbeat_url: str | None = None,
        **worker_options: Unpack[WorkerOptions],
    ) -> None:
        self.registry = Registry(None if name is None else checked_name(name, "the application's name"))
        self.registry.release = None if release is None else checked_name(release, "release")
        self.registry.max_wait = optional_seconds(max_wait, "max_wait", positive=True)
        self.registry.alerting.set_for_all(alert_to=alert_to, heartbeat_url=heartbeat_url)
        self._job_defaults = JobOptions().updated({"retries": retries, "timeout": timeout})
        self.worker_settings = WorkerSettings().updated(worker_options)
        self._notifier = notifier
        self._transaction = transaction
        self._session_factory = session_factory
        self._connected: tuple[Store, Hub] | None = None
        self._stand_in: StandIn | None = None
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        for function, prepare in builtin.JOBS.items():
            path = f"workhorse.builtin.{function.__name__}"
            self.registry.add(JobDefinition(path, function, JobOptions(), False, prepare))
        if database is not None:
            self.bind(database)

    def batch(
        self,
        *,
        then: Call | None = None,
        description: str | None = None,
        on_failure: Literal["hold", "continue"] = "hold",
        session: Any = None,
    ) -> BatchBlock:
        """All that is enqueued in its `with` block is one batch. `then=job.call(...)` runs after the last member."""
        if not isinstance(then, Call | None):
            raise InvalidInput(f"then takes a call, as in then=summarise.call(7), not {then!r:.60}")
        if then and (then.options.unique_key is not None or then.options.debounce_key is not None):
            raise InvalidInput("then runs exactly once, so it takes no unique_key or debounce_key")
        if on_failure not in ("hold", "continue"):
            raise InvalidInput(f'on_failure must be "hold" or "continue", not {on_failure!r:.60}')
        new = NewBatch(then, JobOptions().updated({"description": description}).description, on_failure == "continue")
        store, hub = self._connect()

        def find_session() -> Any:
            job = running.get()
            return job.session if session is None and job and job.takes_enqueues(store, None) else session

        return BatchBlock(store, hub.announce, new, find_session)

    # --- Running

    def worker(
        self, *, slot: str | None = None, rewrite_declarations: bool = True, **options: Unpack[WorkerOptions]
    ) -> Worker:
        """Without `rewrite_declarations`, it adds missing schedules and queue rules but changes none."""
        context = self._context(options)
        store, settings = context.store, context.settings
        worker = Worker(
            context,
            slot=slot,
            rewrite_declarations=rewrite_declarations,
            alerting=lambda callbacks: Alerter(store, callbacks.problem, settings.dead_after / 5).announce_changes,
            dispatcher=None if self._stand_in else Dispatcher(store, self.registry, settings.dead_after / 5),
        )
        (self._stand_in.admit if self._stand_in else self._workers.add)(worker)
        return worker

    def _context(self, options: WorkerOptions) -> Context:
        (store, hub), factory = self._connect(), self._session_factory
        if factory and self._stand_in:
            factory = self._stand_in.session_factory(factory)
        settings = self.worker_settings.updated(options)
        return Context(store, self.registry, settings, hub, factory, hooks.around_attempts(self.registry))

    def find_job(self, job: str | Callable[..., Any]) -> JobHandle[..., Any]:
        """A registered job by its name, or a built-in one by its function."""
        return JobHandle(self._connect, self.registry.find(job))

    def send_alerts(self) -> bool:
        """Tell `on_problem` and `alert_to` what began or ended, as a worker does. False if one of them failed."""
        store = self._connect()[0]
        store.check()
        alerter = Alerter(store, Callbacks(store, self.registry).problem)
        is_sent = bool(self._stand_in) or Dispatcher(store, self.registry).send_now()
        alerter.announce_changes()
        return is_sent and not alerter.has_failed

    # --- Operating

    @property
    def jobs(self) -> Jobs:
        return Jobs(*self._operating(), self.registry.jobs)

    @property
    def queues(self) -> Queues:
        return Queues(*self._operating())

    @property
    def batches(self) -> Batches:
        return Batches(*self._operating())

    @property
    def types(self) -> Types:
        return Types(*self._operating())

    @property
    def schedules(self) -> Schedules:
        return Schedules(*self._operating())

    @property
    def workers(self) -> Workers:
        return Workers(*self._operating())

    @property
    def reports(self) -> Reports:
        return Reports(*self._operating())

    def problems(self) -> list[Problem]:
        """What is wrong, worst first, each with its cause and its remedy."""
        return self.reports.problems()

    def figures(self, most_queues: int) -> Figures:
        """Returns what the metrics are made of."""
        summary, totals, kinds = self.reports.summary(), self.reports.totals(), [one.kind for one in self.problems()]
        queues = self.queues.busiest(limit=most_queues)
        return Figures(summary, totals, kinds, self.workers.list(), queues, self.schedules.list())

    def _operating(self) -> tuple[Store, Callable[[], None]]:
        store, hub = self._connect()
        return store, hub.announce

    # --- The database

    def bind(self, database: str | URL | Engine | None = None, *, notifier: str | Notifier | None = None) -> None:
        """Name the database or the notifier later. Another database replaces the first, unless a worker uses that."""
        store = self._connected[0] if self._connected else None
        if database is not None:
            given = Store(database)
            if store is not None and not store.is_at(given.url):
                # The worker's jobs would finish in the one database, and enqueue into the other.
                if any(not worker.stopping.is_set() for worker in self._workers):
                    raise InvalidInput(f"a worker uses the database {store}: stop it before you bind {given}")
                self.close()
                store = self._connected = None
            store = store or given
            store.is_checked = False  # A test may have dropped the tables.
        self._notifier = notifier or self._notifier
        if store is not None and (self._connected is None or notifier):
            self._connected = store, Hub(notifier_for(store, self._notifier))

    @contextlib.contextmanager
    def diverted_to(self, stand_in: StandIn) -> Iterator[Context]:
        """Puts a sandbox in the database's place, and yields what its jobs run with. `bind` takes effect after it."""
        before, self._stand_in = self._stand_in, stand_in
        try:
            yield self._context({})
        finally:
            self._stand_in = before

    def _connect(self) -> tuple[Store, Hub]:
        if self._stand_in:
            return self._stand_in.store, self._stand_in
        if self._connected is None:
            self.bind(os.environ.get("WORKHORSE_DATABASE_URL") or None)
        if self._connected is None:
            raise InvalidInput(NO_DATABASE)
        return self._connected

    @property
    def has_database(self) -> bool:
        return bool(self._stand_in or self._connected)

    def uses_database(self, url: str | URL) -> bool:
        return self.has_database and self._connect()[0].is_at(url)

    @property
    def database_name(self) -> str:
        """For display: it holds no password."""
        return str(self._connect()[0])

    @property
    def engine(self) -> Engine:
        """The Engine that was given, or one made from the URL."""
        return self._connect()[0].engine

    def migrate(self) -> bool:
        """Create or upgrade the tables; True if it did. Safe to call at every start, from many hosts at once."""
        return not self._stand_in and upgrade.upgrade(self._connect()[0])

    def schema_sql(self, since: int | None = None) -> str:
        """What `migrate` would run on an empty database, or on tables of the revision `since`. It never connects."""
        return plan.script(self._connect()[0].sql, since)

    def close(self) -> None:
        """Close idle connections. The app connects again when it is used."""
        self._workers.clear()
        if self._connected:
            self._connected[0].close()
