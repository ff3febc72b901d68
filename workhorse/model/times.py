"""Durations as people write them, and instants as the database keeps them: UTC microseconds."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from workhorse.model.errors import InvalidInput
from workhorse.model.text import shown

Duration: TypeAlias = float | timedelta | str
"""A number of seconds, a `timedelta`, or a text such as "15m" or "1h30m"."""

SECOND = 1_000_000
MINUTE = 60 * SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST = 100 * 365 * 86_400
_UNITS = {
    spelling: size
    for spellings, size in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3_600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)(?:,?\s+and\s+(?=\d)|,\s*(?=\d)|\s*)")
_STOPWATCH = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_LONGEST_TEXT = 200
_CAUSES = {
    r"\d\s*M\b|\dM\d": "M could be minutes or months, so write m, or days",
    r"(?i)\d\s*(mo|y)|^P[^T]*[YM]": "months and years differ in length, so write days",
    r"^\d+:\d\d$": "that could be hours or minutes, so write the units",
    r"\d,\d": "write a decimal point, and no comma",
}


def seconds(value: Duration, what: str, *, positive: bool = False) -> float:
    """Read seconds, a timedelta or a text such as "15m", "1h30", "PT5M" or "01:30:00". `what` names it in errors."""
    if isinstance(value, timedelta):
        amount = value.total_seconds()
    elif isinstance(value, str):
        amount = _parse(value.strip())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    else:
        amount = math.nan
    if not 0 <= amount <= _LONGEST:
        text = value.strip()[:_LONGEST_TEXT] if isinstance(value, str) else ""
        cause = next((f": {cause}" for pattern, cause in _CAUSES.items() if re.search(pattern, text)), "")
        raise InvalidInput(
            f'{what} must be a duration from 0 to 100 years, such as 90, "15m" or "1h30m", not {shown(value)}{cause}'
        )
    if positive and amount == 0:
        raise InvalidInput(f"{what} must be longer than 0")
    return float(amount)


def optional_seconds(value: Duration | None, what: str, *, positive: bool = False) -> float | None:
    return None if value is None else seconds(value, what, positive=positive)


def pause_seconds(value: Duration | datetime, what: str) -> float:
    """Read a pause, or the time at which it ends. One that is over is zero, since it is often `reset_at - now`."""
    if isinstance(value, datetime):
        value = aware(value, what) - datetime.now(UTC)
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    return 0.0 if isinstance(amount, int | float) and -math.inf < amount < 0 else seconds(value, what)


def has_unit(value: Duration) -> bool:
    return isinstance(value, timedelta) or (isinstance(value, str) and bool(_PART.search(value[:_LONGEST_TEXT])))


def _parse(text: str) -> float:
    if len(text) > _LONGEST_TEXT:
        return math.nan
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if text.startswith(("P", "p")):
        return _parse_iso(text)
    text = _STOPWATCH.sub(r"\1h\2m\3s", text) if _STOPWATCH.fullmatch(text) else text
    # A bare number after hours is minutes, and after minutes seconds.
    if last := re.search(r"([A-Za-z]+)\s*[0-5]?\d$", text):
        text += {3_600: "m", 60: "s"}.get(int(_UNITS.get(last[1].lower(), 0)), "")
    parts = _PART.findall(text)
    # "M" could be minutes or months.
    if not parts or _PART.sub("", text) or any(unit == "M" for _, unit in parts):
        return math.nan
    return sum(float(number) * _UNITS.get(unit.lower(), math.nan) for number, unit in parts)


def _parse_iso(text: str) -> float:
    import msgspec  # `--help` starts faster without it.

    try:
        in_days = re.sub(r"(?i)^P(\d+)W$", lambda weeks: f"P{int(weeks[1]) * 7}D", text)
        return msgspec.convert(in_days, timedelta).total_seconds()
    except msgspec.ValidationError:
        return math.nan


def aware(value: datetime, what: str) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidInput(f"{what} must be a datetime with a time zone, not the naive or other {value!r:.80}")
    if not 1 < value.year < 9999:
        raise InvalidInput(f"{what} must lie between the years 2 and 9998")
    return value.astimezone(UTC)


def to_micros(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def from_micros(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def brief(amount: float | timedelta) -> str:
    """A coarse length of time: "8s", "47m", "3h", "12d"."""
    total = max(0.0, amount.total_seconds() if isinstance(amount, timedelta) else amount)
    for unit, size, shown_from in (("d", 86_400, 172_800), ("h", 3_600, 7_200), ("m", 60, 120)):
        if total >= shown_from:
            return f"{int(total // size)}{unit}"
    return f"{int(total)}s"


def clock(moment: datetime, now: datetime) -> str:
    """A time of day, with its date unless that is today."""
    return f"{moment:%H:%M}" if moment.date() == now.date() else f"{moment:%Y-%m-%d %H:%M}"
