"""Threads that enqueue at the same moment share transactions, and each still gets its own job or an error."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from tests.support.waiting import wait_until
from workhorse.db import group_commit
from workhorse.model.errors import DatabaseError


def test_each_of_many_threads_gets_the_receipt_of_its_own_job(app):
    @app.job
    def work(number: int): ...

    kinds = [{}, {}, {"queue": "q"}, {"priority": 3}, {"delay": "1h"}]
    with ThreadPoolExecutor(16) as pool:
        receipts = list(pool.map(lambda n: work.options(**kinds[n % 5]).enqueue(n), range(200)))

    stored = {job.id: job for job in app.jobs.list(limit=None)}
    assert len(stored) == 200
    for number, receipt in enumerate(receipts):
        job, options = app.jobs.get(receipt.id), kinds[number % 5]
        assert job.arguments == {"number": number}
        assert (job.queue, job.priority) == (options.get("queue"), options.get("priority", 0))


def test_twins_that_race_for_new_keys_leave_one_job_for_each(app):
    @app.job
    def work(): ...

    together = threading.Barrier(4)

    options = [{}, {"delay": "1h"}, {"priority": 2, "retries": 3}, {"queue": "q"}]

    def enqueue(key):
        together.wait(30)
        return work.options(unique_key=f"it's:{key}%s", **options[key % 4]).enqueue()

    with ThreadPoolExecutor(4) as pool:
        for twins in zip(*pool.map(lambda _: [enqueue(key) for key in range(20)], range(4)), strict=True):
            assert len({one.id for one in twins}) == sum(one.created for one in twins) == 1
    assert app.jobs.count() == 20


@pytest.mark.parametrize("failure", [DatabaseError("it is down"), SystemExit()])
def test_a_group_that_fails_raises_in_each_of_its_threads(monkeypatch, failure):
    monkeypatch.setattr(group_commit, "_LONGEST_WAIT", 30)
    groups, go_on, written = group_commit.GroupCommit(), threading.Event(), []

    def write(items):
        written.append(sorted(items))
        if items == [0] and go_on.wait(30):
            return ["first"]
        raise failure

    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(groups.submit, "kind", 0, write)
        wait_until(lambda: written)
        others = [pool.submit(groups.submit, "kind", item, write) for item in (1, 2, 3)]
        wait_until(lambda: len(groups._latest["kind"].items) == 3)
        go_on.set()

    assert first.result() == "first" and written == [[0], [1, 2, 3]]
    assert all(isinstance(one.exception(), DatabaseError | type(failure)) for one in others)


def test_a_write_that_is_stuck_holds_up_no_other():
    groups = group_commit.GroupCommit()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(groups.submit, "kind", 1, lambda _: [groups.submit("kind", 2, list)]).result() == 2


class Interrupt(Exception):
    pass


@pytest.mark.parametrize("kind", [KeyboardInterrupt, Interrupt])
def test_an_interrupt_harms_only_its_own_enqueue(app, kind):
    work, is_over = app.job(lambda number: None, name="work").options(queue="q"), threading.Event()
    work.enqueue(0)

    def enqueue_on():
        receipts = []
        while not is_over.is_set():
            receipts.append(work.enqueue(1))
        return receipts

    def interrupt_at(count):
        def trace(frame, event, _):
            nonlocal count
            if "/workhorse/db/" not in frame.f_code.co_filename:
                return None
            if event == "call" and (count := count - 1) == 0:
                raise kind

        return trace

    interrupts, before = 0, sys.gettrace()
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(enqueue_on) for _ in range(3)]
        try:
            for count in range(1, 45):
                sys.settrace(interrupt_at(count))
                try:
                    work.enqueue(0)
                except (kind, DatabaseError):
                    interrupts += 1
                sys.settrace(before)
        finally:
            is_over.set()
    stored = [job.id for job in app.jobs.list(limit=None) if app.jobs.get(job.id).arguments == {"number": 1}]
    assert interrupts > 10 and sorted(one.id for thread in others for one in thread.result()) == sorted(stored)


@pytest.mark.databases("sqlite", "postgres")
def test_a_bad_row_fails_no_other_enqueue_of_its_group(app, database, monkeypatch):
    monkeypatch.setattr(group_commit, "_LONGEST_WAIT", 30)
    work, groups = app.job(lambda number: None, name="work"), app.jobs._store.group_commit._latest
    refuse, lock = {
        "sqlite": (
            "CREATE TRIGGER picky BEFORE INSERT ON workhorse_jobs WHEN NEW.arguments LIKE '%2%'"
            " BEGIN SELECT RAISE(ABORT, 'picky'); END",
            "DELETE FROM workhorse_nudges",
        ),
        "postgres": (
            "ALTER TABLE workhorse_jobs ADD CONSTRAINT picky CHECK (arguments NOT LIKE '%2%')",
            "LOCK TABLE workhorse_jobs",
        ),
    }[database]
    with app.engine.begin() as connection:
        connection.execute(text(refuse))
    with ThreadPoolExecutor(4) as pool, app.engine.begin() as connection:
        connection.execute(text(lock))
        calls = [pool.submit(work.enqueue, 0)]
        wait_until(lambda: groups)
        calls += [pool.submit(work.enqueue, number) for number in (1, 2, 3)]
        wait_until(lambda: [group for group in list(groups.values()) if len(group.items) == 3])

    assert "picky" in str(calls.pop(2).exception())
    assert [app.jobs.get(one.result().id).arguments["number"] for one in calls] == [0, 1, 3] and app.jobs.count() == 3
