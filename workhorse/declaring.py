"""The half of an application that declares its jobs, queues, schedules and hooks."""

import contextlib
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

import msgspec

from workhorse.arguments.signatures import is_lazy
from workhorse.batches.records import Call
from workhorse.handles import JobHandle, definition_of
from workhorse.limits.rates import checked_burst, checked_rate
from workhorse.model import celery_names
from workhorse.model.definitions import COMMAND_PREFIX, JobDefinition
from workhorse.model.errors import InvalidInput, NotFound
from workhorse.model.options import DefinitionOptions, JobOptions, RouteOptions
from workhorse.model.queues import QueueRule, checked_concurrency, checked_selector
from workhorse.model.retries import RetryRule
from workhorse.model.routes import Route
from workhorse.model.text import checked_name, refuse_unknown
from workhorse.model.times import Duration, optional_seconds
from workhorse.ops.link import Link
from workhorse.registry import Registry
from workhorse.results import return_types
from workhorse.schedules import declaration
from workhorse.schedules.commands import Command, CommandOptions
from workhorse.schedules.declaration import CommandScheduleOptions, ScheduleOptions

P = ParamSpec("P")
R = TypeVar("R")
Callback = TypeVar("Callback", bound=Callable[..., object])

_COMMAND_OPTIONS = CommandOptions.__annotations__.keys()


