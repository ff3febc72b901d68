"""An operator who applies any verb to the mixed jobs at any time, and notes each that may have had an effect."""

import contextlib
import functools
import time
from typing import get_args

from sqlalchemy import select

from tests.chaos.mix.jobs import NAMES, QUEUES, SCHEDULE, SCHEDULES_LOT
from tests.chaos.mix.record import Act
from workhorse import DatabaseError, JobFilter, NotFound, Refused
from workhorse.cleanup import deleting
from workhorse.db.database import Duplicate
from workhorse.model.states import FAILED, FINISHED
from workhorse.ops.jobs import Verb
from workhorse.tables import schema

JOB_VERBS = get_args(Verb)
VERBS = {
    **dict.fromkeys(JOB_VERBS, 4),
    **{f"{verb} in bulk": 1 for verb in JOB_VERBS},
    "rerun": 6,
    "move": 1,
    "clean up": 1,
    "cancel batch": 1,
    "run schedule": 1,
    "clear the way": 4,
    "pause queue": 1,
    "pause name": 1,
    "pause schedule": 1,
}
_KEPT_BY_A_RERUN = (
    *("name", "queue", "priority", "description", "retries", "timeout", "max_lateness"),
    *("unique_key", "debounce_key", "schedule", "occurrence", "batch_id"),
)
_STATES = ("waiting", "running", *FINISHED)
_PAUSE = 0.05
_LATEST = 40
_MOVED_TO = -7  # No job is enqueued with this priority.


class Operator:
    """Only one of a run's operators may pause things, or they would undo each other."""

    def __init__(self, app, record, dice, patiently, *, has_faults):
        self._app, self._record, self._mix, self._dice = app, record, record.mix, dice
        self._patiently, self._has_faults = patiently, has_faults

    def work_until(self, stop, verbs):
        while not stop.wait(_PAUSE):
            if self._mix.receipts:
                self.do(next(verbs))

    def do(self, verb):
        try:
            if verb in JOB_VERBS:
                has_changed = self._act_on_one(verb)
            elif verb.endswith(" in bulk"):
                has_changed = self._act_on_many(verb.split()[0])
            else:
                has_changed = getattr(self, verb.replace(" ", "_"))()
            self._mix.effects[verb] += has_changed is not False
        except (Refused, NotFound):
            pass
        except DatabaseError as error:
            if isinstance(error, Duplicate) or not self._has_faults:
                self._record.complaints.append(f"an operator's {verb} raised {error!r}")

    def _act_on_one(self, verb):
        job = self._any_job()
        options = {"force": True} if verb == "reset" and self._dice.random() < 0.5 else {}
        with noted(self._mix, Act(verb, job.description, job.id, is_forced=verb == "fail" or bool(options))):
            getattr(self._app.jobs, verb)(self._dice.choice([job, job.id]), **options)

    def _act_on_many(self, verb):
        dice = self._dice
        force, lot = verb == "reset" and dice.random() < 0.3, self._any_lot()
        where = self._of_lot(lot, dice.sample(_STATES, dice.choice([0, 0, 3])))
        with noted(self._mix, Act(verb, lot, is_forced=verb == "fail" or force)):
            return self._app.jobs.apply(verb, where, force=force).changed > 0

    def clean_up(self):
        """As the built-in job does, which would take the run's other jobs too."""
        with noted(self._mix, Act("clean up", lot := self._any_lot())):
            return sum(deleting.delete_jobs(self._app.jobs._store, self._of_lot(lot, FINISHED))) > 0

    def rerun(self):
        job = self._any_job()
        edits = self._dice.choice([{}, {}, {"priority": -1}, {"queue": self._dice.choice(list(QUEUES))}])
        with noted(self._mix, Act("rerun", job.description, job.id)):
            new = self._app.jobs.rerun(self._dice.choice([job, job.id]), **edits)
        old, kept = ({name: getattr(one, name) for name in _KEPT_BY_A_RERUN} for one in (job, new))
        if _MOVED_TO in (job.priority, new.priority):  # It may have been moved, or moved back, since it was seen.
            old["priority"] = new.priority
        self._mix.reruns.append((old | edits, kept))

    def move(self):
        """Gives waiting jobs another priority, and half the time takes that back."""
        with noted(self._mix, Act("move", lot := self._any_lot())):
            moved = self._app.jobs.move(self._of_lot(lot, ()), priority=_MOVED_TO)
            if moved.action_id and self._dice.random() < 0.5:
                self._app.actions.undo(moved.action_id)
        return moved.changed > 0

    def cancel_batch(self):
        if not self._mix.batches:
            return False
        batch = self._dice.choice(self._mix.batches[-3:])
        self._mix.acts.append(Act("cancel batch", batch.lot, began=time.monotonic()))  # Workers may have to finish it.
        self._app.batches.cancel(batch.id)

    def run_schedule(self):
        self._app.schedules.run(SCHEDULE)

    def clear_the_way(self, verbs=("reset", "rerun", "cancel", "cancel", "delete")):
        """Deals with the failed jobs that hold a queue or a batch, since they wait for an operator."""
        job = schema.jobs.c
        holders = select(job.id).where(job.slot_queue.in_(QUEUES), job.phase == FAILED)
        found = self._app.jobs._store.read(lambda conn: conn.execute(holders).scalars().all())
        for id in [*found, *(one.id for one in self._app.jobs.list(JobFilter(holds_batch=True), limit=None))]:
            with contextlib.suppress(Refused, NotFound):
                verb, seen = self._dice.choice(verbs), self._app.jobs.get(id)
                if seen.name in NAMES and seen.state in FINISHED:
                    with noted(self._mix, Act(verb, seen.description, id)):
                        getattr(self._app.jobs, verb)(seen)

    def pause_queue(self):
        self._pause(self._app.queues, self._dice.choice(list(QUEUES)))

    def pause_name(self):
        self._pause(self._app.types, self._dice.choice(NAMES))

    def pause_schedule(self):
        self._pause(self._app.schedules, SCHEDULE)

    def _pause(self, operations, name):
        act = Act("pause", name)
        with noted(self._mix, act):
            self._patiently(operations.pause, name)
            began = time.monotonic()
            time.sleep(self._dice.uniform(0.05, 0.4))
            self._mix.pauses.append((name, began, time.monotonic()))
            with contextlib.suppress(Refused):  # An earlier try went through, though its reply was lost.
                self._patiently(operations.resume, name)

    def _any_job(self):
        """Mostly one that is running, or was enqueued or rerun just now."""
        find = functools.partial(self._app.jobs.list, name=self._dice.choice(NAMES), limit=10)
        if found := self._dice.choice([list, list, lambda: find(state="running"), lambda: find(since="10s")])():
            return self._dice.choice(found)
        return self._app.jobs.get(self._dice.choice(self._mix.receipts[-_LATEST:]).job_id)

    def _any_lot(self):
        lot = self._dice.choice(self._mix.receipts[-_LATEST:]).lot
        return self._dice.choices([lot, lot[:-2], SCHEDULES_LOT], [18, 1, 1])[0]

    @staticmethod
    def _of_lot(lot, states):
        return JobFilter(words=(lot,), states=tuple(states), since="1m")


@contextlib.contextmanager
def noted(mix, act):
    """Keeps the act unless it is refused. After any other error, it may have gone through."""
    act.began, was_refused = time.monotonic(), False
    try:
        yield
    except (Refused, NotFound):
        was_refused = True
        raise
    finally:
        act.ended = time.monotonic()
        if not was_refused:
            mix.acts.append(act)
