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
from workhorse.supervisor.children import Assignment, Booted, BootFailed, Child, News, Overrun, Polled, Ready, Retiring
from workhorse.supervisor.deaths import Deaths
from workhorse.supervisor.growth import LOOK_EVERY, Growth
from workhorse.supervisor.handover import Handover
from workhorse.supervisor.main_loop import REOPEN_LOG, SOFT_RESTART, STOP, MainLoop
from workhorse.supervisor.plan import Plan
from workhorse.supervisor.questions import Questions
from workhorse.supervisor.replacements import Replacements
from workhorse.supervisor.stalls import Stalls
from workhorse.supervisor.state_folder import ProcessState, ProcessStatus, Roster
from workhorse.supervisor.state_lock import StateLock

log = logging.getLogger("workhorse.supervisor")

# Seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_STABLE_AFTER = 10.0  # A worker that lasted this long is replaced at once.
_TIME_TO_LEAVE = 2 * GRACE  # A worker enforces shutdown_timeout itself, unless it hangs.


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
    child: Child | None = None
    start_at: float = 0.0
    pause: float = 0.0
    error: str | None = None  # It is kept until a worker has booted again.
    pulse: Pulse = field(default_factory=Pulse)

    def status(self) -> ProcessStatus:
        pid = self.child.pid if self.child else None
        if self.error:
            return ProcessStatus(self.name, pid, "failing", self.error)
        if not (self.child and self.child.ready):
            return ProcessStatus(self.name, pid, "booting")
        if self.pulse.trouble():
            return ProcessStatus(self.name, pid, "stalled", "it has stopped polling")
        return ProcessStatus(self.name, pid, "running")


