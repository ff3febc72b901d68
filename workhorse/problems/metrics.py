"""Prometheus metrics, read from the database at each scrape, and the health probe beside them."""

import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol, get_args
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, generate_latest, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer

from workhorse.core.liveness.records import WorkerState
from workhorse.history.records import JobType
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.text import printable
from workhorse.problems.figures import Figures
from workhorse.problems.kinds import SEVERITIES
from workhorse.schedules.records import Schedule

log = logging.getLogger("workhorse.metrics")

# There may be a queue for each customer, and every label value is a time series.
MOST_QUEUES = 20
MOST_SCHEDULES = 100
MOST_NAMES = 50
_NAMES_SINCE = "10m"


class _Types(Protocol):
    def list(self, since: str) -> Sequence[JobType]: ...


class Source(Protocol):
    @property
    def types(self) -> _Types: ...

    def figures(self, most_queues: int) -> Figures: ...


class Scrape:
    """The metrics of this moment. If the database cannot be read, they hold that problem alone."""

    def __init__(self, source: Callable[[], Source]) -> None:
        self.error: WorkhorseError | None = None
        try:
            app = source()
            self._metrics = [*_metrics_of(app.figures(MOST_QUEUES)), *_names(app.types.list(_NAMES_SINCE))]
        except WorkhorseError as error:
            self.error, self._metrics = error, [_problems({"unreachable": 1})]
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> list[Metric]:
        return self._metrics

    def as_text(self) -> str:
        return generate_latest(self._registry).decode()

    def as_answer(self) -> str:
        """Returns the text for /metrics, in which a comment says why the database cannot be read."""
        return self.as_text() + (f"# {printable(self.error)}\n" if self.error else "")

    def write_to(self, path: Path) -> None:
        """Replace the file in one step, so that no collector reads half of it."""
        if path.exists() and not path.is_file():
            raise InvalidInput(f"cannot write the metrics to {path}: it is not a regular file")
        try:
            write_to_textfile(str(path.resolve()), self._registry)
        except OSError as error:
            raise InvalidInput(f"cannot write the metrics to {path}: {error.strerror}") from None


def _metrics_of(figures: Figures) -> list[Metric]:
    problems = _problems({kind: figures.problem_kinds.count(kind) for kind in SEVERITIES})
    return [*_jobs(figures), problems, *_workers(figures), *_queues(figures), *_schedules(figures)]


def _jobs(figures: Figures) -> Iterator[Metric]:
    summary, states = figures.summary, ("due", "later", "locked", "started", "failed", "expired")
    yield _gauges("jobs", "Jobs by state, up to a cap.", "state", {one: getattr(summary, one) for one in states})
    yield _gauge("oldest_due_seconds", "How long the oldest due job has waited.", _age(figures, summary.oldest_due_at))
    attempts = CounterMetricFamily("workhorse_attempts", "Attempts that have ended.", labels=["outcome"])
    for outcome, count in zip(("succeeded", "failed"), figures.totals, strict=True):
        attempts.add_metric([outcome], count)
    yield attempts


def _names(types: Sequence[JobType]) -> Iterator[Metric]:
    shown = {printable(one.name): one for one in types[:MOST_NAMES] if one.runs}
    durations = {name: (one.p50, one.p95) for name, one in shown.items()}
    yield _quantiles("job_duration_seconds", "How long its recent runs took.", durations)
    waits = {name: (one.wait, one.wait_p95) for name, one in shown.items()}
    yield _quantiles("job_wait_seconds", "How long its recent runs were due before they started.", waits)


def _quantiles(name: str, text: str, values: Mapping[str, Sequence[float | None]]) -> Metric:
    family = Metric(f"workhorse_{name}", text, "summary")  # Only a summary may have the label `quantile`.
    for job_name, pair in values.items():
        for quantile, value in zip(("0.5", "0.95"), pair, strict=True):
            if value is not None:
                family.add_sample(family.name, {"name": job_name, "quantile": quantile}, value)
    return family


def _workers(figures: Figures) -> Iterator[Metric]:
    workers = figures.workers
    states, live = Counter(worker.state for worker in workers), [worker for worker in workers if worker.alive]
    yield _gauges("workers", "Workers by state.", "state", {one: states[one] for one in get_args(WorkerState)})
    yield _gauge("slots", "The pool sizes of live workers.", sum(worker.pool_size for worker in live))
    yield _gauge("slots_busy", "Jobs that live workers hold.", sum(worker.busy for worker in live))
    largest = max((worker.memory_mb for worker in live), default=0)
    yield _gauge("worker_memory_max_bytes", "The memory of the largest live worker.", largest << 20)


