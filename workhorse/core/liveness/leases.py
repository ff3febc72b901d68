"""A lease lets one process do what would be the same in all. It ends by itself if that process dies."""

from sqlalchemy import update

from workhorse.db.connection import Connection
from workhorse.model.times import SECOND
from workhorse.tables.schema import meta


def take(conn: Connection, name: str, token: int, seconds: float) -> bool:
    """Takes or prolongs the lease. Returns False if another holds it."""
    now, length = conn.sql.now, round(seconds * SECOND)
    conn.execute(conn.sql.insert_if_absent(meta), {"name": name, "amount": 0})
    # A lease that ends more than twice its length from now was taken before the clock was set back. It counts as free.
    available = (meta.c.holder == token) | (meta.c.amount < now) | (meta.c.amount > now + 2 * length)
    taken = update(meta).where(meta.c.name == name, available).values(holder=token, amount=now + length)
    return conn.execute(taken).rowcount == 1


def release(conn: Connection, token: int) -> None:
    """Frees a stopping worker's leases, so that another can take them at once.

    Only names that end in "lease" are freed. A lease with another name limits how often some work is done, such as the
    alerts' heartbeat, so it must last for its full time.
    """
    conn.execute(update(meta).where(meta.c.name.like("%lease"), meta.c.holder == token).values(amount=0))
