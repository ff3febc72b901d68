"""A worker: how it starts, which threads it runs, and how it stops."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Self

import msgspec

from workhorse.alerts.alerter import Alerter
from workhorse.core.attempt import job_logs
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.core.attempt.context import Context
from workhorse.core.attempt.job_loop import wait_aside
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.core.liveness.heartbeat import BEAT_EVERY, Heartbeat
from workhorse.core.liveness.worker_rows import Identity
from workhorse.core.periodic import Periodic, repeat
from workhorse.core.poller import Poller
from workhorse.core.reporter import Reporter
from workhorse.db.database import Contention
from workhorse.history.tallying import Tallying
from workhorse.model.errors import ClaimLost, DatabaseError, JobTimeout, Refused, WorkhorseError
from workhorse.runners.command import GRACE
from workhorse.runners.process.runner import refuse_worker_in_child
from workhorse.worker.declarations import Declarations
from workhorse.worker.duties import Duties
from workhorse.worker.green import refuse_green_threads
from workhorse.worker.health import Health
from workhorse.worker.lifespan import Lifespan, stopped_by_signals
from workhorse.worker.watchdog import TICK, Overruns, Watchdog

log = logging.getLogger("workhorse.worker")


class Worker:
    """Runs jobs in this process. Get one from `app.worker()`; each runs once.

    `with app.worker():` works in the background for as long as the block lasts. With `async with`, the async jobs run
    on the caller's loop.
    """

    def __init__(
        self, context: Context, *, slot: str | None = None, rewrite_declarations: bool = True, alerter: Alerter
    ) -> None:
        refuse_green_threads()
        self._context = context
        self._slot, self._rewrite = slot, rewrite_declarations
        self._alerter = alerter
        self.settings = context.settings
        #: Called once it has registered, before its first poll.
        self.on_boot: Callable[[], None] = lambda: None
        #: Called after each poll.
        self.on_poll: Callable[[], None] = lambda: None
        #: Called with "memory", "descriptors", "files", "code", "hook", "overrun" or "drain" when it retires by itself.
        self.on_retire: Callable[[str], None] = lambda reason: None
        #: Called with the ids of the jobs that it has given up, and with whether it now leaves them behind.
        self.on_overrun: Callable[[list[int], bool], None] = lambda jobs, is_leaving: None
        #: How often a supervisor has had to start a worker in this one's slot, by cause.
        self.restarts: dict[str, int] = {}
        self._poller: Poller | None = None
        self._lifespan = Lifespan(context, lambda: self.retire("hook", "an around_worker hook ended", is_fault=True))
        self._used = threading.Lock()  # The first start takes it for good.
        self._booted = threading.Event()  # It is set also when the boot has failed.
        self.stopping, self._ended = context.stopping, threading.Event()
        self._give_up_at: float | None = None
        self._has_failed = False
        self._crash: BaseException | None = None

    @property
    def running_jobs(self) -> list[Attempt]:
        return list(self._poller.running.values()) if self._poller else []

    @property
    def id(self) -> int:
        """Its number in `app.workers`. Ask only once it has started."""
        return self._heartbeat.me.id

    def use_crash_record(self, record: CrashRecord) -> None:
        """For a worker under a supervisor, before it starts."""
        self._context.crash_record = record
        record.catch_crashes()

    def presence(self) -> int | None:
        """The descriptor of its presence lock, if it has one just now. Ask only once it has booted."""
        return self._heartbeat.descriptor

    def start(self) -> Self:
        """Works in the background, and returns once the worker is ready. The application's signals are left alone."""
        self._launch(until_idle=False)
        self._wait_for_boot()
        return self

    def run(self, *, until_idle: bool = False) -> bool:
        """Works until TERM, INT or USR1, or with `until_idle` until nothing is due, and finishes the running jobs.

        Returns False after a fault, or if `shutdown_timeout` has passed.
        """
        with stopped_by_signals(self.request_stop):
            self._launch(until_idle)
            self._wait_for_boot()
            return self.wait()

    def drain(self) -> None:
        """Runs what is due, and what that makes due, then returns. Raises if the worker itself crashed."""
        self._launch(until_idle=True)
        self._wait_until_drained()

    async def drain_async(self) -> None:
        """Like `drain`, with the async jobs on the caller's loop. A cancel stops it as `shutdown` does."""
        self._launch(until_idle=True, loop=asyncio.get_running_loop())
        await wait_aside(self._wait_until_drained, self.request_stop)

    def _wait_until_drained(self) -> None:
        try:
            self._wait_for_boot()
            self.wait()
        finally:
            self.request_stop()
        if self._crash:
            raise WorkhorseError(f"the worker crashed: {self._crash!r}") from self._crash

    def shutdown(self) -> bool:
        """Takes no more jobs, and waits for the running ones. Returns False after a fault or `shutdown_timeout`."""
        if not self._used.locked():
            return True
        self.request_stop()
        # In a job or a callback, or on the loop of its jobs, it would wait for itself.
        is_inside = threading.current_thread().name.startswith("workhorse-") or running.get()
        return False if is_inside or self._context.loop.runs_here else self.wait()

    def request_stop(self, *, patient: bool = False) -> None:
        """Takes no more jobs, and returns at once. With `patient`, `shutdown_timeout` does not apply."""
        if not patient and self._give_up_at is None and self.settings.shutdown_timeout is not None:
            self._give_up_at = time.monotonic() + self.settings.shutdown_timeout
        self.stopping.set()
        self._lifespan.interrupt_start()
        if self._poller:
            self._poller.wake()

    def wait(self) -> bool:
        """Waits until the worker has ended. Returns False after a fault or `shutdown_timeout`.

        A job's thread that outlasts the timeout ends only with the process.
        """
        while not self._ended.wait(0.25):
            if self._is_overdue:
                jobs = self.running_jobs
                log.error("shutdown_timeout has passed with jobs still running: %s", [job.id for job in jobs])
                for job in jobs:
                    job.stopper.stop(JobTimeout("the worker was shut down, and its shutdown_timeout passed"))
                self._ended.wait(GRACE + 1 if any(job.stopper.interrupt for job in jobs) else 0.5)
                return False
        return not (self._has_failed or self._crash)

    def __enter__(self) -> Self:
        return self if self._used.locked() else self.start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        """Work in the background, with the async jobs on the caller's loop."""
        self._launch(until_idle=False, loop=asyncio.get_running_loop())
        try:
            await wait_aside(self._wait_for_boot, self.request_stop)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop as `shutdown` does, also when the caller is cancelled."""
        self.request_stop()
        await wait_aside(self.wait, self.request_stop)

    @property
    def _is_overdue(self) -> bool:
        return self._give_up_at is not None and time.monotonic() >= self._give_up_at

    def retire(self, reason: str, why: str, *, is_fault: bool = False) -> None:
        """Stop of its own accord, and let the running jobs take their time."""
        if self._used.locked() and not self.stopping.is_set():
            self._has_failed, level = is_fault, logging.ERROR if is_fault else logging.WARNING
            log.log(level, "worker %s finishes its jobs and stops: %s", self._context.label, why)
            self.request_stop(patient=True)
            self.on_retire(reason)

    def _launch(self, until_idle: bool, loop: asyncio.AbstractEventLoop | None = None) -> None:
        refuse_worker_in_child()
        if not self._used.acquire(blocking=False):
            raise Refused("this worker was started before; get a new one from app.worker()")
        if loop:
            self._context.loop.borrow(loop)
        threading.Thread(target=self._live, args=(until_idle,), name="workhorse-poller", daemon=True).start()

    def _wait_for_boot(self) -> None:
        try:
            while not (self._booted.wait(0.25) or self._is_overdue):
                pass
        except BaseException:
            # If the wait is interrupted, as by Ctrl-C, the worker would boot and run on with nobody to stop it.
            self.request_stop()
            raise
        if self._crash and not self._poller:
            raise self._crash

    def _register(self) -> None:
        """Writes the declarations and the worker's row. If it raises, nothing is left running."""
        self._declarations = declarations = Declarations(self._context, rewrite=self._rewrite)
        self._profile = declarations.profile
        me = Identity(socket.gethostname(), os.getpid(), self._slot, self.settings.dead_after, self._profile)
        self._context.label = me.label
        declarations.write_schedules()
        self._heartbeat = Heartbeat(self._context, me)
        self._heartbeat.register()
        try:  # The rules come last, since other workers undo a rule that no registered worker declares.
            declarations.write_rules()
        except BaseException:
            self._heartbeat.close()
            raise
        self._health = Health(self._context, self.retire)

    def _work(self, poller: Poller, until_idle: bool) -> None:
        """Starts the other threads, polls in this one, and ends them all again."""
        context, reporter, dead_after = self._context, self._reporter, self.settings.dead_after
        log.info(
            "worker %s started: %s slots, queues: %s", context.label, self._profile.pool_size, self.settings.queues
        )
        for warning in context.registry.idle_routes():
            log.warning("%s", warning)
        if until_idle:
            poller.scheduler.fire_only_what_is_due_now()
        adopt = partial(self._adopt_declarations, poller)
        duties = Duties(context, self._heartbeat, poller.running, reporter, self._tallying, self._declarations, adopt)
        beat_every = dead_after * BEAT_EVERY
        self._overruns = overruns = Overruns(context, poller, self._retire_for_overrun)
        watchdog = Watchdog(poller, self._heartbeat, context)
        tasks_by_thread = [
            [Periodic("watchdog", watchdog.look, TICK), Periodic("overruns", overruns.look, 5 * TICK)],
            *duties.by_thread(),
            # The first look is delayed. Jobs that have waited for a worker are about to run, and should not cause an
            # alert just before they do.
            [
                Periodic("alerts", self._alerter.look, beat_every, first_in=beat_every),
                Periodic("outbox", self._alerter.dispatch, beat_every, first_in=beat_every),
            ],
        ]
        finishing, gone = threading.Event(), threading.Event()
        context.callbacks.start()
        threads = [repeat(tasks, reporter, finishing) for tasks in tasks_by_thread]
        beating = repeat([Periodic("heartbeat", partial(self._beat, poller), beat_every)], reporter, gone)
        context.hub.join(poller.wake, context.callbacks.engine_error)
        try:
            may_leave_behind = overruns.cannot_finish if self._slot else lambda _: False
            poller.run((lambda: not duties.recovery.awaits_recovery()) if until_idle else None, may_leave_behind)
            if given_up := overruns.given_up():
                self._has_failed = True
                self.on_overrun([id for id, _, _ in given_up], True)
        finally:
            context.hub.leave(poller.wake)
            finishing.set()
            for thread in threads:
                thread.join(GRACE)
            with contextlib.suppress(DatabaseError):
                # The heartbeat goes on during this last work, or the alerts' last look would find this very worker
                # stalled.
                poller.scheduler.tally()
                duties.finish()
                if until_idle:
                    self._alerter.look()
            with contextlib.suppress(DatabaseError):
                self._alerter.close(patient=until_idle)
            gone.set()
            beating.join(GRACE)
            if overruns.given_up() and not beating.is_alive():
                with contextlib.suppress(DatabaseError):  # Its row must say what those jobs fail with.
                    self._beat(poller)
            self._heartbeat.close(patient=not poller.running)  # A job that is left behind may have the lock itself.
            context.callbacks.close(self.settings.shutdown_timeout)
            log.info("worker %s stopped", context.label)

    def _beat(self, poller: Poller) -> float | None:
        self._health.check()
        if self._context.has_old_code and self._slot:  # Only a supervisor would start another.
            self.retire("code", "its files have changed, and a job needs a new process")
        was_trusted, unfit = self._heartbeat.is_trusted, poller.claimer.surveyor.unfit_lanes
        profile = msgspec.structs.replace(self._profile, abandoned=poller.abandoned(), unfit_lanes=unfit)
        profile = msgspec.structs.replace(profile, notifier_error=self._context.hub.why_down)
        profile = msgspec.structs.replace(profile, given_up=self._overruns.given_up(), restarts=self.restarts)
        # An extra worker is one that the supervisor has added for the load. It can be told from the others by not
        # rewriting the stored declarations.
        profile = msgspec.structs.replace(profile, is_extra=self._slot is not None and not self._rewrite)
        state = "draining" if self.stopping.is_set() else "running"
        status = {"state": state, "memory_mb": self._health.memory_mb, "error": poller.error}
        try:
            if self._heartbeat.beat(time.monotonic() - poller.polled_at, profile, **status):
                self.retire("drain", "an operator asked for it")
        except Contention:
            return 0.01
        if not was_trusted:
            poller.wake()
        return None

    def _retire_for_overrun(self) -> None:
        if self._slot:  # Only a supervisor would start another.
            self.on_overrun([id for id, _, _ in self._overruns.given_up()], False)
            self.retire("overrun", "a job does not stop, and its thread can end only with this process")

    def _adopt_declarations(self, poller: Poller) -> None:
        """An application may declare more while its worker runs, as when it imports a module late."""
        if profile := self._declarations.refresh():
            self._profile = profile
            poller.wake(profile)

    def _live(self, until_idle: bool) -> None:
        try:
            with job_logs.kept():
                self._lifespan.run(partial(self._boot_and_work, until_idle))
        except BaseException as error:
            self._crash = error
            self.stopping.set()
        finally:
            self._ended.set()
            self._booted.set()

    def _boot_and_work(self, until_idle: bool) -> None:
        try:
            self._context.store.check(create=True)
            self._register()
        except DatabaseError as error:
            if self._slot and not isinstance(error, Contention):
                # Under a supervisor no caller sees this error, and the database cannot record it. So it is sent as an
                # alert.
                self._alerter.announce_outage(error)
            raise
        self._tallying = Tallying()
        self._reporter = Reporter(self._context.callbacks, [self._tallying.add, self._alerter.note_output])
        self._poller = poller = Poller(self._context, self._heartbeat, self._reporter, lambda: self.on_poll())
        self._booted.set()
        try:
            self.on_boot()
            self._work(poller, until_idle)
        except BaseException:
            self.stopping.set()
            log.exception("worker %s crashed, and stops", self._context.label)
            for job in self.running_jobs:  # Nobody is left to write their results, so another worker will retry them.
                job.stopper.stop(ClaimLost("its worker crashed"))
            raise
