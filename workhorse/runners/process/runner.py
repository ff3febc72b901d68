"""The worker's side of an attempt that a child performs. A thread of the worker follows it to its end."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import astuple

from workhorse.core.attempt.attempt import Attempt, GuestDefinition, NeverBegan
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.stopper import SUSPENDED_NAP
from workhorse.model.attempts import Failure, Outcome
from workhorse.model.errors import JobTimeout, ProcessFailed, Refused
from workhorse.model.retries import SNOOZE
from workhorse.model.states import SNOOZED
from workhorse.model.text import storable
from workhorse.runners.process import errors, records
from workhorse.runners.process.child import Child
from workhorse.runners.process.pool import CodeChanged, Pool
from workhorse.runners.programs.guard import GRACE, hurried_grace

log = logging.getLogger("workhorse.worker")

# This variable holds the id of a child while it imports the application.
IMPORTING = "WORKHORSE_IMPORTING"
_WAIT_FOR_NEW_WORKER = 5.0  # Seconds


def is_child_starting() -> bool:
    """Whether this process is a worker's child that is importing the application."""
    return os.environ.get(IMPORTING) == str(os.getpid())


def refuse_worker_in_child() -> None:
    """Raises in a child whose import would start a worker, which would then start children of its own."""
    if is_child_starting():
        raise Refused('a worker starts when its module is imported; put that under `if __name__ == "__main__":`')


class ProcessRunner:
    def __init__(self, context: Context, presence: Callable[[], int | None]) -> None:
        self._context, self._presence = context, presence
        self._making = threading.Lock()
        # A new pool takes checksums of the source files, to notice later changes. So it is made now if any job needs
        # it, while the files still match the code that was imported.
        is_needed = any(job.in_process for job in context.registry.jobs.copy().values())
        self._pool = Pool(context, presence) if is_needed else None

    def run(self, attempt: Attempt) -> Outcome:
        with self._making:
            pool = self._pool = self._pool or Pool(self._context, self._presence)
        try:
            return run_in_child(attempt, pool, self._presence)
        except CodeChanged as change:
            return self._leave_to_new_worker(attempt, change)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _leave_to_new_worker(self, attempt: Attempt, change: CodeChanged) -> Outcome:
        if not self._context.has_old_code:
            self._context.has_old_code = True
            log.error("jobs with process=True wait for this worker's restart: %s", change)
            self._context.callbacks.engine_error(change.with_traceback(None))
        failure = Failure(SNOOZE, storable(f"it waits for a restarted worker: {change}", 900))
        return Outcome(attempt.claim, SNOOZED, failure, pause=_WAIT_FOR_NEW_WORKER)


def run_in_child(attempt: Attempt, pool: Pool, presence: Callable[[], int | None]) -> Outcome:
    # Starting a child must not count towards the timeout. This holds the timeout off until the child says "began".
    attempt.stopper.suspended_for = math.inf
    # Having an interrupt marks the job as one that can be ended, so it never counts as abandoned. It need do nothing,
    # since this thread checks for a stop itself, in `_steer`.
    attempt.stopper.interrupt = lambda: None
    try:
        if attempt.claim.is_late:
            attempt.context.callbacks.check_lateness(attempt.id)
        while True:
            child = pool.take(partial(_raise_if_unwanted, attempt))
            if outcome := _Visit(attempt, child, pool, presence).run():
                return outcome
    finally:
        attempt.stopper.interrupt = attempt.read_stack = None


def _raise_if_unwanted(attempt: Attempt) -> None:
    if attempt.stopper.reason is None:
        return
    # The job's own timeout has not started yet, so a `JobTimeout` here comes from `shutdown_timeout`. The job is not to
    # blame for that, and goes back to waiting.
    is_shutdown = isinstance(attempt.stopper.reason, JobTimeout) and attempt.context.stopping.is_set()
    raise NeverBegan if is_shutdown else attempt.stopper.reason


