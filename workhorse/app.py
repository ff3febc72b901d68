"""The object that an application touches. It wires the rest together."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from sqlalchemy import URL, Engine

from workhorse import builtin
from workhorse.batches.block import BatchBlock, NewBatch
from workhorse.batches.operations import Batches
from workhorse.batches.records import Call
from workhorse.core.attempt import hooks
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.attempt.context import Context
from workhorse.core.enqueue import NewJob
from workhorse.declaring import Declaring
from workhorse.handles import JobHandle, as_child, hooked
from workhorse.history.operations import Types
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions
from workhorse.model.settings import WorkerOptions, WorkerSettings, checked_keep_finished
from workhorse.model.text import checked_name
from workhorse.model.times import Duration, optional_seconds
from workhorse.notifiers import Notifier, notifier_for
from workhorse.notifiers.hub import Hub
from workhorse.ops.actions import Actions
from workhorse.ops.jobs import Jobs
from workhorse.ops.link import Link
from workhorse.ops.queues import Queues
from workhorse.ops.reports import Reports
from workhorse.ops.workers import Workers
from workhorse.problems.figures import Figures
from workhorse.problems.kinds import Problem
from workhorse.registry import Registry
from workhorse.schedules.operations import Schedules
from workhorse.tables import plan, upgrade
from workhorse.tables.store import Store

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

    # Most processes only enqueue or look, so these are imported where they are used.
    from workhorse.alerts.alerter import Alerter
    from workhorse.alerts.operations import Alerts
    from workhorse.worker.worker import Worker

NO_DATABASE = (
    "no database is named: give --db URL, set WORKHORSE_DATABASE_URL, or write a workhorse.toml with `workhorse init`"
)


class Workhorse(Declaring):
    """An application's jobs, queues and schedules, in one database. Nothing connects before it is needed.

    - `database` is a URL or an Engine. Without it, the CLI's database or WORKHORSE_DATABASE_URL is used.
    - `name` tells its schedules and queue rules from those of other applications in the same database.
    - `notifier` is how workers are woken: "file", "postgres", "redis", "none", a `redis://` URL or a `Notifier`.
    - `transaction`, `retries` and `timeout` are the defaults of its own jobs, and `max_wait` that of its queues.
    - `session_factory` is your `sessionmaker`, for `current_job().session`.
    - `keep_finished` is how long succeeded and cancelled jobs stay: a duration with a unit, or "forever".
    - `release` names the version of your code. A new one marks a deploy.
    - `alert_to` has the addresses that get alerts, such as `mailto://...`.
    - `heartbeat_url` is requested each minute while no problem is critical.
    - Worker options given here are the defaults of `worker()` and `workhorse run`.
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
        keep_finished: Duration | None = None,
        release: str | None = None,
        alert_to: str | Sequence[str] | None = None,
        heartbeat_url: str | None = None,
        **worker_options: Unpack[WorkerOptions],
    ) -> None:
        self.registry = Registry(None if name is None else checked_name(name, "the application's name"))
        self.registry.release = None if release is None else checked_name(release, "release")
        self.registry.max_wait = optional_seconds(max_wait, "max_wait", positive=True)
        self.registry.keep_finished = checked_keep_finished(keep_finished)
        self.registry.alerting.set_for_all(alert_to=alert_to, heartbeat_url=heartbeat_url)
        self._job_defaults = JobOptions().updated({"retries": retries, "timeout": timeout})
        self.worker_settings = WorkerSettings().updated(worker_options)
        self._notifier = notifier
        self._transaction = transaction
        self._session_factory = session_factory
        self._connected: Link | None = None
        self._sandbox: Link | None = None
        for function, prepare in builtin.JOBS.items():
            path = f"workhorse.builtin.{function.__name__}"
            self.registry.add(JobDefinition(path, function, JobOptions(), False, prepare))
        if database is not None:
            self.bind(database)
        builtin.applications.add(self)

    def batch(
        self,
        *,
        then: Call | None = None,
        description: str | None = None,
        on_failure: Literal["hold", "continue"] = "hold",
        session: Any = None,
    ) -> BatchBlock:
        """Returns a `with` block. All that is enqueued in it is one batch, and commits together.

        `then=job.call(...)` runs after the last member. A member that fails keeps `then` from running, unless
        `on_failure` is "continue". With `session=`, the batch exists only if that transaction commits.
        """
        new, link = NewBatch.of(then, description, on_failure), self._connect()
        if then:  # One call may serve many batches, and each carries the context in which it was made.
            job = hooked(self.registry.on_enqueue, NewJob(then.name, then.options), [then.arguments])
            new = new._replace(then=Call(then.name, as_child(job, link.store).options, then.arguments))
        return BatchBlock(new, lambda: link.destination(session))

    # --- Running

    def worker(
        self, *, slot: str | None = None, rewrite_declarations: bool = True, **options: Unpack[WorkerOptions]
    ) -> "Worker":
        """Returns a new worker for this process, which has not started yet.

        `slot` names its place under a supervisor. With `rewrite_declarations=False`, it adds missing schedules and
        queue rules but changes none.
        """
        from workhorse.worker.worker import Worker

        # While the ORM is half imported, SQLAlchemy fails in other threads. So no job may be the first to import it.
        importlib.import_module("sqlalchemy.orm")
        context = self._context(options)
        alerter = self._alerter(context.callbacks, context.settings)
        worker = Worker(context, slot=slot, rewrite_declarations=rewrite_declarations, alerter=alerter)
        self._connect().admit(worker)
        return worker

    def settings_for(self, options: Mapping[str, Any]) -> WorkerSettings:
        """Returns the settings of a worker with these options, once all that it needs is declared."""
        settings = self.worker_settings.updated(options)
        for prepare in self.registry.before_running:
            settings = prepare(settings)
        return settings

    def _context(self, options: WorkerOptions) -> Context:
        link, settings = self._connect(), self.settings_for(options)
        factory = link.session_factory(self._session_factory) if self._session_factory else None
        enclose = hooks.around_attempts(self.registry)
        return Context(link.store, self.registry, settings, link.hub, factory, enclose, foreign=link.foreign)

    def find_job(self, job: str | Callable[..., Any]) -> JobHandle[..., Any]:
        """Returns a registered job by its name, or a built-in one by its function."""
        return JobHandle(self._connect, self.registry.find(job))

    def send_alerts(self) -> bool:
        """Tells `on_problem` and `alert_to` what began or ended, as a worker does. Returns False if one failed."""
        return self._alerter().send_now()

    def _alerter(self, callbacks: Callbacks | None = None, settings: WorkerSettings | None = None) -> "Alerter":
        from workhorse.alerts.alerter import Alerter

        store, dead_after = self._connect().store, (settings or self.worker_settings).dead_after
        callbacks = callbacks or Callbacks(store, self.registry)
        return Alerter(store, self.registry, callbacks, dead_after, is_sandbox=bool(self._sandbox))

    # --- Operating

    @property
    def jobs(self) -> Jobs:
        """Lists, searches and changes jobs."""
        return Jobs(*self._operating(), self.registry.jobs)

    @property
    def actions(self) -> Actions:
        """Undoes what an operator did."""
        return Actions(*self._operating())

    @property
    def alerts(self) -> "Alerts":
        """Tests that alerts arrive."""
        from workhorse.alerts.operations import Alerts

        return Alerts(self._alerter())

    @property
    def queues(self) -> Queues:
        """Lists and pauses queues, and overrides their limits."""
        return Queues(*self._operating())

    @property
    def batches(self) -> Batches:
        """Lists and cancels batches."""
        return Batches(*self._operating())

    @property
    def types(self) -> Types:
        """Tells how each job name fares, and pauses one."""
        return Types(*self._operating())

    @property
    def schedules(self) -> Schedules:
        """Lists, pauses and runs schedules, and sets them at run time."""
        return Schedules(self._connect(), self.registry)

    @property
    def workers(self) -> Workers:
        """Lists, drains and replaces the workers of all hosts."""
        return Workers(*self._operating())

    @property
    def reports(self) -> Reports:
        """Reads the counts, the history and the action log."""
        return Reports(*self._operating())

    def problems(self) -> list[Problem]:
        """Returns what is wrong, worst first, each with its cause and its remedy."""
        return self.reports.problems()

    def figures(self, most_queues: int) -> Figures:
        """Returns what the metrics are made of."""
        summary, totals, kinds = self.reports.summary(), self.reports.totals(), [one.kind for one in self.problems()]
        queues = self.queues.busiest(limit=most_queues)
        return Figures(summary, totals, kinds, self.workers.list(), queues, self.schedules.notable(others=0))

    def _operating(self) -> tuple[Store, Callable[[], None]]:
        link = self._connect()
        return link.store, link.announce

    # --- The database

    def bind(self, database: str | URL | Engine | None = None, *, notifier: str | Notifier | None = None) -> None:
        """Names the database or the notifier later. Another database replaces the first, unless a worker uses that."""
        link, given = self._connected, None if database is None else Store(database)
        if link and given and not link.store.is_at(given.url):
            # The worker's jobs would finish in the one database, and enqueue into the other.
            if link.has_worker:
                raise InvalidInput(f"a worker uses the database {link.store}: stop it before you bind {given}")
            self.close()
            link = self._connected = None
        self._notifier = notifier or self._notifier
        if link is None and given:
            self._connected = Link(given, Hub(notifier_for(given, self._notifier)))
        if link and given:
            link.store.is_checked = False  # A test may have dropped the tables.
        if link and notifier:
            link.hub = Hub(notifier_for(link.store, notifier))

    @contextlib.contextmanager
    def diverted_to(self, sandbox: Link) -> Iterator[Context]:
        """Puts a sandbox in the database's place, and yields what its jobs run with. `bind` takes effect after it."""
        before, self._sandbox = self._sandbox, sandbox
        try:
            yield self._context({})
        finally:
            self._sandbox = before

    def _connect(self) -> Link:
        if self._sandbox:
            return self._sandbox
        if self._connected is None:
            self.bind(os.environ.get("WORKHORSE_DATABASE_URL") or None)
        if self._connected is None:
            raise InvalidInput(NO_DATABASE)
        return self._connected

    @property
    def has_database(self) -> bool:
        return bool(self._sandbox or self._connected)

    def uses_database(self, url: str | URL) -> bool:
        return self.has_database and self._connect().store.is_at(url)

    @property
    def database_name(self) -> str:
        """The database's name for display. It has no password in it."""
        return str(self._connect().store)

    @property
    def engine(self) -> Engine:
        """The Engine that was given, or one made from the URL."""
        return self._connect().store.engine

    def migrate(self) -> bool:
        """Creates or upgrades the tables, and returns whether it did. Many hosts may call it at once."""
        return not self._sandbox and upgrade.upgrade(self._connect().store)

    def schema_sql(self, since: int | None = None) -> str:
        """Returns what `migrate` would run on an empty database, or on tables of the revision `since`.

        It never connects.
        """
        return plan.script(self._connect().store.sql, since)

    def close(self) -> None:
        """Closes idle connections. The app connects again when it is used."""
        if self._connected:
            self._connected.workers.clear()
            self._connected.store.close()
