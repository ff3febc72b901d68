"""Turns a `JobFilter` into conditions.

SQL checks most of them. For an error's message or an argument it can only narrow the rows down, and Python then
*sifts* those with `passes`.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, case, func, or_, select

from workhorse.core.expressions import as_stored, job, still_in
from workhorse.db.dialects.base import Dialect
from workhorse.model import messages
from workhorse.model.filters import JobFilter, bound_of, moment_of, printed
from workhorse.model.options import NO_QUEUE
from workhorse.model.states import FINISHED, STARTED
from workhorse.model.text import masked
from workhorse.model.times import SECOND, to_micros
from workhorse.model.values import as_id
from workhorse.tables.schema import MEMBER_FAILED, RUNNING, batches, const

LARGEST_ID = 2**63 - 1

Conditions = Iterator[ColumnElement[bool]]


def of(sql: Dialect, where: JobFilter) -> Conditions:
    """Yields the conditions that are the same in every phase."""
    yield from _names(sql, where)
    yield from in_time(sql, where, func.coalesce(job.finished_at, job.started_at, job.created_at))
    yield from _durations(sql, where)
    yield from _texts(where)
    yield from _batches(where)
    if where.parent is not None:
        yield job.parent_id == where.parent
    if where.ids:
        yield job.id.in_(where.ids)
    if where.created_before is not None:
        yield job.created_at <= to_micros(where.created_before)


def _begins_with(sql: Dialect, column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    return sql.first_characters(column, len(prefix)) == prefix


def _names(sql: Dialect, where: JobFilter) -> Conditions:
    for column, wanted in ((job.queue, where.queue), (job.name, where.name), (job.schedule, where.schedule)):
        if wanted == NO_QUEUE and column is job.queue:
            yield column.is_(None)
        elif wanted == "*":
            yield column.is_not(None)
        elif wanted is not None:
            yield _begins_with(sql, column, wanted[:-1]) if wanted[-1] == "*" else column == wanted
    if where.error_type is not None:
        yield job.error_type == where.error_type
    if where.scheduled is not None:
        yield job.schedule.is_not(None) if where.scheduled else job.schedule.is_(None)
    if where.worker is not None:
        yield (job.owner == where.worker) | _begins_with(sql, job.owner, f"{where.worker}:")


def _batches(where: JobFilter) -> Conditions:
    if where.batch is not None:
        yield job.member_status.is_not(None) & (job.batch_id == where.batch)
    if where.holds_batch is not None:
        batch = batches.c
        strict = select(batch.id).where(batch.stage == const(RUNNING), batch.goes_on == 0, batch.cancelled_by.is_(None))
        holds = (func.coalesce(job.member_status, const(0)) == const(MEMBER_FAILED)) & job.batch_id.in_(strict)
        yield holds if where.holds_batch else ~holds


def in_time(sql: Dialect, where: JobFilter, column: ColumnElement[int]) -> Conditions:
    def micros(checked: str) -> Any:
        moment = moment_of(checked)
        return to_micros(moment) if isinstance(moment, datetime) else sql.now - round(moment * SECOND)

    if where.since:
        yield column >= micros(where.since)
    if where.until:
        yield column <= micros(where.until)


def _durations(sql: Dialect, where: JobFilter) -> Conditions:
    took = func.coalesce(job.finished_at, sql.now) - job.started_at
    if where.took:
        yield still_in(STARTED, *FINISHED) & (job.started_at >= job.perform_at)
    for is_lower, seconds in map(bound_of, where.took):
        yield took > round(seconds * SECOND) if is_lower else took < round(seconds * SECOND)


def _texts(where: JobFilter) -> Conditions:
    for word in where.words:
        digits = word.removeprefix("#")
        choices = [job.id == int(digits)] if digits.isdecimal() and int(digits) <= LARGEST_ID else []
        if not choices or digits == word:
            texts = (job.name, job.queue, job.description, job.error, job.unique_key, job.arguments)
            choices += [column.icontains(word, autoescape=True) for column in texts] + [job.public_id == word]
        yield or_(*choices)
    if where.message is not None:
        yield job.error_type.is_not(None)
        if word := messages.sure_word(where.message):
            yield job.error.icontains(word, autoescape=True)
    for argument in where.arguments:
        # SQL looks for up to two words that the stored JSON must contain. Only whole names and values of ASCII
        # letters and digits will do, since JSON may spell a fraction or another character in another way.
        for word in re.findall(r'(?:^|[="])(\w+)(?=[="]|$)', argument, re.A)[:2]:
            yield job.arguments.icontains(word, autoescape=True)
    if where.about and (words := re.findall(r"[A-Za-z0-9]+", where.about)):
        yield job.arguments.icontains(max(words, key=len)) | _is_meant(where)


def _is_meant(where: JobFilter) -> ColumnElement[bool]:
    is_public_id, id = job.public_id == where.about, id_meant(where)
    return is_public_id if id is None else is_public_id | (job.id == id)


def id_meant(where: JobFilter) -> int | None:
    """Returns the id that `about` may stand for."""
    id = as_id(where.about) if where.about else None
    return id if id is not None and id <= LARGEST_ID else None


def needs_sifting(where: JobFilter) -> bool:
    return where.message is not None or bool(where.arguments or where.about)


def sifted_columns(where: JobFilter) -> list[ColumnElement[Any]]:
    """Returns what `passes` needs of a row."""
    errors = [job.error_type.label("sifted_type"), job.error.label("sifted_error")] if where.message else []
    arguments = [as_stored(job.arguments).label("sifted_arguments")] if where.arguments or where.about else []
    meant = [case((_is_meant(where), const(1)), else_=const(0)).label("is_meant")] if where.about else []
    return [*errors, *arguments, *meant]


def passes(where: JobFilter, row: Any) -> bool:
    if where.message and not messages.matches(where.message, row.sifted_type, row.sifted_error):
        return False
    if not (where.arguments or where.about):
        return True
    arguments = _as_shown(row.sifted_arguments)
    if where.about and not row.is_meant and not _mentions(arguments, where.about):
        return False
    return not where.arguments or {printed(*one) for one in arguments.items()}.issuperset(where.arguments)


def _as_shown(stored: str | bytes) -> dict[str, Any]:
    """Returns the arguments with their secrets masked, so that a filter cannot be used to guess one."""
    try:
        return dict(masked(msgspec.json.decode(stored, type=dict)))
    except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
        return {}


def _mentions(value: Any, wanted: str) -> bool:
    """4711 is in "ORD-4711" and in [4711], but not in 47110 or 0.4711."""
    if isinstance(value, dict | list):
        return any(_mentions(one, wanted) for one in (value.values() if isinstance(value, dict) else value))
    wanted = wanted.removeprefix("#") or wanted
    if isinstance(value, str):
        return re.search(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W_])", value, re.I) is not None
    return str(value) == wanted
