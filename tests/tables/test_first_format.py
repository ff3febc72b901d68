"""Schedules that version 0.1 stored, and that are read otherwise or refused today."""

import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from sqlalchemy import update

from workhorse import InvalidInput, Workhorse
from workhorse.model.times import to_micros
from workhorse.schedules import schedule_rows
from workhorse.schedules.cron import Cron
from workhorse.tables import schema


def upgrade_with(app, next_at, carried=(), **timing):
    """Stores the schedule "old" as version 0.1 would, upgrades the tables, and returns the schedule."""
    (unbound := Workhorse()).command("old", "true", cron="@daily", timezone="UTC")
    declared = unbound.registry.schedules["old"]
    app.jobs._store.write(lambda conn: schedule_rows.declare(conn, {"old": declared}, rewrite=True))
    values = {
        "declaration": msgspec.json.encode(msgspec.structs.replace(declared, **timing)).decode(),
        "next_at": to_micros(next_at),
        "due_at": to_micros(min([next_at, *carried])),
        "carried": json.dumps([to_micros(one) for one in carried]),
    }
    with app.engine.begin() as connection:
        connection.execute(update(schema.schedules).values(values))
        connection.execute(update(schema.meta).where(schema.meta.c.name == "revision").values(amount=0))
    assert app.migrate()
    return app.schedules.get("old")


def test_occurrences_of_the_former_day_rule_are_dropped_and_true_ones_stay(app):
    first_sundays, now = Cron("0 0 1-7 * */7", "UTC"), app.reports.now()
    # Version 0.1 took every Sunday, and every day up to the 7th.
    true, week = first_sundays.before(now), timedelta(days=7)
    assert upgrade_with(app, true + week, [true - week], cron="0 0 1-7 * */7").next_at == first_sundays.after(true)
    upgrade_with(app, true + week, [true - week, true], cron="0 0 1-7 * */7")
    assert app.schedules.preview_resume("old").enqueues == [true]


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    ("cron", "timezone", "respelled"),
    [
        ("*/90 * * * *", "UTC", ("0 * * * *", "UTC")),
        ("5-40/61,50 */2 * * *", "UTC", ("5,50 */2 * * *", "UTC")),
        ("0 0 */40 * */2", "UTC", ("0 0 1 * 0-6/2", "UTC")),
        ("0 15 10 ? * 2-6", "UTC", ("0 15 10 * * 2-6", "UTC")),
        ("@daily", "EST", ("@daily", "Etc/GMT+5")),
    ],
)
def test_a_schedule_that_is_refused_today_keeps_its_times(app, cron, timezone, respelled):
    with pytest.raises(InvalidInput):
        app.command("old", "true", cron=cron, timezone=timezone)
    due_at = datetime(2020, 1, 1, tzinfo=UTC)
    schedule = upgrade_with(app, due_at, cron=cron, timezone=timezone)
    assert (schedule.declaration.cron, schedule.declaration.timezone) == respelled
    assert schedule.next_at == due_at and not schedule.damage
