"""Every statement that Workhorse can send to Oracle, against Oracle's rules. No Oracle server runs these tests."""

import ast
import contextlib
import importlib.util
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import oracledb
import pytest
from sqlalchemy import create_engine, text

from tests.db.dialects import oracle_rules
from tests.db.dialects.oracle_stand_in import Sent, Server, oracle_error
from tests.db.tour.tour import UNDISTURBED_JOB, Tour
from tests.support.tables import create_entries, write, written
from workhorse import Workhorse, current_job
from workhorse.batches import batch_rows
from workhorse.core import claim, exchange, survey
from workhorse.core.enqueue import NewJob
from workhorse.db.database import Contention
from workhorse.db.dialects import oracle
from workhorse.model.errors import ClaimLost, DatabaseError, SchemaError
from workhorse.model.options import JobOptions
from workhorse.testing import sandbox
from workhorse.transactions.job_transaction import JobTransaction

PACKAGE = Path(oracle.__file__).parents[2]
# Every file that has a connection of ours can send a statement.
FILES = [
    path
    for path in PACKAGE.glob("**/*.py")
    if not {"db", "django", "testing"} & set(path.relative_to(PACKAGE).parts)
    if "workhorse.db.connection" in path.read_text() or path.parent.name in ("tables", "transactions")
] + [Path(oracle.__file__)]
SOURCES = {str(path): ast.parse(path.read_text()) for path in FILES}
SENDERS = {"rows", "run", "insert", "execute", "executemany", "exec_driver_sql", "scalar", "command"}
# What only other databases reach: the name of a class or function, or the beginning of a call.
NOT_FOR_ORACLE = {
    *("PostgresDdl", "MySQLDdl", "upgrade_in_transaction"),
    *("claim.take", "conn.rows((take,", "conn.rows((_lock_first, variant)"),  # Oracle reads ids, then locks them.
    *("_lock_first_shared", "conn.rows((_lock_first_shared,"),
    *("_in_one_statement", "_succeed_and_take", "_insert_with_nudge", "insert_listed", "succeed_template"),
    *("_insert_many", "_insert_listed", "_endings", "conn.run((_endings,"),
    *("conn.run((insert_for_next_jobs, True)", "conn.run((insert_for_next_jobs, False), queues="),
}


def app_on(server, **options):
    return Workhorse(create_engine("oracle+oracledb://shop@localhost/shop", creator=server.connect), **options)


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path / "stand-in.db")


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    """The statements of the tour, and the lines of the store that it ran."""
    server, lines = Server(tmp_path_factory.mktemp("oracle") / "stand-in.db"), set()

    def trace(frame, event, _):
        if frame.f_code.co_filename in SOURCES:
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

    with pytest.MonkeyPatch.context() as patch, contextlib.closing(app_on(server)) as app:
        patch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: 0))  # So that it polls only when asked.
        patch.setattr(survey, "_QUEUES_PER_PAGE", 2)
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            Tour(app, server.connect).take()
        finally:
            sys.settrace(before)
    return SimpleNamespace(sent=server.sent, lines=lines, statements=app.jobs._unchecked.statements)


def in_functions(is_wanted):
    """Returns the file, the outermost function and the node of each place that is wanted and concerns Oracle."""

    def visit(module, node, function):
        if (name := getattr(node, "name", None)) in NOT_FOR_ORACLE or f"{module}.{name}" in NOT_FOR_ORACLE:
            return
        if function and is_wanted(function, node):
            yield function, node
        for child in ast.iter_child_nodes(node):
            yield from visit(module, child, function or (node if isinstance(node, ast.FunctionDef) else None))

    calls = tuple(sign for sign in NOT_FOR_ORACLE if "(" in sign)
    places = [(path, *place) for path, tree in SOURCES.items() for place in visit(Path(path).stem, tree, None)]
    return [place for place in places if not ast.unparse(place[2]).startswith(calls)]


def assert_none(missed):
    shown = [f"{Path(path).name}:{node.lineno} in {within.name}: {ast.unparse(node)}" for path, within, node in missed]
    assert not shown, "\n".join(["extend tests/db/tour/tour.py so that it reaches:", *shown])


