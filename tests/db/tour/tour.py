"""A use of Workhorse that is broad enough to send every statement it has. It starts no thread, so it never varies."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
from sqlalchemy import create_engine, text, update

from tests.db.tour import tour_stacks
from tests.db.tour.tour_boots import boot_a_host
from tests.db.tour.tour_history import keep_history
from tests.db.tour.tour_limits import use_limits
from tests.db.tour.tour_outbox import post_and_deliver
from tests.db.tour.tour_problems import look_for_decay
from tests.db.tour.tour_results import wait_for_results
from tests.db.tour.tour_run_time import set_schedules
from tests.db.tour.tour_undo import move_and_undo
from tests.support.exchanges import ByHand
from workhorse import JobFilter, NotFound
from workhorse.core import action_log, attempt_rows, finish, misfits
from workhorse.core.claim import Room
from workhorse.core.enqueue import NewJob
from workhorse.core.liveness import recovery, worker_rows
from workhorse.core.queues import queue_settings
from workhorse.core.queues.sweep import Sweep
from workhorse.db.connection import BATCH
from workhorse.history import activity
from workhorse.model.applications import Application
from workhorse.model.attempts import Failure, Notes, Outcome
from workhorse.model.options import JobOptions
from workhorse.model.queues import QueueRule
from workhorse.model.settings import WorkerSettings
from workhorse.schedules import retirement, runs, schedule_rows
from workhorse.tables import first_format, schema
from workhorse.transactions.job_transaction import JobTransaction

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
FAILURE = Failure("Error", "as planned", "a traceback")
NAMES = ["work", "command:shell"]
# What a transaction asks of its job, answered for one that is neither cancelled nor left behind.
UNDISTURBED_JOB = SimpleNamespace(
    blocking=lambda call, *_: call(), raise_if_cancelled=lambda: None, refuse_if_left_behind=lambda: None
)


class Tour:
    def __init__(self, app, connect):
        self.alias = create_engine(app.engine.url.set(database="alias"), creator=connect)
        self.app, self.store = app, app.jobs._unchecked
        self.work = app.job(lambda: None, name="work")
        self.other = app.job(lambda: None, name="other")
        app.schedule("tick", self.work, cron="* * * * *", timezone="UTC")
        app.command("shell", "true", cron="* * * * *", timezone="UTC")
        app.on_problem(lambda problem: None)

    def take(self):
        assert self.app.migrate() and not self.app.migrate()
        self.me = worker_rows.Identity("host", 1, "slot", 3_600, worker_rows.Profile(job_names=frozenset(NAMES)))
        self.me.id = self.store.write(lambda conn: worker_rows.register(conn, self.me, has_lock=True))
        self.exchange = ByHand(self.store, NAMES, worker_id=self.me.id)
        self.claimer = self.exchange.claimer
        for part in (
            self.upgrade,
            self.use_a_transaction,
            self.run_jobs,
            self.steer_queues,
            self.fire,
            self.look,
            self.operate,
            self.recover,
            self.flood,
            self.take_turns,
            self.keep_a_slot,
            self.put_back_a_misfit,
            lambda: tour_stacks.take(self.app, self.store),
            lambda: wait_for_results(self),
            lambda: boot_a_host(self),
            lambda: set_schedules(self),
            lambda: move_and_undo(self),
            self.prune,
        ):
            part()
        keep_history(self)
        use_limits(self)

    def execute(self, statement):
        self.store.write(lambda conn: conn.execute(statement))

    def upgrade(self):
        self.execute(text("ALTER TABLE workhorse_queue_rules DROP COLUMN declared_by"))
        self.execute(update(schema.meta).where(schema.meta.c.name == "revision").values(amount=0))
        assert self.app.schema_sql() and self.app.schema_sql(0) and self.app.migrate()

    def use_a_transaction(self):
        """A job's enqueue is written again after a rollback, under the id that it had."""
        self.work.options(queue="own").enqueue()
        (attempt,) = self.exchange.poll(1).claims
        transaction = JobTransaction(self.store, None, UNDISTURBED_JOB)
        session, write = transaction.open_session(), update(schema.meta).values(amount=schema.meta.c.amount)
        session.execute(write), session.commit(), session.execute(write)
        session.connection().connection.cursor().executemany("UPDATE workhorse_meta SET amount = amount", [{}])
        (child,) = transaction.enqueue(NewJob("work", JobOptions()), ["{}"], in_session=False)
        session.rollback()
        transaction.commit_with_success(attempt)
        transaction.close()
        self.app.jobs.cancel(child.id)

    def run_jobs(self):
        exchange, store = self.exchange, self.store
        self.work.options(max_lateness=1, timeout=5, retries=1, description="x").enqueue_many([{}] * 8)
        first, second = exchange.poll(2).claims
        third, fourth = exchange.trade([Outcome(first, "succeeded")], 2).claims
        assert store.write(finish.succeed_alone, second)
        store.write(attempt_rows.write_notes, {third: Notes("a line", 1e200, 2e200)})
        owned = store.read(self.claimer.load, sorted(store.read(self.claimer.owned)))
        assert [one.key for one in owned] == [third.key, fourth.key]
        exchange.poll(0, [Outcome(third, "failed", FAILURE), Outcome(fourth, "succeeded", notes=Notes("done"))])
        assert exchange.poll(0, [Outcome(third, "succeeded"), Outcome(first, "failed", FAILURE)]).verdicts
        exchange.poll(0, [Outcome(third, "failed", FAILURE)])
        self.work.options(delay=3_600).enqueue()
        self.work.options(perform_at=LONG_AGO, expires_at=LONG_AGO).enqueue()
        with self.alias.begin() as connection:
            keyed = self.work.options(unique_key="key", session=connection)
            assert [keyed.enqueue().created for _ in range(2)] == [True, False]
        reply = exchange.poll(10)
        assert reply.expired
        exchange.poll(0, [Outcome(one, "failed", FAILURE) for one in reply.claims])
        self.other.enqueue()

    def take_turns(self):
        """More jobs are ready than a survey lists, so it jumps from lane to lane and pages through the queues."""
        rules = {"wide": QueueRule(20)}
        self.store.write(lambda conn: queue_settings.declare(conn, rules, NAMES, rewrite=True))
        self.work.enqueue_many([{}] * 200)
        for queue, count in (("wide", 30), *((f"serial {n}", 3) for n in range(6))):
            self.work.options(queue=queue).enqueue_many([{}] * count)
        for names in (["work"], ["work", *(f"name {n}" for n in range(BATCH))]):
            for served in (None, ["serial*"], ["wide"], [None]):
                exchange = ByHand(self.store, names, served, worker_id=self.me.id)
                claims = exchange.poll(0).claims + exchange.poll(0).claims + exchange.poll(1).claims
                for _ in range(2):  # Where the queue still has ready jobs or others are in line, its settling waits.
                    claims = exchange.trade([Outcome(one, "succeeded") for one in claims], 1).claims
                exchange.poll(0, [Outcome(one, "succeeded") for one in claims])
            self.other.options(queue="theirs").enqueue()  # From now on, a survey must name the worker's own lanes.
        assert self.app.jobs.apply("delete", JobFilter()).changed

        for queue in "xyz":
            self.work.options(queue=queue).enqueue_many([{}] * 2)
        (first,) = self.exchange.poll(1).claims
        (second,) = self.exchange.trade([Outcome(first, "succeeded")], 1).claims
        self.exchange.poll(0, [Outcome(second, "succeeded")])
        assert self.app.jobs.apply("delete", JobFilter()).changed

    def keep_a_slot(self):
        job = self.app.schedules.run("shell")
        (claim,) = self.exchange.exchange.run([], Room(0, kept=frozenset({job.name})), is_poll=True).claims
        self.exchange.poll(0, [Outcome(claim, "succeeded")])

    def put_back_a_misfit(self):
        store, exchange = self.store, ByHand(self.store, ["misfit"], worker_id=self.me.id)
        self.app.job(lambda: None, name="misfit").enqueue()
        (attempt,) = exchange.poll(1).claims
        exchange.poll(0, [Outcome(attempt, "waiting", FAILURE)])
        assert store.read(misfits.sample, misfits.lane_for(attempt))[0] == "misfit"
        store.write(worker_rows.write_profile, self.me)
        store.read(worker_rows.unfit_lanes)

    def prune(self):
        self.execute(update(schema.actions).values(acted_at=1))
        assert self.store.write(action_log.prune, 60)

    def steer_queues(self):
        app, store = self.app, self.store
        for queue in ("a", "b", "c"):
            self.work.options(queue=queue, priority=-1).enqueue_many([{}] * 4)
        store.write(
            lambda conn: queue_settings.declare(conn, {"a": QueueRule(2), "b": QueueRule(1, True)}, NAMES, rewrite=True)
        )
        store.write(lambda conn: queue_settings.declare(conn, {"a": QueueRule(2)}, ["x"], rewrite=True, name="another"))
        self.exchange.poll(0)
        app.queues.pause("a", "a reason")
        app.queues.resume("a")
        app.queues.pause("c")
        for served in (["a"], ["b*", None], ["*"]):
            choosy = ByHand(store, NAMES, served, worker_id=self.me.id)
            claims = choosy.poll(1).claims + choosy.trade([], 1).claims
            choosy.poll(0, [Outcome(one, "failed", FAILURE) for one in claims])
        Sweep(store).nudge_forgotten()

    def fire(self):
        app, store = self.app, self.store
        for _ in range(2):
            store.write(lambda conn: schedule_rows.declare(conn, app.registry.schedules, rewrite=True))
        for name in ("old", "new"):
            store.write(retirement.note_owner, Application(name), ["tick"])
        store.write(retirement.note_removed, Application("new"), [])
        self.execute(update(schema.schedules).values(due_at=1, next_at=1))
        assert store.write(runs.fire, store.read(runs.upcoming, 1), "host:1").jobs == 2
        claims = {one.name: one for one in self.exchange.poll(50).claims if one.occurrence}
        self.exchange.poll(0, [Outcome(claims["command:shell"], "waiting"), Outcome(claims["work"], "failed", FAILURE)])
        assert store.write(finish.start, *self.exchange.poll(1).claims)
        assert store.write(runs.tally, store.read(runs.ended) | {0: "forgotten"})
        app.schedules.pause("tick")
        app.schedules.preview_resume("tick")
        app.schedules.resume("tick", skip_missed=True)
        app.schedules.run("tick")
        self.execute(update(schema.schedules).where(schema.schedules.c.name == "tick").values(next_at=2**52))
        app.schedules.resume("tick")
        assert store.read(schedule_rows.waits_in, "tick", None)
        misleading = msgspec.structs.replace(app.registry.schedules["tick"], cron="*/90 * * * *")
        self.execute(update(schema.schedules).values(declaration=msgspec.json.encode(misleading).decode()))
        store.write(first_format.convert_schedules)
        store.write(lambda conn: schedule_rows.declare(conn, app.registry.schedules, rewrite=True))

    def look(self):
        app, now = self.app, self.app.reports.now()
        filters = [
            JobFilter.parse(words)
            for words in ("", "state:finished", "state:waiting schedule:tick", "queue:a", "queue:- name:w* 7 word")
        ]
        filters += [JobFilter(worker_id=1, scheduled=True), JobFilter(error_type="Error", schedule="*")]
        filters += [JobFilter(finished_since=LONG_AGO, finished_before=now, created_before=now)]
        for where in filters:
            for job in app.jobs.list(where, limit=1):
                app.jobs.list(where, after=job)
            app.jobs.count(where, cap=10)
        for job in app.jobs.list():
            app.jobs.detail(job.id)
        app.queues.list(after="a"), app.queues.list(), app.queues.busiest()
        app.schedules.list(after="a", match="i"), app.schedules.get("tick")
        app.schedules.applications(["tick"])
        with pytest.raises(NotFound):
            app.schedules.get("unknown")
        self.store.write(activity.note_depth, self.me.token, 1)
        app.reports.summary(), app.reports.activity(), app.reports.totals(), app.reports.actions(before_id=9)
        self.execute(update(schema.activity).values(minute_at=1))
        self.store.write(activity.fold_old)
        look_for_decay(app, self.store)
        assert app.problems() and app.send_alerts()
        post_and_deliver(self.store)

    def operate(self):
        jobs = self.app.jobs
        first, second, third, *_ = jobs.list(state="started")
        jobs.cancel(first), jobs.fail(second), jobs.reset(third, force=True), jobs.cancel(second.id)
        for verb, states in (("reset", "failed"), ("cancel", "waiting"), ("reset", "cancelled"), ("delete", "waiting")):
            assert jobs.apply(verb, JobFilter.parse(f"state:{states}")).changed
        self.app.send_alerts()

    def recover(self):
        app, store, me = self.app, self.store, self.me
        self.work.enqueue()
        assert self.exchange.poll(1).claims
        app.workers.drain(me.id)
        assert store.write(
            lambda conn: worker_rows.beat(conn, me, 0, state="running", has_lock=True, memory_mb=1, error=None)
        )
        rescuer = recovery.Rescuer("host:2", 3_600, WorkerSettings(retry_delay=0), has_waited=True)
        self.execute(update(schema.workers).values(heartbeat_at=2**52))
        assert not store.write(recovery.recover, me.id, rescuer)
        self.execute(update(schema.workers).values(heartbeat_at=1))
        assert store.read(worker_rows.any_gone_with_jobs, 0) and store.read(worker_rows.suspects) == [me.id]
        recovered = store.write(recovery.recover, me.id, rescuer)
        assert recovered.lost and store.read(recovery.took_effect, recovered, rescuer.label)
        app.workers.drain(me.id)
        store.write(recovery.recover, me.id, rescuer)
        store.write(lambda conn: worker_rows.beat(conn, me, 0, state="running", has_lock=True, memory_mb=1, error=None))
        app.workers.report_boot_failure("slot", "an error")
        app.schedules.forget("tick")

    def flood(self):
        """More of everything than fits in one list."""
        many, soon = BATCH + 1, self.app.reports.now() + timedelta(days=1)
        self.work.options(perform_at=soon).enqueue_many([{}] * many)
        self.execute(update(schema.jobs).where(schema.jobs.c.phase == "later").values(sort_key=1, perform_at=1))
        names = ["work", *(f"name {n}" for n in range(many))]
        exchange = ByHand(self.store, names, worker_id=self.me.id)
        claims = exchange.poll(0).claims + exchange.poll(BATCH).claims + exchange.poll(BATCH).claims
        assert len(claims) >= many
        exchange.poll(0, [Outcome(one, "succeeded") for one in claims])
        assert self.app.jobs.apply("delete", JobFilter()).changed >= many
