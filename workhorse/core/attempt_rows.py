"""The attempts table: errors, logs, progress and cancel requests.

Whoever inserts a row here must lock the job's row first. Otherwise the insert could race with a reset of the job, or
leave a row behind for a job that has just been deleted.
"""

from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain, groupby
from typing import Any

import msgspec
from sqlalchemy import CTE, bindparam, delete, select, update

from workhorse.core.expressions import job, number, still_in
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.db.dialects.syntax import new_values
from workhorse.model.attempts import Claim, Notes, Outcome
from workhorse.model.states import HELD, SNOOZED, SUCCEEDED
from workhorse.tables.schema import attempts, const

entry = attempts.c

_ROWS_PER_UPSERT = 20
_KEY = ("job_id", "claim")
_NOTES = Notes.__struct_fields__
_FAILURE = ("error_type", "error", "traceback")  # In the order of the fields of `Failure`.


def _create(sql: Dialect) -> Any:
    return sql.insert_if_absent(attempts).values(job_id=number("of_job"), claim=number("of_claim"))


def _update(sql: Dialect, columns: tuple[str, ...]) -> Any:
    values = {name: bindparam(f"new_{name}", type_=entry[name].type) for name in columns}
    this = update(attempts).where(entry.job_id == number("of_job"), entry.claim == number("of_claim"))
    if "outcome" in columns:
        return this.values(**values, finished_at=sql.now)
    # Notes of a running attempt can arrive after its ending was written, and must not overwrite the final ones.
    return this.where(entry.outcome.is_(None)).values(values)


def write(conn: Connection, job_id: int, claim: int, **columns: Any) -> None:
    given = {name: value for name, value in columns.items() if value is not None}
    conn.run(_create, of_job=job_id, of_claim=claim)
    conn.run((_update, tuple(given)), of_job=job_id, of_claim=claim, **{f"new_{k}": v for k, v in given.items()})


def _lock_held(sql: Dialect) -> Any:
    return select(job.id, job.claim).where(sql.among(job.id, "ids"), still_in(*HELD)).with_for_update(skip_locked=True)


def write_notes(conn: Connection, notes: dict[Claim, Notes]) -> None:
    """Writes the progress and logs of attempts that are under way.

    It skips a job whose row another transaction has locked. That job is most likely ending, which writes its notes
    too, and waiting for the lock could deadlock with the exchange.
    """
    ids = sorted({claim.id for claim in notes})
    held = {(id, claim) for part in batches(ids) for id, claim in conn.rows(_lock_held, ids=part)}
    for claim in notes:
        if claim.key in held:
            write(conn, claim.id, claim.number, **msgspec.structs.asdict(notes[claim]))


def add_last_notes(conn: Connection, claim: Claim, notes: Notes) -> None:
    """Adds an attempt's log and progress to the row that already records its success.

    This only updates, so it cannot leave a row behind for a deleted job, and the job need not be locked.
    """
    values = {f"new_{name}": value for name, value in msgspec.structs.asdict(notes).items()}
    conn.run((_update, ("outcome", *_NOTES)), of_job=claim.id, of_claim=claim.number, new_outcome=SUCCEEDED, **values)


def _endings(sql: Dialect, state: str, columns: tuple[str, ...], count: int) -> Any:
    def row(n: int) -> dict[str, Any]:
        id = number(f"job_id_{n}")
        copied = {name: select(job[name]).where(job.id == id).scalar_subquery() for name in ("owner", "started_at")}
        given = {name: bindparam(f"{name}_{n}", type_=entry[name].type) for name in columns}
        ending = {"outcome": const(state), "finished_at": sql.now}
        return {"job_id": id, "claim": number(f"claim_{n}"), **ending, **copied, **given}

    return sql.upsert(attempts, [row(n) for n in range(count)])


@cache
def _parameters(columns: tuple[str, ...]) -> list[str]:
    return [f"{name}_{n}" for n in range(_ROWS_PER_UPSERT) for name in (*_KEY, *columns)]


