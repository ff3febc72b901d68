"""Jobs that failed or expired, grouped by name, type of error and folded message."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select

from workhorse.core.expressions import job
from workhorse.core.job_queries import in_phase
from workhorse.db.connection import Connection
from workhorse.model import messages
from workhorse.model.filters import JobFilter
from workhorse.model.records import Count
from workhorse.model.states import FAILED
from workhorse.model.times import from_micros


class Group(NamedTuple):
    name: str
    error_type: str | None
    message: str | None  # None if it has jobs with any message.
    size: Count
    since: datetime
    latest_id: int


def latest(conn: Connection, where: JobFilter, phase: str, cap: int) -> list[Group]:
    """Returns the groups among the last `cap` jobs of a phase. An expired job's earlier error does not count."""
    rows = in_phase(conn.sql, select(job.id, job.name, job.error_type, job.error, job.sort_key), where, phase)
    assert rows is not None
    # A GROUP BY with so wide a key would make MariaDB write a temporary file.
    found = conn.execute(rows.order_by(job.sort_key.desc(), job.id.desc()).limit(cap)).all()
    is_cut, group_of = len(found) == cap, functools.cache(messages.group_of)
    parts: dict[tuple[str, str | None, str], list[tuple[int, int]]] = defaultdict(list)
    for id, name, kind, error, ended_at in found:
        parts[(name, kind, group_of(kind, error)) if phase == FAILED else (name, None, "")].append((ended_at, id))
    groups = []
    for key, members in parts.items():
        times, ids = zip(*members, strict=True)
        groups.append(Group(*key, Count.up_to(len(ids) + is_cut, len(ids)), from_micros(min(times)), max(ids)))
    return groups


def merged(groups: Sequence[Group]) -> Group:
    """Returns one group for several that differ only in their message."""
    size, first = sum(group.size for group in groups), groups[0]
    since, latest_id = min(group.since for group in groups), max(group.latest_id for group in groups)
    return Group(first.name, first.error_type, None, Count.up_to(size + first.size.capped, size), since, latest_id)
