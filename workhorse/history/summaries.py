"""How each job name has fared, by period. Nothing here reads the jobs' table.

A row holds the tallies of all names, so a reader takes a few dozen rows however many names and workers there are.
Workers only insert *fresh* rows, and so never wait for each other. The leader's `fold` adds those into one row for
each width of period, from 2 minutes to a day.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import NamedTuple, TypeVar

import msgspec
from sqlalchemy import bindparam, delete, insert, select, update

from workhorse.db.connection import Connection
from workhorse.history import activity, deploys
from workhorse.history.pace import Pace
from workhorse.history.records import KEPT_FOR, Slowdown, Usual
from workhorse.history.tallies import MOST_NAMES, Tally, add_by_name, quantile, size
from workhorse.model.times import MINUTE, SECOND, from_micros, to_micros
from workhorse.tables import rows, schema
from workhorse.tables.schema import summaries

row, pace_row = summaries.c, schema.paces.c

_HOUR = 60 * MINUTE
KEPT = round(KEPT_FOR.total_seconds()) * SECOND
# For each length of a period, how far back periods of that length are kept.
_REACH = {2 * MINUTE: _HOUR, 15 * MINUTE: 8 * _HOUR, _HOUR: 36 * _HOUR, 6 * _HOUR: 8 * 24 * _HOUR, 24 * _HOUR: KEPT}
_FRESH = 0
_FOLDED_AT_ONCE = 500

T = TypeVar("T")


def add(conn: Connection, at: int, writer: int, tallies: Mapping[str, Tally], lost: int = 0) -> None:
    """Counts attempts, both here and in the activity. Those that were `lost` with a worker count only there."""
    key = {"width": _FRESH, "period_at": at, "writer": writer}
    if conn.scalar(select(row.writer).filter_by(**key)) is not None:
        return  # An earlier try has committed, although its reply was lost.
    conn.execute(insert(summaries), key | {"tallies": _encoded(tallies)})
    succeeded = sum(size(tally.successes) for tally in tallies.values())
    failed = sum(size(tally.failures) for tally in tallies.values())
    activity.add(conn, at, writer, succeeded, failed + lost)


def has_fresh(conn: Connection) -> bool:
    return conn.scalar(select(row.period_at).where(row.width == _FRESH).limit(1)) is not None


def fold(conn: Connection) -> int:
    """Adds a batch of fresh rows into the periods and the paces, and returns how many."""
    if conn.scalar(select(pace_row.id)) is None:
        conn.execute(conn.sql.insert_if_absent(schema.paces), {"id": 1, "next_fold_at": 0})
    if conn.scalar(select(pace_row.id).with_for_update(skip_locked=True)) is None:
        return 0  # Another worker is folding.
    oldest = select(row.period_at, row.writer, row.tallies).where(row.width == _FRESH).order_by(row.period_at)
    if not (fresh := conn.execute(oldest.limit(_FOLDED_AT_ONCE)).all()):
        return 0
    by_minute: dict[int, dict[str, Tally]] = defaultdict(dict)
    ends = {}
    for at, _, text in fresh:
        add_by_name(by_minute[at // MINUTE], _decoded(text, Tally))
        ends[at // MINUTE] = at
    batches, now = {ends[minute]: tallies for minute, tallies in by_minute.items()}, rows.now(conn)
    for width in _REACH:
        _add_to_periods(conn, width, batches, now)
    _add_to_paces(conn, batches, now)
    this = delete(summaries).where(row.width == _FRESH, row.period_at == bindparam("at"), row.writer == bindparam("by"))
    conn.execute(this, [{"at": at, "by": writer} for at, writer, _ in fresh])
    return len(fresh)


def _add_to_periods(conn: Connection, width: int, batches: Mapping[int, Mapping[str, Tally]], now: int) -> None:
    first = (now - _REACH[width]) // width * width
    for period in sorted({at - at % width for at in batches if at >= first}):
        this = (row.width == width, row.period_at == period)
        stored = conn.scalar(select(row.tallies).where(*this))
        total = _decoded(stored, Tally)
        for at, tallies in batches.items():
            if at - at % width == period:
                add_by_name(total, tallies)
        if stored is None:
            conn.execute(insert(summaries).values(width=width, period_at=period, writer=0, tallies=_encoded(total)))
            conn.execute(delete(summaries).where(row.width == width, row.period_at < first))
        else:
            conn.execute(update(summaries).where(*this).values(tallies=_encoded(total)))


def _add_to_paces(conn: Connection, batches: Mapping[int, Mapping[str, Tally]], now: int) -> None:
    paces = _paces(conn)
    for at, tallies in batches.items():
        for name, tally in tallies.items():
            if tally.successes:
                pace = paces.setdefault(name, Pace())
                was_slow = pace.is_slow
                pace.add(tally.successes, tally.began_at, at)
                if pace.is_slow and not was_slow:
                    pace.deploy_id = deploys.at_start_of(conn, name, pace.calm_until, pace.streak_since)
    # Paces are kept three times as long as periods, so that a job which runs once a month still has one.
    recent = sorted((name for name in paces if now - paces[name].last_at < 3 * KEPT), key=lambda n: -paces[n].last_at)
    conn.execute(update(schema.paces).values(paces=_encoded({name: paces[name] for name in recent[:MOST_NAMES]})))


def usual(conn: Connection, names: Collection[str]) -> dict[str, Usual]:
    """Returns how long these names' successes take. A name that has had none is left out."""
    paces = _paces(conn) if names else {}
    return {name: paces[name].usual() for name in names if name in paces}


