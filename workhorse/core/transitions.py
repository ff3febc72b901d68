"""Every change of a job's phase. No other file writes that column, except the insert in enqueue.py.

Each function builds one UPDATE for the jobs in the parameter `ids`. Those that end an attempt are *fenced*: they
apply only while the row still has the claim number in the parameter `fence`, so a replaced attempt changes nothing.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Update, bindparam, case, literal_column, null, update

from workhorse.core.expressions import job, number, still_in
from workhorse.db.dialects.base import Dialect
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, HELD, LATER, LOCKED, PARKED, READY, STARTED, SUCCEEDED
from workhorse.model.times import SECOND
from workhorse.tables.schema import (
    MEMBER_CANCELLED,
    MEMBER_FAILED,
    MEMBER_OPEN,
    MEMBER_SUCCEEDED,
    RUN_ENDED,
    RUN_OPEN,
    const,
    jobs,
)

# --- Waiting


def become_due(sql: Dialect) -> Update:
    return _these(sql).values(_due())


def look_again(sql: Dialect) -> Update:
    """Keeps a due job *later* while its twin is unfinished, and sets the time of the next check.

    The longer it has waited, the rarer the checks: from 20 a second to one.
    """
    waited = sql.now - job.perform_at
    pause = case(
        (waited < const(SECOND), const(SECOND // 20)),
        (waited < const(10 * SECOND), const(SECOND // 4)),
        else_=const(SECOND),
    )
    return _these(sql).values(sort_key=sql.now + pause)


def look_now(sql: Dialect) -> Update:
    """Makes the next poll check a job that `look_again` has put off, because its twin has now ended."""
    return _these(sql).values(sort_key=job.perform_at)


def expire(sql: Dialect) -> Update:
    return _these(sql).values(_finished(sql, EXPIRED))


def park(sql: Dialect) -> Update:
    return _these(sql).values(phase=const(PARKED))


def take_slot_away(sql: Dialect) -> Update:
    return _these(sql).where(~still_in(READY, *HELD)).values(_cleared("slot_queue", "slot"))


def make_ready(sql: Dialect, slot: str) -> Update:
    """`slot` is "kept" if the job has one already. Else it gets slot 0 of a "serial" queue, or any of a "wide" one."""
    ready = _these(sql).where(still_in(PARKED)).values(phase=const(READY))
    if slot == "kept":
        return ready
    return ready.values(slot_queue=job.queue, slot=const(0) if slot == "serial" else job.id, has_failed=const(0))


# --- Running


def claim(sql: Dialect, has_commands: bool, chosen: ColumnElement[bool] | None = None) -> Update:
    """A worker claims only for a free slot, so the job counts as started from this commit on.

    A command is only *locked* until its guard process is up. If the worker dies before that, it has certainly not run.
    """
    phase, started_at = const(STARTED), sql.now
    if has_commands:
        is_command = sql.first_characters(job.name, len(COMMAND_PREFIX)) == const(COMMAND_PREFIX)
        phase, started_at = case((is_command, const(LOCKED)), else_=phase), case((~is_command, started_at))
    return (_these(sql) if chosen is None else update(jobs).where(chosen)).values(
        phase=phase,
        sort_key=number("worker"),
        owner=bindparam("label"),
        claim=job.claim + const(1),
        attempt=job.attempt + const(1),
        locked_at=sql.now,
        started_at=started_at,
        deadline=null(),
    )


def start(sql: Dialect) -> Update:
    return _fenced(sql).values(phase=const(STARTED), started_at=sql.now)


def put_back(sql: Dialect, is_misfit: bool) -> Update:
    """For an attempt whose code never ran, and which therefore does not count."""
    values = {**_due(), **_cleared("locked_at", "started_at", "owner"), "deadline": job.expires_at}
    values["attempt"] = job.attempt - const(1)
    if is_misfit:
        return _fenced(sql).values(**values, **_error(), lane=bindparam("new_lane", type_=job.lane.type))
    return _fenced(sql).where(still_in(LOCKED)).values(values)


# --- Ending an attempt


def succeed(sql: Dialect) -> Update:
    return _fenced(sql).values(_succeeded(sql))


def succeed_template(sql: Dialect) -> Update:
    """`succeed` for `str.format`, since a message of several statements takes no parameters."""
    id, fence = literal_column("{id:d}", job.id.type), literal_column("{claim:d}", job.claim.type)
    return update(jobs).where(job.id == id, _fence(fence)).values(_succeeded(sql))


def retry(sql: Dialect, count: int = 1) -> Update:
    waiting = _later(sql.now + _for_each(count, "pause", job.perform_at))
    return _fenced(sql).values(**waiting, **_error(count), has_failed=const(1), deadline=job.expires_at)


def snooze(sql: Dialect, count: int = 1) -> Update:
    """Like a retry, so that it keeps its slot in an ordered queue. But the attempt does not count."""
    return retry(sql, count).values(attempt=job.attempt - const(1))


def end(sql: Dialect, state: str, count: int = 1) -> Update:
    return _fenced(sql).values(**_finished(sql, state), **_error(count))


def parameters_for_each(values: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the parameters of a statement that takes a `count`, from each job's own values by its id."""
    parameters: dict[str, Any] = {"ids": list(values)}
    for n, (id, own) in enumerate(values.items()):
        parameters |= {f"{name}_{n}": value for name, value in {"id": id, **own}.items()} if n else own
    return parameters


