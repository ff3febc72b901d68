import calendar
import json
import random
from bisect import bisect_left, bisect_right
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter

from workhorse.model import zones
from workhorse.model.errors import InvalidInput
from workhorse.schedules.cron import Cron, as_cron_reads

CASES = json.loads(Path(__file__).with_name("cron_cases.json").read_text())
TICK, SECOND, MINUTE = timedelta(microseconds=1), timedelta(seconds=1), timedelta(minutes=1)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
ODD_ZONES = [
    ("Europe/Zurich", 2026),
    ("Australia/Lord_Howe", 2026),  # moves by half an hour
    ("America/Havana", 2026),  # skips and repeats midnight
    ("America/Santiago", 2026),  # goes back into the day before
    ("Pacific/Apia", 2011),  # skipped 30 December
    ("Antarctica/Troll", 2026),  # moves by two hours
    ("Pacific/Chatham", 2026),  # changes at a quarter to three
    ("Europe/Dublin", 2026),  # saves daylight negatively
    ("America/St_Johns", 2006),  # changed a minute past midnight
    ("Pacific/Kwajalein", 1969),  # repeated 23 hours, before the epoch
]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def walk(cron, moment, count):
    return [moment := cron.after(moment) for _ in range(count)]


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['cron']} {case['timezone']}")


@each_case
def test_known_cases_forwards(case):
    found = walk(Cron(case["cron"], case["timezone"]), datetime.fromisoformat(case["after"]), len(case["next"]))
    assert [moment.isoformat() for moment in found] == case["next"]


@each_case
def test_known_cases_backwards(case):
    cron = Cron(case["cron"], case["timezone"])
    expected = [datetime.fromisoformat(text) for text in case["next"]]
    assert [cron.before(moment) for moment in expected[1:]] == expected[:-1]
    assert [cron.before(moment + TICK) for moment in expected] == expected
    assert cron.before(expected[0]) <= datetime.fromisoformat(case["after"])


