"""Settings, URLs and poolers that hosted databases come with."""

import contextlib
import threading
from urllib.parse import quote

import pytest
from sqlalchemy import create_engine, event, make_url, text

from tests.support.servers import ON_MYSQL, SERVERS, PgBouncer, Postgres
from tests.support.tables import create_entries, write, written
from tests.support.waiting import wait_until
from workhorse import DatabaseError, InvalidInput, Workhorse, current_job
from workhorse.db import idle
from workhorse.db.dialects import url_options


def use(source):
    """Migrate, enqueue in each way, run the jobs and look at them."""
    with contextlib.closing(Workhorse(source)) as app:
        odd = 'it\'s "a" \\ b'

        @app.job(queue=odd)
        def work(word: str):
            write(current_job().session, len(word))

        assert app.migrate() and not app.migrate()
        create_entries(app.engine)
        work.enqueue(odd)
        with app.engine.begin() as connection:
            work.options(session=connection, unique_key=odd).enqueue(odd)
            work.options(session=connection).enqueue_many([{"word": odd}] * 2)
        app.worker().drain()
        assert [job.state for job in app.jobs.list()] == ["succeeded"] * 4
        assert written(app.engine) == [len(odd)] * 4
        app.queues.list(), app.reports.summary(), app.problems(), app.jobs.detail(1), app.reports.activity()


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize(
    "mode", ["ANSI,TRADITIONAL", "" if ON_MYSQL else "ORACLE", "NO_BACKSLASH_ESCAPES,ONLY_FULL_GROUP_BY"]
)
def test_any_sql_mode_will_do(url, mode):
    use(make_url(url).update_query_dict({"sql_mode": mode}))


@pytest.mark.databases("mariadb")
@pytest.mark.not_on_mysql("its binary log needs that folder")
def test_the_server_needs_no_temporary_folder(url, shared_server):
    folder = shared_server(SERVERS["mariadb"]).folder / "tmp"
    folder.chmod(0o500)
    try:
        use(url)
    finally:
        folder.chmod(0o700)


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize(("password", "encoding"), [("pä€ß😀", "utf8mb4"), ("é#/?", "utf8mb4"), ("é", "latin1")])
def test_a_password_need_not_be_ascii(app, url, password, encoding):
    with create_engine(f"{url}?charset={encoding}").connect() as connection:
        connection.execute(text("DROP USER IF EXISTS other"))
        connection.execute(text("CREATE USER other IDENTIFIED BY :word"), {"word": password})
        connection.execute(text("GRANT ALL ON *.* TO other"))
        connection.invalidate()
    with contextlib.closing(Workhorse(f"mysql://other:{quote(password, safe='')}@{url.partition('@')[2]}")) as other:
        assert other.jobs.count() == 0


URLS = {
    "postgres": ("postgresql+asyncpg", ["ssl=prefer&statement_cache_size=0", "ssl=false"], ["ssl=require", "ssl=true"]),
    "mariadb": ("mysql", ["ssl-mode=PREFERRED", "sslmode=disabled"], ["ssl-mode=REQUIRED", "ssl-mode=VERIFY_CA"]),
}


@pytest.mark.databases(*URLS)
def test_other_clients_tls_options_are_obeyed(app, url, database):
    """The tests' servers have no TLS."""
    scheme, lenient, strict = URLS[database]
    base = f"{scheme}:{url.partition(':')[2]}?"
    for options in lenient:
        with contextlib.closing(Workhorse(base + options)) as other:
            assert other.jobs.count() == 0
    for options in strict:
        with pytest.raises(DatabaseError, match=r"SSL.* required"):
            Workhorse(base + options).jobs.count()


def test_a_mode_that_verifies_always_has_authorities_to_ask():
    options = {"ssl-mode": "verify_identity"}
    url_options.for_pymysql(options)
    assert options["ssl"]["check_hostname"] and options["ssl"]["capath"]


