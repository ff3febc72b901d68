"""A Celery task as a job. Celery's own tracer runs it, and this file does the part of Celery's worker."""

import contextlib
import functools
import inspect
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Reject, Retry, SoftTimeLimitExceeded, TimeLimitExceeded, WorkerLostError
from kombu.serialization import prepare_accept_content
from msgspec.structs import replace

from workhorse.arguments.signatures import positional_names
from workhorse.celery import messages, settings
from workhorse.celery.backend import IGNORED
from workhorse.celery.endings import UNLOCK_CHORD, Ending, Run, Sent, current_run, running_task
from workhorse.celery.messages import Message
from workhorse.core.attempt.attempt import Attempt, GuestDefinition, running
from workhorse.model import public_ids
from workhorse.model.attempts import Claim, Failure, Outcome, Sequel
from workhorse.model.errors import JobCancelled, JobTimeout, ProcessFailed, WorkerLost
from workhorse.model.options import JobOptions
from workhorse.model.records import Job
from workhorse.model.retries import Snooze
from workhorse.model.states import CANCELLED, FAILED
from workhorse.model.times import SECOND

HOSTNAME = f"celery@{socket.gethostname()}"
# How often a task with `acks_late` runs again after it was lost. Under Celery, one that kills its worker never stops.
MOST_REDELIVERIES = 10
_WAIT_FOR_PROCESS = 5.0  # Seconds until a task whose process could not start is tried again.
_NO_RESULT = '{"result":null}'

_read_ending = msgspec.json.Decoder(Ending).decode


class _Stopped(SystemExit):
    """Ends a task at its hard limit, as Celery's signal does: `except Exception` cannot catch it."""


def is_not_told_twice(record: logging.LogRecord) -> bool:
    """A filter for the tracer's logger. The worker logs how each job has ended, and masks its secrets."""
    run, data = current_run(), getattr(record, "data", None)
    return not (run and isinstance(data, dict) and data.get("id") == run.message.id)


