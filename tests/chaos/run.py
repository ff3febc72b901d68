"""One run: feed the jobs, with faults or in calm, let the workers finish in peace, and collect the record.

The seed decides the jobs and the faults. How they interleave is up to the machine.
"""

import contextlib
import math
import random
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from sqlalchemy import exists, func, select
from sqlalchemy.exc import DBAPIError

from tests.chaos import application, crew, leftovers, shop, workload
from tests.chaos.clerk import Clerk
from tests.chaos.faults import ON_A_SERVER, ON_SQLITE, Faults, despite_outages
from tests.chaos.mix import jobs as mixed_jobs
from tests.chaos.mix.feeder import Feeder
from tests.chaos.mix.operators import VERBS, Operator
from tests.chaos.record import Record
from tests.chaos.shop import PATIENCE
from tests.support import servers
from tests.support.waiting import wait_until
from workhorse import DatabaseError
from workhorse.model.states import HELD, WAITING
from workhorse.tables import schema

SERVERS = {"sqlite": None, **servers.SERVERS}

_FAULTS_AT_ONCE = 3
# Of the jobs, these shares have one of the behaviours.
_SHARE_IN_CALM, _SHARE_IN_CHAOS = 0.25, 0.03
_DEPLOY_EVERY = 20  # Seconds
_LEAST_MIXED = 40  # Transactions of mixed jobs, and one more for each 50 other jobs.
_BACKLOG = 4_000  # The feeding waits here, so that the faults spread over all of the work.
# One statement, since a job may move from any phase to any other between two.
_HAS_WORK = select(
    exists().where(schema.jobs.c.phase.in_(WAITING + HELD) | schema.jobs.c.slot.is_not(None))
    | exists().where(schema.batches.c.stage != schema.ENDED)
    | exists(select(schema.nudges))
)
_DOUBLED = select(shop.ledger.c.job_id).group_by(shop.ledger.c.job_id).having(func.count() > 1)


def calm(database, folder, *, seed, jobs):
    """Run with no fault, and return the record."""
    with _started(database, folder, jobs, has_faults=False) as run:
        run.calm(seed)
    return run.record


def chaos(database, folder, *, seed, jobs, faults, weights=None):
    """Run under faults. Returns the record, and how many faults of each kind hit."""
    hits = Counter()
    with _started(database, folder, jobs, has_faults=True) as run:
        with run.asking(), run.mixing(seed, has_faults=True):
            run.storm(seed, faults, weights or (ON_A_SERVER if SERVERS[database] else ON_SQLITE), hits)
        run.finish()
    return run.record, hits


def without_the_fence(folder):
    """Reset running jobs on workers whose fence is broken, until one has committed twice. Returns the record."""
    with _started("sqlite", folder, 0, has_faults=True, flags=["broken-fence"]) as run:
        run.reset_until_doubled()
        run.finish()
    return run.record


@contextlib.contextmanager
def _started(database, folder, jobs, *, has_faults, flags=()):
    """Start the server and the workers. At the end, stop the workers and complete the record."""
    with contextlib.ExitStack() as stack:
        server = SERVERS[database] and stack.enter_context(SERVERS[database]())
        # A job that holds the GIL for 25 s keeps its neighbour's write lock for as long, and writers queue up behind.
        url = server.create_database("chaos") if server else f"sqlite:///{folder}/chaos.db?timeout={PATIENCE}"
        app = stack.enter_context(contextlib.closing(application.build(url, folder)))
        app.job(lambda **given: None, name="process", retries=application.RETRIES)  # Its code is in deployed.py.
        app.migrate()
        shop.create_tables(app.engine)
        port = server.port if server and has_faults else None
        # A worker that seems to be on another host has only its presence lock to show that it lives.
        remote = range(1, crew.SIZE, 2) if has_faults else range(crew.SIZE)
        members = [crew.Member(slot, url, port, folder, flags, is_remote=slot in remote) for slot in range(crew.SIZE)]
        for member in members:
            stack.callback(member.close)
            member.start()
        run = _Run(app, server, members, Record(folder, jobs))
        run.await_crew()
        try:
            yield run
        except (AssertionError, DatabaseError, DBAPIError) as error:  # The record may tell why.
            run.record.complaints.append(f"the run could not go on: {error}")
        else:
            run.stop_crew()
        run.collect()


