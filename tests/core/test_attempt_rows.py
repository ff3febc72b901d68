"""What an attempt leaves in the history."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from tests.support.exchanges import ByHand
from tests.support.waiting import wait_until
from workhorse.core import attempt_rows, finish
from workhorse.model.attempts import Failure, Notes, Outcome
from workhorse.tables import schema

WAITERS = text("SELECT count(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))")


def rows_of(app, table):
    return app.jobs._store.read(lambda conn: conn.execute(table.select()).all())


def test_attempts_that_end_together_each_keep_their_own_story(app):
    app.job(lambda: None, name="work", retries=1).enqueue_many([{}] * 75)
    exchange = ByHand(app.jobs._store, ["work"])
    claims = exchange.poll(75).claims
    app.jobs._store.write(attempt_rows.write_notes, {claim: Notes(f"early {claim.id}") for claim in claims})
    outcomes, expected = [], {}
    for claim in claims:
        state = "failed" if claim.id % 3 else "succeeded"
        failure = Failure("Error", f"error {claim.id}", f"frames {claim.id}") if state == "failed" else None
        notes = None if claim.id % 3 == 1 else Notes(f"last {claim.id}")  # A lost worker's job has no last notes.
        outcomes.append(Outcome(claim, state, failure, notes))
        log = notes.log if notes else f"early {claim.id}"
        expected[claim.id] = (state, failure and failure.message, failure and failure.traceback, log)
    running = {job.id: job for job in app.jobs.list(limit=100)}
    exchange.poll(0, outcomes)

    assert len(expected) == 75
    for id, story in expected.items():
        (attempt,) = app.jobs.detail(id).attempts
        assert (attempt.outcome, attempt.error, attempt.traceback, attempt.log) == story
        assert attempt.owner == "by hand" and attempt.started_at == running[id].started_at is not None


@pytest.mark.databases("postgres")  # It takes a second to notice a deadlock, and the worker stands still meanwhile.
@pytest.mark.parametrize("first_state", ["succeeded", "failed", "snoozed"])
def test_endings_and_live_notes_do_not_deadlock(app, first_state):
    app.job(lambda: None, name="work").enqueue_many([{}] * 4)
    store = app.jobs._store
    exchange = ByHand(store, ["work"])
    first, *rest = claims = sorted(exchange.poll(4).claims, key=lambda claim: claim.key)
    store.write(attempt_rows.write_notes, {claim: Notes("early") for claim in claims})
    states = dict(zip(claims, [first_state, "snoozed", "failed", "succeeded"], strict=True))
    outcomes = [
        Outcome(claim, state, None if state == "succeeded" else Failure("Error", "no"), Notes("last"))
        for claim, state in reversed(states.items())
    ]

    def write_around_the_exchange(conn):
        attempt_rows.write_notes(conn, {first: Notes("late")})
        reply = pool.submit(exchange.poll, 0, outcomes)
        wait_until(lambda: conn.execute(WAITERS).scalar())
        conn.command("SET LOCAL lock_timeout = '100ms'")
        attempt_rows.write_notes(conn, {claim: Notes("late") for claim in rest})
        return reply

    with ThreadPoolExecutor() as pool:
        store.write(write_around_the_exchange, patience=0).result()

    for claim, state in states.items():
        stories = [(attempt.outcome, attempt.log) for attempt in app.jobs.detail(claim.id).attempts]
        assert stories == ([] if state == "snoozed" else [(state, "last")])


def test_successes_keep_their_own_notes_in_an_exchange_that_also_claims(app):
    app.job(lambda: None, name="work").enqueue_many([{}] * 8)
    store = app.jobs._store
    exchange = ByHand(store, ["work"])
    plain, silent, committed, noted_early = exchange.poll(4).claims
    assert store.write(finish.succeed_alone, committed)
    store.write(attempt_rows.write_notes, {noted_early: Notes("early")})
    notes = {
        plain: Notes('"é" \\ \n', 1.5, 3),
        committed: Notes("own commit"),
        noted_early: Notes("last", exit_status=0),
    }
    outcomes = [Outcome(one, "succeeded", notes=notes.get(one), committed=one is committed) for one in (silent, *notes)]
    reply = exchange.trade(outcomes, 2)

    assert len(reply.claims) == 2 and not reply.verdicts and app.jobs.count(state="succeeded") == 4
    stored = {row.job_id: row for row in rows_of(app, schema.attempts)}
    assert {
        id: Notes(one.log, one.progress_done, one.progress_total, one.exit_status) for id, one in stored.items()
    } == {claim.id: given for claim, given in notes.items()}
    assert all(one.outcome == "succeeded" and one.owner == "by hand" for one in stored.values())
    assert all(one.started_at <= one.finished_at for one in stored.values())


@pytest.mark.parametrize("room", [0, 1])
@pytest.mark.parametrize("verb", ["reset", "delete"])
def test_a_log_can_come_after_an_operator_has_acted_on_the_success(app, verb, room):
    (job, *_), store = app.job(lambda: None, name="work").enqueue_many([{}] * 3), app.jobs._store
    exchange = ByHand(store, ["work"])
    (claim,) = exchange.poll(1).claims
    assert store.write(finish.succeed_alone, claim)
    getattr(app.jobs, verb)(job.id)
    exchange.trade([Outcome(claim, "succeeded", notes=Notes("a line"), committed=True)], room)
    stories = [(row.outcome, row.owner, row.log) for row in rows_of(app, schema.attempts)]
    assert stories == ([("succeeded", "by hand", "a line")] if verb == "reset" else [])


@pytest.mark.databases("postgres")
def test_a_reset_waits_for_a_log_that_is_being_written(app):
    job, store = app.job(lambda: None, name="work").enqueue(), app.jobs._store
    (claim,) = ByHand(store, ["work"]).poll(1).claims
    assert store.write(finish.succeed_alone, claim)

    def write_around_the_reset(conn):
        finish.record(conn, [Outcome(claim, "succeeded", notes=Notes("a line"), committed=True)], 0)
        reset = pool.submit(app.jobs.reset, job.id)
        wait_until(lambda: conn.execute(WAITERS).scalar())
        return reset

    with ThreadPoolExecutor() as pool:
        assert store.write(write_around_the_reset).result().state == "waiting"
    assert [attempt.log for attempt in app.jobs.detail(job.id).attempts] == ["a line"]


@pytest.mark.parametrize("notes", [None, Notes("last")], ids=["silent", "with a log"])
def test_a_job_that_is_deleted_while_it_runs_leaves_no_row(app, notes):
    work, store = app.job(lambda: None, name="work"), app.jobs._store
    exchange = ByHand(store, ["work"])
    work.enqueue_many([{}] * 2)
    (claim,) = exchange.poll(1).claims
    app.jobs.fail(claim.id), app.jobs.delete(claim.id)
    store.write(attempt_rows.write_notes, {claim: Notes("late")})
    exchange.trade([Outcome(claim, "succeeded", notes=notes, result='{"result":1}')], 1)
    assert rows_of(app, schema.attempts) == rows_of(app, schema.results) == []
