"""One entry of the list of what is wrong."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from workhorse.model.filters import JobFilter
from workhorse.model.records import Job

Severity = Literal["critical", "warning", "notice"]
"""How urgent a problem is, from the most to the least."""

# Each kind with its severity, worst first. A stalled or dead worker turns critical if work waits for it.
SEVERITIES: dict[str, Severity] = {
    "unreachable": "critical",
    "disk_full": "critical",
    "read_only": "critical",
    "no_connections": "critical",
    "stuck": "critical",
    "write_lock": "critical",
    "deadlock": "critical",
    "blocked": "critical",
    "held": "critical",
    "not_polling": "critical",
    "boot_failed": "critical",
    "unserved": "critical",
    "standstill": "critical",
    "schedule_failing": "critical",
    "schedule_hung": "critical",
    "schedule_late": "critical",
    "schedule_ahead": "critical",
    "schedule_silent": "critical",
    "schedule_damaged": "critical",
    "no_worker": "critical",
    "alert_failing": "critical",
    "heartbeat_failing": "warning",
    "lock_wait": "warning",
    "backlog": "warning",
    "batch_held": "warning",
    "crash": "warning",
    "retrying": "warning",
    "failures": "warning",
    "expiries": "warning",
    "worker_stalled": "warning",
    "worker_dead": "warning",
    "locked_long": "warning",
    "overrunning": "warning",
    "running_long": "warning",
    "abandoned": "warning",
    "slowdown": "warning",
    "old_transaction": "warning",
    "schedule_missed": "warning",
    "schedule_cancelled": "warning",
    "schedule_conflict": "warning",
    "queue_paused": "notice",
    "name_paused": "notice",
    "schedule_paused": "notice",
    "schedule_removed": "notice",
    "notifier_down": "notice",
    "no_cleanup": "notice",
}


class Problem(msgspec.Struct, frozen=True, kw_only=True):
    """Something that is wrong, with its cause and its remedy."""

    kind: str
    """Which kind it is. The runbook has an entry of this name."""
    severity: Severity
    """How urgent it is."""
    key: str
    """A text that stays the same for as long as the problem lasts."""
    summary: str
    """What is wrong, in one line."""
    cause: str
    """Why it is so."""
    remedy: str
    """What to do about it."""
    since: datetime | None = None
    """When it began, if that is known."""
    ended: bool = False
    """True in the alert that announces its end."""
    job: Job | None = None
    """The job that it is about, or the latest of `jobs`."""
    jobs: JobFilter | None = None
    """A filter for all the jobs that it is about."""
    count: int | None = None
    """How many there are of what it is about."""
    queue: str | None = None
    """The queue that it is about."""
    schedule: str | None = None
    """The key of the schedule that it is about."""
    worker_id: int | None = None
    """The id of the worker that it is about."""
    name: str | None = None
    """The job name that it is about."""
    batch: int | None = None
    """The id of the batch that it is about."""
    details: tuple[str, ...] = ()
    """Further lines of its cause, such as the line of code that a job is at."""
    console_remedy: str = ""
    """The remedy by the console's keys, each in backticks. It is empty where the console has no key for it."""

    @classmethod
    def of(cls, kind: str, subject: object, summary: str, cause: str, remedy: str, **details: Any) -> "Problem":
        """Returns a problem of this kind. `subject` tells it from the others of that kind."""
        if details.get("count") is not None:
            details["count"] = int(details["count"])  # A `Count` cannot be written as JSON.
        details.update(summary=summary, cause=cause, remedy=remedy)
        return cls(kind=kind, severity=SEVERITIES[kind], key=f"{kind}:{subject}", **details)

    @property
    def rank(self) -> int:
        return list(SEVERITIES).index(self.kind if self.severity == SEVERITIES[self.kind] else "unserved")
