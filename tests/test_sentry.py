"""Against Sentry's real SDK, whose transport keeps everything in memory."""

import asyncio
import logging
import subprocess
import sys
import threading
import time

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

import workhorse.sentry
from tests.support.exchanges import ByHand
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Fail, Snooze, current_job

pytestmark = pytest.mark.databases("sqlite")

log = logging.getLogger("shop")
start_request = sentry_sdk.start_transaction if sentry_sdk.VERSION.startswith("2.") else sentry_sdk.start_span


class Memory(sentry_sdk.Transport):
    def __init__(self):
        super().__init__()
        self.events, self.spans = [], []

    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "event":
                self.events.append(item.payload.json)
            elif item.type == "span":
                self.spans += item.payload.json["items"]
            elif item.type == "transaction":
                trace = item.payload.json["contexts"]["trace"]
                status = "error" if trace.get("status") == "internal_error" else "ok"
                self.spans.append(trace | {"name": item.payload.json["transaction"], "status": status})

    def failures(self):
        return sorted((one["tags"]["job.name"], one["exception"]["values"][-1]["type"]) for one in self.events)


@pytest.fixture
def sentry(app):
    """Without the default integrations, whose patches would stay for other tests, and whose dedupe would hide twins."""
    memory, logs = Memory(), LoggingIntegration(event_level=logging.ERROR)
    with pytest.MonkeyPatch.context() as patch, sentry_sdk.isolation_scope():
        patch.setattr(logging.Logger, "callHandlers", unpatched := logging.Logger.callHandlers)
        sentry_sdk.init(transport=memory, traces_sample_rate=1, default_integrations=False, integrations=[logs])
        logging.Logger.callHandlers = unpatched  # Only the first init of a process patches it.
        logs.setup_once()
        workhorse.sentry.install(app)
        workhorse.sentry.install(app)
        yield memory
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)


def frames(event):
    return [frame["function"] for frame in event["exception"]["values"][-1]["stacktrace"]["frames"]]


def test_the_trace_lasts_through_retries_and_only_the_last_is_an_event(app, sentry):
    @app.job(retries=2, queue="mail")
    def send():
        raise ConnectionError(current_job().attempt)

    with start_request(name="request") as request:
        job = send.enqueue()
    app.worker(retry_delay=0).drain()
    sentry_sdk.flush()

    (event,) = sentry.events
    assert event["exception"]["values"][-1]["value"] == "3" and frames(event)[-1] == "send"
    assert event["tags"] == {"job.name": "send", "job.id": str(job.id), "job.attempt": "3", "job.queue": "mail"}
    assert (event["contexts"]["trace"]["trace_id"], event["transaction"]) == (request.trace_id, "send")
    attempts = [
        (one["trace_id"], one["parent_span_id"], one["status"]) for one in sentry.spans if one["name"] == "send"
    ]
    assert attempts == [(request.trace_id, request.span_id, "error")] * 3


def test_jobs_that_run_together_keep_their_own_tags_breadcrumbs_and_traces(app, sentry):
    together, together_on_the_loop = threading.Barrier(2), asyncio.Barrier(2)

    def mark(n):
        sentry_sdk.set_tag(f"mark-{n}", "set")
        log.warning("crumb %s", n)

    @app.job
    def in_thread(n):
        mark(n)
        together.wait(30)
        raise ValueError(n)

    @app.job
    async def on_loop(n):
        mark(n)
        await together_on_the_loop.wait()
        raise ValueError(n)

    sentry_sdk.set_tag("service", "shop")
    log.warning("the enqueuer's crumb")
    for n, job in enumerate([in_thread, in_thread, on_loop, on_loop]):
        sentry_sdk.continue_trace({"sentry-trace": f"{n + 1:032}-{1:016}"})
        job.enqueue(n)
    app.worker(pool_size=4).drain()

    assert len({event["contexts"]["trace"]["trace_id"] for event in sentry.events}) == len(sentry.events) == 4
    for event in sentry.events:
        n = event["exception"]["values"][-1]["value"]
        assert {tag for tag in event["tags"] if not tag.startswith("job.")} == {"service", f"mark-{n}"}
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [f"crumb {n}"]


