from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from workhorse.model.errors import InvalidInput
from workhorse.model.moments import read_past, read_time
from workhorse.model.queues import Served, checked_selector
from workhorse.model.text import unknown
from workhorse.model.times import seconds
from workhorse.model.values import as_id, read_log_level, read_path
from workhorse.model.zones import read_zone
from workhorse.schedules.declaration import ScheduleOptions

NOW = datetime(2027, 3, 1, 12, tzinfo=UTC)


def time(text):
    return read_time(text, "--at").astimezone(UTC).isoformat()


def past(text):
    found = read_past(text, "since", ZoneInfo("Europe/Zurich"), NOW)
    return found if isinstance(found, str) else found.isoformat()


def duration(text):
    return seconds(text, "every")


def zone(text):
    return read_zone(text).key


def queues(value):
    return str(Served.of(value))


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("EMPTY", "")


@pytest.mark.parametrize(
    ("read", "meaning", "spellings"),
    [
        (time, "2027-03-01T07:30:00+00:00", ["2027-03-01 08.30+01:00", "2027-03-01 07:30:00 UTC", "20270301T0730Z"]),
        (time, "2027-03-01T07:30:00+00:00", ["2027-03-01t07:30z", "2027/3/1 8:30 am +0100", "2027-W09-1T08:30+01"]),
        (time, "2027-03-01T07:30:00+00:00", ["2027-03-01 08:30 europe/zurich", "2027-03-01 09:30 UTC+2"]),
        (time, "2027-03-01T07:30:00+00:00", ["2027-03-01T08:30+01:00[Europe/Zurich]", "2027-03-01 13:00+5:30"]),
        (time, "2027-03-01T00:00:00+00:00", ["2027-03-01 UTC", "2027-03-01T00Z", "2027-03-01 12am Zulu"]),
        (time, "2027-03-01T07:30:00.250000+00:00", ["2027-03-01T07:30:00.25Z", "2027-03-01 07:30:00,250000999Z"]),
        (past, "2027-03-01T08:30:00+01:00", ["8:30", "08.30", "8:30am", "2027-03-01 08:30"]),
        (past, "2027-02-28T15:00:00+01:00", ["15:00", "3pm"]),
        (past, "1h30", ["1h30", "1h30 ago"]),
        (duration, 5_400, ["1h30", "1 hour and 30 minutes", "1h, 30m", "PT1H30M", "pt90m", "01:30:00", "1.5h"]),
        (duration, 90, ["1m30", "90", "1 min 30"]),
        (duration, 604_800, ["P1W", "P7D"]),
        (zone, "UTC", ["utc", " UTC ", "Z", "UTC+0", "+00:00"]),
        (zone, "America/New_York", ["america/new york"]),
        (zone, "Etc/GMT-2", ["UTC+2", "gmt+02:00", "+0200"]),
        (as_id, 12, ["12", "#12", " #012"]),
        (as_id, None, ["1_2", "1,2", "#", "\u0663"]),
        (queues, "- mail reports-*", ["mail,reports-*,-", ["mail, reports-*", None]]),
        (read_path, Path("/home/ada/x"), ["~/x", "$HOME/x", "${HOME}/x"]),
        (read_path, Path("a$b/~/$"), ["a$$b/~/$"]),
        (read_log_level, "warning", ["WARNING", "Warn"]),
    ],
)
def test_a_value_is_read_as_meant(read, meaning, spellings):
    assert [read(text) for text in spellings] == [meaning] * len(spellings)


@pytest.mark.parametrize(
    ("read", "cause", "texts"),
    [
        (time, "with its offset or zone", ["2027-03-01 08:00", "2027-03-01"]),
        (time, "ISO time", ["01/03/2027 08:00Z", "2027-03-01 08.5Z", "2027-03-01 08:30.5Z", "2027-03-01+01:00"]),
        (time, "ISO time", ["2027-03-01 08:00+05.30", "9" * 10_000]),
        (time, "must be in|out of range", ["2027-02-30 08:00Z", "2027-03-01 25:00Z", "2027-03-01 08:00+01:75"]),
        (time, "skip or repeat", ["2027-03-28 02:30 Europe/Zurich", "2027-10-31 02:30 Europe/Zurich"]),
        (time, "America/New_York", ["2027-07-01 08:00 EST"]),
        (past, "an age or a time", ["90", "yesterday", "-2h"]),
        (duration, "months", ["1M", "1mo", "1 year", "P1M"]),
        (duration, "hours or minutes", ["1:30"]),
        (duration, "decimal point", ["1,5h"]),
        (duration, "must be a duration", ["1d12", "1h75", "-PT5M", "1 30m", "9" * 100_000]),
        (zone, "America/New_York", ["EST", "est", "EDT", "New York"]),
        (zone, "Europe/Zurich", ["Europe/Zürich", "zurich"]),
        (zone, "whole hours", ["UTC+5:30"]),
        (queues, "only stand at the end", ["*-orders", ["a*b*"]]),
        (queues, "blank", ["mail,"]),
        (checked_selector, "each queue its own", ["mail,reports"]),
        (read_path, "not set", ["$EMPTY/x", "${NO_SUCH_VARIABLE}/x", "${}"]),
        (read_path, "does not exist", ["~no-such-user/x"]),
        (read_log_level, "unknown log_level", ["loud"]),
    ],
)
def test_a_value_is_refused_with_its_cause(read, cause, texts):
    for text in texts:
        with pytest.raises(InvalidInput, match=cause):
            read(text)


def test_another_schedulers_word_leads_to_ours():
    assert "did you mean 'timezone'" in unknown("option", "tz", ScheduleOptions.__annotations__)
    assert "schedules pause" in unknown("option", "enabled", ScheduleOptions.__annotations__)
