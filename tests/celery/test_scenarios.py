"""One suite of scenarios, in shop/scenarios.py, under Celery's own worker and under Workhorse."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import Redis

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def own_redis(require):
    require(Redis.missing())
    with Redis() as redis:
        yield redis.url


def run_scenarios(shop, worker, at_least):
    command, env = [sys.executable, "-m", "shop.scenarios"], os.environ | shop.env
    try:
        done = subprocess.run(command, cwd=shop.folder, env=env, capture_output=True, text=True, timeout=280)
    finally:
        worker.terminate()
    assert done.returncode == 0, done.stderr + worker.output()[-5_000:]
    verdicts = json.loads(done.stdout)
    failed = [f"{name}: {verdict}" for name, verdict in verdicts.items() if verdict != "ok"]
    assert not failed, "\n".join(failed)
    assert len(verdicts) >= at_least
    worker.wait(60)


def test_under_celerys_own_worker(shop, own_redis):
    shop.env |= {"SHOP_BROKER": own_redis, "SHOP_BACKEND": own_redis}
    worker = shop.start("-A", "shop.main:celery", "worker", "--beat", "-Q", "celery,mail", program="celery")
    run_scenarios(shop, worker, at_least=40)


def test_under_workhorse(shop, app, url):
    shop.env["SHOP_DATABASE"] = url
    run_scenarios(shop, shop.start("run", "--app", "shop.main:app", "--queue", "celery,mail"), at_least=40)


@pytest.mark.databases("sqlite")
def test_under_workhorse_with_threads_and_the_users_backend(shop, url, own_redis):
    shop.env |= {"SHOP_DATABASE": url, "SHOP_BACKEND": own_redis, "SHOP_POOL": "threads"}
    run_scenarios(shop, shop.start("run", "--app", "shop.main:app", "--queue", "celery,mail"), at_least=35)
