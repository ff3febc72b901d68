"""Looks after Django's connections around each attempt, as Django does around each request."""

import asyncio
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import connections
from django.db.backends.signals import connection_created

from workhorse.core.attempt import portal
from workhorse.core.attempt.attempt import running
from workhorse.django import pools
from workhorse.django.transactions import in_orm_thread
from workhorse.model.definitions import JobDefinition


def awaits_from_a_thread(definition: JobDefinition) -> bool:
    """Whether the job is async, but is called in a thread: behind a plain decorator, or with `process=True`."""
    is_coroutine = definition.is_coroutine or inspect.iscoroutinefunction(inspect.unwrap(definition.target))
    return is_coroutine and not definition.is_async


@contextlib.contextmanager
def fresh(definition: JobDefinition) -> Iterator[None]:
    if definition.is_async:
        with _own_orm_thread():
            if pools.aliases():
                in_orm_thread(pools.make_patient)
            yield
        return
    _close_old(definition, before=True)
    try:
        yield
    except BaseException:
        _close_all()  # The thread ends with a failed job.
        raise
    finally:
        _close_old(definition, before=False)


@contextlib.contextmanager
def of_the_test(theirs: Sequence[Any]) -> Iterator[None]:
    """Gives the job the test's connections, in whichever thread it runs, and closes none."""
    with _own_orm_thread() if portal.is_inside() else contextlib.nullcontext():
        added = in_orm_thread(partial(_share, theirs))
        try:
            yield
        finally:
            in_orm_thread(partial(_unshare, added))


def _share(theirs: Sequence[Any]) -> list[Any]:
    added = [one for one in theirs if connections[one.alias] is not one]
    for one in added:
        one.inc_thread_sharing()
        connections[one.alias] = one
    return added


def _unshare(added: Sequence[Any]) -> None:
    for one in added:
        del connections[one.alias]
        one.dec_thread_sharing()


@contextlib.contextmanager
def _own_orm_thread() -> Iterator[None]:
    """Gives an async job a thread for its ORM calls if it makes any. Otherwise all jobs would queue for one."""
    scope: Any = ThreadSensitiveContext()
    portal.wait_for(scope.__aenter__())
    try:
        yield
    finally:
        with contextlib.suppress(asyncio.CancelledError):
            if scope in SyncToAsync.context_to_thread_executor:
                in_orm_thread(_close_all)
        portal.wait_for(scope.__aexit__(None, None, None))


def _close_old(definition: JobDefinition, *, before: bool) -> None:
    _close_old_here(before)
    if awaits_from_a_thread(definition):  # Its ORM calls go to asgiref's shared thread.
        SyncToAsync.single_thread_executor.submit(_close_old_here, before).result()


def _close_old_here(is_before: bool) -> None:
    for one in connections.all(initialized_only=True):
        if one.connection is None:
            continue
        if one.in_atomic_block:  # The job never left the block, and Django would keep the connection broken.
            one.close()
            del connections[one.alias]
            continue
        one.queries_log.clear()
        one.close_if_unusable_or_obsolete()
        if is_before and one.connection is not None and not one.is_usable():  # The server has cut it meanwhile.
            one.close()
        if is_before:
            _note_connection(one)
    if is_before:
        pools.make_patient()


def _note_connection(connection: Any, **_: object) -> None:
    """Lets the worker end this connection's transaction if the job that uses it hangs."""
    if (attempt := running.get()) and attempt.definition and not awaits_from_a_thread(attempt.definition):
        attempt.foreign_connections = [*attempt.foreign_connections, lambda: connection.connection]


connection_created.connect(_note_connection)


def _close_all() -> None:
    for one in connections.all(initialized_only=True):
        with contextlib.suppress(one.Database.Error):
            one.close()
