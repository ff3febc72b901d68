"""How many attempts succeeded and failed, and how many jobs were due, by minute. Charts and totals come from here.

`summaries.add` writes these counts. They have a table of their own, because a chart needs hundreds of periods, which
SQL adds up quickly here, while each period of the summaries holds histograms for up to 1,000 job names.
"""

from sqlalchemy import delete, func, select, update

from workhorse.db.connection import BATCH, Connection
from workhorse.history.records import Minute
from workhorse.model.times import MINUTE, from_micros
from workhorse.tables import rows
from workhorse.tables.schema import activity, const

entry = activity.c

KEPT_MINUTES = 30 * 24 * 60
# After a day, the rows are added up by hour, as those of worker 0.
_HOUR, _DAY = 60 * MINUTE, 24 * 60 * MINUTE
# After 30 days, they are added up in this one row, which only the totals read.
_EARLIER = {"minute_at": 0, "worker_id": 0}


def _add(conn: Connection, key: dict[str, int], succeeded: int, failed: int, **others: int) -> None:
    conn.execute(conn.sql.insert_if_absent(activity), key)
    this = update(activity).where(*(entry[name] == value for name, value in key.items()))
    conn.execute(this.values(succeeded=entry.succeeded + succeeded, failed=entry.failed + failed, **others))


def add(conn: Connection, at: int, writer: int, succeeded: int, failed: int, **others: int) -> None:
    _add(conn, {"minute_at": at // MINUTE * MINUTE, "worker_id": writer}, succeeded, failed, **others)


def note_depth(conn: Connection, writer: int, due: int) -> None:
    add(conn, rows.now(conn), writer, 0, 0, due=due)


def last_minutes(conn: Connection, count: int, step: int = 1) -> list[Minute]:
    """Returns an entry for each `step` minutes of the last `count`."""
    width, entries = step * MINUTE, -(-count // step)
    first = (rows.now(conn) // width - entries + 1) * width
    period = entry.minute_at - entry.minute_at % const(width)
    sums = select(period, func.sum(entry.succeeded), func.sum(entry.failed), func.max(entry.due))
    found = conn.execute(sums.where(entry.minute_at >= first).group_by(period))
    by_period = {int(at): (int(succeeded), int(failed), due) for at, succeeded, failed, due in found}
    periods = range(first, first + entries * width, width)
    return [Minute(from_micros(at), *by_period.get(at, (0, 0, None))) for at in periods]


def totals(conn: Connection) -> tuple[int, int]:
    succeeded, failed = conn.execute(select(func.sum(entry.succeeded), func.sum(entry.failed))).one()
    return int(succeeded or 0), int(failed or 0)


def fold_old(conn: Connection) -> None:
    now = rows.now(conn)
    long_ago = now - KEPT_MINUTES * MINUTE
    is_old = entry.minute_at.between(1, now - _DAY) & ((entry.worker_id != 0) | (entry.minute_at < long_ago))
    oldest = select(entry.minute_at).where(is_old).order_by(entry.minute_at).limit(10 * BATCH)
    if minutes := conn.execute(oldest).scalars().all():
        _add(conn, _EARLIER, 0, 0)  # Its lock keeps two workers from adding the same rows.
        is_old &= entry.minute_at <= minutes[-1]
        hour = entry.minute_at - entry.minute_at % const(_HOUR)
        sums = select(hour, func.sum(entry.succeeded), func.sum(entry.failed), func.max(entry.due))
        found = conn.execute(sums.where(is_old).group_by(hour)).all()
        conn.execute(delete(activity).where(is_old))
        for at, succeeded, failed, due in found:
            key = _EARLIER if at < long_ago else {"minute_at": int(at), "worker_id": 0}
            _add(conn, key, int(succeeded), int(failed))
            if due is not None:
                is_deeper = (entry.minute_at == at, entry.worker_id == 0, func.coalesce(entry.due, -1) < due)
                conn.execute(update(activity).where(*is_deeper).values(due=due))
