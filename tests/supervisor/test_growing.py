"""`processes = "auto"`, through a plain `workhorse run`."""

import json
import os
import signal

import pytest
from sqlalchemy import make_url, text

from tests.support.waiting import wait_until
from workhorse import Workhorse
from workhorse.supervisor import machine

# Other tests share the cores, so far less than most of one must count as busy. The machine is given four.
SUPERVISOR = """
import json, os, sys
from workhorse.cli.root import invoke
from workhorse.supervisor import growth, machine

growth.MOST_OF_A_CORE, machine.cores = 0.05, lambda: 4
for name, value in json.loads(os.environ["CHANGES"]).items():
    setattr(growth, name, value)
sys.exit(invoke(sys.argv[1:]))  # `main` would start afresh, without these changes.
"""
JOBS = """
import os, time
from workhorse import Workhorse

app = Workhorse(dead_after=2, polling_interval=0.1{options})

@app.job
def compute():
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass

@app.job
def wait():
    time.sleep(0.5)
"""


class Run:
    def __init__(self, app, url, project):
        self.app, self.url, self.project = app, url, project
        self.compute, self.wait = (app.job(lambda: None, name=name) for name in ("compute", "wait"))
        project.write("supervisor.py", SUPERVISOR)
        project.write("jobs.py", JOBS.format(options=""))

    def start(self, *arguments, **changes):
        self.project.env |= {"CHANGES": json.dumps(changes), "WORKHORSE_DATABASE_URL": self.url}
        self.process = self.project.start("supervisor.py", "run", "--app", "jobs:app", *arguments, program="python")
        self.wait_for_workers(1)

    def flood(self):
        self.compute.enqueue_many([{}] * 6_000)

    def slots(self):
        return sorted(one.slot for one in self.app.workers.list() if one.state == "running" and one.polled_at)

    def wait_for_workers(self, count):
        wait_until(lambda: len(self.slots()) == count, 90, f"{count} workers")

    def wait_for_line(self, words):
        wait_until(lambda: words in self.process.output(), what=words)

    def assert_it_stays_alone(self, jobs):
        """Waits for that many jobs, which take several times as long as the supervisor needs to decide."""
        wait_until(lambda: self.app.jobs.count(state="succeeded") >= jobs)
        assert len(self.process.workers()) == 1


@pytest.fixture
def run(app, url, project):
    return Run(app, url, project)


@pytest.mark.databases("sqlite", "mariadb")
def test_it_doubles_up_to_the_cores_and_shrinks_again_with_no_problem_or_deploy(run, app):
    run.start(PERIOD=1.5)
    deploys = app.reports.deploys()
    run.flood()
    run.wait_for_workers(4)
    app.types.pause("compute")
    run.wait_for_workers(1)
    wait_until(lambda: len(app.workers.list()) == len(run.process.workers()) == 1)
    started = [line.rpartition("start: ")[2] for line in run.process.output().splitlines() if "more start" in line]
    assert started == ["worker.2", "worker.3, worker.4"] and run.slots() == ["worker.1"]
    assert {one.kind for one in app.problems()} <= {"name_paused"} and app.reports.deploys() == deploys
    assert not app.jobs.count(state="failed")
    run.process.terminate()
    assert run.process.wait(30) == 0


@pytest.mark.databases("sqlite")
def test_an_extra_worker_that_is_killed_is_not_missed(run, app):
    run.start(MOST_WORKERS=2)
    run.flood()
    run.wait_for_workers(2)
    app.types.pause("compute")
    wait_until(lambda: not app.jobs.count(state="running"))
    os.kill(next(one.pid for one in app.workers.list() if one.slot == "worker.2"), signal.SIGKILL)
    wait_until(lambda: [one.slot for one in app.workers.list()] == ["worker.1"])


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("reason", ["they wait", "one queue", "pool size", "pool size in the code", "processes"])
def test_it_does_not_grow(run, project, reason):
    if reason == "pool size in the code":
        project.write("jobs.py", JOBS.format(options=", pool_size=5"))
    arguments = {"pool size": ["--pool-size", 5], "processes": ["--processes", 1]}.get(reason, [])
    run.start(*arguments, **{"MOST_OF_A_CORE": 0.6} if reason == "they wait" else {})
    job = {"they wait": run.wait, "one queue": run.compute.options(queue="serial")}.get(reason, run.compute)
    job.enqueue_many([{}] * 1_000)
    run.assert_it_stays_alone(30 if reason == "they wait" else 100)


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("file", ["jobs.py", "workhorse.toml"])
def test_it_grows_on_changed_files_only_after_a_soft_restart(run, project, file):
    project.write("workhorse.toml", "")
    run.start(MOST_WORKERS=2)
    project.write(file, project.read(file) + "\n# changed")
    run.flood()
    run.wait_for_line(f"{file} has changed")
    assert len(run.process.workers()) == 1
    run.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: run.slots() == ["worker.1", "worker.2"], 90)


@pytest.mark.databases("sqlite")
def test_it_leaves_the_last_of_the_memory(run):
    run.start(_MEMORY_KEPT_FREE=1)
    run.flood()
    run.wait_for_line("too little memory is left")
    assert len(run.process.workers()) == 1


@pytest.mark.databases("mariadb", "postgres")
def test_it_leaves_the_last_of_the_connections(run, app, database, url):
    user = f"few_{os.getpid()}"
    grants = {
        "postgres": [
            f"CREATE ROLE {user} LOGIN PASSWORD 'pw' CONNECTION LIMIT 15",
            f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {user}",
        ],
        "mariadb": [
            f"CREATE USER {user} IDENTIFIED BY 'pw' WITH MAX_USER_CONNECTIONS 15",
            f"GRANT ALL ON {make_url(url).database}.* TO {user}",
        ],
    }
    with app.engine.begin() as connection:
        for statement in grants[database]:
            connection.execute(text(statement))
    run.url = make_url(url).set(username=user, password="pw").render_as_string(hide_password=False)
    run.start()
    run.flood()
    run.wait_for_line("too few connections left")
    assert len(run.process.workers()) == 1


def test_the_settings_take_auto_and_refuse_what_makes_no_sense(project):
    Workhorse(f"sqlite:///{project.folder}/workhorse.db").migrate()
    project.write("workhorse.toml", 'processes = "Auto"\npool_size = 3')
    most = min(machine.cores(), 8)
    assert f"worker: {f'1 to {most}' if most > 1 else 1} x pool size 3" in project.run("run", "--dry-run").stdout
    assert 'or "auto"' in project.run("run", "--processes", "many").stderr
    project.write("workhorse.toml", "[workers.mail]\n[workers.rest]")
    assert "give each group a number" in project.run("run", "--processes", "auto").stderr


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/system.slice/shop.service",
            {
                "system.slice/cpu.max": "150000 100000",
                "system.slice/shop.service/cpu.max": "max 100000",
                "system.slice/shop.service/memory.max": "1000",
                "system.slice/shop.service/memory.high": "max",
                "system.slice/shop.service/memory.current": "900",
                "system.slice/shop.service/memory.stat": "anon 600\ninactive_file 300",
            },
        ),
        (
            "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",  # A container sees its own group at the top.
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "900",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
            },
        ),
    ],
)
def test_the_limits_of_cgroups_count(project, monkeypatch, own, files):
    for name, content in files.items():
        project.write(name, content + "\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", project.write("own", own))
    monkeypatch.setattr(machine, "CGROUPS", project.folder)
    assert machine.cores() == 1 and machine.memory()[1:] == [(1000, 400)]
