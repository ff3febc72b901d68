"""What an attempt has sent and stored for the time after it: its retry, its next steps, and the states of tasks.

Celery's worker sends these one by one, so a kill in between loses or doubles a step. Here they are held back, and
written in the transaction that ends the attempt.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec

from workhorse.celery import state_rows
from workhorse.celery.messages import Message
from workhorse.core.enqueue import NewJob
from workhorse.db.connection import Connection
from workhorse.model.attempts import Claim
from workhorse.model.options import JobOptions
from workhorse.ops import job_actions

UNLOCK_CHORD = "celery.chord_unlock"


class Sent(msgspec.Struct, array_like=True):
    """A message, ready to be inserted."""

    name: str
    id: str
    arguments: str
    options: JobOptions

    @property
    def new_job(self) -> NewJob:
        return NewJob(self.name, self.options, [self.id])


class Ending(msgspec.Struct, omit_defaults=True):
    """It travels from the task's process to the worker as JSON."""

    result: str | None = None  # For the job's own row of results.
    states: dict[str, str] = {}  # By task id.
    steps: list[Sent] = []
    retry: Sent | None = None
    is_success: bool = False
    is_snooze: bool = False  # Its retry is no failure.

    def write(self, conn: Connection, claim: Claim) -> None:
        """The attempt's outcome is written by now, in the same transaction."""
        for task_id, stored in sorted(self.states.items()):
            state_rows.write(conn, "task", task_id, stored)
        for step in self.steps:
            if not state_rows.read(conn, "revoked", step.id):
                step.new_job.insert(conn, [step.arguments])
        if retry := self.retry:
            is_moved = retry.options.queue != claim.queue
            state_rows.rewrite_job(conn, claim.id, claim.name, retry.arguments, retry.options, is_moved=is_moved)
            if state_rows.read(conn, "revoked", retry.id):
                job_actions.apply(conn, "cancel", job_actions.lock(conn, [claim.id]), "revoke")


@dataclass
class Run:
    """A task while it runs."""

    claim: Claim
    message: Message
    ending: Ending = field(default_factory=Ending)
    is_over: bool = False  # A thread that the task has left behind may still see it.

    def __post_init__(self) -> None:
        # These are noted now, since Celery may take a step out of the chain before it sends it.
        self._linked = _names_and_ids(self.message.links) if any(self.message.links.values()) else set()

    def is_retried_by(self, other: Message) -> bool:
        own = self.message
        is_same = (other.id, other.name) == (own.id, own.name)
        return is_same and other.headers.get("retries", 0) > own.headers.get("retries", 0)

    def is_followed_by(self, other: Message) -> bool:
        """Whether Celery sends this message to go on after the task, as opposed to the task's own code."""
        own = self.message
        if own.name == UNLOCK_CHORD or other.id == own.id:
            return True
        if other.name in self._linked:
            return True
        # `self.replace` gives the task's id to the last step of what takes its place.
        return own.id in _names_and_ids(other.args if other.name == UNLOCK_CHORD else other.links)


running_task: ContextVar[Run | None] = ContextVar("workhorse_celery_task", default=None)


def current_run() -> Run | None:
    run = running_task.get()
    return None if run is None or run.is_over else run


def _names_and_ids(value: Any) -> set[str]:
    """Returns the task names and ids of all signatures in a value, however deep a canvas has nested them."""
    found, waiting = set[str](), [value]
    while waiting:
        if isinstance(one := waiting.pop(), dict):
            found.update(text for key in ("task", "task_id") if isinstance(text := one.get(key), str))
            waiting += one.values()
        elif isinstance(one, list | tuple):
            waiting += one
    return found | {UNLOCK_CHORD} if found & {"celery.chord", "celery.group"} else found
