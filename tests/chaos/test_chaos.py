"""Short calm runs and chaos runs, and the proof that they would notice a broken fence."""

import pytest

from tests.chaos import checker
from tests.chaos.behaviours import BEHAVIOURS
from tests.chaos.faults import ON_A_SERVER, ON_SQLITE
from tests.chaos.run import SERVERS, calm, chaos, without_the_fence

pytestmark = pytest.mark.timeout(300)


def assert_none_broken(record):
    broken = checker.violations(record)
    assert not broken, "\n".join(f"{name}: {one}" for name, findings in broken.items() for one in findings[:3])


@pytest.mark.databases("sqlite", "postgres")
def test_the_guarantees_hold_for_realistic_jobs_with_no_fault(database, tmp_path, require):
    require(SERVERS[database] and SERVERS[database].missing())

    record = calm(database, tmp_path, seed=1, jobs=400)

    assert_none_broken(record)
    performed = {record.rows[run.job_id].arguments.get("does") for run in record.runs}
    assert performed >= {name for name, behaviour in BEHAVIOURS.items() if not behaviour.least_jobs}
    assert {order.must_exist for order in record.orders} == {True, False}
    assert record.reports and record.own_writes and record.answers
    assert record.mix.runs and +record.mix.effects


@pytest.mark.databases(*SERVERS)
def test_the_guarantees_hold_under_every_kind_of_fault(database, tmp_path, require):
    require(SERVERS[database] and SERVERS[database].missing())

    record, hits = chaos(database, tmp_path, seed=1, jobs=600, faults=15)

    assert_none_broken(record)
    assert hits.keys() == (ON_A_SERVER if SERVERS[database] else ON_SQLITE).keys()
    assert hits.total() >= 15 and record.writes and record.answers and record.mix.runs and +record.mix.effects


def test_the_checker_catches_a_broken_fence(tmp_path):
    assert "writes_commit_with_success" in checker.violations(without_the_fence(tmp_path))
