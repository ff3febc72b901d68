"""Jobs' results, and waiting for them."""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import event, func, make_url, select

from tests.support.exchanges import ByHand
from tests.support.proxy import Proxy
from tests.support.tables import create_entries, write, written
from tests.support.waiting import wait_for_state, wait_until
from workhorse import DatabaseError, InvalidInput, JobFailed, NotFound, Workhorse, current_job
from workhorse.model.attempts import Outcome
from workhorse.results import waiting
from workhorse.tables import schema


@dataclass
class Report:
    day: date
    total: Decimal
    made_at: datetime
    rows: tuple[int, ...]


@dataclass
class Handle:
    lock: threading.Thread


REPORT = Report(date(2030, 1, 2), Decimal("1.50"), datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Zurich")), (1, 2))


@pytest.fixture
def echo(app):
    return app.job(lambda value=None: value, name="echo", result=True)


def waits():
    return [one for waits in list(waiting._watchers._waits.values()) for one in list(waits)]


def test_every_kind_of_job_gives_its_result_back_as_it_was(app, echo):
    create_entries(app.engine)

    @app.job(result=True, retries=1)
    def retried() -> Report:
        write(current_job().session, current_job().attempt)
        assert current_job().attempt == 2
        return REPORT

    @app.job(result=True)
    async def awaited() -> list[Report]:
        return [REPORT]

    @app.job(result=True)
    class Built:
        def perform(self) -> Report | None:
            return REPORT

    unkept, big = app.job(lambda: 1, name="unkept"), "\N{GRINNING FACE}'\\" * 140_000
    with app.worker():
        for job, expected in ((retried, REPORT), (awaited, [REPORT]), (Built, REPORT), (echo, None), (unkept, None)):
            receipt = job.enqueue()
            assert repr(job.wait(receipt.id, timeout=20)) == repr(expected)
            assert repr(asyncio.run(job.wait_async(receipt, timeout=0))) == repr(expected)
        assert echo.wait(echo.enqueue(big), timeout=20) == big
    assert list(written(app.engine)) == [2]
    assert app.jobs.get(app.jobs.list(name="Built")[0].id).result["total"] == "1.50"


def test_a_result_that_cannot_be_stored_fails_the_job_and_commits_nothing(app, echo):
    create_entries(app.engine)
    values = {"JSON": [object()], "1 MB": "x" * 1_000_001, "does not fit": 5}

    @app.job(result=True)
    def build(cause: str) -> str:
        write(current_job().session, 1)
        echo.enqueue()
        return values[cause]

    with app.worker():
        for cause in values:
            with pytest.raises(JobFailed, match=f"build: its result .*{cause}"):
                build.wait(build.enqueue(cause), timeout=20)
    assert not written(app.engine) and app.jobs.count(name="echo") == 0


def test_an_annotation_that_can_never_be_stored_is_refused_at_once():
    def declare(kind):
        def build() -> kind: ...

        Workhorse().job(build, result=True)

    for kind in (threading.Thread, Iterator[int], Callable[[], int], dict[str, list[Handle]], Handle | None):
        with pytest.raises(InvalidInput, match="build: its result cannot be stored"):
            declare(kind)
    for kind in (None, object, Iterable[int], Path, list[Report], "Undefined", Handle | int, dict[str, object]):
        declare(kind)


def test_an_annotation_that_is_defined_later_is_refused_at_the_enqueue(monkeypatch):
    def build() -> "Later": ...  # noqa: F821

    job = Workhorse().job(build, result=True)
    monkeypatch.setitem(globals(), "Later", Handle)
    with pytest.raises(InvalidInput, match="its result cannot be stored"):
        job.enqueue()


def test_only_the_result_of_the_claim_that_succeeded_shows(app, echo):
    id, by_hand = echo.enqueue().id, ByHand(app.jobs._store, ["echo"])
    (lost,) = by_hand.poll(1).claims
    app.jobs.reset(id, force=True)
    (claim,) = by_hand.poll(1, [Outcome(lost, "succeeded", result='{"result":"lost"}')]).claims
    with pytest.raises(TimeoutError):
        echo.wait(id, timeout=0)
    by_hand.poll(0, [Outcome(claim, "succeeded", result='{"result":"kept"}')])
    assert echo.wait(id) == app.jobs.get(id).result == "kept"
    for action in (app.jobs.reset, app.jobs.delete):
        action(id)
        with app.engine.connect() as connection:
            assert connection.scalar(select(func.count()).select_from(schema.results)) == 0
        app.worker().drain()


def test_each_other_end_has_its_error(app, echo):
    later = echo.options(delay="1h")
    cancelled, deleted, expired = (
        later.enqueue(),
        later.enqueue(),
        later.options(expires_after=0.001, delay=0).enqueue(),
    )
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(echo.wait, job, timeout=20) for job in (cancelled, deleted, expired)]
        wait_until(lambda: sum(one.was_seen for one in waits()) == 3)
        app.jobs.cancel(cancelled.id), app.jobs.delete(deleted.id), app.worker().drain()
        errors = [future.exception() for future in futures]
    assert [type(error) for error in errors] == [JobFailed, NotFound, JobFailed]
    assert [str(error).split()[-1] for error in errors] == ["cancelled", "deleted", "expired"]
    assert pickle.loads(pickle.dumps(errors[0])).job.id == cancelled.id
    with pytest.raises(NotFound, match="not committed"):
        echo.wait(12345)
    with pytest.raises(InvalidInput, match="is a 'echo', not a 'other'"):
        app.job(lambda: None, name="other").wait(expired)
    for id, timeout in ((1.5, 1), (1, "soon"), (1, -1)):
        with pytest.raises(InvalidInput):
            echo.wait(id, timeout=timeout)


