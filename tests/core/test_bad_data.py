"""Errors, names and rows that are not what one would wish."""

import asyncio
import contextvars
import logging
import sys
import threading

import pytest
from sqlalchemy import text

from tests.support.servers import PASSWORD
from tests.support.waiting import wait_for_state
from workhorse import current_job


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


class LikeADict(Exception):
    def __getattr__(self, name):
        raise KeyError(name)

    def __len__(self):
        return 0


ERRORS = {
    "huge": ValueError("😀" * 5_000_000),
    "control codes": ValueError("\0\x1b[31m[/bold]\ud800" * 500),
    "unprintable": Unprintable(),
    "long type": type("E" * 500, (Exception,), {})(),
    "like a dict": LikeADict(),
    "base": KeyboardInterrupt(),
}


def test_any_error_and_any_log_can_be_stored(app, caplog):
    caplog.set_level(logging.CRITICAL, "workhorse.jobs")  # pytest cannot report a traceback that is not UTF-8.

    @app.job(name="\x1b[2J[/bold]", description="\0" * 5_000)
    def fail(kind: str):
        quiet = logging.getLogger("quiet")
        quiet.propagate, quiet.handlers = False, [logging.NullHandler()]
        quiet.error("\0\udc80 %s", "x" * 100_000)
        raise ERRORS[kind]

    jobs = fail.enqueue_many({"kind": kind} for kind in ERRORS)
    app.worker().drain()
    details = [app.jobs.detail(job.id) for job in jobs]
    assert [detail.job.state for detail in details] == ["failed"] * len(ERRORS)
    assert "characters cut" in details[0].job.error and "characters cut" in details[0].attempts[0].traceback
    assert details[1].job.error.startswith("ValueError: \\x00\x1b[31m[/bold]\\ud800")
    assert all("\\x00\\udc80" in detail.attempts[0].log for detail in details)


@pytest.mark.databases("mariadb", "postgres")
def test_an_error_that_quotes_the_password_is_stored_without_it(app, url):
    @app.job
    def fail():
        logging.getLogger("shop").warning("trying %s", url)
        raise ConnectionError(f"{url} refused {PASSWORD}")

    job = fail.enqueue()
    app.worker().drain()
    assert PASSWORD not in str(app.jobs.detail(job.id))


@pytest.mark.parametrize("corrupt", ["{not json", "[1]", '{"number": "x"}', "[" * 5_000, b"\xff"])
def test_a_corrupt_row_fails_alone(app, database, corrupt):
    corrupt = corrupt if database == "sqlite" else str(corrupt)  # Only SQLite stores what is not text.

    @app.job(queue="q")
    def work(number: int): ...

    jobs = work.enqueue_many({"number": number} for number in range(3))
    value = "CAST(:a AS TEXT)" if database == "sqlite" else ":a"
    with app.engine.begin() as connection:
        connection.execute(
            text(f"UPDATE workhorse_jobs SET arguments = {value} WHERE id = :id"), {"a": corrupt, "id": jobs[1].id}
        )
    app.worker().drain()
    assert [job.state for job in app.jobs.list()] == ["succeeded", "failed", "succeeded"]
    assert "argument" in app.jobs.get(jobs[1].id).error


def test_a_unique_key_holds_through_a_run_and_its_retry(app):
    release, twins = threading.Event(), []

    @app.job(retries=1)
    def work():
        release.wait(30)
        twins.append(contextvars.Context().run(unique.enqueue))  # From outside the job, which could hand its key over.
        if current_job().attempt == 1:
            raise RuntimeError

    unique = work.options(unique_key="k")
    job = unique.enqueue()
    with app.worker():
        wait_for_state(app, job, "started")
        twins.append(unique.enqueue())
        release.set()
        wait_for_state(app, job, "succeeded")
    assert [(twin.id, twin.created) for twin in twins] == [(job.id, False)] * 3
    assert app.jobs.count() == 1
    assert unique.enqueue().created


@pytest.mark.databases("sqlite")
def test_no_coroutine_can_end_the_loop_or_pass_for_a_success(app):
    @app.job
    async def misbehave(how: str):
        async def leave():
            sys.exit(1)

        if how == "exit in a task":
            await asyncio.gather(leave())
        elif how == "falsy error":
            raise LikeADict
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0)

    jobs = misbehave.enqueue_many({"how": how} for how in ("exit in a task", "falsy error", "stop", "stop"))
    app.worker(pool_size=1).drain()
    assert [app.jobs.get(job.id).state for job in jobs] == ["failed", "failed", "succeeded", "succeeded"]


@pytest.mark.databases("sqlite")
def test_a_callback_may_shut_its_worker_down(app):
    app.job(lambda: 1 / 0, name="fail").enqueue()
    worker = app.worker(shutdown_timeout=None)
    app.on_exception(lambda error, job: worker.shutdown())
    assert worker.start().wait()
