"""What `@app.job` returns: the function, and the ways to enqueue it and to wait for it."""

import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

import msgspec

from workhorse.batches.block import BatchBlock, filling
from workhorse.batches.records import Batch, Call
from workhorse.core import enqueue
from workhorse.core.attempt.attempt import running
from workhorse.core.enqueue import NewJob
from workhorse.model import celery_names, meta, public_ids
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import InvalidInput
from workhorse.model.options import EnqueueOptions
from workhorse.model.records import Enqueued, Job
from workhorse.model.times import Duration
from workhorse.ops.link import Link
from workhorse.registry import Registry
from workhorse.results import waiting
from workhorse.tables.store import Store
from workhorse.transactions.destinations import Destination

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

MAX_BATCH_CHARACTERS = 200_000_000
MAX_FROM_ITERATOR = 250_000
_WAYS_TO_ENQUEUE = ("options", "enqueue", "enqueue_many", "enqueue_async", "enqueue_many_async")
_OTHER_METHODS = ("call", "wait", "wait_async")

# A handle gets a function and not the link itself, since the database may be named after the jobs are defined.
Connect = Callable[[], Link]

Awaited = int | str | Enqueued | Job
"""A job's number, its public id as a text, or a record of it."""

# It stands for a `batch=` that was not given: the job joins the batch whose block is around the call, if any.
_AROUND: Any = object()


