"""Stacks in their table, where any host can read them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, insert, or_, select, update

from workhorse.db.connection import Connection, batches
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT, Dialect
from workhorse.model.times import SECOND, from_micros
from workhorse.stacks.records import Key, Sample, Stack, stack_of
from workhorse.tables import rows
from workhorse.tables.schema import stacks

row = stacks.c


class StackRows:
    def ask(self, database: Database, key: Key) -> None:
        def mark(conn: Connection) -> None:
            conn.execute(conn.sql.insert_if_absent(stacks).values(job_id=key[0], claim=key[1]))
            conn.execute(update(stacks).where(row.job_id == key[0], row.claim == key[1]).values(asked_at=conn.sql.now))

        database.write(mark)

    def asked(self, conn: Connection) -> set[Key]:
        """Returns the requests that have no answer yet."""
        return {(id, claim) for id, claim in conn.rows(_asked)}

    def write(self, database: Database, samples: Mapping[Key, tuple[Sample, float]]) -> None:
        """Each sample comes with the seconds for which it has not changed. It answers a request, if there is one."""

        def replace(conn: Connection) -> None:
            now = rows.now(conn)
            values = [
                {"job_id": id, "claim": claim, "seen_at": now, "unchanged_since": now - round(age * SECOND)}
                | {"stack": msgspec.json.encode(sample).decode()}
                for (id, claim), (sample, age) in sorted(samples.items())
            ]
            _delete(conn, samples)
            conn.execute(insert(stacks), values)

        if samples:
            database.write(replace, patience=LOCK_WAIT)

    def remove(self, database: Database, keys: Collection[Key]) -> None:
        if keys:
            database.write(_delete, keys, patience=LOCK_WAIT)

    def read(self, conn: Connection, keys: Sequence[Key]) -> dict[Key, Stack]:
        wanted = set(keys)
        found: dict[Key, Stack] = {}
        for ids in batches(sorted({id for id, _ in keys})):
            found |= _read(conn, row.job_id.in_(ids))
        return {key: stack for key, stack in found.items() if key in wanted}

    def job_with_session(self, conn: Connection, session: str) -> int | None:
        """Returns the job that was last seen with this session of the server."""
        found = _read(conn, row.stack.contains(f'"{session}"'))
        holders = [(stack.seen_at, id) for (id, _), stack in found.items() if session in stack.sessions]
        return max(holders)[1] if holders else None

    def older_than(self, conn: Connection, moment: int) -> list[Key]:
        old = select(row.job_id, row.claim).where(or_(row.seen_at < moment, row.asked_at < moment))
        return [(id, claim) for id, claim in conn.execute(old)]


def _asked(sql: Dialect) -> Any:
    return select(row.job_id, row.claim).where(row.asked_at.is_not(None))


def _read(conn: Connection, condition: Any) -> dict[Key, Stack]:
    query = select(row.job_id, row.claim, row.stack, row.seen_at, row.unchanged_since)
    return {
        (id, claim): stack
        for id, claim, text, seen_at, since in conn.execute(query.where(condition, row.seen_at.is_not(None)))
        if (stack := stack_of(text, from_micros(seen_at), from_micros(since)))
    }


def _delete_of_claim(sql: Dialect) -> Any:
    return delete(stacks).where(sql.among(row.job_id, "ids"), row.claim == bindparam("number", type_=row.claim.type))


def _delete(conn: Connection, keys: Collection[Key]) -> None:
    for number in sorted({claim for _, claim in keys}):
        for ids in batches(sorted(id for id, claim in keys if claim == number)):
            conn.run(_delete_of_claim, ids=ids, number=number)
