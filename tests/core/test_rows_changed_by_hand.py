"""What someone with a SQL prompt does to one row harms nothing else."""

import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from tests.support.shop_app import DEAD_AFTER
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Refused
from workhorse.cli.root import invoke


def execute(shop, statement):
    with shop.app.engine.begin() as connection:
        connection.execute(text(statement))


@pytest.mark.parametrize(
    "change", ["declaration = '{}'", "declaration = REPLACE(declaration, 'UTC', 'Mars/Base')", "carried = 'x'"]
)
def test_a_damaged_schedule_is_reported_stops_no_other_and_is_mended_by_a_restart(shop, change):
    app = shop.app
    for key in ("damaged", "sound"):
        app.schedule(key, "work", cron="* * * * * *", timezone="UTC")

    def runs_again(key):
        before = app.jobs.count(schedule=key)
        wait_until(lambda: app.jobs.count(schedule=key) > before + 1)

    with app.worker():
        execute(shop, f"UPDATE workhorse_schedules SET {change} WHERE name = 'damaged'")
        wait_until(lambda: "schedule_damaged:damaged" in [problem.key for problem in app.problems()])
        runs_again("sound")
        assert invoke(["schedules", "list", "--db", shop.url]) == 0
        with pytest.raises(Refused, match="cannot be read"):
            app.schedules.run("damaged")
    with app.worker():
        runs_again("damaged")
        assert app.schedules.get("damaged").damage is None


def test_a_live_worker_whose_row_is_deleted_keeps_its_job(shop):
    held = shop.work.options(queue="q", retries=1).enqueue(gate=True)
    shop.start_worker()
    wait_until(shop.events)
    with shop.app.worker():
        for _ in range(4 * DEAD_AFTER):  # By then both have beaten for long enough to judge.
            execute(shop, "DELETE FROM workhorse_workers")
            wait_until(lambda: len(shop.app.workers.list()) == 2)
        shop.open_gate()
        assert wait_for_state(shop.app, held, "succeeded").claim == 1


def test_a_dead_worker_whose_row_is_deleted_loses_its_job(shop):
    held = shop.work.enqueue(gate=True)
    victim = shop.start_worker()
    wait_until(shop.events)
    victim.kill(), victim.wait()
    execute(shop, "DELETE FROM workhorse_workers")
    with shop.app.worker():
        assert "worker lost" in wait_for_state(shop.app, held, "failed").error


def test_a_damaged_profile_is_no_obstacle(shop):
    with shop.app.worker():
        wait_until(lambda: shop.app.workers.list()[0].polled_at)  # Its first beat writes the profile.
        execute(shop, "UPDATE workhorse_workers SET profile = 'x'")
        wait_for_state(shop.app, shop.work.enqueue(), "succeeded")
        assert [worker.job_names for worker in shop.app.workers.list()] == [frozenset()]


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("change", ["priority = 'high'", "timeout = '5m'", "perform_at = '2027-01-01 10:00'"])
def test_sqlite_too_refuses_a_text_for_a_number(shop, change):
    shop.work.enqueue()
    with pytest.raises(IntegrityError):
        execute(shop, f"UPDATE workhorse_jobs SET {change}")