def test_a_job_cannot_wait_for_what_needs_its_end(app, echo):
    @app.job
    def waits_for(id=None):
        echo.wait(id or echo.enqueue())

    itself = app.job(lambda: itself.wait(current_job().id), name="itself")
    receipts = {"only after its end": waits_for.enqueue()}
    receipts["one at a time"] = waits_for.options(queue="serial").enqueue(
        echo.options(queue="serial", priority=1).enqueue().id
    )
    receipts["that is itself"] = itself.enqueue()
    with app.worker():
        for cause, receipt in receipts.items():
            assert cause in wait_for_state(app, receipt, "failed").error
        patient = waits_for.options(timeout=0.05).enqueue(echo.options(delay="1h").enqueue().id)
        assert wait_for_state(app, patient, "failed").error_type == "JobTimeout"


@pytest.mark.databases("sqlite")
def test_a_job_cannot_wait_while_it_holds_the_write_lock(app, echo):
    create_entries(app.engine)
    later = echo.options(delay="1h").enqueue()
    writes = app.job(lambda: (write(current_job().session, 1), echo.wait(later)), name="writes")
    with app.worker(), pytest.raises(JobFailed, match="write lock"):
        writes.wait(writes.enqueue(), timeout=20)


def test_a_thousand_waiters_share_one_connection_and_leave_no_thread(app, url, echo):
    receipts, opened = echo.enqueue_many([{"value": n} for n in range(1_100)]), []
    web = Workhorse(url)
    there = web.job(lambda value=None: value, name="echo", result=True)
    event.listen(web.engine, "connect", lambda *_: opened.append(1))

    async def main():
        tasks = [asyncio.create_task(there.wait_async(receipt, timeout=60)) for receipt in receipts[50:]]
        await asyncio.to_thread(wait_until, lambda: sum(one.was_seen for one in waits()) == 1_100)
        tasks.pop().cancel()
        await asyncio.to_thread(app.worker().drain)
        return await asyncio.gather(*tasks)

    with ThreadPoolExecutor(50) as threads:
        first = threads.map(there.wait, receipts[:50])
        rest = asyncio.run(main())
        assert [*first, *rest] == list(range(1_099)) and len(opened) == 1
    wait_until(lambda: all(thread.name != "workhorse-wait" for thread in threading.enumerate()))
    web.close()


@pytest.mark.databases("mariadb", "postgres")
def test_a_wait_lasts_through_an_outage(app, url, echo, caplog):
    with Proxy(make_url(url).port) as proxy, ThreadPoolExecutor() as threads:
        web, receipt = Workhorse(proxy.url_for(url)), echo.enqueue(7)
        there = web.job(lambda value=None: value, name="echo", result=True)
        proxy.refuse()
        with pytest.raises(DatabaseError, match="cannot connect"):
            there.wait(receipt)
        proxy.accept()
        future = threads.submit(there.wait, receipt, timeout=30)
        wait_until(lambda: any(one.was_seen for one in waits()))
        proxy.refuse()
        wait_until(lambda: "waits for jobs go on" in caplog.text)
        with pytest.raises(TimeoutError, match="cannot connect"):
            there.wait(receipt, timeout=0.1)
        app.worker().drain()
        proxy.accept()
        assert future.result() == 7
        web.close()


@pytest.mark.databases("postgres")
def test_a_forked_child_can_wait_while_its_parent_does(app, echo):
    done = echo.enqueue(3)
    app.worker().drain()
    receipt = echo.enqueue(4)
    with ThreadPoolExecutor() as threads:
        future = threads.submit(echo.wait, receipt, timeout=30)
        wait_until(lambda: any(one.was_seen for one in waits()))
        if (pid := os.fork()) == 0:
            status = 1
            try:
                status = echo.wait(done, timeout=10)
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
        app.worker().drain()
        assert future.result() == 4


@pytest.mark.databases("sqlite")
def test_the_command_line_prints_the_result(app, url, cli, project):
    project.write(
        "shop.py",
        "from workhorse import Workhorse\napp = Workhorse()\napp.job(lambda n: [6 // n], name='share', result=True)",
    )
    app.job(lambda n: [6 // n], name="share", result=True)
    enqueue = lambda *arguments: cli("enqueue", "share", *arguments, "--app", "shop:app", "--db", url)  # noqa: E731
    with app.worker():
        done, failed = enqueue("[2]", "--wait"), enqueue("[0]", "--wait", "--json")
        late = enqueue("[1]", "--delay", "1h", "--wait-timeout", "0.05s")
    assert (done.status, done.json) == (0, [3])
    assert (failed.status, failed.json["state"]) == (1, "failed") and "ZeroDivisionError" in failed.err
    assert (late.status, late.out) == (124, "")
    assert "--wait-timeout" in enqueue("[1]", "--wait-timeout", "soon").complaint and app.jobs.count() == 3
