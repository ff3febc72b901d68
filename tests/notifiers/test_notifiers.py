import logging
import tempfile
import threading
from urllib.parse import urlsplit

import pytest
from sqlalchemy.orm import Session

from tests.support.proxy import Proxy
from tests.support.servers import reserve_port
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Notifier, Workhorse
from workhorse.notifiers import RedisNotifier
from workhorse.notifiers.hub import Hub


def assert_wakes(url, notifier):
    """Between two apps, with a poll so rare that only a notification explains the start."""
    sender, receiver = Workhorse(url, notifier=notifier), Workhorse(url, notifier=notifier)
    noop, _ = (app.job(lambda: None, name="noop") for app in (sender, receiver))
    with receiver.worker(polling_interval="1h"):
        for queue in (None, "q", None):
            wait_for_state(sender, noop.options(queue=queue).enqueue(), "succeeded")
        with sender.engine.begin() as connection:
            job = noop.options(session=connection).enqueue()
        wait_for_state(sender, job, "succeeded")
    sender.close(), receiver.close()


@pytest.mark.parametrize("notifier", [None, "file"])
def test_default_and_file(app, url, notifier):
    assert_wakes(url, notifier)


@pytest.mark.databases("mariadb")
def test_redis(app, url, redis_url):
    assert_wakes(url, redis_url)


class Counting(Notifier):
    def __init__(self):
        self.seen = []
        self.count = lambda: None

    def notify(self):
        self.seen.append(self.count())


def test_only_due_jobs_are_announced_and_only_after_the_commit(app):
    notifier = Counting()
    notifier.count = lambda: int(app.jobs.count())
    app.bind(notifier=notifier)
    noop = app.job(lambda: None, name="noop")
    noop.options(delay="1h").enqueue()
    with Session(app.engine) as session:
        noop.options(session=session).enqueue()
        session.rollback()
        session.commit()
        noop.options(session=session).enqueue()
        with session.begin_nested():
            noop.options(session=session).enqueue()
        assert notifier.seen == []
        session.commit()
    with app.engine.begin() as connection:
        noop.options(session=connection).enqueue()
    wait_until(lambda: len(notifier.seen) == 2)
    assert notifier.seen == [3, 4]


class Broken(Notifier):
    def notify(self, *_):
        raise OSError("down")

    start = stop = notify


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("kind", ["raising", "unreachable"])
def test_a_failing_notifier_costs_only_latency(app, kind):
    reservation, closed_port = reserve_port()
    with reservation:
        app.bind(notifier=Broken() if kind == "raising" else f"redis://127.0.0.1:{closed_port}")
        noop = app.job(lambda: None, name="noop")
        with app.worker():
            wait_for_state(app, noop.enqueue(), "succeeded")


def test_each_outage_of_redis_is_reported_once(redis_url, caplog):
    caplog.set_level(logging.DEBUG, "workhorse.notifier")
    errors, woken = [], threading.Event()

    def levels():
        return [record.levelname for record in caplog.records if "RedisNotifier" in record.getMessage()]

    with Proxy(urlsplit(redis_url).port) as proxy:
        hub = Hub(RedisNotifier(f"redis://127.0.0.1:{proxy.port}"))
        hub.join(woken.set, errors.append)
        hub.join(second := lambda: None, errors.append)
        for outages in (1, 2):
            assert woken.wait(30)
            caplog.clear()
            proxy.refuse()
            hub.announce()
            wait_until(lambda: len(levels()) >= 2)
            assert (len(errors), levels().count("WARNING")) == (outages, 1)
            woken.clear()
            proxy.accept()
        hub.leave(second), hub.leave(woken.set)


def test_a_notifier_that_keeps_raising_is_reported_once():
    errors, hub = [], Hub(Broken())
    hub.join(lambda: None, errors.append)
    hub.announce(), hub.announce()
    assert [str(error) for error in errors] == ["down"]


def test_no_job_waits_in_a_busy_worker_while_another_is_idle(app):
    app.queue("q", concurrency=2)
    both = threading.Barrier(2)
    meet = app.job(lambda: both.wait(30), name="meet", queue="q")
    with app.worker(pool_size=1, polling_interval="1h"), app.worker(pool_size=1, polling_interval="1h"):
        for job in meet.enqueue_many([{}, {}]):
            wait_for_state(app, job, "succeeded")


def test_jobs_are_enqueued_and_run_with_no_writable_temporary_folder(app, url, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    with pytest.raises(FileNotFoundError):
        tempfile.gettempdir()

    assert_wakes(url, "file")
