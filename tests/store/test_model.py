"""The store against a plain model, under random sequences of all that can happen to jobs and queues.

No worker runs, so there is no sweep: whatever makes a job runnable must itself see that it gets its turn.
WORKHORSE_MODEL_EXAMPLES=500 makes a long search of it.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from sqlalchemy import BigInteger, Column, MetaData, Table, delete, insert, select, update

from tests.store.plain_model import Batch, Ending, Job, Model
from tests.store.tour import UNDISTURBED_JOB
from tests.support.exchanges import ByHand
from workhorse import NotFound, Refused
from workhorse.db.dialects.oracle import Oracle
from workhorse.model.attempts import Failure, Outcome
from workhorse.model.errors import ClaimLost
from workhorse.model.options import JobOptions
from workhorse.model.queues import QueueRule, Served
from workhorse.model.states import LATER, PARKED, READY, state_of
from workhorse.model.times import SECOND, from_micros
from workhorse.store import exchange, schema
from workhorse.store.batches.closer import Closer
from workhorse.store.jobs import survey
from workhorse.store.jobs.enqueue import NewJob
from workhorse.store.queues import queue_settings
from workhorse.transactions.job_transaction import JobTransaction

LONG_SEARCH = int(os.environ.get("WORKHORSE_MODEL_EXAMPLES", 0))
START, RETRY_DELAY = 1_800_000_000 * SECOND, 10
NAMES, QUEUES = ("common", "rare"), ("a", "b")
WORKERS = [(NAMES, None), (NAMES, None), (NAMES[:1], None), (NAMES, ["a", None]), (NAMES, ["b*"])]

clock = Table("clock", MetaData(), Column("moment", BigInteger), Column("id", BigInteger, primary_key=True, default=1))

queues = st.sampled_from(QUEUES)
limits = st.sampled_from([1, 1, 2, 3])
picks = st.integers(0, 30)
new_jobs = st.fixed_dictionaries(
    {
        "name": st.sampled_from([NAMES[0], *NAMES]),
        "queue": st.sampled_from(["a", None, *QUEUES]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "retries": st.integers(0, 2),
        "delay": st.sampled_from([0, 0, 0, 5, 20]),
        "expires_in": st.sampled_from([None, None, 5, 30]),
        "unique_key": st.sampled_from([None, None, None, "k", "K"]),
    }
)
ENDINGS = {
    "failed": Ending("failed"),
    "succeeded": Ending("succeeded"),
    "committed": Ending("succeeded"),
    "returned": Ending("succeeded", result=True),
    "committed with a result": Ending("succeeded", result=True),
    "cancelled": Ending("cancelled"),
    "gave up": Ending("failed", may_retry=False),  # By `Fail`, or by an error outside `retry_on`.
    "asked for a retry": Ending("failed", pause=7 * SECOND),
    "snoozed": Ending("snoozed", pause=5 * SECOND),
    "snoozed its lane": Ending("snoozed", pause=15 * SECOND, holds_lane=True),
}
endings = st.sampled_from([*ENDINGS, "failed"])


class Worker(ByHand):
    def __init__(self, store, number, names, served):
        super().__init__(store, names, served, worker_id=number, retry_delay=RETRY_DELAY)
        self.names, self.served = names, Served.of(served)
        self.claims = []
        self.exchange.closer.close_complete = lambda: False  # The machine chooses the moment.

    def can_run(self, job):
        return job.name in self.names and self.served.includes(job.queue)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, app, store):
        super().__init__()
        self.app, self.store, self.model = app, store, Model(START)
        self.workers = [Worker(store, number, *abilities) for number, abilities in enumerate(WORKERS, 1)]
        self.has_time_passed = False
        self.changes = itertools.count(1)
        tables = (schema.jobs, schema.attempts, schema.unique_keys, schema.nudges, schema.queue_pauses)
        tables += (schema.name_pauses, schema.queue_overrides, schema.results, schema.debounce_keys, schema.batches)
        self.execute(*map(delete, tables), update(clock).values(moment=START))

    def execute(self, *statements):
        self.store.write(lambda conn: [conn.execute(statement) for statement in statements])

    def read(self, query):
        return self.store.read(lambda conn: conn.execute(query).all())

    def announce(self, besides=None):
        """What a notifier does to a worker."""
        for worker in self.workers:
            if worker is not besides:
                worker.claimer.is_woken = True

    def declare_rules(self):
        rules = {queue: QueueRule(*rule) for queue, rule in self.model.rules.items()}
        self.store.write(lambda conn: queue_settings.declare(conn, rules, NAMES, rewrite=True))
        self.announce()

    @initialize(limit=limits, ordered=st.booleans(), backlog=st.lists(new_jobs, min_size=3, max_size=5))
    def begin(self, limit, ordered, backlog):
        self.model.set_rule("a", limit, ordered)
        self.declare_rules()
        self.enqueue(backlog)
        self.claim(0, wanted=1, is_quick=False)

    @rule(jobs=st.lists(new_jobs, min_size=1, max_size=2))
    def enqueue(self, jobs):
        """Each with a plain one behind it, so that there are lines to move up."""
        for job in jobs:
            self.enqueue_one(**job)
            self.enqueue_one(**job | {"delay": 0, "expires_in": None, "unique_key": None})
        # The guards of a claim notice new jobs with no notification, unless others' jobs are in the way.
        for worker in self.workers[2:]:
            worker.claimer.is_woken = True

    def enqueue_one(self, name, delay, expires_in, batch=None, **options):
        model = self.model
        expires_in = None if options["unique_key"] else expires_in
        expires_at = expires_in and model.now + expires_in * SECOND
        timing = {"delay": delay, "expires_at": expires_at and from_micros(expires_at)}
        receipt = self.app.find_job(name).options(**options, **timing).enqueue()
        if twin := model.key_holder(options["unique_key"]):
            assert (receipt.id, receipt.created) == (twin.id, False)
        else:
            assert receipt.created and receipt.id > max(model.jobs, default=0)
            due_at = model.now + delay * SECOND
            model.add(Job(receipt.id, name, perform_at=due_at, expires_at=expires_at, batch=batch, **options))

    @rule(name=st.sampled_from(NAMES), queue=st.sampled_from([None, "b"]), delay=st.sampled_from([0, 5]), who=picks)
    def debounce(self, name, queue, delay, who):
        """Twice with a claim between, so that the second often meets a twin that runs."""
        model, options = self.model, {"queue": queue, "priority": -4, "retries": 1, "debounce_key": "d"}
        for wanted in (1, 0):
            change, twins = next(self.changes), model.twins(name, "d")
            receipt = self.app.find_job(name).options(**options, delay=delay).enqueue(change)
            if twins and twins[-1].state == "waiting":
                assert (receipt.id, receipt.created) == (twins[-1].id, False)
                twins[-1].change = change
            else:
                assert receipt.created
                times = {"perform_at": model.now + delay * SECOND, "expires_at": None}
                ahead = twins[-1] if twins else None
                model.add(Job(receipt.id, name, unique_key=None, waits_for=ahead, change=change, **times, **options))
            self.announce()
            self.claim(who, wanted, is_quick=False)

    @precondition(lambda self: any(self.model.key_holder(key) for key in "kK"))
    @rule(key=st.sampled_from("kK"))
    def hand_a_key_over(self, key):
        if (job := self.model.key_holder(key)) and job.state == "started":
            new = NewJob(job.name, JobOptions(unique_key=key, waits_for=job.id, retries=0))
            (receipt,) = self.store.write(new.insert, ["{}"])
            assert receipt.created
            self.model.add(
                Job(receipt.id, job.name, None, 0, 0, self.model.now, None, key, waits_for=job, handed_by=job)
            )
            self.announce()

    @rule(jobs=st.lists(new_jobs, max_size=2), goes_on=st.booleans())
    def fill_a_batch(self, jobs, goes_on):
        then = self.app.find_job(NAMES[0]).call()
        with self.app.batch(then=then, on_failure="continue" if goes_on else "hold") as block:
            self.model.batches.append(batch := Batch(block.id, goes_on))
            for job in jobs:
                self.enqueue_one(**job | {"priority": -4}, batch=batch)
        self.learn_ended_batches(must_end=not self.model.members(batch) and [batch])
        self.announce()

    @precondition(lambda self: self.model.batches)
    @rule(pick=picks)
    def cancel_a_batch(self, pick):
        model = self.model
        batch = model.batches[pick % len(model.batches)]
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

    def learn_ended_batches(self, must_end):
        """Exactly the complete batches among `must_end` have ended since the last call."""
        model, stored = self.model, {row.id: row for row in self.read(select(schema.batches))}
        for batch in model.batches:
            row = stored.get(batch.id)  # It goes with its last job.
            if not batch.has_ended and batch in (must_end or ()) and model.is_complete(batch):
                batch.has_ended = True
                if not batch.is_cancelled:
                    batch.then_id = row.then_id
                    model.add(Job(row.then_id, NAMES[0], None, 0, 0, model.now, None, None))
            assert (row is None or row.stage == schema.ENDED) == batch.has_ended

    @rule(seconds=st.sampled_from([5, 15, 60]), is_noticed=st.sampled_from([True, True, False]))
    def pass_time(self, seconds, is_noticed):
        self.model.now += seconds * SECOND
        self.execute(update(clock).values(moment=self.model.now))
        self.has_time_passed = True
        freed = [job for job in self.model.jobs.values() if self.model.is_freed(job)]
        if self.model.end_pauses():  # A worker knows when a pause ends, and polls then.
            self.claim(0, wanted=0, is_quick=False)
            self.announce()
        elif is_noticed:
            self.claim(0, wanted=0, is_quick=False)
        assert self.has_time_passed or not any(map(self.model.is_freed, freed))

    @rule(job=new_jobs, queue=queues)
    def expire_at_the_front(self, job, queue):
        self.enqueue([job | {"queue": queue, "priority": -2, "delay": 0, "expires_in": 1, "unique_key": None}])
        self.claim(0, wanted=0, is_quick=False)
        self.pass_time(1, is_noticed=True)

    @rule(job=new_jobs, queue=queues, who=picks)
    def work_off_a_backlog(self, job, queue, who):
        """A queue's next job becomes ready behind the place where the worker's last claim ended."""
        urgent = job | {"priority": -3, "delay": 0, "unique_key": None}
        self.enqueue([urgent | {"queue": queue}, urgent | {"queue": None}])
        worker = self.workers[who % len(self.workers)]
        before = len(worker.claims)
        self.trade(worker, [], 2, is_quick=False)
        while len(worker.claims) > before and worker.claims[before].priority == urgent["priority"]:
            self.trade(worker, [self.end_attempt(worker.claims.pop(before), "succeeded")], 1, is_quick=True)

    @rule(who=picks, wanted=st.integers(0, 4), is_quick=st.booleans())
    def claim(self, who, wanted, is_quick):
        self.trade(self.workers[who % len(self.workers)], [], wanted, is_quick)

    @rule(rounds=st.lists(st.tuples(st.lists(endings, max_size=3), st.integers(0, 3)), min_size=1, max_size=4))
    def work(self, rounds):
        """Several exchanges in a row, so that claims also go on from where the last one ended."""
        worker = max(self.workers, key=lambda worker: len(worker.claims))
        for ways, wanted in rounds:
            outcomes = [self.end_attempt(worker.claims.pop(0), way) for way in ways if worker.claims]
            self.trade(worker, outcomes, wanted, is_quick=True)

    @precondition(lambda self: any(worker.claims for worker in self.workers))
    @rule(way=endings)
    def overtake(self, way):
        """A running job is reset by force and claimed again, and only then does the old attempt end."""
        worker = max(self.workers, key=lambda worker: len(worker.claims))
        attempt = worker.claims.pop()
        if job := self.model.jobs.get(attempt.id):
            self.act("reset", job, force=True)
        self.claim(1, wanted=3, is_quick=False)
        self.trade(worker, [self.end_attempt(attempt, way)], 0, is_quick=True)

    def commit_alone(self, attempt, result):
        transaction = JobTransaction(self.store, None, UNDISTURBED_JOB)
        with contextlib.closing(transaction), contextlib.suppress(ClaimLost):
            transaction.commit_with_success(attempt, result)
            return True
        return False

    def end_attempt(self, attempt, way):
        """The outcome that the worker reports, and the verdict that it must get."""
        ending = dataclasses.replace(ENDINGS[way], result=ENDINGS[way].result and attempt.number)
        state, result = ending.state, ending.result and f'{{"result":{ending.result}}}'
        is_committed = way.startswith("committed") and self.commit_alone(attempt, result)
        verdict = self.model.finish(attempt.id, attempt.number, ending)
        if way.startswith("committed"):
            assert is_committed == (verdict == "succeeded")
            state, result = (state, result) if is_committed else ("failed", None)
        failure = None if state == "succeeded" else Failure("Error", "as planned")
        plans = {"pause": ending.pause / SECOND or None, "may_retry": ending.may_retry, "holds_lane": ending.holds_lane}
        return Outcome(attempt, state, failure, committed=is_committed, result=result, **plans), verdict

    def trade(self, worker, ended, wanted, is_quick):
        outcomes = [outcome for outcome, _ in ended]
        # A worker knows when the next deadline is, and polls then.
        is_poll = not is_quick or self.model.overdue()
        reply = worker.poll(wanted, outcomes) if is_poll else worker.trade(outcomes, wanted)
        expected = {one.claim.key: verdict for one, verdict in ended if verdict != "succeeded"}
        assert reply.verdicts == expected
        for outcome, verdict in ended:
            if verdict == "retrying" and outcome.pause is None:
                self.learn_back_off(self.model.jobs[outcome.claim.id])
        if reply.has_polled:
            # What this very exchange has put back to waiting expires in the next.
            expired = self.model.expire(besides=[outcome.claim.id for outcome in outcomes])
            assert sorted(reply.expired) == [job.id for job in expired]
            self.has_time_passed = False
        may_fall_short = not reply.has_polled or bool(outcomes) or reply.may_have_more
        self.learn_freed_successors()
        self.accept(worker, reply.claims, wanted, may_fall_short)
        self.announce(besides=worker)
        if self.model.overdue() or (may_fall_short and len(reply.claims) < wanted):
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
        runnable = {j.id: j for j in self.model.runnable() if worker.can_run(j) and j.name not in self.model.paused}
        assert len(claims) <= wanted if may_fall_short else len(claims) == min(wanted, len(runnable))
        taken = [runnable.pop(one.id) for one in claims]
        for job in taken:
            assert not [other for other in runnable.values() if other.must_start_before(job)]
            self.model.start(job)
        assert [(one.number, one.attempt) for one in claims] == [(job.claim, job.attempt) for job in taken]
        assert [json.loads(one.arguments).get("change", 0) for one in claims] == [job.change for job in taken]
        worker.claims += claims

    @precondition(lambda self: self.model.jobs)
    @rule(verb=st.sampled_from(["reset", "force", "cancel", "fail", "delete"]), pick=picks, pick_state=picks)
    def operate(self, verb, pick, pick_state):
        states = sorted({job.state for job in self.model.jobs.values()})  # First the state, or most picks would wait.
        candidates = [job for job in self.model.jobs.values() if job.state == states[pick_state % len(states)]]
        job, force = candidates[pick % len(candidates)], {"force": True} if verb == "force" else {}
        self.act("reset" if force else verb, job, **force)

    def act(self, verb, job, **force):
        if getattr(self.model, verb)(job, **force):
            getattr(self.app.jobs, verb)(job.id, **force)
            self.learn_ended_batches(must_end=[job.batch])
        else:
            with pytest.raises(Refused):
                getattr(self.app.jobs, verb)(job.id, **force)
        self.announce()

    @precondition(lambda self: not all(batch.has_ended for batch in self.model.batches))
    @rule()
    def close_batches(self):
        Closer(self.store).close_complete()
        for batch in self.model.batches:
            if batch.is_cancelled and not batch.has_ended:
                for job in self.model.members(batch):
                    self.model.cancel(job)
        self.learn_ended_batches(must_end=self.model.batches)
        self.announce()

    @rule(name=st.sampled_from(QUEUES + NAMES))
    def pause_or_resume(self, name):
        operations = self.app.queues if name in QUEUES else self.app.types
        if self.model.paused.pop(name, None):
            operations.resume(name)
            self.announce()
        else:  # No notification is sent: a pause must hold without one.
            operations.pause(name)
            self.model.pause(name)

    @precondition(lambda self: self.model.paused)
    @rule(name=st.sampled_from(QUEUES + NAMES))
    def pause_what_has_snoozed(self, name):
        if name in self.model.paused:
            (self.app.queues if name in QUEUES else self.app.types).pause(name)
            self.model.pause(name)

    @rule(queue=queues, limit=limits)
    def override_or_unset(self, queue, limit):
        if self.model.overrides.pop(queue, None):
            self.app.queues.unset(queue)
        else:
            with contextlib.nullcontext() if self.model.override(queue, limit) else pytest.raises(Refused):
                self.app.queues.set(queue, concurrency=limit)
        self.announce()

    @rule(queue=queues, step=st.integers(1, 3), ordered=st.booleans())
    def change_rule(self, queue, step, ordered):
        limit = (self.model.rule(queue)[0] + step - 1) % 3 + 1
        # Whether a job holds its queue again after `ordered` went off and on is left open.
        running_or_waiting = (job for job in self.model.jobs.values() if job.state in ("started", "waiting"))
        is_open = not self.model.rule(queue)[1] and any(
            j.has_held_queue for j in running_or_waiting if j.queue == queue
        )
        self.model.set_rule(queue, limit, ordered and not is_open)
        self.declare_rules()

    @invariant()
    def only_the_claim_that_succeeded_has_left_a_result(self):
        for job in self.model.jobs.values():
            if job.claim > 1 or job.result:
                assert self.app.jobs.get(job.id).result == job.result

    @invariant()
    def jobs_agree_and_none_is_left_parked(self):
        job = schema.jobs.c
        rows = self.read(select(job.id, job.phase, job.claim, job.attempt, job.queue).order_by(job.id))
        stored = [(row.id, state_of(row.phase), row.claim, row.attempt) for row in rows]
        assert stored == [(one.id, one.state, one.claim, one.attempt) for one in self.model.jobs.values()]
        if not self.has_time_passed:  # Else the next poll has work to do.
            nudged = {queue for (queue,) in self.read(select(schema.nudges.c.queue))}
            waiting = [row for row in rows if row.phase in (READY, PARKED, LATER) and row.queue not in nudged]
            runnable = {one.id for one in self.model.runnable() if one.queue not in nudged}
            assert {row.id for row in waiting if row.phase == READY} == runnable


# All in which Oracle's statements differ from the others', apart from their spelling.
ORACLES_MANNER = {
    **{name: getattr(Oracle, name) for name in ("claims_by", "combines_updates", "compares_pairs", "direct_drivers")},
    **{name: getattr(Oracle, name) for name in ("among", "among_rows", "beyond", "each", "distinct", "union_member")},
}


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


@pytest.mark.timeout(max(120, LONG_SEARCH * 2))
@pytest.mark.parametrize("manner", [{}, ORACLES_MANNER], ids=["own manner", "oracle's manner"])
@pytest.mark.parametrize("front", [128, 2], ids=["short lanes", "long lanes"])
def test_the_store_does_what_the_model_does(app, manner, front, monkeypatch):
    for name in NAMES:
        app.job(lambda change=0: None, name=name)
    store = with_own_clock(app, manner)
    # No time passes for an exchange, so it polls only for a reason. Short fronts make it jump through the lanes.
    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(survey, "_FRONT", front)

    quick = settings(
        # Most of the logic is shared, so most of the examples go where they are cheapest.
        max_examples=LONG_SEARCH or (15 if store.sql.single_writer and not manner else 4),
        stateful_step_count=40,
        derandomize=True,
        database=None,
        # Shrinking takes minutes, so it is left to the long search.
        phases=[Phase.generate, *[Phase.shrink] * bool(LONG_SEARCH)],
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(lambda: StoreMachine(app, store), settings=quick)
