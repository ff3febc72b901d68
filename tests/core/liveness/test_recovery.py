"""Taking back the jobs of a dead worker."""

import pytest
from sqlalchemy import update

from tests.support.waiting import wait_until
from workhorse.core.liveness import recovery
from workhorse.model.settings import WorkerSettings
from workhorse.tables import schema


def test_a_recovery_that_is_rolled_back_leaves_the_proof_of_death(shop):
    shop.work.enqueue(gate=True)
    victim, store = shop.start_worker(), shop.app.jobs._store
    wait_until(shop.events)
    victim.kill(), victim.wait()
    (dead,) = wait_until(lambda: [one for one in shop.app.workers.list() if one.state == "dead"])

    def recover_and_fail(conn):
        conn.execute(update(schema.workers).values(replace_asked_at=1))
        assert recovery.recover(conn, dead.id, recovery.Rescuer("me", 3_600, WorkerSettings(), True))
        raise KeyError

    with pytest.raises(KeyError):
        store.write(recover_and_fail)
    assert [one.state for one in shop.app.workers.list()] == ["dead"]