def slowdowns(conn: Connection) -> list[Slowdown]:
    """Returns the names that take several times as long as they used to."""
    slow = {name: pace for name, pace in _paces(conn).items() if pace.is_slow}
    if not slow:
        return []
    now, blamed = rows.now(conn), deploys.by_id(conn, {pace.deploy_id for pace in slow.values() if pace.deploy_id})
    return [
        Slowdown(
            name,
            before=quantile(pace.settled, 0.5),
            after=quantile(pace.streak, 0.5),
            since=from_micros(pace.streak_since),
            deploy=blamed.get(pace.deploy_id or 0),
        )
        for name, pace in sorted(slow.items())
        if pace.is_slow_at(now)
    ]


class Periods(NamedTuple):
    start: int
    width: int
    tallies: list[dict[str, Tally]]  # Oldest first. The last period is in progress.


def periods(conn: Connection, seconds: float, only: str | None = None) -> Periods:
    """Returns the periods that cover the last so many seconds, up to 30 days, for all names or `only` one."""
    now, length = rows.now(conn), round(seconds * SECOND)
    width = next(width for width, reach in _REACH.items() if length <= reach)
    start = (now - length) // width * width
    found: list[dict[str, Tally]] = [{} for _ in range(start, now + 1, width)]
    # One statement reads both kinds of row, so a fold meanwhile neither hides nor doubles any.
    query = select(row.period_at, row.tallies).where(row.width.in_([_FRESH, width]), row.period_at.between(start, now))
    for at, text in conn.execute(query):
        if only is not None:  # Dropping the other names before their numbers are decoded saves most of the time.
            text = _encoded({name: raw for name, raw in _decoded(text, msgspec.Raw).items() if name == only})
        index, tallies = (at - start) // width, _decoded(text, Tally)
        found[index] = add_by_name(found[index], tallies) if found[index] else tallies
    return Periods(start, width, found)


def _paces(conn: Connection) -> dict[str, Pace]:
    return _decoded(conn.scalar(select(pace_row.paces)), Pace)


def _encoded(by_name: Mapping[str, object]) -> str:
    return msgspec.json.encode(by_name).decode()


def _decoded(text: str | None, kind: type[T]) -> dict[str, T]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, kind])  # type: ignore[valid-type]
    except msgspec.MsgspecError:
        return {}  # The row was damaged by hand. It counts as empty, and is overwritten by the next fold.


class PastAttempt(NamedTuple):
    """An attempt that no worker has made. The demo makes up a past from these."""

    name: str
    ended_at: datetime
    duration: float
    wait: float = 0
    has_failed: bool = False
    job_id: int = 0


def add_attempts(conn: Connection, attempts: Iterable[PastAttempt], writer: int) -> None:
    by_minute: dict[int, dict[str, Tally]] = defaultdict(dict)
    ends: dict[int, int] = {}
    for one in attempts:
        at = to_micros(one.ended_at)
        tally = Tally.of([one.job_id], [one.duration], [round(one.wait * SECOND)], at, one.has_failed)
        add_by_name(by_minute[at // MINUTE], {one.name: tally})
        ends[at // MINUTE] = max(at, ends.get(at // MINUTE, 0))
    for minute, tallies in by_minute.items():
        add(conn, ends[minute], writer, tallies)
    while fold(conn):
        pass