class TaskDefinition(GuestDefinition):
    def __init__(self, celery: Any, name: str, on_new_queue: Callable[[str], None]) -> None:
        """Celery need not know the task: then this only serves to send it."""
        self.celery, self.task, self._on_new_queue = celery, celery.tasks.get(name), on_new_queue
        conf, task = celery.conf, self.task
        self._sign = 1 if settings.counts_like_redis(conf) else -1
        self.rate = settings.rate_of(task) if task else None
        self.usual_queue = _usual_queue(celery, name, task)
        self._usual_priority = task.priority if task else conf.task_default_priority
        self._usual_limit = task.time_limit if task else conf.task_time_limit
        # Only a worker can tell whether a task that is unknown here has `acks_late`; see `_trace`.
        self._redeliveries = MOST_REDELIVERIES if task is None or task.acks_late else 0
        given = {"queue": self.queue_for(self.usual_queue, name), "timeout": self._usual_limit or None}
        given |= {"priority": self._sign * (self._usual_priority or 0), "retries": self._redeliveries}
        super().__init__(name, _stand_in(name, task), JobOptions().updated(given), False, has_result=True)
        self.in_process = not settings.uses_threads(conf)
        self.jobs_per_child = conf.worker_max_tasks_per_child

    def queue_for(self, queue: str, name: str | None = None) -> str:
        """Returns the job's queue. A rate belongs to a queue, so a task that has one gets queues of its own."""
        return f"{name or self.name}@{queue}" if self.rate else queue

    # --- Sending

    @functools.cached_property
    def _positional(self) -> list[str]:
        try:
            return positional_names(inspect.signature(self.task.run)) if self.task else []
        except (TypeError, ValueError):
            return []

    def prepare(self, message: Message) -> tuple[Sent, dict[str, Any]]:
        """Returns the message's job, and the envelope that is still to be added to it."""
        arguments, envelope = messages.encode(message, self._positional)
        given: dict[str, Any] = {}
        if message.queue != self.usual_queue:
            given["queue"] = self.queue_for(message.queue)
        if message.priority not in (None, self._usual_priority):
            given["priority"] = self._sign * int(message.priority or 0)
        if (limit := (message.headers.get("timelimit") or [None])[0]) and limit != self._usual_limit:
            given["timeout"] = limit
        for option, header in (("perform_at", "eta"), ("expires_at", "expires")):
            if message.headers.get(header):
                given[option] = message.time(header)
        options = self.options.updated(given) if given else self.options
        return Sent(self.name, public_ids.checked(message.id), arguments, options), envelope

    def hold_retry(self, run: Run, message: Message, *, is_snooze: bool = False) -> None:
        """Notes what the job's row must hold for its next attempt."""
        claim = run.claim
        is_snooze |= self.name == UNLOCK_CHORD  # Celery's chords wait by retrying each second, which is no failure.
        message.attempt, message.reprs = claim.attempt + (not is_snooze), message.reprs or run.message.reprs
        message.serializer = run.message.serializer
        sent, envelope = self.prepare(message)
        retries = message.attempt - 1 + self.options.retries
        sent.options = replace(sent.options, retries=retries, meta=messages.with_envelope(claim.meta, envelope))
        run.ending.retry, run.ending.is_snooze = sent, is_snooze

    # --- In the task's process

    @functools.cached_property
    def _tracer(self) -> Callable[..., Any]:
        trace.setup_worker_optimizations(self.celery, HOSTNAME)
        return trace.build_tracer(self.name, self.task, self.celery.loader, HOSTNAME, app=self.celery)  # type: ignore[no-any-return]

    @functools.cached_property
    def _accepted(self) -> set[str]:
        return prepare_accept_content(["json", *self.celery.conf.accept_content]) - {"application/x-python-serialize"}  # type: ignore[no-any-return]

    def _message(self, claim: Claim) -> Message:
        return messages.decode(claim, self.usual_queue, self._accepted)

    def context_of(self, job: Job) -> Any:
        """Returns the request of a job that will not run. It has what a backend needs to end a chord."""
        envelope = job.meta.get(messages.META_KEY, {})
        links = messages.hidden_part(envelope, self._accepted)
        return Context(envelope.get("headers", {}), **links, id=job.public_id, task=self.name)

    def stop_error(self, reason: JobCancelled) -> BaseException:
        return _Stopped(str(reason))

    def encode_result(self, value: object) -> str | None:
        return None if value == _NO_RESULT else value  # type: ignore[return-value]

    def call(self, arguments: str | bytes) -> str | None:
        """Returns the result as it is stored."""
        attempt = running.get()
        assert attempt
        run = Run(attempt.claim, self._message(attempt.claim))
        try:
            with _as_current(run):
                error = self._trace(attempt, run)
        except _Stopped:
            attempt.stopper.raise_if_stopped()
            raise
        ending, claim = run.ending, attempt.claim
        if error is None and not (ending.retry or ending.steps or ending.states):
            return ending.result
        if error is not None and not ending.retry and self._has_retries_by_route(run):
            raise error
        ending.is_success = error is None and not ending.retry
        attempt.remarks = msgspec.json.encode(ending).decode()
        # Celery has decided on the retry. The hooks and the log learn of that through the claim.
        attempt.claim = replace(claim, retries=claim.attempt if ending.retry else 0)
        if ending.is_snooze:
            raise Snooze(_pause(ending))
        if error is not None or ending.retry:
            raise error or Retry("the task has asked for a retry")
        return None

    def _trace(self, attempt: Attempt, run: Run) -> BaseException | None:
        """Runs the task, and returns its error."""
        task, message, claim = self.task, run.message, run.claim
        if claim.loss and not (task.acks_late or self._has_retries_by_route(run, spent=1)):
            self._announce_failure(run, WorkerLostError(claim.loss))
            return WorkerLost(claim.loss)
        if self.rate and claim.queue == message.queue:  # Its sender did not know of the rate.
            self.hold_retry(run, message, is_snooze=True)
            return None
        request = message.request(HOSTNAME, is_redelivered=claim.loss is not None)
        if signals.task_received.receivers:
            signals.task_received.send(sender=self.celery, request=_context(message, name=self.name))
        error: Any
        try:
            with _soft_limit(attempt, request["timelimit"][1] or task.soft_time_limit):
                info = self._tracer(message.id, message.args, message.kwargs, request)[1]
            state, error = (info.state, info.retval) if info else (states.SUCCESS, None)
        except Reject as reject:  # It comes from a handler.
            state, error = states.REJECTED, reject
        if state == states.IGNORED:
            run.ending.result = IGNORED
            return None
        if state == states.RETRY:
            return error.exc if isinstance(error.exc, BaseException) else error
        if state == states.REJECTED and error.requeue and task.acks_late:
            self.hold_retry(run, message)
        elif state == states.REJECTED:
            task.backend.mark_as_failure(message.id, error, request=_context(message), store_result=self._stores(run))
        return error  # type: ignore[no-any-return]

    def _has_retries_by_route(self, run: Run, spent: int = 0) -> bool:
        """Whether `app.route` has given the task retries of Workhorse's, and one is left."""
        used = run.claim.attempt - run.message.headers.get("retries", 0) - spent
        return self.options.retries != self._redeliveries and used <= self.options.retries

    def _stores(self, run: Run) -> bool:
        ignores = run.message.headers.get("ignore_result") or self.task.ignore_result
        return not ignores or self.task.store_errors_even_if_ignored

    # --- In the worker

    def admit(self, claim: Claim) -> Claim:
        if claim.queue not in (None, self.options.queue):
            self._on_new_queue(str(claim.queue))
        if claim.timeout is None and self.options.timeout:  # Its sender did not know of the limit.
            return replace(claim, timeout=self.options.timeout)
        return claim

    def conclude(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        ending, claim = _read_ending(outcome.remarks) if outcome.remarks else None, outcome.claim
        # A hook or a stop may have overruled the end that Celery saw.
        if outcome.state == CANCELLED or (outcome.state == FAILED and (ending is None or ending.is_success)):
            ending = self._ending_from_outside(attempt, outcome)
        if ending is None:
            return outcome
        if outcome.state == FAILED:
            outcome.may_retry, outcome.pause = bool(ending.retry), _pause(ending)
            outcome.claim = replace(claim, retries=max(claim.retries, claim.attempt if ending.retry else 0))
        outcome.result = None if ending.retry else self.encode_result(ending.result)
        if ending.retry or ending.steps or ending.states:
            outcome.sequel = Sequel(partial(ending.write, claim=claim), makes_jobs=bool(ending.steps))
        return outcome

    def _ending_from_outside(self, attempt: Attempt, outcome: Outcome) -> Ending | None:
        """For a task that had no say in its end. Returns None if it goes on by the job's own retries."""
        error, task = attempt.stopper.reason or attempt.error, self.task
        if isinstance(error, ProcessFailed) and attempt.child_pid is None:  # It has not begun, so nothing is lost.
            outcome.failure = Failure("NotBegun", str(error))
            outcome.may_retry, outcome.counts, outcome.pause = True, False, _WAIT_FOR_PROCESS
            return None
        try:
            run = Run(attempt.claim, self._message(attempt.claim))
        except Exception:  # This is what it has failed with.
            outcome.may_retry = False
            return None
        limit = (attempt.claim.timeout or 0) / SECOND
        is_overdue = isinstance(error, JobTimeout) and 0 < limit <= time.monotonic() - attempt.began_at
        if is_overdue:
            acks = getattr(task, "acks_on_timeout", None)  # Older releases have only the setting for both.
            runs_again = not (task.acks_on_failure_or_timeout if acks is None else acks)
        else:  # A stop of the whole worker is a `JobTimeout` too.
            runs_again = isinstance(error, JobTimeout) or (isinstance(error, WorkerLost) and task.reject_on_worker_lost)
        if outcome.state == FAILED and ((task.acks_late and runs_again) or self._has_retries_by_route(run)):
            outcome.may_retry = True
            if outcome.claim.has_retries_left:
                return None
        with _as_current(run):
            if outcome.state == CANCELLED:
                request = _context(run.message)
                signals.task_revoked.send(task, request=request, terminated=True, signum=signal.SIGTERM, expired=False)
            elif is_overdue:
                self._announce_failure(run, TimeLimitExceeded(limit), with_handler=True)
            elif isinstance(error, Exception) and not isinstance(error, WorkerLost | JobTimeout):
                self._announce_failure(run, error)
            else:
                self._announce_failure(run, WorkerLostError(str(error)))
        return run.ending

    def _announce_failure(self, run: Run, error: Exception, *, with_handler: bool = False) -> None:
        """Stores the failure and calls the errbacks, as Celery's worker does for a task that was killed."""
        task, message = self.task, run.message
        if error.__traceback__ is None:  # Celery's record of an error needs one.
            with contextlib.suppress(Exception):
                raise error
        einfo = ExceptionInfo((type(error), error, error.__traceback__))
        task.backend.mark_as_failure(message.id, error, request=_context(message), store_result=self._stores(run))
        if with_handler:
            task.on_failure(error, message.id, message.args, message.kwargs, einfo)
        details = {"args": message.args, "kwargs": message.kwargs, "traceback": error.__traceback__, "einfo": einfo}
        signals.task_failure.send(task, task_id=message.id, exception=error, **details)


def _context(message: Message, **more: Any) -> Any:
    return Context(message.request(HOSTNAME, is_redelivered=False), args=message.args, kwargs=message.kwargs, **more)


def _pause(ending: Ending) -> float:
    """Returns the seconds until the retry."""
    due_at = ending.retry and ending.retry.options.perform_at
    return max(due_at / SECOND - time.time(), 0) if due_at else 0


@contextlib.contextmanager
def _as_current(run: Run) -> Iterator[None]:
    token = running_task.set(run)
    try:
        yield
    finally:
        run.is_over = True
        running_task.reset(token)


@contextlib.contextmanager
def _soft_limit(attempt: Attempt, seconds: float | None) -> Iterator[None]:
    if not (seconds and attempt.can_be_interrupted):
        yield
        return
    timer = threading.Timer(seconds, attempt.interrupt, [SoftTimeLimitExceeded()])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _usual_queue(celery: Any, name: str, task: Any) -> str:
    """Returns where the task goes unless a call says otherwise. A router that needs the arguments cannot tell."""
    with contextlib.suppress(Exception):
        own = {"queue": task.queue} if getattr(task, "queue", None) else {}
        return str(celery.amqp.router.route(own, name, (), {}, task)["queue"].name)
    return str(celery.conf.task_default_queue)


def _stand_in(name: str, task: Any) -> Callable[..., Any]:
    """Returns the job's function, which says that it takes any arguments. Celery checks them itself."""

    def run(**arguments: Any) -> Any:
        return task(**arguments)

    # Celery's own tasks are in every application, so like the built-in jobs they do not tell one from another.
    run.__module__ = "workhorse.builtin" if name.startswith("celery.") else getattr(task, "__module__", __name__)
    run.__name__ = run.__qualname__ = name
    return run
