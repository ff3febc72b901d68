"""The releases' tables are upgraded, 0.2's under its running processes. Each new step is covered as it is listed."""

import compileall
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import gethostname

import msgspec
import pytest
from sqlalchemy import Column, Integer, MetaData, create_engine, inspect, select, text
from sqlalchemy.exc import OperationalError

from tests.support.receivers import MailServer
from tests.support.schedules import DAY, age_schedule
from tests.support.servers import PgBouncer, Postgres
from tests.support.waiting import wait_until
from tests.tables.released import alerting, declare_the_rest, describe, note_alerts
from tests.tables.write import FAR_AHEAD, application, newer_jobs
from workhorse import DatabaseError, Workhorse
from workhorse.alerts import alert_rows
from workhorse.cli.root import invoke
from workhorse.db.connection import Connection
from workhorse.schedules.declaration import ScheduleDeclaration
from workhorse.tables import schema, steps, upgrade

ROOT = Path(__file__).parents[2]
_BUSY_TABLES = ("workers", "activity", "nudges", "meta", "summaries", "paces", "alerts", "stacks", "deploys")
RELEASES = {"0.1": "360d2da", "0.2": "8f1063d"}


@pytest.fixture(scope="session")
def released_code(require, tmp_path_factory):
    require(not shutil.which("git") and "git is not installed")
    folders = {}
    for version, commit in RELEASES.items():
        archive = subprocess.run(["git", "archive", commit, "workhorse"], cwd=ROOT, capture_output=True)
        require(archive.returncode and f"this copy lacks the commit {commit}")
        folders[version] = tmp_path_factory.mktemp("released")
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folders[version], check=True)
        compileall.compile_dir(folders[version], quiet=1)
    return folders


@pytest.fixture
def engine(url):
    yield (engine := create_engine(url))
    engine.dispose()


@pytest.fixture
def new(url):
    with contextlib.closing(application(url)) as app:
        yield app


@pytest.fixture
def start_released(released_code, url, project):
    def start_released(task, version="0.2"):
        project.env["PYTHONPATH"] = os.pathsep.join(map(str, (released_code[version], ROOT)))
        return project.start("-m", "tests.tables.released", url, task, program="python")

    return start_released


def output_of(process):
    assert process.wait(60) == 0, process.output()
    return process.output()


class Released:
    """The released worker and enqueuer, at work."""

    def __init__(self, process, project, engine):
        self._process, self._project, self._engine = process, project, engine
        wait_until(lambda: self._is_alive() and inspect(engine).has_table("workhorse_workers") and self._done("%"))
        self.goes_on()
        self._tables = MetaData()
        self._tables.reflect(engine)

    def _is_alive(self):
        assert self._process.poll() is None, self._process.output()
        return True

    def _done(self, arguments):
        query = (
            "SELECT count(*) FROM workhorse_jobs WHERE name = 'traffic' AND phase = 'succeeded' AND arguments LIKE :a"
        )
        with self._engine.connect() as connection:
            return connection.scalar(text(query), {"a": arguments})

    def goes_on(self):
        """Waits for further jobs, both enqueued and scheduled."""
        total, scheduled = self._done("%"), self._done("%-1%")
        wait_until(lambda: self._is_alive() and self._done("%") > total + 8 and self._done("%-1%") > scheduled + 1)

    def resting_rows(self):
        """All that the traffic does not touch, in the columns of the release."""
        busy = {f"workhorse_{name}" for name in _BUSY_TABLES}
        with self._engine.connect() as connection:
            return {
                name: {row for row in connection.execute(select(table)) if "traffic" not in row}
                for name, table in self._tables.tables.items()
                if name not in busy
            }

    def ends_with_nothing_lost(self, app):
        self.goes_on()
        self._project.write("stop", "")
        assert self._process.wait(60) == 0 and not self._project.read("errors"), self._process.output()
        jobs = [job for job in app.jobs.list(name="traffic", limit=None) if not job.schedule]
        expected = [(number, "succeeded", 1) for number in range(int(self._process.output().split()[-1]))]
        assert sorted((job.arguments["number"], job.state, job.claim) for job in jobs) == expected
        assert app.jobs.count(name="hold", state="succeeded") == 1


