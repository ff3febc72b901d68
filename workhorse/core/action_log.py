"""Who did what, and when. An entry commits with the change that it records."""

from typing import Any

import msgspec
from sqlalchemy import delete, insert, select, update

from workhorse.db.connection import BATCH, Connection, batches
from workhorse.model.records import Action
from workhorse.model.text import MAX_NAME, MAX_SUMMARY, storable
from workhorse.model.times import SECOND, from_micros
from workhorse.model.undo_notes import Note
from workhorse.tables import rows
from workhorse.tables.schema import actions, undo_notes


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
    """Whether this entry was committed.

    The actor is compared too, since SQLite may give the id of an entry that was rolled back to another.
    """
    return conn.scalar(select(actions.c.id).where(actions.c.id == id, actions.c.actor == actor)) is not None


def latest(conn: Connection, limit: int, before_id: int | None) -> list[Action]:
    query = select(actions).order_by(actions.c.id.desc()).limit(limit)
    found = conn.execute(query if before_id is None else query.where(actions.c.id < before_id))
    return [_to_action(row) for row in found]


def get(conn: Connection, id: int, *, locks: bool = False) -> Action | None:
    query = select(actions).where(actions.c.id == id)
    row = conn.execute(query.with_for_update() if locks else query).first()
    return None if row is None else _to_action(row)


def _to_action(row: Any) -> Action:
    return rows.to_record(Action, row, at=from_micros(row.acted_at))


def prune(conn: Connection, age: float) -> int:
    """Deletes up to BATCH entries that are older than `age` seconds, and returns how many it found."""
    limit = rows.now(conn) - round(age * SECOND)
    # The ids follow the time, so this needs no index and reads no more than it may delete.
    first = conn.execute(select(actions.c.id, actions.c.acted_at).order_by(actions.c.id).limit(BATCH))
    if old := [id for id, acted_at in first if acted_at < limit]:
        conn.execute(delete(actions).where(actions.c.id.between(old[0], old[-1]), actions.c.acted_at < limit))
        notes = select(undo_notes.c.id).where(undo_notes.c.action_id <= old[-1])
        for ids in batches(conn.execute(notes).scalars().all()):
            conn.execute(delete(undo_notes).where(undo_notes.c.id.in_(ids)))
    return len(old)


# --- The notes by which an entry can be undone


def add_note(conn: Connection, entry: int, note: Note, *, comes_first: bool = False) -> None:
    text = msgspec.json.encode(note).decode()
    conn.execute(insert(undo_notes).values(action_id=entry, turn=int(not comes_first), note=text))


def note_ids(conn: Connection, entry: int) -> list[int]:
    """Returns the entry's notes that have not been undone, in the order in which they must be."""
    query = select(undo_notes.c.id).where(undo_notes.c.action_id == entry).order_by(undo_notes.c.turn, undo_notes.c.id)
    return list(conn.execute(query).scalars())


def read_note(conn: Connection, id: int) -> Note | None:
    text = conn.scalar(select(undo_notes.c.note).where(undo_notes.c.id == id))
    return None if text is None else msgspec.json.decode(text, type=Note)


def mark_undone(conn: Connection, entry: int, note_id: int, undo_entry: int) -> None:
    conn.execute(delete(undo_notes).where(undo_notes.c.id == note_id))
    conn.execute(update(actions).where(actions.c.id == entry).values(undone_by=undo_entry))