class Supervisor:
    """It calls `make_plan` at each soft restart. Each worker gets `assignment`, with the options of its seat."""

    state_lock: StateLock | None = None  # A daemon has one, and publishes its processes through it.

    def __init__(self, plan: Plan, make_plan: Callable[[], Plan], assignment: Assignment, loop: MainLoop) -> None:
        self._plan, self._make_plan, self._assignment, self._loop = plan, make_plan, assignment, loop
        self._program = plan.setup.program
        self._needs_first_boot = plan.setup.needs_first_boot
        self.questions = Questions(self._program, plan.setup.database, lambda: list(self._children))
        self.sources: frozenset[str] = frozenset()  # With `--reload`, the files that its workers have imported.
        self._seats = self._planned_seats()
        self._children: list[Child] = []  # It includes those that have left their seat.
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
        while self._seats or self._children:
            if self.state_lock and self.state_lock.renew():
                self._signal_all(REOPEN_LOG)  # The workers' logs and locks were in the deleted folder too.
            self._fill_seats()
            self._collect_orphans()
            self._replacements.look(self._children)
            self.questions.dismiss_idle_deputy()
            self._stalls.look(self._children)
            self._deaths.look()
            self._kill_overdue()
            is_growing = self._look_at_load()
            self._publish()
            waits = (seat.start_at - time.monotonic() for seat in self._seats.values() if not seat.child)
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
        workers = [seat.child for seat in seats if seat.child and seat.child.ready]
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
            if seat.assignment.is_extra and (child := self._seats.pop(seat.name).child):
                log.info("%s: pid %s is no longer needed, and leaves", child.seat, child.pid)
                child.send(SOFT_RESTART)
        if change > 0 and seats and seats[0].assignment.may_grow:
            assignment = msgspec.structs.replace(seats[0].assignment, may_grow=False, is_extra=True)
            names = (f"{seats[0].name.rpartition('.')[0]}.{number}" for number in itertools.count(2))
            added = list(itertools.islice((name for name in names if name not in self._seats), change))
            log.info("jobs are due and each worker uses most of a core, so more start: %s", ", ".join(added))
            self._seats |= {name: _Seat(name, assignment) for name in added}

    def _collect_orphans(self) -> None:
        """As the first process of a container, a supervisor inherits every orphan, and must collect those that end."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if any(child.pid == ended.si_pid for child in self._children):
                        return  # A worker's status is for the thread that listens to it.
                    os.waitpid(ended.si_pid, 0)

    def _fill_seats(self) -> None:
        for seat in list(self._seats.values()):
            if seat.child or time.monotonic() < seat.start_at or self._loop.is_stopping:
                continue
            try:
                seat.child = child = Child(self._program, seat.name, seat.assignment, self._loop, self._hear)
            except OSError as error:
                self._boot_failed(seat, f"cannot start a process: {error}", None)
            else:
                child.kill_at = child.started_at + self._plan.boot_timeout
                self._children.append(child)
                log.debug("%s: started pid %s", seat.name, child.pid)

    def _kill_overdue(self) -> None:
        for child in self._children:
            if child.kill_at is not None and time.monotonic() >= child.kill_at:
                child.kill_at, child.is_killed = None, True
                if child.ready or self._loop.is_stopping:
                    log.error("%s: pid %s does not stop, and is killed", child.seat, child.pid)
                else:
                    child.error = f"it hung for {self._plan.boot_timeout:g} s (boot_timeout), and was killed"
                child.process.kill()

    def _hear(self, child: Child, news: News | None) -> None:
        seat = next((seat for seat in self._seats.values() if seat.child is child), None)
        child.heard_at = time.monotonic()
        if isinstance(news, Retiring | None):
            child.retired_at = min(child.retired_at, child.heard_at)
            self._handover.forget(child)
        match news:
            case Booted():
                child.worker_id = news.worker_id
                self._booted(child)
            case Ready():
                log.debug("%s: pid %s is ready", child.seat, child.pid)
                child.ready, child.kill_at = news, None
                self.questions.learn_url(news.database)
                self.sources |= frozenset(news.sources)
                if self._loop.is_stopping:
                    self._set_deadline(child)
                if seat:
                    seat.error, seat.pulse = None, Pulse(news.stalled_after, time.monotonic())
                if not child.has_booted:  # After a rollback, a worker may be too old to send `Booted`.
                    self._booted(child)
            case Polled() if (seat or child in self._handover.working) and child.seat in self._seats:
                self._seats[child.seat].pulse.polled_at = time.monotonic()
            case Retiring() if seat and seat.assignment.is_extra:  # Another starts if the load still calls for it.
                del self._seats[seat.name]
            case Retiring() if seat:
                log.info("%s: pid %s retires, and is replaced", child.seat, child.pid)
                self._vacate(seat)
            case Overrun():
                child.given_up = news.jobs
                if news.is_leaving:  # Its hooks or its exit may wait for those very jobs.
                    child.death = Death("was ended for a job that did not stop", overdue=tuple(news.jobs))
                    child.kill_at = min(child.heard_at + GRACE, child.kill_at or math.inf)
            case BootFailed():
                child.error = news.reason
            case None:
                self._ended(child, seat)

    def _ended(self, child: Child, seat: _Seat | None) -> None:
        self._children.remove(child)
        if self.state_lock:
            with contextlib.suppress(OSError):
                self.state_lock.state.worker_lock(child.seat, child.pid).unlink()
        self._deaths.report(child)
        has_failed = child.process.returncode != 0
        if child.death and self._assignment.drain and not self._loop.is_stopping:
            self._drain_again()
        elif seat is None or self._loop.is_stopping or (seat.assignment.drain and not has_failed):
            level = logging.WARNING if has_failed else logging.DEBUG
            log.log(level, "%s: pid %s: %s", child.seat, child.pid, child.ending())
            self._was_clean &= not (has_failed and self._loop.is_stopping)
            if seat:
                del self._seats[seat.name]
        elif seat.assignment.is_extra and not (seat.assignment.drain and child.ready):
            self._extra_ended(seat, child.error or child.ending())
        elif child.is_replaced:
            seat.child, seat.pause = None, 0.0
        elif child.ready:
            seat.error = child.ending()
            self._give_up_or_retry(seat, f"pid {child.pid}: {seat.error}")
        else:
            self._boot_failed(seat, child.error or child.ending(), child.pid)

    def _extra_ended(self, seat: _Seat, reason: str) -> None:
        """Its seat goes with it. Another worker starts only if growing is still called for, and safe."""
        del self._seats[seat.name]
        if seat.child and seat.child.ready:
            log.error("%s: pid %s: %s", seat.name, seat.child.pid, reason)
        else:
            log.warning("%s: cannot boot: %s; the other workers go on", seat.name, reason)
            self._growth.hold_off()

    def _drain_again(self) -> None:
        """Starts fresh workers, since the others may have found nothing due while a hung job held up its queue."""
        for seat in self._seats.values():
            if seat.child:
                seat.child.send(SOFT_RESTART)
        self._seats = self._planned_seats()

    def _boot_failed(self, seat: _Seat, reason: str, pid: int | None) -> None:
        if seat.assignment.is_extra:
            self._extra_ended(seat, reason)
            return
        if self._needs_first_boot and len(self._seats) == 1 and not self._children:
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
        child, now = seat.child, time.monotonic()
        was_stable = child and child.ready and now - child.started_at >= _STABLE_AFTER
        seat.pause = 0.0 if was_stable else min(max(2 * seat.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        seat.child, seat.start_at = None, now + seat.pause

    def _soft_restart(self) -> None:
        try:
            self._plan = self._make_plan()
        except (WorkhorseError, OSError, msgspec.ValidationError) as error:
            log.error("no soft restart, and the workers go on: %s", error)
            return
        log.info("soft restart: fresh workers start, and the old ones work on until those have booted")
        for child in filter(None, (seat.child for seat in self._seats.values())):
            if child.has_booted:
                self._handover.working.add(child)
            else:
                child.send(SOFT_RESTART)
        seats = self._planned_seats()
        for name in self._seats.keys() & seats.keys():
            seats[name].pulse = self._seats[name].pulse
        self._seats = seats

    def _booted(self, child: Child) -> None:
        child.has_booted, self._needs_first_boot = True, False
        placed = [seat.child for seat in self._seats.values()]
        if child not in placed:
            child.let_begin()  # It has been told to stop, and notices that once it goes on.
            return
        self._handover.begin(child, is_last=all(one and one.has_booted for one in placed))

    def _stop(self) -> None:
        if not self._has_stopped:
            log.info("stopping: the workers finish their jobs")
            self._seats, self._has_stopped = {}, True
            self._handover.working.clear()
            self._signal_all(STOP)
            for child in self._children:
                self._set_deadline(child)

    def _set_deadline(self, child: Child) -> None:
        timeout = child.ready.shutdown_timeout if child.ready else 0
        child.kill_at = None if timeout is None else time.monotonic() + timeout + _TIME_TO_LEAVE

    def _signal_all(self, number: signal.Signals) -> None:
        for child in self._children:
            child.send(number)

    def _publish(self) -> None:
        if self.state_lock is None:
            return
        placed = [seat.child for seat in self._seats.values()]
        leaving: ProcessState = "stopping" if self._loop.is_stopping else "retiring"
        others = [
            ProcessStatus(child.seat, child.pid, "running" if child in self._handover.working else leaving)
            for child in self._children
            if child not in placed
        ]
        working = (child.ready for child in (*placed, *self._handover.working) if child)
        settings = frozenset(ready.settings for ready in working if ready and ready.settings)
        self.state_lock.publish(
            Roster(os.getpid(), [seat.status() for seat in self._seats.values()] + others, settings)
        )