class Declaring(ABC):
    registry: Registry
    _transaction: bool
    _job_defaults: JobOptions

    @abstractmethod
    def _connect(self) -> Link: ...

    if not TYPE_CHECKING:  # A type checker that saw this would accept `app.task`.

        @property
        def task(self):
            raise AttributeError("a Workhorse has no 'task'; write @app.job")

    @overload
    def job(self, target: Callable[P, R], /, **options: Unpack[DefinitionOptions]) -> JobHandle[P, R]: ...

    @overload
    def job(self, /, **options: Unpack[DefinitionOptions]) -> Callable[[Callable[P, R]], JobHandle[P, R]]: ...

    def job(self, target: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Registers a function, an `async def` or a class with `perform()` as a job.

        Use it as `@app.job` or `@app.job(retries=3)`. It returns a `JobHandle`, which has `enqueue`.
        """
        celery_names.refuse_options("option of @app.job", options)
        refuse_unknown("option of @app.job", options, DefinitionOptions.__annotations__)
        name, transaction = options.pop("name", None), _flag(options, "transaction", self._transaction)
        has_result, in_process = _flag(options, "result", False), _flag(options, "process", False)
        rule = RetryRule.of(options.pop("retry_on", None), options.pop("retry_delay", None))
        checked = self._job_defaults.updated(options)

        def register(target: Callable[..., Any]) -> JobHandle[..., Any]:
            if not callable(target):
                raise InvalidInput(f"@app.job takes options by keyword, as in name={target!r:.60}")
            pinned = checked_name(getattr(target, "__name__", None) if name is None else name, "a job's name")
            if pinned.startswith(COMMAND_PREFIX):
                raise InvalidInput(f"job names that begin with {COMMAND_PREFIX!r} are kept for commands")
            definition = JobDefinition(
                pinned, target, checked, transaction, retry_rule=rule, has_result=has_result, in_process=in_process
            )
            if has_result:
                return_types.check_annotation(pinned, target)
            self.registry.add(definition)
            return JobHandle(self._connect, definition)

        return register if target is None else register(target)

    def queue(
        self,
        name: str,
        *,
        concurrency: int | None = 1,
        ordered: bool = False,
        rate: str | None = None,
        burst: int | None = None,
        max_wait: Duration | None = None,
    ) -> None:
        """Sets the rules of one queue, or of all whose name begins alike, as in "customer-*".

        A queue needs no rules: by default it runs one job at a time, across all workers. With `concurrency=None` it has
        no limit, and can still be routed and paused. With `ordered`, a job that fails keeps those behind it from
        starting. A `rate`, such as "20/s", spreads its starts evenly, unless `burst` allows so many at once. If a due
        job waits for longer than `max_wait`, that is reported as a problem.
        """
        rate, wait = checked_rate(rate), optional_seconds(max_wait, "max_wait", positive=True)
        rule = QueueRule(checked_concurrency(concurrency), bool(ordered), wait, rate, checked_burst(burst, rate))
        with self.registry.changing():
            if self.registry.queue_rules.setdefault(checked_selector(name), rule) != rule:
                raise InvalidInput(f"queue {name!r} is declared twice, with different rules")

    def route(self, pattern: str, /, **options: Unpack[RouteOptions]) -> None:
        """Gives options to the jobs and tasks whose name matches, as in "wagtail.search.*".

        They override those of the definition, and those of one enqueue or schedule override them.
        """
        self.registry.add_route(Route(pattern, options))

    def schedule(
        self,
        key: str,
        job: str | Callable[..., Any],
        *,
        params: Mapping[str, Any] | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Runs a job by `cron`, or `every` so long after its last run.

        `key` names the schedule, and `params` are the job's arguments.
        """
        with self._declaring(key):
            declared = declare_job(self.registry, job, params, options)
            self.registry.alerting.set_for_schedule(key, alert_to=options.get("alert_to"))
            self.registry.add_schedule(key, declared, options)

    def command(
        self, key: str, command: str | Sequence[str | os.PathLike[str]], **options: Unpack[CommandScheduleOptions]
    ) -> None:
        """Runs a program on a schedule. A text goes to a shell; a list is run as it is."""
        with self._declaring(key):
            if host := declaration.host_of_its_own(options):
                key = declaration.name_on_host(key, host)
                if key in self.registry.schedules:
                    raise InvalidInput("this key is declared twice")
            name = checked_name(COMMAND_PREFIX + key, 'the key with its "command:"')
            refuse_unknown("option", options, CommandScheduleOptions.__annotations__)
            given: dict[str, Any] = dict(options)
            program = Command.of(command, **{one: given.pop(one) for one in options if one in _COMMAND_OPTIONS})
            mail_output = given.pop("mail_output", False)
            given.pop("per_host", None)
            declared = msgspec.structs.replace(declaration.declare(name, "{}", JobOptions(), given), for_host=host)
            self.registry.alerting.set_for_schedule(key, alert_to=options.get("alert_to"), mail_output=mail_output)
            self.registry.add_command(key, declared, program)

    @contextlib.contextmanager
    def _declaring(self, key: str) -> Iterator[None]:
        checked_name(key, "a schedule's key")
        try:
            with self.registry.changing():
                if key in self.registry.schedules:
                    raise InvalidInput("this key is declared twice")
                yield
        except (InvalidInput, NotFound) as error:
            prefix = f"schedule {key!r}: "
            raise InvalidInput(prefix + str(error).removeprefix(prefix)) from None

    def on_exception(self, callback: Callback) -> Callback:
        """Has `callback(error, job)` called for every failed attempt. For the engine's own errors, `job` is None."""
        return self._add_callback(self.registry.on_exception, callback)

    def on_job_expired(self, callback: Callback) -> Callback:
        """Has `callback(job)` called for each job that expires."""
        return self._add_callback(self.registry.on_job_expired, callback)

    def on_job_late(self, callback: Callback) -> Callback:
        """Has `callback(job, lateness)` called, with a timedelta, when a job starts later than its `max_lateness`."""
        return self._add_callback(self.registry.on_job_late, callback)

    def on_problem(self, callback: Callback) -> Callback:
        """Has `callback(problem)` called when a problem begins, and again with `problem.ended` set when it ends."""
        return self._add_callback(self.registry.on_problem, callback)

    def on_enqueue(self, hook: Callback) -> Callback:
        """Has `hook(new)` called in the caller before each enqueue.

        `new` is an `Enqueuing`. The hook may change `new.meta`, or raise to refuse the job.
        """
        if not callable(hook) or inspect.iscoroutinefunction(hook) or is_lazy(hook):
            raise InvalidInput("on_enqueue takes a plain function: it runs within the caller's enqueue")
        return self._add_callback(self.registry.on_enqueue, hook)

    def around_job(self, hook: Callback) -> Callback:
        """Wraps each attempt in the generator `hook(job)`. The attempt runs and commits at its `yield`."""
        return self._add_callback(self.registry.around_job, _generator(hook, "around_job"))

    def around_worker(self, hook: Callback) -> Callback:
        """Wraps each worker in the generator `hook()`. The worker runs at its `yield`.

        An async generator runs on the loop of the async jobs.
        """
        return self._add_callback(self.registry.around_worker, _generator(hook, "around_worker"))

    def _add_callback(self, callbacks: list[Callable[..., object]], callback: Callback) -> Callback:
        with self.registry.changing():
            callbacks.append(callback)
        return callback


def declare_job(
    registry: Registry, job: str | Callable[..., Any], params: Mapping[str, Any] | None, options: ScheduleOptions
) -> declaration.ScheduleDeclaration:
    """Checks a schedule of a Python job."""
    refuse_unknown("option", options, [*ScheduleOptions.__annotations__, "params"])
    if isinstance(job, Call):
        raise InvalidInput("give the job itself, not a call, and its arguments as params={...}")
    definition = definition_of(job, registry)
    arguments = definition.encode({} if params is None else params)
    return declaration.declare(definition.name, arguments, definition.options, options)


def _flag(options: dict[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := options.pop(name, default), bool):
        raise InvalidInput(f"{name} must be True or False, not {value!r:.60}")
    return value


def _generator(hook: Callback, kind: str) -> Callback:
    if not (inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)):
        name = getattr(hook, "__name__", type(hook).__name__)
        raise InvalidInput(f"the {kind} hook {name} must be a function with one `yield`, and no contextmanager")
    return hook
