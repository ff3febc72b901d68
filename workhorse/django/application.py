"""The project's one Workhorse. It finds its database in the settings when it first needs it."""

import contextlib
import importlib
import pkgutil
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, cast, overload

from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from sqlalchemy import URL, Engine

from workhorse.app import Workhorse
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.current_job import CurrentJob
from workhorse.django import databases, libraries, options
from workhorse.django.connections import awaits_from_a_thread, fresh, of_the_test
from workhorse.django.transactions import DjangoTransactions, StoreInOpenBlock
from workhorse.handles import JobHandle
from workhorse.model.errors import InvalidInput, Refused
from workhorse.model.options import DefinitionOptions
from workhorse.model.queues import UNLIMITED, QueueRule
from workhorse.notifiers import Notifier, notifier_for
from workhorse.notifiers.hub import Hub
from workhorse.ops.link import Link
from workhorse.tables.store import Store
from workhorse.worker.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")

PROJECT = "workhorse.django.project"


class DjangoJobOptions(DefinitionOptions, total=False):
    """The keywords of `@app.job` in a Django project."""

    atomic: bool
    """Whether the job's ORM writes commit together with its success. The default is that of the backend's OPTIONS."""


class DjangoWorkhorse(Workhorse):
    def __init__(self) -> None:
        super().__init__()
        self._alias: str | None = None
        self._usual_name: object = None  # The database's name before a test runner changed it.
        self._bound_to: object = None
        self._binding = threading.RLock()
        self._unlimited: set[str] = set()  # Django's queues that nobody has declared.
        self._routed: set[str] = set()  # The patterns of the routes in the settings.
        self._connections_of_test: list[Any] | None = None
        self.around_job(self._with_connections)
        self.registry.first_module = PROJECT

    # --- Declaring

    @overload
    def job(self, target: Callable[P, R], /, **given: Unpack[DjangoJobOptions]) -> JobHandle[P, R]: ...

    @overload
    def job(self, /, **given: Unpack[DjangoJobOptions]) -> Callable[[Callable[P, R]], JobHandle[P, R]]: ...

    def job(self, target: Callable[..., Any] | None = None, /, **given: Any) -> Any:
        """Registers a job under its dotted path. With `atomic`, its ORM writes commit with its success."""
        shared, declare = options.shared(), super().job
        if not isinstance(atomic := given.pop("atomic", shared.atomic), bool):
            raise InvalidInput(f"atomic must be True or False, not {atomic!r:.60}")

        def register(target: Any) -> Any:
            if libraries.is_task(target):
                raise InvalidInput(f"{target.module_path} is a task of Django's: give it @task or @app.job, not both")
            path = f"{target.__module__}.{target.__qualname__}" if hasattr(target, "__qualname__") else None
            chosen: Any = {"name": path, **shared.of_jobs, **given}
            handle = declare(target, **chosen)
            definition = self.registry.find(chosen["name"] or target)
            if atomic and awaits_from_a_thread(definition):
                why = "it is async, and has process=True or a decorator that is not async"
                raise InvalidInput(f"job {definition.name!r} needs atomic=False: {why}")
            definition.is_atomic = atomic
            return handle

        return register if target is None else register(target)

    if not TYPE_CHECKING:  # Type checkers then use the parent's signatures, which these keep.

        def queue(self, name, **rules):
            with self.registry.changing():
                while self._unlimited:
                    del self.registry.queue_rules[self._unlimited.pop()]
                try:
                    super().queue(name, **rules)
                finally:
                    self._declare_djangos_queues()

        def schedule(self, key, job, **given):
            super().schedule(key, _known(job), **given)

        def find_job(self, job):
            return super().find_job(_known(job))

    def _declare_djangos_queues(self) -> None:
        """Makes each one unlimited, unless a rule has its name or a prefix of it."""
        with self.registry.changing():
            rules = self.registry.queue_rules
            prefixes = tuple(one[:-1] for one in rules.keys() - self._unlimited if one.endswith("*"))
            for name in options.queues() - rules.keys():
                if not name.startswith(prefixes):
                    rules[name] = QueueRule(UNLIMITED)
                    self._unlimited.add(name)

    def read_settings(self) -> None:
        """Raises `ImproperlyConfigured` for a mistake in TASKS."""
        if (alias := options.shared().database) != self._alias:
            self._alias, self._usual_name = alias, databases.name_of(alias)
        self._declare_djangos_queues()
        self._declare_routes()

    def _declare_routes(self) -> None:
        """Replaces those of earlier settings, which a test may override."""
        registry, routes = self.registry, options.routes()
        with registry.changing():
            while self._routed:
                del registry.routes[self._routed.pop()]
            for definition in registry.jobs.values():
                definition.follow(registry.routes.values())
        for route in routes:
            try:
                registry.add_route(route)
            except InvalidInput as error:
                raise ImproperlyConfigured(f"TASKS: {error}") from None
            self._routed.add(route.pattern)

    # --- Running

    def worker(self, **given: Any) -> Worker:
        if self._is_in_memory():
            raise Refused("a worker cannot share an in-memory database: in a test, use sandbox(app) and its run()")
        importlib.import_module(PROJECT)  # The process of a job imports what this one has, and so sets Django up.
        return super().worker(**given)

    def _with_connections(self, job: CurrentJob) -> Iterator[None]:
        theirs = self._connections_of_test
        with fresh(self.registry.jobs[job.name]) if theirs is None else of_the_test(theirs):
            yield

    @contextlib.contextmanager
    def diverted_to(self, sandbox: Link) -> Iterator[Context]:
        """Gives a sandbox the test database, if there is one, so that its jobs follow the test's transactions."""
        if self.is_under_test:
            from workhorse.django.under_test import StoreOnDjangosConnection

            sandbox.store, connection = self._bound().store, connections[self.alias]
            connection.ensure_connection()
            if connection.in_atomic_block and not self._is_in_memory():
                sandbox.store = StoreOnDjangosConnection(connection, sandbox.store)
            self._with_transactions(sandbox)
        before, self._connections_of_test = self._connections_of_test, connections.all()
        try:
            with super().diverted_to(sandbox) as context:
                yield context
        finally:
            self._connections_of_test = before

    # --- The database

    @property
    def alias(self) -> str:
        """The key in DATABASES of the database that holds the jobs."""
        if self._alias is None:
            self.read_settings()
        return str(self._alias)

    @property
    def is_under_test(self) -> bool:
        return databases.name_of(self.alias) != self._usual_name or self._is_in_memory()

    @property
    def may_migrate(self) -> bool:
        return bool(router.allow_migrate(self.alias, "workhorse"))

    @property
    def has_database(self) -> bool:
        return True

    def bind(self, database: str | URL | Engine | None = None, *, notifier: str | Notifier | None = None) -> None:
        """Names the notifier. The database is always that of the settings."""
        store = self._bound().store
        if database is not None and not store.is_at(database.url if isinstance(database, Engine) else database):
            raise InvalidInput(f"the jobs live in DATABASES[{self.alias!r}]: name another in the OPTIONS of TASKS")
        super().bind(notifier=notifier)

    def _connect(self) -> Link:
        return super()._connect() if self._sandbox else self._bound()

    def _operating(self) -> tuple[Store, Callable[[], None]]:
        """On SQLite, a call such as `app.jobs.cancel` within `atomic()` is part of that transaction."""
        link = self._connect()
        if self._sandbox or not (link.foreign and link.store.sql.single_writer and link.foreign.is_open):
            return super()._operating()
        return cast(Store, StoreInOpenBlock(link.foreign)), partial(link.foreign.after_commit, link.announce)

    def _bound(self) -> Link:
        """Follows the settings, which a test runner changes."""
        given = connections.settings[self.alias]
        place = self._alias, databases.name_of(self.alias), given["HOST"], given["PORT"]
        if place != self._bound_to:
            with self._binding:
                if place != self._bound_to:
                    self.close()
                    self._connected, self._bound_to = self._with_transactions(self._open()), place
        assert self._connected
        return self._connected

    def _open(self) -> Link:
        connection = connections[self.alias]
        if not self.is_under_test:
            store = databases.store_for(connection, options.shared().pool_mode)
            return Link(store, Hub(notifier_for(store, self._notifier)))
        from workhorse.django.under_test import StoreOnDjangosConnection, before_it_is_dropped

        if self._is_in_memory():
            return Link(StoreOnDjangosConnection(connection), Hub(Notifier()))
        before_it_is_dropped(self.close)
        store = databases.store_for(connection, options.shared().pool_mode)
        # PostgreSQL's notifier might connect while the database is dropped.
        return Link(store, Hub(notifier_for(store, "file")))

    def _with_transactions(self, link: Link) -> Link:
        link.foreign = DjangoTransactions(link.store, link.announce, self.alias)
        return link

    def _is_in_memory(self) -> bool:
        connection = connections[self.alias]
        return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def _known(job: Any) -> Any:
    """Returns a task's name, and any other job as it is.

    Settings for tests often have the immediate backend, which does not declare its tasks here.
    """
    if not libraries.is_task(job):
        return job
    declare = pkgutil.resolve_name("workhorse.django.definitions:declare")  # That module needs `app`.
    return declare(job, next(iter(options.backends()), job.backend)).name


app = DjangoWorkhorse()
"""The project's `Workhorse`. It finds its database in the settings, and its enqueues follow `atomic()`.

Its `@app.job` names a job by its dotted path, and takes `DjangoJobOptions`.
"""
