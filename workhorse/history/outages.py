"""The times in which no worker ran at all. The first worker to start afterwards notes each."""

from sqlalchemy import delete, func, select, update

from workhorse.core.liveness import worker_rows
from workhorse.db.connection import Connection
from workhorse.history.records import Outage
from workhorse.model.times import SECOND, from_micros
from workhorse.tables import rows
from workhorse.tables.schema import meta, outages, workers

row = outages.c

# A worker's row is deleted when it stops, so this row of `meta` remembers when one last ran.
_LAST_WORKER = "last_worker"
_MOST_LISTED = 1_000


def note_start(conn: Connection, shortest: float) -> None:
    """Notes the outage that a worker ends, if it took `shortest` seconds. Call it before that worker has a row."""
    conn.execute(conn.sql.insert_if_absent(meta), {"name": _LAST_WORKER, "amount": 0})
    conn.execute(select(meta.c.amount).where(meta.c.name == _LAST_WORKER).with_for_update())
    now = rows.now(conn)
    if (since := no_worker_since(conn)) and now - since > shortest * SECOND:
        add(conn, since, now)
    note_worker(conn)


def note_worker(conn: Connection) -> None:
    conn.execute(update(meta).where(meta.c.name == _LAST_WORKER).values(amount=conn.sql.now))


def no_worker_since(conn: Connection) -> int | None:
    if any(worker.alive for worker in worker_rows.listing(conn)):
        return None
    noted = conn.scalar(select(meta.c.amount).where(meta.c.name == _LAST_WORKER))
    beat = conn.scalar(select(func.max(workers.c.heartbeat_at)).where(workers.c.state != "boot_failed"))
    return max(noted or 0, int(beat or 0)) or None


def add(conn: Connection, start: int, end: int) -> None:
    conn.execute(conn.sql.insert_if_absent(outages), {"began_at": start, "ended_at": end})


def ended_between(conn: Connection, start: int, end: int) -> list[Outage]:
    """Returns those that are over and touch this range, oldest first."""
    query = select(outages).where(row.began_at <= end, row.ended_at >= start).order_by(row.began_at.desc())
    found = conn.execute(query.limit(_MOST_LISTED)).all()
    return [Outage(from_micros(began_at), from_micros(ended_at)) for began_at, ended_at in reversed(found)]


def between(conn: Connection, start: int, end: int) -> list[Outage]:
    found, since = ended_between(conn, start, end), no_worker_since(conn)
    is_shown = since is not None and since <= end and start <= rows.now(conn)
    return [*found, Outage(from_micros(since), None)] if since and is_shown else found


def prune(conn: Connection, before: int) -> None:
    conn.execute(delete(outages).where(row.ended_at < before))
