"""What a project may say in its settings, and what Workhorse chooses where it says nothing."""

import pytest
from sqlalchemy import create_engine, make_url, text

from tests.support.django_project import DjangoProject
from tests.support.servers import USER, PgBouncer, Postgres

pytestmark = pytest.mark.parametrize("python", ["main"], indirect=True)

BESIDE_A_WRITER = """
import sqlite3, threading
from django.db import connection, transaction
from shop.jobs import Note, app, read

other = sqlite3.connect(connection.settings_dict["NAME"], timeout=0, isolation_level=None, check_same_thread=False)
with transaction.atomic():
    Note.objects.count()
    try:
        other.execute("INSERT INTO shop_note (text) VALUES ('other')")
    except sqlite3.OperationalError:
        pass
    Note.objects.create(text="request")
    app.jobs.cancel(job := read.enqueue("never").id)  # It does not wait for the lock that this block holds.
    app.queues.pause("mail")
    assert app.jobs.count(state="cancelled") == 1
assert app.jobs.get(job).state == "cancelled"

# A job's transaction takes no lock before its first write, so it cannot time out as it begins.
other.execute("BEGIN IMMEDIATE")
with app._connect().foreign.atomic():
    assert Note.texts() == ["request"]
print(connection.transaction_mode, *connection.connection.execute("PRAGMA busy_timeout").fetchone())
"""

OF_A_SUBCLASS = """
from shop.jobs import app
print(app.registry.jobs["shop.jobs.read"].options.retries, sorted(app.registry.queue_rules))
"""

ON_ORACLE = """
from django.db import connection
from workhorse.django import app

assert (app.database_name, app.is_under_test) == ("shop@127.0.0.1:1522/sales.example", False)
connection.creation._switch_to_test_user({"user": "test_shop", "password": "other"})
assert (app.database_name, app.is_under_test) == ("test_shop@127.0.0.1:1522/sales.example", True)
connection.settings_dict.update(NAME="XE", HOST="127.0.0.1", PORT="1523")
assert app.database_name == "test_shop@127.0.0.1:1523/XE"
"""


@pytest.mark.databases("sqlite")
def test_on_sqlite_a_block_that_reads_and_then_writes_commits_beside_another_writer(site):
    site.manage("migrate", "--run-syncdb")
    assert site.shell(BESIDE_A_WRITER) == "IMMEDIATE 30000\n"
    site.set("DATABASES['default']['OPTIONS'] = {'transaction_mode': 'DEFERRED', 'timeout': 2}")
    shown = "print(c.cursor().execute('PRAGMA busy_timeout').fetchone(), c.transaction_mode)"
    assert site.shell(f"from django.db import connection as c; {shown}") == "(2000,) DEFERRED\n"


@pytest.mark.databases("sqlite")
def test_a_subclass_of_the_backend_keeps_its_options_and_queues(site):
    site.write("mysite/backends.py", "from workhorse.django.backend import Backend\nclass Ours(Backend): ...")
    site.set("TASKS['default'] = {'BACKEND': 'mysite.backends.Ours', 'QUEUES': ['default', 'mail']}")
    site.set("TASKS['default']['OPTIONS'] = {'retries': 4}")
    assert site.shell(OF_A_SUBCLASS) == "4 ['default', 'mail']\n"


@pytest.mark.databases("sqlite")
def test_migrate_sees_missing_tables_follows_routers_and_keeps_the_command_of_another_app(site):
    own = "from django.core.management.commands.migrate import Command\nprint('the shop has its own')"
    site.write("shop/management/commands/migrate.py", own)
    site.write("mysite/routers.py", "class Router:\n def allow_migrate(self, db, label, **_): return label == 'shop'")
    site.set("INSTALLED_APPS, DATABASE_ROUTERS = ['workhorse.django', 'shop'], ['mysite.routers.Router']")
    site.set("ROOT_URLCONF = MIDDLEWARE = TEMPLATES = []")
    assert "A router's allow_migrate keeps Workhorse's tables as they are" in site.manage("migrate")
    site.manage("migrate", "--check")

    site.set("DATABASE_ROUTERS = []")
    planned = site.manage("migrate", "--plan", "--check", "--skip-checks", status=1)
    assert "Create or upgrade Workhorse's tables" in planned and "the shop has its own" in planned
    site.manage("migrate")
    assert "Workhorse" not in site.manage("migrate", "--plan", "--check")


def test_oracles_addresses_and_test_user(python, tmp_path):
    """Nothing here connects."""
    with DjangoProject(tmp_path, python, "oracle://shop:secret@/127.0.0.1:1522/sales.example") as site:
        site.set("INSTALLED_APPS = ['workhorse.django']")
        site.shell(ON_ORACLE)


@pytest.mark.databases("postgres")
def test_a_role_is_assumed_behind_a_pooler(site, url, shared_server, require):
    require(PgBouncer.missing())
    role, engine = f"Owner of {make_url(url).database}", create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as admin, PgBouncer(shared_server(Postgres), "session") as pooler:
        admin.execute(text(f'CREATE ROLE "{role}" ROLE {USER}; GRANT ALL ON SCHEMA public TO "{role}"'))
        site.set(f"DATABASES['default'] |= {{'PORT': {pooler.port}, 'OPTIONS': {{'assume_role': {role!r}}}}}")
        site.set("TASKS['default']['OPTIONS'] = {'pool_mode': 'session'}")
        code = "from shop.jobs import *; app.migrate(); read.enqueue('a'); print(app._connect().store.sql.pool_mode)"
        assert site.shell(code) == "session\n"
        owners = admin.scalars(text("SELECT tableowner FROM pg_tables WHERE tablename LIKE 'workhorse%'"))
        assert set(owners) == {role}
    engine.dispose()