@pytest.fixture
def released(start_released, project, engine):
    return Released(start_released("work"), project, engine)


def shape(engine):
    found = inspect(engine)

    def of(table):
        columns = [{**one, "type": repr(one["type"])} for one in found.get_columns(table)]
        indexes = [re.sub(r" at 0x\w+", "", repr(one)) for one in found.get_indexes(table)]
        return columns, sorted(indexes), found.get_pk_constraint(table), found.get_check_constraints(table)

    with engine.connect() as connection:
        stamps = connection.execute(
            text("SELECT name, amount FROM workhorse_meta WHERE name IN ('version', 'revision')")
        )
        locks = "SELECT count(*) FROM workhorse_queue_locks"
        return {table: of(table) for table in found.get_table_names()}, sorted(stamps), connection.scalar(text(locks))


def assert_equals_fresh(engine, app):
    before = shape(engine)
    schema.metadata.drop_all(engine)
    assert app.migrate()
    assert before == shape(engine)


def run_script(engine, script):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in filter(str.strip, script.split(";")):
            connection.exec_driver_sql(statement)


def migrate_with_interruptions(app):
    """Interrupts the upgrade after each statement that it sends for the first time. Returns how often."""
    seen, send = set(), Connection.command

    def command(conn, sql):
        send(conn, sql)
        if re.search(r"\b(CREATE|ALTER|DROP|INSERT|UPDATE) ", sql) and sql not in seen:
            seen.add(sql)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "command", command)
        for count in itertools.count():
            with contextlib.suppress(KeyboardInterrupt):
                app.migrate()
                return count


def test_an_upgrade_that_is_interrupted_at_each_statement_changes_nothing_for_the_release(released, new, engine):
    before = released.resting_rows()
    phases = {"ready", "parked", "later", "locked", "started", "succeeded", "failed", "expired", "cancelled"}
    assert {job.phase for job in before["workhorse_jobs"]} == phases
    assert [name for name, rows in before.items() if not rows] == ["workhorse_outages"]

    assert migrate_with_interruptions(new) > 2
    released.goes_on()
    assert released.resting_rows() == before

    digest = new.registry.schedules["digest"]
    assert new.schedules.get("digest").declaration == msgspec.structs.replace(digest, has_default_dst_gap=False)
    assert digest.dst_gap == "run" and digest.matches(new.schedules.get("digest").declaration.fingerprint(None))
    assert {worker.schedules.get("digest") for worker in new.workers.list()} == {None, digest.fingerprint(None)}
    released.ends_with_nothing_lost(new)
    assert_equals_fresh(engine, new)


def test_both_releases_share_keys_alerts_and_counts(released, new, start_released, project):
    wait_until(lambda: "failures" in project.read("alerts"))
    new.migrate()
    square, _ = newer_jobs(new)
    declare_the_rest(new)
    note_alerts(new, project.folder / "alerts")
    new.job(lambda number: None, name="traffic", queue="traffic")
    new.schedules.set("set", new.job(lambda: None, name="of_customer", queue="traffic"), every="12h")
    age_schedule(new, "set", DAY, "due_at", "next_at", "look_at")
    later = square.options(perform_at=FAR_AHEAD)
    assert not new.find_job("charge").options(unique_key="invoice-3").enqueue(3).created
    assert not later.options(debounce_key="side").enqueue(6).created
    assert all(later.options(**{kind: "taken"}).enqueue(1).created for kind in ("unique_key", "debounce_key"))
    with new.worker(queues=["traffic"], polling_interval=0.05, dead_after=2, rewrite_declarations=False):
        assert output_of(start_released("try_keys")).split() == ["False", "False"]
        wait_until(lambda: new.jobs.count(name="traffic", state="succeeded", worker=f"{gethostname()}:{os.getpid()}"))
        wait_until(lambda: new.schedules.get("set").recent == ["succeeded"])
        assert new.send_alerts()
        released.ends_with_nothing_lost(new)
    assert new.jobs.count(schedule="set") == 1 and not new.schedules.get("set").removed_at
    about_failures = [line for line in project.read("alerts").splitlines() if line.startswith("failures")]
    assert len(about_failures) == len(set(about_failures)) and all(line.endswith("began") for line in about_failures)
    done = new.jobs.count(name="traffic", state="succeeded")
    assert [one.runs for one in new.types.list() if one.name == "traffic"] == [done]
    assert new.reports.totals()[0] == new.jobs.count(state="succeeded")


