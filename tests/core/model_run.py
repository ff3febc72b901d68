"""One seeded run: random steps, each made on the store and on the plain model, which must agree after every one.

No worker runs, so there is no sweep: whatever makes a job runnable must itself see that it gets its turn.
"""

import asyncio
import contextlib
import itertools
import json
import random
from dataclasses import asdict, replace
from typing import get_args

import msgspec
import pytest
from sqlalchemy import BigInteger, Column, MetaData, Table, delete, insert, select, update

from tests.core import model_draws as draw
from tests.core.model_draws import KEYS, NAMES, QUEUES
from tests.core.plain_model import FINISHED, Batch, Ending, Model, Rule
from tests.db.tour.tour import UNDISTURBED_JOB
from tests.support.exchanges import ByHand
from workhorse import JobFilter, NotFound, Refused
from workhorse.batches import batch_rows
from workhorse.batches.closer import Closer
from workhorse.cleanup import deleting
from workhorse.core import attempt_rows
from workhorse.core.enqueue import NewJob
from workhorse.core.queues import queue_settings
from workhorse.model.attempts import Failure, Notes, Outcome
from workhorse.model.errors import ClaimLost
from workhorse.model.options import CARRIED, JobOptions
from workhorse.model.queues import QueueRule, Served
from workhorse.model.states import LATER, READY, state_of
from workhorse.model.times import MINUTE, SECOND, from_micros
from workhorse.ops.jobs import Verb
from workhorse.schedules import declaration as schedules
from workhorse.schedules import runs, schedule_rows
from workhorse.tables import schema
from workhorse.transactions.job_transaction import JobTransaction

START, RETRY_DELAY, DAY = 1_800_000_000 * SECOND, 10, 24 * 60 * MINUTE
WORKERS = [(NAMES, None), (NAMES, None), (NAMES[:1], None), (NAMES, ["a", None]), (NAMES, ["b*"])]
SCHEDULES = {"alone": "wait", "skipping": "skip", "crowded": "allow"}  # Each with its `overlap`.
PUT_BACK = ("retrying", "snoozed")
MOMENTS, DURATIONS = ("perform_at", "expires_at"), ("delay", "expires_after", "timeout", "max_lateness")
# These tables outlive all jobs. Every other must be empty once the last job is deleted.
FIXED_TABLES = (schema.meta, schema.queue_locks)
LASTING_TABLES = (*FIXED_TABLES, schema.queue_rules, schema.actions, schema.undo_notes, schema.past_runs)

clock = Table("clock", MetaData(), Column("moment", BigInteger), Column("id", BigInteger, primary_key=True, default=1))

STEPS = {}  # The weight of each method that is a step.


def step(weight):
    def add(method):
        STEPS[method.__name__] = weight
        return method

    return add


def with_own_clock(app, manner):
    """Returns the store, whose time now comes from the table `clock`."""
    store = app.jobs._store
    store.write(lambda conn: (clock.create(conn.sqlalchemy), conn.execute(insert(clock).values(moment=START))))
    store.close()
    store.statements.clear()
    vars(store).pop("_is_direct", None)
    own = type(store.sql)
    store.sql.__class__ = type(own.__name__, (own,), {**manner, "now_sql": "(SELECT moment FROM clock)"})
    return store


class Worker(ByHand):
    def __init__(self, store, number, names, served):
        super().__init__(store, names, served, worker_id=number, retry_delay=RETRY_DELAY)
        self.names, self.served = names, Served.of(served)
        self.claims = []
        self.unreported = []  # Successes that their own transactions have committed.
        self.exchange.closer.close_complete = lambda: False  # The run chooses the moment.

    def can_run(self, job):
        return job.name in self.names and self.served.includes(job.queue)