def _queues(figures: Figures) -> Iterator[Metric]:
    for name, text, value in (
        ("due", "Due jobs, up to a cap.", lambda queue: queue.due),
        ("running", "Locked and started jobs.", lambda queue: queue.running),
        ("oldest_due_seconds", "How long its oldest due job has waited.", lambda q: _age(figures, q.oldest_due_at)),
        ("paused", "1 while it is paused.", lambda queue: queue.pause is not None),
    ):
        yield _gauges(f"queue_{name}", text, "queue", {queue.name: value(queue) for queue in figures.queues})


def _schedules(figures: Figures) -> Iterator[Metric]:
    now, active = figures.summary.now, [one for one in figures.schedules if not one.retired]
    yield _gauge(
        "schedules", "Declared schedules that are not retired.", sum(not one.set_at_run_time for one in active)
    )

    def worst_first(schedule: Schedule) -> tuple[int, int]:
        # Whole minutes, so that a schedule that is only just due does not push another's series out.
        return -schedule.failures_in_a_row, -int(schedule.lateness(now).total_seconds() // 60)

    shown = sorted(active, key=worst_first)[:MOST_SCHEDULES]
    for name, text, value in (
        ("lateness_seconds", "How long an occurrence has been due.", lambda s: s.lateness(now).total_seconds()),
        ("failures_in_a_row", "Failed runs since the last success.", lambda s: s.failures_in_a_row),
        ("last_success_timestamp_seconds", "0 if it never succeeded.", lambda s: _epoch(s.last_success_at)),
        ("paused", "1 while it is paused.", lambda s: s.pause is not None),
    ):
        yield _gauges(f"schedule_{name}", text, "schedule", {one.key: value(one) for one in shown})


def _age(figures: Figures, moment: datetime | None) -> float:
    return (figures.summary.now - moment).total_seconds() if moment else 0


def _problems(counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily("workhorse_problems", "What `workhorse check` lists.", labels=["kind", "severity"])
    for kind, count in counts.items():
        family.add_metric([kind, SEVERITIES[kind]], count)
    return family


def _epoch(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"workhorse_{name}", text, value)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"workhorse_{name}", text, labels=[label])
    for key, value in {printable(key): value for key, value in values.items()}.items():
        family.add_metric([key], float(value))
    return family


class Endpoint:
    """Serves /metrics and /health in the background. `trouble` says why the workers are unhealthy, if they are."""

    def __init__(self, host: str, port: int, scrape: Callable[[], str], trouble: Callable[[], str | None]) -> None:
        self._scrape = scrape
        self._trouble = trouble
        self._one_scrape_at_a_time = threading.Lock()
        try:
            server = (_Server6 if ":" in host else ThreadingWSGIServer)((host, port), _Request)
        except OSError as error:
            raise InvalidInput(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        server.set_app(self._respond)
        threading.Thread(target=server.serve_forever, args=(60,), name="workhorse-metrics", daemon=True).start()
        log.info("serving /metrics and /health on %s:%s", host, server.server_port)

    def _respond(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        status, text = self._answer(environ["PATH_INFO"])
        start_response(status, [("Content-Type", "text/plain; version=0.0.4; charset=utf-8")])
        return [text.encode()]

    def _answer(self, path: str) -> tuple[str, str]:
        if path == "/metrics":  # Always 200: Prometheus discards the samples of any other answer.
            with self._one_scrape_at_a_time:
                try:
                    return "200 OK", self._scrape()
                except WorkhorseError as error:
                    return "200 OK", Scrape(partial(_raise, error)).as_answer()
        if path not in ("/health", "/healthz"):
            return "404 Not Found", "see /metrics or /health\n"
        trouble = self._trouble()
        return ("503 Service Unavailable", f"{printable(trouble)}\n") if trouble else ("200 OK", "ok\n")


def _raise(error: WorkhorseError) -> NoReturn:
    raise error


class _Server6(ThreadingWSGIServer):
    address_family = socket.AF_INET6


class _Request(WSGIRequestHandler):
    timeout = 10  # A client that says nothing does not keep its thread.

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
