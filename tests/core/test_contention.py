"""Many workers, and transactions that stay open."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from sqlalchemy import text

from tests.support.exchanges import ByHand
from tests.support.servers import PgBouncer, Postgres
from tests.support.tables import write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import current_job
from workhorse.core.claim import Claimer
from workhorse.core.queues import nudges
from workhorse.core.queues.settle import Settler
from workhorse.model.attempts import Outcome
from workhorse.model.queues import Served
from workhorse.tables.store import Store

on_servers = pytest.mark.databases("mariadb", "postgres")


def test_three_processes_work_off_a_mix_of_jobs(shop):
    work, awaiting = shop.work, shop.app.find_job("awaiting")
    work.enqueue_many([{}] * 1_000)
    awaiting.options(priority=1).enqueue_many([{}] * 300)
    work.options(delay=0.5).enqueue_many({"number": n, "writes": True, "fails": n % 2 == 0} for n in range(1, 201))
    for number in range(50):
        (work, awaiting)[number % 2].options(queue=f"q{number}").enqueue_many([{}] * 10)
    workers = [shop.start_worker(wait=False) for _ in range(3)]
    shop.wait_until_done()

    shop.assert_each_ran_once_and_queues_in_order(2_000)
    assert written(shop.app.engine) == list(range(1, 201, 2))
    assert shop.app.jobs.count(state="failed") == 100
    assert [worker.poll() for worker in workers] == [None] * 3


@pytest.fixture
def exchange(shop):
    """A worker's side of the database, with no threads, so that a test decides when it acts."""
    store = Store(shop.url)
    yield ByHand(store, ["work"])
    store.close()


@pytest.mark.databases("mariadb")
def test_a_deadlock_in_an_exchange_is_charged_to_no_job(shop, exchange):
    first, second = shop.work.enqueue_many([{}, {}])
    shop.work.options(delay="1h").enqueue_many([{}] * 200)
    outcomes = [Outcome(claim, "succeeded") for claim in exchange.poll(2).claims]

    def status(name):
        return rival.scalar(text(f"SELECT `count` FROM information_schema.innodb_metrics WHERE name = 'lock_{name}'"))

    with ThreadPoolExecutor() as pool, shop.app.engine.connect() as rival:
        before = status("deadlocks")
        # The bigger transaction survives.
        big = "UPDATE workhorse_jobs FORCE INDEX (PRIMARY) SET description = 'big' WHERE id >= :id"
        rival.execute(text(big), {"id": second.id})
        reply = pool.submit(exchange.trade, outcomes, 0)
        wait_until(lambda: status("row_lock_current_waits"))
        rival.execute(text("UPDATE workhorse_jobs SET description = 'mine' WHERE id = :id"), {"id": first.id})
        assert status("deadlocks") > before
        rival.rollback()
        assert reply.result().verdicts == {}
    assert [(job.id, job.attempt) for job in shop.app.jobs.list(state="succeeded")] == [(second.id, 1), (first.id, 1)]


@on_servers
def test_a_job_that_ends_while_another_worker_settles_its_queue_lets_the_next_one_start(shop, exchange):
    in_queue = shop.work.options(queue="q")
    in_queue.enqueue()
    (claim,) = exchange.poll(1).claims
    behind = in_queue.enqueue()

    def settle_as_another_worker(conn):
        seen = nudges.first(conn, 10)
        assert Settler().settle(conn, ["q"]).busy == set()
        assert exchange.poll(1, [Outcome(claim, "succeeded")]).claims == []
        nudges.remove(conn, list(seen))

    with contextlib.closing(Store(shop.url)) as other:
        other.write(settle_as_another_worker)
    assert [claim.id for claim in exchange.poll(1).claims] == [behind.id]


@contextlib.contextmanager
def open_claim(shop, count):
    """Claims, and rolls back at the end."""
    store = Store(shop.url)
    with contextlib.closing(store.connect()) as conn:
        if "postgres" in shop.url:
            conn.command("SET idle_in_transaction_session_timeout = 0")
        elif store.sql.is_mariadb:
            conn.command("SET idle_transaction_timeout = 0")
        store.sql.begin(conn)
        claimer = Claimer(999, "other", ["work"], Served())
        claimer.survey(conn)
        yield claimer.claim(conn, count, guarded=False)
        store.sql.end(conn, "ROLLBACK")


