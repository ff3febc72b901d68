"""What Celery's settings mean here, and which of them have no counterpart."""

import contextlib
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from celery import signals
from celery.utils.time import rate as per_second

from workhorse.celery import messages
from workhorse.limits.rates import MOST_PER_SECOND
from workhorse.model.errors import InvalidInput
from workhorse.supervisor import machine

_MODELS_OF_BEAT = "django_celery_beat.models"
_POOLS_IN_ONE_PROCESS = ("thread", "gevent", "eventlet")
# These have no effect here. Each is named with what takes its place.
_IGNORED = {
    "worker_max_memory_per_child": "use --max-worker-memory-mb",
    "worker_autoscaler": "use --pool-size and --processes",
    "worker_send_task_events": "no events are sent; use the console and the metrics",
    "task_send_sent_event": "no events are sent; use the console and the metrics",
    "task_compression": "arguments are stored as they are",
    "worker_log_format": "use --log-format",
    "worker_task_log_format": "use --log-format",
}
_UNSENT_SIGNALS = (
    "setup_logging after_setup_logger after_setup_task_logger heartbeat_sent task_unknown task_rejected"
    " worker_shutting_down"
)


def uses_threads(conf: Any) -> bool:
    pool = conf.worker_pool
    return any(word in (pool if isinstance(pool, str) else pool.__module__) for word in _POOLS_IN_ONE_PROCESS)


def concurrency(conf: Any) -> int | None:
    """Returns how many tasks a worker runs at a time, or None to leave that to Workhorse."""
    if "solo" in str(conf.worker_pool):
        return 1
    if conf.worker_concurrency:
        return int(conf.worker_concurrency)
    # Celery has one for each core. Ours take no task ahead, and so each rests while its outcome commits.
    return None if uses_threads(conf) else machine.cores() + 2


def counts_like_redis(conf: Any) -> bool:
    """Whether the priority 0 is the most urgent, as on Redis. On RabbitMQ it is the least urgent."""
    url = conf.broker_write_url
    first = url[0] if isinstance(url, list | tuple) else url
    return str(conf.broker_transport or first).startswith(("redis", "sentinel", "valkey"))


def rate_of(task: Any) -> str | None:
    """Returns a task's `rate_limit` as a queue's rate."""
    starts = 0 if task.app.conf.worker_disable_rate_limits else per_second(task.rate_limit)
    if not 0 < starts <= MOST_PER_SECOND:
        return None
    for unit, seconds in (("s", 1), ("m", 60), ("h", 3_600)):
        if abs(starts * seconds - round(starts * seconds)) < 1e-9:
            return f"{round(starts * seconds)}/{unit}"
    fraction = Fraction(starts).limit_denominator(1_000_000)
    return f"{fraction.numerator}/{fraction.denominator}s"


def check(celery: Any) -> None:
    """Raises for a setting that cannot be ignored without losing work."""
    conf = celery.conf
    serializers = {"task_serializer": conf.task_serializer}
    serializers |= {f"the serializer of {name}": task.serializer for name, task in celery.tasks.items()}
    for what, serializer in serializers.items():
        if serializer and (serializer == "pickle" or not messages.is_text(serializer)):
            raise InvalidInput(f"Celery: {what} is {serializer!r}, but Workhorse stores tasks as text; use 'json'")
    if conf.task_protocol != 2:
        raise InvalidInput("Celery: Workhorse takes only messages of task_protocol 2")
    if "DatabaseScheduler" in str(conf.beat_scheduler) or "RedBeat" in str(conf.beat_scheduler):
        raise InvalidInput(
            f"Celery: the schedules that {conf.beat_scheduler} keeps would never run; move them to beat_schedule or"
            " app.schedules.set(), and remove beat_scheduler"
        )
    for name, queue in celery.amqp.queues.items():
        if queue.exchange is not None and queue.exchange.type == "fanout":
            raise InvalidInput(f"Celery: the queue {queue.alias or name!r} is a broadcast, but a job runs only once")


def check_tables_of_beat(celery: Any) -> None:
    """Raises if django-celery-beat has schedules of its own. Its scheduler is often named only on a command line."""
    keys: list[str] = []
    if models := sys.modules.get(_MODELS_OF_BEAT):
        with contextlib.suppress(Exception):  # Its tables may never have been made.
            own = models.PeriodicTask.objects.filter(enabled=True).exclude(task="celery.backend_cleanup")
            keys = list(own.exclude(name__in=list(celery.conf.beat_schedule)).values_list("name", flat=True)[:3])
    if keys:
        raise InvalidInput(
            f"Celery: django-celery-beat has schedules that would never run, such as {', '.join(map(repr, keys))};"
            " move them to beat_schedule or app.schedules.set(), and disable them there"
        )


def remarks(celery: Any) -> Iterator[str]:
    """Yields what behaves otherwise than under Celery's own worker, for `run --dry-run`."""
    conf = celery.conf
    yield "each running task has a thread" if uses_threads(conf) else "each running task has a process"
    if counts_like_redis(conf):
        yield "a lower priority is more urgent, as on Redis"
    else:
        yield "a higher priority is more urgent, as on RabbitMQ"
    yield "inspect() and all remote commands but revoke raise; use app.jobs and app.workers"
    for name, task in sorted(celery.tasks.items()):
        if rate := rate_of(task):
            yield f"{name}: all workers now share its rate_limit of {rate}"
        if uses_threads(conf) and (task.soft_time_limit or task.time_limit) and not name.startswith("celery."):
            yield f"{name}: in a thread, soft_time_limit raises nothing, and time_limit replaces the worker"
        if getattr(task, "retry_on_worker_lost", False):
            yield f"{name}: retry_on_worker_lost has no effect; use acks_late with reject_on_worker_lost"
        if str(task.Request) != "celery.worker.request:Request" or task.Strategy != "celery.worker.strategy:default":
            yield f"{name}: its own Request or Strategy has no effect"
    defaults = type(celery)(set_as_current=False, fixups=[]).conf
    for name, instead in _IGNORED.items():
        if conf.get(name) != defaults.get(name):
            yield f"{name} has no effect: {instead}"
    if unsent := [name for name in _UNSENT_SIGNALS.split() if getattr(signals, name).receivers]:
        yield f"these signals have receivers, but are never sent: {', '.join(unsent)}"
    if _MODELS_OF_BEAT in sys.modules:
        yield "nothing reads the tables of django-celery-beat; use app.schedules.set()"
    if any(celery.steps.values()):
        yield "the bootsteps in app.steps never run; use around_worker"