class _Run:
    def __init__(self, app, server, members, record):
        self._app, self._server, self._members, self.record = app, server, members, record
        self._growing = members[crew.GROWING_SLOT]

    def _wait(self, predicate, what):
        def holds():
            for member in self._members:
                member.revive(self.record.has_worked)
            return despite_outages(predicate)

        wait_until(holds, PATIENCE, what)

    def await_crew(self):
        def is_complete():
            running = {worker.pid for worker in self._app.workers.list() if worker.state == "running"}
            return all(member.pids(member.supervisor) & running for member in self._members)

        self._wait(is_complete, "every worker to run")

    def calm(self, seed):
        """The application meets no fault either, so none of its calls is tried again."""
        is_fed, is_over = threading.Event(), threading.Event()
        clerk = Clerk(self._app, self.record, random.Random(f"clerk {seed}"))
        with ThreadPoolExecutor(3) as pool:
            deploying = pool.submit(self._deploy_until, is_fed, random.Random(f"deploys {seed}"))
            watching, clerking = pool.submit(self._watch_problems, is_over), pool.submit(clerk.work_until, is_fed)
            try:
                with self.asking(), self.mixing(seed, has_faults=False):
                    for batch, groups in self._batches(seed, _SHARE_IN_CALM):
                        workload.feed(self._app, batch, groups)
                    self._await_backlog_below(workload.BATCH)
                    self._await_growing_and_shrinking()
                is_fed.set()
                clerking.result()
                deploying.result()
                self.finish()
            finally:
                is_fed.set()
                is_over.set()
        watching.result()

    def _deploy_until(self, stop, dice):
        """Workers that come and go are no fault. Nor is a killed supervisor, whose workers finish their jobs."""
        while True:
            before = self._pids()
            dice.choice([one for one in self._members if one is not self._growing]).soft_restart()
            # The other slots serve all that these two do, so nothing is unserved meanwhile.
            self._members[dice.choice([crew.IGNORANT_SLOT, crew.CHOOSY_SLOT])].replace(workers_too=False)
            self._await_a_newcomer(before)
            if stop.wait(_DEPLOY_EVERY):
                return

    def _await_a_newcomer(self, known):
        wait_until(lambda: any(map(self.record.has_worked, self._pids() - known)), PATIENCE, "a new worker's first job")

    def _await_growing_and_shrinking(self):
        """A short run may need more jobs for that. Nothing else makes a worker of that slot leave."""

        def has_one_left():
            if len(self._growing.workers()) == 1 and not self._app.jobs.count(
                state="due", name="work", queue=None, cap=1
            ):
                self._app.find_job("work").enqueue_many([{"seconds": 0.2}] * 100)
            return len(self._growing.pids()) > len(self._growing.workers())

        self._wait(has_one_left, "an extra worker to come and go")

    def _pids(self):
        return {pid for member in self._members for pid in member.pids()}

    @contextlib.contextmanager
    def asking(self):
        """Meanwhile, a thread enqueues one job after another and waits for its result, as a request would."""
        answer, stop = self._app.find_job("answer").options(priority=-1), threading.Event()

        def ask():
            while not (stop.wait(0.1) and self.record.answers):
                id = despite_outages(answer.enqueue).id
                self.record.answers[id] = self._app.find_job("answer").wait(id, timeout=PATIENCE)

        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(ask)
            try:
                yield
            finally:
                stop.set()
            self._wait(asked.done, "the last result")
        asked.result()

    @contextlib.contextmanager
    def mixing(self, seed, *, has_faults):
        """Meanwhile, one thread enqueues mixed jobs, and two operators act on them."""
        app, record, stop, is_fed = self._app, self.record, threading.Event(), threading.Event()
        patiently = despite_outages if has_faults else lambda call, *args: call(*args)
        feeder = Feeder(app, record.mix, random.Random(f"mix {seed}"), patiently)
        without_pauses = {verb: weight for verb, weight in VERBS.items() if not verb.startswith("pause")}
        with ThreadPoolExecutor(3) as pool:
            tasks = [pool.submit(feeder.work_until, stop, _LEAST_MIXED + record.planned // 50)]
            tasks[0].add_done_callback(lambda _: is_fed.set())
            for number, verbs in enumerate((VERBS, without_pauses)):
                dice = random.Random(f"operator {number} {seed}")
                operator = Operator(app, record, dice, patiently, has_faults=has_faults)
                tasks.append(pool.submit(operator.work_until, is_fed, workload.deal(dice, verbs)))
            try:
                yield
            finally:
                stop.set()
        for task in tasks:
            task.result()

    def _watch_problems(self, stop):
        pids = {}
        while not stop.wait(0.25):
            pids |= {worker.id: worker.pid for worker in self._app.workers.list()}
            self.record.read_problems(self._app, pids)

    def storm(self, seed, wanted, weights, hits):
        faults, fault_dice = (
            Faults(self._app, self._server, self._members, self.record),
            random.Random(f"faults {seed}"),
        )
        names, active = workload.deal(fault_dice, weights), {}
        batches = math.ceil(self.record.planned / workload.BATCH)

        def collect_one():
            for future in wait(active, return_when=FIRST_COMPLETED).done:
                hits[active.pop(future)] += future.result() is not False

        def keep_up(count):
            while hits.total() + len(active) < count:
                if len(active) == _FAULTS_AT_ONCE:
                    collect_one()
                name = next(names)
                active[pool.submit(getattr(faults, name), random.Random(fault_dice.random()))] = name

        with ThreadPoolExecutor(_FAULTS_AT_ONCE) as pool:
            for batch, groups in self._batches(seed, _SHARE_IN_CHAOS):
                despite_outages(workload.feed, self._app, batch, groups)
                keep_up(wanted * (batch + 1) // batches)
            while active:
                collect_one()
                keep_up(wanted)

    def reset_until_doubled(self):
        faults, dice = Faults(self._app, self._server, self._members, self.record), random.Random(1)

        def is_doubled():
            self._app.find_job("work").enqueue(writes=True, seconds=0.5)
            faults.reset(dice)
            with self._app.engine.connect() as connection:
                return connection.scalar(_DOUBLED)

        self._wait(is_doubled, "a job to write twice")

    def _batches(self, seed, share):
        for batch, groups in enumerate(workload.plan(random.Random(f"jobs {seed}"), self.record.planned, share)):
            self.record.delayed |= {
                one["number"] for _, options, group in groups if "delay" in options for one in group
            }
            if batch % 5 == 0:
                self._await_backlog_below(_BACKLOG)
            yield batch, groups

    def _await_backlog_below(self, size):
        self._wait(lambda: self._app.jobs.count(state="due", cap=size) < size, "the backlog to shrink")

    def finish(self):
        """The workers must finish everything. Their only help is that failed jobs which hold others are cancelled."""
        self.await_crew()
        calm_since = despite_outages(self._app.reports.now)
        self._wait(lambda: self._schedules_have_reached(calm_since), "the schedules to go on")
        self.record.closing_at = time.monotonic()
        for schedule in self._app.schedules.list():
            self._app.schedules.pause(schedule.key)
        self._wait(self._is_finished, "all jobs to finish")

    def stop_crew(self):
        for member in self._members:
            member.supervisor.terminate()
        for member in self._members:
            member.await_exit(PATIENCE, self.record.has_worked)

    def _schedules_have_reached(self, moment):
        """One that makes up for every second in turn may lag for long. The others must be up to date."""
        schedules = self._app.schedules.list()
        return all(
            one.last_job_id and (one.next_at > moment or one.key == "all-in-turn")
            for one in schedules
            if one.key != mixed_jobs.SCHEDULE
        )

    def _is_finished(self):
        Operator(self._app, self.record, random, None, has_faults=False).clear_the_way(["cancel"])
        with self._app.engine.connect() as connection:
            return not connection.scalar(_HAS_WORK)

    def collect(self):
        record = self.record
        for member in self._members:
            record.killed_at |= member.killed_at
            record.complaints += member.exits
            record.on_this_host |= set() if member.is_remote else member.pids()
            record.workers.append([pid for pid in member.pids() if record.has_worked(pid)])
        record.read_files()
        with self._app.engine.connect() as connection:
            record.read_database(connection)
        with_results = [row.id for row in record.rows.values() if row.name in ("answer", "process")]
        record.results = {id: self._app.jobs.get(id).result for id in with_results}
        answers = [row.id for row in record.mix.rows.values() if row.name == mixed_jobs.ANSWER]
        record.mix.results = {id: self._app.jobs.get(id).result for id in answers}
        record.leftovers = leftovers.after_clean_up(self._app)