@on_servers
@pytest.mark.parametrize("queue", [None, "q"])
def test_claims_and_enqueues_do_not_block_each_other(shop, queue):
    work = shop.work.options(queue=queue)
    shop.work.enqueue()
    with open_claim(shop, 10) as claims:
        assert len(claims) == 1
        work.enqueue(), work.options(priority=-1).enqueue()
    with shop.app.engine.connect() as caller:
        work.options(session=caller, priority=-2).enqueue()
        shop.app.worker().drain()
        assert shop.app.jobs.count(state="succeeded") == 3


@on_servers
@pytest.mark.parametrize("queues", [None, ["-"]])
def test_an_open_claim_leaves_the_other_jobs_to_other_workers(shop, queues):
    shop.work.enqueue_many([{}] * 1_000)
    with open_claim(shop, 100):
        shop.app.worker(queues=queues).drain()
    assert shop.app.jobs.count(state="succeeded") == 900


@on_servers
def test_an_urgent_job_does_not_start_beside_an_uncommitted_claim(shop):
    in_queue = shop.work.options(queue="q")
    first, second = in_queue.enqueue_many([{}, {}])
    shop.app.worker(queues=["other"]).drain()  # It makes the first one ready.
    with contextlib.ExitStack() as stack:
        with open_claim(shop, 10) as claims:
            assert [claim.id for claim in claims] == [first.id]
            urgent = in_queue.options(priority=-1).enqueue()
            stack.enter_context(shop.app.worker())
            for _ in range(3):
                wait_for_state(shop.app, shop.work.enqueue(), "succeeded")
            assert {event.queue for event in shop.events()} == {"None"}
        wait_for_state(shop.app, second, "succeeded")
    ran = [event.job for event in shop.events("begin") if event.queue == "q"]
    assert sorted(ran[:2]) == [first.id, urgent.id] and ran[2:] == [second.id]


@on_servers
@pytest.mark.not_on_mysql("it has no timeout for an idle transaction")
def test_a_worker_stopped_inside_an_exchange_holds_nobody_up_for_long(shop):
    in_queue = shop.work.options(queue="q").enqueue_many([{}] * 3)
    frozen = shop.start_worker(fault="stop in exchange")
    wait_until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    with shop.app.worker():
        wait_for_state(shop.app, shop.work.enqueue(), "succeeded")
        wait_for_state(shop.app, in_queue[-1], "succeeded")
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "the database is back" in frozen.output())
    shop.assert_each_ran_once_and_queues_in_order(4)


@pytest.mark.databases("postgres")
def test_jobs_that_use_up_a_poolers_connections_can_still_enqueue_with_a_key(url, open_shop, shared_server, require):
    require(PgBouncer.missing())
    with PgBouncer(shared_server(Postgres)) as pooler:
        shop, pool_size = open_shop(pooler.url(url.rpartition("/")[2])), 20  # PgBouncer's default.
        all_connected = threading.Barrier(pool_size)

        @shop.app.job
        def parent():
            write(current_job().session, 1)
            all_connected.wait(30)
            shop.work.options(unique_key=f"key {current_job().id}").enqueue()

        parent.enqueue_many([{}] * pool_size)
        shop.app.worker(pool_size=pool_size).drain()
        assert shop.app.jobs.count(state="succeeded") == 2 * pool_size


@pytest.mark.databases("postgres")
def test_four_workers_behind_a_transaction_pooler(url, open_shop, shared_server, require):
    require(PgBouncer.missing())
    with PgBouncer(shared_server(Postgres)) as pooler:
        shop = open_shop(pooler.url(url.rpartition("/")[2]))
        workers = [shop.start_worker(wait=False) for _ in range(4)]
        wait_until(lambda: len(shop.app.workers.list()) == 4)
        for number in range(1, 201):
            shop.work.options(queue=f"q{number % 5}").enqueue(number, writes=True)
        shop.wait_until_done()

        shop.assert_each_ran_once_and_queues_in_order(200)
        assert written(shop.app.engine) == list(range(1, 201))
        assert not any(worker.has_presence_lock for worker in shop.app.workers.list())
        with shop.app.engine.connect() as connection:
            ours = "(SELECT oid FROM pg_database WHERE datname = current_database())"
            assert not connection.scalar(
                text(f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database = {ours}")
            )
        assert not any("ERROR" in worker.output() for worker in workers)