@pytest.mark.parametrize("option", ["ssl-mode=REQIRED", "pool_mode=statement"])
def test_a_misspelt_option_is_refused_before_connecting(option):
    with pytest.raises(InvalidInput, match=option):
        Workhorse(f"mysql://shop@127.0.0.1:1/shop?{option}").jobs.count()


@pytest.mark.databases("mariadb", "postgres")
def test_an_engine_made_from_a_url_takes_pool_mode_and_a_connect_hook(app, url):
    given = make_url(url)
    with contextlib.closing(Workhorse(given.set(password="expired", query={"pool_mode": "transaction"}))) as hooked:
        event.listen(hooked.engine, "do_connect", lambda _, __, ___, options: options.update(password=given.password))
        assert hooked.jobs.count() == 0


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("mode", "round_robin", "option", "has_lock"),
    [
        ("session", False, "", True),
        ("session", False, "?pool_mode=session", True),
        ("session", False, "?pool_mode=transaction", False),
        ("transaction", False, "", False),
        ("transaction", True, "", False),
    ],
)
def test_presence_behind_a_pooler(app, url, shared_server, require, mode, round_robin, option, has_lock):
    require(PgBouncer.missing())
    with (
        PgBouncer(shared_server(Postgres), mode, round_robin) as pooler,
        contextlib.closing(Workhorse(pooler.url(make_url(url).database) + option)) as behind,
    ):
        with behind.engine.connect() as one, behind.engine.connect() as two:
            one.execute(text("SELECT 1")), two.execute(text("SELECT 1"))  # The pooler has a choice now.
        with behind.worker():
            assert [worker.has_presence_lock for worker in app.workers.list()] == [has_lock]
        store = behind.jobs._store
        with contextlib.closing(store.connect()) as link:
            assert store.sql.hold_presence(link, 7) == app.jobs._store.read(store.sql.is_present, 7) == has_lock
        wait_until(lambda: not app.jobs._store.read(store.sql.is_present, 7))


@pytest.mark.databases("postgres")
def test_two_quiet_transaction_poolers_do_not_pass_for_session_mode(app, url, shared_server, require, monkeypatch):
    """Behind a load balancer, a link gets the same session each time, and no other link of ours ever gets it."""
    require(PgBouncer.missing())
    monkeypatch.setattr("workhorse.db.dialects.postgres._NOTIFICATION_WAIT", 0.3)
    with PgBouncer(shared_server(Postgres)) as first, PgBouncer(shared_server(Postgres)) as second:
        engine, ports = create_engine(first.url(make_url(url).database)), [second.port, first.port]
        event.listen(engine, "do_connect", lambda _, __, ___, options: options.update(port=ports.pop()))
        with contextlib.closing(Workhorse(engine)) as behind, contextlib.closing(behind.jobs._store.connect()) as link:
            assert link.pooled and not ports


SESSIONS = {
    "postgres": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()",
    "mariadb": "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE()",
}


@pytest.mark.databases(*SESSIONS)
def test_the_connections_of_a_burst_are_closed_afterwards(app, database, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_FOR", 0.3)
    all_connected = threading.Barrier(20)

    def sessions():
        with app.engine.connect() as connection:
            return connection.scalar(text(SESSIONS[database]))

    @app.job
    def work():
        current_job().session.execute(text("SELECT 1"))
        app.jobs._store.read(lambda _: all_connected.wait(30))

    work.enqueue_many([{}] * 20)
    with app.worker(pool_size=20):
        wait_until(lambda: app.jobs.count(state="succeeded") == 20)
        wait_until(lambda: sessions() <= 6)
    assert app.engine.pool.checkedout() == 0


@pytest.mark.parametrize(("query", "milliseconds"), [("", 30_000), ("?timeout=120", 120_000)])
def test_a_sqlite_url_may_say_how_long_sessions_wait_for_the_write_lock(tmp_path, query, milliseconds):
    with contextlib.closing(Workhorse(f"sqlite:///{tmp_path}/jobs.db{query}")) as app, app.engine.connect() as own:
        assert own.scalar(text("PRAGMA busy_timeout")) == milliseconds