class Run:
    def __init__(self, app, store, seed):
        self.app, self.store, self.model, self.dice = app, store, Model(START), random.Random(seed)
        self.seed, self.story = seed, []
        self.workers = [Worker(store, number, *abilities) for number, abilities in enumerate(WORKERS, 1)]
        self.has_time_passed = False
        self.changes = itertools.count(1)
        self.declared = {}  # The options of each schedule's runs.
        self.occurrences = set()
        self.stamps = {}  # Stands for the action that has made each pause and override.
        self.undoings = {}  # For each entry of the log that may be undone, what that does to the model.

    def play(self, length):
        try:
            self.begin()
            for name in self.dice.choices(list(STEPS), list(STEPS.values()), k=length):
                self.story.append(name)
                getattr(self, name)()
                self.compare()
            self.story.append("wind down")
            self.wind_down()
        except BaseException as error:
            error.add_note(f"seed {self.seed}:\n" + "\n".join(self.story[-80:]))
            raise

    def tell(self, *words):
        self.story.append("    " + " ".join(map(str, words)))

    def execute(self, *statements):
        self.store.write(lambda conn: [conn.execute(statement) for statement in statements])

    def read(self, query):
        return self.store.read(lambda conn: conn.execute(query).all())

    def chance(self, share):
        return self.dice.random() < share

    def announce(self, besides=None):
        """What a notifier does to a worker."""
        for worker in self.workers:
            if worker is not besides:
                worker.claimer.is_woken = True

    def begin(self):
        used = (table for table in schema.metadata.sorted_tables if table not in FIXED_TABLES)
        self.execute(*map(delete, used), update(clock).values(moment=START))
        self.change_a_rule("a")
        for key in SCHEDULES:
            self.declare_schedule(key)
        self.enqueue(), self.enqueue(), self.claim(wanted=1)

    # --- Enqueueing

    def given(self, drawn):
        """Returns the options as a user gives them."""
        moments = {name: from_micros(self.model.now + drawn[name] * SECOND) for name in MOMENTS if name in drawn}
        return drawn | moments

    def meant(self, drawn):
        """Returns the options in the model's units."""
        moments = {name: self.model.now + drawn[name] * SECOND for name in MOMENTS if name in drawn}
        return drawn | moments | {name: drawn[name] * SECOND for name in DURATIONS if name in drawn}

    def send(self, name, drawn, **route):
        change = next(self.changes)
        receipt = self.app.find_job(name).options(**self.given(drawn), **route).enqueue(change)
        self.tell("enqueue", name, drawn, "->", receipt.id, receipt.created)
        return receipt, name, change, drawn

    def expect(self, receipt, name, change, drawn, **more):
        known = set(self.model.jobs)
        job = self.model.enqueue(receipt.id, name, change, self.meant(drawn), **more)
        assert (receipt.id, receipt.created) == (job.id, job.id not in known)
        self.has_time_passed |= not receipt.created  # A twin may have taken an earlier time, as if by a timer.

    def any_name(self):
        return self.dice.choice([NAMES[0], *NAMES])

    @step(8)
    def enqueue(self, name=None, **fixed):
        """With a plain one behind it at times, so that there are lines to move up."""
        name, drawn = name or self.any_name(), draw.options(self.dice, **fixed)
        if self.chance(0.7):
            self.expect(*self.send(name, drawn))
        else:
            with self.app.engine.connect() as caller:
                sent = self.send(name, drawn, session=caller)
                if self.chance(0.7):
                    caller.commit(), self.expect(*sent)
                else:
                    self.tell("rolled back")
        if not fixed and self.chance(0.5):
            self.expect(*self.send(name, {one: drawn[one] for one in ("queue", "priority") if one in drawn}))
        # The guards of a claim notice new jobs with no notification, unless others' jobs are in the way.
        for worker in self.workers[2:]:
            worker.claimer.is_woken = True

    @step(6)
    def enqueue_a_twin(self):
        """Twice with a claim or a while between, so that it meets a twin in every state."""
        key, name = self.dice.choice(KEYS), self.any_name()
        same = {key: self.dice.choice([value for value in draw.OPTIONS[key] if value])}
        self.enqueue(name, **same, priority=-2)
        self.dice.choice([self.claim, lambda: self.pass_time(is_noticed=False)])()
        self.enqueue(name, **same)

    @step(3)
    def enqueue_from_a_job(self):
        """A job enqueues another, and succeeds. The new one may join its batch, or take over its unique key."""
        if not (worker := self.busiest_worker()).claims:
            return
        attempt, name, change = worker.claims.pop(), self.any_name(), next(self.changes)
        if not (parent := self.model.owner_of(*attempt.key)):
            return self.trade(worker, [self.end_attempt(attempt, draw.ending(self.dice))], 0, is_quick=True)
        joins = parent.is_member and not parent.batch.has_ended and self.chance(0.7)
        own_key = {"unique_key": parent.unique_key} if parent.unique_key else {}
        name = parent.name if own_key and self.chance(0.7) else name
        drawn = draw.options(self.dice, without=["debounce_key"] * joins, **own_key)
        hands_over = own_key and name == parent.name
        new = NewJob(name, JobOptions().updated(self.given(drawn))).changed(waits_for=parent.id if hands_over else None)
        new = new.changed(parent_id=parent.id)
        new = new.changed(batch_id=parent.batch.id, member_status=schema.MEMBER_OPEN) if joins else new
        arguments, place = [json.dumps({"change": change})], {"batch": parent.batch, "is_member": True} if joins else {}
        if self.chance(0.5):  # It goes on running, as one with `transaction=False` does.
            (receipt,) = self.store.write(new.insert, arguments)
            worker.claims.append(attempt)
            ends = False
        else:
            with contextlib.closing(JobTransaction(self.store, None, UNDISTURBED_JOB)) as transaction:
                (receipt,) = transaction.enqueue(new, arguments, in_session=False)
                transaction.commit_with_success(attempt)
            ends = True
        self.tell(parent.id, "enqueues", name, drawn, "->", receipt.id, receipt.created, "and succeeds" * ends)
        self.expect(receipt, name, change, drawn, by=parent, **place)
        if ends:
            self.model.finish(*attempt.key, Ending("succeeded"))
            worker.unreported.append((Outcome(attempt, "succeeded", committed=True), "succeeded"))
        self.announce()

    # --- Batches

    @step(5)
    def fill_a_batch(self):
        name, change, drawn = self.any_name(), next(self.changes), draw.options(self.dice, without=KEYS)
        call = self.app.find_job(name).options(**self.given(drawn)).call(change) if self.chance(0.8) else None
        on_failure, raises = self.dice.choice(["hold", "hold", "continue"]), self.chance(0.15)
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(self.app.engine.begin()) if self.chance(0.4) else None
            stack.enter_context(contextlib.suppress(ZeroDivisionError))  # The caller's transaction commits anyway.
            with self.app.batch(then=call, on_failure=on_failure, description="all", session=session) as block:
                # What a block that raises has done to an earlier twin would stay, so its keys are its own.
                fixed = {"priority": -3} | ({"unique_key": f"only {change}"} if raises else {})
                members = (draw.options(self.dice, without=["debounce_key"], **fixed) for _ in range(change % 4))
                route = {"batch": block} if self.chance(0.3) else {}
                sent = [self.send(self.any_name(), member, **route) for member in members]
                self.tell("batch", block.id, on_failure, "then", call and drawn, "raises" * raises)
                if raises:
                    raise ZeroDivisionError
        if not raises:
            batch = Batch(block.id, on_failure == "continue", call and (name, change, self.meant(drawn)))
            self.model.batches.append(batch)
            for one in sent:
                self.expect(*one, batch=batch, is_member=True)
            self.learn_ended_batches(must_end=[] if self.model.members(batch) else [batch])
            self.announce()

    @step(1)
    def cancel_a_batch(self):
        if not (model := self.model).batches:
            return
        batch = self.dice.choice(model.batches[-3:])
        self.tell(batch.id)
        then = model.jobs.get(batch.then_id)
        if batch.has_ended and not (then and model.cancel(then)):
            with pytest.raises((Refused, NotFound)):
                self.app.batches.cancel(batch.id)
            return
        self.app.batches.cancel(batch.id)
        batch.is_cancelled = True
        for job in model.members(batch):
            model.cancel(job)
        self.learn_ended_batches(must_end=[batch])
        self.announce()

    @step(3)
    def close_batches(self):
        Closer(self.store).close_complete()
        for batch in self.model.batches:
            if batch.is_cancelled and not batch.has_ended:
                for job in self.model.members(batch):
                    self.model.cancel(job)
        self.learn_ended_batches(must_end=self.model.batches)
        self.announce()

    def learn_ended_batches(self, must_end):
        """Only a complete batch ends, and those among `must_end` do. `then` is enqueued at that moment."""
        model, open_ones = self.model, [batch for batch in self.model.batches if not batch.has_ended]
        stored = {row.id: row for row in self.read(select(schema.batches))} if open_ones else {}
        for batch in open_ones:
            row = stored.get(batch.id)  # It goes with its last job.
            batch.has_ended = row is None or row.stage == schema.ENDED
            assert batch.has_ended == model.is_complete(batch) or not (batch.has_ended or batch in must_end)
            if batch.has_ended and batch.then and not batch.is_cancelled:
                batch.then_id = model.enqueue(row.then_id, *batch.then, batch=batch).id
            if batch.has_ended and row:
                members = model.members(batch)
                assert row.succeeded + row.failed + row.cancelled == len(members)
                assert self.app.batches.results(batch.id) == [job.result for job in members if job.result]

    # --- Schedules

    def declare_schedule(self, key):
        drawn = draw.options(self.dice, without=(*KEYS, *MOMENTS, "delay"))
        rules = {"cron": "* * * * *", "timezone": "UTC", "overlap": SCHEDULES[key]}
        rules["expires_after"] = drawn.get("expires_after")
        if self.chance(0.5):
            drawn = {name: drawn[name] for name in drawn.keys() & schedules.ScheduleOptions.__annotations__}
            self.in_either_manner("set", key, NAMES[0], params={"change": 0}, **drawn | rules | {"cron": "@yearly"})
            self.app.schedules.set_time(key, cron=rules["cron"])
        else:
            options = msgspec.structs.replace(JobOptions().updated(drawn), expires_after=None)
            declaration = schedules.declare(NAMES[0], '{"change":0}', options, rules)
            self.store.write(lambda conn: schedule_rows.declare(conn, {key: declaration}, rewrite=True))
        self.declared[key] = self.meant(drawn)
        self.model.alone |= {key} - {"crowded"}
        self.tell("schedule", key, drawn)

    def in_either_manner(self, verb, *arguments, **options):
        if self.chance(0.5):
            return getattr(self.app.schedules, verb)(*arguments, **options)
        return asyncio.run(getattr(self.app.schedules, f"{verb}_async")(*arguments, **options))

    @step(2)
    def run_a_schedule(self):
        key = self.dice.choice(list(SCHEDULES))
        if key not in self.declared:
            return self.declare_schedule(key)
        past = from_micros(START - next(self.changes) * MINUTE) if self.chance(0.3) else None
        is_busy = key in self.model.alone and self.model.open_runs(key)
        with pytest.raises(Refused) if is_busy else contextlib.nullcontext():
            self.app.schedules.run(key, occurrence=past)
        assert len(self.learn_runs()) == (not is_busy)

    @step(2)
    def fire_schedules(self):
        self.count_runs()
        busy = {key for key in self.model.alone if self.model.open_runs(key)}
        self.store.write(runs.fire, list(SCHEDULES), "by hand")
        for job in self.learn_runs():
            assert job.schedule not in {*busy, *self.model.paused}
            assert (job.schedule, job.occurrence) not in self.occurrences and job.occurrence <= self.model.now
            self.occurrences.add((job.schedule, job.occurrence))

    def count_runs(self):
        self.store.write(runs.tally, self.store.read(runs.ended))

    def learn_runs(self):
        """Which occurrences become jobs is the business of the tests of catch-up. All else is checked here."""
        job, learnt = schema.jobs.c, []
        query = select(job.id, job.schedule, job.occurrence, job.perform_at).where(job.schedule.is_not(None))
        for id, key, occurrence, perform_at in self.read(query.order_by(job.id)):
            if id not in self.model.jobs:
                options = self.declared[key] | {"perform_at": perform_at}
                learnt.append(self.model.enqueue(id, NAMES[0], 0, options, schedule=key, occurrence=occurrence))
                self.tell("run of", key, "->", id)
        self.announce()
        return learnt

    @step(0.3)
    def forget_a_schedule(self, key=None):
        if self.declared.pop(key := key or self.dice.choice(list(SCHEDULES)), None) is not None:
            if self.app.schedules.get(key).set_at_run_time and self.chance(0.7):
                assert self.in_either_manner("remove", key)
            else:
                self.app.schedules.forget(key)
            self.model.alone.discard(key), self.model.paused.pop(key, None)
            self.tell(key)

    # --- Time and work

    def move_clock(self, micros):
        self.model.now += micros
        self.execute(update(clock).values(moment=self.model.now))

    @step(6)
    def pass_time(self, seconds=None, is_noticed=None):
        seconds = seconds or self.dice.choice([1, 4, 5, 15, 60])
        self.tell(seconds, "s pass")
        self.move_clock(seconds * SECOND)
        self.has_time_passed = True
        freed = [job for job in self.model.jobs.values() if self.model.is_freed(job)]
        # A worker knows when a pause ends, and polls then.
        if self.model.end_pauses() or (self.chance(0.7) if is_noticed is None else is_noticed):
            self.trade(self.workers[0], [], 0, is_quick=False)
        assert self.has_time_passed or not any(map(self.model.is_freed, freed))

    def busiest_worker(self):
        return max(self.workers, key=lambda worker: len(worker.claims) + len(worker.unreported))

    @step(8)
    def claim(self, wanted=None):
        wanted = self.dice.randint(1, 4) if wanted is None else wanted
        self.trade(self.dice.choice(self.workers), [], wanted, is_quick=self.chance(0.5))

    @step(12)
    def work(self):
        """Several exchanges in a row, so that claims also go on from where the last one ended."""
        worker = self.busiest_worker()
        for _ in range(self.dice.randint(1, 3)):
            ending = [worker.claims.pop(0) for _ in range(self.dice.randint(0, 3)) if worker.claims]
            ended = [self.end_attempt(attempt, draw.ending(self.dice)) for attempt in ending]
            ended, worker.unreported = worker.unreported + ended, []
            self.trade(worker, ended, self.dice.randint(0, 3), is_quick=True)

    @step(2)
    def work_off_a_backlog(self):
        """A queue's next job becomes ready behind the place where the worker's last claim ended."""
        name, worker = self.any_name(), self.dice.choice(self.workers)
        for queue in [self.dice.choice(QUEUES), None] * 2:
            self.expect(*self.send(name, {"priority": -4} | ({"queue": queue} if queue else {})))
        self.announce()
        before = len(worker.claims)
        self.trade(worker, [], 2, is_quick=False)
        while len(worker.claims) > before and worker.claims[before].priority == -4:
            ending = Ending("succeeded", has_result=self.chance(0.5))
            self.trade(worker, [self.end_attempt(worker.claims.pop(before), ending)], 1, is_quick=True)

    @step(3)
    def overtake(self):
        """Operators act on a job while its attempt ends, and only then does the worker write what it has."""
        if not (worker := self.busiest_worker()).claims:
            return
        attempt, ending = worker.claims.pop(), draw.ending(self.dice)
        ended = self.end_attempt(attempt, ending) if ending.commits else None
        for verb in self.dice.choice([["reset"], ["reset", "delete"], ["fail", "delete"], ["cancel"]]):
            if job := self.model.jobs.get(attempt.id):
                self.act(verb, job, force=verb == "reset")
        self.store.write(attempt_rows.write_notes, {attempt: Notes("late")})
        self.claim()
        self.trade(worker, [ended or self.end_attempt(attempt, ending)], 1, is_quick=True)

    def commit_alone(self, attempt, result):
        transaction = JobTransaction(self.store, None, UNDISTURBED_JOB)
        with contextlib.closing(transaction), contextlib.suppress(ClaimLost):
            transaction.commit_with_success(attempt, result)
            return True
        return False

    def end_attempt(self, attempt, ending):
        """The outcome that the worker reports, and the verdict that it must get."""
        state, result = ending.state, f'{{"result":{attempt.number}}}' if ending.has_result else None
        is_committed = ending.commits and self.commit_alone(attempt, result)
        verdict = self.model.finish(*attempt.key, ending)
        self.tell(attempt.id, "ends:", ending, "->", verdict)
        if ending.commits:
            assert is_committed == (verdict == "succeeded")
            state, result = (state, result) if is_committed else ("failed", None)
        failure = None if state == "succeeded" else Failure("Error", "as planned")
        plans = {"pause": ending.pause / SECOND or None, "may_retry": ending.may_retry, "holds_lane": ending.holds_lane}
        notes = Notes("a line") if ending.has_log else None
        return Outcome(attempt, state, failure, notes, committed=is_committed, result=result, **plans), verdict

    def trade(self, worker, ended, wanted, is_quick):
        model, outcomes = self.model, [outcome for outcome, _ in ended]
        # A worker knows when the next deadline is, and when a rate lets a job through, and polls then.
        has_rate = any(model.rule(queue).rate for queue in QUEUES)
        is_poll = not is_quick or model.overdue() or (has_rate and self.has_time_passed)
        reply = worker.poll(wanted, outcomes) if is_poll else worker.trade(outcomes, wanted)
        self.tell("worker", self.workers.index(worker), "wants", wanted, "and gets", [one.id for one in reply.claims])
        assert reply.verdicts == {one.claim.key: verdict for one, verdict in ended if verdict != "succeeded"}
        for outcome, verdict in ended:
            if verdict == "retrying" and outcome.pause is None:
                self.learn_back_off(model.jobs[outcome.claim.id])
        if reply.has_polled:
            # What this very exchange has put back to waiting may expire only in the next.
            expired = model.expire(
                besides={outcome.claim.id for outcome, verdict in ended if verdict in PUT_BACK} - {*reply.expired}
            )
            assert sorted(reply.expired) == sorted(job.id for job in expired)
            self.has_time_passed = False
        may_fall_short = not reply.has_polled or bool(outcomes) or reply.may_have_more
        self.learn_freed_successors()
        self.accept(worker, reply.claims, wanted, may_fall_short)
        self.announce(besides=worker)
        must_charge = any(model.rule(one.queue).rate for one in reply.claims)
        if model.overdue() or must_charge or (may_fall_short and len(reply.claims) < wanted):
            self.trade(worker, [], wanted - len(reply.claims), is_quick=False)

    def learn_freed_successors(self):
        """A successor gets in line at one of the looks after its twin has finished, and never before."""
        if successors := [job for job in self.model.jobs.values() if job.waits_for and job.state == "waiting"]:
            phases = dict(self.read(select(schema.jobs.c.id, schema.jobs.c.phase)))
            for job in successors:
                if phases[job.id] != LATER:
                    assert not self.model.is_unfinished(job.waits_for)
                    job.waits_for = None

    def learn_back_off(self, job):
        ((job.perform_at,),) = self.read(select(schema.jobs.c.perform_at).where(schema.jobs.c.id == job.id))
        assert 0.8 <= (job.perform_at - self.model.now) / (RETRY_DELAY * SECOND * 2 ** (job.attempt - 1)) <= 1.2

    def accept(self, worker, claims, wanted, may_fall_short):
        """Lanes of equal priority may take their turns in any order, but no job passes a more urgent one or its own."""
        model, in_line = self.model, self.model.runnable()
        doubtful = model.beyond_rates(in_line)
        runnable = {job.id: job for job in in_line if worker.can_run(job) and job.name not in model.paused}
        assert len(claims) <= wanted and runnable.keys() >= {one.id for one in claims}
        taken = [runnable.pop(one.id) for one in claims]
        assert may_fall_short or len(claims) == wanted or doubtful.issuperset(runnable.values())
        for job in taken:
            rivals = (other for other in runnable.values() if other not in doubtful or other.queue == job.queue)
            assert not [other.id for other in rivals if other.must_start_before(job)]
            model.start(job)
        for claim, job in zip(claims, taken, strict=True):
            assert (claim.number, claim.attempt) == (job.claim, job.attempt)
            assert json.loads(claim.arguments)["change"] == job.change
            assert claim.exclusive == {name for name in ("queue", "schedule", *KEYS) if getattr(job, name)}
        worker.claims += claims

    # --- Operators

    def pick_a_job(self):
        """First its state and what it carries, or most picks would be plain jobs that wait."""
        candidates = list(self.model.jobs.values())
        for trait in (
            lambda job: job.state,
            lambda job: [not getattr(job, one) for one in ("batch", "schedule", *KEYS)],
        ):
            chosen = self.dice.choice(sorted({str(trait(job)) for job in candidates} or {""}))
            candidates = [job for job in candidates if str(trait(job)) == chosen]
        return self.dice.choice(candidates) if candidates else None

    @step(10)
    def act_on_a_job(self):
        verb = self.dice.choice([*get_args(Verb), "reset"])
        if job := self.pick_a_job():
            self.act(verb, job, force=verb == "reset" and self.chance(0.5))

    def act(self, verb, job, force=False):
        how = {"force": True} if force else {}
        was, is_allowed = replace(job), getattr(self.model, verb)(job, **how)
        if verb == "cancel":
            self.move_clock(1)  # A job's cancels are told apart by their times.
        self.tell(verb, job.id, how, is_allowed)
        with contextlib.nullcontext() if is_allowed else pytest.raises(Refused):
            getattr(self.app.jobs, verb)(job.id, **how)
            if verb == "cancel":
                self.note_cancel([(job, was)])
        self.learn_ended_batches(must_end=[job.batch] * is_allowed)
        self.announce()

    @step(6)
    def rerun(self):
        if not (old := self.pick_a_job()):
            return
        edits = {"queue": self.dice.choice([*QUEUES, None]), "priority": -1, "change": next(self.changes)}
        edits = {name: value for name, value in edits.items() if self.chance(0.3)}
        arguments = {"change": edits["change"]} if "change" in edits else None
        options = {"priority": edits.get("priority"), "queue": edits["queue"] or "-" if "queue" in edits else None}
        new = self.model.rerun(old, edits)
        self.tell(old.id, edits, bool(new))
        with contextlib.nullcontext() if new else pytest.raises(Refused):
            self.model.add(new, self.app.jobs.rerun(old.id, arguments, **options).id)
        if new and old.batch and old.batch.then_id == old.id:
            old.batch.then_id = new.id
        self.learn_ended_batches(must_end=[])
        self.announce()

    @step(4)
    def act_on_many(self, verb=None, state=None, is_clean_up=False):
        """It does to each job what the single action does. Of twins, the one with the latest arguments is reset."""
        if not (example := self.pick_a_job()):
            return
        model, verb, state = self.model, verb or self.dice.choice(get_args(Verb)), state or example.state
        narrower = self.dice.choice([{}, {"name": example.name}, {"queue": example.queue or "-"}])
        how = {"force": True} if verb == "reset" and self.chance(0.5) else {}
        chosen = [job for job in model.jobs.values() if job.state == state]
        chosen = [job for job in chosen if all((getattr(job, one) or "-") == narrower[one] for one in narrower)]
        chosen = [job for job in chosen if not (is_clean_up and model.is_spared_by_clean_up(job))]
        chosen.sort(key=lambda job: job.id if job.unique_key else -job.id)
        if verb == "reset":  # A run that holds its queue gives way to a later one that is reset with it.
            for job in chosen:
                job.has_only_slot &= bool(model.open_runs(job.schedule))
        before = {job: replace(job) for job in chosen}
        changed = [job for job in chosen if getattr(model, verb)(job, **how)]
        self.tell(verb, state, narrower, how, "changes", [job.id for job in changed])
        where = JobFilter(states=(state,), created_before=from_micros(model.now), **narrower)
        self.move_clock(1)  # A `then` that comes of this is no match.
        for job in changed if verb == "reset" else ():
            job.perform_at = max(job.perform_at, model.now)
        if is_clean_up:
            assert sum(deleting.delete_jobs(self.store, where)) == len(changed)
        else:
            assert self.app.jobs.preview(verb, where, **how).total >= len(changed)
            assert self.app.jobs.apply(verb, where, **how).changed == len(changed)
            if verb == "cancel" and changed:
                self.note_cancel([(job, before[job]) for job in changed])
        self.learn_ended_batches(must_end=[job.batch for job in changed])
        self.announce()

    @step(4)
    def move(self):
        """One job, or all of a name or a queue."""
        model = self.model
        if not (waiting := [job for job in model.jobs.values() if job.state == "waiting"]):
            return
        example = self.dice.choice(waiting)
        places = {"name": NAMES, "queue": [*QUEUES, None], "priority": [-1, 0, 1]}
        place = {one: self.dice.choice(places[one]) for one in self.dice.sample(list(places), self.dice.randint(1, 2))}
        narrower = self.dice.choice([{"id": example.id}, {"name": example.name}, {"queue": example.queue or "-"}])
        chosen = [job for job in waiting if all((getattr(job, one) or "-") == narrower[one] for one in narrower)]
        keys = [(job.unique_key, job.debounce_key) for job in chosen if job.unique_key or job.debounce_key]
        if "name" in place and len(keys) > len(set(keys)):  # Which of two twins gets the new name's key is left open.
            narrower, chosen = {"id": example.id}, [example]
        before = {job: {one: getattr(job, one) for one in places} for job in chosen}
        moved = [job for job in chosen if model.move(job, place)]
        self.tell(narrower, place, "moves", [job.id for job in moved])
        given = {one: "-" if value is None else value for one, value in place.items()}
        assert self.app.jobs.move(JobFilter().narrowed(narrower), **given).changed == len(moved)

        def move_back():
            there = [job for job in moved if job.id in model.jobs and vars(job) | before[job] | place == vars(job)]
            return sum(model.move(job, before[job]) for job in there)

        if moved:
            self.note_undoing(move_back)
        self.announce()

    def note_undoing(self, undo):
        self.undoings[self.app.reports.actions(limit=1)[0].id] = undo

    def note_cancel(self, pairs):
        """Each pair is a job, and a copy of it from before the cancel."""
        cancels = {job: job.cancel for job, _ in pairs}
        keys = [(job.name, job.unique_key, job.debounce_key) for job, _ in pairs if job.unique_key or job.debounce_key]
        runs = [job.schedule for job, _ in pairs if job.schedule]
        if len(keys) == len(set(keys)) and len(runs) == len(set(runs)):  # Which of two twins comes back is left open.
            self.note_undoing(lambda: sum(self.model.restore(job, was, cancels[job]) for job, was in pairs))

    def note_setting(self, settings, name, before):
        """`settings` are the model's pauses or overrides, in which the value of this name has just been replaced."""
        after, stamp = settings.get(name), self.stamps.get((id(settings), name))
        self.stamps[id(settings), name] = own_stamp = object()

        def put_back():
            is_over = isinstance(before, int) and before <= self.model.now  # That was the pause of a snooze.
            was = None if is_over else before
            is_unchanged = settings.get(name) == after and (not after or self.stamps[id(settings), name] is own_stamp)
            if not is_unchanged or not (was or after) or (name in SCHEDULES and name not in self.declared):
                return None
            settings.pop(name, None), settings.update({name: was} if was else {})
            self.stamps[id(settings), name] = stamp
            if settings is self.model.overrides:
                self.model.buckets.pop(name, None)
            return 0

        self.note_undoing(put_back)

    @step(6)
    def undo(self):
        """Mostly one of the latest actions, since older ones have little left to undo."""
        if not self.undoings:
            return
        id = self.dice.choice(list(self.undoings)[-self.dice.choice([1, 3, 20]) :])
        changed = self.undoings.pop(id)()
        self.tell("action", id, "->", changed)
        with pytest.raises(Refused) if changed is None else contextlib.nullcontext():
            assert not changed or self.app.actions.preview_undo(id).total >= changed
            assert self.app.actions.undo(id).changed == changed
        self.has_time_passed = True  # A job that was not due when it was cancelled may be so now.
        self.trade(self.workers[0], [], 0, is_quick=False)

    @step(1.5)
    def clean_up(self):
        self.act_on_many("delete", self.dice.choice(FINISHED), is_clean_up=True)

    @step(3)
    def pause_or_resume(self):
        name = self.dice.choice([*QUEUES, *NAMES, *self.declared, *self.model.paused, *self.model.paused])
        self.set_paused(name, name not in self.model.paused or self.chance(0.2))

    def set_paused(self, name, is_paused):
        self.tell(name, "paused" if is_paused else "resumed")
        operations = self.app.queues if name in QUEUES else self.app.types if name in NAMES else self.app.schedules
        before = self.model.paused.get(name)
        self.move_clock(1)  # Two pauses are told apart by their times.
        if is_paused:  # No notification is sent: a pause must hold without one.
            operations.pause(name)
            self.model.pause(name)
        else:
            operations.resume(name)
            del self.model.paused[name]
            self.announce()
        self.note_setting(self.model.paused, name, before)

    @step(1.5)
    def override_or_unset(self, queue=None):
        queue, limits = queue or self.dice.choice(QUEUES), draw.limits(self.dice)
        self.move_clock(1)
        if before := self.model.overrides.pop(queue, None):
            self.model.buckets.pop(queue, None)
            self.app.queues.unset(queue)
        else:
            with contextlib.nullcontext() if self.model.override(queue, limits) else pytest.raises(Refused):
                self.app.queues.set(queue, **limits)
        if before or queue in self.model.overrides:
            self.note_setting(self.model.overrides, queue, before)
        self.tell(queue, self.model.overrides.get(queue))
        self.announce()

    @step(1.5)
    def change_a_rule(self, queue=None):
        model, queue = self.model, queue or self.dice.choice(QUEUES)
        # Whether a job holds its queue again after `ordered` went off and on is left open.
        unfinished = (job for job in model.jobs.values() if job.queue == queue and job.state not in FINISHED)
        is_open = not model.rule(queue).ordered and any(job.has_held_queue for job in unfinished)
        model.set_rule(queue, Rule(**draw.limits(self.dice), ordered=self.chance(0.5) and not is_open))
        self.tell(queue, model.rules[queue])
        max_wait = self.dice.choice([None, 60])
        rules = {name: QueueRule(**asdict(rule), max_wait=max_wait) for name, rule in model.rules.items()}
        self.store.write(lambda conn: queue_settings.declare(conn, rules, NAMES, rewrite=True))
        self.announce()

    # --- What must hold

    def compare(self):
        """Each job is what the model says, with all that it carries, and none that could run is left parked."""
        model, rows = self.model, self.read(select(schema.jobs).order_by(schema.jobs.c.id))
        assert [row.id for row in rows] == sorted(model.jobs)
        for row in rows:
            job = model.jobs[row.id]
            stored = {**row._mapping, **json.loads(row.arguments), "meta": json.loads(row.meta or "null")}
            stored |= {"state": state_of(row.phase), "member_status": bool(row.member_status)}
            wanted = vars(job) | {"batch_id": job.batch and job.batch.id, "member_status": job.is_member}
            names = ("id", "name", "state", "claim", "attempt", "change", *MOMENTS, *CARRIED, *draw.OPTIONS)
            names = [name for name in names if name not in ("delay", "expires_after")]
            assert {name: stored[name] for name in names} == {name: wanted[name] for name in names}
            job.has_only_slot = row.slot == 0
        stored = {row.job_id: json.loads(row.result)["result"] for row in self.read(select(schema.results))}
        assert stored == {job.id: job.result for job in model.jobs.values() if job.result}
        if not self.has_time_passed:  # Else the next poll has work to do.
            nudged = {queue for (queue,) in self.read(select(schema.nudges.c.queue))}
            runnable = [job for job in model.runnable() if job.queue not in nudged]
            ready = {row.id for row in rows if row.phase == READY and row.queue not in nudged}
            assert {job.id for job in set(runnable) - model.beyond_rates(runnable)} <= ready
            assert ready <= {job.id for job in runnable}

    def wind_down(self):
        """Once nothing holds them up, all jobs and batches end. Deleting the jobs then leaves nothing behind."""
        model, success = self.model, Ending("succeeded")
        for name in list(model.paused):
            self.set_paused(name, False)
        for queue in list(model.overrides):
            self.override_or_unset(queue)
        while any(map(model.is_unfinished, model.jobs.values())) or not all(one.has_ended for one in model.batches):
            before = [(job.id, job.state) for job in model.jobs.values()]
            for worker in (one for one in self.workers if one.claims or one.unreported):
                ended = worker.unreported + [self.end_attempt(attempt, success) for attempt in worker.claims]
                worker.claims, worker.unreported = [], []
                self.trade(worker, ended, 0, is_quick=True)
            for job in [job for job in model.jobs.values() if job.state in ("failed", "expired")]:
                if job.holds_queue or job.is_member:
                    self.act("cancel", job)
            was_open = sum(not one.has_ended for one in model.batches)
            self.close_batches()
            self.pass_time(3_600, is_noticed=True)
            self.trade(self.workers[0], [], 50, is_quick=False)
            has_closed = was_open > sum(not one.has_ended for one in model.batches)
            assert has_closed or before != [(job.id, job.state) for job in model.jobs.values()], "all stands still"
        self.compare()
        for key in list(self.declared):
            self.forget_a_schedule(key)
        self.app.jobs.apply("delete", JobFilter())
        self.move_clock(2 * DAY)
        self.store.write(batch_rows.prune_empty, 86_400)
        self.workers[0].poll(0)
        others = (table for table in schema.metadata.sorted_tables if table not in LASTING_TABLES)
        assert not {table.name: rows for table in others if (rows := self.read(select(table)))}