def test_the_tour_passes_every_place_that_sends_a_statement(toured, require):
    require(not importlib.util.find_spec("celery") and "Celery is not installed")

    def sends(_, node):
        if not (isinstance(node, ast.Call) and getattr(node.func, "attr", None) in SENDERS):
            return False
        if ast.unparse(node.func.value) == "super()":  # The place that sends is in the parent's method.
            return False
        return not ast.unparse(node).startswith(f"{ast.unparse(node.func)}(0, ")  # That is a list's `insert`.

    reached, places = {call for one in toured.sent for call in one.calls}, in_functions(sends)

    assert len(places) > 100
    assert_none(p for p in places if (p[0], p[2].end_lineno, p[2].end_col_offset) not in reached)


def test_the_tour_runs_every_line_that_builds_a_statement(toured, require):
    require(not importlib.util.find_spec("celery") and "Celery is not installed")

    def builds(function, node):
        is_builder = [argument.arg for argument in function.args.args[:1]] == ["sql"]
        return is_builder and isinstance(node, ast.Return | ast.Assign | ast.AnnAssign | ast.AugAssign)

    places = in_functions(builds)

    assert len(places) > 100
    assert_none(place for place in places if (place[0], place[2].lineno) not in toured.lines)


def test_the_tour_makes_every_kind_of_claim_and_survey(toured):
    """One builder writes each of these, so its lines can all run while a kind is left out."""

    def shapes(builder):
        return {one[1:] for one in toured.statements if isinstance(one, tuple) and one[0] is builder}

    claims = {(one.source, one.yields_to_upkeep, one.yields_to_ready) for (one,) in shapes(claim._candidates)}
    assert claims >= {(source, guard, guard) for source in ("ids", "name", "queue") for guard in (False, True)}
    pages = {(has_after, lists, False) for has_after in (False, True) for lists in (0, 2)}
    assert shapes(survey._queue_heads) >= pages and (True,) in shapes(survey._name_heads)


def test_every_statement_keeps_oracles_rules(toured):
    ours = [one for one in toured.sent if "workhorse_" in one.sql or "SYSTIMESTAMP" in one.sql]
    # One of a kind is enough, where only the values differ.
    kinds = {
        (one.sql, one.in_transaction, *(value == "" or type(value) for value in one.values.values())): one
        for one in ours
    }
    broken = {
        f"{rule}: {oracle_rules.plain(one.sql):.600}" for one in kinds.values() for rule in oracle_rules.broken_by(one)
    }

    assert len(kinds) > 150
    assert not broken, "\n".join(sorted(broken))


@pytest.mark.parametrize("version", ["12.2.0.1.0", "23.4.0.24.5"])
def test_the_printed_ddl_is_what_a_migration_sends(server, version):
    server.version, app = version, app_on(server)
    printed = [oracle_rules.plain(statement) for statement in app.schema_sql().split(";")[:-1]]
    assert not server.sent
    app.migrate()

    changes = (one.sql for one in server.sent if one.sql.lstrip().startswith(("CREATE", "ALTER TABLE", "INSERT")))
    assert printed == list(map(oracle_rules.plain, changes))


