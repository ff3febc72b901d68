"""How a worker's process ended, and what that means for the jobs that it held.

A lost job's error says what part the job had in it. The worker that claims the job next goes by that error, and so
does the list of problems, which is why the wording is kept in one place. In each function, `lost` is the start of
that error, which names the worker and how it ended.
"""

import msgspec

LOSSES = ("WorkerLost", "ProcessFailed")  # The types of error that say that a job's process has ended under it.

_CULPRIT = "this job crashed it"
_SUSPECT = "any of its jobs may be the cause"
_STILL_SUSPECT = "this job may have caused an earlier crash"
_CAUGHT = "this job has taken a worker down before"
CULPRIT_ENDINGS = (_CULPRIT, _CAUGHT)  # The error of a job that is known to crash workers ends with one of these.


class Death(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a supervisor has seen of its worker's end."""

    how: str  # Such as "was killed by SIGSEGV (Segmentation fault)".
    is_crash: bool = False  # Neither the worker nor its supervisor meant it to end.
    culprit: int | None = None  # The job whose thread crashed.
    stack: str = ""  # That thread's stack.
    overdue: tuple[int, ...] = ()  # It ended because these jobs did not stop at their timeout or cancel.


def of_culprit(lost: str) -> str:
    return f"{lost}; {_CULPRIT}"


def of_suspect(lost: str) -> str:
    return f"{lost}; {_SUSPECT}"


def of_victim(lost: str, culprit_id: int, culprit_name: str) -> str:
    return f"{lost}; this job is a victim of #{culprit_id} {culprit_name}"


def of_caught_suspect(lost: str) -> str:
    """For a suspect that was retried in a process of its own, and has crashed that too."""
    return f"{lost}; {_CAUGHT}"


def with_record(lost: str, earlier: str | None) -> str:
    """For a job that is not to blame this time. It keeps its part in an earlier crash, so that it still runs apart."""
    if not is_suspect(earlier):
        return lost
    return f"{lost}; {_CAUGHT if is_culprit(earlier) else _STILL_SUSPECT}"


def is_culprit(error: str | None) -> bool:
    return error is not None and error.endswith(CULPRIT_ENDINGS)


def is_suspect(error: str | None) -> bool:
    """Whether the job may crash a worker, or is known to."""
    return error is not None and error.endswith((_SUSPECT, _STILL_SUSPECT, _CULPRIT, _CAUGHT))
