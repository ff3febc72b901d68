"""One attempt at a job, from its claim to its outcome. The job's own code sees it through current_job.py."""

import asyncio
import contextlib
import inspect
import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from workhorse.arguments.codec import ArgumentsDoNotFit
from workhorse.core.attempt import forked, leftovers, portal
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.notebook import Notebook
from workhorse.core.attempt.stopper import Stopper
from workhorse.model.attempts import Claim, Failure, Notes, Outcome
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import ClaimLost, InvalidInput, JobCancelled, Refused, WorkerLost, WorkhorseError
from workhorse.model.retries import SNOOZE, Fail, Retry, Snooze, signal_in
from workhorse.model.states import CANCELLED, FAILED, SNOOZED, SUCCEEDED, WAITS_AGAIN
from workhorse.model.text import MAX_NAME, Secrets, counted, storable
from workhorse.model.times import optional_seconds, seconds
from workhorse.tables.store import Store
from workhorse.transactions.destinations import Destination
from workhorse.transactions.foreign import ForeignJobTransaction, ForeignTransactions
from workhorse.transactions.job_transaction import InJob, JobTransaction
from workhorse.transactions.plain_session import PlainSession
from workhorse.transactions.transaction import Transaction

if TYPE_CHECKING:
    from sqlalchemy import PoolProxiedConnection
    from sqlalchemy.orm import Session

log = logging.getLogger("workhorse.worker")

running: ContextVar["Attempt | None"] = ContextVar("workhorse_job", default=None)
# Once a job's code has ended, only the engine may use its transaction, and no task or thread that the job has left
# behind. This is true in the context in which the engine commits or closes it.
_is_ending: ContextVar[bool] = ContextVar("workhorse_ending", default=False)
_making_lock = threading.Lock()
# A forked child is outside the job: it must not write on its parent's connection.
os.register_at_fork(after_in_child=lambda: running.set(None))


class NeverBegan(Exception):
    """The job's code has not run, so the job goes back to waiting."""


class GuestDefinition(JobDefinition):
    """A job of another library, such as Celery, which has rules of its own for how an attempt begins and ends."""

    jobs_per_child: int | None = None  # A child process is replaced after so many.

    def admit(self, claim: Claim) -> Claim:
        """Returns the claim that the attempt goes by. It runs in the worker, and must not raise."""
        return claim

    def conclude(self, attempt: "Attempt", outcome: Outcome) -> Outcome:
        """Returns the outcome to write. It runs in the worker, also when the job's process has died."""
        return outcome

    def stop_error(self, reason: JobCancelled) -> BaseException:
        """Returns what a stop raises in the job's code, in a child process."""
        return reason


