"""Writes the queue rules that applications declare. They live in the database, so that every process settles alike."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from sqlalchemy import delete, insert, select, update

from workhorse.core.liveness import worker_rows
from workhorse.core.queues import queue_queries
from workhorse.core.queues.settle import announce_change, apply_settings, load_settings
from workhorse.db.connection import Connection
from workhorse.model.applications import Application
from workhorse.model.queues import QueueRule
from workhorse.model.states import PARKED
from workhorse.model.times import SECOND
from workhorse.tables.schema import queue_rules

rule = queue_rules.c


def declare(
    conn: Connection,
    declared: Mapping[str, QueueRule],
    job_names: Collection[str],
    *,
    rewrite: bool,
    name: str | None = None,
) -> set[str]:
    """Writes an application's rules as its worker starts, and drops those that it no longer has.

    Another application's rules stay. So does one that a running worker declares, since that worker may run newer
    code. Those are returned, so that `uphold` can drop them later. Without `rewrite`, it only adds what is missing.
    """
    ours, had_before = Application(name, frozenset(job_names)), set()
    if rewrite:
        if _changes_of_owners(conn, ours, declared):
            announce_change(conn, None)  # Its lock keeps out another application that is joining the same rule.
            for pattern, owners in _changes_of_owners(conn, ours, declared).items():
                conn.execute(update(queue_rules).where(rule.pattern == pattern).values(_owner_column(owners)))
        had_before = set(conn.execute(select(rule.pattern)).scalars()) - declared.keys()
    return uphold(conn, declared, ours, had_before, rewrite=rewrite, overrule=rewrite)


def uphold(
    conn: Connection,
    declared: Mapping[str, QueueRule],
    ours: Application,
    unwanted: set[str],
    *,
    rewrite: bool,
    overrule: bool = False,
) -> set[str]:
    """Adds the declared rules that are missing.

    With `rewrite`, it also replaces a stored rule that differs, unless a running worker declares that one. With
    `overrule`, it does so even then.

    Of `unwanted`, it drops the rules that are ours alone, and returns those that a running worker still declares.
    """
    rows = conn.execute(select(queue_rules)).all()
    stored = load_settings(conn).rules
    different = {pattern: wanted for pattern, wanted in declared.items() if stored.get(pattern) != wanted}
    unwanted = {row.pattern for row in rows if row.pattern in unwanted and all(map(ours.is_release_of, _owners(row)))}
    if not different and not unwanted:
        return unwanted
    running = (worker for worker in worker_rows.listing(conn) if worker.state == "running")
    backed = {pattern for one in running for pattern, its in one.queue_rules.items() if stored.get(pattern) == its}
    changed = {
        pattern: wanted
        for pattern, wanted in different.items()
        if pattern not in stored or overrule or (rewrite and pattern not in backed)
    }
    if changed or unwanted - backed:
        _write_rules(conn, changed, unwanted - backed, ours)
    return unwanted & backed


def _write_rules(conn: Connection, changed: Mapping[str, QueueRule], dropped: set[str], ours: Application) -> None:
    announce_change(conn, None)
    before, owners = load_settings(conn), _owners_by_pattern(conn)
    for pattern in (*changed, *dropped):
        conn.execute(delete(queue_rules).where(rule.pattern == pattern))
    for pattern, wanted in changed.items():
        values: dict[str, Any] = {
            "pattern": pattern,
            "concurrency": wanted.concurrency,
            "is_ordered": int(wanted.ordered),
        }
        values |= {"rate": wanted.rate, "burst": wanted.burst}
        values["max_wait"] = wanted.max_wait and round(wanted.max_wait * SECOND)
        conn.execute(insert(queue_rules).values(values | _owner_column(ours.joining(owners.get(pattern, [])))))
    after = load_settings(conn)
    # The queues in use are those in which a job has a slot (the phase None), and those with parked jobs. The second
    # kind is needed for a queue that waits for its rate, where no job has a slot.
    in_use = {queue for phase in (None, PARKED) for queue in queue_queries.names_in_phase(conn, phase, None, None)}
    apply_settings(conn, [queue for queue in in_use if before.rule(queue) != after.rule(queue)])


def _changes_of_owners(conn: Connection, ours: Application, declared: Collection[str]) -> dict[str, list[Application]]:
    """Returns the new owners of the rules that we join or leave. The last owner stays until its rule is dropped."""
    changes = {}
    for pattern, owners in _owners_by_pattern(conn).items():
        wanted = ours.joining(owners) if pattern in declared else [one for one in owners if not ours.is_release_of(one)]
        if wanted and set(wanted) != set(owners):
            changes[pattern] = wanted
    return changes


def _owners_by_pattern(conn: Connection) -> dict[str, list[Application]]:
    return {row.pattern: _owners(row) for row in conn.execute(select(queue_rules))}


def _owners(row: Any) -> list[Application]:
    return msgspec.json.decode(row.declared_by, type=list[Application])


def _owner_column(owners: list[Application]) -> dict[str, str]:
    return {"declared_by": msgspec.json.encode(owners, order="deterministic").decode()}
