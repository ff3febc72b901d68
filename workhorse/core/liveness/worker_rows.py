"""Workers' rows: who they are, and whether they live."""

import secrets
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, func, insert, select, update

from workhorse.core.expressions import indexed_phase, job, number
from workhorse.core.liveness.deaths import Death
from workhorse.core.liveness.host_threads import HostThread
from workhorse.core.liveness.records import WorkerInfo, WorkerState
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.attempts import Failure
from workhorse.model.queues import QueueRule, Served
from workhorse.model.settings import NOT_SET
from workhorse.model.states import HELD
from workhorse.model.text import MAX_NAME, MAX_SUMMARY, storable
from workhorse.model.times import SECOND
from workhorse.tables import rows
from workhorse.tables.schema import by_phase, const, workers

worker = workers.c


class Profile(msgspec.Struct, frozen=True):
    """What a worker says about itself. It is written again only when it changes."""

    pool_size: int = 0
    polling_interval: float = 0
    queues: Served = Served()
    job_names: frozenset[str] = frozenset()
    schedules: dict[str, int] = {}  # The fingerprint of each declaration, by key.
    queue_rules: dict[str, QueueRule] = {}
    heartbeat_thread: HostThread | None = None
    unfit_lanes: frozenset[str] = frozenset()  # See misfits.py.
    abandoned: tuple[int, ...] = ()  # The jobs that were taken from it, and whose threads still run.
    revision: int = 0  # The latest revision of the tables that its code knows.
    max_wait: float | None = None
    keep_finished: float = NOT_SET
    release: str | None = None
    # The names of the arguments that each job accepts, as JSON. It stays undecoded, since few readers need it.
    parameters: msgspec.Raw = msgspec.Raw(b"{}")
    notifier_error: str | None = None
    is_extra: bool = False  # Its supervisor has added it because of the load.
    # The jobs that it has given up: their ids, claim numbers, and what they fail with once it is gone.
    given_up: tuple[tuple[int, int, Failure], ...] = ()
    application: str | None = None
    restarts: dict[str, int] = {}
    death: Death | None = None  # Its supervisor adds this.


_SHOWN = set(Profile.__struct_fields__) & set(WorkerInfo.__struct_fields__)


class Identity(msgspec.Struct):
    host: str
    pid: int
    slot: str | None
    dead_after: float
    profile: Profile
    token: int = msgspec.field(default_factory=lambda: secrets.randbits(62))
    id: int = 0

    @property
    def label(self) -> str:
        return f"{self.host[: MAX_NAME - 20]}:{self.pid}"


def register(
    conn: Connection, me: Identity, *, has_lock: bool, state: str = "running", error: str | None = None
) -> int:
    if me.slot:
        # A failed boot leaves a row, so that operators see its error as a problem. Each seat keeps only its latest, and
        # a boot that works clears the problem.
        conn.execute(
            delete(workers).where(worker.state == "boot_failed", worker.host == me.host, worker.slot == me.slot)
        )
    values = {
        "token": me.token,
        "host": me.host,
        "pid": me.pid,
        "slot": me.slot,
        "state": state,
        "has_lock": int(has_lock),
        "dead_after": round(me.dead_after * SECOND),
        "started_at": conn.sql.now,
        "heartbeat_at": conn.sql.now,
        "error": error and storable(error, MAX_SUMMARY),
        "profile": msgspec.json.encode(me.profile).decode(),
    }
    result = conn.execute(insert(workers).values(values | ({"id": me.id} if me.id else {})))
    if state != "boot_failed":
        clear_replaced(conn)
    return int(result.inserted_primary_key[0])  # type: ignore[index]


def _beat(sql: Dialect) -> Any:
    names = ("state", "has_lock", "memory_mb", "error")
    status = {name: bindparam(f"new_{name}", type_=worker[name].type) for name in names}
    mine = update(workers).where(worker.id == number("me"))
    return mine.values(heartbeat_at=sql.now, polled_at=sql.now - number("poll_age"), **status)


def _drain_requested(sql: Dialect) -> Any:
    return select(worker.drain_requested).where(worker.id == number("me"))


def beat(
    conn: Connection, me: Identity, poll_age: float, *, state: str, has_lock: bool, memory_mb: int, error: str | None
) -> bool:
    """Writes a heartbeat, and returns whether an operator has asked this worker to drain."""
    values = {"new_state": state, "new_has_lock": int(has_lock), "new_memory_mb": memory_mb, "new_error": error}
    if not conn.run(_beat, me=me.id, poll_age=round(poll_age * SECOND), **values):
        # The row is gone: other workers took this one for dead, and deleted it. So it registers again.
        register(conn, me, has_lock=has_lock, state=state)
    return any(requested for (requested,) in conn.rows(_drain_requested, me=me.id))


def write_profile(conn: Connection, me: Identity) -> None:
    conn.execute(update(workers).where(worker.id == me.id).values(profile=msgspec.json.encode(me.profile).decode()))


