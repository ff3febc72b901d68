"""Writes how attempts ended. The statements are in transitions.py."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from sqlalchemy import select

from workhorse.core import attempt_rows, misfits, transitions
from workhorse.core.expressions import job
from workhorse.db.connection import Connection, batches
from workhorse.db.dialects.base import Dialect
from workhorse.limits import steering
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.retries import back_off
from workhorse.model.states import CANCELLED, FAILED, HELD, SNOOZED, SUCCEEDED, WAITING, WAITS_AGAIN
from workhorse.model.times import SECOND
from workhorse.results import result_rows

RETRYING = "retrying"
REFUSED = "refused"
_ENDS_PER_STATEMENT = 10

# What became of each attempt, by job id and claim number: a state, RETRYING or REFUSED. A plain success has no entry.
Verdicts = dict[tuple[int, int], str]
# The outcomes that are to be written to the attempts table, by the same key.
_Endings = dict[tuple[int, int], Outcome]
# The claim number and the phase of jobs, by id.
_Rows = dict[int, tuple[int, str]]


def start(conn: Connection, claim: Claim) -> bool:
    """Moves a locked job to started. Returns False if the claim is gone."""
    return conn.run(transitions.start, ids=[claim.id], fence=claim.number) == 1


def succeed_alone(conn: Connection, claim: Claim) -> bool:
    """Writes a success inside the job's own transaction. Returns False if the claim is gone."""
    return conn.run(transitions.succeed, ids=[claim.id], fence=claim.number) == 1


def succeed_and_commit(conn: Connection, claim: Claim) -> bool:
    """Like `succeed_alone`, with the COMMIT in the same message.

    A host that froze between two messages would keep the job's row locked, and no worker could take the job back.
    """
    update = conn.text_of(transitions.succeed_template).format(id=claim.id, claim=claim.number)
    return conn.sql.update_and_commit(conn.raw, update)


def record(conn: Connection, outcomes: Sequence[Outcome], retry_delay: float) -> Verdicts:
    """Writes the outcomes. The caller settles their queues."""
    verdicts: Verdicts = {}
    by_fence: dict[int, list[Claim]] = defaultdict(list)
    noted, others = [], []
    for outcome in outcomes:
        if outcome.state != SUCCEEDED or outcome.sequel:
            others.append(outcome)
            continue
        if outcome.notes:
            noted.append(outcome)
        if not outcome.committed:
            by_fence[outcome.claim.number].append(outcome.claim)
    for fence, claims in by_fence.items():
        for batch in batches(claims):
            if conn.run(transitions.succeed, ids=[claim.id for claim in batch], fence=fence) < len(batch):
                verdicts |= _refusals(batch, _lock(conn, batch))
    endings = {one.claim.key: one for one in noted if not one.committed and one.claim.key not in verdicts}
    for some in batches([one for one in noted if one.committed]):
        endings |= _add_notes_to_committed(conn, some)
    for some in batches(others):
        their_verdicts, their_endings = _end_others(conn, some, retry_delay)
        verdicts |= their_verdicts
        endings |= their_endings
    if returned := [(claim, result) for claim, result in results_of(outcomes) if verdicts.get(claim.key) != REFUSED]:
        result_rows.write(conn, returned)
    if endings:
        attempt_rows.write_endings(conn, endings.values())
    return verdicts


def _add_notes_to_committed(conn: Connection, outcomes: Sequence[Outcome]) -> _Endings:
    """For jobs that have committed their own success, and whose logs and progress are still to be written.

    An operator may have reset or deleted such a job since. Returns the endings of the others.
    """
    rows = _lock(conn, [one.claim for one in outcomes])
    endings: _Endings = {}
    for one in outcomes:
        if rows.get(one.claim.id) == (one.claim.number, SUCCEEDED):
            endings[one.claim.key] = one
        elif one.claim.id in rows and one.notes:
            # The job was reset after its success. The reset has made the attempt's row, so only the notes are missing.
            attempt_rows.add_last_notes(conn, one.claim, one.notes)
    return endings


def results_of(outcomes: Sequence[Outcome]) -> list[tuple[Claim, str]]:
    """The results that no job's own transaction has written."""
    return [(one.claim, one.result) for one in outcomes if one.result is not None and not one.committed]


def verify(conn: Connection, claims: Sequence[Claim]) -> Verdicts:
    """For claims that are no longer held: returns REFUSED for each, unless its success is on record.

    That may come from the job's own commit, or from an exchange whose reply was lost.
    """
    return _refusals(claims, _read(conn, "read", [claim.id for claim in claims]))


def _refusals(claims: Sequence[Claim], rows: _Rows) -> Verdicts:
    return {claim.key: REFUSED for claim in claims if rows.get(claim.id) != (claim.number, SUCCEEDED)}


def _rows(sql: Dialect, how: str) -> Any:
    query = select(job.id, job.claim, job.phase).where(sql.among(job.id, "ids"))
    return query if how == "read" else query.with_for_update(skip_locked=how == "lock if free")


