"""A worker is killed with all its processes, in mid-task."""

import json
import os
import subprocess
import sys

import psutil

from tests.support.waiting import wait_for_state, wait_until

SEND = """
from shop import main, tasks

steps = (tasks.step.s("step") | tasks.note_result.s("after")).delay()
once, again = tasks.at_most_once.delay("once"), tasks.at_least_once.delay("again")
# This sender does not know the task, and so not whether it may run twice.
main.celery.tasks.unregister("shop.tasks.spared")
by_name = main.celery.send_task("shop.tasks.spared", ["by name"], link_error=tasks.note.si("errback", "called"))
print(once.id, again.id, by_name.id, steps.parent.id, steps.id)
"""


def test_a_kill_loses_and_doubles_no_step_and_repeats_only_what_acks_late(shop, app, url, database):
    shop.env |= {"SHOP_DATABASE": url, "SHOP_CONCURRENCY": "4"}
    shop.env["SHOP_POOL"] = "prefork" if database == "sqlite" else "threads"

    def told(topic):
        return [line[1] for line in map(json.loads, shop.read("events").splitlines()) if line[0] == topic]

    sent = subprocess.check_output([sys.executable, "-c", SEND], cwd=shop.folder, env=os.environ | shop.env, text=True)
    *ids, last = sent.split()
    once, again, by_name, step = map(app.jobs.get, ids)
    first = shop.start("run", "--app", "shop.main:app", "--queue", "celery")
    wait_until(lambda: all(map(told, ("once", "again", "by name", "step"))), 90)
    family = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    first.wait()
    psutil.wait_procs(family, 30)
    assert not app.jobs.list(name="shop.tasks.note_result")  # Celery had sent it, but the step had not ended.

    for gate in ("once", "again", "by name", "step"):
        shop.write(gate, "")
    shop.start("run", "--app", "shop.main:app", "--queue", "celery", "--pool-size", 1)
    assert wait_for_state(app, once, "failed", 90).error_type == "WorkerLost"
    assert wait_for_state(app, by_name, "failed", 90).error_type == "WorkerLost"
    assert [wait_for_state(app, job, "succeeded", 90).attempt for job in (again, step)] == [2, 2]
    wait_for_state(app, app.jobs.get(last), "succeeded")
    wait_until(lambda: told("errback"))
    assert [len(told(topic)) for topic in ("once", "by name", "again", "step")] == [1, 1, 2, 2]
    assert told("after") == ["step"] and app.jobs.count(name="shop.tasks.note_result") == 1
