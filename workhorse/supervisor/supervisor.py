"""Keeps one worker process in each seat. It never imports the application, so its own code needs no refreshing.

A seat, such as "mail.2", outlasts the workers that fill it one after another. Users know it as a worker's slot.
"""

import contextlib
import itertools
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from workhorse.core.liveness.deaths import Death
from workhorse.model.errors import Refused, WorkhorseError
from workhorse.model.times import brief
from workhorse.runners.programs.guard import GRACE
from workhorse.supervisor.deaths import Deaths
from workhorse.supervisor.growth import LOOK_EVERY, Growth
from workhorse.supervisor.main_loop import REOPEN_LOG, SOFT_RESTART, STOP, MainLoop
from workhorse.supervisor.plan import RunPlan
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.replacements import Replacements
from workhorse.supervisor.stalls import Stalls
from workhorse.supervisor.state_folder import ProcessState, ProcessStatus, Roster, StateLock
from workhorse.supervisor.workers import (
    Assignment,
    Booted,
    BootFailed,
    News,
    Overrun,
    Polled,
    Ready,
    Retiring,
    WorkerProcess,
)

log = logging.getLogger("workhorse.supervisor")

# Seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_STABLE_AFTER = 10.0  # A worker that lasted this long is replaced at once.
_TIME_TO_LEAVE = 2 * GRACE  # A worker enforces shutdown_timeout itself, unless it hangs.

# Why a worker has retired, in the words of `workers list`.
_RETIREMENTS = {
    "memory": "used too much memory",
    "descriptors": "ran out of file descriptors",
    "files": "lost the database's files",
    "code": "had old code",
    "hook": "lost an around_worker hook",
    "overrun": "had a job that did not stop",
    "drain": "was drained or replaced by an operator",
}


@dataclass
class Pulse:
    """When a worker last polled, and after how many seconds without a poll it counts as stalled."""

    stalled_after: float = 0.0
    polled_at: float | None = None

    def trouble(self) -> str | None:
        if self.polled_at is None:
            return "has not polled yet"
        gap = time.monotonic() - self.polled_at
        return f"has not polled for {brief(gap)}" if gap > self.stalled_after else None


@dataclass
class _Seat:
    name: str
    assignment: Assignment
    worker: WorkerProcess | None = None
    start_at: float = 0.0
    pause: float = 0.0
    error: str | None = None  # It is kept until a worker has booted again.
    pulse: Pulse = field(default_factory=Pulse)

    def count_restart(self, cause: str) -> None:
        """Notes it in the assignment, so that the next worker tells it in its row."""
        restarts = dict(self.assignment.restarts)
        restarts[cause] = restarts.pop(cause, 0) + 1
        self.assignment = msgspec.structs.replace(self.assignment, restarts=restarts)

    def status(self) -> ProcessStatus:
        pid = self.worker.pid if self.worker else None
        if self.error:
            return ProcessStatus(self.name, pid, "failing", self.error)
        if not (self.worker and self.worker.ready):
            return ProcessStatus(self.name, pid, "booting")
        if self.pulse.trouble():
            return ProcessStatus(self.name, pid, "stalled", "it has stopped polling")
        return ProcessStatus(self.name, pid, "running")


