"""Who did what, and when. An entry commits with the change that it records."""

from sqlalchemy import delete, insert, select, update

from workhorse.db.connection import BATCH, Connection
from workhorse.model.records import Action
from workhorse.model.text import MAX_NAME, MAX_SUMMARY, storable
from workhorse.model.times import SECOND, from_micros
from workhorse.tables import rows
from workhorse.tables.schema import actions


def add(conn: Connection, actor: str, action: str, target: str, detail: str | None = None) -> int:
    entry = insert(actions).values(
        acted_at=conn.sql.now,
        actor=storable(actor, MAX_NAME),
        action=action,
        target=storable(target, MAX_SUMMARY),
        detail=storable(detail, MAX_SUMMARY) if detail else None,
    )
    return int(conn.execute(entry).inserted_primary_key[0])  # type: ignore[index]


def amend(conn: Connection, id: int, detail: str) -> None:
    conn.execute(update(actions).where(actions.c.id == id).values(detail=detail))


def has(conn: Connection, id: int, actor: str) -> bool:
    """The actor is compared too, since SQLite may give the id of an entry that was rolled back to another."""
    return conn.scalar(select(actions.c.id).where(actions.c.id == id, actions.c.actor == actor)) is not None


def latest(conn: Connection, limit: int, before_id: int | None) -> list[Action]:
    query = select(actions).order_by(actions.c.id.desc()).limit(limit)
    found = conn.execute(query if before_id is None else query.where(actions.c.id < before_id))
    return [rows.to_record(Action, row, at=from_micros(row.acted_at)) for row in found]


def prune(conn: Connection, age: float) -> int:
    """Deletes up to BATCH entries that are older than `age` seconds, and returns how many it found."""
    limit = rows.now(conn) - round(age * SECOND)
    # The ids follow the time, so this needs no index and reads no more than it may delete.
    first = conn.execute(select(actions.c.id, actions.c.acted_at).order_by(actions.c.id).limit(BATCH))
    if old := [id for id, acted_at in first if acted_at < limit]:
        conn.execute(delete(actions).where(actions.c.id.between(old[0], old[-1]), actions.c.acted_at < limit))
    return len(old)
