import os
import signal

from tests.support.schedules import EVERY_SECOND
from tests.support.waiting import wait_until

TICKING = """
app.schedule("tick", app.job(lambda version: None, name="tick"), cron={cron!r}, params={{"version": {version}}})

@app.on_problem
def keep(problem):
    with open(HOME / "alerts", "a") as alerts:
        print(problem.key, file=alerts)
"""


def test_a_soft_restart_alerts_nothing_even_after_a_worker_was_replaced(daemon, project):
    app = daemon.app
    daemon.write_code(prologue=TICKING.format(cron=EVERY_SECOND, version=1))
    daemon.configure("processes = 2")
    daemon("start")
    killed = min(daemon.wait_for_workers(2))
    os.kill(killed, signal.SIGKILL)
    old = daemon.wait_for_workers(2, other_than=[killed])
    wait_until(lambda: all(one.state == "dead" for one in app.workers.list() if one.pid == killed))
    long_job, before = daemon.hold(), project.read("alerts")

    daemon.write_code("new", prologue=TICKING.format(cron=EVERY_SECOND, version=2))
    daemon("soft-restart")
    daemon.wait_for_workers(2, other_than={killed, *old})
    daemon.release(long_job)
    wait_until(lambda: app.jobs.count(state="succeeded", argument="version=2") >= 2)
    assert not {"worker_dead", "schedule_missed"} & {problem.kind for problem in app.problems()}
    assert [key for key in project.read("alerts").removeprefix(before).splitlines() if "stuck" not in key] == []
