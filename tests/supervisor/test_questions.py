"""A supervisor reaches the database through its workers, so it works however the application connects."""

import signal
import urllib.request

import pytest

from tests.support.servers import reserve_port
from tests.support.waiting import wait_until

JOBS = """
import os, sqlalchemy
from workhorse import Workhorse

url = sqlalchemy.make_url(os.environ["REAL_URL"])
engine = sqlalchemy.create_engine(url.set(password="expired"))

@sqlalchemy.event.listens_for(engine, "do_connect")
def fetch_a_token(dialect, record, arguments, options):
    options["password"] = url.password

app = Workhorse(engine, dead_after=1, polling_interval=0.1)
"""


@pytest.mark.databases("mariadb", "postgres")
def test_metrics_and_replacing_work_with_a_connect_hook_also_while_the_only_worker_is_stopped(app, url, project):
    project.write("jobs.py", JOBS)
    project.env["REAL_URL"] = url
    reservation, port = reserve_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as answer:
            return answer.read().decode()

    with reservation:
        process = project.start("run", "--app", "jobs:app", "--metrics-port", port)
        (first,) = wait_until(lambda: [one for one in app.workers.list() if one.polled_at])
        wait_until(lambda: 'workhorse_workers{state="running"} 1.0' in scrape())
        process.workers()[0].send_signal(signal.SIGSTOP)
        wait_until(lambda: 'workhorse_workers{state="stalled"} 1.0' in scrape())
        app.workers.replace(first.id)
        wait_until(lambda: [one.state for one in app.workers.list() if one.id != first.id] == ["running"])
