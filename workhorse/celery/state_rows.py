"""The SQL of the result backend.

How a task has ended is in its job's row and that of its result. All else that Celery stores is in `task_states`: what
`update_state` reports, the state of an id that has no job, a saved group, and that an id was revoked.
"""

from typing import Any, Literal, NamedTuple

from sqlalchemy import and_, bindparam, delete, exists, select, update

from workhorse.core import job_queries
from workhorse.core.enqueue import lane
from workhorse.core.expressions import job, number, still_in
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model import public_ids
from workhorse.model.options import JobOptions
from workhorse.model.states import FINISHED, HELD, WAITING
from workhorse.tables.schema import jobs, results, task_states

Kind = Literal["task", "group", "revoked"]

state = task_states.c


class JobEnd(NamedTuple):
    id: int
    phase: str
    finished_at: int | None
    error_type: str | None
    error: str | None
    result: str | None  # What the last attempt has stored, if the job has ended.


def _job_end(sql: Dialect) -> Any:
    its_own = and_(results.c.job_id == job.id, results.c.claim == job.claim, still_in(*FINISHED))
    columns = select(job.id, job.phase, job.finished_at, job.error_type, job.error, results.c.result)
    return columns.select_from(jobs.outerjoin(results, its_own)).where(job.id == number("of_job"))


def job_of(conn: Connection, task_id: str) -> JobEnd | None:
    id = job_queries.id_of(conn, task_id)
    rows = conn.rows(_job_end, of_job=id) if id else ()
    return JobEnd(*rows[0]) if rows else None


def _key() -> Any:
    return and_(state.kind == bindparam("of_kind", type_=state.kind.type), state.name == _name())


def _name() -> Any:
    return bindparam("of_name", type_=state.name.type)


def _read(sql: Dialect) -> Any:
    return select(state.payload).where(_key())


def read(conn: Connection, kind: Kind, name: str) -> str | None:
    rows = conn.rows(_read, of_kind=kind, of_name=name) if public_ids.is_possible(name) else ()
    return rows[0][0] if rows else None


def _values(sql: Dialect) -> dict[str, Any]:
    return {"written_at": sql.now, "payload": bindparam("new_stored", type_=state.payload.type)}


def _insert(sql: Dialect) -> Any:
    row = {"kind": bindparam("of_kind", type_=state.kind.type), "name": _name(), **_values(sql)}
    return sql.upsert(task_states, [row]) if sql.has_upsert else sql.insert_if_absent(task_states).values(row)


def _update(sql: Dialect) -> Any:
    return update(task_states).where(_key()).values(_values(sql))


def write(conn: Connection, kind: Kind, name: str, stored: str) -> None:
    conn.run(_insert, of_kind=kind, of_name=name, new_stored=stored)
    if not conn.sql.has_upsert:
        conn.run(_update, of_kind=kind, of_name=name, new_stored=stored)


def _remove(sql: Dialect) -> Any:
    return delete(task_states).where(_key())


def remove(conn: Connection, kind: Kind, name: str) -> None:
    if public_ids.is_possible(name):
        conn.run(_remove, of_kind=kind, of_name=name)


def forget(conn: Connection, task_id: str) -> None:
    """A finished job stays for operators, but without its result, and no longer answers to the task's id."""
    remove(conn, "task", task_id)
    while (found := job_of(conn, task_id)) and found.phase in FINISHED:
        conn.execute(delete(results).where(results.c.job_id == found.id))
        conn.execute(update(jobs).where(job.id == found.id).values(public_id=None))


def remove_old(conn: Connection, before: int, kind: Kind, after: str | None) -> str | None:
    """Deletes the next old rows, but for those of unfinished tasks. Returns the last name, if more follow."""
    old = select(state.name).where(state.kind == kind, state.written_at < before).order_by(state.name).limit(BATCH)
    names = conn.execute(old if after is None else old.where(state.name > after)).scalars().all()
    is_unfinished = exists().where(job.public_id == state.name, still_in(*WAITING, *HELD))
    for some in batches(names):
        unused = select(state.name).where(state.kind == kind, state.name.in_(some), ~is_unfinished)
        gone = state.name.in_(conn.execute(unused).scalars().all())
        conn.execute(delete(task_states).where(state.kind == kind, gone, state.written_at < before))
    return names[-1] if len(names) == BATCH else None


_OF_NEXT_ATTEMPT = ("arguments", "meta", "retries", "priority", "timeout", "expires_at", "queue", "lane")


def _rewrite(sql: Dialect, is_moved: bool) -> Any:
    values: dict[str, Any] = {name: bindparam(f"new_{name}", type_=job[name].type) for name in _OF_NEXT_ATTEMPT}
    values["deadline"] = bindparam("new_deadline", type_=job.deadline.type)
    values |= {"slot_queue": None, "slot": None} if is_moved else {}
    return update(jobs).where(job.id == number("of_job")).values(values)


def rewrite_job(conn: Connection, id: int, name: str, arguments: str, options: JobOptions, *, is_moved: bool) -> None:
    """Gives a job that waits for its next attempt what that attempt was sent with. It must not be due yet."""
    values = {"arguments": arguments, "lane": lane(name, options.queue), "deadline": options.expires_at}
    values |= {one: getattr(options, one) for one in _OF_NEXT_ATTEMPT if one not in values}
    conn.run((_rewrite, is_moved), of_job=id, **{f"new_{one}": value for one, value in values.items()})