class Supervisor:
    """It calls `make_plan` at each soft restart. Each worker gets `assignment`, with the options of its seat."""

    state_lock: StateLock | None = None  # A daemon has one, and publishes its processes through it.

    def __init__(self, plan: RunPlan, make_plan: Callable[[], RunPlan], assignment: Assignment, loop: MainLoop) -> None:
        self._plan, self._make_plan, self._assignment, self._loop = plan, make_plan, assignment, loop
        self._program = plan.setup.program
        self._needs_first_boot = plan.setup.needs_first_boot
        self.questions = Questions(self._program, plan.setup.database, lambda: list(self._workers))
        self.sources: frozenset[str] = frozenset()  # With `--reload`, the files that its workers have imported.
        self._sqlite_file: str | None = None
        self._seats = self._planned_seats()
        self._workers: list[WorkerProcess] = []  # It includes those that have left their seat.
        self._handover = Handover()
        self._replacements = Replacements(self.questions, loop)
        self._growth = Growth(self.questions, loop, self._resize)
        self._deaths, self._stalls = Deaths(self.questions), Stalls(self.questions)
        self._was_clean, self._has_stopped = True, False

    def run(self) -> bool:
        """Runs until it is stopped, or all seats have drained. Returns False if a worker did not end in order."""
        loop = self._loop
        loop.on_stop, loop.on_soft_restart = self._stop, self._soft_restart
        loop.on_reopen_log = lambda: self._signal_all(REOPEN_LOG)
        log.info("supervisor started: %s", ", ".join(self._seats))
        loop.answer_waiting()
        while self._seats or self._workers:
            if self.state_lock and self.state_lock.renew():
                self._signal_all(REOPEN_LOG)  # The workers' logs and locks were in the deleted folder too.
            if self.state_lock and self.state_lock.state.set_big_log_aside():
                log.info("the log was full, and its earlier lines are in workhorse.log.old")
                self._signal_all(REOPEN_LOG)
            self._fill_seats()
            self._collect_orphans()
            self._replacements.look(self._workers)
            self.questions.dismiss_idle_deputy()
            self._stalls.look(self._workers)
            self._deaths.look()
            self._kill_overdue()
            is_growing = self._look_at_load()
            self._publish()
            waits = (seat.start_at - time.monotonic() for seat in self._seats.values() if not seat.worker)
            loop.step(min(waits, default=LOOK_EVERY if is_growing else 1))
        log.info("supervisor stopped")
        self._deaths.wait_for_reports()
        self.questions.close()
        return self._was_clean

    def trouble(self) -> str | None:
        """Answers the health probe, in any thread. A seat stays healthy while its worker is quickly replaced."""
        seats = (seat for seat in list(self._seats.values()) if seat.pulse.polled_at or not seat.assignment.is_extra)
        found = ((seat.name, seat.pulse.trouble()) for seat in seats)
        return "; ".join(f"{name} {words}" for name, words in found if words) or None

    def _planned_seats(self) -> dict[str, _Seat]:
        may_grow = self._plan.grows != "never"
        return {
            name: _Seat(name, msgspec.structs.replace(self._assignment, options=options, may_grow=may_grow))
            for name, options in self._plan.seats.items()
        }

    def _look_at_load(self) -> bool:
        """Returns whether the number of workers follows their load just now."""
        seats = list(self._seats.values())
        workers = [seat.worker for seat in seats if seat.worker and seat.worker.ready]
        if not seats or len(workers) < len(seats) or not seats[0].assignment.may_grow:
            return False
        if self._plan.grows == "by_default" and any(one.ready and one.ready.has_pool_size for one in workers):
            return False
        self._growth.look(workers)
        return True

    def _resize(self, change: int) -> None:
        """Adds so many extra seats, or gives up the last ones."""
        seats = list(self._seats.values())
        for seat in seats[len(seats) + change :]:
            if seat.assignment.is_extra and (worker := self._seats.pop(seat.name).worker):
                log.info("%s: pid %s is no longer needed, and leaves", worker.seat, worker.pid)
                worker.send(SOFT_RESTART)
        if change > 0 and seats and seats[0].assignment.may_grow:
            assignment = msgspec.structs.replace(seats[0].assignment, may_grow=False, is_extra=True, restarts={})
            names = (f"{seats[0].name.rpartition('.')[0]}.{number}" for number in itertools.count(2))
            added = list(itertools.islice((name for name in names if name not in self._seats), change))
            log.info("jobs are due and each worker uses most of a core, so more start: %s", ", ".join(added))
            self._seats |= {name: _Seat(name, assignment) for name in added}

    def _collect_orphans(self) -> None:
        """As the first process of a container, a supervisor inherits every orphan, and must collect those that end."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if any(worker.pid == ended.si_pid for worker in self._workers):
                        return  # A worker's status is for the thread that listens to it.
                    os.waitpid(ended.si_pid, 0)

    def _fill_seats(self) -> None:
        for seat in list(self._seats.values()):
            if seat.worker or time.monotonic() < seat.start_at or self._loop.is_stopping:
                continue
            assignment = msgspec.structs.replace(seat.assignment, sqlite_file=self._sqlite_file)
            try:
                seat.worker = worker = WorkerProcess(self._program, seat.name, assignment, self._loop, self._hear)
            except OSError as error:
                self._boot_failed(seat, f"cannot start a process: {error}", None)
            else:
                worker.kill_at = worker.started_at + self._plan.boot_timeout
                self._workers.append(worker)
                log.debug("%s: started pid %s", seat.name, worker.pid)

    def _kill_overdue(self) -> None:
        for worker in self._workers:
            if worker.kill_at is not None and time.monotonic() >= worker.kill_at:
                worker.kill_at, worker.is_killed = None, True
                if worker.ready or self._loop.is_stopping:
                    log.error("%s: pid %s does not stop, and is killed", worker.seat, worker.pid)
                else:
                    worker.error = f"it hung for {self._plan.boot_timeout:g} s (boot_timeout), and was killed"
                worker.process.kill()

    def _hear(self, worker: WorkerProcess, news: News | None) -> None:
        seat = next((seat for seat in self._seats.values() if seat.worker is worker), None)
        worker.heard_at = time.monotonic()
        if isinstance(news, Retiring | None):
            worker.retired_at = min(worker.retired_at, worker.heard_at)
            self._handover.forget(worker)
        match news:
            case Booted():
                worker.worker_id = news.worker_id
                self._booted(worker)
            case Ready():
                log.debug("%s: pid %s is ready", worker.seat, worker.pid)
                worker.ready, worker.kill_at = news, None
                self.questions.learn_url(news.database)
                self._sqlite_file = news.sqlite_file
                self.sources |= frozenset(news.sources)
                if self._loop.is_stopping:
                    self._set_deadline(worker)
                if seat:
                    seat.error, seat.pulse = None, Pulse(news.stalled_after, time.monotonic())
                if not worker.has_booted:  # After a rollback, a worker may be too old to send `Booted`.
                    self._booted(worker)
            case Polled() if (seat or worker in self._handover.working) and worker.seat in self._seats:
                self._seats[worker.seat].pulse.polled_at = time.monotonic()
            case Retiring() if seat and seat.assignment.is_extra:  # Another starts if the load still calls for it.
                del self._seats[seat.name]
            case Retiring() if seat:
                seat.count_restart(_RETIREMENTS.get(news.reason or "", "was told to stop"))
                log.info("%s: pid %s retires, and is replaced", worker.seat, worker.pid)
                self._vacate(seat)
            case Overrun():
                worker.given_up = news.jobs
                if news.is_leaving:  # It gets a deadline, since its hooks or its exit may wait for the hung jobs.
                    worker.death = Death("was ended for a job that did not stop", overdue=tuple(news.jobs))
                    worker.kill_at = min(worker.heard_at + GRACE, worker.kill_at or math.inf)
            case BootFailed():
                worker.error = news.reason
            case None:
                self._ended(worker, seat)

    def _ended(self, worker: WorkerProcess, seat: _Seat | None) -> None:
        self._workers.remove(worker)
        if self.state_lock:
            with contextlib.suppress(OSError):
                self.state_lock.state.worker_lock(worker.seat, worker.pid).unlink()
        death = self._deaths.report(worker)
        if seat:
            seat.count_restart(death.how if death else worker.ending() if worker.ready else "could not boot")
        has_failed = worker.process.returncode != 0
        if worker.death and self._assignment.drain and not self._loop.is_stopping:
            self._drain_again()
        elif seat is None or self._loop.is_stopping or (seat.assignment.drain and not has_failed):
            level = logging.WARNING if has_failed else logging.DEBUG
            log.log(level, "%s: pid %s: %s", worker.seat, worker.pid, worker.ending())
            self._was_clean &= not (has_failed and self._loop.is_stopping)
            if seat:
                del self._seats[seat.name]
        elif seat.assignment.is_extra and not (seat.assignment.drain and worker.ready):
            self._extra_ended(seat, worker.error or worker.ending())
        elif worker.is_replaced:
            seat.worker, seat.pause = None, 0.0
        elif worker.ready:
            seat.error = worker.ending()
            self._give_up_or_retry(seat, f"pid {worker.pid}: {seat.error}")
        else:
            self._boot_failed(seat, worker.error or worker.ending(), worker.pid)

    def _extra_ended(self, seat: _Seat, reason: str) -> None:
        """An extra worker is not replaced: its seat is removed, and `Growth` decides anew whether to add one."""
        del self._seats[seat.name]
        if seat.worker and seat.worker.ready:
            log.error("%s: pid %s: %s", seat.name, seat.worker.pid, reason)
        else:
            log.warning("%s: cannot boot: %s; the other workers go on", seat.name, reason)
            self._growth.hold_off()

    def _drain_again(self) -> None:
        """Starts fresh workers, since the others may have found nothing due while a hung job held up its queue."""
        for seat in self._seats.values():
            if seat.worker:
                seat.worker.send(SOFT_RESTART)
        self._seats = self._planned_seats()

    def _boot_failed(self, seat: _Seat, reason: str, pid: int | None) -> None:
        if seat.assignment.is_extra:
            self._extra_ended(seat, reason)
            return
        if self._needs_first_boot and len(self._seats) == 1 and not self._workers:
            raise Refused(reason)
        seat.error = f"cannot boot: {reason}"
        self._give_up_or_retry(seat, seat.error)
        if not seat.assignment.drain:
            self.questions.tell("boot_failure", seat.name, reason, pid)

    def _give_up_or_retry(self, seat: _Seat, what: str) -> None:
        if seat.assignment.drain:
            log.error("%s: %s", seat.name, what)
            self._was_clean = False
            del self._seats[seat.name]
        else:
            self._vacate(seat)
            log.error("%s: %s; the next starts in %g s", seat.name, what, seat.pause)

    def _vacate(self, seat: _Seat) -> None:
        worker, now = seat.worker, time.monotonic()
        was_stable = worker and worker.ready and now - worker.started_at >= _STABLE_AFTER
        seat.pause = 0.0 if was_stable else min(max(2 * seat.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        seat.worker, seat.start_at = None, now + seat.pause

    def _soft_restart(self) -> None:
        try:
            self._plan = self._make_plan()
        except (WorkhorseError, OSError, msgspec.ValidationError) as error:
            log.error("no soft restart, and the workers go on: %s", error)
            return
        log.info("soft restart: fresh workers start, and the old ones work on until those have booted")
        for worker in filter(None, (seat.worker for seat in self._seats.values())):
            if worker.has_booted:
                self._handover.working.add(worker)
            else:
                worker.send(SOFT_RESTART)
        seats = self._planned_seats()
        for name in self._seats.keys() & seats.keys():
            seats[name].pulse = self._seats[name].pulse
        self._seats = seats

    def _booted(self, worker: WorkerProcess) -> None:
        worker.has_booted, self._needs_first_boot = True, False
        placed = [seat.worker for seat in self._seats.values()]
        if worker not in placed:
            # This worker has lost its seat while it booted, and has been told to stop. It must be let past its wait for
            # the handover to act on that.
            worker.let_begin()
            return
        self._handover.begin(worker, is_last=all(one and one.has_booted for one in placed))

    def _stop(self) -> None:
        if not self._has_stopped:
            log.info("stopping: the workers finish their jobs")
            self._seats, self._has_stopped = {}, True
            self._handover.working.clear()
            self._signal_all(STOP)
            for worker in self._workers:
                self._set_deadline(worker)

    def _set_deadline(self, worker: WorkerProcess) -> None:
        timeout = worker.ready.shutdown_timeout if worker.ready else 0
        worker.kill_at = None if timeout is None else time.monotonic() + timeout + _TIME_TO_LEAVE

    def _signal_all(self, number: signal.Signals) -> None:
        for worker in self._workers:
            worker.send(number)

    def _publish(self) -> None:
        if self.state_lock is None:
            return
        placed = [seat.worker for seat in self._seats.values()]
        leaving: ProcessState = "stopping" if self._loop.is_stopping else "retiring"
        others = [
            ProcessStatus(worker.seat, worker.pid, "running" if worker in self._handover.working else leaving)
            for worker in self._workers
            if worker not in placed
        ]
        working = (worker.ready for worker in (*placed, *self._handover.working) if worker)
        settings = frozenset(ready.settings for ready in working if ready and ready.settings)
        self.state_lock.publish(
            Roster(os.getpid(), [seat.status() for seat in self._seats.values()] + others, settings)
        )


class Handover:
    """In a soft restart, an old worker goes on until its successor has booted, and then the successor begins."""

    def __init__(self) -> None:
        self.working: set[WorkerProcess] = set()  # These old workers have no successor yet.
        self._stopping: set[WorkerProcess] = set()  # These were told to stop, and may still claim.
        self._successors: list[WorkerProcess] = []

    def begin(self, successor: WorkerProcess, *, is_last: bool) -> None:
        """Stops the successor's old worker. The last successor also stops those whose seats have left the plan."""
        for old in [one for one in self.working if is_last or one.seat == successor.seat]:
            self.working.remove(old)
            self._stopping.add(old)
            old.send(SOFT_RESTART)
        self._successors.append(successor)
        self._go_on()

    def forget(self, worker: WorkerProcess) -> None:
        """Notes that a worker claims no more."""
        self.working.discard(worker)
        self._stopping.discard(worker)
        self._go_on()

    def _go_on(self) -> None:
        while self._successors and not self._stopping:
            self._successors.pop().let_begin()
