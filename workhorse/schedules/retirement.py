"""Which application each schedule belongs to. Only that one, by running without it, lets a schedule retire.

Schedules point to a row of `applications` by its digest, since a list of job names is too long to repeat in each.
"""

import hashlib
import socket
from collections.abc import Collection

import msgspec
from sqlalchemy import delete, select, update

from workhorse.core.liveness import worker_rows
from workhorse.db.connection import Connection, batches
from workhorse.model.applications import Application
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.schedules.schedule_rows import LockedSchedule, only_declared
from workhorse.tables import rows
from workhorse.tables.schema import applications, schedules

row = schedules.c


def note_owner(conn: Connection, ours: Application, keys: Collection[str]) -> None:
    """Notes that these schedules, whose rows exist, belong to this application."""
    if not keys:
        return
    text = msgspec.json.encode(ours.as_stored(), order="deterministic")
    digest = hashlib.sha256(text).hexdigest()
    if not conn.scalar(select(applications.c.digest).where(applications.c.digest == digest)):
        conn.execute(conn.sql.insert_if_absent(applications), {"digest": digest, "application": text.decode()})
    is_outdated = row.declared_by.is_(None) | (row.declared_by != digest) | row.undeclared_at.is_not(None)
    for batch in batches(sorted(keys)):
        outdated = update(schedules).where(row.name.in_(batch), is_outdated)
        conn.execute(outdated.values(declared_by=digest, undeclared_at=None))


def note_removed(conn: Connection, ours: Application, declared: Collection[str]) -> bool:
    """Marks this application's schedules that it no longer declares, and that no worker fires any more.

    Returns whether to call it again soon, as when the workers of the release before have yet to leave.
    """
    now, owners = rows.now(conn), {digest: _decoded(text) for digest, text in conn.execute(select(applications))}
    query = only_declared(conn, select(row.name, row.declared_by, row.declared_at, row.undeclared_at))
    stored = conn.execute(query).all() if owners else []
    # A command's name goes with its schedule, so its absence does not point to another application.
    nearly_ours = {digest: owner for digest, owner in owners.items() if owner and ours.is_release_of(owner, removed=1)}
    surely_ours = {digest for digest, owner in nearly_ours.items() if ours.is_release_of(owner)}
    removed = {
        key
        for key, digest, declared_at, undeclared_at in stored
        if key not in declared and (undeclared_at or 0) < declared_at and digest in nearly_ours
        if digest in surely_ours or COMMAND_PREFIX + key in nearly_ours[digest].job_names
    }
    alive = [worker for worker in worker_rows.listing(conn) if worker.alive] if removed else []
    still_fired = {key for worker in alive if worker.state != "draining" for key in worker.schedules}
    removed -= _of_other_hosts(conn, removed)
    marked = set()
    for batch in batches(sorted(removed - still_fired)):
        # Waiting for a locked row would hold up this worker's schedules. A later call marks that row.
        unlocked = select(row.name).where(row.name.in_(batch)).with_for_update(skip_locked=True)
        for key in conn.execute(unlocked).scalars().all():
            conn.execute(update(schedules).where(row.name == key).values(undeclared_at=now))
            marked.add(key)
    for digest in sorted(owners.keys() - {one.declared_by for one in stored}):
        conn.execute(delete(applications).where(applications.c.digest == digest))
    return marked != removed


def _of_other_hosts(conn: Connection, keys: Collection[str]) -> set[str]:
    """Returns the `per_host` schedules of other hosts. That this host runs without them does not remove them."""
    here = (None, socket.gethostname())
    found = (
        one for batch in batches(sorted(keys)) for one in conn.execute(select(schedules).where(row.name.in_(batch)))
    )
    return {one.key for one in map(LockedSchedule.of, found) if one.declaration.for_host not in here}


def owner_names(conn: Connection, keys: Collection[str]) -> dict[str, str | None]:
    """Returns the name of the application of each of these schedules that belongs to one."""
    owners = {digest: _decoded(text) for digest, text in conn.execute(select(applications))}
    queries = (select(row.name, row.declared_by).where(row.name.in_(batch)) for batch in batches(sorted(keys)))
    found = (one for query in queries for one in conn.execute(query).all())
    return {key: owner.name for key, digest in found if (owner := owners.get(digest))}


def _decoded(text: str) -> Application | None:
    try:
        return msgspec.json.decode(text, type=Application)
    except msgspec.MsgspecError:
        return None  # It was changed by hand, and its schedules then belong to no one.
