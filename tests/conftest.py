"""Each test that takes `url` or `app` runs on every database, each time on an empty one."""

import contextlib
import functools
import gc
import itertools
import os
import shutil
import signal
import ssl
from collections import defaultdict

import pytest
from sqlalchemy import MetaData, create_engine

from tests.support.project import Project
from tests.support.servers import ON_MYSQL, SERVERS, Redis
from workhorse import Workhorse
from workhorse.alerts import alerter

pytest_plugins = [f"tests.support.{name}" for name in ("cli", "daemon", "schedules", "shop")]

# WORKHORSE_TEST_URL adds any real server. Its tables are dropped before each test.
DATABASES = ["sqlite", *SERVERS, *["external"] * ("WORKHORSE_TEST_URL" in os.environ)]

_names = (f"test_{number}" for number in itertools.count())


def pytest_configure(config):
    # A suite that runs in the background ignores Ctrl-C, and the processes that it starts would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # This saves time, and a cycle that the product should free is then not freed by luck.
    gc.set_threshold(20_000)
    config.addinivalue_line("markers", "databases(*names): run on these databases only")
    config.addinivalue_line("markers", "not_on_mysql(reason): leave it out where MySQL runs in MariaDB's place")


def pytest_runtest_logstart():
    """Keeps what earlier tests have left out of this one's collections.

    A collection that walks all of it stops every thread for seconds on a crowded machine. A worker in this process
    then looks stalled, and a test that expects no problem finds that one.
    """
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("databases")
        names = [name for name in DATABASES if not only or name in only.args]
        if ON_MYSQL and metafunc.definition.get_closest_marker("not_on_mysql"):
            names.remove("mariadb")
        metafunc.parametrize("database", names)


def pytest_collection_modifyitems(config, items):
    """Deals the cases of a parametrized test out to the servers in turn, which keeps the whole suite short enough.

    So each test runs on every database, and each case on SQLite and one server. With -k or a path, all run on all.
    """
    if config.option.keyword or config.option.file_or_dir or any(kind.missing() for kind in SERVERS.values()):
        return
    cases, spare = defaultdict(lambda: {name: [] for name in SERVERS}), set()
    for item in items:
        if (database := getattr(item, "callspec", None) and item.callspec.params.get("database")) in SERVERS:
            cases[item.function][database].append(item)
    for first, second in (by_server.values() for by_server in cases.values()):
        if len(first) == len(second) > 1:
            spare.update(first[1::2], second[::2])
    items[:] = [item for item in items if item not in spare]


@pytest.fixture(scope="session", autouse=True)
def _one_certificate(tmp_path_factory):
    """PyMySQL would spend longer on loading all of the system's certificates than on the rest of each connection."""
    if "external" not in DATABASES and (known := ssl.create_default_context().get_ca_certs(binary_form=True)):
        path = tmp_path_factory.mktemp("tls") / "one.pem"
        path.write_text(ssl.DER_cert_to_PEM_cert(known[0]))
        os.environ["SSL_CERT_FILE"] = str(path)


@pytest.fixture(scope="session")
def require():
    """Skip where a program is missing, unless WORKHORSE_TEST_NO_SKIP is set, as it is in CI."""

    def require(reason):
        if reason:
            (pytest.fail if os.environ.get("WORKHORSE_TEST_NO_SKIP") else pytest.skip)(reason)

    return require


@pytest.fixture(scope="session")
def shared_server(require):
    """Starts each kind of server once, when a test first needs it. A test that stops one starts its own."""
    started = {}
    with contextlib.ExitStack() as stack:

        def shared_server(kind):
            if kind not in started:
                require(kind.missing())
                started[kind] = stack.enter_context(kind())
            return started[kind]

        yield shared_server


@pytest.fixture
def redis_url(shared_server):
    return shared_server(Redis).url


@functools.cache
def _with_tables(server):
    """Names a database that has Workhorse's tables. Copying it is quicker than creating them for each test."""
    with contextlib.closing(Workhorse(server.create_database("with_tables"))) as app:
        app.migrate()
    return "with_tables"


@pytest.fixture(scope="session")
def file_with_tables(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "jobs.db"
    with contextlib.closing(Workhorse(f"sqlite:///{path}")) as app:
        app.migrate()
    return path


@pytest.fixture
def url(database, shared_server, file_with_tables, tmp_path, request):
    needs_tables = "copied_tables" in request.fixturenames
    if database == "sqlite":
        if needs_tables:
            shutil.copy(file_with_tables, tmp_path)
        yield f"sqlite:///{tmp_path}/jobs.db"
    elif database == "external":
        engine, tables = create_engine(os.environ["WORKHORSE_TEST_URL"]), MetaData()
        tables.reflect(engine)
        tables.drop_all(engine)
        engine.dispose()
        yield os.environ["WORKHORSE_TEST_URL"]
    else:
        server, name = shared_server(SERVERS[database]), next(_names)
        yield server.copy_database(_with_tables(server), name) if needs_tables else server.create_database(name)
        server.drop_database(name)


@pytest.fixture
def copied_tables(database):
    """Whether `url` comes with Workhorse's tables. On our own databases it does, for a test that asks this."""
    return database != "external"


@pytest.fixture
def app(url, copied_tables):
    """With its tables, and with timings that keep tests short."""
    app = Workhorse(url, polling_interval=0.1, dead_after=4, retry_delay=0.01, shutdown_timeout=20)
    if not copied_tables:
        app.migrate()
    yield app
    app.close()


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which real `workhorse` processes run."""
    with Project(tmp_path / "project") as project:
        yield project


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("WORKHORSE_DATABASE_URL", "WORKHORSE_APP", "WORKHORSE_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _frequent_looks(monkeypatch):
    """A worker rests 50 times as long as its look for problems took. On a crowded machine that is half a minute."""
    monkeypatch.setattr(alerter, "_SHARE_OF_TIME", 0.25)
