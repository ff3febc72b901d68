"""Decides what becomes of each job that a dead worker held: who is to blame, and whose attempt counts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workhorse.core.liveness import deaths
from workhorse.core.liveness.deaths import Death
from workhorse.model.attempts import Claim, Failure
from workhorse.model.definitions import COMMAND_PREFIX
from workhorse.model.errors import JobCancelled, JobTimeout, WorkerLost
from workhorse.model.times import SECOND

_Key = tuple[int, int]  # A job's id and its claim number.


class Loss(NamedTuple):
    failure: Failure
    counts: bool = True  # Whether the attempt spends one of the job's retries.


def culprit_among(claims: Sequence[Claim], death: Death) -> Claim | None:
    """Returns the job that crashed the worker, if that is known.

    Async jobs share a thread, so one of them is known only by its function's name in that thread's stack.
    """
    found = [claim for claim in claims if claim.id == death.culprit]
    found = found or [claim for claim in claims if f" in {claim.name.rpartition('.')[2]}\n" in death.stack]
    return found[0] if len(found) == 1 else None


def judge(
    claims: Sequence[Claim], label: str, death: Death, given_up: Mapping[_Key, Failure], cancelled: set[_Key]
) -> dict[Claim, Loss]:
    """Returns what each of a dead worker's started jobs fails with.

    `given_up` has the failures that the worker itself has given to the jobs that would not stop.
    A job that is not to blame keeps its retries. One that has none is never run twice, so it fails in any case.
    """
    lost, culprit = f"worker lost: {label} {death.how}", culprit_among(claims, death)
    cause = culprit or next((claim for claim in claims if claim.id in death.overdue), None)

    def loss_of(claim: Claim) -> Loss:
        if claim.key in given_up:
            return Loss(given_up[claim.key])
        if claim.id in death.overdue:
            return Loss(_overdue(claim, claim.key in cancelled, f"its worker {label} {death.how}"))
        if claim is culprit:
            stack = f"Stack of the thread that crashed (most recent call first):\n{death.stack}"
            return Loss(_lost(deaths.of_culprit(lost), stack if death.stack else None))
        if cause:
            message = deaths.with_record(deaths.of_victim(lost, cause.id, cause.name), claim.loss)
            return Loss(_lost(message), counts=not claim.retries)
        if not death.is_crash or claim.name.startswith(COMMAND_PREFIX):
            return Loss(_lost(deaths.with_record(lost, claim.loss)))
        # The crash has no known culprit, so this job may be innocent. If it was on its last try and ran beside others,
        # it gets one more. That one runs in a process of its own, which shows whether it is to blame.
        is_spared = claim.retries and not claim.has_retries_left and claims[1:] and not deaths.is_suspect(claim.loss)
        return Loss(_lost(deaths.of_suspect(lost)), counts=not is_spared)

    return {claim: loss_of(claim) for claim in claims}


def error_of(failure: Failure) -> Exception:
    """Returns the error that `on_exception` gets. Each is a new one, since trackers drop an error they have seen."""
    kind = next((one for one in (JobTimeout, JobCancelled) if one.__name__ == failure.type), WorkerLost)
    return kind(failure.message.removeprefix(f"{failure.type}: "))


def _lost(message: str, stack: str | None = None) -> Failure:
    return Failure(WorkerLost.__name__, message, stack)


def _overdue(claim: Claim, is_cancelled: bool, ending: str) -> Failure:
    if is_cancelled or not claim.timeout:
        return Failure(JobCancelled.__name__, f"JobCancelled: the job was cancelled, and {ending}")
    message = f"JobTimeout: the job ran past its timeout of {claim.timeout / SECOND:g} s, and {ending}"
    return Failure(JobTimeout.__name__, message)
