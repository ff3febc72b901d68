"""The entries of `beat_schedule` as schedules."""

import zlib
from collections.abc import Collection
from datetime import UTC
from typing import Any

from celery import schedules
from celery.utils.functional import maybe_list

from workhorse.celery.messages import Message
from workhorse.model.errors import InvalidInput
from workhorse.model.text import MAX_NAME, printable

# Beat adds this for a result backend that does not delete by itself.
BACKEND_CLEANUP = {"task": "celery.backend_cleanup", "schedule": schedules.crontab(minute=0, hour=4)}


def key_of(name: str) -> str:
    """`add_periodic_task` names an entry by its whole call, which may be too long for a key."""
    key = printable(name).strip()
    return key if len(key) <= MAX_NAME else f"{key[: MAX_NAME - 9]} {zlib.crc32(key.encode()):08x}"


def message(task: Any, entry: dict[str, Any], usual_queue: str) -> Message:
    """Returns what beat would send each time. Each run's job gets an id of its own."""
    args, kwargs = entry.get("args") or (), dict(entry.get("kwargs") or {})
    options = entry.get("options") or {}
    own = {"queue": task.queue} if getattr(task, "queue", None) else {}
    route = task.app.amqp.router.route(own | options, task.name, args, kwargs, task)
    headers = {
        **(options.get("headers") or {}),
        "celery_beat_task": True,
        "timelimit": [options.get("time_limit"), options.get("soft_time_limit")],
        "ignore_result": options.get("ignore_result", task.ignore_result),
    }
    links = {"callbacks": maybe_list(options.get("link")), "errbacks": maybe_list(options.get("link_error"))}
    reprs = {name: options[name] for name in ("argsrepr", "kwargsrepr") if options.get(name)}
    queue, priority = getattr(route.get("queue"), "name", usual_queue), route.get("priority", task.priority)
    return Message(task.name, "beat", args, kwargs, links, headers, queue, priority, task.serializer, reprs)


def timing(celery: Any, given: Any) -> dict[str, Any]:
    """Returns the options of a schedule that occurs when the entry would."""
    schedule = schedules.maybe_schedule(given, app=celery)
    kind = type(schedule)
    if isinstance(schedule, schedules.crontab) and kind.is_due is schedules.crontab.is_due:
        # Beat sends a task whether or not the last one has ended, and also when the clocks skip its time.
        return {"cron": _cron(schedule), "timezone": _zone(celery, schedule), "overlap": "allow", "dst_gap": "run"}
    if isinstance(schedule, schedules.schedule) and kind.is_due is schedules.schedule.is_due:
        return {"every": schedule.run_every}
    raise InvalidInput(f"a {kind.__name__} has no counterpart, so its task would never run; use a crontab or seconds")


def _cron(crontab: Any) -> str:
    day, weekday = _field(crontab.day_of_month, 1, 31), _field(crontab.day_of_week, 0, 6)
    both = "" if "*" in (day, weekday) else "+"  # To cron, one of the two would be enough.
    month = _field(crontab.month_of_year, 1, 12)
    return f"{_field(crontab.minute, 0, 59)} {_field(crontab.hour, 0, 23)} {day} {month} {both}{weekday}"


def _field(values: Collection[int], low: int, high: int) -> str:
    listed = sorted(values)
    if listed == list(range(low, high + 1)):
        return "*"
    if len(listed) > 2 and listed == list(range(listed[0], listed[-1] + 1)):
        return f"{listed[0]}-{listed[-1]}"
    # A day field that began with a star would change how the two combine.
    if high in (23, 59) and len(listed) > 2 and listed == list(range(low, high + 1, listed[1] - listed[0])):
        return f"*/{listed[1] - listed[0]}"
    return ",".join(map(str, listed))


def _zone(celery: Any, crontab: Any) -> str | None:
    """Returns the zone's name, or None for the host's."""
    if crontab.nowfun is None and not (celery.conf.timezone or celery.conf.enable_utc):
        return None
    zone = crontab.nowfun().tzinfo or celery.timezone if crontab.nowfun else celery.timezone
    return "UTC" if zone is UTC else str(zone)
