"""What only Workhorse has to show: settings, refusals, the sandbox, and what operators can do to a task."""

import subprocess
import sys
import threading
from datetime import UTC, datetime

import psutil
import pytest
from sqlalchemy import func, select, update

from tests.celery.conftest import NO_BROKER
from tests.support.waiting import wait_for_state, wait_until
from workhorse import InvalidInput, Refused, Workhorse
from workhorse.tables import schema
from workhorse.testing import sandbox

on_sqlite = pytest.mark.databases("sqlite")


def installed(app, broker=NO_BROKER, **settings):
    from celery import Celery

    from workhorse.celery import install

    celery = Celery("tests", broker=broker, set_as_current=False, fixups=[])
    celery.conf.update({"worker_pool": "threads", **settings})
    install(app, celery)
    return celery


def task(celery, function=lambda *args, **kwargs: None, name="work", **options):
    def run(*args, **kwargs):
        return function(*args, **kwargs)

    return celery.task(run, name=name, shared=False, lazy=False, **options)


def test_those_who_do_not_use_it_import_none_of_it():
    code = "import sys, workhorse.app, workhorse.cli.root; print([name for name in sys.modules if 'celery' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['workhorse.model.celery_names']\n"


@pytest.mark.parametrize(("broker", "order"), [(NO_BROKER, [0, 3, 9]), ("amqp://127.0.0.1:1", [9, 3, 0])])
def test_the_direction_of_priority_is_the_old_brokers(broker, order):
    app, ran = Workhorse(), []
    work = task(installed(app, broker), ran.append)
    with sandbox(app) as jobs:
        for priority in (3, 0, 9):
            work.apply_async([priority], priority=priority)
        jobs.run()
    assert ran == order


def test_a_sandbox_runs_retries_and_chains_and_raises_the_tasks_error():
    app = Workhorse()
    celery = installed(app, worker_pool="prefork")
    flaky = task(celery, lambda self: self.request.retries or self.retry(countdown=600), bind=True)
    invert = task(celery, lambda number: 1 / number, "invert")
    with sandbox(app) as jobs:
        result = (flaky.s() | invert.s()).delay()
        with pytest.raises(Refused, match="in a sandbox only run"):
            result.get()
        jobs.run(within="1h")
        assert result.get() == 1
        invert.delay(0)
        with pytest.raises(ZeroDivisionError):
            jobs.run()


def test_a_revoked_step_and_a_revoked_retry_never_run():
    app, ran = Workhorse(), []
    celery = installed(app)
    work = task(celery, ran.append)

    def revoke_itself(self):
        celery.control.revoke(self.request.id)
        self.retry(countdown=0)

    with sandbox(app) as jobs:
        steps, retried = (work.si(1) | work.si(2)).delay(), task(celery, revoke_itself, "again", bind=True).delay()
        steps.revoke()
        jobs.run(within="1m")
        assert (ran, steps.state, retried.state, app.jobs.get(retried.id).attempt) == ([1], "REVOKED", "REVOKED", 1)


@on_sqlite
def test_a_reset_begins_the_retries_afresh_and_a_rerun_takes_other_arguments(app):
    seen = []

    def divide(self, number, by):
        seen.append(self.request.retries)
        return number / by

    celery = installed(app)
    options = {"autoretry_for": [ZeroDivisionError], "max_retries": 1, "default_retry_delay": 0}
    result = celery.task(divide, name="divide", bind=True, shared=False, **options).delay(6, 0)
    job = app.jobs.get(result.id)
    with app.worker():
        wait_for_state(app, job, "failed")
        app.jobs.reset(job.id)
        wait_until(lambda: len(seen) == 4)
        assert wait_for_state(app, job, "failed").error == "ZeroDivisionError: division by zero"
        assert wait_for_state(app, app.jobs.rerun(job.id, {"by": 2}), "succeeded").result == 3
    assert seen == [0, 1, 0, 1, 0]


@on_sqlite
def test_a_queue_that_no_setting_names_has_no_limit_either(app):
    both = threading.Barrier(2)
    work = task(installed(app), lambda: both.wait(30))
    results = [work.apply_async(queue="invented") for _ in range(2)]
    with app.worker():
        assert sorted(result.get(60) for result in results) == [0, 1]


@on_sqlite
def test_a_rate_holds_for_a_task_that_was_sent_by_name(app, url):
    task(installed(app), rate_limit="1/h")
    sender = installed(other := Workhorse(url))
    results = [sender.send_task("work") for _ in range(2)]
    with app.worker(queues=["celery"]):
        wait_until(lambda: app.jobs.count(queue="work@celery") == 2 and app.jobs.count(state="succeeded"))
    assert sorted(result.state for result in results) == ["PENDING", "SUCCESS"]
    other.close()


@on_sqlite
def test_an_unknown_task_waits_for_a_worker_that_has_it(app):
    result = installed(app).send_task("billing.charge", [7])
    with app.worker():
        wait_until(lambda: "billing.charge" in app.jobs.detail(result.id).explanation)
    assert result.state == "PENDING"


