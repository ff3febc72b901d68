import enum
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from workhorse import InvalidInput, Workhorse

if TYPE_CHECKING:
    from numbers import Real


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    shipped: date | None = None


class Address(BaseModel):
    since: date


@pytest.mark.databases("sqlite")
def test_a_pydantic_model_arrives_as_one(app):
    received = []

    @app.job
    def move(to: Address, earlier: list[Address] | None = None):
        received.append((to, earlier))

    home = Address(since=date(2020, 1, 1))
    for wrong in (home.model_dump(), "nonsense"):
        with pytest.raises(InvalidInput, match="argument 'to'"):
            move.enqueue(wrong)
    move.enqueue(home, [home])
    app.worker().drain()
    assert received == [(home, [home])]


def test_what_cannot_be_a_job_is_refused_where_it_is_defined():
    def generator():
        yield

    generators = [(generator, "generator"), (type("Steps", (), {"perform": generator}), "generator")]
    for target, message in (*generators, (lambda self: None, "method"), (Line, "perform"), ("x", "name=")):
        with pytest.raises(InvalidInput, match=message):
            Workhorse().job(target)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_values_survive_the_trip(app):
    received = []

    @app.job
    def take(
        at: datetime, id: UUID, /, lines: list[Line], *colours: Colour, plain=None, typed: "Real" = 0, **more: date
    ):
        received.append((at.timestamp(), id, lines, colours, plain, typed, more))

    repeated_hour = datetime(2026, 10, 25, 2, 30, 0, 123456, ZoneInfo("Europe/Zurich"), fold=1)
    plain = {"text": "NUL \0 ' \" \\ % :x 😀 \u2028", "big": 2**70, "float": 0.1, "deep": nested(99), "empty": ""}
    args = (repeated_hour, uuid4(), [Line(Decimal("1.10"), date(2026, 1, 2))], Colour.RED, Colour.RED)
    take(*args, plain=plain, typed=1, born=date(2000, 2, 29))
    take.enqueue(*args, plain=plain, typed=1, born=date(2000, 2, 29))
    app.worker().drain()
    assert len(received) == 2 and received[0] == received[1]


def test_big_and_odd_arguments_in_bulk_keep_their_order(app):
    received = []
    take = app.job(lambda value: received.append(value), name="take")
    values = ['"' * 499_000, "é\\\0😀" * 1_000, *range(1_200), "x" * 999_000, None]
    jobs = take.enqueue_many({"value": value} for value in values)
    assert [app.jobs.get(jobs[n].id).arguments for n in (1, 5, -1)] == [{"value": values[n]} for n in (1, 5, -1)]
    app.worker(pool_size=1).drain()
    assert received == values


@pytest.fixture
def charge(tmp_path):
    app = Workhorse(f"sqlite:///{tmp_path}/jobs.db")

    @app.job
    def charge(invoice_id: int, extra=None, items: Sequence[int] = ()): ...

    yield charge
    assert list(tmp_path.iterdir()) == []  # Each refusal came before the database was touched.


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "'invoice_id' is missing"),
        (("42",), {}, "'invoice_id' does not fit"),
        ((1, 2, [], 4), {}, "too many positional"),
        ((1,), {"invoice_id": 1}, "multiple values"),
        ((1,), {"extar": 1}, "did you mean 'extra'"),
        ((1,), {"session": object()}, r"charge.options\(session="),
        ((1, object()), {}, "'extra' cannot be stored"),
        ((1, "\ud800"), {}, "'extra' cannot be stored"),
        ((1, "x" * 1_100_000), {}, "'extra' is too big"),
        ((1, nested(101)), {}, "'extra' is nested over 100"),
        ((1, nested(100_000)), {}, "'extra' is nested over 100"),
        *(
            ((1, value), {}, "'extra' .* different value")
            for value in ((1, 2), {1: 2}, date.today(), float("nan"), b"x", {3})
        ),
    ],
)
def test_what_would_not_survive_is_refused_by_name(charge, args, kwargs, message):
    with pytest.raises(InvalidInput, match=message):
        charge.enqueue(*args, **kwargs)


def test_one_bad_item_refuses_the_whole_batch(charge):
    with pytest.raises(InvalidInput, match=r"item 1: .*'invoice_id'"):
        charge.enqueue_many([{"invoice_id": 1}, {"invoice_id": None}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priorty": 1}, "did you mean 'priority'"),
        ({"name": "x"}, "unknown option"),
        ({"priority": 2**31}, "priority"),
        ({"retries": -1}, "retries"),
        ({"queue": " "}, "blank"),
        ({"queue": "a\0"}, "NUL"),
        ({"unique_key": "k" * 191}, "limit is 190"),
        ({"perform_at": datetime(2030, 1, 1)}, "time zone"),
        ({"perform_at": datetime.now(UTC), "delay": 1}, "not both"),
        *(
            ({"delay": value}, "delay")
            for value in ("soon", "1M", "5 parsecs", "1,5h", -1, float("inf"), True, timedelta(-1))
        ),
        ({"timeout": 0}, "longer than 0"),
        ({"session": "db"}, "session="),
    ],
)
def test_bad_options(charge, options, message):
    with pytest.raises(InvalidInput, match=message):
        charge.options(**options).enqueue(1)


@pytest.mark.databases("sqlite")
def test_durations_as_people_write_them(app):
    noop = app.job(lambda: None, name="noop")
    spellings = (5400, 5400.0, "5400", "90m", " 1h30m ", "1.5h", "1 hour 30 min", "90 Minutes", timedelta(minutes=90))
    assert {app.jobs.get(noop.options(timeout=one).enqueue().id).timeout for one in spellings} == {5400}
