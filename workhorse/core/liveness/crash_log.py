"""Workers' crashes, as entries of the action log.

The list of problems reads them here, because a dead worker's own row is deleted once another has replaced it.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import func, select

from workhorse.core import action_log
from workhorse.core.expressions import number
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.times import SECOND, from_micros
from workhorse.tables.schema import actions, const

_ACTION = "crash"
_MOST_JOBS = 50  # An entry's text has a limited length.
_LOOKED_AT = 2_000  # Only so many of the latest entries are read, since the log has no other index.
_DETAIL = re.compile(r"(.*?)(?:; culprit: (\d+))?; jobs: ([\d, ]+)")


class Crash(NamedTuple):
    at: datetime
    worker: str
    how: str
    culprit: int | None
    jobs: list[int]  # They include the culprit.


def add(conn: Connection, actor: str, worker: str, how: str, culprit: int | None, jobs: Sequence[int]) -> None:
    ids = sorted(jobs, key=lambda id: (id != culprit, id))[:_MOST_JOBS]
    detail = how + (f"; culprit: {culprit}" if culprit else "") + f"; jobs: {', '.join(map(str, ids))}"
    action_log.add(conn, actor, _ACTION, worker, detail)


def _latest(sql: Dialect) -> Any:
    entry, newest = actions.c, select(func.max(actions.c.id)).correlate(None).scalar_subquery()
    is_recent = (entry.id > newest - const(_LOOKED_AT)) & (entry.acted_at > sql.now - number("within"))
    found = select(entry.acted_at, entry.target, entry.detail).where(is_recent, entry.action == const(_ACTION))
    return found.order_by(entry.id.desc())


def latest(conn: Connection, within: float) -> list[Crash]:
    """Returns the crashes of the last so many seconds, the latest first."""
    entries = conn.rows(_latest, within=round(within * SECOND))
    return [
        Crash(from_micros(at), worker, found[1], int(found[2] or 0) or None, [*map(int, re.findall(r"\d+", found[3]))])
        for at, worker, detail in entries
        if (found := _DETAIL.fullmatch(detail or ""))
    ]