def test_a_route_gives_a_task_its_queue_and_retries():
    app, tries = Workhorse(), []
    work = task(installed(app), lambda: tries.append(1) or 1 / (len(tries) - 1))
    app.route("wo*", queue="search", retries=1)
    with sandbox(app) as jobs:
        result = work.delay()
        jobs.run(within="1m")
        assert (result.get(), app.jobs.get(result.id).queue) == (1, "search")
    assert "search" not in app.registry.queue_rules  # So it runs one at a time, as a route's queue does.


def test_exchanges_route_as_a_broker_would():
    from celery.exceptions import QueueNotFound
    from kombu import Exchange, Queue

    app, topics = Workhorse(), Exchange("topics", "topic")
    queues = [Queue("celery", topics, "task.#"), Queue("feeds", topics, "feed.*")]
    work = task(installed(app, task_queues=queues))
    with sandbox(app):
        assert app.jobs.get(work.apply_async(exchange="topics", routing_key="feed.import").id).queue == "feeds"
        assert app.jobs.get(work.delay().id).queue == "celery"
        with pytest.raises(QueueNotFound, match="no queue in task_queues"):
            work.apply_async(exchange="topics", routing_key="feed.a.b")


def test_hooks_and_masks_apply_and_hidden_arguments_stay_hidden():
    from workhorse.model.text import masked

    app, seen = Workhorse(), []
    app.on_enqueue(lambda new: new.meta.update(tenant="globex"))
    work = task(installed(app), lambda self, card: seen.append(card) or self.request.retries or self.retry(), bind=True)
    with sandbox(app) as jobs:
        result = work.apply_async(kwargs={"card": "4111"}, kwargsrepr="{'card': ...}", link=work.si("4111"))
        jobs.run(within="1h")
        job = app.jobs.get(result.id)
        assert (job.attempt, job.meta["tenant"], job.arguments) == (2, "globex", {"kwargsrepr": "{'card': ...}"})
        assert "4111" not in str(masked(job.meta)) and set(seen) == {"4111"}


def test_old_states_are_deleted_but_not_those_of_unfinished_tasks(app):
    celery = installed(app)
    waiting = task(celery).apply_async(countdown=3_600)
    for id in (waiting.id, "old"):
        celery.backend.store_result(id, None, "SENT")
    celery.control.revoke("never sent")
    with app.engine.begin() as connection:
        connection.execute(update(schema.task_states).values(written_at=0))
    celery.backend.store_result("new", None, "SENT")
    app.settings_for({})
    app.find_job("workhorse.celery.forget_old_states")()
    assert [celery.AsyncResult(id).state for id in (waiting.id, "old", "new")] == ["SENT", "PENDING", "SENT"]
    with app.engine.connect() as connection:
        assert connection.scalar(select(func.count()).select_from(schema.task_states)) == 2


@pytest.mark.parametrize(
    "fields", [(5, 4, "fri", 13), ("*/15", "8-17", "mon-fri"), (0, 0, "*/2", "*/10", "1,6"), (30, 7, "sun", "1-7")]
)
def test_a_crontab_occurs_when_it_does_for_celery(fields):
    from celery.schedules import crontab

    app, given = Workhorse(), crontab(*fields)
    celery = installed(app, timezone="Asia/Tokyo", beat_schedule={"entry": {"task": "work", "schedule": given}})
    task(celery)
    app.settings_for({})
    moment = datetime(2030, 1, 1, tzinfo=UTC)
    for _ in range(12):
        given.nowfun = lambda moment=moment: moment.astimezone(celery.timezone)
        expected = moment + given.remaining_estimate(given.nowfun())
        moment = app.registry.schedules["entry"].calendar.after(moment)
        assert moment == expected


def unusual_schedule():
    from celery.schedules import BaseSchedule

    return {"beat_schedule": {"dawn": {"task": "work", "schedule": type("solar", (BaseSchedule,), {})()}}}


def broadcast():
    from kombu.common import Broadcast

    return {"task_queues": [Broadcast("everyone")]}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda: {"task_serializer": "pickle"}, "task_serializer is 'pickle'"),
        (lambda: {"beat_scheduler": "django_celery_beat.schedulers:DatabaseScheduler"}, "would never run"),
        (lambda: {"beat_schedule": {"typo": {"task": "wrok", "schedule": 5}}}, "'typo' .* no task 'wrok'"),
        (unusual_schedule, "'dawn' .* a solar has no counterpart"),
        (broadcast, "'everyone' is a broadcast"),
    ],
)
def test_a_setting_that_would_lose_work_is_refused_at_start(settings, words):
    app = Workhorse("sqlite:///unused.db")
    task(installed(app, **settings()))
    with pytest.raises(InvalidInput, match=words):
        app.worker()