def random_field(rng, low, high, likely=()):
    """A field's text and the values it stands for, worked out without any cron parser."""
    first, last = sorted(rng.choice(likely or range(low, high + 1)) for _ in range(2))
    step = rng.randint(1, max(2, high // 2))
    text, values = rng.choice(
        [
            ("*", range(low, high + 1)),
            (f"*/{step}", range(low, high + 1, step)),
            (f"{first}", [first]),
            (f"{first}-{first}", [first]),
            (f"{last},{first}", [first, last]),
            (f"{first}-{last}", range(first, last + 1)),
            (f"{first}-{last}/{step}", range(first, last + 1, step)),
        ]
    )
    return text, set(values)


def clock_changes(zone, year):
    hours = (datetime(year, 1, 1, tzinfo=UTC) + n * HOUR for n in range(365 * 24))
    return [b for a, b in pairwise(hours) if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()]


def brute_force(clock, minutes, hours, weekdays, dst_gap):
    """Watch the clock minute by minute, as a cron daemon would."""

    def matches(wall):
        return wall.minute in minutes and wall.hour in hours and wall.isoweekday() % 7 in weekdays

    latest = clock[0][1]
    for instant, wall in clock[1:]:
        if len(hours) == 24:
            due = matches(wall)
        else:
            passed = [latest + n * MINUTE for n in range(1, (wall - latest) // MINUTE + 1)]
            due = any(map(matches, passed if dst_gap == "run" else passed[-1:]))
        latest = max(latest, wall)
        if due:
            yield instant


def assert_agrees(cron, expected, moments):
    for moment in moments:
        if expected and expected[0] < moment < expected[-1]:
            assert cron.after(moment) == expected[bisect_right(expected, moment)], (cron, moment)
            assert cron.before(moment) == expected[bisect_left(expected, moment) - 1], (cron, moment)


@pytest.mark.parametrize("dst_gap", ["skip", "run"])
@pytest.mark.parametrize(("name", "year"), ODD_ZONES)
def test_clock_changes_agree_with_brute_force(name, year, dst_gap):
    rng, zone = random.Random(f"{name} {dst_gap}"), ZoneInfo(name)
    changes = clock_changes(zone, year)
    assert changes
    for change in changes:
        instants = [change + n * MINUTE for n in range(-2200, 2200)]
        clock = [(instant, instant.astimezone(zone).replace(tzinfo=None)) for instant in instants]
        near_hours = [(change.astimezone(zone).hour + n) % 24 for n in range(-2, 2)]
        for _ in range(8):
            minute, minutes = random_field(rng, 0, 59, rng.choice([(), (0, 1, 15, 30, 45, 59)]))
            hour, hours = random_field(rng, 0, 23, near_hours)
            weekday, weekdays = random_field(rng, 0, 6) if rng.random() < 0.2 else ("*", range(7))
            expected = list(brute_force(clock, minutes, hours, weekdays, dst_gap))
            moments = [change + n * 15 * MINUTE for n in range(-8, 9)]
            moments += sorted(expected, key=lambda moment: abs(moment - change))[:5]
            moments += [moment + rng.choice([-TICK, TICK, -SECOND, SECOND]) for moment in moments]
            moments += [change + rng.uniform(-26, 26) * HOUR for _ in range(8)]
            assert_agrees(Cron(f"{minute} {hour} * * {weekday}", name, dst_gap=dst_gap), expected, moments)


@pytest.mark.parametrize("seed", range(4))
def test_calendar_fields_agree_with_brute_force(seed):
    rng = random.Random(seed)
    dates = [date(2023, 1, 1) + n * DAY for n in range(6 * 365)]
    last_dates = {each for each in dates if each.day == calendar.monthrange(each.year, each.month)[1]}
    for _ in range(40):
        second, seconds = random_field(rng, 0, 59)
        day, days = random_field(rng, 1, 31, rng.choice([(), (1, 28, 29, 30, 31)]))
        month, months = random_field(rng, 1, 12, rng.choice([(), (1, 2, 3, 12)]))
        weekday, weekdays = random_field(rng, 0, 7) if rng.random() < 0.5 else ("*", range(7))
        if day != "*" and rng.random() < 0.3:
            day += ",L"
        expected = [
            datetime(each.year, each.month, each.day, 6, 30, at, tzinfo=UTC)
            for each in dates
            if each.month in months
            and (all if "*" in (day[0], weekday[0]) else any)(
                [
                    each.day in days or ("L" in day and each in last_dates),
                    {each.isoweekday(), each.isoweekday() % 7} & set(weekdays),
                ]
            )
            for at in sorted(seconds)
        ]
        expression = f"{second} 30 6 {day} {month} {weekday}"
        if not expected:
            with pytest.raises(InvalidInput, match="never occurs"):
                Cron(expression, "UTC")
            continue
        moments = [utc("2024-01-01") + rng.uniform(0, 1400) * DAY for _ in range(10)]
        assert_agrees(Cron(expression, "UTC"), expected, moments + rng.choices(expected, k=10))


def vixie_field(rng, low, high):
    """A list as a crontab may hold it, and the values that cron's loop from its first to its last number sets."""
    texts, values = [], set()
    for _ in range(rng.choice([1, 1, 2, 3])):
        first, last, step = rng.randint(low, high), rng.randint(low, high), rng.choice([1, 2, 3, 7, high + 9])
        text, first, last, step = rng.choice(
            [
                ("*", low, high, 1),
                (f"*/{step}", low, high, step),
                (f"{first}", first, first, 1),
                (f"{first}-{last}", first, last, 1),
                (f"{first}-{last}/{step}", first, last, step),
            ]
        )
        texts.append(text)
        values.update(range(first, last + 1, step))
    return ",".join(texts), values


def test_five_fields_fire_on_crons_days():
    rng, start = random.Random(0), utc("2027-01-01")
    days_ahead = [start + n * DAY for n in range(1, 500)]
    for _ in range(400):
        (day, days), (weekday, weekdays) = vixie_field(rng, 1, 31), vixie_field(rng, 0, 7)
        month, months = vixie_field(rng, 1, 12) if rng.random() < 0.3 else ("*", range(13))
        combine, weekdays = all if day[0] == "*" or weekday[0] == "*" else any, {n % 7 for n in weekdays}
        expected = [
            each
            for each in days_ahead
            if each.month in months and combine([each.day in days, each.isoweekday() % 7 in weekdays])
        ][:12]
        text = f"0 0 {day} {month} {weekday}"
        try:
            cron = Cron(as_cron_reads(text), "UTC")
        except InvalidInput as refusal:
            assert "never" in str(refusal) and not expected, text
            continue
        assert walk(cron, start, len(expected)) == expected, text
        assert expected or cron.after(start) > days_ahead[-1], text


def test_a_crontabs_fields_are_rewritten_only_where_we_would_read_them_otherwise():
    assert as_cron_reads("*/90 5-23/48,22-2 */40 * 7") == "0 5 */31 * 7"
    assert as_cron_reads("09,39 */2 1-7 JAN mon-fri") == "09,39 */2 1-7 JAN mon-fri"
    for text in ("0 22-2 * * *", "0 0 * * sat-sun", "0 0 L * *", "5/10 * * * *", "0 0 0 * * *", "0 0 ? * 1"):
        with pytest.raises(InvalidInput):
            as_cron_reads(text)


@pytest.mark.parametrize(
    ("expression", "dst_gap", "earlier", "later"),
    [
        ("* * * * * *", "skip", "2026-03-29T00:59:59", "2026-03-29T01:00:00"),
        ("* * 2 * * *", "skip", "2026-03-28T01:59:59", "2026-03-30T00:00:00"),
        ("* * 2 * * *", "run", "2026-03-28T01:59:59", "2026-03-29T01:00:00"),
        ("* * 2 * * *", "run", "2026-03-29T01:00:00", "2026-03-30T00:00:00"),
        ("* * * * * *", "skip", "2026-10-25T00:59:59", "2026-10-25T01:00:00"),
        ("* * 2,3 * * *", "run", "2026-10-25T00:59:59", "2026-10-25T02:00:00"),
        ("30 0-23 * * *", "run", "2026-03-29T00:30:00", "2026-03-29T01:30:00"),
        ("30 0-11,12-23 * * *", "skip", "2026-10-25T00:30:00", "2026-10-25T01:30:00"),
    ],
)
def test_a_clock_change_is_crossed_in_a_few_steps(monkeypatch, expression, dst_gap, earlier, later):
    cron = Cron(expression, "Europe/Zurich", dst_gap=dst_gap)
    steps, set_current = [], croniter.set_current
    monkeypatch.setattr(croniter, "set_current", lambda *args, **options: steps.append(set_current(*args, **options)))
    assert cron.after(utc(earlier)) == utc(later)
    assert cron.before(utc(later)) == utc(earlier)
    assert 2 <= len(steps) <= 12


@pytest.mark.parametrize(
    ("expression", "meaning"),
    [
        ("0 9-9 * * *", "0 9 * * *"),
        ("0 09-9/2,11 * * *", "0 9,11 * * *"),
        ("0-0 0 1 JAN-1 *", "0 0 1 1 *"),
        ("0 0 * * Mon-mon", "0 0 * * 1"),
        ("0 0 * * 7-7", "0 0 * * 0"),
        ("0 0 * * 7-sun", "0 0 * * 0"),
        ("0 0 * * 0-7", "0 0 * * *"),
        ("0 0 * * 5-5#2", "0 0 * * fri#2"),
        ("0 0 * mar-apr thu,fri", "0 0 * 3,4 4,5"),
        ("0 22-1 * * *", "0 0,1,22,23 * * *"),
        ("0 0 30 2 1", "0 0 * 2 1"),
        ("0 5 4 * * sun", "5 4 * * 0"),
        ("0 0 ? * 1", "0 0 * * 1"),
        ("0 0 * January,SEPT Monday-Thursday", "0 0 * 1,9 1-4"),
        ("0 0 last * *", "0 0 L * *"),
        ("0 0 * * fri#-1", "0 0 * * L5"),
        ("0 0 * * 5L", "0 0 * * L5"),
        ("0 0 0 ? * FridayL", "0 0 * * L5"),
        ("0 0 * * 5#2 # the second Friday", "0 0 * * fri#2"),
        ("0 15 10 ? * MON-FRI", "15 10 * * 1-5"),
        ("0 4 1-7 * */7", "0 4 * * sun#1"),
        ("0 3 */1 * 0", "0 3 * * 0"),
        ("*/60 */24 * * *", "0 0 * * *"),
        ("@Hourly", "0 * * * *"),
        ("@DAILY", "0 0 * * *"),
        ("@midnight", "0 0 * * *"),
        ("@weekly", "0 0 * * sun"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 jan *"),
        ("@annually", "0 0 1 jan *"),
    ],
)
def test_spellings_of_one_schedule(expression, meaning):
    start = utc("2026-01-01")
    assert walk(Cron(expression, "UTC"), start, 12) == walk(Cron(meaning, "UTC"), start, 12)


@pytest.mark.parametrize(
    ("text", "timezone", "expression", "zone"),
    [
        ("  0\t8  * *\t 1-5 \n", "UTC", "0 8 * * 1-5", "UTC"),
        ("0 8 * * * Europe/Zurich", None, "0 8 * * *", "Europe/Zurich"),
        ("0 8 * * * Europe/Zurich", "Europe/Zurich", "0 8 * * *", "Europe/Zurich"),
        ("0 0 8 * * MON\tHongkong", None, "0 0 8 * * MON", "Hongkong"),
        ("0 0 8 * * mon/2", "UTC", "0 0 8 * * mon/2", "UTC"),
        ("0 0 8 * * L5", "UTC", "0 0 8 * * L5", "UTC"),
        ("0 8 * * Monday europe/zurich # early", "Europe/Zurich", "0 8 * * Mon", "Europe/Zurich"),
        ("CRON_TZ=utc 0 8 * * *", None, "0 8 * * *", "UTC"),
        ("0 8 * * * UTC+2", None, "0 8 * * *", "Etc/GMT-2"),
        (" @Daily Etc/GMT+5", None, "@daily", "Etc/GMT+5"),
    ],
)
def test_expression_and_zone_are_told_apart(text, timezone, expression, zone):
    cron = Cron(text, timezone)
    assert (cron.expression, cron.timezone) == (expression, zone)


def test_the_default_zone_is_the_hosts(monkeypatch):
    monkeypatch.setattr(zones.tzlocal, "get_localzone_name", lambda: "Asia/Kathmandu")
    cron = Cron("@daily")
    assert cron.timezone == "Asia/Kathmandu"
    assert cron.after(utc("2026-01-01")) == utc("2026-01-01T18:15")


def test_a_host_zone_without_a_name_is_accepted_only_as_utc(monkeypatch):
    monkeypatch.setattr(zones.tzlocal, "get_localzone_name", lambda: None)
    monkeypatch.setattr(zones.time, "daylight", 0)
    monkeypatch.setattr(zones.time, "timezone", 0)
    assert Cron("@daily").timezone == "UTC"
    monkeypatch.setattr(zones.time, "timezone", -3600)
    with pytest.raises(InvalidInput, match="has no name"):
        Cron("@daily")


def test_a_moment_may_be_in_any_zone():
    second_pass = datetime(2026, 10, 25, 2, 10, fold=1, tzinfo=ZoneInfo("Europe/Zurich"))
    found = Cron("30 * * * *", "Europe/Zurich").after(second_pass)
    assert found.isoformat() == "2026-10-25T01:30:00+00:00"


def test_a_time_that_is_always_skipped_occurs_only_if_gaps_run():
    with pytest.raises(InvalidInput, match="never occurs"):
        Cron("30 2 * 3 L0", "Europe/Zurich")
    cron = Cron("30 2 * 3 L0", "Europe/Zurich", dst_gap="run")
    assert cron.after(utc("2026-01-01")) == utc("2026-03-29T01:00")


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        (None, "must be a string"),
        (" \t", "has 0"),
        ("* * * *", "has 4"),
        ("0 0 0 1 1 * 2030", "has 7"),
        ("60 * * * * *", "valid second"),
        ("60 * * * *", "valid minute"),
        ("*/0 * * * *", "valid minute"),
        ("5-5/0 * * * *", "valid minute"),
        ("1,,2 * * * *", "valid minute"),
        ("\u0663 * * * *", "valid minute"),
        ("\x1b\0 * * * *", "valid minute"),
        pytest.param("9" * 5000 + " * * * *", "valid minute", id="huge"),
        ("0 24-24 * * *", "valid hour"),
        ("0 0 0 * *", "valid day of month"),
        ("0 0 * 13 *", "valid month"),
        ("0 0 * * 8", "valid day of week"),
        ("R * * * *", "random minute"),
        ("0 H(0-7) * * *", "random hour"),
        ("0 0 0 * * 1,h/2", "random day of week"),
        ("0 0 13 * fri#2", "other day field"),
        ("0 0 15W * 1", "other day field|valid day of month"),
        ("0 0 30 2 *", "never occurs"),
        ("0 0 31 4,6 *", "never occurs"),
        ("*/90 * * * *", "just one minute"),
        ("0 1,2-20/36 * * *", "just one hour"),
        ("0 0 */45 * *", "just one day of month"),
        ("0 15 10 ? * 2-6", "Quartz"),
        ("0 15 10 ? * 6L", "Quartz"),
        ("0 10 * * ? *", "AWS"),
        ("0 8, 20 * * *", "remove the one in '8, 20'"),
        ("0 8 * * fri #2", "remove the one in"),
        ("0 8 * * * root", "user and command"),
        ("0 8 * * * root /bin/backup", "user and command"),
        ("@daily ./backup", "user and command"),
        ("@Reboot", "it runs at each boot"),
        ("@fortnightly", "unknown macro"),
        ("@daily 5", "unknown macro"),
        ("0 0 * * * Mars/Olympus", "unknown time zone"),
        ("0 0 * * * Europe/Zurich", "but timezone is UTC"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, cause):
    with pytest.raises(InvalidInput, match=cause) as refusal:
        Cron(expression, "UTC")
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("zone", ["", "Europe", "../UTC", "/UTC", "zone.tab", "localtime", "UTC+15", "a\0", 1])
def test_a_bad_zone_is_refused(zone):
    with pytest.raises(InvalidInput, match="unknown time zone"):
        Cron("@daily", zone)


def test_a_bad_gap_policy_is_refused():
    with pytest.raises(InvalidInput, match="dst_gap"):
        Cron("@daily", "UTC", dst_gap="later")


def test_a_naive_moment_is_refused():
    with pytest.raises(InvalidInput, match="with a time zone"):
        Cron("@daily", "UTC").after(datetime(2026, 1, 1))


def test_the_calendar_ends():
    cron = Cron("@yearly", "America/New_York")
    with pytest.raises(InvalidInput, match="no occurrence after"):
        cron.after(datetime.max.replace(tzinfo=UTC))
    with pytest.raises(InvalidInput, match="no occurrence before"):
        cron.before(datetime.min.replace(tzinfo=UTC))