BAD_STATEMENTS = [
    ("locks_what_it_cannot", "SELECT t.id FROM t FETCH FIRST 1 ROWS ONLY FOR UPDATE SKIP LOCKED", {}),
    ("locks_what_it_cannot", "UPDATE t SET a = 1 WHERE t.id IN (SELECT t.id FROM t FOR UPDATE)", {}),
    ("locks_outside_a_transaction", "SELECT t.id FROM t FOR UPDATE SKIP LOCKED", {}),
    ("waits_for_a_lock_without_end", "SELECT t.id FROM t FOR UPDATE", {}),
    ("selects_from_nothing", "SELECT (SELECT t.id FROM t)", {}),
    ("has_a_subquery_beside_an_aggregate", "SELECT count(*), (SELECT min(u.id) FROM u) FROM t", {}),
    ("groups_by_a_parameter", "SELECT t.a + :n FROM t GROUP BY t.a + :n", {"n": 1}),
    ("orders_a_branch_of_a_union", "SELECT t.a FROM t ORDER BY t.a UNION ALL SELECT u.a FROM u", {}),
    ("has_a_long_list", f"DELETE FROM t WHERE t.id IN ({', '.join('1' * 1_001)})", {}),
    ("uses_a_truth_value", "SELECT EXISTS (SELECT 1 FROM t) FROM DUAL", {}),
    ("uses_a_truth_value", "UPDATE t SET a = :a", {"a": True}),
    ("joins_on_no_condition", "SELECT t.a FROM t JOIN u ON 1", {}),
    ("limits_columns_of_one_name", "SELECT t.a, u.a FROM t, u FETCH FIRST 1 ROWS ONLY", {}),
    ("compares_pairs", "SELECT t.a FROM t WHERE (t.a, t.b) > (1, 2)", {}),
    ("compares_a_clob", "SELECT t.a FROM t WHERE t.arguments = 'x'", {}),
    ("compares_a_clob", "SELECT DISTINCT t.a, t.log FROM t", {}),
    ("relies_on_an_empty_string", "SELECT t.a FROM t WHERE t.a > :a", {"a": ""}),
    ("binds_a_time", "UPDATE t SET a = :a", {"a": datetime.now()}),
    ("binds_national_characters", "UPDATE t SET a = :a", {"a": "x"}, oracledb.DB_TYPE_NVARCHAR),
    ("binds_other_names_than_it_has", "UPDATE t SET a = :a", {"a": 1, "b": 2}),
    ("has_a_bad_name", "UPDATE t SET a = :size", {"size": 1}),
    ("has_a_bad_name", 'SELECT t."size" FROM t', {}),
    ("has_a_bad_name", "CREATE TABLE t ( session INTEGER )", {}),
    ("has_foreign_syntax", "SELECT t.a FROM t LIMIT 1", {}),
    ("has_foreign_syntax", "SELECT ifnull(t.a, 1) FROM t", {}),
    ("has_foreign_syntax", "RELEASE SAVEPOINT s", {}),
    ("misuses_the_duplicate_hint", "INSERT INTO /*+ IGNORE_ROW_ON_DUPKEY_INDEX(t (a)) */ t (a) VALUES (1)", {}),
    ("declares_an_unfit_column", "CREATE TABLE t ( a VARCHAR2(2000 CHAR) )", {}),
]


def test_each_rule_catches_what_it_is_for():
    assert {rule for rule, *_ in BAD_STATEMENTS} == {rule.__name__ for rule in oracle_rules.RULES}
    for rule, sql, values, *types in BAD_STATEMENTS:
        assert rule in oracle_rules.broken_by(Sent(sql, values, False, True, frozenset(), tuple(types))), sql


@pytest.mark.parametrize("is_granted", [True, False], ids=["with DBMS_LOCK", "without the grant"])
def test_a_worker_runs_jobs_in_their_own_transactions(server, is_granted):
    server.grants_locks, app, seen = is_granted, app_on(server, polling_interval=0.05), []

    @app.job(queue="serial")
    def book(number):
        seen.extend(worker.has_presence_lock for worker in app.workers.list())
        write(current_job().session, number)
        current_job().session.commit()
        if number == 2:
            current_job().session.execute(text("COMMENT ON TABLE entries IS 'this would commit'"))

    app.migrate()
    create_entries(app.engine)
    first, second = book.enqueue(1), book.enqueue(2)
    app.worker().drain()

    assert app.jobs.get(first.id).state == "succeeded"
    assert "would commit the job's transaction" in app.jobs.get(second.id).error
    assert written(app.engine) == [1]
    assert seen == [is_granted] * 2 and not server.locks


def test_presence_ends_with_its_connection(server):
    database, token = app_on(server).jobs._unchecked, 2**62 - 1
    holder = database.connect()

    assert database.sql.hold_presence(holder, token) and database.read(database.sql.is_present, token)
    holder.close()
    assert not database.read(database.sql.is_present, token) and not server.locks
    server.grants_locks = False
    assert database.read(database.sql.is_present, token), "what cannot be checked must not pass for dead"