@pytest.mark.databases("postgres")
def test_no_alert_is_sent_twice_through_an_upgrade(start_released, project, new):
    pytest.importorskip("apprise", minversion="2.5", reason="version 0.2 needs a newer Apprise than today's does")

    def told():
        called = [line for line in project.read("alerts").splitlines() if not line.startswith("no_cleanup")]
        return called, smtp.subjects("ops@localhost")

    def is_told(count):
        wait_until(lambda: min(map(len, told())) >= count, what=f"alert number {count}")

    with MailServer() as smtp:
        project.write("address", smtp.address("ops"))
        released = start_released("alert")
        is_told(1)
        new.migrate()
        with alerting(new, smtp.address("ops"), project.folder / "alerts"):
            second = new.find_job("second").enqueue()
            is_told(2)
            # The release does not know the problem that these make.
            retried = [new.find_job("third").options(retries=5).enqueue() for _ in range(3)]
            is_told(3)
            new.jobs.cancel(new.jobs.list(name="first")[0].id)
            is_told(4)
            project.write("stop", "")
            output_of(released)
            [new.jobs.cancel(job.id) for job in (second, *retried)]
            is_told(6)
            wait_until(lambda: new.jobs._store.read(alert_rows.waiting) == {})
        called, mailed = told()
    assert len(called) == len(set(called)) == len(mailed) == len(set(mailed)) == 6, (called, mailed)
    assert [line.endswith("ended") for line in called] == [False] * 3 + [True] * 3
    assert [subject.startswith("Resolved") for subject in mailed] == [False] * 3 + [True] * 3


def test_both_releases_never_take_one_names_key(start_released, project, new):
    def released_takes(*wanted, meanwhile=lambda: None):
        project.write("wanted", "\n".join(wanted))
        process = start_released("take_keys")
        wait_until(lambda: project.read("ready"))
        project.write("go", "")
        meanwhile()
        won = output_of(process).splitlines()
        [(project.folder / name).unlink() for name in ("ready", "go")]
        return won

    def take(name, key):
        return new.find_job(name).options(unique_key=key).enqueue()

    assert len(released_takes("welcome a", "welcome b")) == 2
    new.migrate()
    [new.job(lambda: None, name=name) for name in ("welcome", "invoice")]
    welcomes, invoices = ({key: take(name, key) for key in "abcde"} for name in ("welcome", "invoice"))
    assert [key for key, job in welcomes.items() if job.created] == ["c", "d", "e"]
    assert all(job.created for job in invoices.values())

    # Whichever of the two names ends first, the other keeps the key.
    for job in (welcomes["a"], invoices["b"], welcomes["c"], invoices["d"], welcomes["e"], invoices["e"]):
        new.jobs.cancel(job.id)
    new.jobs.delete(invoices["d"].id)
    held = ["invoice a", "welcome b", "invoice c", "welcome d"]
    raced, ours = [f"welcome {number}" for number in range(60)], []

    def race():  # It goes through the keys from both ends, so that it meets the release.
        ours.extend(
            line for pair in zip(raced, reversed(raced), strict=True) for line in pair if take(*line.split()).created
        )

    theirs = released_takes(*raced, *held, "invoice e", meanwhile=race)
    assert sorted(ours + theirs) == sorted([*raced, "invoice e"])
    assert not any(take(*line.split()).created for line in [*held, "invoice e"])


def as_far_as(known, shown):
    """Returns `shown` without the fields that were added since `known` was written."""
    if isinstance(known, dict) and isinstance(shown, dict):
        return {name: as_far_as(known[name], shown[name]) for name in known if name in shown}
    if isinstance(known, list) and isinstance(shown, list) and len(known) == len(shown):
        return list(map(as_far_as, known, shown))
    return shown