class Enqueuer(Generic[P]):
    """A job with options, as `job.options` returns it. It can be kept and used again."""

    def __init__(
        self,
        connect: Connect,
        definition: JobDefinition,
        new: NewJob,
        session: Any = None,
        batch: BatchBlock | None = _AROUND,
        chosen: frozenset[str] = frozenset(),
    ) -> None:
        self._connect = connect
        self._definition = definition
        self._made = definition.options, new  # The definition's options, and what was made of them.
        self._chosen = chosen  # The names of the options that `options` was given.
        self._session = session
        self._batch = batch

    @property
    def _new(self) -> NewJob:
        """A route may be declared after this was made. It then changes the options that came from the definition."""
        (before, new), now = self._made, self._definition.options
        if now is not before:
            pairs = msgspec.structs.asdict(before).items()
            inherited = (
                name for name, value in pairs if name not in self._chosen and getattr(new.options, name) == value
            )
            new = new.changed(**{name: getattr(now, name) for name in inherited})
            self._made = now, new
        return new

    def options(self, **options: Unpack[EnqueueOptions]) -> "Enqueuer[P]":
        """Returns the job with other options. With `session=`, the job exists only if that transaction commits.

        With `batch=`, it joins the batch of that open block from any thread. With `batch=None`, it joins none.
        """
        session, batch = options.pop("session", self._session), options.pop("batch", self._batch)
        if batch is not _AROUND and not isinstance(batch, BatchBlock | None):
            raise InvalidInput(f"batch takes None, or the `batch` of `with app.batch() as batch:`, not {batch!r:.60}")
        new = self._new
        if options:
            given = options.pop("public_id", new.public_ids[0] if new.public_ids else None)
            own_id = () if given is None else (public_ids.checked(given),)
            new = NewJob(new.name, new.options.updated(options), own_id)
        return Enqueuer(self._connect, self._definition, new, session, batch, self._chosen.union(options))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """Stores a call of the job with these arguments, for a worker to run.

        It commits at once, unless there is a `session=` or this runs inside a job or a batch's block. Arguments that do
        not fit the function, or cannot be stored, raise `InvalidInput`.
        """
        return self._insert([self._definition.encode_call(args, kwargs)])[0]

    def enqueue_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[Enqueued]:
        """Enqueues one job for each mapping of argument names to values: all of them, or none."""
        encoded = self._encode_many(arguments)
        return self._insert(encoded) if encoded else []

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Describes an enqueue without making it, as `app.batch(then=)` takes one."""
        if self._session is not None:
            raise InvalidInput("a call is enqueued later, so it takes no session=: give that to app.batch()")
        if isinstance(self._batch, BatchBlock):
            raise InvalidInput("a call is enqueued after its batch has ended, so it takes no batch=")
        if self._new.public_ids:
            raise InvalidInput("a call may serve many batches, so it takes no public_id=")
        return Call(self._new.name, self._new.options, self._definition.encode_call(args, kwargs))

    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Enqueued:
        """Like `enqueue`, without blocking the event loop. `session=` may be an AsyncSession or AsyncConnection."""
        return (await self._insert_async([self._definition.encode_call(args, kwargs)]))[0]

    async def enqueue_many_async(self, arguments: Iterable[Mapping[str, Any]]) -> list[Enqueued]:
        """Like `enqueue_many`, without blocking the event loop."""
        encoded = self._encode_many(arguments)
        return await self._insert_async(encoded) if encoded else []

    def _insert(self, encoded: Sequence[str]) -> list[Enqueued]:
        destination, new = self._prepare(encoded)
        destination.refuse_if_async()
        return destination.insert(new, encoded)

    async def _insert_async(self, encoded: Sequence[str]) -> list[Enqueued]:
        destination, new = self._prepare(encoded)
        return await destination.call_async(lambda: destination.insert(new, encoded))

    def _prepare(self, encoded: Sequence[str]) -> tuple[Destination, NewJob]:
        """Returns where the jobs go, and what they are inserted with."""
        new = hooked(self._definition.on_enqueue, self._new.with_public_ids(len(encoded)), encoded)
        destination = self._connect().destination(self._session)
        if job := running.get():
            new = as_child(new, destination.store)
            if new.has_key and job.holds_key(destination.store, new.name, new.options.unique_key):
                new = new.changed(waits_for=job.id)
        around = filling.get()
        if block := around if self._batch is _AROUND else self._batch:
            return block.destination(destination, as_member=True), new
        if around and self._session is None and around.is_open_in(destination.store):
            # With `batch=None` the job is no member, but it still commits with the block. On SQLite a commit of its
            # own would wait for ever for the block's write lock.
            return around.destination(destination, as_member=False), new
        return destination, new

    def _encode_many(self, arguments: Iterable[Mapping[str, Any]]) -> list[str]:
        if isinstance(arguments, Mapping) or not isinstance(arguments, Iterable):
            raise InvalidInput("enqueue_many takes a list with one dict of arguments for each job")
        encoded: list[str] = []
        room, most = MAX_BATCH_CHARACTERS, sys.maxsize if isinstance(arguments, Sized) else MAX_FROM_ITERATOR
        try:
            for one in map(self._definition.encode, arguments):
                if (room := room - len(one)) < 0:
                    raise InvalidInput("enqueue_many takes up to 200 MB of arguments; enqueue in batches")
                if len(encoded) == most:
                    raise InvalidInput(f"enqueue_many takes up to {most:,} jobs from an iterator; pass a list")
                encoded.append(one)
        except InvalidInput as error:
            raise InvalidInput(f"item {len(encoded)}: {error}" if encoded else str(error)) from None
        if len(encoded) > 1 and self._new.has_key:
            raise InvalidInput("a unique_key or debounce_key names one job, so it cannot go with enqueue_many")
        if len(encoded) > 1 and self._new.public_ids:
            raise InvalidInput("a public_id names one job, so it cannot go with enqueue_many")
        return encoded


def as_child(new: NewJob, store: Store) -> NewJob:
    """Makes the running job the new one's parent, unless that goes to another database, where the id means nothing."""
    job = running.get()
    return new.changed(parent_id=job.id) if job and job.context.store.sql.identity == store.sql.identity else new


def hooked(hooks: Sequence[Callable[..., object]], new: NewJob, encoded: Sequence[str]) -> NewJob:
    """Returns the job with the `meta` that the `on_enqueue` hooks give it."""
    if not hooks:
        return new
    name, options, metas = new.name, new.options, []
    for arguments in encoded:
        enqueuing = meta.Enqueuing(name, options.queue, options.priority, meta.decode(options.meta), arguments)
        for hook in hooks:
            hook(enqueuing)
        metas.append(meta.encode(enqueuing.meta))
    if len(set(metas)) > 1:
        return enqueue.NewJobsWithMeta(name, options, metas, new.public_ids)
    return new.changed(meta=metas[0])