def test_what_needs_a_broker_says_so_and_events_are_dropped():
    from kombu.exceptions import EncodeError

    app = Workhorse()
    celery = installed(app, task_send_sent_event=True)
    work = task(celery, lambda self: self.send_event("halfway"), bind=True)
    for call in (celery.control.inspect().active, celery.control.ping, celery.control.purge):
        with pytest.raises(Refused, match="needs a broker"):
            call()
    with sandbox(app) as jobs:
        with pytest.raises(EncodeError, match="cannot use the serializer 'pickle'"):
            work.apply_async(serializer="pickle")
        with pytest.raises(EncodeError, match="the limit is 6 MB"):
            work.delay("x" * 7_000_000)
        with celery.connection() as connection:
            result = work.apply_async(connection=connection)
        jobs.run()
        assert result.state == "SUCCESS" and app.jobs.count() == 1


def test_a_database_that_is_down_raises_as_a_broker_does(tmp_path):
    from kombu.exceptions import OperationalError

    (tmp_path / "jobs.db").write_text("This is no database. " * 10)
    with pytest.raises(OperationalError, match=r"jobs\.db"):
        task(installed(Workhorse(f"sqlite:///{tmp_path}/jobs.db"))).delay()


def test_the_dry_run_names_what_differs_and_a_child_is_replaced_after_its_tasks(shop):
    shop.env |= {"SHOP_DATABASE": "sqlite:///jobs.db", "SHOP_CONCURRENCY": "1"}
    more = """
celery.conf.update(worker_max_tasks_per_child=2, worker_send_task_events=True)

@celery.task(bind=True)
def pid(self):
    self.update_state(state="PROGRESS")  # The connection that this opens is no reason to replace the process.
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)
"""
    shop.write("shop/main.py", shop.read("shop/main.py") + more)
    shown = shop.run("run", "--app", "shop.main:app", "--dry-run").stdout
    for words in (
        "shop.tasks.limited: all workers now share its rate_limit of 4/s",
        "worker_send_task_events has no effect",
        "inspect()",
        "unlucky: 5 4 13 * +5 Europe/Berlin",
        "pool size 1",
    ):
        assert words in shown
    send = [sys.executable, "-c", "from shop.main import pid; [pid.delay() for _ in range(3)]"]
    subprocess.run(send, cwd=shop.folder, env=shop.env, check=True)
    assert shop.run("run", "--app", "shop.main:app", "--drain", "--queue", "celery").returncode == 0
    first, second, third = shop.read("pids").split()
    assert first == second != third


def test_celerys_own_beat_does_not_start(shop):
    shop.env["SHOP_DATABASE"] = "sqlite:///jobs.db"
    beat = shop.start("-A", "shop.main:celery", "beat", program="celery")
    assert beat.wait(60) and "start `workhorse run` instead" in beat.output()


def test_a_queue_takes_its_rule_from_the_settings_file_and_a_schedule_there_its_task(shop):
    shop.env["SHOP_DATABASE"] = "sqlite:///jobs.db"
    shop.write(
        "workhorse.toml",
        """
        app = "shop.main:app"
        queues.mail = {concurrency = 2}
        schedules.sum = {job = "shop.tasks.add", every = "1h", params = {x = 1, y = 2}}
        """,
    )
    shown = shop.run("run", "--dry-run")
    assert "mail: 2 jobs at a time" in shown.stdout and "sum: every 60m" in shown.stdout, shown.stderr


def test_a_hook_that_fails_the_attempt_holds_the_next_step_back():
    app, ran = Workhorse(), []
    work = task(installed(app), ran.append)

    @app.around_job
    def audit(job):
        yield
        raise PermissionError

    with sandbox(app) as jobs:
        steps = (work.si(1) | work.si(2)).delay()
        with pytest.raises(PermissionError):
            jobs.run()
        assert (ran, app.jobs.count(), type(steps.parent.result)) == ([1], 1, PermissionError)


def test_of_the_idle_processes_one_stays(shop):
    shop.env |= {"SHOP_DATABASE": "sqlite:///jobs.db", "SHOP_CONCURRENCY": "2"}
    more = """
import workhorse.runners.process.pool

workhorse.runners.process.pool.IDLE_FOR = 0
celery.conf.beat_schedule.clear()
"""
    shop.write("shop/main.py", shop.read("shop/main.py") + more)
    send = "from shop import main, tasks; [tasks.at_most_once.delay('gate') for _ in range(2)]"
    subprocess.run([sys.executable, "-c", send], cwd=shop.folder, env=shop.env, check=True)
    worker = shop.start("run", "--app", "shop.main:app")
    wait_until(lambda: shop.read("events").count("waits") == 2, 60)
    family = psutil.Process(worker.pid).children(recursive=True)
    children = [one for one in family if "job_process import main" in " ".join(one.cmdline())]
    shop.write("gate", "")
    wait_until(lambda: not all(one.is_running() for one in children))
    assert len(psutil.wait_procs(children, 1)[1]) == 1
