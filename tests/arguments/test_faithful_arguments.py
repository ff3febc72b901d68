import enum
import functools
import json
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pytest
from dateutil import tz
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr

from workhorse import InvalidInput, Workhorse
from workhorse.arguments.codec import ArgumentsDoNotFit
from workhorse.model.definitions import Parameters

ZURICH = ZoneInfo("Europe/Zurich")
EVE = datetime(2027, 3, 27, 9, tzinfo=ZURICH)
REPEATED = datetime(2026, 10, 25, 2, 30, tzinfo=ZURICH, fold=1)


class Size(enum.StrEnum):
    BIG = "big"


@dataclass(frozen=True)
class Visit:
    at: datetime


@dataclass
class Basket:
    items: list[int]

    def __post_init__(self):
        self.lock, self.whole = threading.Lock(), self

    @functools.cached_property
    def total(self):
        return sum(self.items)


class Stay(NamedTuple):
    at: datetime


class Call(msgspec.Struct, frozen=True):
    at: datetime


class Patch(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str | None = Field(None, alias="Name")
    at: datetime | None = None
    tags: list[str] = []
    parts: list["Patch"] = []
    key: SecretStr | None = None
    _seen: int = PrivateAttr(0)


T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    first: T


class Summer(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=2 if 3 < moment.month < 11 else 1)


def trip(annotation, value):
    def job(value):
        return [value]

    job.__annotations__ = {} if annotation is None else {"value": annotation}
    app = Workhorse()
    app.job(job)
    definition = app.registry.jobs["job"]
    return definition.call(definition.encode_call((value,), {}))[0]


def changed(value, **attributes):
    for name, one in attributes.items():
        setattr(value, name, one)
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((datetime, at) for at in (EVE, REPEATED, REPEATED.replace(tzinfo=None), EVE.astimezone(UTC))),
        *((datetime, at) for at in (EVE.replace(year=1850), EVE.replace(day=28, hour=2, minute=30))),
        (datetime, EVE.replace(tzinfo=timezone(timedelta(hours=1), "CET"))),
        (time, time(9, tzinfo=ZURICH)),
        (dict[datetime, list[Visit]], {EVE: [Visit(REPEATED)]}),
        (frozenset[Visit], frozenset({Visit(REPEATED)})),
        (tuple[Stay, Call], (Stay(EVE), Call(EVE))),
        (RootModel[list[datetime]], RootModel[list[datetime]]([EVE])),
        (Patch | None, Patch(parts=[Patch(at=EVE, more=OrderedDict(a=1))])),
        (None, [OrderedDict(b=1, a=2), Counter(a=2), defaultdict(list, a=[1]), Size.BIG, -0.0, True, 1.0]),
        (dict[str, float], Counter(a=2)),
        *((str, Size.BIG), (Size, "big"), (float, 3), (Decimal, 3), (Decimal, Decimal("-0.00"))),
        *((set[int], frozenset({1})), (bytes, bytearray(b"x"))),
        *((kind, Path("a/b")) for kind in (Path, Path | None, Path | str, "Path")),
        *((Path, "a//b/"), (list[Path], [Path("/a"), PurePosixPath("b")])),
        (None, {"$notes": {"positional": ["x"]}, "text": '},\n"value":'}),
    ],
)
def test_a_value_arrives_as_it_was(annotation, value):
    assert repr(trip(annotation, value)) == repr(value)


class Markup(str):
    def __str__(self):
        return self


@pytest.mark.parametrize("annotation", [None, dict[str, list[str]]])
def test_a_subclass_of_str_arrives_as_plain_text(annotation):
    ((key, [item]),) = trip(annotation, {Markup("a"): [Markup("<b>")]}).items()
    assert (type(key), type(item), key, item) == (str, str, "a", "<b>")


def test_a_zone_of_dateutil_keeps_its_rules():
    assert trip(datetime, EVE.replace(tzinfo=tz.gettz("Europe/Zurich"))).tzinfo is ZURICH


def test_a_generic_model_need_not_repeat_its_type():
    assert trip(Page[int], Page(first=1)) == Page(first=1)


def test_unset_fields_stay_unset_and_keep_what_was_put_into_them():
    patch = Patch(Name=None, parts=[Patch(at=EVE)], more=1)
    patch.tags.append("vip")
    (received,) = trip(list[Patch], [patch])
    assert received.model_dump(exclude_unset=True) == {"name": None, "parts": [{"at": EVE}], "more": 1}
    assert received.tags == ["vip"]


def test_what_an_object_makes_for_itself_need_not_be_stored():
    basket = Basket([1, 2])
    assert basket.total == trip(Basket, basket).total


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (datetime, EVE.replace(tzinfo=Summer()), "ZoneInfo"),
        (Visit, type("Later", (Visit,), {})(EVE), "Later"),
        (None, [type("Row", (dict,), {})()], "Row"),
        (None, {"k": type("Rows", (list,), {})()}, "Rows"),
        (int, enum.IntEnum("Level", "LOW").LOW, "Level"),
        (None, defaultdict(lambda: 1), "defaultdict"),
        (int, True, "does not fit"),
        (float, 2**60 + 1, "different value"),
        (Basket, changed(Basket([]), coupon="x"), "Basket.coupon"),
        (Patch, changed(Patch(), _seen=1), "Patch._seen"),
        (Patch, Patch(key="hunter2"), "secret Patch.key"),
        ("Missing", Visit(EVE), "needs Missing"),
    ],
)
def test_what_would_arrive_changed_is_refused(annotation, value, message):
    with pytest.raises(InvalidInput, match=f"argument 'value' .*{message}"):
        trip(annotation, value)


def test_notes_survive_the_database_and_stay_out_of_sight(app):
    received = []

    @app.job
    def remind(at: datetime, patch: Patch):
        received.append((at.tzinfo, patch.model_fields_set))

    job = remind.enqueue(EVE, Patch(Name="x"))
    app.worker().drain()
    assert received == [(ZURICH, {"name"})]
    stored = json.loads(app.registry.jobs["remind"].encode({"at": EVE, "patch": Patch(Name="x")}))
    assert app.jobs.get(job.id).arguments == stored
    assert list(stored) == ["at", "patch"] and stored["at"] == "2027-03-27T09:00:00+01:00"


def test_stored_arguments_that_do_not_fit_are_told_from_other_errors():
    app = Workhorse()

    @app.job
    def mail(user: int, extra: Any = None):
        mail.enqueue(language="de")

    definition = app.registry.jobs["mail"]
    parameters = msgspec.json.decode(msgspec.json.encode(definition.parameters), type=Parameters)
    for stored in ({}, {"user": "x", "language": "de"}, {"user": "x"}, {"user": 1}):
        with pytest.raises(InvalidInput) as raised:
            definition.call(json.dumps(stored))
        assert isinstance(raised.value, ArgumentsDoNotFit) != parameters.fits(stored)
        assert parameters.fits(stored) == (len(stored) == 1)
