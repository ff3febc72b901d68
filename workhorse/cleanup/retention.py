"""Works out which finished jobs the leader deletes, and how old they must be."""

import contextlib
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import select

from workhorse.core.liveness import worker_rows
from workhorse.db.connection import Connection
from workhorse.history import deploys
from workhorse.model.errors import NotFound
from workhorse.model.settings import FOREVER, NOT_SET
from workhorse.model.states import CANCELLED, EXPIRED, FINISHED, SUCCEEDED
from workhorse.schedules import schedule_rows
from workhorse.tables.schema import meta, schedules, workers

CLEANUP_JOB = "workhorse.builtin.cleanup_succeeded_jobs"
STATES_OF_CLEANUP_JOB = (SUCCEEDED, EXPIRED)  # Unless it is given others.


class Retention(NamedTuple):
    seconds: float  # It may be FOREVER.
    states: tuple[str, ...]  # Those that no scheduled clean-up job decides for.
    has_scheduled_job: bool
    lacks_setting: bool  # Jobs stay for ever only because the tables were upgraded, and an application has set nothing.


def read(conn: Connection) -> Retention:
    """The longest `keep_finished` wins, among the living workers and the applications that have lately run."""
    of_the_living = select(workers.c.profile).where(workers.c.state.not_in(["dead", "boot_failed"]))
    profiles = map(worker_rows.profile_of, conn.execute(of_the_living).scalars())
    wishes = {profile.keep_finished for profile in profiles} | deploys.keep_finished_values(conn) or {NOT_SET}
    # Only tables that were created with this row have a default, so an upgrade deletes nothing.
    default = conn.scalar(select(meta.c.amount).where(meta.c.name == "keep_finished")) or FOREVER
    covered = _states_of_scheduled_jobs(conn)
    return Retention(
        seconds=max(default if wish == NOT_SET else wish for wish in wishes),
        states=tuple(state for state in (CANCELLED, SUCCEEDED) if state not in covered),
        has_scheduled_job=bool(covered),
        lacks_setting=default == FOREVER and NOT_SET in wishes and FOREVER not in wishes,
    )


def _states_of_scheduled_jobs(conn: Connection) -> set[str]:
    """A paused schedule counts too: whoever pauses the clean-up does not expect jobs to be deleted meanwhile."""
    covered: set[str] = set()
    mentions = select(schedules.c.name).where(schedules.c.declaration.contains(CLEANUP_JOB))
    for key in conn.execute(schedule_rows.only_declared(conn, mentions)).scalars().all():
        with contextlib.suppress(NotFound):  # It has just been forgotten.
            schedule = schedule_rows.get(conn, key)
            if schedule.damage:  # Nobody can tell what it would keep.
                covered.update(FINISHED)
            elif schedule.declaration.job == CLEANUP_JOB and not schedule.retired:
                params = msgspec.json.decode(schedule.declaration.arguments, type=dict[str, Any])
                covered.update(params.get("states", STATES_OF_CLEANUP_JOB))
    return covered
