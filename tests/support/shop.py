"""Runs the application of shop_app.py in real workers."""

import functools
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from sqlalchemy import make_url

from tests.support import shop_app
from tests.support.proxy import Proxy
from tests.support.tables import create_entries
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


class Event(NamedTuple):
    kind: str
    job: int
    queue: str
    pid: int


class OneWorker:
    """A `workhorse run` with one worker. The pid is the worker's, and the signals of faults go there."""

    def __init__(self, supervisor):
        self.output, self.poll, self.wait = supervisor.output, supervisor.poll, supervisor.wait
        self.terminate, self.kill = supervisor.terminate, supervisor.kill
        self._supervisor = supervisor

    @functools.cached_property
    def process(self):
        return wait_until(self._supervisor.workers, what="the worker's process")[0]

    @property
    def pid(self):
        return self.process.pid

    def send_signal(self, number):
        self.process.send_signal(number)

    def wait_until_stopped(self):
        wait_until(lambda: all(psutil.Process(one.id).status() == "stopped" for one in self.process.threads()))


class Shop:
    """The fault tests' application on one database, with real `workhorse run` processes."""

    def __init__(self, url, project):
        self.url, self.project = url, project
        self.app = shop_app.build(url, project.folder)
        self.app.migrate()
        create_entries(self.app.engine)
        self.work = self.app.find_job("work")
        project.write("jobs.py", "from tests.support.shop_app import from_environment\napp = from_environment()\n")

    def start_worker(self, *arguments, url=None, wait=True, **environment):
        environment = {f"SHOP_{name.upper()}": str(value) for name, value in environment.items()}
        self.project.env = {"PYTHONPATH": str(ROOT), "SHOP_URL": url or self.url, **environment}
        process = OneWorker(self.project.start("run", "--processes", 1, "--app", "jobs:app", *arguments))
        if wait:
            wait_until(lambda: f":{process.pid} started" in process.output(), what="the worker to start")
        return process

    def events(self, kind=None):
        lines = (line.split() for line in self.project.read("record").split("\n")[:-1])  # Only whole ones.
        return [Event(what, int(id), queue, int(pid)) for what, id, queue, pid in lines if kind in (None, what)]

    def open_gate(self, process=None):
        self.project.write(f"gate-{process.pid}" if process else "gate", "")

    def wait_until_done(self, timeout=90):
        wait_until(lambda: not self.app.jobs.count(state="waiting,running", cap=0).capped, timeout, "all jobs to end")

    def assert_each_ran_once_and_queues_in_order(self, count):
        assert sorted(event.job for event in self.events("begin")) == sorted(
            job.id for job in self.app.jobs.list(limit=None)
        )
        assert len(self.events("begin")) == count
        lines = {}
        for event in self.events():
            lines.setdefault(event.queue, []).append((event.job, event.kind))
        lines.pop("None", None)
        assert all(line == sorted(line) for line in lines.values())


@pytest.fixture
def open_shop(project):
    shops = []
    yield lambda url: shops.append(Shop(url, project)) or shops[-1]
    for one in shops:
        one.app.close()


@pytest.fixture
def proxy(url):
    with Proxy(make_url(url).port) as proxy:
        yield proxy


@pytest.fixture
def shop(open_shop, url):
    return open_shop(url)
