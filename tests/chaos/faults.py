"""The faults. Each lasts as long as its call, undoes itself, and returns False if it found nothing to hit."""

import contextlib
import functools
import signal
import sqlite3
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy.exc import DBAPIError

from tests.chaos import crew
from tests.chaos.application import COMMAND, DEAD_AFTER, SCHEDULES
from tests.chaos.mix.jobs import NAMES as MIXED_NAMES
from tests.chaos.mix.record import Act
from tests.chaos.shop import PATIENCE
from tests.chaos.workload import any_queue
from tests.support.waiting import wait_until
from workhorse import DatabaseError, NotFound, Refused

EVERYWHERE = {"kill": 7, "stop": 8, "reset": 9, "stop_and_reset": 4, "pause_queue": 6, "pause_schedule": 2}
EVERYWHERE |= {"pause_name": 2, "narrow_queue": 2, "kill_supervisor": 3, "kill_host": 2, "soft_restart": 2}
ON_A_SERVER = {**EVERYWHERE, "cut": 5, "cut_at_commit": 10, "cut_off": 4, "restart_database": 1}
# A file has no connection to cut and no server to restart. These come closest.
ON_SQLITE = {**EVERYWHERE, "hold_write_lock": 2, "kill_all": 1}


def despite_outages(call, *args, **kwargs):
    def attempt():
        try:
            return [call(*args, **kwargs)]
        except (DatabaseError, DBAPIError) as error:
            errors[:] = [error]

    errors = []
    try:
        return wait_until(attempt, PATIENCE, "the database")[0]
    except AssertionError as error:
        raise error from errors[0]


class Faults:
    """Notes in `record` what the checker may accept as an excuse."""

    def __init__(self, app, server, members, record):
        self._app, self._server, self._crew, self._record = app, server, members, record
        self._turns = defaultdict(threading.Lock)  # Two faults on one thing would undo each other.

    def kill(self, dice):
        member, process = self._any_worker(dice)
        member.kill_worker(process)

    def kill_supervisor(self, dice):
        """Its workers must stop as on TERM, and so lose no attempt."""
        self._any_worker(dice)[0].replace(workers_too=False)

    def kill_host(self, dice):
        self._any_worker(dice)[0].replace(workers_too=True)

    def kill_all(self, dice):
        for member in self._crew:
            member.replace(workers_too=True)

    def soft_restart(self, dice):
        return self._any_worker(dice)[0].soft_restart()

    def stop(self, dice):
        with self._stopped(self._any_worker(dice)[1]):
            time.sleep(self._a_while(dice))

    def stop_and_reset(self, dice):
        """Its jobs run elsewhere, and then it wakes up and tries to finish them too."""
        _, process = self._any_worker(dice)
        with ThreadPoolExecutor(1) as background, self._stopped(process):
            resets = background.submit(self._reset_jobs_of, process.pid)
            time.sleep(self._a_while(dice))
        resets.result()

    def _reset_jobs_of(self, pid):
        """In the background: a worker stopped inside a transaction keeps this waiting until it goes on."""
        for job in self._running():
            if job.owner.endswith(f":{pid}"):
                self._force_reset(job)

    def reset(self, dice):
        give_up_at = time.monotonic() + 2
        while time.monotonic() < give_up_at:
            running = self._running()
            slow = [job for job in running if job.arguments.get("seconds", 0) > 0.1]
            if sum(map(self._force_reset, slow[-1:] + dice.sample(running, min(len(running), 2)))):
                return True
            time.sleep(0.02)
        return False

    def pause_queue(self, dice):
        queues = self._app.queues
        self._steer(dice, any_queue(dice), queues.pause, queues.resume, self._record.pauses)

    def pause_name(self, dice):
        types = self._app.types
        self._steer(dice, dice.choice(["rare", "coroutine"]), types.pause, types.resume, self._record.name_pauses)

    def narrow_queue(self, dice):
        narrow = functools.partial(self._app.queues.set, concurrency=1)
        self._steer(dice, any_queue(dice, "wide"), narrow, self._app.queues.unset, self._record.narrowings)

    def _steer(self, dice, name, do, undo, spans):
        with self._turns[name]:
            despite_outages(do, name)
            began = time.monotonic()
            time.sleep(self._a_while(dice))
            spans.append((name, began, time.monotonic()))
            with contextlib.suppress(Refused):  # An earlier try went through, though its reply was lost.
                despite_outages(undo, name)

    def pause_schedule(self, dice):
        key = dice.choice([*SCHEDULES, COMMAND])
        despite_outages(self._app.schedules.pause, key)
        time.sleep(self._a_while(dice))
        with contextlib.suppress(Refused):
            despite_outages(self._app.schedules.resume, key)

    def cut(self, dice):
        member, _ = self._any_worker(dice)
        with self._disconnected([member]):
            member.proxy.cut_all()

    def cut_at_commit(self, dice):
        """Before the server gets it, or in place of the reply: a job's commit, or any."""
        member, _ = self._any_worker(dice)
        with self._disconnected([member]):
            sprung = member.proxy.cut_at(b"COMMIT", dice.random() < 0.6, dice.choice([b"ledger", b"workhorse_jobs"]))
            sprung.wait(2)
            member.proxy.disarm()  # A later cut would have no record.
            return sprung.is_set()

    def cut_off(self, dice):
        member, _ = self._any_worker(dice)
        with self._turns[member], self._disconnected([member]):
            member.proxy.refuse()
            time.sleep(self._a_while(dice))
            member.proxy.accept()

    def restart_database(self, dice):
        with self._turns["server"], self._disconnected(self._crew):
            self._server.stop(crash=dice.random() < 0.7)
            time.sleep(self._a_while(dice))
            self._server.start()

    def hold_write_lock(self, dice):
        holder = sqlite3.connect(self._app.database_name, timeout=PATIENCE, isolation_level=None)
        with contextlib.closing(holder):
            holder.execute("BEGIN IMMEDIATE")
            time.sleep(self._a_while(dice))

    @staticmethod
    def _a_while(dice):
        """Mostly a hiccup, and often long enough to be judged by the others."""
        return DEAD_AFTER * (dice.uniform(1.1, 1.8) if dice.random() < 0.4 else dice.uniform(0.05, 0.5))

    def _any_worker(self, dice):
        """A member and a worker of it that has begun a job, if any has: a fault that hits a boot proves little."""
        found = wait_until(lambda: [(one, process) for one in self._crew for process in one.workers()], PATIENCE)
        return dice.choice([one for one in found if self._record.has_worked(one[1].pid)] or found)

    def _running(self):
        return despite_outages(self._app.jobs.list, state="running")

    def _force_reset(self, job):
        if job.name in MIXED_NAMES:
            self._record.mix.acts.append(Act("reset", job.description, job.id, time.monotonic(), is_forced=True))
        try:
            self._app.jobs.reset(job, force=True)  # Given the job as it was seen, it never resets a finished one.
        except (Refused, NotFound):
            return False
        except DatabaseError:  # It may have gone through. The job's history will tell.
            return False
        return True

    @contextlib.contextmanager
    def _stopped(self, process):
        with self._turns[process.pid]:
            began = time.monotonic()
            crew.send(process, signal.SIGSTOP)
            try:
                yield
            finally:
                crew.send(process, signal.SIGCONT)
                self._record.stops.append((process.pid, began, time.monotonic()))

    @contextlib.contextmanager
    def _disconnected(self, members):
        began = time.monotonic()
        yield
        self._record.disconnections += [(pid, began, time.monotonic()) for one in members for pid in one.pids()]
