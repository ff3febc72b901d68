"""How a worker behaves."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

import msgspec

from workhorse.model.errors import InvalidInput
from workhorse.model.queues import Served
from workhorse.model.text import checked_number, refuse_unknown, shown
from workhorse.model.times import Duration, has_unit, optional_seconds, seconds

MAX_POOL_SIZE = 10_000
MAX_THREADS = 1_000  # Only async jobs can fill the rest of a larger pool.

# Values of `keep_finished`, which is in seconds. With NOT_SET, the default of the tables applies.
NOT_SET, FOREVER = 0.0, 1e10

Processes = int | Literal["auto"]


class WorkerOptions(TypedDict, total=False):
    """The keywords of `app.worker`. `Workhorse` takes them too, as the defaults of all its workers."""

    pool_size: int | None
    """How many jobs run at a time. The default is 10, plus one for each command schedule."""
    queues: Iterable[str | None] | None
    """The queues to serve, by default all. None or "-" stands for no queue, and a trailing `*` matches a prefix."""
    polling_interval: Duration
    """The longest time between two looks for new jobs. The default is 1 s."""
    dead_after: Duration
    """After this long without a heartbeat, others take the worker for dead or stalled. The default is 10 s."""
    abandon_after: Duration | None
    """After this long without a heartbeat, a stalled worker also loses its started jobs. By default it never does."""
    shutdown_timeout: Duration | None
    """How long a stop waits for running jobs. The default is 300 s, and None waits for ever."""
    retry_delay: Duration
    """The first pause before a retry, for jobs that set none. The default is 1 s."""
    max_worker_memory_mb: int | None
    """Over this resident size, the worker finishes its jobs and stops. By default there is no limit."""


class WorkerSettings(msgspec.Struct, frozen=True):
    """Durations are in seconds."""

    pool_size: int | None = None  # None: 10, plus one for each command schedule.
    queues: Served = Served()
    polling_interval: float = 1.0
    dead_after: float = 10.0
    abandon_after: float | None = None
    shutdown_timeout: float | None = 300.0
    retry_delay: float = 1.0
    max_worker_memory_mb: int | None = None

    def updated(self, given: Mapping[str, Any]) -> "WorkerSettings":
        refuse_unknown("worker option", given, WorkerOptions.__annotations__)
        return msgspec.structs.replace(self, **{name: _checked(name, value) for name, value in given.items()})


def checked_processes(value: object) -> Processes:
    if not isinstance(value, str):
        return checked_number(value, "processes", 1, 1_000)
    if value.strip().lower() == "auto":
        return "auto"
    if not value.strip().isdecimal():
        raise InvalidInput(f'processes must be a whole number or "auto", not {value!r:.60}')
    return checked_processes(int(value))


def checked_keep_finished(value: Duration | None) -> float:
    if value is None:
        return NOT_SET
    if isinstance(value, str) and value.strip().lower() == "forever":
        return FOREVER
    if not has_unit(value):  # Whoever writes 30 means days, and would lose the jobs after 30 seconds.
        raise InvalidInput(
            f'keep_finished must be "forever" or a duration with a unit, as in "30d", not {shown(value)}'
        )
    return seconds(value, "keep_finished", positive=True)


def _checked(name: str, value: Any) -> Any:
    if name == "queues":
        return Served.of(value)
    if name == "pool_size":
        return None if value is None else checked_number(value, name, 1, MAX_POOL_SIZE)
    if name == "max_worker_memory_mb":  # 0 turns the limit off.
        return None if value is None else checked_number(value, name, 0, 2**30) or None
    if name in ("abandon_after", "shutdown_timeout"):
        return optional_seconds(None if str(value).strip().lower() == "none" else value, name)
    return seconds(value, name, positive=name != "retry_delay")