class JobHandle(Enqueuer[P], Generic[P, R]):
    """What `@app.job` returns. Calling it just calls the function, and it has the function's attributes.

    A job that is a class stays that class, because `pickle`, `super` and `type` need it. It gains `enqueue` and the
    other methods instead, unless it has such names already, as when it is a job twice.
    """

    passes_all_on = True  # It tells the reader of signatures that a call goes unchanged to the function.

    def __new__(cls, connect: Connect, definition: JobDefinition) -> Any:
        handle, target = super().__new__(cls), definition.target
        if not inspect.isclass(target) or any(hasattr(target, name) for name in _WAYS_TO_ENQUEUE):
            return handle
        cls.__init__(handle, connect, definition)
        fields = getattr(target, "__annotations__", ())
        free = (name for name in ("name", *_OTHER_METHODS) if not hasattr(target, name) and name not in fields)
        for name in (*_WAYS_TO_ENQUEUE, *free):
            setattr(target, name, _OfTheJobClass(target, name, getattr(handle, name)))
        return target

    def __init__(self, connect: Connect, definition: JobDefinition) -> None:
        super().__init__(connect, definition, NewJob(definition.name, definition.options))
        functools.update_wrapper(self, definition.target, updated=())
        self.name = definition.name
        """The name under which its jobs are stored."""
        # A decorator above @app.job copies these with `functools.wraps`.
        vars(self).update({name: getattr(self, name) for name in (*_WAYS_TO_ENQUEUE, *_OTHER_METHODS)})

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._definition.target(*args, **kwargs)  # type: ignore[no-any-return]

    @overload
    def wait(self: "JobHandle[..., Coroutine[Any, Any, T]]", id: Awaited, *, timeout: Duration | None = None) -> T: ...

    @overload
    def wait(self, id: Awaited, *, timeout: Duration | None = None) -> R: ...

    def wait(self, id: Awaited, *, timeout: Duration | None = None) -> Any:
        """Returns the job's result once it has succeeded, or None if it stores none. It lasts through retries.

        Raises `JobFailed` if the job ends in any other way, and `TimeoutError` if it has not ended in time.
        """
        return self._decoded(self._connect().wait(self._wait_for(id, timeout)))

    @overload
    async def wait_async(
        self: "JobHandle[..., Coroutine[Any, Any, T]]", id: Awaited, *, timeout: Duration | None = None
    ) -> T: ...

    @overload
    async def wait_async(self, id: Awaited, *, timeout: Duration | None = None) -> R: ...

    async def wait_async(self, id: Awaited, *, timeout: Duration | None = None) -> Any:
        """Like `wait`, without blocking the event loop or taking a thread."""
        return self._decoded(await self._connect().wait_async(self._wait_for(id, timeout)))

    def _wait_for(self, id: object, timeout: Duration | None) -> waiting.Wait:
        if isinstance(id, Batch | BatchBlock):  # Its id would be taken for that of some job.
            raise InvalidInput("wait takes a job, not a batch; a finished one has app.batches.get(id).then_id")
        return waiting.Wait(self.name, id, timeout)

    def _decoded(self, stored: str | None) -> Any:
        return None if stored is None else self._definition.decode_result(stored)

    if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt method.

        def __getattr__(self, name):
            target = object.__getattribute__(self, "_definition").target
            if name in celery_names.METHODS and not hasattr(target, name):
                raise AttributeError(f"job {self.name!r} has no {name!r}; write .{celery_names.METHODS[name]}")
            return getattr(target, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._definition.target)  # type: ignore[arg-type]

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self._definition.target)  # type: ignore[arg-type]

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[object, ...]:
        return (self._definition.target,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name, as a function does. Where the name does not lead to this handle, the function goes."""
        name, target = getattr(self, "__qualname__", ""), self._definition.target
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return _itself, (found if getattr(found, "__wrapped__", None) is target else target,)

    def __repr__(self) -> str:
        return f"<job {self.name}>"


def definition_of(job: str | Callable[..., Any], registry: Registry) -> JobDefinition:
    """Finds a job by its name, its function or its handle, which may be under further decorators."""
    job = getattr(job, "module_path", job)  # This names a task of Django's.
    job = job if isinstance(job, str) else inspect.unwrap(job, stop=lambda one: isinstance(one, JobHandle))
    return registry.find(job.name if isinstance(job, JobHandle) else job)


class _OfTheJobClass:
    """An attribute that only the job's class has. A subclass that inherited it would enqueue its parent."""

    def __init__(self, job: type, name: str, value: object) -> None:
        self._job = job
        self._name = name
        self._value = value

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None and owner is self._job:
            return self._value
        try:
            return getattr(super(self._job, owner if instance is None else instance), self._name)
        except AttributeError:
            raise AttributeError(
                f"{owner.__name__} has no {self._name!r} here: it belongs to the job class itself"
            ) from None


def _itself(value: object) -> object:
    return value