@pytest.mark.parametrize("version", RELEASES)
def test_what_a_release_stored_opens_whole(start_released, version, project, new, engine):
    output_of(start_released("store", version))
    stored = json.loads(project.read("stored.json"))
    assert new.migrate()
    assert as_far_as(stored, describe(new)) == stored and len(stored["jobs"]) > 8
    refused = start_released("tables", "0.1")
    assert refused.wait(60) != 0 and "version" in refused.output()

    # The application is known as the owner of its queue rule, so the rule goes once it runs without it.
    new.registry.queue_rules.clear()
    if version == "0.1":
        new.worker().drain()
        assert not new.queues.get("customer-7").ordered
    assert_equals_fresh(engine, new)


@pytest.mark.databases("sqlite")
def test_the_release_does_not_let_the_first_one_in_again(start_released, new):
    output_of(start_released("tables"))
    new.migrate()
    output_of(start_released("pause_and_resume"))
    assert start_released("tables", "0.1").wait(60) != 0


@pytest.mark.databases("mariadb", "postgres")
def test_hosts_that_upgrade_behind_a_long_transaction_let_the_workers_go_on(
    released, url, new, engine, caplog, monkeypatch
):
    monkeypatch.setattr(upgrade, "_TELL_AFTER", 0)
    schedules = schema.schedules.to_metadata(MetaData())
    schedules.append_column(column := Column("later", Integer))
    monkeypatch.setattr(steps, "STEPS", [*steps.STEPS, column])
    hosts = [Workhorse(url) for _ in range(3)]
    with ThreadPoolExecutor(len(hosts)) as pool, engine.connect() as report:
        report.execute(text("SELECT name FROM workhorse_schedules")).all()
        upgrades = [pool.submit(host.migrate) for host in hosts]
        wait_until(lambda: "waits for an open transaction" in caplog.text)
        released.goes_on()
        assert not any(one.done() for one in upgrades)
        report.rollback()
        assert sorted(one.result(60) for one in upgrades) == [False, False, True]
    released.ends_with_nothing_lost(new)
    [host.close() for host in hosts]


def test_the_script_that_the_refusal_names_makes_the_tables_complete(
    start_released, database, url, engine, new, capsys
):
    output_of(start_released("tables", "0.1"))
    looking = f"sqlite:///file:{engine.url.database}?mode=ro&uri=true" if database == "sqlite" else url
    assert invoke(["jobs", "list", "--db", looking])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"revision 0, but this Workhorse needs {steps.revision()}: run `workhorse db upgrade`" in line

    assert invoke(["db", "sql", "--from", "0", "--db", f"{engine.url.drivername}:///{engine.url.database}"]) == 0
    run_script(engine, capsys.readouterr().out)
    assert not new.migrate()
    assert_equals_fresh(engine, new)


@pytest.mark.parametrize("first_use", ["look", "enqueue in a transaction"])
def test_sqlite_upgrades_itself(first_use, tmp_path):
    shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path / "old.db")
    with contextlib.closing(application(f"sqlite:///{tmp_path}/old.db")) as app:
        if first_use != "look":
            with app.engine.begin() as connection:
                connection.execute(text("UPDATE workhorse_meta SET amount = amount"))
                keyed = app.find_job("charge").options(session=connection, unique_key="new")
                assert [keyed.enqueue(10).created for _ in range(2)] == [True, False]
        assert app.schedules.get("digest").pause and not app.migrate()


def test_an_interrupted_creation_can_be_run_again(new, engine):
    assert migrate_with_interruptions(new) > len(schema.metadata.tables)
    assert_equals_fresh(engine, new)