@pytest.mark.parametrize(
    ("setting", "value", "advice"), [("version", "12.1.0.2.0", "12.2"), ("character_set", "WE8MSWIN1252", "AL32UTF8")]
)
def test_an_unfit_server_is_refused_with_advice(server, setting, value, advice):
    setattr(server, setting, value)

    with pytest.raises(SchemaError, match=advice):
        app_on(server).migrate()


def test_a_lock_wait_that_ran_out_is_contention(server):
    database = app_on(server).jobs._unchecked

    assert isinstance(database.translated(oracle_error(30006)), Contention)
    assert isinstance(database.translated(oracle_error(942)), SchemaError)
    assert not isinstance(database.translated(oracle_error(1)), Contention | SchemaError)


def test_timeouts_in_the_url_win_over_ours():
    database = Workhorse("oracle://shop@localhost/?service_name=shop&tcp_connect_timeout=30").jobs._unchecked

    assert database.sql.engine_options() == {"connect_args": {"expire_time": 1}}


def test_a_silent_listener_is_given_up(monkeypatch):
    monkeypatch.setattr(oracle, "_LOGIN_WAIT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(DatabaseError, match="cannot connect"):
        Workhorse(f"oracle://shop:pw@127.0.0.1:{listener.getsockname()[1]}/?service_name=shop").jobs.count()


def test_a_stored_function_goes_with_a_rollback_and_an_abort_frees_the_locks(server):
    app = app_on(server)
    app.migrate(), create_entries(app.engine)
    with contextlib.closing(JobTransaction(app.jobs._unchecked, None, UNDISTURBED_JOB, label="job 1")) as transaction:
        session = transaction.open_session()
        write(session, 1), session.commit()
        session.connection().connection.cursor().callfunc("book", int, [2])
        session.rollback()
        assert session.scalars(text("SELECT number FROM entries")).all() == [1]
        assert session.connection().connection.dbapi_connection.action == "job 1"

        transaction.abort()

        with app.engine.begin() as connection:
            write(connection, 3)
        with pytest.raises(ClaimLost):
            write(session, 4)
    assert written(app.engine) == [3]


def test_a_connection_that_sqlalchemy_has_not_made_gives_texts_too(server):
    """Django lends such a connection."""
    app, keyed = app_on(server), NewJob("work", JobOptions(unique_key="key"))
    then = app.job(lambda: None, name="then").call()
    app.migrate()
    with contextlib.closing(server.connect()) as raw:
        conn = app.jobs._unchecked.adopt(raw)

        created = [keyed.insert(conn, ["{}"])[0].created for _ in range(2)]
        batch_rows.close(conn, batch_rows.begin(conn, then, None, goes_on=False), is_empty=True)
        raw.commit()

    assert created == [True, False]
    assert [job.name for job in app.jobs.list()] == ["then", "work"]


FORKING = """
import gc, os, pathlib, sys
from tests.db.dialects.oracle_stand_in import Server
from tests.db.dialects.test_oracle import app_on
app = app_on(Server(pathlib.Path(sys.argv[1])))
app.migrate()
kept, in_use = app.jobs._unchecked.connect(), app.engine.connect()
app.engine.connect().close()
if os.fork():
    sys.exit(os.wait()[1])
del kept, in_use
gc.collect()
"""


def test_a_forked_child_logs_off_none_of_its_parents_sessions(server):
    subprocess.run([sys.executable, "-c", FORKING, server.path], check=True, cwd=Path(__file__).parents[3])

    assert not server.path.with_name("logged-off").exists()


def test_a_sandbox_in_the_tests_transaction_keeps_oracles_rules(server):
    app = app_on(server)
    work = app.job(lambda: write(current_job().session, 1), name="work")
    app.migrate(), create_entries(app.engine)
    server.sent.clear()
    with app.engine.connect() as connection, sandbox(app, connection) as jobs:
        work.enqueue()
        jobs.run()
        assert connection.scalars(text("SELECT number FROM entries")).all() == [1]

    assert not [one.sql for one in server.sent if "workhorse_" in one.sql and oracle_rules.broken_by(one)]
    assert written(app.engine) == []
