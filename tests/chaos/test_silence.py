"""A short silence run. `make silence` plays every way on every database."""

import pytest

from tests.chaos.run import SERVERS
from tests.chaos.silence import silence

pytestmark = pytest.mark.timeout(300)

# While these last, no alert can go through the database.
_WAYS = {"sqlite": "job_holds_the_write_lock", "mariadb": "read_only", "postgres": "no_connections"}


@pytest.mark.databases(*_WAYS)
def test_work_that_stops_is_announced_once_and_so_is_its_end(database, tmp_path, require):
    require(SERVERS[database] and SERVERS[database].missing())

    outcomes = dict(silence(database, tmp_path, seed=1, ways=[_WAYS[database]]))

    assert outcomes[_WAYS[database]].startswith("alerted")