def test_an_index_is_built_beside_writers_and_a_leftover_is_built_anew(app, database, engine, monkeypatch):
    monkeypatch.setattr(steps, "STEPS", [*steps.STEPS, schema.by_deadline])
    for build in (lambda: run_script(engine, app.schema_sql(steps.revision() - 1)), app.migrate):
        schema.by_deadline.drop(engine)
        if database == "postgres":
            with engine.begin() as writer, pytest.raises(OperationalError, match="lock timeout"):
                writer.execute(text("DELETE FROM workhorse_jobs"))
                leftover = "CREATE INDEX CONCURRENTLY workhorse_jobs_by_deadline ON workhorse_jobs (id)"
                run_script(engine, f"SET lock_timeout = 50; {leftover}")
            engine.dispose()
        build()
        assert not app.migrate()
    assert_equals_fresh(engine, app)


@pytest.mark.databases("postgres")
def test_an_index_build_outlasts_the_limits_of_other_statements(app, engine, monkeypatch):
    monkeypatch.setattr(upgrade, "PATIENCE", 0)
    schema.by_deadline.drop(engine)
    waited = "SELECT max(now() - query_start) > '2.2s' FROM pg_stat_activity WHERE query LIKE 'CREATE INDEX CONC%'"
    noop = app.job(lambda: None, name="noop")
    with ThreadPoolExecutor(1) as pool, engine.connect() as writer:
        noop.options(session=writer).enqueue()
        upgrading = pool.submit(app.migrate)

        def has_waited():
            noop.enqueue()
            with engine.connect() as connection:
                return upgrading.done() or connection.scalar(text(waited))

        wait_until(has_waited)
        writer.commit()
        assert upgrading.result(60)


@pytest.mark.databases("mariadb", "postgres")
def test_an_upgrade_gives_up_on_a_transaction_that_never_ends(app, engine, monkeypatch):
    monkeypatch.setattr(upgrade, "PATIENCE", 0)
    run_script(engine, "ALTER TABLE workhorse_schedules DROP COLUMN undeclared_at")
    with engine.begin() as report, pytest.raises(DatabaseError, match=r"an open transaction .* upgrade again"):
        report.execute(text("SELECT name FROM workhorse_schedules")).all()
        app.migrate()
    assert app.migrate()


@pytest.mark.databases("postgres")
def test_hosts_behind_a_pooler_upgrade_one_at_a_time(url, engine, new, require, shared_server):
    require(PgBouncer.missing())
    with PgBouncer(shared_server(Postgres)) as pooler, ThreadPoolExecutor(3) as pool:
        hosts = [Workhorse(pooler.url(engine.url.database)) for _ in range(3)]
        assert sum(pool.map(Workhorse.migrate, hosts)) == 1
        schema.by_deadline.drop(engine)
        run_script(engine, f"ALTER TABLE workhorse_schedules DROP COLUMN {schema.schedules.c.keys()[-1]}")
        assert sum(pool.map(Workhorse.migrate, hosts)) == 1
        [host.close() for host in hosts]
    assert_equals_fresh(engine, new)


def test_tables_of_a_later_revision_are_used_and_left_as_they_are(app, new, engine):
    later = "UPDATE workhorse_meta SET amount = 999 WHERE name = 'revision'; ALTER TABLE workhorse_jobs ADD later INT"
    run_script(engine, later)
    before = shape(engine)
    assert not new.migrate()
    new.find_job("charge").enqueue(1)
    new.worker().drain()
    assert new.jobs.count(state="succeeded") == 1 and shape(engine) == before


def test_an_added_column_asks_nothing_of_older_code():
    columns = [step for step in steps.STEPS if isinstance(step, Column)]
    assert columns and all(column.nullable and column.server_default is None for column in columns)


def test_a_future_option_at_its_default_changes_neither_row_nor_fingerprint():
    class Future(ScheduleDeclaration, frozen=True, kw_only=True):
        future_option: float = 0

    today = application(None).registry.schedules["digest"]
    stored = msgspec.json.encode(today)
    future = msgspec.json.decode(stored, type=Future)
    assert msgspec.json.encode(future) == stored and future.fingerprint(None) == today.fingerprint(None)
    used = msgspec.structs.replace(future, future_option=5)
    assert used.fingerprint(None) != today.fingerprint(None)
    assert msgspec.json.decode(msgspec.json.encode(used), type=ScheduleDeclaration) == today