class Attempt:
    # Most attempts never change these. As class attributes, they cost nothing when an attempt is made.
    outcome: Outcome | None = None
    duration = 0.0
    has_failed = False
    error: BaseException | None = None  # What it failed with, for the log and for `on_exception`.
    coroutine: Awaitable[Any] | None = None  # It is set while an async job runs.
    # It is set while the job runs in another process. It returns (file, line, function), the innermost frame last.
    read_stack: Callable[[], list[tuple[str, int, str]]] | None = None
    child_pid: int | None = None  # The pid of that process.
    # The connections that the job took from any SQLAlchemy pool, so that we can tell if it leaves one open.
    connections: Sequence["weakref.ref[PoolProxiedConnection]"] = ()
    foreign_connections: Sequence[Callable[[], object]] = ()  # Each returns a driver's connection of Django's, or None.
    runner: Callable[["Attempt"], Outcome] | None = None  # It replaces the usual runner, as for a suspect.
    remarks: str | None = None  # What a guest's code leaves for `GuestDefinition.conclude`, by way of the outcome.
    has_child_tidied = False  # Whether it ran in a child that has cleaned up, so the worker need not collect garbage.
    can_be_interrupted = False
    _has_code_ended = _has_committed = False
    _result: str | None = None
    _stopper: Stopper | None = None
    _notebook: Notebook | None = None
    _transaction: Transaction | None = None
    _lock: "threading.Lock | None" = None  # It exists once the job has used its transaction.

    blocking = staticmethod(portal.blocking)

    def __init__(self, claim: Claim, context: Context, began_at: float) -> None:
        self.claim = claim
        self.context = context
        self.began_at = began_at
        self.definition = context.registry.jobs.get(claim.name)  # None for a command.

    # Most attempts are neither stopped nor note anything, so these two are made at their first use. Several threads may
    # get there at once, and `setdefault` gives them all the same one.

    @property
    def stopper(self) -> Stopper:
        return self._stopper or vars(self).setdefault("_stopper", Stopper())

    @property
    def notebook(self) -> Notebook:
        return self._notebook or vars(self).setdefault("_notebook", Notebook())

    @property
    def id(self) -> int:
        return self.claim.id

    @property
    def name(self) -> str:
        return self.claim.name

    @property
    def runs_apart(self) -> bool:
        """Whether its code runs in another process."""
        return self.definition is None or self.definition.in_process or self.runner is not None

    def notes(self) -> Notes | None:
        return self.notebook.read(self.secrets) if self.notebook.has_log else self.notebook.notes

    @cached_property
    def secrets(self) -> Secrets:
        """What must be masked in its error and its log. They are looked for only when it fails or logs."""
        command = self.context.registry.commands.get(self.name)
        values: list[object] = [command.env] if command else []
        for stored in filter(None, (self.claim.arguments, self.claim.meta)):
            with contextlib.suppress(ValueError, RecursionError):  # The row may have been changed by hand.
                values.append(json.loads(stored))
        return Secrets(values, self.context.store.password)

    # --- Performing

    def perform(self, run: Callable[["Attempt"], None]) -> None:
        """Calls `run`, which runs the job's code, then commits and sets `outcome`. It never raises."""
        running.set(self)
        if guest := self._guest():
            self.claim = guest.admit(self.claim)
        try:
            if self.context.registry.around_job and self.definition and (enclose := self.context.enclose):
                foreign = self.definition.is_atomic and self.context.foreign
                work = self._atomic_work(foreign) if foreign else self._run_and_commit
                enclose(self, partial(work, run), self._report_if_late)
            else:
                self._run_and_commit(run)
            notes = self.notes() if self._notebook else None
            outcome = Outcome(self.claim, SUCCEEDED, None, notes, self._has_committed, self._result)
        except NeverBegan:
            outcome = Outcome(self.claim, WAITS_AGAIN)
        except ArgumentsDoNotFit as error:
            outcome = Outcome(self.claim, WAITS_AGAIN, Failure.of(error, self.secrets))
        except BaseException as error:  # Even sys.exit() only fails the job, and must not end the worker's thread.
            outcome = self._fail(error)
        if self._lock:
            self._close()
        self.duration = time.monotonic() - self.began_at
        if self.remarks:
            outcome.remarks = self.remarks
        self.outcome = self._concluded(guest, outcome) if guest else outcome

    def delegate(self, run: Callable[["Attempt"], Outcome]) -> None:
        """Like `perform`, where `run` has another process perform the attempt."""
        if guest := self._guest():
            self.claim = guest.admit(self.claim)
        try:
            outcome = run(self)
        except NeverBegan:
            outcome = Outcome(self.claim, WAITS_AGAIN)
        except BaseException as error:
            outcome = self._fail(error)
        self.duration = time.monotonic() - self.began_at
        self.outcome = self._concluded(guest, outcome) if guest else outcome

    def _guest(self) -> GuestDefinition | None:
        return self.definition if isinstance(self.definition, GuestDefinition) else None

    def _concluded(self, guest: GuestDefinition, outcome: Outcome) -> Outcome:
        try:
            return guest.conclude(self, outcome)
        except BaseException:  # It calls the application's handlers, and no error of theirs may cost the outcome.
            log.exception("a handler of the end of job %s raised", self.id)
            return outcome

    def _run_and_commit(self, run: Callable[["Attempt"], None]) -> None:
        try:
            run(self)
        finally:
            self._has_code_ended = True
            if self._stopper and self._stopper.given_up_with:
                # The watchdog has given the job up and ended its transaction. So it fails with its timeout or cancel,
                # even if its code has returned since.
                self.stopper.raise_if_stopped()
        if self._lock:
            try:
                self._end_transaction(self._commit)
            except BaseException as error:
                if not self._report_if_late(error):
                    raise

    def _atomic_work(self, foreign: ForeignTransactions) -> Callable[[Callable[["Attempt"], None]], None]:
        """Returns what runs an atomic job of Django's.

        Django's connection comes from an `around_job` hook. So the transaction must begin and end inside the hooks.
        """
        transaction = ForeignJobTransaction(foreign, self.raise_if_cancelled, label=self._label)
        self._lock, self._transaction = threading.Lock(), transaction

        def work(run: Callable[["Attempt"], None]) -> None:
            try:
                self.stopper.raise_if_cut_off()
                transaction.call(transaction.begin)
                self._run_and_commit(run)
            finally:
                self._close()

        return work

    def _report_if_late(self, error: BaseException) -> bool:
        """Reports an error that came after the commit, and so can no longer fail the job. Returns whether it did."""
        if self._has_committed:
            log.error("a hook of job %s raised after its commit", self.id, exc_info=error)
            self.context.callbacks.report([self.id], leftovers.without_variables(error, keep_outline=True))
        return self._has_committed

    def call(self) -> Awaitable[Any] | None:
        """Calls the job's function. Returns what is still to be awaited, if anything."""
        assert self.definition
        if self.claim.max_lateness is not None and self.claim.is_late:
            self.blocking(lambda: self.context.callbacks.check_lateness(self.id))
        result = forked.call_in_parent(self.definition.call, self.claim.arguments)
        if result is not None and inspect.isawaitable(result):
            return result
        self.keep_result(result)
        return None

    def keep_result(self, value: object) -> None:
        if self.definition and self.definition.has_result:
            self._result = self.definition.encode_result(value)

    def _fail(self, error: BaseException) -> Outcome:
        """Returns the outcome for an error. It never raises, although reading an error runs its class's own code."""
        self._has_code_ended = self.has_failed = True
        try:
            return self._outcome_of(error)
        except BaseException as fault:
            name = storable(type(error).__name__, MAX_NAME)
            failure = Failure(name, f"{name} (handling it raised {type(fault).__name__:.100})")
            self.error = WorkhorseError(failure.message)
            with contextlib.suppress(BaseException):
                log.error("job %s raised %s, and handling that failed", self.id, name, exc_info=fault)
            return Outcome(self.claim, FAILED, failure)

    def _outcome_of(self, error: BaseException) -> Outcome:
        reason, error = self.stopper.reason, signal_in(error)
        if reason is not None and isinstance(error, asyncio.CancelledError):
            error = reason.with_traceback(error.__traceback__)
        if (transaction := self._transaction) and transaction.enqueued and not transaction.has_committed:
            self.notebook.add_to_log(f"the attempt has failed: {counted(transaction.enqueued, 'enqueue')} discarded\n")
        remark = " (but the job has retries=0)" if isinstance(error, Retry) and not self.claim.retries else ""
        outcome = Outcome(self.claim, self._state_after(error), Failure.of(error, self.secrets, remark))
        if error is reason and self.stopper.given_up_with:
            outcome.failure = self.stopper.given_up_with
        if isinstance(error, Snooze):
            outcome.failure = Failure(SNOOZE, Snooze.__str__(error))
            outcome.pause, outcome.holds_lane = seconds(error.after, "Snooze's duration"), bool(error.queue)
        elif self.will_retry(error):
            outcome.pause = self._pause_after(error)
        else:
            outcome.may_retry = False
        outcome.notes = self.notes()
        self.error = leftovers.without_variables(error, keep_outline=not isinstance(error, Snooze))
        if reason is not None and reason is not error:
            leftovers.without_variables(reason, keep_outline=False)
        return outcome

    def _state_after(self, error: BaseException) -> str:
        if type(self.stopper.reason or error) is JobCancelled:
            return CANCELLED
        return SNOOZED if isinstance(error, Snooze) else FAILED

    def will_retry(self, error: BaseException) -> bool:
        """Whether the job runs again if this attempt ends with this error."""
        error = signal_in(error)
        if isinstance(error, NeverBegan | ArgumentsDoNotFit):
            return True
        if (state := self._state_after(error)) != FAILED:
            return state == SNOOZED
        # What a job raises after its timeout is most likely caused by the timeout. So it is retried like a timeout,
        # whatever `retry_on` says about the error.
        is_timeout = self.stopper.reason is not None and not isinstance(error, Fail)
        is_allowed = is_timeout or isinstance(error, WorkerLost) or not self.definition
        is_allowed = is_allowed or bool(self.definition and self.definition.retry_rule.allows(error))
        return is_allowed and self.claim.has_retries_left

    def _pause_after(self, error: BaseException) -> float | None:
        try:
            pause = self.definition.retry_rule.pause(self.claim.attempt, error) if self.definition else None
            return optional_seconds(pause, "the pause before a retry")  # A subclass of Retry may hold anything.
        except BaseException:  # Even an exit must not leave the attempt without an outcome.
            log.exception("the retry_delay of job %s raised, so the worker's applies", self.id)
            return None

    @property
    def leaves_garbage(self) -> bool:
        """Whether what the job made must be collected before its outcome is written, as it may hold locks."""
        if self.has_child_tidied:
            return False
        return self.has_failed or (bool(self.connections) and any(map(leftovers.is_open, self.connections)))

    # --- Its transaction

    @property
    def session(self) -> "Session":
        if self._transaction and self._transaction.session:
            return self._transaction.session
        with self.own_transaction() as transaction:
            return transaction.open_session()

    def destination(self, usual: Destination) -> Destination:
        """Returns where an enqueue made here goes, that would go to `usual` outside a job."""
        transaction = self._transaction
        is_open = self._is_transactional and not (self.outcome or self._is_left_behind)
        if not is_open or (transaction and not transaction.takes_enqueues) or not usual.gives_way_to(transaction):
            return usual
        return InJob(self, usual) if usual.store.sql.identity == self.context.store.sql.identity else usual

    def holds_key(self, store: Store, name: str, unique_key: str | None) -> bool:
        """Whether this is its own unique key, which it may hand over to a successor."""
        is_same = unique_key is not None and (name, unique_key) == (self.claim.name, self.claim.unique_key)
        return is_same and store.sql.identity == self.context.store.sql.identity

    def check_separate_enqueue(self, store: Store) -> None:
        """Refuses an enqueue that commits by itself where it would be doubled, or would wait for ever."""
        if self._is_transactional and self.has_failed:
            # The attempt has failed, so the caller is a task or thread that has outlived it. This enqueue would
            # commit despite the failure, and a retry would then make it a second time.
            self.refuse_if_left_behind()
        if not self._is_transactional and store.sql.single_writer and self.holds_write_lock():
            raise InvalidInput("this job's session holds SQLite's write lock: commit it, or enqueue with session=")

    def holds_write_lock(self) -> bool:
        """Whether its session shuts out all other writers, as on SQLite after a write."""
        transaction = self._transaction
        return self.context.store.sql.single_writer and transaction is not None and transaction.holds_write_lock()

    def refuse_if_left_behind(self) -> None:
        if self._is_left_behind:
            raise Refused(f"job {self.id} has ended, and its transaction with it: let the job wait for this task")

    @property
    def _is_transactional(self) -> bool:
        return self.definition is not None and self.definition.transaction

    @property
    def _is_left_behind(self) -> bool:
        return self._has_code_ended and not _is_ending.get()

    @contextlib.contextmanager
    def own_transaction(self) -> Iterator[Transaction]:
        """Begins the transaction if need be, and keeps the job's other threads out meanwhile."""
        with _making_lock:
            lock = self._lock = self._lock or threading.Lock()
        with self.holding(lock):
            self.refuse_if_left_behind()
            self.stopper.raise_if_cut_off()
            if self._transaction is None:
                store, factory = self.context.store, self.context.session_factory
                if self._is_transactional:
                    self._transaction = JobTransaction(store, factory, self, label=self._label)
                else:
                    self._transaction = PlainSession(store, factory, self)
            yield self._transaction

    @contextlib.contextmanager
    def holding(self, lock: "threading.Lock") -> Iterator[None]:
        """Takes a lock that the job's threads and tasks share, without stopping the event loop."""
        # First wait until no other task of this job is in a blocking call. That call may need the lock, so waiting for
        # it with the lock held could deadlock.
        portal.wait_for_turn()
        if not lock.acquire(blocking=False):
            self.blocking(lock.acquire)
        try:
            yield
        finally:
            lock.release()

    @property
    def _label(self) -> str:
        return f"{self.context.label} job {self.id}"

    def _end_transaction(self, end: Callable[[Transaction], None]) -> None:
        """Shuts the tasks and threads that outlive the job's code out of its transaction, and then calls `end`."""

        def take_over_and_end() -> None:
            assert self._lock
            _is_ending.set(True)
            with self._lock:  # Such a task or thread may be beginning the transaction just now.
                if transaction := self._transaction:
                    transaction.take_over()
            if transaction:
                end(transaction)

        (self._transaction.call if self._transaction else self.blocking)(take_over_and_end)

    def _commit(self, transaction: Transaction) -> None:
        try:
            transaction.commit_with_success(self.claim, self._result)
        finally:
            self._has_committed = transaction.has_committed
            if self._has_committed and transaction.has_due_jobs:
                self.context.hub.announce()

    def _close(self) -> None:
        try:
            self._end_transaction(lambda transaction: transaction.close())
        except BaseException:
            # Closing can be cancelled, or find no thread to run in. The attempt must get its outcome all the same.
            log.debug("closing the transaction of job %s failed", self.id, exc_info=True)

    # --- Stopping. Any thread may call these.

    def raise_if_cancelled(self) -> None:
        self.stopper.raise_if_stopped()

    def interrupt(self, error: BaseException) -> None:
        """Raises the error in the job's code, which may go on. It has an effect only if `can_be_interrupted`."""

    def lose_claim(self) -> None:
        """Stops a job that was reset or recovered, and ends its database session, whose locks others may need."""
        self.stopper.lost_at = time.monotonic()
        self.stopper.stop(ClaimLost("the job was reset or recovered while it ran"))
        if transaction := self._transaction:
            transaction.abort()

    def give_up(self, failure: Failure) -> None:
        """Ends the transaction of a job that does not stop. Whatever it does from now on, it ends with this failure."""
        self.stopper.given_up_with = failure
        if transaction := self._transaction:
            transaction.abort()
