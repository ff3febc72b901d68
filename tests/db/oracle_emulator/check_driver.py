"""`make test-oracle`: jobs go through python-oracledb to an emulator, which has none of Oracle's locks or plans."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import text

from tests.support.servers import HOST, PASSWORD, USER, Postgres, reserve_port
from tests.support.waiting import wait_until
from workhorse import DatabaseError, Workhorse, current_job

# The emulator has no SYS_EXTRACT_UTC, by which we read the clock.
CLOCK = """CREATE TYPE ora_tstz AS (utc timestamptz, off integer);
CREATE FUNCTION sys_extract_utc(ora_tstz) RETURNS timestamp STABLE RETURN timezone('UTC', statement_timestamp())"""


def oracle_url(port):
    return f"oracle://shop:{PASSWORD}@{HOST}:{port}/?service_name=FREEPDB1"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.fixture(scope="module")
def shop():
    reservation, port = reserve_port()
    with reservation, Postgres() as postgres:
        behind = f"host={HOST} port={postgres.port} user={USER} password={PASSWORD} dbname=postgres"
        with psycopg.connect(behind) as connection:
            connection.execute(CLOCK)
        front = ["--host", HOST, "--port", str(port), "--encryption", "accepted"]
        command = [sys.executable, Path(__file__).with_name("serve.py"), *front, "postgres", "--presents", "23ai"]
        with subprocess.Popen([*command, behind], env=os.environ | {"MIRROR_USERS": f"SHOP:{PASSWORD}"}) as emulator:
            try:
                wait_until(lambda: listens(port))
                with contextlib.closing(Workhorse(oracle_url(port))) as app:
                    app.migrate()
                    yield app
            finally:
                emulator.kill()


def test_texts_and_public_ids_come_back_as_they_were(shop):
    echo, texts = shop.job(lambda value: value, name="echo", result=True), ["", "ü🐎" * 20_000]
    receipts = echo.enqueue_many([{"value": one} for one in texts])
    shop.worker(pool_size=1).drain()
    assert [shop.jobs.get(one.public_id).result for one in receipts] == texts


def test_a_key_absorbs_a_twin_and_a_failure_is_kept(shop):
    divide = shop.job(lambda: 1 / 0, name="divide").options(queue="maths", unique_key="zero")
    first, second = divide.enqueue(), divide.enqueue()
    shop.worker(pool_size=1).drain()
    assert second.id == first.id and shop.jobs.get(first.id).error_type == "ZeroDivisionError"


def test_a_connection_works_on_after_a_job_has_used_it(shop):
    one = text("SELECT 1 FROM dual")
    job = shop.job(lambda: current_job().session.scalar(one), name="query", result=True).enqueue()
    shop.worker(pool_size=1).drain()
    with shop.engine.connect() as connection:
        assert connection.scalar(one) == shop.jobs.get(job.id).result == 1


def test_a_failure_to_connect_names_its_cause():
    reservation, port = reserve_port()
    with reservation, pytest.raises(DatabaseError, match="refused"):
        Workhorse(oracle_url(port)).jobs.count()