def _read(conn: Connection, how: Literal["read", "lock", "lock if free"], ids: Sequence[int]) -> _Rows:
    return {id: (claim, phase) for part in batches(ids) for id, claim, phase in conn.rows((_rows, how), ids=part)}


def _lock(conn: Connection, claims: Sequence[Claim]) -> _Rows:
    """Locks the claims' jobs, and returns the claim number and phase of each.

    A job that was reset is waiting again, and an application's transaction may keep a waiting job locked for long. Such
    a row is only read: the claim on it is gone, so nothing will be written to it.
    """
    rows = _read(conn, "lock if free", [claim.id for claim in claims])
    busy = _read(conn, "read", [claim.id for claim in claims if claim.id not in rows])
    rows |= {id: row for id, row in busy.items() if row[1] in WAITING}
    return rows | _read(conn, "lock", [id for id in busy if id not in rows])


def _end_others(conn: Connection, outcomes: Sequence[Outcome], retry_delay: float) -> tuple[Verdicts, _Endings]:
    rows = _lock(conn, [outcome.claim for outcome in outcomes])
    cancelled = attempt_rows.cancel_requests(
        conn, [outcome.claim.id for outcome in outcomes if outcome.state != WAITS_AGAIN]
    )
    verdicts: Verdicts = {}
    endings: _Endings = {}
    held, sequels = [], []
    for outcome in outcomes:
        claim, failure, state = outcome.claim, outcome.failure, outcome.state
        row_claim, phase = rows.get(claim.id, (None, None))
        if row_claim != claim.number or phase not in (*HELD, SUCCEEDED):
            verdicts[claim.key] = _earlier_verdict(conn, outcome, is_latest=row_claim == claim.number)
            continue
        if phase == SUCCEEDED:
            # The job's own commit of its success went through, but the reply was lost, so the attempt raised an error.
            state, failure = SUCCEEDED, None
        else:
            state = CANCELLED if claim.key in cancelled else state
            verdicts[claim.key] = _verdict(outcome, state)
            held.append(outcome)
            if outcome.sequel and state == outcome.state:
                sequels.append(outcome.sequel)
        if state != WAITS_AGAIN:
            endings[claim.key] = msgspec.structs.replace(outcome, state=state, failure=failure)
    _end(conn, held, verdicts, retry_delay)
    for sequel in sequels:
        sequel.write(conn)
    return verdicts, endings


def _end(conn: Connection, outcomes: Sequence[Outcome], verdicts: Verdicts, retry_delay: float) -> None:
    """Gives the jobs the phases of their verdicts. Those that end alike share a statement."""
    alike: dict[tuple[int, Any], dict[int, dict[str, Any]]] = defaultdict(dict)
    for outcome in outcomes:
        claim, failure, verdict = outcome.claim, outcome.failure, verdicts[outcome.claim.key]
        own: dict[str, Any] = {"kind": failure and failure.type, "message": failure and failure.message}
        if verdict == WAITS_AGAIN:
            misfit = {**own, "new_lane": misfits.lane_for(claim)} if failure else {}
            conn.run((transitions.put_back, bool(misfit)), ids=[claim.id], fence=claim.number, **misfit)
        elif verdict in (RETRYING, SNOOZED):
            is_usual = verdict == RETRYING and outcome.pause is None
            own["pause"] = round((back_off(claim.attempt, retry_delay) if is_usual else outcome.pause or 0) * SECOND)
            transition = transitions.retry if verdict == RETRYING and outcome.counts else transitions.snooze
            alike[claim.number, (transition,)][claim.id] = own
        else:
            alike[claim.number, (transitions.end, verdict)][claim.id] = own
    for (fence, transition), values in alike.items():
        for ids in batches(list(values), _ENDS_PER_STATEMENT):
            parameters = transitions.parameters_for_each({id: values[id] for id in ids})
            statement: Any = (*transition, len(ids))
            conn.run(statement, fence=fence, **parameters)
    for outcome in outcomes:
        if outcome.holds_lane and verdicts[outcome.claim.key] == SNOOZED:
            steering.snooze(conn, outcome.claim, outcome.pause or 0)


def _verdict(outcome: Outcome, state: str) -> str:
    has_try_left = outcome.claim.has_retries_left or not outcome.counts
    return RETRYING if state == FAILED and outcome.may_retry and has_try_left else state


def _earlier_verdict(conn: Connection, outcome: Outcome, *, is_latest: bool) -> str:
    """The verdict for a job that this claim no longer holds.

    Either the job was taken away, or an earlier exchange wrote this very outcome and its reply was lost. The attempt's
    row tells which.
    """
    state, error = attempt_rows.ending(conn, outcome.claim)
    if state is None and is_latest and outcome.state == SNOOZED:
        # Every other outcome leaves a row in the attempts table, so no row means that this snooze was written.
        return SNOOZED
    is_ours = state is not None and outcome.failure is not None and error == outcome.failure.message
    return _verdict(outcome, str(state)) if is_ours else REFUSED
