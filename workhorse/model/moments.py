"""Dates and times as people write them."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from workhorse.model.errors import InvalidInput
from workhorse.model.text import shown
from workhorse.model.times import aware, has_unit, seconds

# `fromisoformat` alone is not enough: it takes any character for the T, and 08.30 for 0.3 s after eight.
_DATE = r"(?P<year>\d{4})(?:(?P<mark>[-/])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)|(?P<compact>\d{4}|-?W\d\d-?\d))"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:(?P<colon>[:.]?)(?P<minute>\d\d)(?:(?P=colon)(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?:\s*(?P<half>[ap]m)\b)?"
)
_ZONE = r"\s*(?P<offset>Z\b|(?:UTC|GMT)?[+-]\d\d?(?::?\d\d(?::\d\d)?)?)?\s*(?:\[?(?P<zone>[a-z][\w/+-]*)\]?)?"
_DATED = re.compile(rf"{_DATE}(?:(?:T|_|,?\s+){_CLOCK})?{_ZONE}", re.I | re.A)
_TIME_OF_DAY = re.compile(rf"(?=\d\d?(?::|\.\d\d$|\s*[ap]m)){_CLOCK}{_ZONE}", re.I | re.A)
_LONGEST = 100


def read_time(text: str, what: str) -> datetime:
    """Reads a time such as 2027-03-01T08:00Z or 2027-03-01 08:00 Europe/Zurich. `what` names it in errors."""
    moment = _dated(text, what)
    if moment.tzinfo is None:
        raise InvalidInput(f"{what} must come with its offset or zone, as in 2027-03-01T08:00Z, not {shown(text)}")
    return moment


def _dated(text: str, what: str) -> datetime:
    """Returns a naive time for a text that names no zone."""
    match = _DATED.fullmatch(text.strip()) if len(text) <= _LONGEST else None
    if not match or (match["offset"] and not match["hour"]):
        raise InvalidInput(f"{what} must be an ISO time with its offset, as in 2027-03-01T08:00Z, not {shown(text)}")
    try:
        day = match["compact"] or f"-{match['month']:0>2}-{match['day']:0>2}"
        wall = datetime.combine(datetime.fromisoformat(match["year"] + day), _clock(match))
        moment = wall.replace(tzinfo=_zone(match))
        if match["zone"] and moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise ValueError("the clocks skip or repeat that time, so give its offset")
    except ValueError as cause:
        raise InvalidInput(f"{what} cannot be {shown(text)}: {cause}") from None
    aware(moment.replace(tzinfo=UTC), what)  # This checks the year.
    return moment


def read_past(text: str, what: str, zone: tzinfo | None, now: datetime) -> datetime | str:
    """Reads a date and time, a time of day (the latest such), or an age such as "2h ago", which is returned as "2h".

    `zone` applies to a text that names none. None stands for this host's.
    """
    text = text.strip()
    if re.match(r"\d{4}([-/]|\d{4}(T|$))", text):
        moment = _dated(text, what)
        return moment if moment.tzinfo else moment.replace(tzinfo=zone).astimezone(zone)
    if len(text) <= _LONGEST and (match := _TIME_OF_DAY.fullmatch(text)):
        try:
            zone = _zone(match) or zone
            moment = datetime.combine(now.astimezone(zone), _clock(match), zone)
        except ValueError as cause:
            raise InvalidInput(f"{what} must be an age or a time, not {shown(text)}: {cause}") from None
        return (moment - timedelta(days=moment.astimezone(UTC) > now)).astimezone(zone)
    age = re.sub(r"(?i)ago$", "", text).strip()
    if not has_unit(age) or "-" in age:
        raise InvalidInput(f"{what} must be an age or a time, as in 2h, 03:30 or 2027-03-01T08:00Z, not {shown(text)}")
    seconds(age, what)
    return age


def _clock(match: re.Match[str]) -> time:
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return time(hour, minute, second, int(f"{match['fraction'] or '':0<6.6}"))


def _zone(match: re.Match[str]) -> tzinfo | None:
    """If there is an offset, it decides. A zone's name after it is only checked."""
    from workhorse.model.zones import read_zone  # Most times name no zone, and need not pay for this import.

    named = read_zone(match["zone"]) if match["zone"] else None
    if not match["offset"]:
        return named
    offset = re.sub(r"(?<=[+-])(?=\d(:|\d\d)?$|\d:)", "0", match["offset"].upper().lstrip("UTCGM"))
    if re.search(r"[+-]\d\d:?[6-9]", offset):
        raise ValueError("the minutes of its offset must be in 0..59")
    return time.fromisoformat(f"00:00{offset}").tzinfo
