"""Jobs' results. A row is only ever inserted, and counts only once its job has succeeded by that claim."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
from sqlalchemy import BigInteger, Select, Text, bindparam, cast, func, literal_column, select

from workhorse.core.expressions import number
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.model.attempts import Claim
from workhorse.model.records import Job, Progress
from workhorse.model.states import SUCCEEDED
from workhorse.tables.schema import attempts, const, results

ROWS_PER_INSERT = 20
_CHARACTERS_PER_INSERT = 1_000_000  # This keeps a statement well under MySQL's packet limit.
_DIGITS = 19  # A listed row begins with two numbers of this length.
_PARAMETERS = [f"result_{name}_{n}" for n in range(ROWS_PER_INSERT) for name in ("job", "claim", "value")]


def insert_rows(sql: Dialect, count: int) -> Any:
    """A row may be there already, after a commit whose reply was lost."""
    rows = [
        {
            "job_id": number(f"result_job_{n}"),
            "claim": number(f"result_claim_{n}"),
            "result": bindparam(f"result_value_{n}", type_=results.c.result.type),
        }
        for n in range(count)
    ]
    return sql.insert_if_absent(results).inline().values(rows if count > 1 else rows[0])


def _parameters(rows: Sequence[tuple[Claim, str]]) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, chain.from_iterable((*claim.key, value) for claim, value in rows), strict=False))


def insert_listed(sql: Dialect, succeeded: Select[Any]) -> Any:
    """Like `insert_rows`, for any number of rows, and only for the ids in `succeeded`. `listed` makes its parameter."""
    value, each = literal_column("value", Text()), sql.each("result_list")
    assert each is not None
    id, claim = (cast(func.substr(value, const(start), const(_DIGITS)), BigInteger) for start in (1, 1 + _DIGITS))
    rows = select(id.label("of_job"), claim.label("of_claim"), func.substr(value, const(1 + 2 * _DIGITS)))
    rows = rows.select_from(each).where(id.in_(succeeded))
    return sql.insert_if_absent(results).from_select(["job_id", "claim", "result"], rows)


def listed(rows: Sequence[tuple[Claim, str]]) -> list[str]:
    return [f"{claim.id:019}{claim.number:019}{value}" for claim, value in rows]


def write(conn: Connection, rows: Sequence[tuple[Claim, str]]) -> None:
    longest = max(len(value) for _, value in rows)
    size = min(max(_CHARACTERS_PER_INSERT // longest, 1), ROWS_PER_INSERT) if conn.sql.has_upsert else 1
    for batch in batches(rows, size):
        conn.run((insert_rows, len(batch)), **_parameters(batch))


def read(conn: Connection, keys: Sequence[tuple[int, int]]) -> dict[int, str]:
    """The stored JSON by job id, for these pairs of a job id and the claim that succeeded."""
    wanted, queries = set(keys), (results.c.job_id.in_([id for id, _ in batch]) for batch in batches(keys))
    rows = [row for query in queries for row in conn.execute(select(results).where(query))]
    return {row.job_id: row.result for row in rows if (row.job_id, row.claim) in wanted}


def add_to(conn: Connection, job: Job) -> Job:
    """Returns the job with its result and its progress."""
    entry = attempts.c
    latest = select(entry.progress_done, entry.progress_total).where(entry.job_id == job.id, entry.claim == job.claim)
    noted = conn.execute(latest.where(entry.progress_done.is_not(None))).first() if job.attempt else None
    stored = read(conn, [(job.id, job.claim)]).get(job.id) if job.state == SUCCEEDED else None
    result = stored and msgspec.json.decode(stored)["result"]
    return msgspec.structs.replace(job, result=result, progress=Progress(*noted) if noted else None)