def request_drain(conn: Connection, worker_id: int) -> None:
    conn.execute(update(workers).where(worker.id == worker_id).values(drain_requested=1))


def _job_counts(sql: Dialect) -> Any:
    return sql.using(select(job.sort_key, func.count()), by_phase).where(indexed_phase(*HELD)).group_by(job.sort_key)


def job_counts(conn: Connection) -> dict[int, int]:
    """How many jobs each worker holds."""
    return dict(conn.rows(_job_counts))


def remove(conn: Connection, worker_id: int) -> bool:
    """Deletes a worker's row. Returns False while the worker has a job, whose recovery needs the row."""
    if worker_id in job_counts(conn):
        return False
    token = conn.scalar(select(worker.token).where(worker.id == worker_id))
    conn.execute(delete(workers).where(worker.id == worker_id))
    if token is not None:
        conn.sql.release_presence(token)
    return True


def clear_replaced(conn: Connection) -> None:
    """Deletes the rows of dead workers whose jobs are recovered, and whose place another has taken."""
    dead = conn.execute(select(worker.id, worker.replace_asked_at).where(worker.state == "dead")).all()
    everyone = {one.id: one for one in listing(conn)} if dead else {}
    for id, replace_asked_at in dead:
        if id in everyone and (replace_asked_at or any(other.replaces(everyone[id]) for other in everyone.values())):
            remove(conn, id)


def state_of(conn: Connection, row: Any, now: int) -> WorkerState:
    if row.state in ("dead", "boot_failed"):
        return row.state  # type: ignore[no-any-return]
    # On SQLite a long write keeps heartbeats out of the table, so a worker also shows life through a file.
    other_sign = conn.sql.seconds_since_life(row.token)
    beat_age = abs(now - row.heartbeat_at)  # It lies in the future if the clock has stepped back.
    if beat_age <= row.dead_after or (other_sign is not None and other_sign * SECOND <= row.dead_after):
        return "draining" if row.drain_requested else row.state
    return "dead" if _is_gone(conn, row) else "stalled"


def _is_gone(conn: Connection, row: Any) -> bool:
    """A free presence lock may only mean a lost connection, so a worker that is seen on this host is not gone."""
    if not row.has_lock or conn.sql.is_present(conn, row.token):
        return False
    thread = profile_of(row.profile).heartbeat_thread
    return not (thread and thread.is_seen())


def profile_of(text: str) -> Profile:
    try:
        return msgspec.json.decode(text, type=Profile)
    except msgspec.MsgspecError:
        return Profile()  # The row was edited. The worker counts as one that can do nothing.


def unfit_lanes(conn: Connection) -> dict[int, frozenset[str]]:
    """For each worker, the lanes whose arguments it has found that its code cannot take."""
    return {id: profile_of(text).unfit_lanes for id, text in conn.execute(select(worker.id, worker.profile))}


def accepted_arguments(conn: Connection, name: str) -> set[str] | None:
    """Returns the arguments that any worker's code accepts for this job, or None if that may be any."""
    found: list[list[str] | None] = []
    for (text,) in conn.execute(select(worker.profile)):
        if name in (profile := profile_of(text)).job_names:
            found.append(msgspec.json.decode(profile.parameters).get(name))
    return None if not found or None in found else {one for names in found for one in names or ()}


def listing(conn: Connection) -> list[WorkerInfo]:
    busy, found = job_counts(conn), []
    for row in conn.execute(select(workers, conn.sql.now.label("read_at")).order_by(worker.id)).all():
        profile, state = profile_of(row.profile), state_of(conn, row, row.read_at)
        abandoned = len(profile.abandoned) if state in ("running", "draining") else 0
        fields = {name: getattr(profile, name) for name in _SHOWN}
        fields.update(state=state, busy=busy.get(row.id, 0) + abandoned)
        fields.update(overrunning=tuple(id for id, _, _ in profile.given_up))
        fields.update(has_presence_lock=bool(row.has_lock), dead_after=row.dead_after / SECOND)
        found.append(rows.to_record(WorkerInfo, row, **fields))
    return found


def _heartbeat_ages(sql: Dialect) -> Any:
    return select(worker.id, sql.now - worker.heartbeat_at, worker.dead_after, worker.state).where(
        worker.state != const("boot_failed")
    )


def suspects(conn: Connection) -> list[int]:
    """Returns the workers whose heartbeat is overdue or whose row is missing, apart from dead ones with no job."""
    busy = job_counts(conn)  # First, so that a worker that begins in between is not taken for missing.
    known = {id: (abs(beat_age) > dead_after, state) for id, beat_age, dead_after, state in conn.rows(_heartbeat_ages)}
    overdue = [id for id, (is_overdue, state) in known.items() if (id in busy if state == "dead" else is_overdue)]
    return overdue + [id for id in busy if id not in known]


def any_gone_with_jobs(conn: Connection, besides: int) -> bool:
    holders = select(workers).where(worker.id.in_(job_counts(conn).keys() - {besides}))
    return any(_is_gone(conn, row) for row in conn.execute(holders).all())
