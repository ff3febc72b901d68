"""Invents the day before the demo began: a night with an outage, and a deploy that made one job slower."""

import math
import random
from collections.abc import Iterator
from datetime import datetime, timedelta

import msgspec

from workhorse.history.records import MISSED, OUTAGE, Deploy, Minute, Outage, Run
from workhorse_tui.demo.shop import RELEASE, USUAL_SECONDS, Shop

_MINUTE, _HOUR = timedelta(minutes=1), timedelta(hours=1)
_DEPLOYED_AGO, _TROUBLE_MINUTES = 34, 14  # Minutes
_ORDERS_A_MINUTE = 22


def _night(now: datetime) -> datetime:
    night = now.replace(hour=2, minute=0, second=0, microsecond=0)
    if not 2 * _HOUR < now - night < 22 * _HOUR:  # At 02:00 the outage would be at the timeline's edge.
        night = now.replace(minute=0, second=0, microsecond=0) - 12 * _HOUR
    return night


def invent_past(shop: Shop, now: datetime) -> None:
    """Declares the night's schedules, and records the outage, the deploys and what the shop's jobs did."""
    night = _night(now)
    shop.declare_night(night.hour)
    outage = Outage(night + 10 * _MINUTE, night + 50 * _MINUTE)
    deploys = [Deploy(now - 21 * _HOUR, "v41"), Deploy(now - _DEPLOYED_AGO * _MINUTE, RELEASE)]
    shop.app.reports.record_past(attempts=_attempts(now, outage), deploys=deploys, outages=[outage])


def invent_runs(shop: Shop, now: datetime) -> None:
    """Records what the night's schedules did. Call it once a worker has stored them."""
    shop.app.reports.record_past(runs=sorted(_runs(_night(now), now), key=lambda run: run.occurrence))


def _runs(night: datetime, now: datetime) -> Iterator[Run]:
    def ran(key: str, due: datetime, minutes: float, late: int = 0, error: str | None = None) -> Run:
        start = due + late * _MINUTE
        end = start + minutes * _MINUTE
        return Run(key, due, "failed" if error else "succeeded", None, start, end, minutes * 60, error)

    yield Run("backup", night + 30 * _MINUTE, MISSED, reason=OUTAGE)
    yield ran("sales_report", night + 15 * _MINUTE, 26, late=35)
    for days in range(1, 6):
        yield ran("backup", night + 30 * _MINUTE - days * 24 * _HOUR, 41 + days)
        yield ran("sales_report", night + 15 * _MINUTE - days * 24 * _HOUR, 24 + days % 3)
    for turn in range(-8, 8):
        if (due := night + (3 * turn + 1) * _HOUR) + 15 * _MINUTE < now:
            yield ran("sitemap", due, 9 + turn % 4, error="OSError: no space left on device" if turn == -1 else None)


def _attempts(now: datetime, outage: Outage) -> Iterator[tuple[str, datetime, float, float, bool]]:
    chance = random.Random(0)
    # Beyond the last hours one minute in ten is filled in, which keeps the demo's start quick.
    for ago in (*range(24 * 60, 120, -10), *range(120, 0, -1)):
        at = now - ago * _MINUTE
        if outage.end and outage.start <= at <= outage.end:
            continue
        for _ in range(round(_ORDERS_A_MINUTE * (1 + 0.3 * math.sin(ago / 7)) * chance.uniform(0.85, 1.15))):
            for name, usual in USUAL_SECONDS.items():
                slower = 10 if name == "resize_image" and ago < _DEPLOYED_AGO else 1
                failing = {"call_webhook": 0.08, "send_mail": 0.9 * (ago < 7)}.get(name, 0)
                took, wait = usual * slower * chance.uniform(0.5, 1.5), slower * chance.uniform(0.01, 0.1)
                yield name, at, took, wait, chance.random() < failing


def with_invented_depth(opened_at: datetime, backlog: int, periods: list[Minute]) -> list[Minute]:
    """Fills in how many jobs were due, which only a live worker records."""

    def depth(ago: int) -> int:
        usual = random.Random(ago).uniform(8, 30) + 90 * max(math.sin(ago / 7), 0) ** 4
        return int(usual + backlog * max(1 - ago / _TROUBLE_MINUTES, 0))

    ages = [(opened_at - one.at) // _MINUTE for one in periods]
    return [
        msgspec.structs.replace(one, due=depth(ago)) if 0 < ago < 24 * 60 else one
        for one, ago in zip(periods, ages, strict=True)
    ]