# --- An operator's actions, on rows that it has locked


def end_by_operator(sql: Dialect, state: str) -> Update:
    return _these(sql).values(**_finished(sql, state), **(_error() if state == FAILED else {}))


def reset(sql: Dialect) -> Update:
    """A job that never ran keeps its time, if that is still ahead. One that did is due at once."""
    is_ahead = (job.attempt == const(0)) & (job.perform_at > sql.now)
    later, due = _later(job.perform_at), {**_due(), "perform_at": sql.now}
    deadline = case((job.expires_at > sql.now, job.expires_at))
    # The order matters, since MySQL lets an assignment see those before it.
    return _these(sql).ordered_values(
        *((name, case((is_ahead, later[name]), else_=due[name])) for name in ("phase", "sort_key", "perform_at")),
        ("attempt", const(0)),
        ("deadline", deadline),
        ("expires_at", deadline),
        ("run_status", case((job.schedule.is_not(None), const(RUN_OPEN)))),
        ("member_status", _if_member(MEMBER_OPEN)),
        *_cleared("locked_at", "started_at", "finished_at", "owner", "error_type", "error").items(),
    )


def wait_again(sql: Dialect, is_due: bool) -> Update:
    """Undoes the cancel of a waiting job. Unlike a reset, it keeps the job's times, error and used retries."""
    return _these(sql).values(
        **(_due() if is_due else _later(job.perform_at)),
        finished_at=null(),
        deadline=job.expires_at,
        run_status=case((job.schedule.is_not(None), const(RUN_OPEN))),
        member_status=_if_member(MEMBER_OPEN),
    )


def end_again(sql: Dialect, state: str) -> Update:
    """Undoes the cancel of one failed or expired job, which had ended at the time `ended`."""
    times = dict.fromkeys(("sort_key", "finished_at"), number("ended"))
    one = update(jobs).where(job.id == number("job_id"))
    return one.values(phase=const(state), **times, member_status=_if_member(MEMBER_FAILED))


def hold_queue_again(sql: Dialect, is_serial: bool) -> Update:
    return _these(sql).values(slot_queue=job.queue, slot=const(0) if is_serial else job.id)


def move(sql: Dialect, columns: tuple[str, ...], has_queue: bool) -> Update:
    """Gives waiting jobs other values in some of the columns name, lane, queue and priority."""
    values: dict[str, Any] = {name: bindparam(f"new_{name}", type_=job[name].type) for name in columns}
    if "queue" in columns:
        values["phase"] = case((still_in(LATER), const(LATER)), else_=const(PARKED if has_queue else READY))
        values |= _cleared("slot_queue", "slot")
    if "priority" in columns:
        values["sort_key"] = case((still_in(LATER), job.sort_key), else_=values["priority"])
    return _these(sql).values(values)


# --- Their parts


def _these(sql: Dialect) -> Update:
    return update(jobs).where(sql.among(job.id, "ids"))


def _fenced(sql: Dialect) -> Update:
    return _these(sql).where(_fence(number("fence")))


def _fence(claim_number: ColumnElement[int]) -> ColumnElement[bool]:
    return (job.claim == claim_number) & still_in(*HELD)


def _cleared(*columns: str) -> dict[str, Any]:
    return dict.fromkeys(columns, null())


def _error(count: int = 1) -> dict[str, Any]:
    return {"error_type": _for_each(count, "kind", job.error_type), "error": _for_each(count, "message", job.error)}


def _for_each(count: int, name: str, like: ColumnElement[Any]) -> ColumnElement[Any]:
    """A value of its own for each of so many jobs: the parameter `name` for the first, then `name_1` for job `id_1`."""
    first = bindparam(name, type_=like.type)
    others = [(job.id == number(f"id_{n}"), bindparam(f"{name}_{n}", type_=like.type)) for n in range(1, count)]
    return case(*others, else_=first) if others else first


def _due() -> dict[str, Any]:
    """A job of a named queue is parked until the queue is settled."""
    return {"phase": case((job.queue.is_(None), const(READY)), else_=const(PARKED)), "sort_key": job.priority}


def _later(moment: ColumnElement[int]) -> dict[str, Any]:
    return {"phase": const(LATER), "sort_key": moment, "perform_at": moment}


def _if_member(status: int) -> ColumnElement[int]:
    return case((job.member_status.is_not(None), const(status)))


def _succeeded(sql: Dialect) -> dict[str, Any]:
    return _finished(sql, SUCCEEDED) | _cleared("error_type", "error")


def _finished(sql: Dialect, state: str) -> dict[str, Any]:
    """The values for a job that ends.

    A failed job keeps its slot, which is how it blocks an ordered queue. In any other queue, the next settling takes
    the slot away.
    """
    return {
        "phase": const(state),
        "sort_key": sql.now,
        "finished_at": sql.now,
        "deadline": null(),
        # A schedule counts its ended runs and then clears this column. NULL stays, so that none is counted twice.
        "run_status": case((job.run_status.is_not(None), const(RUN_ENDED))),
        "member_status": _if_member(
            {SUCCEEDED: MEMBER_SUCCEEDED, CANCELLED: MEMBER_CANCELLED}.get(state, MEMBER_FAILED)
        ),
        **({"has_failed": const(1)} if state == FAILED else _cleared("slot_queue", "slot")),
    }
