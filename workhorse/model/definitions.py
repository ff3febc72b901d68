"""A job as its author defined it: the code, its options, and how to call it."""

import functools
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import msgspec

from workhorse.arguments.annotations import local_names, namespace_of
from workhorse.arguments.codec import ArgumentCodec
from workhorse.arguments.signatures import CallShape, Parameters, is_lazy, own_signature, shape_of
from workhorse.model import homes
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions
from workhorse.model.retries import RetryRule
from workhorse.model.routes import Route, routed
from workhorse.results import return_types

COMMAND_PREFIX = "command:"  # The job of a command is named by this and its schedule's key.

_LAZY_RESULTS = (Iterator, AsyncIterator, AbstractContextManager, AbstractAsyncContextManager)


class JobDefinition:
    """A function, a coroutine function, or a class with `perform()`.

    A class gets the arguments in its constructor, or in `perform` if it has no constructor.
    """

    is_atomic = False  # It runs in a foreign transaction, which commits with its success.

    def __init__(
        self,
        name: str,
        target: Callable[..., Any],
        options: JobOptions,
        transaction: bool,
        prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        *,
        retry_rule: RetryRule = RetryRule(),  # noqa: B008
        has_result: bool = False,
        in_process: bool = False,
    ) -> None:
        self._prepare = prepare
        self.retry_rule, self.has_result, self.in_process = retry_rule, has_result, in_process
        self.on_enqueue: Sequence[Callable[..., object]] = ()  # The registry puts its own list here.
        self.name = name
        self.target = target
        self.options = msgspec.structs.replace(options, is_public=True) if has_result else options
        self._before_routes = self.options, retry_rule
        self.transaction = transaction
        body = getattr(target, "perform", None) if inspect.isclass(target) else target
        if not callable(body):
            raise InvalidInput(f"job class {target.__name__} needs a perform() method")
        if is_lazy(body) or is_lazy(type(body).__call__):
            raise InvalidInput(f"job {name!r} is a generator: calling it would run nothing")
        if inspect.isfunction(target) and target.__code__.co_varnames[: target.__code__.co_argcount][:1] == ("self",):
            raise InvalidInput(f"job {name!r} is a method, and a row cannot hold its object: make it a function")
        # A synchronous wrapper may block before it returns its coroutine, so it gets a thread.
        self.is_coroutine = inspect.iscoroutinefunction(body) or inspect.iscoroutinefunction(type(body).__call__)
        self.is_async = self.is_coroutine and not in_process  # Whether it runs on the worker's loop.
        self.home = homes.find(name, target) if in_process else None  # Importing this module declares the job.
        self._local_names = local_names(target)

    def follow(self, routes: Iterable[Route]) -> None:
        """Replaces `options` and `retry_rule` by its own, with these routes over them."""
        self.options, self.retry_rule = routed(self.name, routes, *self._before_routes)

    # These are worked out at first use. By then the decorators above @app.job, and the rest of the module, have run.

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self._shape)

    @functools.cached_property
    def codec(self) -> ArgumentCodec:
        namespace = functools.partial(namespace_of, self.target, self._shape.body, self._local_names)
        return ArgumentCodec(self.name, self._shape, own_signature(self._receiver), namespace)

    @functools.cached_property
    def _checked_codec(self) -> ArgumentCodec:
        """By the first enqueue, the return annotation may name a class that `@app.job` could not see yet."""
        if self.has_result:
            return_types.check_annotation(self.name, self.target)
        return self.codec

    @functools.cached_property
    def _result_codec(self) -> tuple[ArgumentCodec, Callable[..., Any]]:
        """A result is stored as the one argument of a function that hands it back."""

        def receive(result: Any) -> Any:
            return result

        receive.__annotations__["result"] = getattr(self._work.body, "__annotations__", {}).get("return", Any)
        shape = shape_of(receive)
        namespace = functools.partial(namespace_of, self.target, self._work.body, self._local_names)
        return ArgumentCodec(self.name, shape, shape.signature, namespace), receive

    @functools.cached_property
    def _receiver(self) -> Callable[..., Any]:
        """What receives the arguments."""
        if inspect.isclass(self.target) and not shape_of(self.target).signature.parameters:
            return _perform_of(self.target)
        return self.target

    @functools.cached_property
    def _shape(self) -> CallShape:
        return shape_of(self._receiver)

    @functools.cached_property
    def _work(self) -> CallShape:
        """The shape of what does the work."""
        return shape_of(_perform_of(self.target)) if inspect.isclass(self.target) else self._shape

    @functools.cached_property
    def _entry(self) -> Callable[..., Any]:
        target: Any = self.target
        if self._work.never_runs:
            return self._refuse_to_run
        if not inspect.isclass(self.target):
            return self.target
        if self._receiver is target:
            return lambda *args, **kwargs: target(*args, **kwargs).perform()
        return lambda *args, **kwargs: target().perform(*args, **kwargs)

    def encode(self, values: Mapping[str, Any]) -> str:
        return self._checked_codec.encode(self._prepare(dict(values)) if self._prepare else values)

    def encode_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        if self._prepare:
            return self.encode(self.codec.name_values(args, kwargs))
        return self._checked_codec.encode_call(args, kwargs)

    def encode_result(self, value: object) -> str | None:
        try:
            return self._result_codec[0].encode({"result": value})
        except InvalidInput as error:
            raise InvalidInput(str(error).replace("argument 'result'", "its result", 1)) from None

    def decode_result(self, stored: str) -> Any:
        """Returns the value that the job's return annotation asks for."""
        codec, receive = self._result_codec
        return codec.call(receive, stored)

    def call(self, arguments: str | bytes) -> Any:
        """Run the job, or return its coroutine. Raises if the call gives back work that is not done."""
        result = self.codec.call(self._entry, arguments)
        return None if result is None else self._finish(result)

    def _finish(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            return self._await(result)
        if self._work.is_wrapped and isinstance(result, Future):
            return self._finish(result.result())
        if self._work.is_wrapped and isinstance(result, threading.Thread):
            result.join()
        self._refuse_undone(result)
        return result

    async def _await(self, awaitable: Awaitable[Any]) -> Any:
        result = await awaitable
        # A task that a decorator returns is running the job's body, so it is awaited. One that the job itself returns
        # is only a value.
        while inspect.iscoroutine(result) or (self._work.is_wrapped and inspect.isawaitable(result)):
            result = await result
        if result is not None:
            self._refuse_undone(result)
        return result

    def _refuse_undone(self, result: Any) -> None:
        if (
            inspect.isasyncgen(result)
            or (inspect.isgenerator(result) and inspect.getgeneratorstate(result) != inspect.GEN_CLOSED)
            or (is_lazy(self._work.body) and isinstance(result, _LAZY_RESULTS))
            or (self._work.is_wrapped and isinstance(result, FunctionType | functools.partial))
        ):
            raise InvalidInput(f"job {self.name!r} returned a {type(result).__name__}, whose work has not run")

    def _refuse_to_run(self, /, *args: Any, **kwargs: Any) -> None:
        raise InvalidInput(f"job {self.name!r} cannot run: a decorator drops its coroutine or generator; return that")


def _perform_of(cls: Any) -> Callable[..., Any]:
    """`perform` as an object of the class would have it."""
    is_bound = isinstance(inspect.getattr_static(cls, "perform"), staticmethod | classmethod)
    return cls.perform if is_bound else MethodType(cls.perform, cls)


def name_on_host(command_name: str, host: str) -> str:
    """Returns the name of an @reboot command's run, which only that host's workers know."""
    return f"{command_name}@{host}"
