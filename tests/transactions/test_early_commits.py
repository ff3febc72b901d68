"""No statement of a job commits its transaction unnoticed."""

import contextlib

import pytest
from sqlalchemy import text

from tests.support.tables import create_entries, write, written
from workhorse import InvalidInput, current_job
from workhorse.db.dialects import dialect_for
from workhorse.transactions.early_commits import EarlyCommits

URLS = {"sqlite": "sqlite:///x.db", "postgres": "postgresql://h/d", "mysql": "mysql://h/d", "oracle": "oracle://u@h/d"}
WOULD_COMMIT = {
    "sqlite": ["/* a */ COMMIT", "-- a\n end"],
    "postgres": ["DELETE FROM t; COMMIT", "SELECT '\\'; commit", "/* /* */ */ END", "SELECT $a$ $$ $a$;\n-- a\nCOMMIT"],
    "mysql": [
        "-- a\nTRUNCATE t",
        "# it's\nDROP TABLE t",
        "/*!50000 TRUNCATE t */",
        "SELECT 1--1; COMMIT",
        "FLUSH LOGS",
    ],
    "oracle": ["/* a */ TRUNCATE TABLE t", "BEGIN book(q'[it's]'); COMMIT; END;"],
}
WOULD_NOT = {
    "sqlite": ["SELECT '; COMMIT'", "CREATE TRIGGER a AFTER INSERT ON t BEGIN DELETE FROM u; END"],
    "postgres": [
        "SELECT E'\\'; COMMIT', \"; END\" -- ; COMMIT",
        "DO $x$ BEGIN PERFORM 1; END $x$",
        "/* /* */ ; COMMIT */ SELECT 1",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END",
    ],
    "mysql": ["SELECT '\\'; COMMIT', `; DROP`", "CREATE /* a */ TEMPORARY TABLE t (n INT)", "CHECKSUM TABLE t"],
    "oracle": ["BEGIN book(q'!'; COMMIT!'); END;"],
}


@pytest.mark.parametrize("kind", URLS)
def test_a_text_is_read_as_its_database_reads_it(kind):
    commits = EarlyCommits(dialect_for(URLS[kind]), None, way_out="another option")
    for statement in WOULD_COMMIT[kind]:
        with pytest.raises(InvalidInput, match="would commit"):
            commits.screen(statement)
    for statement in WOULD_NOT[kind]:
        commits.screen(statement)


def run(app, work):
    create_entries(app.engine)

    @app.job
    def job():
        write(current_job().session, 1)
        work(current_job().session)

    id = job.enqueue().id
    app.worker().drain()
    return app.jobs.get(id)


def test_a_commit_behind_a_comment_or_a_statement_is_refused(app, database):
    statement = {"mariadb": "-- clear it\nTRUNCATE entries", "postgres": "SELECT 1; COMMIT"}.get(database, "/**/COMMIT")
    job = run(app, lambda session: session.execute(text(statement)))
    assert "would commit" in job.error and written(app.engine) == []


def define_procedure(app, body):
    with app.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE PROCEDURE book() BEGIN {body}; END")


@pytest.mark.databases("mariadb")
@pytest.mark.parametrize("end", ["", "; SELECT 1", "; SIGNAL SQLSTATE '45000'"], ids=["plain", "rows", "error"])
def test_a_procedure_that_commits_fails_the_job_even_if_that_hides_it(app, end):
    define_procedure(app, f"COMMIT; INSERT INTO entries VALUES (2){end}")

    def work(session):
        with contextlib.suppress(Exception):
            session.execute(text("CALL book()"))
        session.rollback()

    job = run(app, work)
    assert "CALL book() has ended the job's transaction early" in job.error and written(app.engine) == [1]


@pytest.mark.databases("mariadb")
def test_a_procedure_that_does_not_commit_keeps_its_results(app):
    define_procedure(app, "INSERT INTO entries VALUES (2); SELECT 3; SELECT 4")

    def work(session):
        with session.connection().connection.cursor() as cursor:
            cursor.execute("CALL book()")
            assert (cursor.fetchone(), cursor.nextset(), cursor.fetchone()) == ((3,), True, (4,))

    assert (run(app, work).error, written(app.engine)) == (None, [1, 2])


def test_a_commit_on_the_drivers_own_connection_fails_the_job(app):
    job = run(app, lambda session: session.connection().connection.driver_connection.commit())
    assert "has ended the job's transaction early" in job.error
