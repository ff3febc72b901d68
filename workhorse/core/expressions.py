"""Pieces that the statements about jobs share."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Integer, bindparam, case, func
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from workhorse.db.columns import LongText
from workhorse.tables.schema import const, jobs

job = jobs.c


class as_stored(FunctionElement[Any]):
    """A text column that SQLite returns as bytes.

    SQLite lets a text column hold invalid UTF-8. The driver would then fail the whole query for one damaged row.
    """

    type = LongText
    inherit_cache = True


@compiles(as_stored)
def _as_it_is(element: as_stored, compiler: Any, **options: Any) -> str:
    return str(compiler.process(element.clauses, **options))


@compiles(as_stored, "sqlite")
def _as_bytes(element: as_stored, compiler: Any, **options: Any) -> str:
    return f"CAST({_as_it_is(element, compiler, **options)} AS BLOB)"


def number(name: str) -> ColumnElement[int]:
    return bindparam(name, type_=BigInteger())


def most(name: str = "most") -> Any:
    return bindparam(name, type_=Integer())


def is_shared() -> ColumnElement[int]:
    """1 for a shared job, which an enqueue with the same key may change while it waits, and else 0.

    That enqueue may run in an application's transaction, which can keep the row locked for a long time. So workers skip
    such a row while it is locked, and do not let other jobs wait for it.
    """
    may_be_extended = job.unique_key.is_not(None) & job.deadline.is_not(None)
    return case((job.debounce_key.is_not(None) | may_be_extended, const(1)), else_=const(0))


def indexed_phase(*phases: str) -> ColumnElement[bool]:
    """The condition on the phase for a query that should go through an index that begins with the phase."""
    return job.phase == const(phases[0]) if len(phases) == 1 else job.phase.in_(map(const, phases))


def still_in(*phases: str) -> ColumnElement[bool]:
    """The condition on the phase for a query that finds its rows another way, as by their ids.

    LOWER changes no value. It keeps the planner off the phase's index, where it might scan millions of entries.
    """
    return func.lower(job.phase).in_(map(const, phases))


def predecessor() -> ColumnElement[int]:
    """The id of the twin that must finish before a job becomes due, or NULL.

    With `runs_beside` set, `waits_for` only names a job of another name with the same key, for the sake of version 0.2.
    The job does not wait for that one; see keys/unique_keys.py.
    """
    return case((job.runs_beside.is_(None), job.waits_for)).label("waits_for")
