"""What an application declares: jobs, commands, schedules, queue rules and callbacks."""

import contextlib
import copy
import difflib
import os
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from workhorse.alerts.targets import Alerting
from workhorse.model.applications import Application
from workhorse.model.definitions import COMMAND_PREFIX, JobDefinition, name_on_host
from workhorse.model.errors import InvalidInput, NotFound
from workhorse.model.options import CommonOptions
from workhorse.model.queues import QueueRule
from workhorse.model.routes import Route
from workhorse.model.settings import NOT_SET, WorkerSettings
from workhorse.model.text import checked_name, unknown
from workhorse.schedules.commands import Command
from workhorse.schedules.declaration import ScheduleDeclaration

_lock = threading.RLock()
# A child that was forked in the middle of a declaration would wait for the lock for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass
class Registry:
    """Declarations are only ever added, and any thread may add one at any time.

    So it is safe to look up a key or call the callbacks. To go through a dict, take a `snapshot` first.
    """

    name: str | None = None  # The application's.
    release: str | None = None
    max_wait: float | None = None  # Seconds. It applies where no queue's rule gives one.
    keep_finished: float = NOT_SET  # Seconds
    jobs: dict[str, JobDefinition] = field(default_factory=dict)
    commands: dict[str, Command] = field(default_factory=dict)
    # An @reboot command must run on the host that has booted. So it gets a second job name, which only this host's
    # workers know. These are the second names, by the first.
    local_names: dict[str, str] = field(default_factory=dict)
    schedules: dict[str, ScheduleDeclaration] = field(default_factory=dict)
    # The options that each schedule of a job was given itself. No route overrides these.
    options_of_schedules: dict[str, dict[str, Any]] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    queue_rules: dict[str, QueueRule] = field(default_factory=dict)
    alerting: Alerting = field(default_factory=Alerting)
    on_exception: list[Callable[..., object]] = field(default_factory=list)
    on_job_expired: list[Callable[..., object]] = field(default_factory=list)
    on_job_late: list[Callable[..., object]] = field(default_factory=list)
    on_problem: list[Callable[..., object]] = field(default_factory=list)
    on_enqueue: list[Callable[..., object]] = field(default_factory=list)
    around_job: list[Callable[..., object]] = field(default_factory=list)
    around_worker: list[Callable[..., object]] = field(default_factory=list)
    # Each declares what only those who run jobs need, such as Celery's tasks, and may fit a worker's settings to that.
    before_running: list[Callable[[WorkerSettings], WorkerSettings]] = field(default_factory=list)
    remarks: list[Callable[[], Iterable[tuple[str, str]]]] = field(default_factory=list)  # Lines for `run --dry-run`.
    first_module: str | None = None  # A job's process imports it before all others, which may need what it sets up.
    version: int = 0  # It goes up with every declaration.

    @property
    def has_alert_targets(self) -> bool:
        return bool(self.on_problem or self.alerting.targets())

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Makes one declaration, which a snapshot holds whole or not at all."""
        with _lock:
            yield
            self.version += 1

    def snapshot(self) -> "Registry":
        """Returns a copy that later declarations leave as it is."""
        with _lock:
            return Registry(**{name: copy.copy(value) for name, value in vars(self).items()})

    def application(self) -> Application:
        """Returns what tells this application from others in the database. Ask a snapshot."""
        own_jobs = (name for name, job in self.jobs.items() if job.target.__module__ != "workhorse.builtin")
        return Application(self.name, frozenset((*own_jobs, *self.shared_commands())))

    def shared_commands(self) -> dict[str, Command]:
        """Returns the commands without their local names."""
        local = set(self.local_names.values())
        return {name: command for name, command in self.commands.items() if name not in local}

    def add_command(self, key: str, declared: ScheduleDeclaration, command: Command) -> None:
        if declared.is_at_boot:
            local = checked_name(name_on_host(declared.job, socket.gethostname()), "the key with its host's name")
            self.local_names[declared.job], self.commands[local] = local, command
        self.schedules[key], self.commands[declared.job] = declared.showing(command), command

    def check_users(self) -> None:
        """Raises if this process cannot become the user of a command that it would run."""
        for name, command in self.shared_commands().items():
            try:
                if command.runs_here():
                    command.credentials()
            except InvalidInput as error:
                raise InvalidInput(f"schedule {name.removeprefix(COMMAND_PREFIX)!r}: {error}") from None

    def add(self, definition: JobDefinition) -> None:
        with self.changing():
            other = self.jobs.get(definition.name)
            if other and other.target is not definition.target:
                raise InvalidInput(
                    f"two jobs are named {definition.name!r} (the first is in {other.target.__module__}); "
                    "give one another with @app.job(name=...)"
                )
            self.jobs[definition.name] = definition
            definition.on_enqueue = self.on_enqueue
            definition.follow(self.routes.values())

    def add_schedule(self, key: str, declared: ScheduleDeclaration, given: Mapping[str, Any]) -> None:
        self.schedules[key] = declared
        self.options_of_schedules[key] = {name: given[name] for name in CommonOptions.__annotations__ if name in given}

    def add_route(self, route: Route) -> None:
        """Applies it also to the jobs and schedules that were declared before it."""
        with self.changing():
            if self.routes.setdefault(route.pattern, route).given != route.given:
                raise InvalidInput(f"route {route.pattern!r} is declared twice, with different options")
            for definition in self.jobs.values():
                if route.matches(definition.name):
                    definition.follow(self.routes.values())
            for key, own in self.options_of_schedules.items():
                declared = self.schedules[key]
                options = self.jobs[declared.job].options.updated(own)
                self.schedules[key] = msgspec.structs.replace(declared, options=options)

    def idle_routes(self) -> Iterator[str]:
        """Yields a warning for each route that matches no job. It is no error, since a job may be declared later."""
        names = list(self.jobs)
        for route in list(self.routes.values()):
            if not any(map(route.matches, names)):
                close = difflib.get_close_matches(route.pattern, names, n=1)
                hint = f"; the closest name is {close[0]!r}" if close else ""
                yield f"route {route.pattern!r} matches no job, so it has no effect{hint}"

    def fits(self, name: str, arguments: Collection[str]) -> bool:
        """Whether the job of this name takes arguments with these names."""
        return self.jobs[name].parameters.fits(arguments)

    def find(self, wanted: str | Callable[..., Any]) -> JobDefinition:
        """By registered name, else by the function itself or its Python name."""
        if isinstance(wanted, str) and wanted in self.jobs:
            return self.jobs[wanted]
        jobs = self.jobs.copy()
        for definition in jobs.values():
            target = definition.target
            own_name = getattr(target, "__name__", definition.name)
            if wanted is target or wanted in (own_name, f"{target.__module__}.{own_name}"):
                return definition
        if isinstance(wanted, str):
            raise NotFound(unknown("job", wanted, jobs))
        raise InvalidInput(f"{wanted!r:.80} is not a job of this app; decorate it with @app.job")