def write_endings(conn: Connection, outcomes: Iterable[Outcome]) -> None:
    """Writes how attempts ended, many in one statement.

    The owner and the start time are copied from each job's row, so call this before anything clears them there. An
    outcome without notes, as that of a lost worker's job, keeps the notes that are stored. A snooze does not count as
    an attempt, so its row is deleted.
    """
    for (state, columns), alike in groupby(sorted(outcomes, key=_state_and_columns), _state_and_columns):
        if state == SNOOZED:
            for outcome in alike:
                forget(conn, outcome.claim)
        else:
            _write_alike(conn, state, columns, [_row(outcome) for outcome in alike])


def _state_and_columns(outcome: Outcome) -> tuple[str, tuple[str, ...]]:
    return outcome.state, (_NOTES if outcome.notes else ()) + (_FAILURE if outcome.failure else ())


def _row(outcome: Outcome) -> tuple[Any, ...]:
    parts = filter(None, (outcome.notes, outcome.failure))
    return (*outcome.claim.key, *chain(*map(msgspec.structs.astuple, parts)))


def _write_alike(conn: Connection, state: str, columns: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    if conn.sql.has_upsert:
        for batch in batches(rows, _ROWS_PER_UPSERT):
            values = dict(zip(_parameters(columns), chain(*batch), strict=False))
            conn.run((_endings, state, columns, len(batch)), **values)
        return
    for job_id, claim, *rest in rows:
        found = conn.execute(select(job.owner, job.started_at).where(job.id == job_id)).first()
        owner, started_at = found or (None, None)
        given = dict(zip(columns, rest, strict=True))
        write(conn, job_id, claim, outcome=state, owner=owner, started_at=started_at, **given)


def insert_listed(sql: Dialect, succeeded: CTE) -> Any:
    """Like `write_endings`, for successes with notes, as a part of a larger statement. `listed` makes its parameter.

    It writes only for the jobs in `succeeded`, which has their `id`, `claim`, `owner` and `started_at`.
    """
    given, ended = sql.records("note_list", entry.job_id, *(entry[name] for name in _NOTES)), succeeded.c
    values: dict[str, Any] = {"job_id": ended.id, "outcome": const(SUCCEEDED), "finished_at": sql.now}
    values |= {name: ended[name] for name in ("claim", "owner", "started_at")}
    values |= {name: given.c[name] for name in _NOTES}
    rows = select(*values.values()).where(ended.id == given.c.job_id)
    new = type(sql).insert(attempts).from_select(list(values), rows)
    return new.on_conflict_do_update(index_elements=_KEY, set_=new_values(attempts, [values], new.excluded))


def listed(outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
    return [{"job_id": one.claim.id, **msgspec.structs.asdict(one.notes)} for one in outcomes if one.notes]


def _cancel_requests(sql: Dialect) -> Any:
    return select(entry.job_id, entry.claim).where(sql.among(entry.job_id, "ids"), entry.cancelled_by.is_not(None))


def cancel_requests(conn: Connection, job_ids: Collection[int]) -> set[tuple[int, int]]:
    return {(id, claim) for ids in batches(list(job_ids)) for id, claim in conn.rows(_cancel_requests, ids=ids)}


def _forget(sql: Dialect) -> Any:
    this = delete(attempts).where(entry.job_id == number("of_job"), entry.claim == number("of_claim"))
    return this.where(entry.outcome.is_(None), entry.cancelled_by.is_(None))


def forget(conn: Connection, claim: Claim) -> None:
    """Deletes the notes of an attempt that has snoozed, unless it was cancelled or has been ended otherwise."""
    conn.run(_forget, of_job=claim.id, of_claim=claim.number)


def ending(conn: Connection, claim: Claim) -> tuple[str | None, str | None]:
    """The outcome and the error that are on record for this attempt."""
    query = select(entry.outcome, entry.error).where(entry.job_id == claim.id, entry.claim == claim.number)
    state, error = conn.execute(query).first() or (None, None)
    return state, error