class _Visit:
    """One attempt in one child."""

    def __init__(self, attempt: Attempt, child: Child, pool: Pool, presence: Callable[[], int | None]) -> None:
        self._attempt, self._child, self._pool, self._presence = attempt, child, pool, presence
        self._context = attempt.context
        self._had_presence = presence() is not None
        self._has_begun = self._has_told_of_stop = self._knows_of_stopping = self._may_reuse = False

    def run(self) -> Outcome | None:
        """Returns None if the child turns out to have died while it was idle."""
        attempt, child = self._attempt, self._child
        try:
            outcome = self._follow()
        finally:
            attempt.read_stack = None
            was_idle = bool(child.idle_since)
            if self._may_reuse and not child.uses_more_than(self._context.settings.max_worker_memory_mb):
                self._pool.give_back(child)
            else:
                # The child may have left a transaction open. We wait for its end before the outcome is written, so that
                # its locks are free by then.
                child.close()
        if outcome or (was_idle and not self._has_begun):
            return outcome
        raise attempt.stopper.reason or ProcessFailed(f"the job's process {child.cause_of_death()}")

    def _follow(self) -> Outcome | None:
        attempt, child = self._attempt, self._child
        if attempt.name not in child.jobs:
            raise ProcessFailed("the job's process does not have this job: importing its module must declare it")
        while attempt.stopper.is_suspended:
            time.sleep(SUSPENDED_NAP)
        _raise_if_unwanted(attempt)
        claim = [value.decode() if isinstance(value, bytes) else value for value in astuple(attempt.claim)]
        self._steer()
        child.line.say("job", claim)
        while (message := child.receive()) is not None:
            if message and (outcome := self._hear(message)):
                return outcome
            self._steer()
        if dump := child.take_dump():
            attempt.notebook.add_to_log(storable(dump))
        return None

    def _hear(self, message: list[Any]) -> Outcome | None:
        attempt = self._attempt
        match message:
            case ["began"]:
                self._has_begun, attempt.read_stack = True, self._child.read_stack
                attempt.child_pid = self._child.pid
                attempt.stopper.suspended_for = time.monotonic() - attempt.began_at
            case ["record", parts]:
                records.replay(parts, attempt)
            case ["log", text]:
                attempt.notebook.add_to_log(text)
            case ["progress", done, total]:
                attempt.notebook.note(progress_done=done, progress_total=total)
            case ["announce"]:
                self._context.hub.announce()
            case ["error", parts]:
                self._context.callbacks.report([attempt.id], errors.rebuild(parts))
            case ["stack", frames]:
                self._child.stacks.put([tuple(frame) for frame in frames])
            case ["ended", fields, error, is_clean]:
                attempt.has_child_tidied = is_clean and attempt.stopper.reason is None
                self._child.jobs_done += 1
                most = attempt.definition.jobs_per_child if isinstance(attempt.definition, GuestDefinition) else None
                self._may_reuse = attempt.has_child_tidied and self._child.jobs_done < (most or math.inf)
                self._child.guard.set_suspended(False)
                if error:
                    attempt.has_failed, attempt.error = True, errors.rebuild(error)
                failure = fields["failure"] and Failure(**fields["failure"])
                return Outcome(**fields | {"claim": attempt.claim, "failure": failure, "notes": attempt.notes()})
        return None

    def _steer(self) -> None:
        attempt, child = self._attempt, self._child
        if not self._knows_of_stopping and self._context.stopping.is_set():
            self._knows_of_stopping = True
            child.line.say("stopping")
        if (reason := attempt.stopper.reason) is None:
            return child.guard.set_suspended(attempt.stopper.suspended_at is not None)
        if self._has_begun and not self._has_told_of_stop:
            self._has_told_of_stop = True
            # The successor of a suspended job may be running already, so this one must not wake up.
            child.guard.channel.send(0 if attempt.stopper.lost_at and attempt.stopper.suspended_at else GRACE)
            child.line.say("stop", type(reason).__name__, str(reason))
        if not self._has_begun:
            # A child that has not begun the job cannot be told to stop it, so the guard ends the child after the grace.
            child.guard.channel.send(GRACE)
        if self._had_presence and self._presence() is None:  # Another worker may soon take the job over.
            self._had_presence = False
            child.guard.channel.send(hurried_grace(self._context.settings.dead_after))
