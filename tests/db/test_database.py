import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import make_url, text

from tests.support.servers import PASSWORD, reserve_port
from workhorse import DatabaseError, InvalidInput, Workhorse, WorkhorseError
from workhorse.tables.schema import metadata


def test_many_hosts_may_migrate_at_once(url):
    apps = [Workhorse(url) for _ in range(6)]
    with ThreadPoolExecutor(len(apps)) as pool:
        for _ in range(5):  # Each round loses other races.
            metadata.drop_all(apps[0].engine)
            assert any(list(pool.map(Workhorse.migrate, apps)))
    apps[0].job(lambda: None, name="noop", queue="q").enqueue()
    apps[0].worker().drain()
    assert apps[1].jobs.count(state="succeeded") == 1
    assert not apps[1].migrate()
    [app.close() for app in apps]


def test_the_printed_ddl_makes_a_working_database(url):
    app = Workhorse(url)
    with app.engine.begin() as connection:
        for statement in filter(str.strip, app.schema_sql().split(";")):
            connection.exec_driver_sql(statement)
    assert not app.migrate()
    app.job(lambda: None, name="noop", queue="q").enqueue()
    app.worker().drain()
    assert app.jobs.count(state="succeeded") == 1
    app.close()


def test_only_sqlite_creates_its_tables_unasked_and_never_for_a_look(url, database, tmp_path):
    app = Workhorse(url)
    noop = app.job(lambda: None, name="noop")
    with pytest.raises(DatabaseError, match="workhorse db upgrade"):
        app.jobs.count()
    assert list(tmp_path.iterdir()) == []
    if database == "sqlite":
        assert noop.enqueue().id == 1
    else:
        with pytest.raises(DatabaseError, match="workhorse db upgrade"):
            noop.enqueue()
    app.close()


def test_another_format_is_refused(app, url):
    with app.engine.begin() as connection:
        connection.execute(text("UPDATE workhorse_meta SET amount = 99 WHERE name = 'version'"))
    for action in (Workhorse(url).jobs.count, Workhorse(url).migrate):
        with pytest.raises(DatabaseError, match="format 99"):
            action()


@pytest.mark.databases("mariadb")
def test_a_table_without_row_locks_is_refused(app, url):
    with app.engine.begin() as connection:
        connection.execute(text("ALTER TABLE workhorse_queue_locks ENGINE=MyISAM"))
    with pytest.raises(DatabaseError, match="ENGINE=InnoDB"):
        Workhorse(url).worker().drain()


@pytest.mark.databases("mariadb", "postgres")
def test_no_password_in_a_traceback(url):
    good = make_url(url)
    reservation, closed_port = reserve_port()
    with reservation:
        wrong = [good.set(port=closed_port), good.set(database="absent"), good.set(query={"bogus": "1"})]
        wrong += [good.set(password=PASSWORD + "x"), url.replace("://", ":/"), url.replace("://", "x://")]
        wrong += [url.replace("@", "@x@"), url.replace(f":{good.port}", ":port")]
        for one in wrong:
            with pytest.raises(WorkhorseError) as raised:
                Workhorse(one).jobs.count()
            assert "\n" not in str(raised.value)
            assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("jobs.db", "sqlite:///jobs.db"),
        ("sqlite://", "in-memory"),
        ("sqlite://jobs.db", "three slashes"),
        ("mssql://localhost/x", "unsupported database"),
        ("postgresql+psycopg2cffi://localhost/x", "driver .* is not installed"),
        ("postgresql+pg8000://localhost/x", "pg8000 is not supported: write postgresql://"),
        (None, "WORKHORSE_DATABASE_URL"),
    ],
)
def test_a_url_that_cannot_work_says_why(url, message):
    with pytest.raises(InvalidInput, match=message):
        Workhorse(url).jobs.count()


def test_a_forked_child_and_its_parent_both_go_on(app):
    noop = app.job(lambda: None, name="noop")
    noop.enqueue()
    if (pid := os.fork()) == 0:
        try:
            noop.enqueue()
            app.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    noop.enqueue()
    assert app.jobs.count() == 3


@pytest.mark.databases("sqlite")
def test_sqlite_is_durable_and_its_log_stays_small(app, tmp_path):
    noop = app.job(lambda: None, name="noop")
    for _ in range(2_000):
        noop.enqueue()
    assert (tmp_path / "jobs.db-wal").stat().st_size < 10 * 2**20
    with app.engine.connect() as connection:
        assert [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")] == [
            "wal",
            2,
        ]
