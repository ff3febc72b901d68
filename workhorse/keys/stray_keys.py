"""Keys whose jobs are all deleted.

Deleting a job removes its key, but passes over one that is locked, since an application may hold it for long. If that
transaction then takes no job under the key, the row would stay for ever.
"""

from typing import Any

from sqlalchemy import Table, delete, select

from workhorse.core.expressions import job
from workhorse.db.connection import BATCH, Connection, batches
from workhorse.keys.unique_keys import ids_in
from workhorse.tables.schema import debounce_keys, unique_keys

TABLES = (unique_keys, debounce_keys)


def remove_some(conn: Connection, table: Table, after: str | None) -> str | None:
    """Looks at the next keys by name, and returns the last name if more may follow."""
    name = table.c.name
    keys = conn.execute(select(table).where(*([name > after] if after else [])).order_by(name).limit(BATCH)).all()
    named = sorted({id for key in keys for id in _jobs_of(key)})
    existing = {id for ids in batches(named) for id in conn.execute(select(job.id).where(job.id.in_(ids))).scalars()}
    for key in keys:
        if existing.isdisjoint(_jobs_of(key)):
            this = name == key.name
            if conn.execute(select(table).where(this).with_for_update(skip_locked=True)).first() == key:
                conn.execute(delete(table).where(this))
    return keys[-1].name if len(keys) == BATCH else None


def _jobs_of(key: Any) -> list[int]:
    """The last column is a debounce key's `ahead_id`, or the text in which a unique key lists its other takers."""
    _, taker, more = key
    return [id for id in (taker, *(ids_in(more) if isinstance(more, str) else [more])) if id is not None]
