import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date

import pytest

from workhorse import InvalidInput

pytestmark = pytest.mark.databases("sqlite")
DAY = date(2030, 1, 31)


def around(call):
    """A decorator whose source does not show what it does with the arguments."""
    return lambda function: functools.wraps(function)(lambda *args, **kwargs: call(function, *args, **kwargs))


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function.calls = [*getattr(function, "calls", []), (args, dict(kwargs.items()))]
        return function(*args, **kwargs)

    return wrapper


def db_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("db", *args, **kwargs)

    return wrapper


def db_by_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, db="db", **kwargs)

    return wrapper


def for_tenant(function):
    @functools.wraps(function)
    def wrapper(tenant, *args, **kwargs):
        return function(kwargs.pop("db", tenant), *args, **kwargs)

    return wrapper


def only_a_day(function):
    @functools.wraps(function)
    def wrapper(day):
        return function("db", day)

    return wrapper


def without_wraps(function):
    return lambda *args: function("db", date.fromisoformat(*args))


def drops(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)

    return wrapper


def forgets_to_await(function):
    async def wrapper():
        return function()

    return wrapper


def outcome(app, job):
    app.worker().drain()
    found = app.jobs.get(job.id)
    return found.error or found.state


def test_a_wrapper_gets_the_call_as_it_was_made(app):
    def ship(order: int, day: date, *rest, fast=False): ...

    job = app.job(logged(ship))
    calls = [((1, DAY), {}), ((1,), {"day": DAY}), ((), {"day": DAY, "order": 1}), ((1, DAY, 2), {"fast": True})]
    for args, kwargs in calls:
        job.enqueue(*args, **kwargs)
    asyncio.run(job.enqueue_async(2, DAY))
    job.enqueue_many([{"order": 3, "day": DAY}])
    app.worker(pool_size=1).drain()
    assert ship.calls == [*calls, ((2, DAY), {}), ((3, DAY), {})]
    for args, kwargs, message in (((1,), {}, "missing"), ((1, DAY), {"fats": 1}, "fast"), (("1", DAY), {}, "fit")):
        with pytest.raises(InvalidInput, match=message):
            job.enqueue(*args, **kwargs)


@pytest.mark.parametrize(
    ("decorator", "args", "kwargs"),
    [
        (db_first, (DAY,), {}),
        (db_by_keyword, (), {"day": DAY}),
        (lambda function: logged(db_first(logged(function))), (DAY,), {}),
        (for_tenant, ("db", DAY), {}),
        (for_tenant, ("other", DAY), {"db": "db"}),
        (only_a_day, (DAY,), {}),
        (without_wraps, ("2030-01-31",), {}),
        (around(lambda function, *args: function("db", *args)), (DAY,), {}),
        (around(lambda function, *args: function(*args[1:])), (0, "db", DAY), {}),
        (around(lambda function, day, dry_run: function("db", DAY)), (), {"day": 31, "dry_run": False}),
        (around(lambda function, *args: asyncio.to_thread(function, *args)), ("db", DAY), {}),
        (around(lambda function, *args: ThreadPoolExecutor().submit(function, *args)), ("db", DAY), {}),
        (lambda function: functools.partial(logged(function), "db"), (DAY,), {}),
        (functools.lru_cache, ("db", DAY), {}),
        (staticmethod, ("db", DAY), {}),
    ],
)
def test_wrappers_that_change_the_arguments(app, decorator, args, kwargs):
    ran = []

    def ship(db, day: "date"):
        ran.append((db, day))

    job = app.job(decorator(ship), name="ship").enqueue(*args, **kwargs)
    assert (outcome(app, job), ran) == ("succeeded", [("db", DAY)])


def test_a_job_succeeds_only_if_it_has_run(app):
    ran = []

    def steps():
        yield ran.append("steps")

    async def async_steps():
        yield ran.append("async steps")

    async def ping():
        ran.append("ping")

    postpones = around(lambda function: function)
    idle = logged(steps), logged(async_steps), contextlib.contextmanager(steps), drops(ping), postpones(ping)
    unmarked = drops(ping)
    del unmarked.__wrapped__
    for number, target in enumerate((*idle, unmarked, forgets_to_await(steps))):
        assert "run" in outcome(app, app.job(target, name=f"idle {number}").enqueue())
    assert ran == []
    runs, uses_up = around(lambda function: asyncio.run(function())), around(lambda function: list(function()))
    for number, target in enumerate((logged(ping), forgets_to_await(ping), runs(ping), uses_up(steps))):
        assert outcome(app, app.job(target, name=f"busy {number}").enqueue()) == "succeeded"
    assert ran == ["ping", "ping", "ping", "steps"]


def test_objects_local_classes_and_decorators_above(app):
    ran = []

    @dataclass
    class Order:
        day: date

    class Shipper:
        @logged
        def __call__(self, order: date):
            ran.append(order)

    @logged
    @app.job
    @functools.cache
    def cached(day: date):
        ran.append(day)

    @app.job
    def ship(order: "Order"):
        ran.append(order.day)

    @dataclass
    @app.job
    class Report:
        name: str
        order: "Order"

        def perform(self):
            ran.append(self.order.day)

    app.job(Shipper(), name="shipper").enqueue(DAY)
    cached.enqueue(DAY)
    ship.enqueue(Order(DAY))
    Report.enqueue("x", Order(DAY))
    app.worker().drain()
    assert ran == [DAY] * 4 and cached.__wrapped__.cache_info().misses == 1


def test_a_class_stays_a_class(app):
    ran = []

    @app.job
    class Report:
        SIZE = 5

        @db_by_keyword
        def perform(self, day: date, db):
            ran.append((type(self).__name__, Report.SIZE, day))

    class Draft(Report): ...

    @app.job
    class Long(Draft): ...

    @app.job
    class Export:
        options = ("csv",)

        def perform(self):
            ran.append((self.options, isinstance(self, Export)))

    again = app.job(Report, name="again", priority=1)
    assert type(Report()) is Report and isinstance(Long(), again) and not hasattr(Draft, "enqueue")
    jobs = [Report.enqueue(DAY), Long.enqueue(DAY), Export.options(retries=1).enqueue(), again.enqueue(DAY)]
    assert [job.name for job in jobs] == ["Report", "Long", "Export", "again"]
    app.worker(pool_size=1).drain()
    assert ran == [("Report", 5, DAY), ("Long", 5, DAY), (("csv",), True), ("Report", 5, DAY)]