def test_a_timeout_is_an_event_and_a_snooze_or_a_cancel_is_none(app, sentry):
    began = []

    @app.job
    def in_thread():
        began.append(current_job().id)
        try:
            while True:
                current_job().raise_if_cancelled()
                time.sleep(0.01)
        finally:
            if current_job().queue:
                raise OSError("the clean-up after the cancel failed")

    @app.job
    async def on_loop():
        began.append(current_job().id)
        await asyncio.Event().wait()

    @app.job
    def nap():
        raise Snooze("1h")

    @app.job(retries=3)
    async def give_up():
        async def refuse():
            raise Fail("bad request")

        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    cancelled = [in_thread.enqueue(), in_thread.options(queue="q").enqueue(), on_loop.enqueue()]
    failed = [job.options(timeout=0.2).enqueue() for job in (in_thread, on_loop)] + [give_up.enqueue()]
    nap.enqueue()
    with app.worker(pool_size=8):
        wait_until(lambda: {job.id for job in cancelled} <= set(began))
        for job in cancelled:
            app.jobs.cancel(job.id)
        for job in cancelled + failed:
            wait_for_state(app, job, "failed" if job in failed else "cancelled")

    assert sentry.failures() == [("give_up", "Fail"), ("in_thread", "JobTimeout"), ("on_loop", "JobTimeout")]
    assert all(
        event["tags"]["job.name"] in frames(event) for event in sentry.events if "give" not in str(event["tags"])
    )


def test_a_lost_worker_and_a_failed_command_are_events(app, sentry):
    noop = app.job(lambda: None, name="noop")
    app.command("backup", "exit 3", cron="0 0 1 1 * UTC")
    with start_request(name="request") as request:
        lost, retried = noop.enqueue(), noop.options(retries=1).enqueue()
    assert len(ByHand(app.jobs._store, ["noop"]).poll(2).claims) == 2  # This worker has no row, like one that is gone.
    with app.worker(dead_after=1):
        wait_for_state(app, app.schedules.run("backup"), "failed")
        wait_for_state(app, lost, "failed")
        wait_for_state(app, retried, "succeeded")

    assert sentry.failures() == [("command:backup", "CommandFailed"), ("noop", "WorkerLost")]
    assert request.trace_id in [event["contexts"]["trace"]["trace_id"] for event in sentry.events]


@pytest.mark.parametrize(("extra", "package"), [("sentry", "sentry_sdk"), ("otel", "opentelemetry")])
def test_a_missing_extra_is_named(extra, package):
    code = f"import sys; sys.modules[{package!r}] = None; import workhorse.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith(f"pip install {'sentry-sdk' if extra == 'sentry' else 'opentelemetry-api'}\n")


def test_a_job_in_a_process_is_one_event_whether_it_raises_or_crashes(project):
    """With the default integrations. The transport is slow and works in the background, as the real one does."""
    script = """\
        import os, time, sentry_sdk, workhorse.sentry
        from concurrent.futures import ThreadPoolExecutor

        class Slow(sentry_sdk.Transport):
            sender = ThreadPoolExecutor(1)

            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    self.sender.submit(time.sleep, 0.3)
                    kind = event["exception"]["values"][-1]["type"]
                    self.sender.submit(os.write, 1, f"{kind} {event['tags'].get('own')} ".encode())

            def flush(self, timeout, callback=None):
                self.sender.shutdown()

        sentry_sdk.init(transport=Slow(), auto_enabling_integrations=False)
        app = workhorse.Workhorse("sqlite:///jobs.db")
        workhorse.sentry.install(app)

        @app.job(process=True)
        def render(crashes):
            sentry_sdk.set_tag("own", "tag")
            os._exit(1) if crashes else {}["page"]

        if __name__ == "__main__":
            render.enqueue(True), render.enqueue(False)
            app.worker(pool_size=1).drain()
        """
    command = [sys.executable, project.write("shop.py", script)]
    result = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert result.stdout in ("KeyError tag ProcessFailed None ", "ProcessFailed None KeyError tag "), result.stderr


def test_the_engines_statements_make_no_spans_and_a_jobs_own_do(project):
    """In a process of its own, since Sentry's hooks on SQLAlchemy cannot be taken off again."""
    script = """\
        import sentry_sdk, sqlalchemy, workhorse.sentry
        from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration

        class Printing(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                for item in envelope.items:
                    sent = item.payload.json
                    for span in sent.get("items") or sent.get("spans") or ():
                        print(span.get("name") or span["description"])

        only_sql = {"integrations": [SqlalchemyIntegration()], "auto_enabling_integrations": False}
        sentry_sdk.init(transport=Printing(), traces_sample_rate=1, **only_sql)
        app = workhorse.Workhorse("sqlite:///jobs.db")
        workhorse.sentry.install(app)

        @app.job
        def query():
            workhorse.current_job().session.execute(sqlalchemy.text("SELECT 'the job'"))
            app.problems()

        query.enqueue()
        app.worker().drain()
        """
    command = [sys.executable, project.write("shop.py", script)]
    result = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert set(result.stdout.splitlines()) - {"query"} == {"SELECT 'the job'"}, result.stderr
